"""Which ways of sampling catch a brief event in a long video?

The event is a square that grows or shrinks for a few frames, in a video of noise. Untrained filters turn each frame
into FEATURES numbers, an untrained temporal convolution compares the sampled frames, and a linear classifier is fitted
to the result.
"""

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

# The length of a whole video, and that of the event in it.
FRAMES = 96
_EVENT_FRAMES = 8
# Half of the videos train the readout, a linear classifier that says if the square grew or shrank. The rest test it.
_VIDEOS = 600
_SEEDS = 5
_CONVOLUTION_CHANNELS = 64
# The videos are made and reduced to features in batches of this size, to save memory.
_BATCH = 10


class Strategy(NamedTuple):
    """A way to sample frames from a video."""

    name: str
    # The accuracy that the article prints for it.
    printed_accuracy: float
    # The sampled frames come in groups of this length: a whole clip, or the frames taken from one segment of the video.
    # The temporal convolution compares frames only within a group.
    group_frames: int
    # Gives the frame indices of each clip.
    sample: Callable[[np.random.Generator], list[list[int]]]


# `dense` takes 8 frames, which are consecutive or 12 apart. `segments` cuts the video into 4 or 8 equal parts,
# and takes 2 consecutive frames from each. "10 views" is ten clips of consecutive frames, spread over the whole video.
STRATEGIES = [
    Strategy("dense clip", 0.578, group_frames=8, sample=lambda rng: dense(FRAMES, frames=8, rng=rng)),
    Strategy("strided clip", 0.525, group_frames=8, sample=lambda rng: dense(FRAMES, frames=8, stride=12, rng=rng)),
    Strategy("4 segments", 0.667, group_frames=2, sample=lambda rng: segments(FRAMES, count=4, snippet=2, rng=rng)),
    Strategy("8 segments", 0.857, group_frames=2, sample=lambda rng: segments(FRAMES, count=8, snippet=2, rng=rng)),
    Strategy("10 views", 1.0, group_frames=8, sample=lambda rng: dense(FRAMES, frames=8, clips=10)),
]


def _videos(labels: Tensor) -> Tensor:
    """Make a video of noise for each label. At a random time a square grows in it, or shrinks if the label is true."""
    videos = noise(len(labels), FRAMES)
    events = growing_squares(len(labels), _EVENT_FRAMES)
    for video, event, shrinks in zip(videos, events, labels, strict=True):
        start = int(torch.randint(FRAMES - _EVENT_FRAMES + 1, ()))
        video[:, start : start + _EVENT_FRAMES] += event.flip(1) if shrinks else event
    return videos


def _pair_convolution() -> nn.Module:
    """Make a convolution over two frames, with random weights on the first frame and on the change to the second."""
    conv = nn.Conv1d(FEATURES, _CONVOLUTION_CHANNELS, 2, bias=False)
    # The weights are divided by the root of the number of inputs, which are the features of two frames.
    on_frame, on_change = torch.randn(2, _CONVOLUTION_CHANNELS, FEATURES) / (2 * FEATURES) ** 0.5
    # on_frame * first + on_change * (second - first), written as one weight for each frame.
    conv.weight.data = torch.stack([on_frame - on_change, on_change], 2)
    # The wrapper takes (groups, frames, FEATURES), convolves along the frames and applies a ReLU.
    return TemporalConvolutions([conv])


@torch.no_grad()
def _accuracies(seed: int) -> list[float]:
    """Give the accuracy of a linear readout for each of the STRATEGIES, all on the same videos."""
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    labels = torch.arange(_VIDEOS) % 2 == 1
    train_labels, test_labels = labels.chunk(2)
    # These are the untrained filters. They turn videos into (videos, T, FEATURES).
    network = frozen_features()
    temporal = _pair_convolution()
    features = torch.cat([network(_videos(batch)) for batch in labels.split(_BATCH)])
    accuracies = []
    for strategy in STRATEGIES:
        indices = torch.tensor([strategy.sample(rng) for _ in range(_VIDEOS)]).flatten(1)
        sampled = features[torch.arange(_VIDEOS)[:, None], indices]
        groups = sampled.reshape(-1, strategy.group_frames, FEATURES)
        pooled = temporal(groups).reshape(_VIDEOS, -1, _CONVOLUTION_CHANNELS).mean(1)
        train, test = pooled.chunk(2)
        accuracies.append(readout_accuracy(train, train_labels, test, test_labels))
    return accuracies


def brief_event(seed: int) -> list[Score]:
    """Score each strategy by its mean accuracy over several seeds, of which `seed` is the first."""
    seeds = list(range(seed, seed + _SEEDS))
    by_strategy = zip(*map(_accuracies, seeds), strict=True)
    return [
        Score(
            name=strategy.name,
            accuracy=fmean(accuracies),
            printed_accuracy=strategy.printed_accuracy,
            accuracy_range=(min(accuracies), max(accuracies)),
            frames_read=np.size(strategy.sample(np.random.default_rng(seed))),
            seeds=seeds,
        )
        for strategy, accuracies in zip(STRATEGIES, by_strategy, strict=True)
    ]
