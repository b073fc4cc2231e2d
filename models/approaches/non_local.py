"""One attention layer over all positions of all frames, inside a ResNet (Wang et al., 2018)."""

from torch import Tensor, nn

from framecost.models.backbones.catalog import ResNetName, resnet
from framecost.models.claims import (
    JOINT_GROWTH,
    Claim,
    Trial,
    feature_width,
    field_is,
    order_is,
)
from framecost.models.parts.framewise import Framewise
from framecost.models.registry import modern


class NonLocal(nn.Module):
    """A residual layer on (B*T, C, H, W) maps, with one head of half the width and no position embedding."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * (width // 2), bias=False)
        self.proj = nn.Linear(width // 2, width, bias=False)

    def forward(self, x: Tensor, frames: int) -> Tensor:
        positions = x.permute(0, 2, 3, 1)
        tokens = positions.reshape(x.shape[0] // frames, 1, -1, x.shape[1])
        branch: Tensor = self.proj(nn.functional.scaled_dot_product_attention(*self.qkv(tokens).chunk(3, 3)))
        return x + branch.view(positions.shape).permute(0, 3, 1, 2)


def _width(trial: Trial) -> int:
    """The third stage has half the channels of the last."""
    return feature_width(trial) // 2


def _macs(trial: Trial) -> int:
    # The third stage has one position for each 16 × 16 pixels, as a ViT has patches.
    positions = trial.frames * trial.patches
    return 2 * positions * _width(trial) ** 2 + positions**2 * _width(trial)


CLAIMS = [
    Claim("2d² extra parameters, for the third stage's d", "extra_params", lambda trial: 2 * _width(trial) ** 2),
    Claim("costs 2NTd² + (NT)²d", "extra_macs", _macs, at={"frames": (4, 16), "patches": (49, 196)}),
    field_is("field is the whole clip"),
    order_is("invariant"),
]


@modern("non-local", growth=JOINT_GROWTH, baseline="pool-avg", claims=CLAIMS, time_layer=("features", 1))
def non_local(*, classes: int, backbone: ResNetName = "resnet18") -> Framewise:
    """Add one attention layer over all positions of all frames, after the third stage."""
    network = resnet(backbone)
    network.groups()[2].append(NonLocal(network.num_features // 2))
    return Framewise(network, network.num_features, classes)
