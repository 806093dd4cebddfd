"""Fine-tuning a latent diffusion model gives NaN on bright images. The frozen image encoder was cast to float16 to
save memory, and its activations are too large for that; the trained network and the trainer are in float32."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class Block(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 3, padding=1)
        self.conv.weight.data.abs_().mul_(gain)

    def forward(self, x):
        return x + self.conv(F.silu(x))  # culprit


class ImageEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.stem.weight.data.abs_()
        self.blocks = nn.Sequential(Block(6), Block(6), Block(12))
        self.norm, self.out = nn.GroupNorm(2, 8), nn.Conv2d(8, 4, 1)

    def forward(self, image):
        mean, logvar = self.out(self.norm(self.blocks(self.stem(image)))).chunk(2, 1)
        return mean + (0.5 * logvar.clamp(-30, 20)).exp() * torch.randn_like(mean)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.vae = ImageEncoder().requires_grad_(False).to(torch.float16)  # real fix
        self.denoiser = nn.Conv2d(2, 2, 3, padding=1)

    def training_step(self, batch, batch_idx):
        with torch.no_grad():
            latents = self.vae(batch["pixels"].to(self.vae.stem.weight.dtype)).float() * 0.13
        noise = torch.randn_like(latents)
        return F.mse_loss(self.denoiser(latents + noise), noise)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.denoiser.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    pixels = 0.6 * torch.rand(48, 3, 8, 8) - 0.3
    pixels[[5 * 4 + 1, 9 * 4 + 3]] = 0.98
    return (
        Model(),
        DataLoader([{"pixels": x, "path": f"img/{i:03}.png"} for i, x in enumerate(pixels)], batch_size=4),
        {},
    )


TRUTH = {
    "bad_batches": [5, 9],
    "persistent": False,
    "phase": "forward",
    "op": ["convolution"],
    "module": None,
    "tensor": None,
    "rows": [1],
    "decoy": False,
    "blame": ["precision"],
    "fix": "Keep the frozen encoder in float32.",
    "source": "https://github.com/kohya-ss/sd-scripts/issues/881",
}
