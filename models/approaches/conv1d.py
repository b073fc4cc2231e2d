"""Convolution along time over per-frame features."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from framecost.models.backbones.catalog import image_network
from framecost.models.claims import LINEAR, Claim, Trial, body_macs, feature_width, frame_macs, order_is
from framecost.models.entry import Count, OddKernel
from framecost.models.layouts import Size
from framecost.models.parts.framewise import Framewise
from framecost.models.registry import register


class SymmetricConv1d(nn.Module):
    """Stores the centre tap and one side, so the kernel stays symmetric in training."""

    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        bound = (width * kernel) ** -0.5
        self.taps = nn.Parameter(torch.empty(width, width, kernel // 2 + 1).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        # Mirrored taps share a weight, so their frames are added first, and the whole kernel is never built.
        reach, frames = int(self.taps.shape[2]) - 1, x.shape[2]
        padded = nn.functional.pad(x, (reach, reach)).transpose(1, 2)
        moved = [padded[:, start : start + frames] for start in range(2 * reach + 1)]
        pairs = (moved[reach - tap] + moved[reach + tap] for tap in range(1, reach + 1))
        folded = torch.stack([moved[reach], *pairs], 3).flatten(2)
        return nn.functional.linear(folded, self.taps.flatten(1)).transpose(1, 2)


class TemporalConvolutions(nn.ModuleList):
    def forward(self, features: Tensor) -> Tensor:
        x = features.transpose(1, 2).contiguous()
        for conv in self:
            x = conv(x).relu_()
        return x.transpose(1, 2)


class CausalConvolutions(nn.ModuleList):
    """Unpadded convolutions, with all the zeros before the clip."""

    @property
    def kernel(self) -> int:
        return next(self.parameters()).shape[2]

    def forward(self, features: Tensor) -> Tensor:
        x = features.transpose(1, 2)
        for conv in self:
            x = conv(nn.functional.pad(x, (self.kernel - 1, 0))).relu_()
        return x.transpose(1, 2)

    def step(self, features: Tensor, state: list[Tensor] | None) -> tuple[Tensor, list[Tensor]]:
        """Convolve one frame's features. The state is each layer's latest inputs."""
        x, windows = features.unsqueeze(2), []
        for layer, conv in enumerate(self):
            earlier = x.new_zeros(*x.shape[:2], self.kernel) if state is None else state[layer]
            windows.append(torch.cat([earlier[..., 1:], x], 2))
            x = conv(windows[-1]).relu_()
        return x.squeeze(2), windows


def _square_width(trial: Trial) -> int:
    return feature_width(trial) ** 2


def _weights(trial: Trial) -> int:
    """L k d d', with d' = d."""
    return int(trial.options["layers"] * trial.options["kernel"] * _square_width(trial))


def _mirrored_weights(trial: Trial) -> int:
    return int(trial.options["layers"] * (trial.options["kernel"] // 2) * _square_width(trial))


SHAPES = {"kernel": (3, 5), "layers": (1, 2)}
PARAMETERS = Claim("k d d' extra parameters per layer", "extra_params", _weights, at=SHAPES)
COMPUTATION = Claim(
    "computation is Tc + T k d d' per layer",
    body_macs,
    lambda trial: trial.frames * (frame_macs(trial) + _weights(trial)),
    at={"frames": (4, 16), **SHAPES},
)
FIELD = Claim(
    "field is 1 + L(k − 1) frames",
    "receptive_field",
    lambda trial: 1 + trial.options["layers"] * (trial.options["kernel"] - 1),
    at=SHAPES,
)
CLAIMS = [PARAMETERS, COMPUTATION, FIELD, order_is("sensitive")]
SYMMETRIC_CLAIMS = [
    replace(
        PARAMETERS,
        reason="Mirrored taps share their weights, so (k + 1)/2 of the k are stored.",
        gap=lambda trial: -_mirrored_weights(trial),
    ),
    replace(
        COMPUTATION,
        reason="The frames under mirrored taps are added first, so (k + 1)/2 of the k are multiplied.",
        gap=lambda trial: -trial.frames * _mirrored_weights(trial),
    ),
    FIELD,
    order_is("reversal-blind"),
]


@register("conv1d", growth=LINEAR, baseline="pool-avg", claims=CLAIMS, time_layer=("temporal", 1))
def conv1d(
    *,
    size: Size,
    classes: int,
    backbone: str = "resnet18",
    kernel: OddKernel = 3,
    layers: Count = 1,
    causal: bool = False,
) -> Framewise:
    """Convolve per-frame features along time, then average."""
    network, width = image_network(backbone, size)
    convs = (nn.Conv1d(width, width, kernel, padding=0 if causal else kernel // 2, bias=False) for _ in range(layers))
    return Framewise(network, width, classes, temporal=(CausalConvolutions if causal else TemporalConvolutions)(convs))


@register("conv1d-symmetric", growth=LINEAR, baseline="pool-avg", claims=SYMMETRIC_CLAIMS, time_layer=("temporal", 1))
def conv1d_symmetric(
    *, size: Size, classes: int, backbone: str = "resnet18", kernel: OddKernel = 3, layers: Count = 1
) -> Framewise:
    """The same with a kernel that is symmetric in time."""
    network, width = image_network(backbone, size)
    convs = (SymmetricConv1d(width, kernel) for _ in range(layers))
    return Framewise(network, width, classes, temporal=TemporalConvolutions(convs))
