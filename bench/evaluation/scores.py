"""Find the scores for each class among a model's outputs."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from framecost.bench.workload.call import tensors_in
from framecost.errors import InputError, UnsupportedError

_SCORE_NAMES = ("logits", "scores", "cls_score", "cls_scores", "pred", "preds", "probs")


class Reading(NamedTuple):
    """Which of the flattened outputs, and which of its axes. A single score has no axis, and means two classes."""

    position: int
    axis: int | None
    is_probability: bool = False


def named_position(output: Any) -> int | None:
    """The place of the tensor that an output names as its scores."""
    named = (
        output if isinstance(output, Mapping) else getattr(output, "_asdict", lambda: getattr(output, "__dict__", {}))()
    )
    scores = next((named[name] for name in _SCORE_NAMES if isinstance(named.get(name), Tensor)), None)
    return next((at for at, tensor in enumerate(tensors_in(output)) if tensor is scores), None)


def position_among(names: Sequence[str]) -> int | None:
    return next((names.index(name) for name in _SCORE_NAMES if name in names), None)


def classes_of(tensors: Sequence[Tensor], reading: Reading) -> int:
    return 2 if reading.axis is None else tensors[reading.position].shape[reading.axis]


def probabilities(tensors: Sequence[Tensor], reading: Reading) -> Tensor:
    """The mean over any other axes, such as steps or clips, as probabilities."""
    # Moved first, as MPS has no float64.
    scores = tensors[reading.position].cpu().double()
    if reading.axis is None:
        single = scores.mean() if reading.is_probability else scores.mean().sigmoid()
        scores = torch.stack([1 - single, single])
    else:
        scores = scores.movedim(reading.axis, 0).reshape(scores.shape[reading.axis], -1).mean(1)
    # One score that has overflowed still wins.
    scores = scores.isposinf().double() if scores.isposinf().sum() == 1 and not scores.isnan().any() else scores
    # Some models end in a softmax of their own.
    scores = scores if scores.min() >= 0 and abs(scores.sum() - 1) < 1e-2 else scores.softmax(0)
    if scores.isnan().any():
        raise InputError("Its scores are NaN. Check its weights, --mean and --std, or use another --dtype.")
    return scores


def find_reading(
    tensors: Sequence[Tensor], named: int | None, counts: Sequence[Collection[int]], frames: int
) -> Reading:
    """The one axis that holds classes. `counts` are the numbers of classes to look for, the surest first."""
    usable = {at: tensor for at, tensor in enumerate(tensors) if tensor.is_floating_point() and tensor.numel()}
    expected = {length for count in counts for length in count} - {0}

    def is_time(reading: Reading) -> bool:
        return reading.axis is not None and bool(expected) and classes_of(tensors, reading) == frames not in expected

    found = []
    for at, tensor in usable.items():
        axes = [axis for axis, length in enumerate(tensor.shape) if length > 1 and (axis or tensor.dim() == 1)]
        own = [Reading(at, axis) for axis in axes if not is_time(Reading(at, axis))]
        # A loss is one number too, but has no axis for the batch.
        is_single = tensor.dim() == 3 and len(axes) == 1 if axes else tensor.dim() > 0 or len(usable) == 1
        found += own or ([Reading(at, None)] if is_single else [])
    # Only for two classes can an axis of time be mistaken for them, with a logit for each step.
    if not found and expected and 2 not in expected:
        return find_reading(tensors, named, [], frames)
    found = [each for each in found if each.position == named] or found
    for count in counts if len(found) > 1 else ():
        if fitting := [each for each in found if classes_of(tensors, each) in count]:
            found = fitting
            break
    if len({each.position for each in found}) == 1:
        found = [each for each in found if classes_of(tensors, each) != frames] or found
    answers = [probabilities(tensors, each) for each in found]
    # Logits beside their softmax are one answer.
    is_one = len({each.position for each in found}) == len(found)
    if not found or not (
        is_one and all(each.shape == answers[0].shape and each.allclose(answers[0], 1e-3) for each in answers)
    ):
        shapes = " and ".join(str(list(tensor.shape)) for tensor in tensors) or "no tensor"
        raise UnsupportedError(
            f"It returns {shapes}, and it is not clear which are the scores. Return them as (batch, classes), alone "
            "or in a dict under `logits`. If there are as many classes as frames, give --class-map."
        )
    return found[0]
