"""The guard on the models, datasets and loaders of third-party libraries.

It needs torch_geometric, pytorch-forecasting, gluonts and chemprop. Each builder trains with the given callbacks,
with `bad` in one place of the data if it is given, and returns the trainer and the samples that hold that place.
"""

from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lightning_nanguard import NaNGuard
from tests.support.helpers import (
    INF,
    NAN,
    QUIET,
    assert_identical,
    is_finite,
    make_trainer,
    printed_command,
    run_python,
)

pytestmark = pytest.mark.slow

SAMPLES, BATCH_SIZE, BAD_SAMPLE, EPOCHS = 32, 8, 13, 2
STEPS = EPOCHS * SAMPLES // BATCH_SIZE


def geometric(*callbacks, bad=None):
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader
    from torch_geometric.nn import GCN, global_mean_pool

    class Regressor(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.gnn = GCN(4, 8, num_layers=2, out_channels=1, dropout=0.1, norm="batch_norm")

        def training_step(self, batch, batch_idx):
            return F.mse_loss(global_mean_pool(self.gnn(batch.x, batch.edge_index), batch.batch), batch.y)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.01)

    graphs = [
        Data(x=torch.randn(nodes, 4), edge_index=torch.randint(nodes, (2, 2 * nodes)), y=torch.randn(1, 1))
        for nodes in torch.randint(3, 9, (SAMPLES,)).tolist()
    ]
    if bad is not None:
        graphs[BAD_SAMPLE].x[1, 2] = bad
    trainer = make_trainer(*callbacks, max_epochs=EPOCHS)
    trainer.fit(Regressor(), DataLoader(graphs, BATCH_SIZE, shuffle=True))
    return trainer, [BAD_SAMPLE]


def forecasting(*callbacks, bad=None):
    import pandas as pd
    from pytorch_forecasting import TemporalFusionTransformer, TimeSeriesDataSet

    # Two series of 21 steps give 32 windows of 6 steps.
    frame = pd.DataFrame({"shop": np.repeat(["a", "b"], 21), "time": np.tile(np.arange(21), 2)})
    frame["sales"], frame["price"] = np.random.rand(2, len(frame))
    if bad is not None:
        frame.loc[(frame.shop == "b") & (frame.time == 2), "price"] = bad
    dataset = TimeSeriesDataSet(
        frame,
        time_idx="time",
        target="sales",
        group_ids=["shop"],
        max_encoder_length=4,
        max_prediction_length=2,
        static_categoricals=["shop"],
        time_varying_known_reals=["price"],
        time_varying_unknown_reals=["sales"],
        scalers={"price": None},  # a fitted scaler would spread the bad value over every window
    )
    model = TemporalFusionTransformer.from_dataset(dataset, hidden_size=8, hidden_continuous_size=4)
    trainer = make_trainer(*callbacks, max_epochs=EPOCHS)
    trainer.fit(model, dataset.to_dataloader(train=True, batch_size=BATCH_SIZE))
    windows = dataset.decoded_index
    return trainer, np.flatnonzero((windows.shop == "b") & (windows.time_idx_first <= 2)).tolist()


def gluon(*callbacks, bad=None):
    import pandas as pd
    from gluonts.torch import SimpleFeedForwardEstimator
    from gluonts.transform import ValidationSplitSampler

    targets = np.random.rand(SAMPLES, 6).astype("float32")
    if bad is not None:
        targets[BAD_SAMPLE, -1] = bad
    start = pd.Period("2020-01-01", "D")
    series = [{"item_id": f"shop-{i}", "start": start, "target": target} for i, target in enumerate(targets)]
    options = {"accelerator": "cpu", "max_epochs": EPOCHS, "enable_checkpointing": True, "callbacks": list(callbacks)}
    estimator = SimpleFeedForwardEstimator(
        prediction_length=2,
        context_length=4,
        batch_size=BATCH_SIZE,
        num_batches_per_epoch=SAMPLES // BATCH_SIZE,
        train_sampler=ValidationSplitSampler(min_future=2),  # one window of each series
        trainer_kwargs=QUIET | options,
    )
    return estimator.train_model(series, shuffle_buffer_length=BATCH_SIZE).trainer, None


