"""Backbones by name."""

from typing import Literal

from torch import nn

from framecost.errors import InputError, UnsupportedError, suggest
from framecost.models.backbones.resnet import RESNETS, ResNet, TinyResNet
from framecost.models.backbones.vit import VITS, ViT, ViTConfig
from framecost.models.layouts import Size
from framecost.models.outside.zoos import timm_network

ResNetName = Literal["resnet18", "resnet50"]
ViTName = Literal["vit-ti16", "vit-s16", "vit-b16"]
# With a width after it, this names the small ResNet or ViT of `framecost experiment tasks`.
TINY = "tiny:"


def family(name: str | None) -> Literal["convolutional", "attention", "other"]:
    """Which of our defaults a backbone stands in for. A timm network takes ResNet's place."""
    if name in VITS:
        return "attention"
    return "convolutional" if name in RESNETS or (name or "").startswith("timm:") else "other"


def image_network(name: str, size: Size) -> tuple[nn.Module, int]:
    """Build a network from images to feature vectors. Also returns the length of those vectors."""
    if name.startswith("timm:"):
        outside = timm_network(name.removeprefix("timm:"), size, classes=0)
        return outside, getattr(outside, "head_hidden_size", None) or outside.num_features
    network = ViT(VITS[name], size=size) if name in VITS else resnet(name)
    return network, network.num_features


def resnet(name: str, channels: int = 3, kind: type[ResNet] = ResNet) -> ResNet:
    if name.startswith(TINY):
        return TinyResNet(int(name.removeprefix(TINY)))
    _require(name, list(RESNETS))
    return kind(RESNETS[name], channels=channels)


def vit_config(name: str) -> ViTConfig:
    if name.startswith(TINY):
        return ViTConfig(int(name.removeprefix(TINY)), heads=2, depth=2, patch=4)
    _require(name, list(VITS))
    return VITS[name]


def altered_blocks(name: str, blocks: int | None) -> range:
    """The positions of a ViT's first `blocks` blocks, or of all."""
    depth = vit_config(name).depth
    if blocks is not None and blocks > depth:
        raise UnsupportedError(f"{name} has {depth} blocks to alter. Use `--set blocks={depth}`.")
    return range(blocks or depth)


def require_known(name: str) -> None:
    if family(name) == "other":
        raise InputError(f"No backbone is named {name!r}. {suggest(name, [*RESNETS, *VITS, 'timm:NAME'])}")


def _require(name: str, allowed: list[str]) -> None:
    require_known(name)
    if name not in allowed:
        raise UnsupportedError(
            f"This approach alters its backbone's layers and cannot take {name}. "
            f"Use `--backbone {'` or `--backbone '.join(allowed)}`."
        )
