"""The text of a report's Fix line.

It is a fact about the failing op, the usual cure for a mechanism that was measured, or advice that a replay has
supported. Where there is none of these, the hint is empty.
"""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

import torch

from lightning_nanguard._diagnosis.findings import Definition, Diagnosis, InputFinding
from lightning_nanguard._replay.tracing.lineage import Trail
from lightning_nanguard._replay.tracing.origins import Operand, Origin
from lightning_nanguard._replay.tracing.sites import Site
from lightning_nanguard._utils.precision import dtype_name
from lightning_nanguard._utils.text import some_of
from lightning_nanguard._utils.torch_internals import TORCH_FOLDER

_LOGS = ("log", "log2", "log10", "log1p")
_ROOTS = ("sqrt", "rsqrt", "pow")
_SPREADS = ("std", "var", "std_mean", "var_mean")
_NORMS = ("linalg_vector_norm", "norm", "cdist", "pdist", "euclidean_dist", "hypot", "atan2", "angle", "abs")
_DIVISIONS = ("div", "reciprocal", "remainder", "fmod")
_EXPONENTIALS = ("exp", "exp2", "expm1", "sinh", "cosh")
_DOMAINS = dict.fromkeys(("acos", "asin", "atanh", "erfinv"), "-1 to 1") | {
    "acosh": "1 upwards",
    "logit": "0 to 1",
    "special_ndtri": "0 to 1",
}


class Birth:
    """The properties of an origin from which a hint is chosen."""

    def __init__(self, origin: Origin) -> None:
        site = origin.site
        mask = origin.parent if origin.parent is not None and origin.parent.is_mask else None
        self.origin = origin
        self.op = (site.op if site else "").strip("_").removesuffix("_forward")
        self.ran = (origin.op or "").strip("_")
        """The op that ran. In the backward pass that is a part of the formula for the gradient of ``op``."""
        self.dtype = origin.dtype or torch.float32
        self.in_backward = site is not None and site.phase == "backward"
        self.from_mask = mask is not None
        self.from_distribution = bool(mask and mask.site and "torch/distributions" in _library_path(mask.site))
        self.overflowed = origin.kind != "NaN"
        sizes = [abs(bound) for operand in origin.operands for bound in (operand.low, operand.high)]
        self.has_huge_operand = any(size > 1e15 for size in sizes)

    def forward(self, *ops: str) -> bool:
        return not self.in_backward and self.op in ops

    def backward(self, *ops: str) -> bool:
        return self.in_backward and self.op in ops

    def operand(self, position: int) -> Operand:
        operands = self.origin.operands
        return operands[position] if 0 <= position < len(operands) else Operand()

    def value(self, position: int) -> float:
        """Return an operand's value at the failing element, or NaN if the op doesn't work element by element."""
        value = self.operand(position).value
        return math.nan if value is None else value

    @property
    def averages_no_label(self) -> bool:
        """Whether it is a cross-entropy's mean over no target, also one that divides the sum by hand."""
        is_by_hand = self.divisor == 0 and (self.operand(0).made_by or "").startswith("nll_loss")
        return not self.in_backward and not self.overflowed and (self.op.startswith("nll_loss") or is_by_hand)

    @property
    def divisor(self) -> float:
        """The divisor at the failing element, or NaN if the op that ran doesn't divide."""
        if self.ran == "pow":
            return self.value(0) if self.value(1) < 0 else math.nan
        return self.value(len(self.origin.operands) - 1) if self.ran in (*_DIVISIONS, "rsqrt") else math.nan

    @property
    def log_argument(self) -> float:
        """The number whose logarithm the forward pass takes, or NaN if it takes none."""
        if self.forward("xlogy"):
            return self.value(1)
        return self.value(0) + (self.op == "log1p") if self.forward(*_LOGS) else math.nan

    @property
    def largest_exponent(self) -> float:
        """The argument above which this exponential overflows in its dtype."""
        largest = torch.finfo(self.dtype).max
        if self.op == "exp2":
            return math.log2(largest)
        return math.log(largest) + (math.log(2) if self.op in ("sinh", "cosh") else 0)

    def measured(self, name: str) -> float:
        """Return one of the origin's ``conditions``, or NaN if it was not measured."""
        return self.origin.conditions.get(name, math.nan)


def _library_path(site: Site) -> str:
    return "" if site.library is None else site.library.file.replace("\\", "/")


class Hint(NamedTuple):
    """A way in which an op gives a non-finite value."""

    name: str
    fits: Callable[[Birth], bool]
    fact: str | Callable[[Birth], str]
    """What is true of such an op, with any remedy that follows from that alone."""
    remedy: str = ""
    """Advice that is given only if a replay with such an edit has passed."""


