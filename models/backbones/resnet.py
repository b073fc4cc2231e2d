"""ResNet (He et al., 2016) with torchvision's parameter names, so that its checkpoints load."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from torch import Tensor, nn


@dataclass(frozen=True)
class ResNetConfig:
    depths: tuple[int, ...]
    bottleneck: bool
    width: int = 64
    # Channels that something else joins to each group's input.
    extra_inputs: tuple[int, ...] = (0, 0, 0, 0)


RESNETS = {
    "resnet18": ResNetConfig((2, 2, 2, 2), bottleneck=False),
    "resnet50": ResNetConfig((3, 4, 6, 3), bottleneck=True),
}


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)


class AroundConvolution(nn.Module):
    """A temporal layer that runs the block's first convolution itself: `forward(x, frames, conv)`."""


class Block(nn.Module):
    """A residual block. `temporal(x, frames)`, if set, acts on the branch and never on the shortcut."""

    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.in_channels = inputs
        self.out_channels = 4 * width if bottleneck else width
        self.bottleneck = bottleneck
        self.temporal: nn.Module | None = None
        self.conv1 = _conv(inputs, width, 1) if bottleneck else _conv(inputs, width, 3, stride)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = _conv(width, width, 3, stride if bottleneck else 1)
        self.bn2 = nn.BatchNorm2d(width)
        if bottleneck:
            self.conv3 = _conv(width, self.out_channels, 1)
            self.bn3 = nn.BatchNorm2d(self.out_channels)
        self.downsample: nn.Module | None = None
        if stride > 1 or inputs != self.out_channels:
            projection = _conv(inputs, self.out_channels, 1, stride)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(self.out_channels))

    def forward(self, x: Tensor, frames: int = 1) -> Tensor:
        if isinstance(self.temporal, AroundConvolution):
            return self.finish(self.temporal(x, frames, self.conv1), x)
        return self.finish(self.conv1(x if self.temporal is None else self.temporal(x, frames)), x)

    def step(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        if self.temporal is None:
            return self(x), None
        branch, state = self.temporal.step(x, state, self.conv1)  # type: ignore[operator]
        return self.finish(branch, x), state

    def finish(self, branch: Tensor, x: Tensor) -> Tensor:
        """Run the block from the first convolution's output on."""
        branch = self.bn1(branch).relu_()
        branch = self.bn2(self.conv2(branch))
        if self.bottleneck:
            branch = self.bn3(self.conv3(branch.relu_()))
        branch += x if self.downsample is None else self.downsample(x)
        result: Tensor = branch.relu_()
        return result


class BlockGroup(nn.ModuleList):
    """The blocks at one resolution, which torchvision calls `layer1` to `layer4`."""

    def forward(self, x: Tensor, frames: int = 1) -> Tensor:
        for block in self:
            x = block(x, frames)
        return x


class ResNet(nn.Module):
    """Images to pooled features, or to logits if `classes` is given."""

    def __init__(self, config: ResNetConfig, *, channels: int = 3, classes: int | None = None) -> None:
        super().__init__()
        self.conv1 = _conv(channels, config.width, 7, 2)
        self.bn1 = nn.BatchNorm2d(config.width)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.num_features = config.width
        for index, depth in enumerate(config.depths):
            group = BlockGroup()
            self.num_features += config.extra_inputs[index]
            for position in range(depth):
                stride = 2 if index > 0 and position == 0 else 1
                block = Block(self.num_features, config.width << index, stride, config.bottleneck)
                group.append(block)
                self.num_features = block.out_channels
            self.add_module(f"layer{index + 1}", group)
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(self.num_features, classes) if classes else nn.Identity()

    def groups(self) -> list[BlockGroup]:
        return [child for child in self.children() if isinstance(child, BlockGroup)]

    def blocks(self) -> Iterator[Block]:
        return (block for group in self.groups() for block in group if isinstance(block, Block))

    def stem(self, x: Tensor) -> Tensor:
        result: Tensor = self.maxpool(self.bn1(self.conv1(x)).relu_())
        return result

    def pool(self, x: Tensor) -> Tensor:
        result: Tensor = self.fc(self.avgpool(x).flatten(1))
        return result

    def forward(self, x: Tensor, frames: int = 1) -> Tensor:
        """`frames` says how many consecutive images form a clip."""
        x = self.stem(x)
        for group in self.groups():
            x = group(x, frames)
        return self.pool(x)

    def step(self, x: Tensor, states: list[Any] | None) -> tuple[Tensor, list[Any]]:
        """Run one frame, with a state for each block."""
        x, kept = self.stem(x), []
        for block, earlier in zip(self.blocks(), states or repeat(None), strict=False):
            x, state = block.step(x, earlier)
            kept.append(state)
        return self.pool(x), kept


class TinyResNet(ResNet):
    """Two residual blocks on patches of 4 x 4 pixels, which train in seconds."""

    def __init__(self, width: int) -> None:
        super().__init__(ResNetConfig((2,), bottleneck=False, width=width))
        self.conv1 = nn.Conv2d(3, width, 4, 4, bias=False)

    def stem(self, x: Tensor) -> Tensor:
        result: Tensor = self.bn1(self.conv1(x)).relu_()
        return result
