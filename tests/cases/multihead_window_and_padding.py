"""The loss skips padded positions and is finite, yet the gradients are NaN. A sliding window
combined with key padding leaves the tail of one short sequence with no visible key, so the softmax
inside nn.MultiheadAttention returns NaN there."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class LocalBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.norm = nn.LayerNorm(8)

    def forward(self, h, padding):
        steps = torch.arange(h.shape[1], device=h.device)
        lag = steps[:, None] - steps
        far = (lag < 0) | (lag > 2)
        mixed, _ = self.attention(h, h, h, key_padding_mask=padding, attn_mask=far)  # culprit
        return self.norm(h + mixed)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(4, 8)
        self.block = LocalBlock()
        self.head = nn.Linear(8, 1)

    def training_step(self, batch, batch_idx):
        x, padding, y = batch
        h = self.block(self.embed(x), padding)
        return F.mse_loss(self.head(h[~padding]), y[~padding])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    x, y, length = torch.randn(96, 10, 4), torch.randn(96, 10, 1), torch.randint(8, 11, (96, 1))
    length[7 * 8 + 2] = 4
    padding = torch.arange(10) >= length
    return Model(), DataLoader(TensorDataset(x, padding, y), batch_size=8), {}


TRUTH = {
    "bad_batches": [7],
    "phase": "forward",
    "op": ["softmax", "multi_head_attention"],
    "module": "block.attention",
    "rows": [2],
    "decoy": True,
    "blame": ["code", "sample"],
}
