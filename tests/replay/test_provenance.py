"""The tracer on real code and on random graphs."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_nanguard import LoopGuard, diagnose
from tests.support.helpers import INF, NAN, Net, make_batches

# Each keeps rows apart, and passes on any non-finite value that it is given.
HARMLESS = [
    "x = x @ w",
    "x = x * 0.5 + 1",
    "x = x.t().contiguous().t()",
    "x = x.clone(); x[:, 1:3].mul_(2)",
    "x = torch.cat(x.chunk(2, 1)[::-1], 1)",
    "x = x.cumsum(1) / 4",
    "x = F.layer_norm(x, (4,))",
    "x = x[:, [2, 0, 3, 1]]",
    "x = x.double().float()",
    "x = torch.stack([x, x], 2).mean(2)",
]
# They spoil row {decoy}, which the loss leaves out, or a value that goes nowhere.
DECOYS = [
    "x = x.clone(); x[{decoy}, 0] = float('nan')",
    "x = x + (-hot({decoy})).sqrt()",
    "x = x + (hot({decoy}) * 1e3).exp()",
    "x = x + F.pad(x.detach(), (0, 1), value=float('-inf')).softmax(1)[:, :4]",
    "unused = (x.detach() * 0) / 0",
    "x = x.masked_fill(hot({decoy}).bool(), float('-inf'))",
]
FAULTS = {
    "log": "x = x + (1 - 2 * hot({row})).log()",
    "div": "x = x + 1e-3 * torch.div(torch.ones(6, 4), 1 - hot({row}))",
    "exp": "x = x + (hot({row}) * 200).exp_()",
    "acos": "x = x + (hot({row}) * 2).acos()",
    "mm": "x = x + (hot({row}) * 1e30) @ torch.full((4, 4), 1e30)",
}


def hot(row):
    values = torch.zeros(6, 4)
    values[row, 1] = 1
    return values


@pytest.mark.parametrize("seed", range(60))
def test_planted_fault_is_named_among_decoys(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    row, decoy = rng.sample(range(6), 2)
    op = rng.choice(list(FAULTS))
    lines = rng.choices(HARMLESS, k=rng.randint(2, 7)) + rng.choices(DECOYS, k=rng.randint(1, 4)) + [FAULTS[op]]
    rng.shuffle(lines)
    body = ["x = batch * w[0]", *lines, "return x[torch.arange(6) != {decoy}].sum()"]
    source = "def loss_fn(batch):\n" + "".join(f"    {line.format(row=row, decoy=decoy)}\n" for line in body)
    scope = {"torch": torch, "F": F, "hot": hot, "w": torch.randn(4, 4, requires_grad=True)}
    exec(compile(source, "graph.py", "exec"), scope)
    culprit = diagnose(scope["w"], scope["loss_fn"], torch.randn(6, 4)).culprit
    assert (culprit.op, culprit.line) == (op, lines.index(FAULTS[op]) + 3), source


def examine(function, shape=(4, 4)):
    torch.manual_seed(0)
    weight = (torch.rand(shape) + 1).requires_grad_()
    return diagnose(weight, lambda batch: function(weight), None)


def source_of(culprit):
    return Path(culprit.file).read_text().splitlines()[culprit.line - 1]


def uninitialised(w):
    scratch = torch.empty(4, 4)  # here
    scratch[:3] = w[:3]
    return scratch.sum()


def through_numpy(w):
    with np.errstate(all="ignore"):
        factor = np.log(-np.ones(4, dtype="f"))
    return (w * torch.from_numpy(factor)).sum()  # here


def through_a_new_tensor(w):
    value = (-w).detach().log().max().item()  # here
    return (w * torch.tensor([value])).sum()


def in_a_checkpoint(w):
    def block(x):
        return (x - x.detach()).sqrt()  # here

    return checkpoint(block, w, use_reentrant=False).sum()


def hidden_in_a_checkpoint(w):
    def block(x):
        odds = (100 * x).exp()  # here
        return 1 / odds

    return checkpoint(block, w, use_reentrant=False).sum()


def in_a_hook(w):
    y = w * 2
    y.register_hook(lambda gradient: (gradient - 1) / (gradient - 1).norm())  # here
    return y.sum()


def before_fused_attention(w):
    query = (w * 100).exp()  # here
    mask = torch.full((4, 4), -INF).triu(1)
    return F.scaled_dot_product_attention(query[None, None], w[None, None], w[None, None], mask).sum()


def through_dropout(w):
    spoiled = (w - 1.5).log()  # here
    return F.dropout(spoiled, 0.5).sum()


def through_complex_numbers(w):
    spoiled = (w - 1.5).sqrt()  # here
    return (torch.fft.fft(spoiled).conj() * 2j).abs().sum()


def through_foreach(w):
    roots = torch._foreach_sqrt([w, -w])  # here
    return roots[0].sum() + roots[1].sum()


def through_an_out_argument(w):
    target = torch.zeros(4, 4)
    torch.log(-w.detach(), out=target)  # here
    return (w * target).sum()


def by_a_cast(w):
    return (w * 1e5).half().float().sum()  # here


def beside_a_higher_order_op(w):
    chosen = torch.cond(w.sum() > 0, lambda x: x - 5, lambda x: x + 5, (w.detach(),))
    return (w * chosen.log()).sum()  # here


def under_vmap(w):
    return torch.vmap(lambda row: (row - 1.5).log())(w).sum()  # here


def under_functional_gradients(w):
    def energy(row):
        return (row - row.detach()).square().sum().sqrt()  # here

    return (torch.vmap(torch.func.grad(energy))(w.tanh()) * w).sum()


def beside_a_second_derivative_of_zero(w):
    (slope,) = torch.autograd.grad(w.abs().sum(), w, create_graph=True)
    return (slope * (w - w.detach()).sqrt()).sum()  # here


def under_forward_mode(w):
    return torch.func.jvp(lambda x: (x @ w - 9).log(), (w,), (torch.ones(4, 4),))[0].sum()  # here


@pytest.mark.parametrize(
    ("function", "phase", "op"),
    [
        (uninitialised, "forward", "empty"),
        (through_numpy, "forward", "tensor"),
        (through_a_new_tensor, "forward", "log"),
        (in_a_checkpoint, "backward", "SqrtBackward0"),
        (hidden_in_a_checkpoint, "forward", "exp"),
        (in_a_hook, "backward", "div in MulBackward0"),
        (before_fused_attention, "forward", "exp"),
        (through_dropout, "forward", "log"),
        (through_complex_numbers, "forward", "sqrt"),
        (through_foreach, "forward", "foreach_sqrt"),
        (through_an_out_argument, "forward", "log"),
        (by_a_cast, "forward", "to_copy"),
        (beside_a_higher_order_op, "forward", "log"),
        (under_vmap, "forward", "log"),
        (under_functional_gradients, "backward", "SqrtBackward0"),
        (beside_a_second_derivative_of_zero, "backward", "SqrtBackward0"),
        (under_forward_mode, "forward", "log"),
    ],
)
def test_real_code(function, phase, op):
    if function is beside_a_higher_order_op and not hasattr(torch.compiler, "set_stance"):
        pytest.skip("this torch can't run torch.cond under a dispatch mode")
    culprit = examine(function).culprit
    assert (culprit.phase, culprit.op) == (phase, op)
    assert source_of(culprit).endswith("# here")


def test_report_gives_the_path_and_the_operands_but_no_plain_mask():
    def function(w):
        weights = w.masked_fill(torch.eye(4, dtype=torch.bool), -INF).softmax(1)
        return (weights * 0).pow(2).sum(1).sqrt().sum()

    line = function.__code__.co_firstlineno
    evidence = dict(examine(function).culprit.evidence)
    assert evidence["Why"] == "div(1, 0) gave Inf at [0] of float32[4]"
    assert evidence["Path"] == (
        f"Inf in SqrtBackward0 (test_provenance.py:{line + 2}) -> NaN in PowBackward0 (test_provenance.py:{line + 2})"
        " -> 1 of 1 gradients"
    )
    assert "Ignored" not in evidence


def test_mask_in_the_batch_is_listed_as_ignored():
    weight, mask = torch.ones(2, requires_grad=True), torch.tensor([0, -INF])
    culprit = diagnose(weight, lambda mask: ((weight + mask).softmax(0) * 0).sqrt().sum(), mask).culprit
    assert dict(culprit.evidence)["Ignored"] == "taken as masks: -Inf in batch"


def test_library_line_is_given_below_the_users():
    layer = nn.CrossEntropyLoss()
    incident = examine(lambda w: layer(w, torch.full((4,), -100)))
    assert incident.culprit.file == __file__
    assert "in library code, torch/nn/modules/loss.py:" in str(incident)


def test_says_so_when_every_row_fails():
    model = Net()
    model.head.bias.data.fill_(3e38)
    culprit = diagnose(model, model.loss, make_batches(1)[0]).culprit
    assert culprit.rows is None
    assert "it fails with other rows too" in dict(culprit.evidence)["Rows"]


@pytest.mark.parametrize("rows", [[0], [5, 6], [1, 30]])
def test_rows_are_found_where_the_culprit_has_no_batch_dimension(rows):
    weight, batch = torch.ones(3, requires_grad=True), torch.rand(32, 3)
    batch[rows, 1] = -100
    assert diagnose(weight, lambda x: (x * weight).amin(0).log().sum(), batch).culprit.rows == tuple(rows)


def test_two_rows_that_fail_only_together():
    weight, batch = torch.ones(3, requires_grad=True), torch.rand(8, 3)
    batch[6] = batch[2]

    def loss_fn(x):
        points = x * weight
        return ((points[:, None] - points).square().sum(2) + torch.eye(8)).sqrt().sum()

    assert diagnose(weight, loss_fn, batch).culprit.rows in (None, (2, 6))


def test_parameter_that_began_bad():
    model = Net()
    model.head.weight.data[0, 2] = NAN
    culprit = diagnose(model, model.loss, make_batches(1)[0]).culprit
    assert (culprit.phase, culprit.module, culprit.tensor) == ("parameter", "head", "head.weight")


def guarded(loss_fn, weight, batches):
    guard = LoopGuard(weight, torch.optim.SGD([weight]), save_bundles=False)
    for batch in batches:
        guard.backward(loss_fn, batch)
    return guard.incidents[0].culprit


def test_model_is_not_blamed_for_a_row_that_the_loss_takes_from_elsewhere():
    weight, batches = torch.ones(3, requires_grad=True), torch.rand(2, 8, 3) + 1
    batches[1, 5] = 0
    current = []
    culprit = guarded(lambda _: (current[-1].log() * weight).sum(), weight, (current.append(b) or b for b in batches))
    assert culprit.rows is None
    assert dict(culprit.evidence)["Rows"] == "none in particular; it fails with the rows of a good batch too"


def test_first_nan_label_is_not_blamed_for_an_infinite_loss():
    weight, batches = torch.ones(2, requires_grad=True), torch.rand(2, 8, 2) + 1
    batches[1, 1, 0], batches[1, 5, 1] = NAN, 0
    culprit = guarded(lambda x: (x[:, 0].nan_to_num() + x[:, 1].log()).sum() * weight.sum(), weight, batches)
    assert (culprit.op, culprit.rows) == ("log", (5,))


def test_diagnose_under_inference_mode():
    weight = torch.zeros(2, requires_grad=True)
    with torch.inference_mode():
        assert diagnose(weight, lambda x: (weight * x).sqrt().sum(), torch.ones(2)).culprit.op == "SqrtBackward0"
