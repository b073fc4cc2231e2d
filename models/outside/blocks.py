"""Make a model of a user's temporal block, by inserting it into one of our backbones."""

import inspect
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Any

from torch import Tensor, nn

from framecost.models.backbones.catalog import ResNetName, ViTName, image_network, resnet, vit_config
from framecost.models.entry import SHARED_SETTINGS, Entry
from framecost.models.layouts import Size
from framecost.models.outside.frames_argument import FRAMES_NAMES, named_parameters, taking_frames
from framecost.models.outside.inserted import Inserted, InsertedOnTokens
from framecost.models.outside.own_code import load_object, summary_of
from framecost.models.parts.framewise import Framewise
from framecost.models.parts.timesformer import TimeSformer

_TIME_LAYERS = {"features": "temporal", "residual": "features", "blocks": "patch_tokens"}
_WIDTH_NAMES = ("in_channels", "num_channels", "inplanes", "in_planes", "dim", "embed_dim", "d_model", "D_features")
_OUTPUT_WIDTH_NAMES = ("out_channels", "out_planes", "outplanes", "out_dim", "dim_out", "out_features")
# A default such as dim=2 is an axis, and not a width.
_LEAST_DEFAULT_WIDTH = 8
# The height and the width of the maps on which layouts are tried. A ResNet's blocks get maps of several sizes.
_TRIED_MAPS = (14, 14)


class WithBlocks(TimeSformer):
    """A frame-wise ViT whose tokens pass through a temporal block before each of its own."""

    temporal: nn.ModuleList

    def through_blocks(self, tokens: Tensor, frames: int) -> Tensor:
        for temporal, block in zip(self.temporal, self.blocks, strict=True):
            tokens = block(temporal(tokens, frames))
        return tokens


def _width_parameter(parameters: Sequence[Parameter]) -> Parameter | None:
    """Find the parameter that takes a block's channels: `channels`, or a first one with no default, or a usual name."""
    candidates = [parameter for parameter in parameters if parameter.name not in FRAMES_NAMES]
    for parameter in candidates:
        if parameter.name == "channels":
            return parameter
    if candidates and candidates[0].default is Parameter.empty:
        return candidates[0]
    for parameter in candidates:
        default = parameter.default
        if parameter.name in _WIDTH_NAMES and isinstance(default, int) and default >= _LEAST_DEFAULT_WIDTH:
            return parameter
    return None


def _output_width_names(parameters: Sequence[Parameter], width_parameter: Parameter | None) -> list[str]:
    """Name the parameters for a block's output channels, which must equal its input's.

    One whose default differs from that of the input's channels is left alone, as it may size a hidden layer.
    """
    if width_parameter is None:
        return []
    return [
        parameter.name
        for parameter in parameters
        if parameter.name in _OUTPUT_WIDTH_NAMES
        and parameter is not width_parameter
        and parameter.default in (Parameter.empty, width_parameter.default)
    ]


def _network(
    insert: str, block: Callable[[int], nn.Module], *, frames: int, size: Size, classes: int, backbone: str
) -> nn.Module:
    """Build the backbone with blocks at the place `insert`. `block` makes one for a number of channels."""
    if insert == "features":
        network, width = image_network(backbone, size)
        return Framewise(network, width, classes, temporal=Inserted(block(width), (width,)))
    if insert == "blocks":
        vit = WithBlocks(vit_config(backbone), "space", frames=frames, size=size, classes=classes)
        width = vit.num_features
        vit.temporal = nn.ModuleList(InsertedOnTokens(block(width), width, vit.grid) for _ in vit.blocks)
        return vit
    residual_network = resnet(backbone)
    for residual in residual_network.blocks():
        residual.temporal = Inserted(block(residual.in_channels), (residual.in_channels, *_TRIED_MAPS))
    return Framewise(residual_network, residual_network.num_features, classes)


def block_entry(insert: str, reference: str) -> Entry:
    """Make the entry for a user's block. Its constructor is given the channels and the frames, if it takes them."""
    make = taking_frames(load_object(reference))
    parameters = named_parameters(make)
    own = [parameter for name, parameter in parameters.items() if name not in SHARED_SETTINGS]
    width_parameter = _width_parameter(own)
    output_widths = _output_width_names(own, width_parameter)
    default_backbone = "vit-s16" if insert == "blocks" else "resnet18"

    def build(*, frames: int, size: Size, classes: int, backbone: str = default_backbone, **options: Any) -> nn.Module:
        def block(width: int) -> Any:
            given = {width_parameter.name: width} if width_parameter else {}
            if "frames" in parameters:
                given["frames"] = frames
            given |= {name: width for name in output_widths if options.get(name) is None}
            return make(**options | given)

        return _network(insert, block, frames=frames, size=size, classes=classes, backbone=backbone)

    # The entry reads its options from the builder's signature, so the block's take the place of **options.
    *shared, backbone, _ = inspect.signature(build).parameters.values()
    if insert == "residual":
        backbone = backbone.replace(annotation=ResNetName)
    elif insert == "blocks":
        backbone = backbone.replace(annotation=ViTName)
    options = [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in own if parameter is not width_parameter]
    options = [
        option.replace(default=None, annotation=Parameter.empty) if option.name in output_widths else option
        for option in options
    ]
    build.__signature__ = inspect.Signature([*shared, backbone, *options])  # type: ignore[attr-defined]
    return Entry(
        f"{insert}:{reference}",
        build,
        summary_of(make),
        baseline="attention-space" if insert == "blocks" else "pool-avg",
        time_layer=(_TIME_LAYERS[insert], 1),
        has_our_backbone=True,
        block_takes_frames="frames" in parameters,
        origin="user",
        layout="BCTHW",
    )
