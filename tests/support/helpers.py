"""A small model, and two ways to run it: guarded on bad data, and plain without ever seeing that data."""

import copy
import os
import shlex
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils._pytree import tree_flatten_with_path
from torch.utils.data import DataLoader
from torchmetrics import MeanSquaredError

ROOT = Path(__file__).parents[2]
NAN, INF = float("nan"), float("inf")
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Root(nn.Module):
    def forward(self, hidden, gate):
        return hidden + (hidden.square().sum(1, keepdim=True) * gate).sqrt()  # culprit


class Net(L.LightningModule):
    """A gate of 0 fails in backward with a finite loss, and a negative one fails in forward."""

    def __init__(self, optimizer=None, dropout=0.0, scheduler=True, norm=nn.BatchNorm1d):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 8), norm(8), nn.Tanh(), nn.Dropout(dropout))
        self.root = Root()
        self.head = nn.Linear(8, 1)
        self.error = MeanSquaredError()
        self.make_optimizer = optimizer or (lambda parameters: torch.optim.Adam(parameters, lr=0.01))
        self.has_scheduler = scheduler
        self.epoch_metrics = []

    def forward(self, batch):
        return self.head(self.root(self.body(batch["x"]), batch["gate"]))

    def loss(self, batch):
        return F.mse_loss(self(batch), batch["y"])

    def training_step(self, batch, batch_idx):
        prediction = self(batch)
        loss = F.mse_loss(prediction, batch["y"])
        self.error(prediction.detach(), batch["y"])
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=len(prediction))
        self.log("error", self.error, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        metrics = self.trainer.callback_metrics
        self.epoch_metrics.append({name: metrics[name].clone() for name in ("loss_epoch", "error") if name in metrics})

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters())
        if not self.has_scheduler:
            return optimizer
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97), "interval": "step"}]


class ManualNet(Net):
    def __init__(self, raw=False, **kwargs):
        super().__init__(**kwargs)
        self.automatic_optimization = False
        self.raw = raw

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=not self.raw)
        loss = super().training_step(batch, batch_idx)
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        self.lr_schedulers().step()
        self.log("late_loss", loss, on_epoch=True, batch_size=8)


def make_batches(count, bad=(), kind="input", seed=1):
    generator = torch.Generator().manual_seed(seed)
    batches = []
    for index in range(count):
        x = torch.randn(8, 4, generator=generator)
        batch = {"x": x, "gate": torch.ones(8, 1), "y": x.sum(1, keepdim=True).tanh()}
        batches.append(spoil(batch, kind) if index in bad else batch)
    return batches


def spoil(batch, kind, row=3):
    batch = copy.deepcopy(batch)
    key, value = {"input": ("x", NAN), "backward": ("gate", 0), "forward": ("gate", -1), "target": ("y", INF)}[kind]
    batch[key][row] = value
    return batch


def without(batches, dropped):
    return [batch for index, batch in enumerate(batches) if index not in dropped]


def loader(batches):
    return DataLoader(batches, batch_size=None, generator=torch.Generator())


def make_trainer(*callbacks, **kwargs):
    defaults = {"accelerator": "cpu", "devices": 1, "max_epochs": 1, "use_distributed_sampler": False}
    if kwargs.get("accelerator") == "sim":
        kwargs |= sys.modules["tests.support.simulated_device"].settings(kwargs.get("precision"))
    return L.Trainer(**QUIET | defaults | kwargs, callbacks=list(callbacks))


def make_fabric(accelerator, precision):
    settings = {"accelerator": accelerator, "devices": 1, "precision": precision}
    if accelerator == "sim":
        settings |= sys.modules["tests.support.simulated_device"].settings(precision, L.fabric)
    return L.Fabric(**settings)


def fit(model, batches, *callbacks, val=None, ckpt_path=None, **kwargs):
    trainer = make_trainer(*callbacks, **kwargs)
    trainer.fit(model, loader(batches), val and loader(val), ckpt_path=ckpt_path)
    return trainer


