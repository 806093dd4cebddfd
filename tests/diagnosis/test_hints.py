"""Each hint appears for its failure, and the fix that it suggests cures that failure."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lightning_nanguard import LoopGuard, NonFiniteError, diagnose
from lightning_nanguard.diagnosis.hints import FALLBACK, HINTS, STATE_HINTS
from tests.support.helpers import INF, NAN

EYE = torch.eye(4, dtype=torch.bool)
ALL = torch.ones(4, 4, dtype=torch.bool)
IGNORED = torch.full((4,), -100)
OUTSIDE = np.array([NAN, 1, 1, 1], dtype="f")


class Softplus(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, stable):
        ctx.x, ctx.stable = x.detach(), stable
        return F.softplus(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.x.sigmoid() if ctx.stable else ctx.x.exp() / (1 + ctx.x.exp())), None


def zeros(w):
    return w - w.detach()


def half_filled(w, allocate):
    scratch = allocate(4, 4)
    scratch[:2] = w[:2]
    return scratch


def ctc(w, **kwargs):
    return F.ctc_loss(w.log_softmax(1)[:2, None], torch.tensor([[1, 2, 3]]), [2], [3], **kwargs)


def entropy(log_p, cleaned):
    return log_p.exp() * cleaned


def masked(w):
    return w.masked_fill(EYE, -INF)


def half_normal(w, value):
    return torch.distributions.HalfNormal(w, validate_args=False).log_prob(torch.tensor(value))


def weight_norm(w, direction):
    return torch._weight_norm(direction, w[:, :1].contiguous(), 0)


def inverse(matrix):
    return torch.linalg.inv_ex(matrix).inverse


def negative_determinant(w):
    return torch.diag(w[0] * torch.tensor([-1, 1, 1, 1]))


def eigenvectors(matrix):
    return torch.linalg.eigh(matrix).eigenvectors * torch.arange(16.0).view(4, 4)


CURES = {
    "uninitialized": (lambda w: half_filled(w, torch.empty), lambda w: half_filled(w, torch.zeros)),
    "nan_from_outside": (lambda w: w * torch.tensor(OUTSIDE), lambda w: w * torch.tensor(OUTSIDE).nan_to_num()),
    "nan_filled_in": (lambda w: negative_determinant(w).logdet(), lambda w: negative_determinant(w).slogdet()[1]),
    "outside_support": (lambda w: half_normal(w, -1.0), lambda w: half_normal(w, 1.0)),
    "learned_exponent": (lambda w: (-w) ** (zeros(w) + 2), lambda w: (-w).clamp(min=1e-12) ** (zeros(w) + 2)),
    "weight_without_direction": (lambda w: weight_norm(w, zeros(w)), lambda w: weight_norm(w, 0.01 * w)),
    "singular_matrix": (lambda w: inverse(zeros(w)), lambda w: inverse(zeros(w) + 1e-3 * EYE)),
    "power_overflows": (lambda w: 10 ** (50 * w), lambda w: 10 ** (50 * w).clamp(max=20)),
    "fully_masked_row": (
        lambda w: w.masked_fill(ALL, -INF).softmax(1),
        lambda w: w.masked_fill(ALL, torch.finfo(w.dtype).min).softmax(1).masked_fill(ALL, 0),
    ),
    "fully_masked_sum": (
        lambda w: (w + torch.full((4,), -INF)).logsumexp(1).exp(),
        lambda w: (w + torch.full((4,), -1e9)).logsumexp(1).exp(),
    ),
    "mask_in_backward": (lambda w: (masked(w) / w[0, 0]).softmax(1), lambda w: masked(w / w[0, 0]).softmax(1)),
    "mask_in_loss": (
        lambda w: F.cross_entropy(masked(w), torch.tensor([0, 0, 0, 0])),
        lambda w: F.cross_entropy(masked(w), torch.tensor([-100, 0, 0, 0])),
    ),
    "mask_in_arithmetic": (
        lambda w: entropy(masked(w), masked(w)),
        lambda w: entropy(masked(w), masked(w).masked_fill(EYE, 0)),
    ),
    "custom_backward": (lambda w: Softplus.apply(100 * w, False), lambda w: Softplus.apply(100 * w, True)),
    "log_of_probability": (lambda w: (1e4 * w).softmax(1).log(), lambda w: (1e4 * w).log_softmax(1)),
    "log_of_negative": (lambda w: (-w).log(), lambda w: F.softplus(-w).log()),
    "log_of_zero": (lambda w: zeros(w).log(), lambda w: zeros(w).clamp(min=1e-12).log()),
    "root_of_negative": (lambda w: (-w).pow(0.3), lambda w: (-w).clamp(min=1e-12).pow(0.3)),
    "slope_at_zero": (lambda w: zeros(w).sqrt(), lambda w: zeros(w).clamp(min=1e-12).sqrt()),
    "norm_at_zero": (
        lambda w: torch.hypot(zeros(w)[0], zeros(w)[1]),
        lambda w: (zeros(w)[:2].square().sum(0) + 1e-12).sqrt(),
    ),
    "edge_of_domain": (lambda w: (zeros(w) + 1).acos(), lambda w: (zeros(w) + 1).clamp(max=1 - 1e-6).acos()),
    "exp_overflows": (lambda w: 1 / (1 + (100 * w).exp()), lambda w: (-100 * w).sigmoid()),
    "division_by_zero": (lambda w: w / zeros(w), lambda w: w / zeros(w).clamp(min=1e-6)),
    "tiny_divisor": (lambda w: w / (w * 1e-25), lambda w: w / (w * 1e-25).clamp(min=1e-6)),
    "spread_of_one": (lambda w: w[:1].var(0), lambda w: w[:1].var(0, correction=0)),
    "nothing_to_average": (
        lambda w: F.cross_entropy(w, IGNORED),
        lambda w: F.cross_entropy(w, IGNORED, reduction="sum") / (IGNORED >= 0).sum().clamp(min=1),
    ),
    "ctc_too_short": (ctc, lambda w: ctc(w, zero_infinity=True)),
    "repeated_eigenvalues": (
        lambda w: eigenvectors(zeros(w)),
        lambda w: eigenvectors(zeros(w) + torch.diag(torch.arange(4.0)) * 1e-3),
    ),
    "half_overflows": (lambda w: (300 * w).half().square(), lambda w: (300 * w).bfloat16().square()),
    "overflow": (lambda w: (1e20 * w) @ (1e20 * w), lambda w: (1e20 * w).tanh() @ (1e20 * w).tanh()),
}


def examine(function):
    torch.manual_seed(0)
    weight = (torch.rand(4, 4) + 1).requires_grad_()
    return diagnose(weight, lambda batch: function(weight).float().sum(), None)


@pytest.mark.parametrize("hint", [hint for hint in HINTS if hint.name != "raw_kernel"], ids=lambda hint: hint.name)
def test_suggested_fix_cures_the_failure(hint):
    broken, fixed = CURES[hint.name]
    assert examine(broken).culprit.hint.startswith(hint.text)
    assert examine(fixed) is None


@pytest.mark.parametrize(
    ("function", "name", "why"),
    [
        (lambda w: zeros(w).pow(-0.5), "division_by_zero", "pow(0, -0.5) gave Inf at [0, 0] of float32[4, 4]"),
        (lambda w: (zeros(w) + 1.5).logit(), "edge_of_domain", "logit(1.5) gave NaN at [0, 0] of float32[4, 4]"),
        (
            lambda w: ((zeros(w) + 2j) / (w * ~EYE.flip(0) * 1j)).imag,
            "division_by_zero",
            "at [0, 3] of complex64[4, 4]",
        ),
    ],
)
def test_hint_fits_the_values(function, name, why):
    culprit = examine(function).culprit
    assert culprit.hint.startswith(next(hint.text for hint in HINTS if hint.name == name))
    assert dict(culprit.evidence)["Why"].endswith(why)


def test_unfamiliar_failure_gets_the_honest_fallback():
    assert examine(lambda w: torch.lgamma(zeros(w))).culprit.hint == FALLBACK


def first_hint(x=(1.0, 1.0), start=1.0, dtype=torch.float32, clip=False, optimizer=torch.optim.Adam, **settings):
    weight = torch.full((2,), start, dtype=dtype, requires_grad=True)
    optimizer = optimizer([weight], lr=settings.pop("lr", 0.01), **settings)
    guard = LoopGuard(weight, optimizer, action="raise", save_bundles=False)
    try:
        for batch in torch.tensor([(1.0, 0.0), x]).to(dtype):
            optimizer.zero_grad()
            guard.backward(lambda batch: (weight * batch).sum(), batch)
            if clip:
                torch.nn.utils.clip_grad_norm_([weight], 1.0)
            optimizer.step()
        guard.verify()
    except NonFiniteError as error:
        return error.incident.culprit.hint


def huge_rate(parameters, lr):
    optimizer = torch.optim.SGD(parameters)
    optimizer.param_groups[0]["lr"] = lr
    return optimizer


HALF = {"dtype": torch.float16, "eps": 1e-4}
STATE_CURES = {
    "input": ({"x": (NAN, 1)}, {"x": (0.0, 1)}),
    "input_cast": (HALF | {"x": (1e5, 1)}, HALF | {"x": (1e5 / 1e4, 1)}),
    "grad_norm": ({"x": (1e25, 1e25)}, {"x": (10.0, 10.0)}),
    "learning_rate": ({"optimizer": huge_rate, "lr": INF}, {"optimizer": huge_rate, "lr": 0.1}),
    "epsilon": (HALF | {"eps": 1e-8}, HALF),
    "zero_epsilon": ({"eps": 0.0}, {"eps": 1e-8}),
    "moment": (HALF | {"x": (3e4, 1)}, HALF | {"x": (3e4, 1), "clip": True}),
    "update": ({"optimizer": huge_rate, "lr": 1e38, "x": (0.0, 9)}, {"optimizer": huge_rate, "lr": 0.1, "x": (0.0, 9)}),
}


@pytest.mark.parametrize("name", sorted(STATE_HINTS.keys() - {"initial", "compiled", "spike"}))  # tested elsewhere
def test_suggested_fix_cures_the_state(name):
    broken, fixed = STATE_CURES[name]
    assert first_hint(**broken) == STATE_HINTS[name]
    assert first_hint(**fixed) is None