# The first row that fits is used, so the specific ones come first.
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
        "negative_determinant",
        lambda b: b.origin.op == "logdet",
        "The determinant is negative, so it has no logarithm. torch.linalg.slogdet gives that of its absolute value.",
    ),
    Hint(
        "nan_filled_in",
        lambda b: b.origin.source == "constant" and b.op in ("scalar_tensor", "masked_fill", "fill", "full"),
        "This call fills in NaN as a constant. A NaN placeholder spreads even where it is multiplied by 0.",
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
        "A mask's infinity meets 0 or another infinity here. Set the masked entries to 0 with masked_fill before "
        "this op, or mask with a large finite number.",
    ),
    Hint(
        "log_of_probability",
        lambda b: b.log_argument == 0 and b.operand(0).made_by in ("_softmax", "sigmoid"),
        "A probability underflowed to 0 before the log. Use log_softmax, logsigmoid or a loss that takes logits.",
    ),
    Hint(
        "log_of_negative",
        lambda b: b.log_argument < 0,
        lambda b: "log1p is NaN below -1." if b.op == "log1p" else "The log of a negative number is NaN.",
        "Keep its argument inside its domain.",
    ),
    Hint(
        "log_of_zero",
        lambda b: b.log_argument == 0 or (b.backward(*_LOGS, "xlogy") and b.divisor == 0),
        lambda b: f"The log and its slope are infinite at {-1 if b.op == 'log1p' else 0}.",
        "Clamp its argument away from there, by an eps that its dtype can hold.",
    ),
    Hint(
        "root_of_negative",
        lambda b: b.forward(*_ROOTS) and b.value(0) < 0 and not b.overflowed,
        "A root or fractional power of a negative number is NaN.",
        "Clamp its base to a small positive eps.",
    ),
    Hint(
        "learned_exponent",
        lambda b: b.backward("pow") and b.ran == "log" and b.value(0) <= 0,
        "The gradient for an exponent takes the log of the base, which must be positive.",
        "Clamp the base to a small positive eps.",
    ),
    Hint(
        "slope_at_zero",
        lambda b: b.backward(*_ROOTS, *_SPREADS) and b.divisor == 0,
        "The slope of a root is infinite at 0.",
        "Clamp its base to a small eps, or use torch.linalg.vector_norm for a distance.",
    ),
    Hint(
        "norm_at_zero",
        lambda b: b.backward(*_NORMS) and b.divisor == 0,
        "A norm or an angle has no derivative, or no second one, at the origin.",
        "Keep away from it with an eps, as in (x.square().sum(dim) + 1e-12).sqrt().",
    ),
    Hint(
        "edge_of_domain",
        lambda b: b.op in _DOMAINS and (not b.in_backward or abs(b.divisor) < 1e-4),
        lambda b: f"{b.op} is defined from {_DOMAINS[b.op]}, and its slope is infinite at the edge of that range.",
        "Clamp its argument to just inside.",
    ),
    Hint(
        "exp_overflows",
        lambda b: b.op in _EXPONENTIALS and b.ran == b.op and abs(b.value(0)) >= b.largest_exponent,
        lambda b: f"{b.op} overflows above {b.largest_exponent:.3g} in {dtype_name(b.dtype)}.",
        "Clamp its argument, or use sigmoid, softplus, softmax or logsumexp, which don't overflow.",
    ),
    Hint(
        "nothing_to_average",
        lambda b: b.averages_no_label or (b.forward("mean", "nanmean") and b.operand(0).count == 0),
        "The mean is over nothing: the selection is empty or every target is ignored. Take the sum, and divide it by "
        "the count clamped to at least 1.",
    ),
    Hint(
        "repeated_eigenvalues",
        lambda b: b.in_backward and ("svd" in b.op or "eig" in b.op) and abs(b.divisor) < 1e-12,
        lambda b: (
            f"The gradient divides by the gaps between eigenvalues or singular values, and one gap is {b.divisor:.3g}. "
            "The gradients of eigvalsh and svdvals, which give only the values, don't."
        ),
    ),
    Hint(
        "division_by_zero",
        lambda b: b.divisor == 0,
        "The divisor is 0.",
        "Clamp it to an eps that its dtype can hold.",
    ),
    Hint(
        "tiny_divisor",
        lambda b: abs(b.divisor) < 1e-4 and abs(b.divisor) ** 2 * torch.finfo(b.dtype).max < 1e4,
        lambda b: (
            f"The divisor is so small ({b.divisor:.3g}) that the {'gradient' if b.in_backward else 'quotient'} "
            "overflows."
        ),
        "Clamp it away from 0, or work with logs.",
    ),
    Hint(
        "weight_without_direction",
        lambda b: "weight_norm" in b.op and not b.overflowed and not b.has_huge_operand,
        "Weight normalisation divides by the norm of each row of the weight, so no row may be all 0.",
    ),
    Hint(
        "singular_matrix",
        lambda b: b.measured("condition_number") * torch.finfo(b.dtype).eps > 0.1,
        lambda b: (
            f"The matrix is singular in {dtype_name(b.dtype)}: its condition number is "
            f"{b.measured('condition_number'):.3g}."
        ),
    ),
    Hint(
        "spread_of_one",
        lambda b: b.forward(*_SPREADS) and not b.overflowed and b.operand(0).count <= math.prod(b.origin.shape),
        "The unbiased spread of fewer than two values is 0/0. With correction=0 it is 0, which is no use as a divisor. "
        "Treat that case apart or, if it comes from a short last batch, pass drop_last=True to the DataLoader.",
    ),
    Hint(
        "ctc_too_short",
        lambda b: b.measured("frames") < b.measured("needed_frames"),
        lambda b: (
            f"An input has {b.measured('frames')} frames and its target needs {b.measured('needed_frames')}, so no "
            "alignment exists. Subsample less, or pass zero_infinity=True to leave such samples out."
        ),
    ),
    Hint(
        "half_overflows",
        lambda b: b.overflowed and b.dtype == torch.float16,
        "The result is beyond 65504, the largest float16. bfloat16 and float32 reach 3e38.",
    ),
)
HIDDEN = "Dropping the value later, as torch.where does, is not enough, since the backward pass multiplies it by 0."
IN_FLOAT32 = "The usual cure is to compute this part, and what uses its result, in float32."

