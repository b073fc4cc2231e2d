"""A model of your own. framecost calls the factory, and the model needs no change.

framecost count examples/my_net.py:build --set width=32
"""

from torch import Tensor, nn


class MyNet(nn.Module):
    """(B, 3, T, H, W) clips to logits."""

    def __init__(self, classes: int = 400, width: int = 64) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv3d(3, width, (1, 7, 7), (1, 4, 4), (0, 3, 3), bias=False),
            nn.BatchNorm3d(width),
            nn.ReLU(),
            nn.Conv3d(width, 2 * width, 3, (1, 2, 2), 1, bias=False),
            nn.BatchNorm3d(2 * width),
            nn.ReLU(),
        )
        self.head = nn.Linear(2 * width, classes)

    def forward(self, clip: Tensor) -> Tensor:
        return self.head(self.body(clip).mean((2, 3, 4)))


def build(classes: int = 400, width: int = 64) -> MyNet:
    """A frame-wise stem and one 3D convolution."""
    return MyNet(classes, width)
