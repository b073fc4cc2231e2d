"""Which temporal models can tell a clip from its reversal? And can attention learn to, without a position embedding?"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from framecost.bench.experiments.squares import (
    FEATURES,
    frozen_features,
    readout_accuracy,
    reversal_gap,
    reversed_pairs,
    standardised,
)
from framecost.bench.records.measurements import Score
from framecost.models.approaches.conv1d import TemporalConvolutions
from framecost.models.approaches.lstm import Recurrence
from framecost.models.backbones.vit import Attention, Block, ViTConfig, embedding

FRAMES = 12
_PAIRS, _HIDDEN = 200, 32
_CONFIG = ViTConfig(width=32, heads=4)
_STEPS, _LEARNING_RATE = 300, 3e-3
# The article's accuracy and final loss, without and with the embedding.
_PRINTED = {False: (0.5, 0.6931), True: (1.0, 0.0)}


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
    """Score a readout on each untrained way to sum up the frames."""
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


class OneBlock(nn.Module):
    """One attention block, in which each frame's features are a token."""

    def __init__(self, knows_position: bool) -> None:
        super().__init__()
        self.tokens, self.block = nn.Linear(FEATURES, _CONFIG.width), Block(_CONFIG)
        self.head = nn.Linear(_CONFIG.width, 2)
        self.time_embed = embedding(FRAMES, _CONFIG.width) if knows_position else 0

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.head(self.block(self.tokens(features) + self.time_embed).mean(1))
        return logits


def _train(network: nn.Module, features: Tensor, labels: Tensor) -> list[float]:
    """Train the network. Returns each step's loss."""
    optimiser, losses = torch.optim.Adam(network.parameters(), _LEARNING_RATE), []
    for _ in range(_STEPS):
        loss = nn.functional.cross_entropy(network(features), labels.long())
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(round(loss.item(), 6))
    return losses


def position(seed: int) -> list[Score]:
    """Train one attention block without a position embedding, and one with it."""
    torch.manual_seed(seed)
    *sets, labels = feature_sets()
    train, test = (standardised(features, sets[0]).float() for features in sets)
    scores = []
    for knows_position, (printed_accuracy, printed_loss) in _PRINTED.items():
        torch.manual_seed(seed)
        network = OneBlock(knows_position)
        with torch.enable_grad():
            losses = _train(network, train, labels)
        logits = network(test).detach()
        scores.append(
            Score(
                name=f"attention {'with' if knows_position else 'without'} position",
                accuracy=float((logits.argmax(1) == labels).double().mean()),
                printed_accuracy=printed_accuracy,
                loss=losses[-1],
                printed_loss=printed_loss,
                losses=losses,
                reversal_gap=reversal_gap(logits),
                seeds=[seed],
            )
        )
    return scores
