"""Backbones by name."""

from typing import Literal

from torch import nn

from framecost.errors import InputError, UnsupportedError, suggest
from framecost.models.backbones.resnet import RESNETS, ResNet
from framecost.models.backbones.vit import VITS, ViT, ViTConfig


def family(name: str) -> Literal["convolutional", "attention"]:
    if name not in RESNETS | VITS:
        raise InputError(f"No backbone is named {name!r}. {suggest(name, [*RESNETS, *VITS])}")
    return "attention" if name in VITS else "convolutional"


def image_network(name: str, size: int) -> tuple[nn.Module, int]:
    """A network from images to feature vectors, and the length of those."""
    network = ViT(VITS[name], size=size) if family(name) == "attention" else resnet(name)
    return network, network.num_features


def resnet(name: str, channels: int = 3) -> ResNet:
    _require(name, list(RESNETS))
    return ResNet(RESNETS[name], channels=channels)


def vit_config(name: str) -> ViTConfig:
    _require(name, list(VITS))
    return VITS[name]


def _require(name: str, allowed: list[str]) -> None:
    family(name)
    if name not in allowed:
        raise UnsupportedError(
            f"This approach alters its backbone's layers and cannot take {name}. Use --backbone {' or '.join(allowed)}."
        )
