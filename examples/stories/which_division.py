"""Anomaly mode says DivBackward0, among many divisions. The report gives the line, and how the gradients grew."""

import torch

point = torch.tensor([0.5, -0.3], requires_grad=True)  # bare tensors need no nn.Module
depth = torch.tensor(1.0, requires_grad=True)


def loss_fn(scene_scale):
    bounded = point / (1 + point.abs())
    distance = depth * scene_scale / 2
    on_plane = bounded / distance  # culprit
    return (on_plane / 4).abs().sum()


if __name__ == "__main__":
    optimizer = torch.optim.Adam([point, depth], lr=1e-3)
    for scene_scale in [1.0] * 8 + [1e-3, 1e-6, 1e-9, 1e-12, 1e-25]:
        optimizer.zero_grad()
        loss_fn(torch.tensor(scene_scale)).backward()
        optimizer.step()
