"""X3D-M (Feichtenhofer, 2020): few operations, most of them in depthwise convolutions."""

from collections import OrderedDict

from torch import Tensor, nn

from framecost.models.parts.framewise import Classifier
from framecost.models.protocol import Protocol
from framecost.models.publication import PYSLOWFAST, Publication
from framecost.models.registry import published

# Width and number of blocks.
STAGES = ((24, 3), (48, 5), (96, 11), (192, 7))
EXPANSION = 2.25
FEATURES = 2048
PAPER = Publication("Feichtenhofer, 2020", params_m="3.8", gmacs="4.73", views=(10, 3), checked_against=PYSLOWFAST)


def _pointwise(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv3d(inputs, outputs, 1, (1, stride, stride), bias=False), nn.BatchNorm3d(outputs))


class SqueezeExcite(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        # A sixteenth, rounded to a multiple of 8 but never down by more than a tenth.
        narrow = max(8, int(width / 16 + 4) // 8 * 8)
        narrow += 8 if narrow < 0.9 * width / 16 else 0
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool3d(1), nn.Conv3d(width, narrow, 1), nn.ReLU(), nn.Conv3d(narrow, width, 1), nn.Sigmoid()
        )

    def forward(self, x: Tensor) -> Tensor:
        gate: Tensor = self.gate(x)
        return x * gate


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, excite: bool) -> None:
        super().__init__()
        inner = int(width * EXPANSION)
        self.branch = nn.Sequential(
            _pointwise(inputs, inner),
            nn.ReLU(inplace=True),
            nn.Conv3d(inner, inner, 3, (1, stride, stride), 1, groups=inner, bias=False),
            nn.BatchNorm3d(inner),
            SqueezeExcite(inner) if excite else nn.Identity(),
            nn.SiLU(),
            _pointwise(inner, width),
        )
        self.shortcut = _pointwise(inputs, width, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.branch(x) + self.shortcut(x)
        return total.relu_()


@published("x3d-m", PAPER, frames=16, size=224, time_layer=("conv5", 2), protocol=Protocol(stride=5))
def x3d_m(*, classes: int) -> Classifier:
    """Depthwise 3D convolutions with squeeze-excite, at full temporal resolution."""
    inputs = STAGES[0][0]
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    layers["stem"] = nn.Sequential(
        nn.Conv3d(3, inputs, (1, 3, 3), (1, 2, 2), (0, 1, 1), bias=False),
        nn.Conv3d(inputs, inputs, (5, 1, 1), padding=(2, 0, 0), groups=inputs, bias=False),
        nn.BatchNorm3d(inputs),
        nn.ReLU(inplace=True),
    )
    for number, (width, depth) in enumerate(STAGES, 1):
        later = (Block(width, width, 1, excite=index % 2 == 0) for index in range(1, depth))
        layers[f"layer{number}"] = nn.Sequential(Block(inputs, width, 2, excite=True), *later)
        inputs = width
    inner = int(inputs * EXPANSION)
    layers["conv5"] = _pointwise(inputs, inner).append(nn.ReLU(inplace=True))
    layers["pool"] = nn.Sequential(nn.AdaptiveAvgPool3d(1), nn.Flatten())
    layers["fc"] = nn.Sequential(nn.Linear(inner, FEATURES, bias=False), nn.ReLU(inplace=True))
    return Classifier(nn.Sequential(layers), FEATURES, classes)
