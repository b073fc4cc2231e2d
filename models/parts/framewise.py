"""The common frame: an image network on every frame, then something over time, then a classifier."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from framecost.models.backbones.resnet import Block, ResNet
from framecost.models.layouts import fold_frames, require_frames
from framecost.models.modes import carries_state


class FrameFeatures(nn.Module):
    """(B, C, T, H, W) clips to (B, T, d) features."""

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, clip: Tensor) -> Tensor:
        images, frames = fold_frames(clip), clip.shape[2]
        # Only our ResNet has blocks that can look across frames.
        sees_time = isinstance(self.backbone, ResNet)
        features: Tensor = self.backbone(images, frames) if sees_time else self.backbone(images)
        return features.reshape(-1, frames, *features.shape[1:])

    @property
    def carries_state(self) -> bool:
        groups = self.backbone.groups() if isinstance(self.backbone, ResNet) else ()
        temporal = (layer.temporal if isinstance(layer, Block) else layer for group in groups for layer in group)
        return all(carries_state(layer) for layer in temporal if layer is not None)

    def step(self, frame: Tensor, state: Any) -> tuple[Tensor, Any]:
        return self.backbone.step(frame, state) if isinstance(self.backbone, ResNet) else (self.backbone(frame), None)


# A float32 mean of many more values could no longer take in a new one. At 30 frames a second this is 36 minutes.
_MOST_POOLED = 2**16


def pool_step(value: Tensor, state: tuple[Tensor, Tensor] | None, pool: str) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Pool one more value into the mean or the maximum of all so far. A state of zeros means none yet.

    The state is bounded and kept in float32 or better. Once its count is full, old values fade from the mean.
    """
    pooled, count = value.to(torch.promote_types(value.dtype, torch.float32)), value.new_ones((), dtype=torch.int64)
    if state is not None:
        earlier, count = state[0], (state[1] + 1).clamp(max=_MOST_POOLED)
        if pool == "avg":
            pooled = earlier - (earlier - pooled) / count
        else:
            pooled = pooled.maximum(earlier).where(count > 1, pooled)
    return pooled.to(value.dtype, copy=True), (pooled, count)


class Framewise(nn.Module):
    """Runs a backbone on each frame, then `temporal` from (B, T, d) to (B, T, width), and pools over time."""

    def __init__(
        self,
        backbone: nn.Module,
        width: int,
        classes: int,
        *,
        temporal: nn.Module | None = None,
        pool: Literal["avg", "max"] = "avg",
        over: Literal["features", "predictions"] = "features",
    ) -> None:
        super().__init__()
        self.features = FrameFeatures(backbone)
        self.temporal = nn.Identity() if temporal is None else temporal
        self.head = nn.Linear(width, classes)
        self.pool, self.over = pool, over

    def pooled(self, steps: Tensor) -> Tensor:
        return steps.mean(1) if self.pool == "avg" else steps.amax(1)

    def forward(self, clip: Tensor) -> Tensor:
        steps = self.temporal(self.features(clip))
        if self.over == "predictions":
            return self.pooled(self.head(steps))
        logits: Tensor = self.head(self.pooled(steps))
        return logits

    @property
    def carries_state(self) -> bool:
        return self.features.carries_state and (isinstance(self.temporal, nn.Identity) or carries_state(self.temporal))

    def step(self, frame: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Take one more frame, and return what `forward` gives for all the frames so far."""
        in_backbone, in_temporal, in_pool = state or (None, None, None)
        x, in_backbone = self.features.step(frame, in_backbone)
        if not isinstance(self.temporal, nn.Identity):
            x, in_temporal = self.temporal.step(x, in_temporal)  # type: ignore[operator]
        x, in_pool = pool_step(self.head(x) if self.over == "predictions" else x, in_pool, self.pool)
        return x if self.over == "predictions" else self.head(x), (in_backbone, in_temporal, in_pool)


class Classifier(nn.Module):
    """A backbone that takes the whole clip, and a linear classifier."""

    def __init__(self, backbone: nn.Module, width: int, classes: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = nn.Linear(width, classes)

    def forward(self, clip: Tensor) -> Tensor:
        logits: Tensor = self.head(self.backbone(clip))
        return logits


class Stacked(Classifier):
    """An image network that reads all the frames as its input channels."""

    def __init__(self, backbone: nn.Module, width: int, classes: int, frames: int) -> None:
        super().__init__(backbone, width, classes)
        self.frames = frames

    def forward(self, clip: Tensor) -> Tensor:
        require_frames(clip, self.frames)
        return super().forward(clip.flatten(1, 2))


class MiddleFrame(Classifier):
    def forward(self, clip: Tensor) -> Tensor:
        return super().forward(clip[:, :, clip.shape[2] // 2].contiguous())


class EachFrame(nn.Module):
    """An image classifier, unchanged, with its logits averaged over the frames."""

    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.features = FrameFeatures(classifier)

    def forward(self, clip: Tensor) -> Tensor:
        logits: Tensor = self.features(clip).mean(1)
        return logits

    def step(self, frame: Tensor, state: Any) -> tuple[Tensor, Any]:
        return pool_step(self.features.backbone(frame), state, "avg")
