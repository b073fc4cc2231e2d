"""How a trained model expects its clips to be cut from a video."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from torch import nn

from framecost.errors import InputError

IMAGENET_MEAN, IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Protocol:
    """What is None is not known. A dense clip has a `stride`, or is resampled to `rate` frames a second.

    `resize` is the shorter side, or the height and the width, for a crop of `crop`. It scales with another crop.
    """

    sampler: Literal["dense", "segments"] | None = None
    stride: int | None = None
    rate: float | None = None
    mean: tuple[float, ...] | None = None
    deviation: tuple[float, ...] | None = None
    resize: tuple[int, ...] | None = None
    crop: int | None = None
    # One of Pillow's filters, which antialias. Without one, resizing is plainly bilinear.
    filter: str | None = None
    # torchvision rounds the longer side down, and the crop's corner to the nearest pixel.
    rounds_as_torchvision: bool | None = None

    def under(self, asked: "Protocol") -> "Protocol":
        """Return this protocol with each setting that `asked` states replaced."""
        changes: dict[str, Any] = {name: value for name, value in vars(asked).items() if value is not None}
        if asked.stride or asked.sampler == "segments":
            changes |= {"sampler": asked.sampler or "dense", "stride": asked.stride, "rate": asked.rate}
        if asked.resize:
            changes["crop"] = asked.crop
        return replace(self, **changes)


def of_imagenet(**more: Any) -> Protocol:
    return Protocol(mean=IMAGENET_MEAN, deviation=IMAGENET_DEVIATION, **more)


def of_timm(config: dict[str, Any]) -> Protocol:
    """Read a timm model's `pretrained_cfg`, as timm's own transform for validation does."""
    side = config["input_size"][-1]
    resize = (int(side / (config.get("crop_pct") or 0.875)),) * (2 if config.get("crop_mode") == "squash" else 1)
    values = tuple(config["mean"]), tuple(config["std"])
    return Protocol(None, None, None, *values, resize, side, config["interpolation"], rounds_as_torchvision=True)


def stated_by(module: nn.Module) -> Protocol:
    """Read the protocol that a user's module states, in the attributes that the TSN family and timm use."""
    if isinstance(config := getattr(module, "pretrained_cfg", None), dict) and "mean" in config:
        return of_timm(config)

    # A wrapper, such as one that adds a softmax, says what the model inside it says.
    model = next((layer for layer in module.modules() if hasattr(layer, "input_mean")), module)

    def numbers(name: str) -> tuple[Any, ...]:
        value = getattr(model, name, None)
        return tuple(np.ravel(value).tolist()) if isinstance(value, list | tuple | np.ndarray | int | float) else ()

    mean, deviation, scale = (numbers(name) or None for name in ("input_mean", "input_std", "scale_size"))
    stride, segments, crop = (
        min(numbers(name), default=None) for name in ("frame_stride", "num_segments", "crop_size")
    )
    sampler: Any = "dense" if stride else "segments" if segments else None
    return Protocol(sampler, stride, None, mean, deviation, scale, crop)


def require_unit_range(protocol: Protocol, model: str) -> None:
    if max(protocol.mean or (0,)) > 1:
        raise InputError(
            f"{model} states its mean for pixels up to 255, which may also mean BGR. State input_mean and input_std "
            "for RGB from 0 to 1, or give those to `framecost evaluate` as --mean and --std. Reorder the colours in "
            "its forward if need be."
        )
