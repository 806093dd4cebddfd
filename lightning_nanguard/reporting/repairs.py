"""The sentences that say what a repair did, or would have done."""

from collections.abc import Iterator

from lightning_nanguard.base.text import Line, count, some_of
from lightning_nanguard.checks.growth import Growth
from lightning_nanguard.recovery.remedies import MAX_CUTS, Cut, Offer, Remedy


def remedy_lines(remedy: Remedy) -> Iterator[Line]:
    changes = [f"without {count(remedy.rows, 'row')}"] if remedy.rows else []
    if remedy.batches:
        changes.append(f"without the micro-batch {some_of(remedy.batches, 8)}")
    if remedy.modules:
        names = some_of([name or "the root module" for name in remedy.modules], 8)
        changes.append(f"with {names} in float32, as every step does from now on")
    yield "Action", f"The step ran again {', and '.join(changes)}. It was finite, and its update was made."
    if remedy.modules:
        yield "Repair", "The model is as it was once the run ends. To make the fix last, call each such module so:"
        yield from (("", line) for line in _lasting_fix(remedy))


def _lasting_fix(remedy: Remedy) -> Iterator[str]:
    name, stays_wide = next(iter(remedy.modules.items()))
    module = f"model.get_submodule({name!r})" if name else "model"
    if remedy.has_half_weights:
        yield f"module = {module}.float()"
        yield "output = module(x.float())" + ("" if stays_wide else ".to(x.dtype)")
    else:
        yield f"with torch.autocast({remedy.device_type!r}, enabled=False):"
        yield f"    output = {module}(x.float())"


def cut_line(cut: Cut, lost_steps: int) -> str:
    return (
        f"The run diverged: {_growth(cut.growth)}. "
        f"Returned to step {cut.restore} and lost {count(lost_steps, 'step')}. "
        f"The learning rate is at most {cut.rate:.3g} from here on (cut {cut.number} of at most {MAX_CUTS})."
    )


def offer_line(offer: Offer) -> str:
    tested = "A replay tested that." if offer.is_tested else "No replay tested that."
    if offer.growth is not None:
        benefit = f"roll back and lower the learning rate, which may be too high: {_growth(offer.growth)}"
    elif offer.repair == "precision":
        benefit = "run only the modules that overflow in float32, in which this step is finite"
    else:
        benefit = "make this update from the other rows"
    return f'repair=["{offer.repair}"] would {benefit}. {tested}'


def _growth(growth: Growth) -> str:
    rate = f"{growth.rate:.3g}"
    if growth.rate > 2 * growth.earlier_rate:
        rate = f"{growth.earlier_rate:.3g} that rose to {rate}"
    rise = f"grew from {growth.usual_loss:.3g} to {growth.peak_loss:.3g}"
    if growth.peak_loss <= growth.usual_loss:
        rise = f"was {growth.usual_loss:.3g} and became non-finite"
    return f"the loss {rise} after step {growth.onset}, at a learning rate of {rate}"
