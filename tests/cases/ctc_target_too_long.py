"""The CTC loss is Inf and the weights turn NaN. After subsampling, one short utterance has fewer
frames than its transcript has labels, so no alignment exists. The -Inf from the log of padded
silence is floored at once and is harmless."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Decibels(nn.Module):
    def forward(self, power):
        return power.log10().clamp(min=-4)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.frontend = Decibels()
        self.subsample = nn.Conv1d(5, 12, 4, stride=4)
        self.emit = nn.Linear(12, 7)
        self.ctc = nn.CTCLoss()

    def training_step(self, batch, batch_idx):
        power, frames, text = batch
        h = self.subsample(self.frontend(power)).relu()
        log_probs = self.emit(h.permute(2, 0, 1)).log_softmax(-1)
        text_length = (text > 0).sum(1)
        return self.ctc(log_probs, text, frames // 4, text_length)  # culprit

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    frames, text = torch.randint(40, 48, (96,)), torch.randint(1, 7, (96, 4))
    frames[5 * 8 + 7] = 9
    power = torch.rand(96, 5, 48) * (torch.arange(48) < frames[:, None, None])
    return Model(), DataLoader(TensorDataset(power, frames, text), batch_size=8), {}


TRUTH = {
    "bad_batches": [5],
    "phase": "forward",
    "op": ["ctc_loss"],
    "module": "ctc",
    "rows": [7],
    "decoy": True,
    "blame": ["code", "sample"],
}
