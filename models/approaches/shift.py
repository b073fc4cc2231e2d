"""The temporal shift module (Lin et al., 2019)."""

import torch
from torch import Tensor, nn

from framecost.errors import UnsupportedError
from framecost.models.backbones.catalog import ResNetName, resnet
from framecost.models.claims import COSTS_T_FRAMES, LINEAR, NO_EXTRA_PARAMETERS, SEVERAL_LENGTHS, Claim, order_is
from framecost.models.parts.framewise import Framewise
from framecost.models.parts.options import Count
from framecost.models.registry import register


class TemporalShift(nn.Module):
    """The first eighth of the channels comes from the next frame, the second from the previous one."""

    def forward(self, x: Tensor, frames: int) -> Tensor:
        clips = x.unflatten(0, (-1, frames))
        fold = x.shape[1] // 8
        shifted = torch.empty_like(clips)
        shifted[:, :-1, :fold] = clips[:, 1:, :fold]
        shifted[:, -1, :fold].zero_()
        shifted[:, 1:, fold : 2 * fold] = clips[:, :-1, fold : 2 * fold]
        shifted[:, 0, fold : 2 * fold].zero_()
        shifted[:, :, 2 * fold :] = clips[:, :, 2 * fold :]
        return shifted.flatten(0, 1)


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
def shift(*, classes: int, backbone: ResNetName = "resnet18", blocks: Count | None = None) -> Framewise:
    """Move an eighth of the channels each way in time inside the residual branches."""
    network = resnet(backbone)
    available = list(network.blocks())
    if blocks is not None and blocks > len(available):
        raise UnsupportedError(f"{backbone} has {len(available)} blocks to shift. Lower blocks={blocks}.")
    for block in available[:blocks]:
        block.temporal = TemporalShift()
    return Framewise(network, network.num_features, classes)
