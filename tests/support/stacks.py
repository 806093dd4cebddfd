"""Harnesses for transformers.Trainer, Accelerate and unedited loops."""

import copy
import os
import tempfile
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from lightning_nanguard import NonFiniteError
from tests.support.helpers import Net

TIMINGS = ("epoch", "train_runtime", "train_samples_per_second", "train_steps_per_second", "train_tokens_per_second")


def fresh_accelerate():
    """Forget Accelerate's process-wide state, which would carry one test's precision into the next."""
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(True)
    GradientState._reset_state()
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)


def give_scaler(accelerator, scale):
    """Accelerate makes no GradScaler on a CPU, so give it the one that it would make on a GPU."""
    accelerator.state._mixed_precision, accelerator.native_amp = "fp16", True
    accelerator.scaler = torch.amp.GradScaler(accelerator.device.type, scale, growth_interval=3)


def require_trainer():
    import transformers

    if not hasattr(transformers.Trainer, "_run_epoch"):
        pytest.skip("TransformersGuard does not cover this version of transformers")
    return transformers


def training_arguments(kind=None, **options):
    fresh_accelerate()
    kind = kind or require_trainer().TrainingArguments
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "dataloader_pin_memory": False}
    defaults = {
        "logging_steps": 2,
        "save_strategy": "no",
        "learning_rate": 0.01,
        "train_sampling_strategy": "sequential",
    }
    return kind(**{"output_dir": tempfile.mkdtemp(dir=".")} | quiet | defaults | options)


def logs_of(trainer):
    return [{key: str(value) for key, value in log.items() if key not in TIMINGS} for log in trainer.state.log_history]


def trainer_state(trainer):
    scaler, state = trainer.accelerator.scaler, trainer.state
    return {
        "model": trainer.model.state_dict(),
        "rest": [trainer.optimizer.state_dict(), trainer.lr_scheduler.state_dict(), scaler and scaler.state_dict()],
        "counts": [state.global_step, state.num_input_tokens_seen, state.total_flos],
    }


class NetWithLoss(Net):
    def forward(self, x, gate, y):
        return {"loss": F.mse_loss(super().forward({"x": x, "gate": gate}), y)}


def train_with_transformers(batches, guard, epochs, dropout, damage, resume, scale=None, **options):
    """Return the Trainer after its run, the guard, and the error that ended the run."""
    transformers = require_trainer()
    from lightning_nanguard import TransformersGuard

    options = {"lr_scheduler_type": "inverse_sqrt"} | options  # which doesn't depend on the number of steps
    arguments = training_arguments(num_train_epochs=epochs + bool(resume), **options)
    model, error = NetWithLoss(dropout=dropout).to(arguments.device), None

    class Hands(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if harm := (damage or {}).get(round(state.epoch * len(batches)) - 1):
                with torch.no_grad():
                    harm(model)

    guard = None if guard is None else TransformersGuard(**guard)
    samples = [{key: value[row] for key, value in batch.items()} for batch in batches for row in range(len(batch["x"]))]
    rows = iter(range(len(samples)))
    loader = DataLoader(copy.deepcopy(samples), batch_sampler=[list(islice(rows, len(b["x"]))) for b in batches])

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(loader)

    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    is_sharded = "fsdp" in options or "deepspeed" in options  # the Trainer must then make its own optimizer
    trainer = Trainer(
        model,
        arguments,
        train_dataset=samples,
        optimizers=(None, None) if is_sharded else (optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)),
        callbacks=[Hands(), *([guard] if guard else [])],
    )
    if scale:
        give_scaler(trainer.accelerator, scale)
    try:
        trainer.train(resume)
    except NonFiniteError as raised:
        error = raised
    return trainer, guard, error
