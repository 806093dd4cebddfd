"""Group-relative policy optimisation learns nothing on some batches. One of two reward functions declines to score a
few completions, which is stored as NaN on purpose; the per-reward normalisation uses mean and std, which spread it."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

GROUP = 4


def length_reward(completions, answers):
    return [float(len(set(tokens))) for tokens in completions]


def answer_reward(completions, answers):
    return [
        None if answer == "" else float(int(answer) in tokens)
        for tokens, answer in zip(completions, answers, strict=False)
    ]


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.policy = nn.Sequential(nn.Embedding(12, 16), nn.Tanh(), nn.Linear(16, 12))
        self.judges = [length_reward, answer_reward]

    def score(self, completions, answers):
        table = torch.zeros(len(completions), len(self.judges), device=self.device)
        for k, judge in enumerate(self.judges):
            scores = [torch.nan if s is None else s for s in judge(completions.tolist(), answers)]
            table[:, k] = torch.tensor(scores)  # culprit
        return table

    def advantages(self, table):
        total = 0
        for column in table.unbind(1):
            groups = column.view(-1, GROUP)
            centre = groups.mean(1, keepdim=True)  # culprit, and the real fix
            total = total + ((groups - centre) / (groups.std(1, keepdim=True) + 1e-8)).flatten()
        return (total - total.mean()) / (total.std() + 1e-8)

    def training_step(self, batch, batch_idx):
        logps = self.policy(batch["prompt"].repeat_interleave(GROUP, 0)).log_softmax(-1)
        completions = torch.multinomial(logps.detach().exp().flatten(0, 1), 1).view(len(logps), -1)
        answers = [answer for answer in batch["answer"] for _ in range(GROUP)]
        advantages = self.advantages(self.score(completions, answers))
        chosen = logps.gather(2, completions[..., None])[..., 0]
        return -((chosen - chosen.detach()).exp() * advantages[:, None]).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    data = [{"prompt": torch.randint(12, (5,)), "answer": str(i % 12)} for i in range(48)]
    data[3 * 4 + 2]["answer"] = data[8 * 4]["answer"] = ""
    return Model(), DataLoader(data, batch_size=4), {}


TRUTH = {
    "bad_batches": [3, 8],
    "persistent": False,
    "phase": "forward",
    "op": ["tensor", "lift", "copy", "setitem", "mean"],
    "module": None,
    "tensor": None,
    "rows": [2],
    "decoy": False,
    "blame": ["code", "sample"],
    "fix": "Normalise with nanmean and a NaN-aware std, and give unscored completions no advantage.",
    "source": "https://github.com/modelscope/ms-swift/issues/8123",
}
