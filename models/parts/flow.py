"""Optical flow from OpenCV, and the two-stream network that reads it."""

import cv2
import numpy as np
import torch
from torch import Tensor, nn

# Clips are normalised to about unit variance, so this range covers black to white.
_WHITE = 2.5
_LARGE_MOTION_PIXELS = 20.0


@torch.library.custom_op("framecost::optical_flow", mutates_args=())
def optical_flow(clip: Tensor) -> Tensor:
    """Farneback flow between neighbouring frames, in pixels: (B, 2, T-1, H, W), x before y."""
    grey = ((clip.mean(1) / _WHITE + 1) * 127.5).clamp(0, 255).to(torch.uint8).cpu().numpy()
    batch, frames, height, width = grey.shape
    fields = np.zeros((batch, frames - 1, height, width, 2), np.float32)
    for sample, step in np.ndindex(batch, frames - 1):
        cv2.calcOpticalFlowFarneback(
            grey[sample, step], grey[sample, step + 1], fields[sample, step],
            pyr_scale=0.5, levels=3, winsize=15, iterations=3, poly_n=5, poly_sigma=1.2, flags=0,
        )  # fmt: skip
    return torch.from_numpy(fields).permute(0, 4, 1, 2, 3).contiguous().to(clip)


@optical_flow.register_fake
def _flow_shape(clip: Tensor) -> Tensor:
    batch, _, frames, height, width = clip.shape
    return clip.new_empty(batch, 2, frames - 1, height, width)


class FlowEstimator(nn.Module):
    def forward(self, clip: Tensor) -> Tensor:
        flow: Tensor = optical_flow(clip.detach())
        return flow / _LARGE_MOTION_PIXELS


class TwoStream(nn.Module):
    """Averages the logits of a network on the frames and a network on their flow.

    The harness calls `estimate_flow` itself and passes the result, to time the two apart.
    """

    def __init__(self, appearance: nn.Module, motion: nn.Module) -> None:
        super().__init__()
        self.estimate_flow = FlowEstimator()
        self.appearance = appearance
        self.motion = motion

    def forward(self, clip: Tensor, flow: Tensor | None = None) -> Tensor:
        if flow is None:
            flow = self.estimate_flow(clip)
        logits: Tensor = (self.appearance(clip) + self.motion(flow)) / 2
        return logits
