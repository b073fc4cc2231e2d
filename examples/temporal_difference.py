"""A temporal block of your own:

framecost table pool-avg --temporal examples/temporal_difference.py:TemporalDifference --insert residual
"""

from torch import Tensor, nn


class TemporalDifference(nn.Module):
    """Adds a learned mix of each frame's change since the one before."""

    def __init__(self, channels: int, reduction: int = 4) -> None:
        super().__init__()
        narrow = channels // reduction
        self.mix = nn.Sequential(nn.Conv3d(channels, narrow, 1), nn.ReLU(), nn.Conv3d(narrow, channels, 1))

    def forward(self, x: Tensor) -> Tensor:
        """(B, C, T, H, W) in, and the same shape out."""
        change = x.diff(dim=2, prepend=x[:, :, :1])
        return x + self.mix(change)
