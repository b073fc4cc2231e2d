"""The user's temporal block, inserted into our backbone."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from framecost.errors import InputError
from framecost.models.backbones.catalog import ResNetName, ViTName, image_network, resnet, vit_config
from framecost.models.entry import SHARED_SETTINGS, Entry
from framecost.models.layouts import from_layout, to_layout
from framecost.models.outside.factories import load_object, summary_of
from framecost.models.parts.clips import Size
from framecost.models.parts.framewise import Framewise
from framecost.models.parts.timesformer import TimeSformer

_TIME_LAYERS = {"features": "temporal", "residual": "features", "blocks": "patch_tokens"}


class Inserted(nn.Module):
    """Hands the block a contiguous tensor in its layout. The harness sets `layout`."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        if not isinstance(block, nn.Module):
            raise InputError(f"A temporal block must be an nn.Module, not {type(block).__name__}.")
        self.block = block
        self.layout = "BCTHW"

    def forward(self, x: Tensor, frames: int | None = None) -> Tensor:
        """On (B*T, C, H, W) maps with `frames`, or on (B, T, C) features without."""
        clip = (x[..., None, None] if frames is None else x.reshape(-1, frames, *x.shape[1:])).transpose(1, 2)
        given = to_layout(clip, self.layout).contiguous()
        try:
            result = self.block(given)
        except Exception as error:
            error.add_note(f"The block was fed {tuple(given.shape)} ({self.layout}); features also take BTC or BCT.")
            raise
        if not isinstance(result, Tensor) or result.shape != given.shape:
            got = tuple(result.shape) if isinstance(result, Tensor) else f"a {type(result).__name__}"
            raise InputError(f"The block was fed {tuple(given.shape)} and returned {got}. Return the same shape.")
        return from_layout(result, self.layout, clip.shape[2]).transpose(1, 2).reshape(x.shape)


class WithBlocks(TimeSformer):
    """A frame-wise ViT whose patch tokens pass through a temporal block before each of its own."""

    temporal: nn.ModuleList

    def through_blocks(self, tokens: Tensor, frames: int) -> Tensor:
        for temporal, block in zip(self.temporal, self.blocks, strict=True):
            maps = tokens[:, 1:].transpose(1, 2).unflatten(2, self.grid)
            tokens = block(torch.cat([tokens[:, :1], temporal(maps, frames).flatten(2).transpose(1, 2)], 1))
        return tokens


def block_entry(insert: str, reference: str) -> Entry:
    """A block is given its number of channels as its first argument, and `frames` if it names that."""
    make = load_object(reference)
    named = [p for p in inspect.signature(make).parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    takes_frames = any(p.name == "frames" for p in named)
    own = [p for p in named if p.name not in SHARED_SETTINGS]
    channels = next(
        (p for p in own if p.name == "channels"), own[0] if own and own[0].default is own[0].empty else None
    )

    def build(*, frames: int, size: Size, classes: int, backbone: str = "resnet18", **options: Any) -> nn.Module:
        def block(width: int) -> Inserted:
            given = ({channels.name: width} if channels else {}) | ({"frames": frames} if takes_frames else {})
            return Inserted(make(**given, **options))

        if insert == "features":
            network, width = image_network(backbone, size)
            return Framewise(network, width, classes, temporal=block(width))
        if insert == "blocks":
            vit = WithBlocks(vit_config(backbone), "space", frames=frames, size=size, classes=classes)
            vit.temporal = nn.ModuleList(block(vit.num_features) for _ in vit.blocks)
            return vit
        residual_network = resnet(backbone)
        for residual in residual_network.blocks():
            residual.temporal = block(residual.in_channels)
        return Framewise(residual_network, residual_network.num_features, classes)

    # The entry reads its options from the builder's signature, so the block's take the place of **options.
    *shared, backbone, _ = inspect.signature(build).parameters.values()
    if insert == "residual":
        backbone = backbone.replace(annotation=ResNetName)
    elif insert == "blocks":
        backbone = backbone.replace(annotation=ViTName, default="vit-s16")
    options = [p.replace(kind=p.KEYWORD_ONLY) for p in own if p is not channels]
    build.__signature__ = inspect.Signature([*shared, backbone, *options])  # type: ignore[attr-defined]
    return Entry(
        f"{insert}:{reference}",
        build,
        summary_of(make),
        baseline="attention-space" if insert == "blocks" else "pool-avg",
        time_layer=(_TIME_LAYERS[insert], 1),
        has_our_backbone=True,
        origin="user",
        layout="BCTHW",
    )
