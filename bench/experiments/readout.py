"""A linear classifier on frozen features."""

import torch
from torch import Tensor, nn

from framecost.bench.experiments.squares import standardised

_RIDGE = 1e-3


def readout_accuracy(train: Tensor, train_labels: Tensor, test: Tensor, test_labels: Tensor) -> float:
    """Ridge regression on the labels as -1 and 1, with a constant term."""
    seen, unseen = (nn.functional.pad(standardised(x.double(), train.double()), (0, 1), value=1) for x in (train, test))
    penalty = _RIDGE * torch.eye(seen.shape[1], dtype=seen.dtype)
    weights = torch.linalg.solve(seen.T @ seen + penalty, seen.T @ (2 * train_labels.double() - 1))
    return float(((unseen @ weights > 0) == test_labels).double().mean())


def reversal_gap(outputs: Tensor) -> float:
    """The largest difference between a clip's output and its reversal's, over the largest output."""
    forwards, backwards = outputs.chunk(2)
    return float((forwards - backwards).abs().max() / outputs.abs().max().clamp(min=1e-30))
