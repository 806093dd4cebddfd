"""A recogniser works with its recurrent encoder and breaks once a convolutional front end is added. The collate
function pads with NaN by default, which packed sequences never read, but a convolution does."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


def pad_list(sequences, fill=float("nan")):
    padded = sequences[0].new_full((len(sequences), max(map(len, sequences)), sequences[0].shape[1]), fill)  # born
    for row, sequence in zip(padded, sequences, strict=False):
        row[: len(sequence)] = sequence
    return padded


def collate(items):
    features, words = zip(*items, strict=False)
    lengths = torch.tensor([len(f) for f in features])
    return {"features": pad_list(features), "lengths": lengths, "word": torch.tensor(words)}  # real fix


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.front = nn.Conv1d(6, 8, 3, padding=1)
        self.rnn, self.head = nn.GRU(8, 8, batch_first=True), nn.Linear(8, 4)

    def training_step(self, batch, batch_idx):
        hidden = self.front(batch["features"].transpose(1, 2)).relu().transpose(1, 2)
        lengths = batch["lengths"].cpu()
        packed = nn.utils.rnn.pack_padded_sequence(hidden, lengths, batch_first=True, enforce_sorted=False)
        return F.cross_entropy(self.head(self.rnn(packed)[1][0]), batch["word"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    data = [(torch.randn(int(torch.randint(5, 12, ())), 6), i % 4) for i in range(96)]
    return Model(), DataLoader(data, batch_size=6, collate_fn=collate), {}


TRUTH = {
    "bad_batches": [0],
    "persistent": True,
    "phase": "input",
    "op": None,
    "module": None,
    "tensor": "features",
    "rows": None,
    "decoy": False,
    "blame": ["loader"],
    "from": "features",
    "innocent": True,
    "fix": "Pad with 0 in the collate function. The samples are clean.",
    "source": "https://github.com/espnet/espnet/pull/274",
}
