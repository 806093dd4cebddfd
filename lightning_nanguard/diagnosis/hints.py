"""A cause and a fix for each kind of birth. The first row that fits wins, so specific rows come first."""

import re
from collections.abc import Callable
from typing import NamedTuple

import torch

from lightning_nanguard._compat.frames import TORCH_FOLDER
from lightning_nanguard.base.text import some_of
from lightning_nanguard.diagnosis.findings import Definition, Diagnosis, InputFinding
from lightning_nanguard.rerun.tracing.lineage import Trail
from lightning_nanguard.rerun.tracing.origins import Operand, Origin
from lightning_nanguard.rerun.tracing.sites import Site


class Birth:
    """What a hint may ask about an origin."""

    def __init__(self, origin: Origin) -> None:
        site = origin.site
        self.origin = origin
        self.op = (site.op if site else "").strip("_").removesuffix("_forward")
        self.in_backward = site is not None and site.phase == "backward"
        self.in_custom_backward = site is not None and site.is_custom_backward
        mask = origin.parent if origin.parent is not None and origin.parent.is_mask else None
        self.from_mask = mask is not None
        self.from_distribution = bool(mask and mask.site and "torch/distributions" in _library_path(mask.site))
        self.overflowed = origin.kind != "NaN"
        self.has_huge_operand = any(max(abs(operand.low), abs(operand.high)) > 1e15 for operand in origin.operands)

    def forward(self, *ops: str) -> bool:
        return not self.in_backward and self.op in ops

    def backward(self, *ops: str) -> bool:
        return self.in_backward and self.op in ops

    def operand(self, position: int) -> Operand:
        operands = self.origin.operands
        return operands[position] if 0 <= position < len(operands) else Operand()

    @property
    def averages_no_label(self) -> bool:
        """Whether it is a cross-entropy's mean over no target, also one that divides the sum by hand."""
        is_by_hand = self.divisor == 0 and (self.operand(0).made_by or "").startswith("nll_loss")
        return not self.in_backward and not self.overflowed and (self.op.startswith("nll_loss") or is_by_hand)

    @property
    def divisor(self) -> float | None:
        """The divisor at the guilty element, if the op divides."""
        if self.forward("pow"):
            return self.operand(0).value if (self.operand(1).value or 0) < 0 else None
        divides = self.op in _DIVISIONS or self.forward("rsqrt")
        return self.operand(len(self.origin.operands) - 1).value if divides else None


def _library_path(site: Site) -> str:
    return "" if site.library is None else site.library.file.replace("\\", "/")


class Hint(NamedTuple):
    """A kind of birth, and the advice for it."""

    name: str
    fits: Callable[[Birth], bool]
    text: str


_LOGS = ("log", "log2", "log10", "log1p", "xlogy")
_ROOTS = ("sqrt", "rsqrt", "pow")
_SPREADS = ("std", "var", "std_mean", "var_mean")
_NORMS = ("linalg_vector_norm", "norm", "cdist", "pdist", "euclidean_dist", "hypot", "atan2", "angle", "abs")
_BOUNDED = ("acos", "asin", "acosh", "atanh", "erfinv", "logit", "special_ndtri")
_SOLVERS = ("solve", "inv", "slogdet", "linalg_det", "linalg_qr", "linalg_lu", "cholesky")
_DIVISIONS = ("div", "reciprocal", "remainder", "fmod")

