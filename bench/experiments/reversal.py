"""Which temporal models can tell a clip from its reversal? And can attention learn to, without a position embedding?

A clip shows a growing square, so its reversal shows a shrinking one. Untrained filters turn each frame into FEATURES
numbers. A readout is a linear classifier that is fitted to a model's outputs. The reversal gap is the largest relative
difference between the output for a clip and that for its reversal.
"""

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
# The training set and the test set each have this many clips, and their reversals.
_PAIRS = 200
_LSTM_HIDDEN = 32
_BLOCK_CONFIG = ViTConfig(width=32, heads=4)
_TRAINING_STEPS = 300
_LEARNING_RATE = 3e-3
# The accuracy and the final loss that the article prints, by whether the block has a position embedding.
_PRINTED_RESULTS = {False: (0.5, 0.6931), True: (1.0, 0.0)}


@torch.no_grad()
def feature_sets() -> tuple[Tensor, Tensor, Tensor]:
    """Make (clips, T, FEATURES) features for training and for testing, and the labels, which both sets share."""
    network = frozen_features().double()
    train_clips, labels = reversed_pairs(_PAIRS, FRAMES)
    test_clips, _ = reversed_pairs(_PAIRS, FRAMES)
    return network(train_clips.double()), network(test_clips.double()), labels


def _two_frame_convolution(earlier: float, later: float) -> nn.Module:
    """Make a temporal convolution that applies the kernel [earlier, later] to each feature."""
    conv = nn.Conv1d(FEATURES, FEATURES, 2, groups=FEATURES, bias=False)
    conv.weight.data[:] = torch.tensor([earlier, later])
    # The wrapper takes (clips, T, FEATURES), convolves along T and applies a ReLU.
    return TemporalConvolutions([conv]).double()


@torch.no_grad()
def reversal(seed: int) -> list[Score]:
    """Reduce each clip's features to one vector in several untrained ways, and fit a linear classifier for each."""
    torch.manual_seed(seed)
    train, test, labels = feature_sets()
    symmetric = _two_frame_convolution(1, 1)
    difference = _two_frame_convolution(-1, 1)
    # These are a self-attention over the frames and an LSTM. Each gives one output for every frame.
    attention = Attention(ViTConfig(width=FEATURES, heads=1)).double()
    recurrence = Recurrence(width=FEATURES, hidden=_LSTM_HIDDEN).double()
    # Each row has a name, the accuracy that the article prints, and a function that reduces the time axis.
    reductions: list[tuple[str, float, Callable[[Tensor], Tensor]]] = [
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
            accuracy=readout_accuracy(reduce(train), labels, reduce(test), labels),
            printed_accuracy=printed_accuracy,
            reversal_gap=reversal_gap(reduce(test)),
            seeds=[seed],
        )
        for name, printed_accuracy, reduce in reductions
    ]


class OneBlock(nn.Module):
    """A classifier of one attention block, in which each frame's features are a token."""

    def __init__(self, has_position_embedding: bool) -> None:
        super().__init__()
        self.tokens = nn.Linear(FEATURES, _BLOCK_CONFIG.width)
        # This is a ViT's transformer block: self-attention and then an MLP.
        self.block = Block(_BLOCK_CONFIG)
        self.head = nn.Linear(_BLOCK_CONFIG.width, 2)
        # The position embedding is a learnt vector for each frame, which starts small and random.
        self.time_embed = embedding(FRAMES, _BLOCK_CONFIG.width) if has_position_embedding else 0

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.head(self.block(self.tokens(features) + self.time_embed).mean(1))
        return logits


def _train(network: nn.Module, features: Tensor, labels: Tensor) -> list[float]:
    """Train the network on the whole set at each step. Returns each step's loss."""
    optimiser = torch.optim.Adam(network.parameters(), _LEARNING_RATE)
    losses = []
    for _ in range(_TRAINING_STEPS):
        loss = nn.functional.cross_entropy(network(features), labels.long())
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(round(loss.item(), 6))
    return losses


def position(seed: int) -> list[Score]:
    """Train one attention block without a position embedding, and one with it, to tell clips from their reversals."""
    torch.manual_seed(seed)
    raw_train, raw_test, labels = feature_sets()
    train = standardised(raw_train, raw_train).float()
    test = standardised(raw_test, raw_train).float()
    scores = []
    for has_position_embedding, (printed_accuracy, printed_loss) in _PRINTED_RESULTS.items():
        torch.manual_seed(seed)
        network = OneBlock(has_position_embedding)
        with torch.enable_grad():
            losses = _train(network, train, labels)
        logits = network(test).detach()
        scores.append(
            Score(
                name=f"attention {'with' if has_position_embedding else 'without'} position",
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
