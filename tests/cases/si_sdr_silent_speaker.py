"""A separation model dies in the solver that pairs its outputs with the speakers. One speaker says nothing
inside the crop, so the SI-SDR projection on that reference is 0/0, in spite of the epsilons after it."""

import lightning as L
import torch
from scipy.optimize import linear_sum_assignment
from torch import nn
from torch.utils.data import DataLoader


class PairwiseSiSdr(nn.Module):
    def forward(self, estimates, references):
        estimates, references = estimates[:, :, None], references[:, None]
        overlap = (estimates * references).sum(-1, keepdim=True)
        gain = overlap / references.square().sum(-1, keepdim=True)  # culprit
        wanted = gain * references
        ratio = wanted.square().sum(-1) / ((estimates - wanted).square().sum(-1) + 1e-8)
        return -10 * (ratio + 1e-8).log10()


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.separate = nn.Sequential(nn.Conv1d(1, 8, 5, padding=2), nn.PReLU(), nn.Conv1d(8, 2, 5, padding=2))
        self.cost = PairwiseSiSdr()

    def training_step(self, batch, batch_idx):
        costs = self.cost(self.separate(batch["mixture"]), batch["speakers"])
        return torch.stack([c[linear_sum_assignment(c.detach().cpu().numpy())].mean() for c in costs]).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def collate(samples):
    shortest = min(s.shape[1] for s in samples)
    speakers = torch.stack([s[:, :shortest] for s in samples])
    return {"mixture": speakers.sum(1, keepdim=True), "speakers": speakers}


def build():
    torch.manual_seed(0)
    data = [torch.randn(2, int(torch.randint(60, 90, ()))) for _ in range(56)]
    data[30] = torch.randn(2, 140)
    data[30][1, :100] = 0  # the second speaker joins late
    order = torch.Generator().manual_seed(3)
    return Model(), DataLoader(data, batch_size=4, shuffle=True, generator=order, collate_fn=collate), {}


TRUTH = {
    "bad_batches": [6],
    "persistent": False,
    "phase": "forward",
    "op": ["div"],
    "module": "cost",
    "tensor": None,
    "rows": [2],
    "samples": [30],
    "decoy": False,
    "raises": True,
    "fix": "Add an epsilon to the reference's energy in the projection.",
    "source": "https://github.com/csteinmetz1/auraloss/issues/25",
}
