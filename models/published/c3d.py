"""C3D (Tran et al., 2015), and its variant in Table 1 of Carreira and Zisserman, 2017."""

from functools import partial

from torch import nn

from framecost.models.parts.clips import Size, sides
from framecost.models.parts.convnet import Layers, convnet
from framecost.models.parts.framewise import Classifier
from framecost.models.publication import Publication
from framecost.models.registry import published

GROUPS = ((64,), (128,), (256, 256), (512, 512), (512, 512))
C3D = Publication("Tran et al., 2015", params_m="78.4", gmacs="38.5", checked_against="open-mmlab/mmaction2")
C3D_BN = Publication(
    "Carreira and Zisserman, 2017, Table 1",
    params_m="79",
    note="79 follows only by truncating. The paper gives neither padding nor the fully connected widths, "
    "so C3D's are assumed.",
)


def _layers(batch_norm: bool) -> Layers:
    layers, inputs = Layers(), 3
    for number, widths in enumerate(GROUPS, 1):
        layers[f"conv{number}"] = group = nn.Sequential()
        for width in widths:
            group.append(nn.Conv3d(inputs, width, 3, padding=1, bias=not batch_norm))
            if batch_norm:
                group.append(nn.BatchNorm3d(width))
            group.append(nn.ReLU(inplace=True))
            inputs = width
        # C3D's first pool leaves time alone; the variant's halves it. The last takes 7 to 4.
        span = 1 if number == 1 and not batch_norm else 2
        layers[f"pool{number}"] = nn.MaxPool3d((span, 2, 2), ceil_mode=number == len(GROUPS))
    return layers


def _c3d(frames: int, size: Size, classes: int, batch_norm: bool) -> Classifier:
    trunk = convnet(partial(_layers, batch_norm), (3, frames, *sides(size)), 4096, 4096, batch_norm=batch_norm)
    return Classifier(trunk, 4096, classes)


@published("c3d", C3D, frames=16, classes=101, time_layer=("conv5", 2))
def c3d(*, frames: int, size: Size, classes: int) -> Classifier:
    """Eight 3 x 3 x 3 convolutions and two wide fully connected layers."""
    return _c3d(frames, size, classes, batch_norm=False)


@published("c3d-bn", C3D_BN, frames=16, time_layer=("conv4", 2))
def c3d_bn(*, frames: int, size: Size, classes: int) -> Classifier:
    """C3D with batch norm and an earlier halving of time."""
    return _c3d(frames, size, classes, batch_norm=True)
