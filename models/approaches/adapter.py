"""Small temporal convolutions between a frame-wise ViT's blocks, as in ST-Adapter (Pan et al., 2022)."""

from torch import Tensor, nn

from framecost.models.backbones.catalog import ViTName, altered_blocks, vit_config
from framecost.models.claims import (
    LINEAR_IN_TOKENS,
    Claim,
    Trial,
    altered_depth,
    order_is,
    token_width,
)
from framecost.models.entry import Count
from framecost.models.layouts import Size
from framecost.models.parts.timesformer import TOKENS, AfterTemporalLayer, TimeSformer
from framecost.models.registry import modern


class Adapter(nn.Module):
    """Convolves (B, T, n, D) tokens along time. It reads them as a channels-last picture, so nothing is copied."""

    def __init__(self, width: int) -> None:
        super().__init__()
        narrow = width // 2
        self.down = nn.Linear(width, narrow, bias=False)
        self.conv = nn.Conv2d(narrow, narrow, (3, 1), padding=(1, 0), groups=narrow, bias=False)
        self.up = nn.Linear(narrow, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.up(self.conv(self.down(x).permute(0, 3, 1, 2)).permute(0, 2, 3, 1))
        return result


def _weights(trial: Trial) -> int:
    return altered_depth(trial) * (token_width(trial) ** 2 + 3 * token_width(trial) // 2)


CLAIMS = [
    Claim("D² + 3D/2 extra parameters a block", "extra_params", _weights, at={"blocks": (1, 12)}),
    Claim(
        "each of them costs one mac for each token",
        "extra_macs",
        lambda trial: trial.frames * (trial.patches + 1) * _weights(trial),
        at={"frames": (4, 16), "patches": (49,)},
    ),
    Claim(
        "field is 1 + 2 × blocks frames",
        "receptive_field",
        lambda trial: 1 + 2 * altered_depth(trial),
        at={"blocks": (1, 3)},
    ),
    order_is("sensitive"),
]


@modern("adapter", growth=LINEAR_IN_TOKENS, baseline="attention-space", claims=CLAIMS, time_layer=TOKENS)
def adapter(
    *, frames: int, size: Size, classes: int, backbone: ViTName = "vit-s16", blocks: Count | None = None
) -> TimeSformer:
    """Add a narrow depthwise convolution along time before each block of a frame-wise ViT."""
    config = vit_config(backbone)
    altered = (AfterTemporalLayer(config, Adapter(config.width)) for _ in altered_blocks(backbone, blocks))
    return TimeSformer(config, "space", frames=frames, size=size, classes=classes, altered=altered)
