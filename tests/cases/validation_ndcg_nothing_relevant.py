"""A ranker trains well, but its validation NDCG is NaN. One validation query has no relevant document, so its
ideal gain is 0 as well as its actual one. The rows and samples in TRUTH are those of the validation loader."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader


class Ndcg(nn.Module):
    def forward(self, scores, grades):
        discount = 1 / torch.arange(2, scores.shape[1] + 2, device=scores.device).log2()
        gain = 2**grades - 1
        actual = gain.gather(1, scores.argsort(1, descending=True)) @ discount
        ideal = gain.sort(1, descending=True).values @ discount
        return actual / ideal  # culprit


class Model(L.LightningModule):
    def __init__(self, held_out):
        super().__init__()
        self.rank, self.ndcg, self.held_out = nn.Linear(7, 1), Ndcg(), held_out

    def training_step(self, batch, batch_idx):
        documents, grades, real = batch
        return F.mse_loss(self.rank(documents)[..., 0][real], grades[real])

    def validation_step(self, batch, batch_idx):
        documents, grades, real = batch
        scores = self.rank(documents)[..., 0].masked_fill(~real, -torch.inf)
        self.log("val_ndcg", self.ndcg(scores, grades).mean(), batch_size=len(scores))

    def val_dataloader(self):
        return DataLoader(self.held_out, batch_size=5, collate_fn=collate)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def collate(samples):
    documents, grades = (pad_sequence(part, batch_first=True) for part in zip(*samples, strict=False))
    return documents, grades, torch.arange(grades.shape[1]) < torch.tensor([[len(g)] for _, g in samples])


def queries(count):
    sizes = torch.randint(4, 10, (count,)).tolist()
    return [(torch.randn(n, 7), (torch.randperm(n) % 3).float()) for n in sizes]


def build():
    torch.manual_seed(0)
    held_out = queries(15)
    held_out[5 + 3][1].zero_()
    options = {"val_check_interval": 6, "num_sanity_val_steps": 0}
    return Model(held_out), DataLoader(queries(60), batch_size=5, collate_fn=collate), options


TRUTH = {
    "bad_batches": [],
    "persistent": False,
    "phase": "forward",
    "op": ["div"],
    "module": "ndcg",
    "tensor": None,
    "rows": [3],
    "samples": [8],
    "decoy": False,
    "validation_after": 5,
    "fix": "Give a query whose ideal gain is 0 a fixed NDCG.",
    "source": "https://github.com/allegro/allRank/pull/25",
}
