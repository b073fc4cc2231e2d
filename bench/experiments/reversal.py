"""Which temporal models can tell a clip from its reversal?"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from framecost.bench.experiments.readout import readout_accuracy, reversal_gap
from framecost.bench.experiments.squares import FEATURES, frozen_features, reversed_pairs, standardised
from framecost.bench.records.measurements import Score
from framecost.models.approaches.conv1d import TemporalConvolutions
from framecost.models.approaches.lstm import Recurrence
from framecost.models.backbones.vit import Attention, ViTConfig

FRAMES = 12
_PAIRS, _HIDDEN = 200, 32


@torch.no_grad()
def feature_sets() -> tuple[Tensor, Tensor, Tensor]:
    """Per-frame features for training and for testing, and the labels of both."""
    features = frozen_features().double()
    (train, labels), (test, _) = (reversed_pairs(_PAIRS, FRAMES) for _ in range(2))
    return features(train.double()), features(test.double()), labels


def _two_taps(earlier: float, later: float) -> nn.Module:
    conv = nn.Conv1d(FEATURES, FEATURES, 2, groups=FEATURES, bias=False)
    conv.weight.data[:] = torch.tensor([earlier, later])
    return TemporalConvolutions([conv]).double()


@torch.no_grad()
def reversal(seed: int) -> list[Score]:
    torch.manual_seed(seed)
    train, test, labels = feature_sets()
    symmetric, difference = _two_taps(1, 1), _two_taps(-1, 1)
    attention, recurrence = Attention(ViTConfig(FEATURES, heads=1)).double(), Recurrence(FEATURES, _HIDDEN).double()
    # With the accuracy that the article prints.
    summaries: list[tuple[str, float, Callable[[Tensor], Tensor]]] = [
        ("average pooling", 0.5, lambda x: x.mean(1)),
        ("max pooling", 0.5, lambda x: x.amax(1)),
        ("symmetric kernel [1, 1]", 0.5, lambda x: symmetric(x).mean(1)),
        ("difference kernel [-1, 1]", 1.0, lambda x: difference(x).mean(1)),
        ("attention without position", 0.5, lambda x: attention(standardised(x, train)).mean(1)),
        ("recurrent state", 1.0, lambda x: recurrence(standardised(x, train))[:, -1]),
    ]
    return [
        Score(
            name=name,
            accuracy=readout_accuracy(summary(train), labels, summary(test), labels),
            printed_accuracy=printed,
            reversal_gap=reversal_gap(summary(test)),
            seeds=[seed],
        )
        for name, printed, summary in summaries
    ]
