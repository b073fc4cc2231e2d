"""Which ways of sampling catch a brief event in a long video?"""

from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from framecost.bench.experiments.squares import FEATURES, frozen_features, growing_squares, noise, readout_accuracy
from framecost.bench.records.measurements import Score
from framecost.models.approaches.conv1d import TemporalConvolutions
from framecost.sampling import dense, segments

FRAMES = 96
_EVENT, _VIDEOS, _SEEDS, _CHANNELS, _AT_ONCE = 8, 600, 5, 64, 10


class Strategy(NamedTuple):
    """A way to sample a video. Only frames within a run, a clip or a snippet, are compared with each other."""

    name: str
    printed: float
    run: int
    sample: Callable[[np.random.Generator], list[list[int]]]


STRATEGIES = [
    Strategy("dense clip", 0.578, 8, lambda rng: dense(FRAMES, 8, rng=rng)),
    Strategy("strided clip", 0.525, 8, lambda rng: dense(FRAMES, 8, 12, rng=rng)),
    Strategy("4 segments", 0.667, 2, lambda rng: segments(FRAMES, 4, 2, rng=rng)),
    Strategy("8 segments", 0.857, 2, lambda rng: segments(FRAMES, 8, 2, rng=rng)),
    Strategy("10 views", 1.0, 8, lambda rng: dense(FRAMES, 8, clips=10)),
]


def _videos(shrinking: Tensor) -> Tensor:
    videos, events = noise(len(shrinking), FRAMES), growing_squares(len(shrinking), _EVENT)
    for video, event, backwards in zip(videos, events, shrinking, strict=True):
        start = int(torch.randint(FRAMES - _EVENT + 1, ()))
        video[:, start : start + _EVENT] += event.flip(1) if backwards else event
    return videos


def _pair_convolution() -> nn.Module:
    """A kernel of two frames, with random weights on the first frame and on the change to the second."""
    conv = nn.Conv1d(FEATURES, _CHANNELS, 2, bias=False)
    on_frame, on_change = torch.randn(2, _CHANNELS, FEATURES) / (2 * FEATURES) ** 0.5
    conv.weight.data = torch.stack([on_frame - on_change, on_change], 2)
    return TemporalConvolutions([conv])


@torch.no_grad()
def _accuracies(seed: int) -> list[float]:
    torch.manual_seed(seed)
    rng, labels = np.random.default_rng(seed), torch.arange(_VIDEOS) % 2 == 1
    network, temporal = frozen_features(), _pair_convolution()
    features = torch.cat([network(_videos(part)) for part in labels.split(_AT_ONCE)])
    accuracies = []
    for strategy in STRATEGIES:
        indices = torch.tensor([strategy.sample(rng) for _ in range(_VIDEOS)]).flatten(1)
        runs = features[torch.arange(_VIDEOS)[:, None], indices].reshape(-1, strategy.run, FEATURES)
        train, test = temporal(runs).reshape(_VIDEOS, -1, _CHANNELS).mean(1).chunk(2)
        accuracies.append(readout_accuracy(train, labels.chunk(2)[0], test, labels.chunk(2)[1]))
    return accuracies


def brief_event(seed: int) -> list[Score]:
    seeds = list(range(seed, seed + _SEEDS))
    by_strategy = zip(*map(_accuracies, seeds), strict=True)
    return [
        Score(
            name=strategy.name,
            accuracy=fmean(accuracies),
            printed_accuracy=strategy.printed,
            accuracy_range=(min(accuracies), max(accuracies)),
            frames_read=np.size(strategy.sample(np.random.default_rng(seed))),
            seeds=seeds,
        )
        for strategy, accuracies in zip(STRATEGIES, by_strategy, strict=True)
    ]
