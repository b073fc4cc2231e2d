"""The temporal shift module (Lin et al., 2019)."""

from typing import Literal

from framecost.errors import UnsupportedError
from framecost.models.backbones.catalog import ResNetName, resnet
from framecost.models.claims import COSTS_T_FRAMES, LINEAR, NO_EXTRA_PARAMETERS, SEVERAL_LENGTHS, Claim, order_is
from framecost.models.entry import Count, Share
from framecost.models.parts.framewise import Framewise
from framecost.models.parts.shifts import FusedShift, InPlaceShift, TemporalShift
from framecost.models.registry import register

Implementation = Literal["copy", "inplace", "fused"]
_IMPLEMENTATIONS = {"copy": TemporalShift, "inplace": InPlaceShift, "fused": FusedShift}
CLAIMS = [
    NO_EXTRA_PARAMETERS,
    COSTS_T_FRAMES,
    Claim("moves more bytes than the baseline", "extra_bytes_moved", 0, at=SEVERAL_LENGTHS, relation=">"),
    Claim(
        "each shifted block widens the field by 2 frames",
        "receptive_field",
        lambda trial: 1 + 2 * trial.options["blocks"],
        at={"blocks": (1, 2, 4)},
    ),
    order_is("sensitive"),
]


@register("shift", growth=LINEAR, baseline="pool-avg", claims=CLAIMS, time_layer=("features", 1))
def shift(
    *,
    classes: int,
    backbone: ResNetName = "resnet18",
    blocks: Count | None = None,
    shift: Implementation = "copy",
    fraction: Share = 0.25,
    causal: bool = False,
) -> Framewise:
    """Move a fraction of the channels in time inside the residual branches."""
    network = resnet(backbone)
    available = list(network.blocks())
    if blocks is not None and blocks > len(available):
        raise UnsupportedError(f"{backbone} has {len(available)} blocks to shift. Use `--set blocks={len(available)}`.")
    if shift == "fused" and not available[0].bottleneck:
        raise UnsupportedError(f"No 1 x 1 convolution follows the shift in {backbone}. Use `--backbone resnet50`.")
    if fraction * available[0].in_channels < 2:
        raise UnsupportedError(
            f"fraction={fraction:g} moves no channel at first. Use `--set fraction=0.03125` or more."
        )
    for block in available[:blocks]:
        block.temporal = _IMPLEMENTATIONS[shift](fraction, causal)
    return Framewise(network, network.num_features, classes)
