"""I3D and the Inception networks that it was compared with (Carreira and Zisserman, 2017)."""

import torch
from torch import Tensor, nn

from framecost.models.approaches.lstm import recurrent_network
from framecost.models.backbones.inception import WIDTH, inception, inception_features
from framecost.models.parts.flow import TwoStream
from framecost.models.parts.framewise import Framewise, MiddleFrame, Stacked
from framecost.models.protocol import Protocol
from framecost.models.publication import SECOND_LSTM_BIAS, Publication, published

PAPER = "Carreira and Zisserman, 2017"
TABLE_1 = f"{PAPER}, Table 1"
PORT = "piergiaj/pytorch-i3d"
RGB = Publication(
    PAPER,
    gmacs="108",
    checked_against=PORT,
    note="The widely quoted 108 G is not reproduced, here or by the PyTorch port. The cause is unknown.",
)
BOTH = Publication(
    TABLE_1,
    params_m="25",
    gmacs="216",
    checked_against=PORT,
    note="216 G is twice the 108 G quoted for one stream. The RGB stream costs more than that, and the flow "
    "stream less, as its first layer has two channels.",
)


class I3D(nn.Module):
    """The classifier runs on each pair of neighbouring steps, and the logits are averaged."""

    def __init__(self, classes: int, channels: int = 3) -> None:
        super().__init__()
        self.backbone = inception(3, channels)
        self.head = nn.Linear(WIDTH, classes)

    def forward(self, clip: Tensor) -> Tensor:
        steps = self.backbone(clip).mean((3, 4))
        pairs = nn.functional.avg_pool1d(steps, min(2, steps.shape[2]), stride=1)
        logits: Tensor = self.head(pairs.transpose(1, 2)).mean(1)
        return logits


class FlowI3D(I3D):
    def forward(self, clip: Tensor) -> Tensor:
        # The paper feeds as many fields as frames, so the last is repeated.
        return super().forward(torch.cat([clip, clip[:, :, -1:]], 2))


@published(
    "i3d",
    RGB,
    frames=64,
    size=224,
    time_layer=("mixed_5c", 2),
    protocol=Protocol(mean=(0.5,), deviation=(0.5,), resize=(256,), crop=224),
)
def i3d(*, classes: int) -> I3D:
    """Inception-v1 inflated to 3D."""
    return I3D(classes)


@published("i3d-two-stream", BOTH, frames=64, size=224, min_frames=2, time_layer=("appearance.backbone", 2))
def i3d_two_stream(*, classes: int) -> TwoStream:
    """One I3D on the frames and one on their optical flow."""
    return TwoStream(I3D(classes), FlowI3D(classes, channels=2))


@published(
    "inception-lstm",
    Publication(TABLE_1, params_m="9", note=SECOND_LSTM_BIAS),
    frames=25,
    size=224,
    time_layer=("temporal", 1),
)
def inception_lstm(*, classes: int) -> Framewise:
    """An LSTM of width 512 over Inception-v1 features."""
    return recurrent_network(inception_features(), WIDTH, 512, classes)


@published(
    "inception-two-stream",
    Publication(TABLE_1, params_m="12"),
    frames=11,
    size=224,
    min_frames=2,
    time_layer=("estimate_flow", 2),
)
def inception_two_stream(*, frames: int, classes: int) -> TwoStream:
    """Inception-v1 on one frame, and again on the stacked flow fields."""
    motion = Stacked(inception_features(2 * (frames - 1)), WIDTH, classes, frames - 1)
    return TwoStream(MiddleFrame(inception_features(), WIDTH, classes), motion)