def state_of(trainer, metrics=True):
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    averages = [callback._average_model for callback in trainer.callbacks if hasattr(callback, "_average_model")]
    return {
        "model": trainer.lightning_module.state_dict(),
        "optimizers": [optimizer.state_dict() for optimizer in trainer.optimizers],
        "schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
        "scaler": scaler and scaler.state_dict(),
        "averages": [average.state_dict() for average in averages],
        "global_step": trainer.global_step,
        "metrics": metrics and getattr(trainer.lightning_module, "epoch_metrics", None),
    }


def assert_identical(actual, expected):
    actual, expected = (dict(tree_flatten_with_path(tree)[0]) for tree in (actual, expected))
    assert actual.keys() == expected.keys()
    for path, value in expected.items():
        if isinstance(value, torch.Tensor):
            assert value.isfinite().all(), path
            assert torch.equal(actual[path].cpu(), value.cpu()), path
        else:
            assert actual[path] == value, path


def is_finite(tree):
    return all(leaf.isfinite().all() for _, leaf in tree_flatten_with_path(tree)[0] if isinstance(leaf, torch.Tensor))


class At(L.Callback):
    """Calls `action(trainer, model)` after the batches with these running numbers."""

    def __init__(self, batches, action):
        self.batches, self.action, self.seen = batches, action, 0

    def on_train_batch_end(self, trainer, model, *args):
        if self.seen in self.batches:
            with torch.no_grad():
                self.action(trainer, model)
        self.seen += 1


def damage_weight(trainer, model):
    model.head.weight[0, 0] = NAN


def culprit_line(file):
    return next(n for n, text in enumerate(Path(file).read_text().splitlines(), 1) if text.endswith("# culprit"))


def run_python(*args, env=None, check=True, timeout=240, **kwargs):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths} | (env or {})
    command = [sys.executable, *map(str, args)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout, **kwargs)
    assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-5000:]
    return result


def printed_command(output):
    words = shlex.split(next(line for line in output.splitlines() if " replay " in line and ".bundle" in line))
    return words[words.index("replay") :]


def scaler(device, init_scale=256.0):
    amp = torch.amp.GradScaler(device, init_scale=init_scale, growth_interval=4)
    return {"plugins": [MixedPrecision("16-mixed", device, amp)]}


def ema():
    if not hasattr(L.pytorch.callbacks, "EMAWeightAveraging"):
        pytest.skip("this Lightning has no EMAWeightAveraging")
    return L.pytorch.callbacks.EMAWeightAveraging(decay=0.9)


class TwoOptimizers(Net):
    def __init__(self, skip=()):
        super().__init__()
        self.automatic_optimization, self.skip = False, skip
        self.other = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2))

    def training_step(self, batch, batch_idx):
        losses = (lambda: self.other(batch["x"]).pow(4).mean(), lambda: self.loss(batch))
        for number, (optimizer, loss) in enumerate(zip(self.optimizers(), losses, strict=True)):
            if (batch_idx, number) not in self.skip:
                self.toggle_optimizer(optimizer)
                self.manual_backward(loss())
                self.clip_gradients(optimizer, 0.5, "norm")
                optimizer.step()
                optimizer.zero_grad()
                self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        main = [*self.body.parameters(), *self.head.parameters()]
        return [torch.optim.Adam(parameters, lr=0.01) for parameters in (self.other.parameters(), main)]


def damage_moment(trainer, model):
    trainer.optimizers[0].state[model.head.weight]["exp_avg_sq"].fill_(INF)


def checkpoints():
    return {path.name: torch.load(path, weights_only=True) for path in Path().rglob("*.ckpt")}


def is_sound(checkpoint):
    rates = [group["lr"] for state in checkpoint["optimizer_states"] for group in state["param_groups"]]
    return is_finite([checkpoint["state_dict"], checkpoint["optimizer_states"], torch.tensor(rates)])
