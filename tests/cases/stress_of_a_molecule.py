"""An interatomic potential trains on crystals and breaks once molecules are mixed in. A molecule has no cell, so its
stress is the virial over a volume of 0; the loss leaves such stresses out, but the gradient still passes through."""

from dataclasses import dataclass

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


@dataclass
class Graphs:
    positions: torch.Tensor
    edges: torch.Tensor
    owner: torch.Tensor
    cell: torch.Tensor
    energy: torch.Tensor
    stress: torch.Tensor


def collate(structures):
    sizes = torch.tensor([len(s["positions"]) for s in structures])
    owner = torch.repeat_interleave(sizes)
    edges = ((owner[:, None] == owner) & ~torch.eye(len(owner), dtype=torch.bool)).nonzero().T
    stacked = {key: torch.stack([s[key] for s in structures]) for key in ("cell", "energy", "stress")}
    return Graphs(torch.cat([s["positions"] for s in structures]), edges, owner, **stacked)


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.pair = nn.Sequential(nn.Linear(1, 8), nn.SiLU(), nn.Linear(8, 1))

    def forward(self, graphs):
        strain = torch.zeros_like(graphs.cell).requires_grad_()
        positions = graphs.positions + torch.einsum("ni,nij->nj", graphs.positions, strain[graphs.owner])
        source, target = graphs.edges
        terms = self.pair((positions[source] - positions[target]).norm(dim=1, keepdim=True))[:, 0]
        energy = terms.new_zeros(len(strain)).index_add(0, graphs.owner[source], terms)
        (virial,) = torch.autograd.grad(energy.sum(), strain, create_graph=True)
        volume = torch.linalg.det(graphs.cell).abs()
        return energy, virial / volume.view(-1, 1, 1)  # culprit


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.potential = Potential()

    def training_step(self, graphs, batch_idx):
        energy, stress = self.potential(graphs)
        labelled = ~graphs.stress.isnan()
        return F.mse_loss(energy, graphs.energy) + F.mse_loss(stress[labelled], graphs.stress[labelled])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    data = [
        {
            "positions": 3 * torch.rand(3 + i % 3, 3),
            "cell": 3 * torch.eye(3),
            "energy": torch.randn(()),
            "stress": 0.1 * torch.randn(3, 3),
        }
        for i in range(48)
    ]
    for i in (2, 7, 13):  # Crystals without a stress label.
        data[i]["stress"] = torch.full((3, 3), torch.nan)
    for i in (5 * 4 + 1, 9 * 4 + 3):
        data[i] |= {"cell": torch.zeros(3, 3), "stress": torch.full((3, 3), torch.nan)}
    return Model(), DataLoader(data, batch_size=4, collate_fn=collate), {}


TRUTH = {
    "bad_batches": [5, 9],
    "persistent": False,
    "phase": ["forward", "backward"],
    "op": ["div"],
    "module": "potential",
    "tensor": None,
    "rows": [1],
    "decoy": True,
    "blame": ["code", "sample"],
    "from": "cell",
    "fix": "Give a structure without a cell a small non-zero volume.",
    "source": "https://github.com/MDIL-SNU/SevenNet/issues/212",
}
