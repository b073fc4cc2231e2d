"""Architectures from torchvision and timm. No weights are downloaded."""

import re
from importlib import import_module
from typing import Any

from torch import nn

from framecost.errors import InputError, UnsupportedError, missing_extra, suggest
from framecost.models.entry import Entry
from framecost.models.layouts import Size, sides
from framecost.models.parts.framewise import EachFrame
from framecost.models.protocol import Protocol, of_timm

_IMAGE_MODEL: dict[str, Any] = {"summary": "An image model on each frame.", "time_layer": ("features", 1)}


def library(name: str, extra: str = "zoo") -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise missing_extra("This model", name, extra) from None


def _torchvision_protocol(weights: Any, *, is_video: bool) -> Protocol:
    preset, rate = weights.transforms(), re.search(r"frame_rate=([\d.]+)", weights.meta.get("_docs", ""))
    return Protocol(
        rate=float(rate[1]) if rate else None,
        mean=tuple(preset.mean),
        deviation=tuple(preset.std),
        resize=tuple(preset.resize_size),
        crop=preset.crop_size[0],
        filter=None if is_video else preset.interpolation.value,
        rounds_as_torchvision=True,
    )


def torchvision_classes(model: str) -> list[str] | None:
    """The classes of torchvision's own weights for a MODEL."""
    if not model.startswith("torchvision:"):
        return None
    return list(library("torchvision").models.get_model_weights(model.partition(":")[2]).DEFAULT.meta["categories"])


def torchvision_entry(name: str) -> Entry:
    models = library("torchvision").models
    videos, images = models.list_models(models.video), models.list_models(models)
    if name not in videos + images:
        raise InputError(f"torchvision has no classifier {name!r}. {suggest(name, videos + images)}")
    protocol = _torchvision_protocol(models.get_model_weights(name).DEFAULT, is_video=name in videos)
    size = protocol.crop or 0
    frames = 8 if name in images else 32 if name.startswith("swin") else 16
    fixed_shape = (frames, size) if name.startswith("mvit") else None

    def build(*, frames: int, size: Size, classes: int) -> nn.Module:
        if fixed_shape and (frames, size) != fixed_shape:
            raise UnsupportedError("torchvision's MViT takes only `--frames {} --size {}`.".format(*fixed_shape))
        network: nn.Module = models.get_model(name, weights=None, num_classes=classes)
        return EachFrame(network) if name in images else network

    kind = _IMAGE_MODEL if name in images else {"summary": "A video model."}
    return Entry(f"torchvision:{name}", build, frames=frames, size=size, origin="zoo", protocol=protocol, **kind)


def _timm_config(name: str) -> Any:
    timm = library("timm")
    if not timm.is_model(name):
        raise InputError(f"timm has no model {name!r}. {suggest(name, timm.list_models())}")
    return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()


def timm_network(name: str, size: Size, classes: int) -> Any:
    """Build one of timm's networks. With no classes it gives pooled features."""
    config = _timm_config(name)
    resized = {"img_size": size} if config.fixed_input_size and sides(size) != config.input_size[-2:] else {}
    return library("timm").create_model(name, pretrained=False, num_classes=classes, **resized)


def timm_entry(name: str) -> Entry:
    def build(*, size: Size, classes: int) -> nn.Module:
        return EachFrame(timm_network(name, size, classes))

    config = _timm_config(name)
    size, protocol = config.input_size[-1], of_timm(config.to_dict())
    return Entry(f"timm:{name}", build, size=size, origin="zoo", protocol=protocol, **_IMAGE_MODEL)