_GAP = "If it marks a gap, replace it before any arithmetic, as with torch.where: multiplying by a mask of 0 gives NaN."
STATE_HINTS = {
    "input": f"The batch held this value before the model saw it. {_GAP} Otherwise look at the stored sample, the "
    "transforms and the collate function.",
    "input_cast": "The cast to float16 overflows above 65504. Scale the feature in the dataset, or keep it in float32.",
    "initial": "It was non-finite before any update. Resume from a finite checkpoint, or with a fresh optimizer.",
    "compiled": "A replay, which is in eager mode, is finite. Fused kernels round differently and draw other random "
    "numbers. Run this part without torch.compile, or narrow it down with torch.compiler.disable.",
    "spike": "Look at this batch: `load_batch` reads it from the bundle.",
    "learning_rate": "Correct the schedule, so that it gives a finite learning rate at every step.",
    "negative_rate": "Correct the schedule, so that the learning rate stays at or above 0 for the whole run.",
    "epsilon": "With an eps of 0 the update divides by 0. Use mixed precision, or an eps of at least 1e-4 with float16 "
    "weights.",
    "zero_epsilon": "With an eps of 0 the update divides by 0. Use an eps of at least 1e-8.",
    "moment": "The optimizer's running average of the gradient, or of its square, overflowed.",
    "update": "The gradients were finite, so the value came from the update or from code that writes to this tensor "
    "between steps.",
}
STORED = "It was non-finite before this step. Check where it is computed or loaded."

_CAUSE_HINTS = {
    "cancellation": "Two nearly equal numbers were subtracted, and only their rounding error is left. If this is a "
    "variance or a squared distance that subtracts squares, subtract first and square afterwards, as torch.var does.",
    "epsilon": "The eps that should keep this from 0 is too small for the dtype, and rounds away. float16 needs an eps "
    "of at least 1e-4.",
    "underflow": "A positive value became too small for its dtype and was rounded to 0.",
    "rounding": "A value came so close to its limit that the difference rounded to 0.",
}
_IN_LOG_SPACE = "Keep this part in log space, with log_softmax, logsigmoid or logsumexp, or clamp the value."
_SATURATION_HINTS = {
    "sigmoid": "The sigmoid saturated, and was rounded to 1. sigmoid(-x) gives 1 - sigmoid(x) without that loss, and "
    "logsigmoid(-x) its logarithm.",
    "tanh": "The tanh saturated, and was rounded to 1. 2 * (log(2) - x - softplus(-2 * x)) gives log(1 - tanh(x)**2) "
    "without that loss.",
}
_LIBRARY_HINTS = {
    "nothing_to_average": "Every label of this batch is ignored (-100), so the loss is a mean over nothing. Look at "
    "the code that masks or truncates the labels.",
    "fully_masked_row": "A row of the attention mask hides every position, as happens for an empty or all-padding "
    "sample. Leave one position of each row visible.",
}
_NOTHING_TO_SCORE = (
    "The divisor is a count of 0: {} has nothing to score, as when truncation or a mask leaves nothing. Find out why. "
    "If that is meant, clamp the count to at least 1."
)
_MORE_TELLING_THAN_THEIR_CAUSE = ("log_of_probability", "half_overflows", "exp_overflows")


