"""The user's temporal block, inserted into our backbone."""

import inspect
from typing import Any

from torch import Tensor, nn

from framecost.errors import InputError
from framecost.models.backbones.catalog import ResNetName, image_network, resnet
from framecost.models.entry import SHARED_SETTINGS, Entry
from framecost.models.layouts import from_layout, to_layout
from framecost.models.outside.factories import load_object, summary_of
from framecost.models.parts.framewise import Framewise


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


def block_entry(insert: str, reference: str) -> Entry:
    """A block is given its number of channels as its first argument, and `frames` if it names that."""
    make = load_object(reference)
    named = [p for p in inspect.signature(make).parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    takes_frames = any(p.name == "frames" for p in named)
    own = [p for p in named if p.name not in SHARED_SETTINGS]
    channels = next(
        (p for p in own if p.name == "channels"), own[0] if own and own[0].default is own[0].empty else None
    )

    def build(*, frames: int, size: int, classes: int, backbone: str = "resnet18", **options: Any) -> Framewise:
        def block(width: int) -> Inserted:
            given = ({channels.name: width} if channels else {}) | ({"frames": frames} if takes_frames else {})
            return Inserted(make(**given, **options))

        if insert == "features":
            network, width = image_network(backbone, size)
            return Framewise(network, width, classes, temporal=block(width))
        residual_network = resnet(backbone)
        for residual in residual_network.blocks():
            residual.temporal = block(residual.in_channels)
        return Framewise(residual_network, residual_network.num_features, classes)

    # The entry reads its options from the builder's signature, so the block's take the place of **options.
    *shared, backbone, _ = inspect.signature(build).parameters.values()
    backbone = backbone.replace(annotation=ResNetName) if insert == "residual" else backbone
    options = [p.replace(kind=p.KEYWORD_ONLY) for p in own if p is not channels]
    build.__signature__ = inspect.Signature([*shared, backbone, *options])  # type: ignore[attr-defined]
    return Entry(
        f"{insert}:{reference}",
        build,
        summary_of(make),
        baseline="pool-avg",
        time_layer=("temporal" if insert == "features" else "features", 1),
        origin="user",
        layout="BCTHW",
    )
