"""Find the class scores among all that a model returns, and turn them into probabilities."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from framecost.bench.workload.call import tensors_in
from framecost.errors import InputError, UnsupportedError

# The names under which models return their scores. If an output has several, the one that comes first here is taken.
_SCORE_NAMES = ("logits", "scores", "cls_score", "cls_scores", "pred", "preds", "probs")
# Scores that are not negative, and whose sum is this close to 1, are taken for probabilities.
_SUM_TOLERANCE = 1e-2


class ScoreLocation(NamedTuple):
    """Where the class scores are in a model's output."""

    # The tensor's index among the output's tensors, as `tensors_in` lists them.
    position: int
    # That tensor's axis of classes. None means that it holds a single score, for the second of two classes.
    axis: int | None
    # Whether a single score is a probability, and not a logit.
    is_probability: bool = False


def named_position(output: Any) -> int | None:
    """Find the position of the tensor that an output names as its scores, by a key, a field or an attribute."""
    if isinstance(output, Mapping):
        members = output
    elif hasattr(output, "_asdict"):
        members = output._asdict()
    else:
        members = getattr(output, "__dict__", {})
    scores = next((members[name] for name in _SCORE_NAMES if isinstance(members.get(name), Tensor)), None)
    return next((position for position, tensor in enumerate(tensors_in(output)) if tensor is scores), None)


def position_among(output_names: Sequence[str]) -> int | None:
    """Find the position of the scores among the names of a graph's outputs."""
    return next((output_names.index(name) for name in _SCORE_NAMES if name in output_names), None)


def class_count(tensors: Sequence[Tensor], location: ScoreLocation) -> int:
    return 2 if location.axis is None else tensors[location.position].shape[location.axis]


def probabilities(tensors: Sequence[Tensor], location: ScoreLocation) -> Tensor:
    """Average the scores over any other axes, such as time or clips, and give a probability for each class."""
    # The tensor moves to the CPU before it is converted, because Apple's GPUs (MPS) have no float64.
    scores = tensors[location.position].cpu().double()
    if location.axis is None:
        positive = scores.mean() if location.is_probability else scores.mean().sigmoid()
        scores = torch.stack([1 - positive, positive])
    else:
        scores = scores.movedim(location.axis, 0).reshape(scores.shape[location.axis], -1).mean(1)
    # A softmax of infinity is NaN. If exactly one score has overflowed, its class gets all the probability.
    if scores.isposinf().sum() == 1 and not scores.isnan().any():
        scores = scores.isposinf().double()
    # Some models end in a softmax of their own, and must not get a second one.
    are_probabilities = scores.min() >= 0 and abs(scores.sum() - 1) < _SUM_TOLERANCE
    if not are_probabilities:
        scores = scores.softmax(0)
    if scores.isnan().any():
        raise InputError("Its scores are NaN. Check its weights, --mean and --std, or use another --dtype.")
    return scores


def _candidates(tensors: Sequence[Tensor], time_length: int | None) -> list[ScoreLocation]:
    """List every place that could hold the scores. An axis of `time_length` is taken for time, and not for classes."""
    floats = {
        position: tensor for position, tensor in enumerate(tensors) if tensor.is_floating_point() and tensor.numel()
    }
    candidates = []
    for position, tensor in floats.items():
        # The first axis is the batch, unless it is the only one.
        first_axis = 0 if tensor.dim() == 1 else 1
        long_axes = [axis for axis in range(first_axis, tensor.dim()) if tensor.shape[axis] > 1]
        class_axes = [axis for axis in long_axes if tensor.shape[axis] != time_length]
        if class_axes:
            candidates += [ScoreLocation(position, axis) for axis in class_axes]
        elif long_axes:
            # A shape such as (batch, T, 1) has a single score for each frame.
            if tensor.dim() == 3 and len(long_axes) == 1:
                candidates.append(ScoreLocation(position, None))
        elif tensor.dim() > 0 or len(floats) == 1:
            # The tensor is one number. Beside other outputs it needs a batch axis, or it is taken for a loss.
            candidates.append(ScoreLocation(position, None))
    return candidates


def _are_equivalent(tensors: Sequence[Tensor], candidates: Sequence[ScoreLocation]) -> bool:
    """Whether the candidates lie in different tensors that give the same probabilities, like logits and a softmax."""
    answers = [probabilities(tensors, candidate) for candidate in candidates]
    if len({candidate.position for candidate in candidates}) < len(candidates):
        return False
    return all(answer.shape == answers[0].shape and answer.allclose(answers[0], rtol=1e-3) for answer in answers)


def locate_scores(
    tensors: Sequence[Tensor], named: int | None, class_counts: Sequence[Collection[int]], frames: int
) -> ScoreLocation:
    """Find the one tensor and axis that hold the class scores, or raise UnsupportedError.

    `named` is the position of a tensor that has a name such as "logits". `class_counts` are sets of the numbers of
    classes that the model may have, from the most reliable source to the least. `frames` is the clip's length.
    """
    expected = {count for counts in class_counts for count in counts} - {0}
    # An axis whose length equals `frames` is taken for the time axis, if the classes are known to have another number.
    candidates = _candidates(tensors, time_length=frames if expected and frames not in expected else None)
    # If that leaves no candidate, such an axis may hold the classes after all, so the search is repeated with it. This
    # is not done for two classes: they need only one logit, so the axis could be time, with a logit for each frame.
    if not candidates and expected and 2 not in expected:
        return locate_scores(tensors, named, [], frames)

    # Each of the following filters narrows the candidates down, unless it would leave none.
    candidates = [candidate for candidate in candidates if candidate.position == named] or candidates
    for counts in class_counts:
        fitting = [candidate for candidate in candidates if class_count(tensors, candidate) in counts]
        if fitting:
            candidates = fitting
            break
    if len({candidate.position for candidate in candidates}) == 1:
        candidates = [candidate for candidate in candidates if class_count(tensors, candidate) != frames] or candidates

    if not candidates or not _are_equivalent(tensors, candidates):
        shapes = " and ".join(str(list(tensor.shape)) for tensor in tensors) if tensors else "no tensor"
        raise UnsupportedError(
            f"It returns {shapes}, and it is not clear which are the scores. Return them as (batch, classes), alone "
            "or in a dict under `logits`. If there are as many classes as frames, give --class-map."
        )
    return candidates[0]