HINTS = (
    Hint(
        "uninitialized",
        lambda b: b.origin.source == "uninitialized",
        "This memory is read before all of it is written, and may hold anything. Allocate it with torch.zeros.",
    ),
    Hint(
        "raw_kernel",
        lambda b: b.origin.source == "kernel",
        "A kernel outside torch's own ops, such as one from Triton or a C++ extension, made this value. Run its plain "
        "PyTorch version on the same step to see which op inside it fails.",
    ),
    Hint(
        "nan_filled_in",
        lambda b: b.origin.source == "constant" and b.op in ("scalar_tensor", "masked_fill", "fill", "full"),
        "This call fills in NaN. If that is your placeholder, use a finite one. If not, it marks an argument outside "
        "the function's domain, as logdet does for a negative determinant, where slogdet works.",
    ),
    Hint(
        "nan_from_outside",
        lambda b: b.origin.source in ("constant", "external"),
        "The value was already non-finite when it reached torch: a constant, a NumPy result or a tensor kept from "
        "before the step. Fix it at its source.",
    ),
    Hint(
        "outside_support",
        lambda b: b.from_distribution,
        "A distribution gives this value a probability of 0, so its log-probability or divergence is infinite. Keep "
        "the values inside its support, and its probabilities above 0.",
    ),
    Hint(
        "fully_masked_row",
        lambda b: b.from_mask and not b.in_backward and ("softmax" in b.op or "attention" in b.op),
        "Every entry of a row is masked with -inf, so its softmax is 0/0. Keep one entry of each row visible, or mask "
        "with torch.finfo(dtype).min and zero those rows afterwards.",
    ),
    Hint(
        "fully_masked_sum",
        lambda b: b.from_mask and b.backward("logsumexp", "logaddexp", "logcumsumexp"),
        "Every term of this sum is masked with -inf, and its gradient is then 0/0. Mask with a large finite number.",
    ),
    Hint(
        "mask_in_backward",
        lambda b: b.from_mask and b.in_backward,
        "The mask is applied before this op, whose gradient then multiplies 0 by infinity. Apply the mask after it.",
    ),
    Hint(
        "mask_in_loss",
        lambda b: b.from_mask and b.overflowed,
        "A masked entry counts in the loss, as when the target is a masked class. Leave masked entries out of it.",
    ),
    Hint(
        "mask_in_arithmetic",
        lambda b: b.from_mask,
        "A deliberate infinity meets 0 or another infinity here. Set the masked entries to 0 with masked_fill before "
        "this op, or mask with a large finite number.",
    ),
    Hint(
        "custom_backward",
        lambda b: b.in_custom_backward,
        "This hand-written backward or hook fails on values that the forward pass handles. Clamp its divisors away "
        "from 0, write it with stable ops such as sigmoid and softplus, or let autograd derive it.",
    ),
    Hint(
        "log_of_probability",
        lambda b: b.forward(*_LOGS) and b.operand(0).value == 0 and b.operand(0).made_by in ("_softmax", "sigmoid"),
        "A probability underflowed to 0 before the log. Use log_softmax, logsigmoid or a loss that takes logits.",
    ),
    Hint(
        "log_of_negative",
        lambda b: b.forward(*_LOGS) and not b.overflowed,
        "The log of a negative number is NaN. Make the value positive first, with softplus for example.",
    ),
    Hint(
        "log_of_zero",
        lambda b: b.op in _LOGS,
        "The log and its slope are infinite at 0. Clamp its argument away from there, in float32: in half precision "
        "a small epsilon rounds to 0, and 1 - epsilon to 1.",
    ),
    Hint(
        "root_of_negative",
        lambda b: b.forward(*_ROOTS) and (b.operand(0).value or 0) < 0 and not b.overflowed,
        "A root or fractional power of a negative number is NaN. Use clamp(min=1e-12) before it.",
    ),
    Hint(
        "learned_exponent",
        lambda b: b.backward("pow") and b.origin.op == "log",
        "The gradient for an exponent takes the log of the base, which must be positive. Use clamp(min=1e-12) on it.",
    ),
    Hint(
        "slope_at_zero",
        lambda b: b.backward(*_ROOTS, *_SPREADS),
        "The slope of a root is infinite at 0. Use clamp(min=1e-12) before the root, or torch.linalg.vector_norm "
        "for a distance.",
    ),
    Hint(
        "norm_at_zero",
        lambda b: b.backward(*_NORMS),
        "A norm or an angle has no derivative, or no second one, at the origin. Keep away from it, as in "
        "(x.square().sum(dim) + 1e-12).sqrt().",
    ),
    Hint(
        "edge_of_domain",
        lambda b: b.op in _BOUNDED,
        "The argument is on or past the edge of this function's domain, often by rounding. Clamp it 1e-6 inside.",
    ),
    Hint(
        "exp_overflows",
        lambda b: b.forward("exp", "exp2", "expm1", "sinh", "cosh"),
        "The exponential overflows above 88 (11 in float16). Use sigmoid, softplus, softmax or logsumexp, which are "
        "stable, or clamp the exponent.",
    ),
    Hint(
        "nothing_to_average",
        lambda b: b.averages_no_label or (not b.in_backward and not b.overflowed and b.operand(0).count == 0),
        "The mean is over nothing: the selection is empty or every target is ignored. Take the sum, and divide it by "
        "the count clamped to at least 1.",
    ),
    Hint(
        "division_by_zero",
        lambda b: b.divisor == 0,
        "The divisor is 0. Use clamp(min=eps) on it, with an eps that its dtype can hold.",
    ),
    Hint(
        "tiny_divisor",
        lambda b: b.op in _DIVISIONS,
        "The divisor is so small that the quotient overflows, or its gradient, which divides twice. Clamp it away "
        "from 0, or work with logs.",
    ),
    Hint(
        "weight_without_direction",
        lambda b: "weight_norm" in b.op,
        "Weight normalisation divides by the weight's norm, which is 0. Start from small random values, not zeros.",
    ),
    Hint(
        "singular_matrix",
        lambda b: any(name in b.op for name in _SOLVERS),
        "The matrix is singular, or nearly so. Add a small multiple of the identity to it, or use torch.linalg.pinv.",
    ),
    Hint(
        "spread_of_one",
        lambda b: b.forward(*_SPREADS) and not b.overflowed,
        "The unbiased spread of fewer than two values is 0/0. Pass correction=0, or treat that case apart.",
    ),
    Hint(
        "ctc_too_short",
        lambda b: "ctc" in b.op,
        "An input has fewer frames than its target needs, so no alignment exists. Pass zero_infinity=True, or "
        "subsample less.",
    ),
    Hint(
        "repeated_eigenvalues",
        lambda b: b.in_backward and any(name in b.op for name in ("svd", "eig")),
        "The gradient divides by the gaps between eigenvalues or singular values, and two are equal. Add a small "
        "diagonal of distinct values, or use only the values (eigvalsh, svdvals).",
    ),
    Hint(
        "half_overflows",
        lambda b: b.overflowed and b.origin.dtype == torch.float16,
        "The result is beyond 65504, the largest float16. Run this op in float32 or the model in bfloat16, or scale "
        "its operands down first.",
    ),
    Hint(
        "power_overflows",
        lambda b: b.forward("pow", "prod", "cumprod") and b.overflowed and not b.has_huge_operand,
        "This power or product grows beyond what its dtype can hold. Work with its logarithm, or clamp its operands.",
    ),
    Hint(
        "overflow",
        lambda b: b.has_huge_operand,
        "The operands were already huge, and the result overflowed. Normalise the inputs, or bound the values that "
        "grow, with a normalisation layer or tanh for example.",
    ),
)
FALLBACK = "No known cause fits. Compare the operands above with the domain of this op, and keep them inside it."
IN_LIBRARY = " The op lies in a library, so look first at the data and the settings that you give it."
HIDDEN = (
    " Dropping the value later, as torch.where does, is not enough, since the backward pass still multiplies it by 0."
)

