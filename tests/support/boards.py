"""Reading back what was written for TensorBoard."""

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def events_in(folder):
    return EventAccumulator(str(folder), size_guidance={"tensors": 0, "images": 0}).Reload()


def alerts_in(events, tag="alerts"):
    return [event.tensor_proto.string_val[0].decode() for event in events.Tensors(f"nanguard/{tag}/text_summary")]
