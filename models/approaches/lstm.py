"""Recurrence over per-frame features, as in LRCN (Donahue et al., 2015)."""

from torch import Tensor, nn

from framecost.models.backbones.catalog import image_network
from framecost.models.claims import (
    CAUSAL,
    LINEAR,
    SEVERAL_LENGTHS,
    Claim,
    Trial,
    body_macs,
    feature_width,
    field_is,
    frame_macs,
    order_is,
)
from framecost.models.entry import Count
from framecost.models.layouts import Size
from framecost.models.parts.framewise import Framewise
from framecost.models.registry import register

SECOND_LSTM_BIAS = "nn.LSTM keeps two bias vectors where the paper's has one, which adds 4h parameters."


class Recurrence(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, hidden, batch_first=True)

    def forward(self, features: Tensor) -> Tensor:
        states: Tensor = self.lstm(features)[0]
        return states

    def step(self, features: Tensor, state: tuple[Tensor, Tensor] | None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        output, after = self.lstm(features.unsqueeze(1), state)
        return output.squeeze(1), after


def recurrent_network(backbone: nn.Module, width: int, hidden: int, classes: int) -> Framewise:
    return Framewise(backbone, hidden, classes, temporal=Recurrence(width, hidden), over="predictions")


def _gate_weights(trial: Trial) -> int:
    """4h(d + h)."""
    d = feature_width(trial)
    h: int = trial.options["hidden"]
    return 4 * h * (d + h)


CLAIMS = [
    Claim(
        "the LSTM has 4h(d + h + 1) parameters",
        lambda trial: trial.params_in("temporal"),
        lambda trial: _gate_weights(trial) + 4 * trial.options["hidden"],
        at={"hidden": (64, 256, 512)},
        reason="nn.LSTM keeps two bias vectors where the formula has one: 4h more parameters.",
        gap=lambda trial: 4 * trial.options["hidden"],
    ),
    Claim(
        "computation is Tc plus T state updates of 4h(d + h)",
        body_macs,
        lambda trial: trial.frames * (frame_macs(trial) + _gate_weights(trial)),
        at=SEVERAL_LENGTHS,
    ),
    field_is("field is all earlier frames"),
    CAUSAL,
    order_is("sensitive"),
]


@register("lstm", growth=LINEAR, baseline="pool-avg", claims=CLAIMS, time_layer=("temporal", 1))
def lstm(*, size: Size, classes: int, backbone: str = "resnet18", hidden: Count = 256) -> Framewise:
    """One LSTM layer over per-frame features; the steps' predictions are averaged."""
    return recurrent_network(*image_network(backbone, size), hidden, classes)
