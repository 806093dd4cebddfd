"""A graph classifier dies in binary_cross_entropy. Its edge softmax shifts by the largest unmasked score and
masks only after the exponential, so an edge far beyond the cutoff overflows, and Inf times 0 is NaN."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class EdgeAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.score, self.slope = nn.Linear(6, 1), nn.Parameter(torch.tensor(0.5))

    def forward(self, x, edges, length):
        source, target = edges
        near = length < 5
        score = self.score(x)[source, 0] + self.slope * length
        top = x.new_zeros(len(x)).scatter_reduce(0, target[near], score.detach()[near], "amax", include_self=False)
        weight = (score - top[target]).exp()  # culprit
        weight = weight * near
        total = x.new_zeros(len(x)).index_add(0, target, weight)[target]
        weight = weight / torch.where(total > 0, total, 1.0)
        return torch.zeros_like(x).index_add(0, target, weight[:, None] * x[source])


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.attend, self.head = EdgeAttention(), nn.Linear(6, 1)

    def training_step(self, batch, batch_idx):
        x = self.attend(batch["x"], batch["edges"], batch["length"])
        pooled = torch.stack([nodes.mean(0) for nodes in x.split(batch["sizes"])])
        return F.binary_cross_entropy(self.head(pooled)[:, 0].sigmoid(), batch["y"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def collate(samples):
    x, edges, length, y = zip(*samples, strict=False)
    sizes = [len(nodes) for nodes in x]
    edges = torch.cat([e + sum(sizes[:i]) for i, e in enumerate(edges)], 1)
    return {"x": torch.cat(x), "edges": edges, "length": torch.cat(length), "y": torch.stack(y), "sizes": sizes}


def build():
    torch.manual_seed(0)
    data = []
    for _ in range(72):
        n = int(torch.randint(4, 8, ()))
        edges = (1 - torch.eye(n)).nonzero().T
        data.append((torch.randn(n, 6), edges, 1 + 5 * torch.rand(edges.shape[1]), torch.rand(()).round()))
    data[40][2][3] = 400.0
    order = torch.Generator().manual_seed(1)
    return Model(), DataLoader(data, batch_size=6, shuffle=True, generator=order, collate_fn=collate), {}


TRUTH = {
    "bad_batches": [7],
    "persistent": False,
    "phase": "forward",
    "op": ["exp"],
    "module": "attend",
    "tensor": None,
    "rows": [4],
    "samples": [40],
    "decoy": False,
    "raises": True,
    "fix": "Mask the scores before the exponential (from a review bot's comment).",
    "source": "https://github.com/deepmodeling/deepmd-kit/pull/5717",
}
