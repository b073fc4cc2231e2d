"""A model with two common habits that cost time, for `framecost profile` to find.

framecost profile examples/slow_net.py:build
"""

import torch
from torch import Tensor, nn


class SlowNet(nn.Module):
    """Encodes each frame, and lets all the frames' positions attend to each other."""

    def __init__(self, classes: int, width: int = 128) -> None:
        super().__init__()
        layers = (layer for _ in range(8) for layer in (nn.Conv2d(width, width, 3, padding=1), nn.GELU()))
        self.encode = nn.Sequential(nn.Conv2d(3, width, 9, 8, 4), *layers)
        self.qkv, self.head = nn.Linear(width, 3 * width), nn.Linear(width, classes)

    def forward(self, clip: Tensor) -> Tensor:
        maps = torch.stack([self.encode(frame) for frame in clip.unbind(2)], 1)
        tokens = maps.flatten(3).transpose(2, 3).flatten(1, 2)
        q, k, v = self.qkv(tokens).unflatten(-1, (3, 8, -1)).permute(2, 0, 3, 1, 4)
        mixed = (q @ k.transpose(-2, -1) * q.shape[-1] ** -0.5).softmax(-1) @ v
        return self.head(mixed.mean(2).flatten(1))


def build(classes: int = 400) -> SlowNet:
    """A frame encoder in a loop, and attention by hand."""
    return SlowNet(classes)
