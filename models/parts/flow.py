"""Optical flow from OpenCV, and the two-stream network that reads it."""

from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor, nn

from framecost.errors import UnsupportedError, how_to_install, missing_extra

_SMALLEST_SIDE, _STEP = 128, 8
_PAIRS_AT_ONCE = 4
# Clips are normalised to about unit variance, so this range covers black to white.
_WHITE = 2.5
_LARGE_MOTION_PIXELS = 20.0
_SMALLEST_FOR_DIS = 16
# No requirement of ours, since installing one OpenCV package overwrites any other.
NEEDS_OPENCV = f"Optical flow needs OpenCV. {how_to_install('opencv')}"


class Raft(nn.Module):
    """(B, 3, T, H, W) to (B, 2, T-1, H, W). Frames are resized to what RAFT takes, and the flow back again."""

    def __init__(self) -> None:
        super().__init__()
        try:
            from torchvision.models.optical_flow import raft_large
        except ImportError:
            raise missing_extra("`--flow raft`", "torchvision", "zoo") from None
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


def has_opencv() -> bool:
    return find_spec("cv2") is not None


@torch.library.custom_op("framecost::optical_flow", mutates_args=())
def optical_flow(clip: Tensor, method: str = "farneback") -> Tensor:
    """Farneback or DIS flow between neighbouring frames, in pixels: (B, 2, T-1, H, W), x before y."""
    if not has_opencv():
        raise UnsupportedError(NEEDS_OPENCV)
    import cv2

    grey = ((clip.mean(1) / _WHITE + 1) * 127.5).clamp(0, 255).to(torch.uint8).cpu().numpy()
    batch, frames, height, width = grey.shape
    fields = np.zeros((batch, frames - 1, height, width, 2), np.float32)
    dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM) if method == "dis" else None
    for sample, step in np.ndindex(batch, frames - 1):
        if dis:
            fields[sample, step] = dis.calc(grey[sample, step], grey[sample, step + 1], None)  # type: ignore[call-overload]
            continue
        cv2.calcOpticalFlowFarneback(
            grey[sample, step], grey[sample, step + 1], fields[sample, step],
            pyr_scale=0.5, levels=3, winsize=15, iterations=3, poly_n=5, poly_sigma=1.2, flags=0,
        )  # fmt: skip
    return torch.from_numpy(fields).permute(0, 4, 1, 2, 3).contiguous().to(clip)


@optical_flow.register_fake
def _flow_shape(clip: Tensor, method: str = "farneback") -> Tensor:
    batch, _, frames, height, width = clip.shape
    return clip.new_empty(batch, 2, frames - 1, height, width)


class FlowEstimator(nn.Module):
    def __init__(self, method: str = "farneback") -> None:
        super().__init__()
        self.method, self.raft = method, Raft() if method == "raft" else None

    def forward(self, clip: Tensor) -> Tensor:
        if self.method == "dis" and min(clip.shape[3:]) < _SMALLEST_FOR_DIS:
            raise UnsupportedError(f"The frames are too small for DIS. Use `--size {_SMALLEST_FOR_DIS}` or more.")
        flow: Tensor = self.raft(clip) if self.raft else optical_flow(clip.detach(), self.method)
        return flow / _LARGE_MOTION_PIXELS


class FrameDifferences(nn.Module):
    """Stands for flow where only the networks' cost and their wiring matter: the same shape, from the same frames."""

    def forward(self, clip: Tensor) -> Tensor:
        return clip.mean(1, keepdim=True).diff(dim=2).repeat(1, 2, 1, 1, 1)


class TwoStream(nn.Module):
    """Averages the logits of a network on the frames and a network on their flow.

    The harness calls `estimate_flow` itself and passes the result, to time the two apart.
    """

    def __init__(self, appearance: nn.Module, motion: nn.Module) -> None:
        super().__init__()
        self.estimate_flow: nn.Module = FlowEstimator()
        self.appearance = appearance
        self.motion = motion

    def forward(self, clip: Tensor, flow: Tensor | None = None) -> Tensor:
        if flow is None:
            flow = self.estimate_flow(clip)
        logits: Tensor = (self.appearance(clip) + self.motion(flow)) / 2
        return logits
