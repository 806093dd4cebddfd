"""A two-task model logs a NaN loss now and then, though its weights stay healthy. When no row of a
batch has a label for the sparse task, the mean cross entropy divides zero by zero."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(6, 16), nn.ReLU())
        self.species_head = nn.Linear(16, 4)
        self.disease_head = nn.Linear(16, 3)
        self.species_loss = nn.CrossEntropyLoss()
        self.disease_loss = nn.CrossEntropyLoss()

    def training_step(self, batch, batch_idx):
        x, species, disease = batch
        h = self.backbone(x)
        species_logits, disease_logits = self.species_head(h), self.disease_head(h)
        main = self.species_loss(species_logits, species)
        extra = self.disease_loss(disease_logits, disease)  # culprit
        return main + 0.5 * extra

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    x, species, disease = torch.randn(96, 6), torch.randint(4, (96,)), torch.randint(3, (96,))
    disease[::2] = -100
    disease[3 * 8 : 4 * 8] = disease[8 * 8 : 9 * 8] = -100
    return Model(), DataLoader(TensorDataset(x, species, disease), batch_size=8), {}


TRUTH = {
    "bad_batches": [3, 8],
    "phase": "forward",
    "op": ["nll_loss_forward"],
    "module": "disease_loss",
    "rows": None,
    "decoy": False,
    "blame": ["code"],
}
