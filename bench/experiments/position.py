"""Can attention learn order without a position embedding?"""

import torch
from torch import Tensor, nn

from framecost.bench.experiments.readout import reversal_gap
from framecost.bench.experiments.reversal import FRAMES, feature_sets
from framecost.bench.experiments.squares import FEATURES, standardised
from framecost.bench.records.measurements import Score
from framecost.models.backbones.vit import Block, ViTConfig, embedding

_CONFIG = ViTConfig(width=32, heads=4)
_STEPS, _LEARNING_RATE = 300, 3e-3
# The article's accuracy and final loss, without and with the embedding.
_PRINTED = {False: (0.5, 0.6931), True: (1.0, 0.0)}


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


def _trained(network: nn.Module, features: Tensor, labels: Tensor) -> list[float]:
    optimiser, losses = torch.optim.Adam(network.parameters(), _LEARNING_RATE), []
    for _ in range(_STEPS):
        loss = nn.functional.cross_entropy(network(features), labels.long())
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(round(loss.item(), 6))
    return losses


def position(seed: int) -> list[Score]:
    torch.manual_seed(seed)
    *sets, labels = feature_sets()
    train, test = (standardised(features, sets[0]).float() for features in sets)
    scores = []
    for knows_position, (printed_accuracy, printed_loss) in _PRINTED.items():
        torch.manual_seed(seed)
        network = OneBlock(knows_position)
        with torch.enable_grad():
            losses = _trained(network, train, labels)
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
