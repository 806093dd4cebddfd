"""A graph network gives NaN for a whole graph although its features are fine. One spot has no neighbour
within the radius, and mean aggregation divides by its degree of 0."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class Graphs:
    def __init__(self, samples):
        features, edges, labels = zip(*samples, strict=False)
        sizes = torch.tensor([len(x) for x in features])
        starts = sizes.cumsum(0) - sizes
        self.x, self.y = torch.cat(features), torch.stack(labels)
        self.edge_index = torch.cat([e + start for e, start in zip(edges, starts, strict=False)], 1)
        self.batch = torch.arange(len(samples)).repeat_interleave(sizes)

    def to(self, *args, **kwargs):
        vars(self).update({name: tensor.to(*args, **kwargs) for name, tensor in vars(self).items()})
        return self


class MeanOfNeighbours(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(16, 8)

    def forward(self, x, edge_index):
        source, target = edge_index
        total = torch.zeros_like(x).index_add(0, target, x[source])
        mean = total / torch.bincount(target, minlength=len(x))[:, None]  # culprit
        return self.mix(torch.cat([x, mean], 1)).relu()


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = MeanOfNeighbours(), MeanOfNeighbours(), nn.Linear(8, 1)

    def training_step(self, graphs, batch_idx):
        x = self.second(self.first(graphs.x, graphs.edge_index), graphs.edge_index)
        pooled = x.new_zeros(len(graphs.y), 8).index_add(0, graphs.batch, x)
        return F.mse_loss(self.head(pooled)[:, 0], graphs.y)

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr=1e-3)


def build():
    torch.manual_seed(0)
    data = []
    for number in range(72):
        spots = torch.rand(int(torch.randint(5, 12, ())), 2)
        if number == 5 * 6 + 4:
            spots[2] += 4
        near = (torch.cdist(spots, spots) < 1.0).fill_diagonal_(False)
        data.append((torch.randn(len(spots), 8), near.nonzero().T, torch.randn(())))
    return Model(), DataLoader(data, batch_size=6, collate_fn=Graphs), {}


TRUTH = {
    "bad_batches": [5],
    "persistent": False,
    "phase": "forward",
    "op": ["div"],
    "module": "first",
    "tensor": None,
    "rows": [4],
    "decoy": False,
    "fix": "Clamp the number of neighbours to at least 1.",
    "source": "https://github.com/biomed-AI/Hist2ST/pull/7",
    "blame": ["code", "sample"],
}