STATE_HINTS = {
    "input": "The batch held this value before the model saw it. Look at the stored sample, and then at each transform "
    "and the collate function.",
    "input_cast": "The batch held this value before the model saw it, probably since the cast to float16 overflows "
    "above 65504. Scale the feature in the dataset, or use mixed precision.",
    "initial": "It was non-finite before any update. Resume from a sound checkpoint, or with a fresh optimizer.",
    "compiled": "A replay, which is in eager mode, is finite. Fused kernels round differently and draw other random "
    "numbers. Run this part without torch.compile, or narrow it down with torch.compiler.disable.",
    "spike": "Look at this batch: `load_batch` reads it from the bundle. If it is ordinary and spikes keep coming, "
    "lower the learning rate or clip the gradients.",
    "grad_norm": "The squares of this gradient overflow, so clipping would zero every gradient and Adam's second "
    "moment would become Inf. Normalise or clamp the inputs of this layer.",
    "learning_rate": "The schedule gave a non-finite rate, often by dividing by a phase of 0 steps. Make every phase "
    "at least one step long.",
    "epsilon": "The optimizer's eps rounds to 0 in the weights' dtype, so the update divides by 0. Use mixed "
    "precision, or an eps of at least 1e-4 with float16 weights.",
    "zero_epsilon": "The optimizer's eps is 0, so the update divides by 0. Use an eps of at least 1e-8.",
    "moment": "The optimizer's running average of the gradient or its square overflowed. Clip the gradients, or keep "
    "the weights in float32.",
    "update": "The gradients were finite, so the value came from the update or from code that writes to this tensor "
    "between steps. Check any such code, then lower the learning rate.",
}
STORED = "It was non-finite before this step. Check where it is computed or loaded."


