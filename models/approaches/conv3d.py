"""3D convolution: inflated (Carreira and Zisserman, 2017) and factored (Tran et al., 2018)."""

from collections.abc import Callable

from torch import nn

from framecost.errors import UnsupportedError
from framecost.models.backbones.catalog import ResNetName, resnet
from framecost.models.claims import LINEAR, Claim, Growth, Trial, order_is
from framecost.models.entry import Count, OddKernel
from framecost.models.parts.framewise import Classifier
from framecost.models.parts.inflation import Extent, inflate, spatial_convolutions
from framecost.models.registry import register


def _spanning_time(network: nn.Module) -> dict[str, nn.Conv3d]:
    layers = network.named_modules()
    return {n: layer for n, layer in layers if isinstance(layer, nn.Conv3d) and layer.kernel_size[0] > 1}


def _factored(conv: nn.Conv3d) -> nn.Sequential:
    """A spatial and a temporal convolution with about as many weights as `conv`."""
    inputs, outputs = conv.in_channels, conv.out_channels
    span, side, _ = conv.kernel_size
    time_stride, stride, _ = conv.stride
    middle = conv.weight.numel() // (side * side * inputs + span * outputs)
    return nn.Sequential(
        nn.Conv3d(inputs, middle, (1, side, side), (1, stride, stride), (0, side // 2, side // 2), bias=False),
        nn.BatchNorm3d(middle),
        nn.ReLU(inplace=True),
        nn.Conv3d(middle, outputs, (span, 1, 1), (time_stride, 1, 1), (span // 2, 0, 0), bias=False),
    )


def _over_inflated(trial: Trial, amount: Callable[[str], int]) -> int:
    return sum(amount(name) for name in _spanning_time(trial.module))


def _field(trial: Trial) -> int:
    options = trial.options
    return int(1 + (options["kernel"] - 1) * (1 + options["stride"] * (options["depth"] - 1)))


def _macs_per_output_frame(trial: Trial) -> float:
    return _over_inflated(trial, trial.macs_in) / -(-trial.frames // int(trial.options["stride"]))


def _same_3d(trial: Trial) -> Trial:
    return trial.other("conv3d", **trial.options)


GROWTH = Growth("tTc", LINEAR.amount)
FIELD_FORMULA = "field grows with depth L and stride s, as 1 + (t − 1)(1 + s(L − 1))"
CLAIMS = [
    Claim(
        "an inflated layer has t times a 2D layer's parameters",
        lambda trial: _over_inflated(trial, trial.params_in),
        lambda trial: trial.options["kernel"] * _over_inflated(trial, trial.baseline.params_in),
        at={"kernel": (3, 5, 7)},
    ),
    Claim(
        "an inflated layer costs t times a 2D layer per output frame",
        _macs_per_output_frame,
        lambda trial: trial.options["kernel"] * _over_inflated(trial, trial.baseline.macs_in) / trial.frames,
        at={"frames": (8, 16), "kernel": (3, 5), "stride": (1, 2)},
    ),
    Claim(FIELD_FORMULA, "receptive_field", _field, at={"kernel": (3, 5), "depth": (2, 3), "stride": (1, 2)}),
    order_is("sensitive"),
]
FACTORED_CLAIMS = [
    Claim(
        "as many parameters as the 3D network",
        lambda trial: trial.params_in(""),
        lambda trial: _same_3d(trial).params_in(""),
        at={"kernel": (3, 5)},
        reason="The middle width is rounded down, and each pair has a batch norm between its halves.",
    ),
    Claim(FIELD_FORMULA, "receptive_field", _field, at={"kernel": (3, 5), "depth": (2, 3), "stride": (1, 2)}),
    order_is("sensitive"),
]


@register("conv3d", growth=GROWTH, baseline="pool-avg", claims=CLAIMS, time_layer=("layer4", 2))
def conv3d(
    *,
    classes: int,
    backbone: ResNetName = "resnet18",
    kernel: OddKernel = 3,
    stride: Count = 1,
    depth: Count | None = None,
) -> Classifier:
    """Inflate the 2D network's spatial convolutions along time."""
    # The stem alone carries the stride, so every later layer sees the same steps.
    network = resnet(backbone)
    names = spatial_convolutions(network)
    if depth is not None and depth > len(names):
        raise UnsupportedError(f"{backbone} has {len(names)} convolutions to inflate. Use `--set depth={len(names)}`.")
    inflate(network, {name: Extent(kernel) for name in names[:depth]} | {"conv1": Extent(kernel, stride)})
    return Classifier(network, network.num_features, classes)


@register("conv2plus1d", growth=GROWTH, baseline="pool-avg", claims=FACTORED_CLAIMS, time_layer=("layer4", 2))
def conv2plus1d(
    *,
    classes: int,
    backbone: ResNetName = "resnet18",
    kernel: OddKernel = 3,
    stride: Count = 1,
    depth: Count | None = None,
) -> Classifier:
    """Split each 3D convolution into a spatial and a temporal one of the same total size."""
    network = conv3d(classes=classes, backbone=backbone, kernel=kernel, stride=stride, depth=depth)
    for name, conv in _spanning_time(network).items():
        network.set_submodule(name, _factored(conv))
    return network
