"""Distilling from a teacher server gives a finite loss and NaN gradients whenever a completion is
shorter than the others. Its teacher log-probabilities are padded with -inf; nan_to_num and the
label mask clean the forward pass, and the backward pass multiplies 0 by Inf."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader


def with_rest(logp):
    return torch.stack([logp, torch.log(-torch.expm1(logp.clamp(max=-1e-6)))], -1)


class ReverseKL(nn.Module):
    def forward(self, student, teacher, mask):
        student, teacher = with_rest(student), with_rest(teacher)
        terms = student.exp() * (student - teacher)
        return torch.nan_to_num(terms).sum(-1)[mask].mean()


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.student = nn.Sequential(nn.Embedding(20, 16), nn.Linear(16, 20))
        self.divergence = ReverseKL()

    def training_step(self, batch, batch_idx):
        tokens = batch["tokens"]
        logp = self.student(tokens[:, :-1]).log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0]
        return self.divergence(logp, batch["teacher_logp"], tokens[:, 1:] != 0)

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr=1e-3)


def collate(samples):
    tokens, logp = zip(*samples, strict=False)
    pad = nn.utils.rnn.pad_sequence
    return {
        "tokens": pad(tokens, batch_first=True),
        "teacher_logp": pad(logp, batch_first=True, padding_value=float("-inf")),
    }


def build():
    torch.manual_seed(0)
    lengths = [8] * 96
    lengths[2 * 8 + 4], lengths[7 * 8], lengths[7 * 8 + 3] = 5, 6, 3
    data = [(torch.randint(1, 20, (n + 1,)), -0.1 - 3 * torch.rand(n)) for n in lengths]
    return Model(), DataLoader(data, batch_size=8, collate_fn=collate), {}


TRUTH = {
    "bad_batches": [2, 7],
    "persistent": False,
    "phase": "input",
    "op": None,
    "module": None,
    "tensor": "teacher_logp",
    "rows": [4],
    "decoy": False,
    "fix": "Replace the -inf padding by a finite value before the divergence is computed.",
    "source": "https://github.com/huggingface/trl/pull/5594",
    "blame": ["loader", "code"],
}
