"""Deciding what is to blame for a bad step. The first rule that its experiments confirm is used, if any is."""

from collections.abc import Callable
from dataclasses import replace
from itertools import islice

from lightning_nanguard._diagnosis.findings import Diagnosis, RowBasis, Rows, Ruling, TracedFinding
from lightning_nanguard._diagnosis.hints import STATE_HINTS, Birth
from lightning_nanguard._diagnosis.updates import negative_learning_rate
from lightning_nanguard._diagnosis.variations import Variations, find_switch, with_rows_filled
from lightning_nanguard._monitor.module_state import attribute_tensors
from lightning_nanguard._replay.tracing.origins import Origin
from lightning_nanguard._utils.precision import HALF
from lightning_nanguard._utils.tensors import is_additive_mask
from lightning_nanguard._utils.text import some_of
from lightning_nanguard.incident import Blame

Rule = Callable[[Diagnosis, Variations], Diagnosis | None]


def with_blame(diagnosis: Diagnosis, variations: Variations) -> Diagnosis:
    """Return the diagnosis of a reproducible failure, with the blame of the first rule that applies."""
    return next(filter(None, (rule(diagnosis, variations) for rule in RULES)), diagnosis)


def _blaming(diagnosis: Diagnosis, blame: Blame, because: str, advice: str = "") -> Diagnosis:
    return replace(diagnosis, ruling=Ruling(blame, because), advice=advice)


def _origin_of(diagnosis: Diagnosis) -> Origin | None:
    return diagnosis.finding.origin.root if isinstance(diagnosis.finding, TracedFinding) else None


def _is_from_zero_parameter(diagnosis: Diagnosis) -> bool:
    """Say whether the value comes from parameters that are exactly 0, which training is unlikely to produce."""
    trail = diagnosis.trail
    ends = trail.ends if trail is not None and trail.is_complete else []
    return bool(ends) and all(end.source == "parameter" and end.value == 0 for end in ends)


def damaged_optimizer_state(diagnosis: Diagnosis, variations: Variations) -> Diagnosis | None:
    """Blame Adam moments that were damaged when the run began, if earlier weights make the step finite."""
    damaged = variations.recorded.damaged_moments
    if not damaged or not variations.earlier_weights_cure:
        return None
    because = "The optimizer's moments were damaged when the run began, and the step is finite with earlier weights"
    advice = "Save the optimizer's state in float32, or resume from the weights alone with a fresh optimizer."
    return replace(_blaming(diagnosis, "state", because, advice), sources=tuple(damaged[:1]))


def negative_rate(diagnosis: Diagnosis, variations: Variations) -> Diagnosis | None:
    """Blame a schedule that has made the learning rate negative, if earlier weights make the step finite."""
    if negative_learning_rate(variations.recorded) is None or not variations.earlier_weights_cure:
        return None
    because = (
        "The schedule has made the learning rate negative, and the step is finite with the weights of step "
        f"{variations.earlier_step}"
    )
    blamed = _blaming(diagnosis, "code", because, STATE_HINTS["negative_rate"])
    return replace(blamed, rows=Rows())  # the most extreme row merely fails first


def blank_embedding(diagnosis: Diagnosis, variations: Variations) -> Diagnosis | None:
    """Blame embeddings of 0, whose gradient each normalisation layer multiplies by ``eps ** -0.5``."""
    tables = {} if diagnosis.magnitude is None else diagnosis.magnitude.blank_rows
    for name, rows in islice(tables.items(), 2):
        experiment = with_rows_filled(variations.replayer, name, rows)
        if experiment is None or not experiment.answer.passed:
            continue
        subject = f"Row {rows[0]} of {name} is" if len(rows) == 1 else f"Rows {some_of(rows, 4)} of {name} are"
        advice = "Initialise the embeddings of untrained tokens, for example to the mean, or don't use those tokens."
        result = f"With {experiment.edit}, the gradient norm is {experiment.answer.own.grad_norm:.3g}."
        blamed = _blaming(diagnosis, "state", f"{subject} all zero, or nearly so", advice)
        return replace(blamed, sources=(name,), measurements=(("Tested", result),))
    return None