CAUSE_HINTS = {
    "cancellation": "Two nearly equal numbers were subtracted, and only their rounding error is left. A clamp would "
    "hide that. Subtract the mean or take the difference first and square afterwards, as torch.var does, or compute "
    "this part in float64.",
    "epsilon": "The eps that should keep this from 0 is too small for the dtype, and rounds away. Compute this part in "
    "float32, or use an eps of at least 1e-4 in float16.",
    "underflow": "A positive value became too small for its dtype and was rounded to 0. Keep this part in log space, "
    "with log_softmax, logsigmoid or logsumexp, or clamp the value if so small a one doesn't matter.",
    "rounding": "A value came so close to its limit that the difference rounded to 0. Compute this part in float32, "
    "with log1p, expm1 or logsigmoid where they fit, and keep the value further from the limit than the dtype's step.",
}
WEIGHTS = (
    "Training has driven the weights there, and a clamp at this op would only hide that. Lower the learning rate, "
    "lengthen the warm-up, or add weight decay, gradient clipping or a normalisation layer."
)
BOUND_IT = (
    "Keep {} in its range: clamp it after each step, or learn it through softplus or sigmoid. If it only followed a "
    "divergence, lower the learning rate or scale the targets."
)
DATA_HINTS = {
    "large": "The input holds a value far beyond its usual range. Fix, clip or rescale it in the dataset.",
    "negative": "The data is negative where this op needs it positive. Shift or filter it in the dataset, and check "
    "that no earlier step has standardised it. If such values are meant, clamp them before the op.",
}
LIBRARY_HINTS = {
    "nothing_to_average": "Every label of this batch is ignored (-100), probably since truncation cut off all the "
    "tokens that count. Raise the maximum length, or truncate the prompt instead.",
    "fully_masked_row": "A row of the attention mask hides every position, as happens for an empty or all-padding "
    "sample. Leave one position of each row visible.",
    "half_overflows": "This model's values are too large for float16. Train it in bfloat16 or float32.",
}
NOTHING_TO_SCORE = (
    "The divisor is a count of 0: {} has nothing to score, as when truncation or a mask leaves nothing. Find out why. "
    "If that is meant, clamp the count to at least 1."
)
# These say more about one op than its cause does.
_KEPT = ("custom_backward", "log_of_probability", "half_overflows", "exp_overflows", "power_overflows")


