"""The long-term recurrent convolutional network (Donahue et al., 2015)."""

from framecost.models.approaches.lstm import recurrent_network
from framecost.models.parts.clips import Size, sides
from framecost.models.parts.convnet import Layers, conv_relu, convnet, overlapping_pool, response_norm
from framecost.models.parts.framewise import Framewise
from framecost.models.publication import SECOND_LSTM_BIAS, Publication
from framecost.models.registry import published

PAPER = Publication("Donahue et al., 2015", note=SECOND_LSTM_BIAS)


def _layers() -> Layers:
    return Layers(
        conv1=conv_relu(3, 96, 7, stride=2, padding=0),
        pool1=overlapping_pool(),
        norm1=response_norm(),
        conv2=conv_relu(96, 384, 5, stride=2, padding=0, groups=2),
        pool2=overlapping_pool(),
        norm2=response_norm(),
        conv3=conv_relu(384, 512, 3),
        conv4=conv_relu(512, 512, 3, groups=2),
        conv5=conv_relu(512, 384, 3, groups=2),
        pool5=overlapping_pool(),
    )


@published("lrcn", PAPER, frames=16, size=227, classes=101, time_layer=("temporal", 1))
def lrcn(*, size: Size, classes: int) -> Framewise:
    """An LSTM of width 256 over an AlexNet-like network's FC6."""
    return recurrent_network(convnet(_layers, (3, *sides(size)), 4096), 4096, 256, classes)
