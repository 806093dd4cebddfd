"""One row of a masked Gumbel softmax is NaN, and never again. The mask is harmless: the sampler drew exactly 0."""

import torch
from torch import nn


class Picker(nn.Module):
    def __init__(self):
        super().__init__()
        self.scorer = nn.Linear(4, 1)

    def loss(self, batch):
        items, padding = batch
        logits = self.scorer(items).squeeze(-1).masked_fill(padding, float("-inf"))
        waiting_time = -torch.log1p(-torch.rand(logits.shape))
        noise = -waiting_time.log()  # culprit
        return ((logits + noise).softmax(-1) * items[..., 0]).sum(1).mean()


if __name__ == "__main__":
    torch.manual_seed(0)
    model, padding = Picker(), (torch.arange(24) >= 20).expand(8, 24)
    batches = [(torch.randn(8, 24, 4), padding) for _ in range(10)]
    optimizer = torch.optim.Adam(model.parameters())
    torch.manual_seed(11993)  # this stream holds one of the rare exact zeros
    for batch in batches:
        optimizer.zero_grad()
        model.loss(batch).backward()
        optimizer.step()
