"""Preference tuning gives a NaN loss on a few pairs. When one answer of a pair is longer than the limit, the slice
that shortens both gets a negative bound and leaves nothing of the short one, whose mean log-probability is then 0/0."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

LIMIT = 12


class Pairs(Dataset):
    def __init__(self, records):
        self.records = records

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        record = self.records[index]
        prompt, longest = record["prompt"], max(len(record["good"]), len(record["bad"]))
        item = {"id": record["id"]}
        for side in ("good", "bad"):
            answer = record[side]
            if len(prompt) + longest > LIMIT:
                answer = answer[: LIMIT - longest]  # real fix
            item[side] = torch.tensor(prompt + answer), torch.tensor([-100] * len(prompt) + answer)
        return item


def collate(items):
    batch = {"id": [item["id"] for item in items]}
    for side in ("good", "bad"):
        for k, (name, fill) in enumerate([("ids", 0), ("labels", -100)]):
            batch[f"{side}_{name}"] = pad_sequence([item[side][k] for item in items], True, fill)
    return batch


def answer_logps(logits, labels):
    labels, logits = labels[:, 1:].clone(), logits[:, :-1]
    scored = labels != -100
    labels[~scored] = 0
    token_logps = logits.log_softmax(-1).gather(2, labels.unsqueeze(2)).squeeze(2)
    return (token_logps * scored).sum(-1) / scored.sum(-1)  # culprit


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.lm = nn.Sequential(nn.Embedding(30, 16), nn.Tanh(), nn.Linear(16, 30))

    def training_step(self, batch, batch_idx):
        width = max(batch["good_ids"].shape[1], batch["bad_ids"].shape[1])

        def both(name, fill):
            parts = [batch[f"{side}_{name}"] for side in ("good", "bad")]
            return torch.cat([F.pad(part, (0, width - part.shape[1]), value=fill) for part in parts])

        good, bad = answer_logps(self.lm(both("ids", 0)), both("labels", -100)).chunk(2)
        return -F.logsigmoid(2.0 * (good - bad) - 0.5).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)

    def words(n):
        return torch.randint(1, 30, (n,)).tolist()

    records = [
        {"id": f"pair-{i}", "prompt": words(3), "good": words(3 + i % 5), "bad": words(2 + i % 4)} for i in range(96)
    ]
    for i in (4 * 8 + 3, 9 * 8 + 6):
        records[i]["good"] = words(20)
    return Model(), DataLoader(Pairs(records), batch_size=8, collate_fn=collate), {}


TRUTH = {
    "bad_batches": [4, 9],
    "persistent": False,
    "phase": "forward",
    "op": ["div"],
    "module": None,
    "tensor": None,
    "rows": [3],
    "decoy": False,
    "blame": ["loader", "sample"],
    "from": "bad_labels",
    "fix": "Truncate each answer by its own length, with a bound that can't be negative.",
    "source": "https://github.com/huggingface/trl/issues/6548",
}
