"""The usual cure for a drift, where the ops around the quantity match a known mechanism exactly.

A label that is merely likely misleads more often than it helps, so most drifts match none of these.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import accumulate, pairwise

import torch

from lightning_nanguard._diagnosis.drift.quantity import VARIANCES, Comparison, Quantity
from lightning_nanguard._diagnosis.drift.recording import RESULT, Op
from lightning_nanguard._replay.recorded_step import RecordedStep

_PRODUCTS = ("bmm", "baddbmm", "mm")
_SOFTMAX = ("softmax", "safe_softmax")
_LOGS = ("log", "log2", "log10", "log1p", "xlogy")
_MIN_RECURRENCE = 8
_BOUND_IT = (
    "The usual cure is to bound it, for example with a clamp after each update. Also check why the loss rewards that "
    "direction."
)


def cure_for(quantity: Quantity, comparison: Comparison, recorded: RecordedStep, drivers: Sequence[str]) -> str:
    """Return the usual cure for the first mechanism that matches, or an empty string.

    ``drivers`` are the parameters whose old values undo nearly all of the drift, if there are any.
    """
    if len(drivers) == 1 and recorded.model.parameters[drivers[0]].numel() == 1:
        return f"Training keeps moving {drivers[0]}. {_BOUND_IT}"
    cures = (mechanism(quantity, comparison, recorded) for mechanism in _MECHANISMS)
    return next(filter(None, cures), "")


def _learned_scale(quantity: Quantity, comparison: Comparison, recorded: RecordedStep) -> str | None:
    operand = quantity.operand
    if operand is None or len(operand.weights) != 1:
        return None
    name = operand.weights[0]
    if sum(size > 1 for size in recorded.model.parameters[name].shape) > 1:
        return None
    return f"This value depends on {name} alone, and training keeps moving it. {_BOUND_IT}"


def _attention_logits(quantity: Quantity, comparison: Comparison, recorded: RecordedStep) -> str | None:
    op = quantity.op
    if quantity.position != RESULT or op.name not in _PRODUCTS:
        return None
    if not all(operand.is_from_batch for operand in op.operands[-2:]):
        return None
    for softmax in _readers(op, _SOFTMAX, comparison):
        if any(product.site.phase == "forward" for product in _readers(softmax, _PRODUCTS, comparison)):
            return "Attention logits are growing. The usual cure is to normalize the queries and keys (QK-norm)."
    return None


def _log_of_probability(quantity: Quantity, comparison: Comparison, recorded: RecordedStep) -> str | None:
    culprit = quantity.path[0]
    if culprit.name not in _LOGS or quantity.measure not in ("high", "low"):
        return None
    if quantity.op.name == "sigmoid":
        return (
            f"The logits have grown until the sigmoid rounds to {int(quantity.measure == 'high')}. F.logsigmoid and "
            "F.binary_cross_entropy_with_logits take the logits themselves, and stay finite."
        )
    if quantity.op.name in _SOFTMAX:
        return (
            "The logits have grown until a probability rounds to 0. log_softmax stays finite there, but does not stop "
            "the growth. The usual cure for that is a z-loss, a small penalty on logsumexp(logits) ** 2."
        )
    return None


def _log_of_sum_of_exp(quantity: Quantity, comparison: Comparison, recorded: RecordedStep) -> str | None:
    if quantity.op.name != "exp" or quantity.measure != "high" or len(quantity.path) > 1:
        return None
    if not any(any(_readers(total, _LOGS, comparison)) for total in _readers(quantity.op, ("sum",), comparison)):
        return None
    return (
        "The logits have grown until exp overflows. torch.logsumexp stays finite there, but does not stop the growth. "
        "The usual cure for that is a z-loss, a small penalty on logsumexp(logits) ** 2."
    )


def _predicted_scale(quantity: Quantity, comparison: Comparison, recorded: RecordedStep) -> str | None:
    names = {op.name for op in quantity.path}
    if quantity.op.name not in ("exp", "softplus") or quantity.measure != "low":
        return None
    if not names & {"div", "reciprocal"} or names & {"sum", "mean"}:  # a sum of these is a softmax's divisor
        return None
    return "A divisor that the model predicts is sinking to 0. The usual cure is a floor under it, such as a clamp."


def _variance(quantity: Quantity, comparison: Comparison, recorded: RecordedStep) -> str | None:
    if quantity.op.name not in VARIANCES or quantity.measure != "gap":
        return None
    return "A variance is collapsing. The usual cure is to add an eps to it that is large enough for its dtype."


def _recurrent_gain(quantity: Quantity, comparison: Comparison, recorded: RecordedStep) -> str | None:
    op = quantity.op
    if quantity.position != RESULT or op.key.call < _MIN_RECURRENCE or not any(o.weights for o in op.operands):
        return None
    calls = [other for other in comparison.present.ops if other.key[:2] == op.key[:2]]
    peaks = [0.0 if other.result is None else other.result.peak for other in calls[1 : op.key.call]]
    peaks = list(accumulate(peaks, max))  # one line may run the op twice in each pass
    evenly_spaced = [peaks[i * (len(peaks) - 1) // 3] for i in range(4)]
    if not all(later > 3 * earlier > 0 for earlier, later in pairwise(evenly_spaced)):
        return None
    return (
        "The result of this line grows with each pass of a loop, so the gain of the recurrence is above 1. The usual "
        "cure is to keep that gain below 1, or to normalize the state."
    )


def _growth_behind_norm(quantity: Quantity, comparison: Comparison, recorded: RecordedStep) -> str | None:
    then = comparison.before(quantity.op, RESULT)
    if quantity.position != RESULT or then is None or then.dtype != torch.float16:
        return None
    if recorded.history is None or recorded.history.points_to_lr():
        return None
    if not any(_readers(quantity.op, ("native_layer_norm", "native_group_norm", "fused_rms_norm"), comparison)):
        return None
    return (
        "A normalization layer follows, so the loss does not limit the size of these activations. The usual cure is "
        "weight decay. bfloat16 has the range for them, but does not stop the growth."
    )


def _float16_range(quantity: Quantity, comparison: Comparison, recorded: RecordedStep) -> str | None:
    then = comparison.before(quantity.op, RESULT)
    if quantity.measure != "peak" or then is None or then.dtype != torch.float16:
        return None
    return "bfloat16 and float32 have the range for this value, but they would not stop its growth."


def _readers(source: Op, names: Collection[str], comparison: Comparison) -> Iterator[Op]:
    """Yield the ops of these names that read an op's result, directly or through pointwise ops.

    This looks at the recording with the earlier weights, since the present one ends at the culprit.
    """
    reached: set[int] = set()
    for position, op in enumerate(comparison.earlier.ops):
        if op.key == source.key:
            reached.add(position)
        elif any(operand.maker in reached for operand in op.operands):
            if op.name in names:
                yield op
            elif op.is_pointwise or op.name in ("clone", "masked_fill", "unsafe_view", "native_dropout"):
                reached.add(position)


_MECHANISMS: tuple[Callable[[Quantity, Comparison, RecordedStep], str | None], ...] = (
    _learned_scale,
    _attention_logits,
    _log_of_probability,
    _log_of_sum_of_exp,
    _predicted_scale,
    _variance,
    _recurrent_gain,
    _growth_behind_norm,
    _float16_range,
)