def fused_kernel(diagnosis: Diagnosis, variations: Variations) -> Diagnosis | None:
    """Blame a kernel that gave the bad value, if the step is finite with the plain implementation."""
    origin = _origin_of(diagnosis)
    trail = diagnosis.trail
    site = None if origin is None else origin.site
    sites = [site]
    if trail is not None and trail.symptom in ("zero", "large") and trail.event is None:
        sites.append(trail.site)
    if diagnosis.magnitude is not None:
        sites += [factor.site for factor in diagnosis.magnitude.factors]
    failing_ops = [site.op for site in sites if site is not None]
    rounding_ops = () if trail is None else trail.rounding_ops
    found = find_switch(variations.replayer, failing_ops, rounding_ops, None if site is None else site.module)
    # Another kernel may draw other dropout masks, with which the step may pass by chance.
    if found is None or variations.draws.passed:
        return None
    switch, module = found
    advice = f"Use {switch.code}" + (f". Only {module} needs it." if module else " for the step.")
    return _blaming(diagnosis, "kernel", "The step is finite with torch's plain implementation", advice)


def half_precision(diagnosis: Diagnosis, variations: Variations) -> Diagnosis | None:
    """Blame the precision if the step is finite in float32."""
    if variations.in_float32 is None or not variations.in_float32.passed:
        return None
    blamed = _blaming(diagnosis, "precision", f"In float32 {variations.outcome_of(variations.in_float32)}")
    return replace(blamed, has_own_autocast=variations.has_own_autocast)


def drifted_weights(diagnosis: Diagnosis, variations: Variations) -> Diagnosis | None:
    """Blame the weights if earlier ones make the step finite, and there is a further sign that training moved them."""
    if _is_from_zero_parameter(diagnosis) or not variations.earlier_weights_cure:
        return None
    # That alone says little: with other weights, most batches that hit a singularity by chance would miss it.
    because = f"The step is finite with those of step {variations.earlier_step}"
    trail = diagnosis.trail
    parameters = variations.recorded.model.parameters
    ends = trail.ends if trail is not None and trail.is_complete else []
    for end in ends:
        if end.name in parameters and parameters[end.name].requires_grad and end.value != 0:
            because += f", and training has moved {end.name} to {end.value:.3g}"
            return _blaming(diagnosis, "weights", because)
    if diagnosis.rows.basis is RowBasis.CONFIRMED and not diagnosis.is_diverging and variations.do_others_pass:
        return None
    others = variations.other_batches
    if others.total and others.failed >= others.passed and not variations.draws.passed:
        return _blaming(
            diagnosis, "weights", f"{because}, and {others.failed} of {others.total} other batches fail now"
        )
    if diagnosis.is_diverging and trail is not None and trail.symptom == "large":
        return _blaming(diagnosis, "weights", f"{because}, and the loss or the gradients grew before it")
    return None


def stored_value(diagnosis: Diagnosis, variations: Variations) -> Diagnosis | None:
    """Blame a stored tensor from which alone the bad value comes, unless training made it so."""
    trail = diagnosis.trail
    if trail is None or not trail.is_complete or not trail.ends or any(end.source == "input" for end in trail.ends):
        return None
    stored = variations.recorded.model.buffers() | attribute_tensors(variations.recorded.model)
    if any(end.name in stored and is_additive_mask(stored[end.name]) for end in trail.ends):
        return None
    is_set_off_by_data = bool(diagnosis.rows.rows) and variations.do_others_pass
    if is_set_off_by_data or trail.event == "cancellation" or variations.draws.passed:
        return None
    may_be_trained = variations.recorded.has_trained or variations.earlier_step is not None
    if may_be_trained and not _is_from_zero_parameter(diagnosis) and not variations.fails_with_earlier_state:
        return None
    names = " and ".join(dict.fromkeys(end.name for end in trail.ends))
    return _blaming(diagnosis, "state", f"The value comes from {names} alone, and no update made it so")


