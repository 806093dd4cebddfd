"""Fine-tune distilgpt2 on answers alone. One prompt fills the whole context, which leaves its loss no token.

Needs `pip install transformers`, and downloads the model.
"""

import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_nanguard import NaNGuard

NAME, CONTEXT = "distilbert/distilgpt2", 16
PAIRS = [
    ("The capital of France is", " Paris."),
    ("Two plus two is", " four."),
    ("After a very long preamble that goes on and on and never quite gets to the point, the sky is", " blue."),
    ("Water freezes at", " zero degrees."),
]


class Answerer(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.language_model = AutoModelForCausalLM.from_pretrained(NAME).train()

    def training_step(self, batch, batch_idx):
        return self.language_model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


def encode(tokenizer, prompt, answer):
    batch = tokenizer(prompt + answer, truncation=True, max_length=CONTEXT, return_tensors="pt")
    batch["labels"] = batch["input_ids"].clone()
    batch["labels"][:, : len(tokenizer(prompt)["input_ids"])] = -100
    return batch


if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    loader = DataLoader([encode(tokenizer, *pair) for pair in PAIRS], batch_size=None)
    L.Trainer(callbacks=[NaNGuard()], max_epochs=1, devices=1, enable_checkpointing=False).fit(Answerer(), loader)
