"""A speaker model from the transformers library returns a NaN loss, and none of the user's own code
does any risky maths. One clip is so short that a single frame reaches the library's statistics
pooling, whose unbiased standard deviation is then NaN. The -inf in its attention mask is
harmless."""

import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset
from transformers import Wav2Vec2Config, Wav2Vec2ForXVector


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        config = Wav2Vec2Config(
            hidden_size=8,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=8,
            conv_dim=(8, 8),
            conv_kernel=(8, 2),
            conv_stride=(4, 2),
            feat_extract_norm="layer",
            num_conv_pos_embeddings=4,
            num_conv_pos_embedding_groups=2,
            tdnn_dim=(8, 8),
            tdnn_kernel=(3, 1),
            tdnn_dilation=(1, 1),
            xvector_output_dim=8,
            num_labels=4,
            mask_time_prob=0.0,
            layerdrop=0.0,
        )
        self.speaker = Wav2Vec2ForXVector(config)

    def training_step(self, batch, batch_idx):
        audio, mask, identity = batch
        return self.speaker(audio, attention_mask=mask, labels=identity).loss  # culprit

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    length, identity = torch.randint(72, 97, (96, 1)), torch.randint(4, (96,))
    length[6 * 8 + 5] = 30
    mask = (torch.arange(96) < length).long()
    audio = torch.randn(96, 96) * mask
    return Model(), DataLoader(TensorDataset(audio, mask, identity), batch_size=8), {}


TRUTH = {
    "bad_batches": [6],
    "phase": "forward",
    "op": ["std"],
    "module": "speaker",
    "rows": [5],
    "decoy": True,
    "blame": ["code", "sample"],
}