def varying_fetch(diagnosis: Diagnosis, variations: Variations) -> Diagnosis | None:
    """Blame the loader's random transforms if the same samples give a finite step when they are fetched again."""
    fetches = variations.fetches
    if fetches is None or not fetches.passed:
        return None
    return _blaming(diagnosis, "loader", "The samples are valid: the step is finite when they are fetched again")


def misused_mask(diagnosis: Diagnosis, variations: Variations) -> Diagnosis | None:
    """Blame the code if an op turns a mask into NaN, or takes it into the loss or a gradient."""
    if (origin := _origin_of(diagnosis)) and Birth(origin).from_mask:
        return _blaming(diagnosis, "code", "A constant infinity, such as a mask, reaches an op that can't take it")
    return None


def random_draw(diagnosis: Diagnosis, variations: Variations) -> Diagnosis | None:
    """Blame the code if the same batch is finite with other random numbers."""
    if _origin_of(diagnosis) and variations.draws.passed:
        blamed = _blaming(diagnosis, "code", "A random draw sets it off: the same batch is finite with other draws")
        return replace(blamed, is_set_off_by_draw=True)
    return None


def odd_sample(diagnosis: Diagnosis, variations: Variations) -> Diagnosis | None:
    """Blame the samples in the failing rows, if their values are unlike those of all good rows."""
    if variations.are_samples_failing is False:
        return None
    for path, sentence, is_outlier in variations.differences:
        if is_outlier and (path in diagnosis.sources or not diagnosis.sources):
            sources = tuple(dict.fromkeys((path, *diagnosis.sources)))
            return replace(_blaming(diagnosis, "sample", sentence.removesuffix(".")), sources=sources)
    return None


def singularity(diagnosis: Diagnosis, variations: Variations) -> Diagnosis | None:
    """Blame the code if nothing else explains why ordinary values reach a point where the formula is not finite."""
    origin = _origin_of(diagnosis)
    trail = diagnosis.trail
    if origin is None or (variations.earlier_weights_cure and not variations.do_others_pass):
        return None
    if origin.numpy_errors and origin.source != "op":
        return _blaming(diagnosis, "code", "NumPy makes the value inside the step")
    if origin.op == "logdet":
        return _blaming(diagnosis, "code", "The formula is not finite for the matrix that it gets here")
    if origin.source in ("constant", "uninitialized"):
        return _blaming(diagnosis, "code", "The step itself brings the value in")
    is_at_pole = trail is not None and trail.symptom in ("zero", "tiny", "negative")
    is_huge = Birth(origin).has_huge_operand or (trail is not None and any(abs(end.value) > 1e4 for end in trail.ends))
    is_exact_zero = trail is not None and trail.symptom == "zero" and trail.event is None
    # A replay in float32 widens neither a sharded model nor the gradients of half-precision weights.
    is_out_of_range = trail is not None and (trail.event not in (None, "equal", "constant") or trail.symptom == "large")
    is_half_gradient = is_out_of_range and origin.dtype in HALF and Birth(origin).in_backward
    may_be_precision = (
        diagnosis.uses_half and (variations.recorded.model.is_sharded or is_half_gradient) and not is_exact_zero
    )
    # The step may cast to half precision by itself, also in that replay.
    wide = variations.in_float32
    may_be_precision |= (
        is_out_of_range and origin.dtype in HALF and (wide is None or not wide.failed or wide.own.uses_half)
    )
    if origin.source != "op" or (is_huge and not is_at_pole) or may_be_precision:
        return None
    others = variations.other_batches if not variations.recorded.has_trained else None
    also = f", as in {others.failed} of {others.total} other batches" if others and others.failed else ""
    return _blaming(diagnosis, "code", f"The formula is not finite for values that it gets here{also}")


RULES: tuple[Rule, ...] = (
    damaged_optimizer_state,
    negative_rate,
    blank_embedding,
    fused_kernel,
    half_precision,
    drifted_weights,
    stored_value,
    varying_fetch,
    misused_mask,
    random_draw,
    odd_sample,
    singularity,
)