def hint_for(origin: Origin | None, loss_is_finite: bool, diagnosis: Diagnosis) -> str:
    """Return the hint for a failing op, or for a gradient norm that overflows if ``origin`` is ``None``."""
    blame = diagnosis.blame
    trail = diagnosis.trail
    if diagnosis.advice:
        return diagnosis.advice
    if blame == "state" and diagnosis.sources:
        return f"Check {diagnosis.sources[0]} where it is computed or loaded.{about_unsaved(diagnosis.definition)}"
    sentences = []
    if blame == "sample" and diagnosis.is_cured_by_data_edit:
        sentences.append("Correct or filter this sample, unless such values are meant.")
    elif blame == "loader":
        sentences.append("Keep the random transforms from making such a batch, or make the step accept it.")
    if origin is None:
        return " ".join(sentences)

    birth = Birth(origin)
    if trail is not None and trail.is_count and birth.divisor == 0 and not birth.averages_no_label:
        return _NOTHING_TO_SCORE.format("the sample" if diagnosis.rows.rows else "the batch")
    name, fact, remedy = _about_op(birth, trail)
    gives_remedy = diagnosis.is_cured_by_code_edit and not sentences and not (trail and trail.is_far_outside_domain)
    if gives_remedy:
        sentences += [fact, remedy]
    elif name != "division_by_zero" or trail is None:  # otherwise the Why and Cause lines have said it
        sentences.append(fact)
    if blame == "precision":
        sentences.append(IN_FLOAT32)
    if loss_is_finite and not birth.in_backward:
        sentences.append(HIDDEN)
    return " ".join(filter(None, sentences))


def hint_for_input(finding: InputFinding, diagnosis: Diagnosis) -> str:
    """Return the hint for a non-finite input."""
    birth = diagnosis.birth
    if finding.is_carried:
        return (
            "This is no data: the model returned it earlier, and the loop passes it back in. No skip or rollback "
            "reaches it, so reset it when it is not finite."
        )
    if diagnosis.blame == "sample":
        return f"Fix or filter this sample in the dataset. {_GAP}"
    if diagnosis.blame != "loader":
        return STATE_HINTS["input_cast" if diagnosis.blame == "precision" else "input"]
    if birth is not None and birth.source == "constant":
        return "The loader fills this value in. Pad or fill with a finite one, or replace it before any arithmetic."
    if birth is not None and (birth.source == "op" or birth.numpy_errors):
        fact = _about_op(Birth(birth), None)[1] if birth.source == "op" else ""
        return f"Fix this line of the loader, or its input from earlier transforms. {fact}".strip()
    return "Fix the loader's transform or collate function, and keep the samples."


def hint_for_stored(diagnosis: Diagnosis) -> str:
    """Return the hint for a tensor that was non-finite before the step."""
    definition = diagnosis.definition
    if diagnosis.birth is not None:
        fact = _about_op(Birth(diagnosis.birth), None)[1]
        return f"Fix the line under Born: it makes a value that the model keeps for later steps. {fact}".strip()
    if definition is None:
        return STATE_HINTS["initial"]
    if definition.line is not None and re.search(r"empty|Tensor\(", definition.line.source):
        return "It is allocated without values. Initialise it, also where a checkpoint lacks it."
    if definition.is_in_checkpoints:
        return "Check how it is initialised or computed, and any checkpoint that it came from."
    return f"No checkpoint holds it, so look at the code that computes it.{about_unsaved(definition)}"


def about_unsaved(definition: Definition | None) -> str:
    """Return a further sentence for a buffer that no checkpoint holds, and otherwise nothing."""
    if definition is None or not definition.unsaved_buffers:
        return ""
    names = some_of(definition.unsaved_buffers, 4)
    return f" After to_empty or a load through the meta device, compute the unsaved buffers again: {names}."


def _about_op(birth: Birth, trail: Trail | None) -> tuple[str, str, str]:
    """Return the name, the fact and the remedy of the hint that fits. They are empty if none does."""
    hint = next((hint for hint in HINTS if hint.fits(birth)), Hint("", bool, ""))
    if trail is not None and trail.event in _CAUSE_HINTS and hint.name not in _MORE_TELLING_THAN_THEIR_CAUSE:
        fact = _SATURATION_HINTS.get(trail.saturated_op or "", _CAUSE_HINTS[trail.event])
        return trail.event, fact, _IN_LOG_SPACE if trail.event == "underflow" else ""
    library = None if birth.origin.site is None else birth.origin.site.library
    is_in_library = library is not None and not library.file.startswith(TORCH_FOLDER)
    if is_in_library and hint.name in _LIBRARY_HINTS and (hint.name != "nothing_to_average" or birth.averages_no_label):
        return hint.name, _LIBRARY_HINTS[hint.name], ""
    return hint.name, hint.fact if isinstance(hint.fact, str) else hint.fact(birth), hint.remedy
