"""Optical flow from torchvision's RAFT (Teed and Deng, 2020), with random weights: its cost, and not its answers."""

import torch
from torch import Tensor, nn

from framecost.errors import missing_extra

_SMALLEST_SIDE, _STEP = 128, 8
_PAIRS_AT_ONCE = 4


class Raft(nn.Module):
    """(B, 3, T, H, W) to (B, 2, T-1, H, W). Frames are resized to what RAFT takes, and the flow back again."""

    def __init__(self) -> None:
        super().__init__()
        try:
            from torchvision.models.optical_flow import raft_large
        except ImportError:
            raise missing_extra("--flow raft", "torchvision", "zoo") from None
        self.network = raft_large()

    def forward(self, clip: Tensor) -> Tensor:
        batch, _, frames, *sides = clip.shape
        taken = [max(_SMALLEST_SIDE, -(-side // _STEP) * _STEP) for side in sides]
        images = nn.functional.interpolate(clip.transpose(1, 2).flatten(0, 1), taken, mode="bilinear")
        images = images.unflatten(0, (batch, frames))
        pairs = (part.flatten(0, 1).split(_PAIRS_AT_ONCE) for part in (images[:, :-1], images[:, 1:]))
        flow = torch.cat([self.network(first, second)[-1] for first, second in zip(*pairs, strict=True)])
        flow = nn.functional.interpolate(flow, sides, mode="bilinear") * (sides[0] / taken[0])
        return flow.view(batch, frames - 1, 2, *sides).transpose(1, 2).contiguous()
