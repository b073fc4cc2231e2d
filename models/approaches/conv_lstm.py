"""Recurrence over feature maps, with convolutions for gates (Shi et al., 2015)."""

import torch
from torch import Tensor, nn

from framecost.models.backbones.catalog import ResNetName, resnet
from framecost.models.backbones.resnet import ResNet
from framecost.models.claims import (
    CAUSAL,
    LINEAR,
    Claim,
    Trial,
    feature_width,
    field_is,
    order_is,
)
from framecost.models.entry import Count
from framecost.models.parts.framewise import Framewise
from framecost.models.registry import modern

State = tuple[Tensor, Tensor]


class FeatureMaps(ResNet):
    def pool(self, x: Tensor) -> Tensor:
        return x


class ConvLSTM(nn.Module):
    """(B, T, d, H, W) maps to (B, T, h) means of the hidden map. The inputs' gates are one batch over all frames."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.from_input = nn.Conv2d(width, 4 * hidden, 3, padding=1)
        self.from_hidden = nn.Conv2d(hidden, 4 * hidden, 3, padding=1, bias=False)

    def _advance(self, gates: Tensor, state: State | None) -> State:
        hidden, cell = state or (torch.zeros_like(gates[:, : self.from_hidden.in_channels]),) * 2
        write, forget, content, read = (gates + self.from_hidden(hidden)).chunk(4, 1)
        cell = forget.sigmoid() * cell + write.sigmoid() * content.tanh()
        return read.sigmoid() * cell.tanh(), cell

    def forward(self, maps: Tensor) -> Tensor:
        state, steps = None, []
        for gates in self.from_input(maps.flatten(0, 1)).unflatten(0, (-1, maps.shape[1])).unbind(1):
            state = self._advance(gates, state)
            steps.append(state[0].mean((2, 3)))
        return torch.stack(steps, 1)

    def step(self, maps: Tensor, state: State | None) -> tuple[Tensor, State]:
        state = self._advance(self.from_input(maps), state)
        return state[0].mean((2, 3)), state


def _gate_weights(trial: Trial) -> int:
    hidden: int = trial.options["hidden"]
    return 36 * hidden * (feature_width(trial) + hidden)


CLAIMS = [
    Claim(
        "the gates have 36h(d + h) weights and 4h biases",
        lambda trial: trial.params_in("temporal"),
        lambda trial: _gate_weights(trial) + 4 * trial.options["hidden"],
        at={"hidden": (64, 128)},
    ),
    Claim(
        "each weight costs one mac for each frame and position, of which 128 pixels leave 4 × 4",
        lambda trial: trial.macs_in("temporal"),
        lambda trial: trial.frames * 16 * _gate_weights(trial),
        at={"frames": (4, 16), "size": (128,)},
    ),
    field_is("field is all earlier frames"),
    CAUSAL,
    order_is("sensitive"),
]


@modern("conv-lstm", growth=LINEAR, baseline="pool-avg", claims=CLAIMS, time_layer=("temporal", 1))
def conv_lstm(*, classes: int, backbone: ResNetName = "resnet18", hidden: Count = 128) -> Framewise:
    """An LSTM with 3 × 3 gates on the last feature map; its hidden maps are averaged."""
    network = resnet(backbone, kind=FeatureMaps)
    return Framewise(network, hidden, classes, temporal=ConvLSTM(network.num_features, hidden))