def chemistry(*callbacks, bad=None):
    from chemprop import data, models, nn

    descriptors, targets = np.random.rand(SAMPLES, 2), np.random.rand(SAMPLES, 1)
    if bad is not None:
        descriptors[BAD_SAMPLE, 1] = bad
    molecules = [
        data.MoleculeDatapoint.from_smi("C" * (1 + i // 4) + "ONFS"[i % 4], y=targets[i], x_d=descriptors[i])
        for i in range(SAMPLES)
    ]
    head = nn.RegressionFFN(input_dim=8 + 2, hidden_dim=8)
    model = models.MPNN(nn.BondMessagePassing(d_h=8), nn.MeanAggregation(), head, batch_norm=True, warmup_epochs=1)
    trainer = make_trainer(*callbacks, max_epochs=EPOCHS)
    trainer.fit(model, data.build_dataloader(data.MoleculeDataset(molecules), BATCH_SIZE, shuffle=True))
    return trainer, [BAD_SAMPLE]


# TimeSeriesDataSet refuses NaN and Inf, gluonts masks NaN, and chemprop replaces it with 0.
BAD_VALUES = {geometric: NAN, forecasting: 3e38, gluon: INF, chemistry: INF}


class BadRows(L.Callback):
    """Records where gluonts's stream puts the bad value, as it has no indices."""

    def __init__(self):
        self.rows = []

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        if rows := batch["future_target"].isinf().any(1).nonzero().flatten().tolist():
            self.rows.append(tuple(rows))


def train(library, *callbacks, is_spoiled=False):
    L.seed_everything(0)
    trainer, samples = library(*callbacks, bad=BAD_VALUES[library] if is_spoiled else None)
    # gluonts catches an error in `fit`, and loads the best weights after it. Only the optimizer would show a NaN.
    assert trainer.state.finished
    assert trainer.current_epoch == EPOCHS
    assert is_finite([trainer.lightning_module.state_dict(), trainer.optimizers[0].state_dict()])
    return trainer, samples


@pytest.mark.parametrize("library", BAD_VALUES)
def test_a_healthy_run_is_unchanged(library):
    guard = NaNGuard()
    guarded, plain = train(library, guard)[0], train(library)[0]
    assert not guard.incidents
    assert guarded.global_step == STEPS
    assert_identical(guarded.lightning_module.state_dict(), plain.lightning_module.state_dict())


@pytest.mark.parametrize("library", [geometric, forecasting, chemistry])
def test_the_bad_sample_is_named(library):
    guard = NaNGuard()
    _, samples = train(library, guard, is_spoiled=True)
    assert {incident.outcome for incident in guard.incidents} == {"skipped"}
    for epoch in range(EPOCHS):  # shuffling spreads a series' windows over several batches
        named = [index for incident in guard.incidents if incident.epoch == epoch for index in incident.culprit.samples]
        assert sorted(named) == samples


def test_the_bad_row_of_a_stream_is_named():
    guard, seen = NaNGuard(), BadRows()
    train(gluon, guard, seen, is_spoiled=True)
    assert {incident.outcome for incident in guard.incidents} == {"skipped"}
    assert [incident.culprit.rows for incident in guard.incidents] == seen.rows
    assert guard.incidents[0].culprit.samples is None  # gluonts leaves `item_id` out of its training batches too
    assert 'the input batch["future_target"]' in str(guard.incidents[0])


@pytest.mark.parametrize("library", BAD_VALUES)
def test_the_step_is_repaired_without_the_bad_sample(library):
    guard = NaNGuard(repair=["rows"])
    trainer, _ = train(library, guard, is_spoiled=True)
    assert {incident.outcome for incident in guard.incidents} == {"repaired"}
    assert trainer.global_step == STEPS


@pytest.mark.parametrize("library", BAD_VALUES)
def test_the_printed_command_runs(library):
    call = f"train({library.__name__}, NaNGuard(), is_spoiled=True)"
    Path("train.py").write_text(f"from tests.test_libraries import *\n{call}")
    command = printed_command(run_python("train.py").stderr)
    result = run_python("-m", "lightning_nanguard", *command, check=False)
    assert (result.returncode, "Culprit" in result.stdout) == (1, True), result.stderr