def hint_for(origin: Origin, loss_is_finite: bool, diagnosis: Diagnosis) -> str:
    """Return the advice for a guilty op. It follows from the blame, where there is one."""
    blame, trail = diagnosis.blame, diagnosis.trail
    symptom = None if trail is None else trail.symptom
    if diagnosis.advice:
        return diagnosis.advice
    if blame == "weights" or (blame is None and diagnosis.is_diverging and symptom == "large"):
        return WEIGHTS
    if blame == "state" and diagnosis.sources:
        correct = f"Correct {diagnosis.sources[0]} where it is computed or loaded.{about_unsaved(diagnosis.definition)}"
        return f"{correct} If it is right: {_lowered(_of_op(origin))}"
    if blame == "sample" and symptom in DATA_HINTS and trail is not None and trail.site is None:
        return DATA_HINTS[symptom]
    if trail is not None and trail.is_count and Birth(origin).divisor == 0 and not Birth(origin).averages_no_label:
        return NOTHING_TO_SCORE.format("the sample" if diagnosis.rows.rows else "the batch")
    text = _of_op(origin, trail) + (HIDDEN if loss_is_finite and not Birth(origin).in_backward else "")
    if blame == "sample":
        return f"Fix or filter this sample. If such samples are meant: {_lowered(text)}"
    if blame == "loader":
        return f"Keep the random transforms from making such a batch, or else guard the op: {_lowered(text)}"
    if blame == "precision" and "float32" not in text:
        return f"Compute this part in float32. Otherwise: {_lowered(text)}"
    return text


def hint_for_input(finding: InputFinding, diagnosis: Diagnosis) -> str:
    """Return the advice for a non-finite input."""
    birth = diagnosis.birth
    if finding.is_carried:
        return (
            "This is no data: the model returned it earlier, and the loop passes it back in. No skip or rollback "
            "reaches it, so reset it when it is not finite. If it grew there, lower the learning rate or clip."
        )
    if diagnosis.blame == "sample":
        return "Fix or filter this sample in the dataset. If the value marks a gap, fill it in or mask it in the model."
    if diagnosis.blame != "loader":
        return STATE_HINTS["input_cast" if finding.is_half and finding.kind != "NaN" else "input"]
    if birth is not None and birth.source == "op":
        return f"Mend that line of the loader, or what earlier transforms give it. {_of_op(birth)}"
    if birth is not None and birth.source == "constant":
        return "The loader fills this value in. Pad or fill with a finite one, or mask it before the model computes."
    if birth is not None and birth.numpy_errors:
        return (
            "Mend that line of the loader, or what earlier transforms give it. NumPy most often reports this for a "
            "division by 0, or the log or root of a value that is not positive."
        )
    return "Mend the loader's transform or collate function, and keep the samples."


def hint_for_stored(definition: Definition | None) -> str:
    """Return the advice for a tensor that was non-finite before the step, by how it can have come to be."""
    if definition is None:
        return STATE_HINTS["initial"]
    if definition.line is not None and re.search(r"empty|Tensor\(", definition.line.source):
        return "It is allocated without values. Initialise it, also where a checkpoint lacks it."
    if definition.is_in_checkpoints:
        return "It was computed or loaded like this. Check how it is initialised, and any checkpoint that it came from."
    return (
        "No checkpoint holds it, so look at the code that computes it. A division by 0, or a root or log outside its "
        f"domain, is the usual cause.{about_unsaved(definition)}"
    )


def about_unsaved(definition: Definition | None) -> str:
    """Return a further sentence for a buffer that no load fills, and otherwise nothing."""
    if definition is None or not definition.unsaved_buffers:
        return ""
    names = some_of(definition.unsaved_buffers, 4)
    return f" After to_empty or a load through the meta device, compute the unsaved buffers again: {names}."


def _of_op(origin: Origin, trail: Trail | None = None) -> str:
    birth, library = Birth(origin), None if origin.site is None else origin.site.library
    name, text = next(((hint.name, hint.text) for hint in HINTS if hint.fits(birth)), ("", FALLBACK))
    if trail is not None and trail.event in CAUSE_HINTS and name not in _KEPT:
        return CAUSE_HINTS[trail.event]
    if library is None or library.file.startswith(TORCH_FOLDER):
        return text
    has_own_hint = name in LIBRARY_HINTS and (name != "nothing_to_average" or birth.averages_no_label)
    return LIBRARY_HINTS[name] if has_own_hint else text + IN_LIBRARY


def _lowered(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:]
