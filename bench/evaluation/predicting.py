"""The worker's side of an evaluation: find the scores among a model's outputs, and answer one video at a time."""

import math
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from framecost.bench.evaluation.class_map import ClassMap, Origin, class_map_in
from framecost.bench.records.case import Case, Strict
from framecost.bench.runtimes import runtime_of
from framecost.bench.runtimes.exported import ExportRuntime, needs_quantising
from framecost.bench.timing.ready import ReadyWorkload
from framecost.bench.workload.build import build
from framecost.bench.workload.call import Call, tensors_in
from framecost.bench.workload.export import other_clip
from framecost.bench.workload.footage import Footage
from framecost.bench.workload.holdings import restoring_state, tensors_of
from framecost.bench.workload.outputs import largest_error, same_output
from framecost.errors import InputError, UnsupportedError
from framecost.models.outside.hub import Encoder, class_names
from framecost.models.outside.onnx_file import OnnxFile, read_graph
from framecost.models.outside.video_language import VideoLanguage
from framecost.models.outside.zoos import torchvision_classes
from framecost.models.registry import lookup
from framecost.models.weights import noted_classes

_SCORE_NAMES = ("logits", "scores", "cls_score", "cls_scores", "pred", "preds", "probs")
TOP = 5


class Reading(NamedTuple):
    """Where the scores are: which flattened output, and which axis. A single score has none, and means two classes."""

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
    """Average the scores over any other axes, such as steps or clips, and give them as probabilities."""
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


class Prediction(Strict):
    """The outputs that a model ranks highest for a video, and its first under each change to the frames' order."""

    video: str
    label: str | int | None = None
    top: list[int] = []
    reversed: int | None = None
    shuffled: int | None = None
    one_frame: int | None = None
    is_short: bool = False
    # Of an export in a lower precision, against plain torch.
    output_error: float | None = None
    problem: str | None = None


class Outputs(NamedTuple):
    """Where a model's scores are, how many it has, any names for them, and whether they come from random weights."""

    reading: Reading
    classes: int
    names: list[ClassMap]
    is_random: bool


@contextmanager
def _from_a_fresh_state(module: nn.Module) -> Iterator[None]:
    """Undo what a call leaves in the module, so that no clip's answer depends on those before it."""
    weights = set(map(id, module.parameters()))
    kept = [(tensor, tensor.clone()) for tensor in tensors_of(module) if id(tensor) not in weights]
    with restoring_state(module, restore_values=False):
        yield
    for tensor, values in kept:
        if not torch.equal(tensor, values):
            tensor.copy_(values)


def _names_for(case: Case, module: nn.Module) -> list[ClassMap]:
    """The model's own names, then those in its checkpoint, and then those of its zoo."""
    found = [ClassMap(names, Origin.MODEL)] if (names := class_names(module)) else []
    if not found:
        found += filter(None, (class_map_in(noted, Origin.CHECKPOINT) for noted in noted_classes(module)))
    return [*found, *([ClassMap(zoos, Origin.ZOO)] if (zoos := torchvision_classes(case.model)) else [])]


class _Classifier:
    def __init__(self, case: Case, exports: Path) -> None:
        self.case, self.exports, self.ready = case, exports, ReadyWorkload.built(case)
        self.workload, module = self.ready.workload, self.ready.workload.module
        if isinstance(module, Encoder | VideoLanguage):
            raise UnsupportedError(f"{case.model} gives no score for each class. Evaluate a classifier.")
        if self.workload.own_inputs and not self.workload.own_inputs.clip_shape():
            raise UnsupportedError(f"{case.model} brings inputs with no clip, so it cannot be fed a video.")
        if not any(each.is_floating_point() for each in self.workload.plain.tensors()):
            raise UnsupportedError(f"{case.model} takes whole numbers. Evaluate a model that takes normalised frames.")
        if lookup(case.model).is_graph and any(each.dim() < 4 for each in self.workload.plain.args):
            raise UnsupportedError(
                f"{case.model} takes inputs beside its clip, and does not state their values. Export it without."
            )
        self.workload.require_flow()
        self.ready.prepare(exports=exports)
        self.module = self.ready.call.module

    def output(self, clip: Tensor, module: nn.Module) -> Any:
        case, estimator = self.case, self.workload.estimator
        fed = self.workload.feed(clip.to(case.device, getattr(torch, case.tensor_type())))
        call = Call(module, fed.args, {"flow": estimator(*fed.args)} if estimator else fed.kwargs).on_copies()
        with _from_a_fresh_state(module) if self.ready.is_users and case.optimize == "none" else nullcontext():
            output = call()
            # It may be a view of the state.
            return output.clone() if isinstance(output, Tensor) else output

    def named_scores(self, clip: Tensor) -> int | None:
        """The position of the output that the model or its graph names as scores. An export's outputs have no names."""
        if isinstance(module := self.workload.module, OnnxFile):
            return position_among([each.name for each in read_graph(module.path).graph.output])
        return named_position(self.output(clip, module))

    def stays_within_0_and_1(self, clip: Tensor, position: int) -> bool:
        """Whether a single score is a probability. No logit would be one for every extreme clip."""
        tints = (torch.tensor(signs).repeat(clip.shape[1])[: clip.shape[1]] for signs in product((-1, 1), repeat=3))
        clips = (
            scale * (each + tint.view(-1, 1, 1, 1)) for tint in tints for scale, each in ((2, clip), (30, clip.flip(2)))
        )
        scores = (tensors_in(self.output(each, self.module))[position] for each in clips)
        return not any(((each < 0) | (each > 1)).any() for each in scores)


_classifier = lru_cache(1)(_Classifier)


def outputs_of(case: Case, exports: Path, counts: Sequence[Collection[int]]) -> Outputs:
    """Find a model's scores. `counts` are the numbers of classes that the labels suggest, the surest first."""
    model, clip = _classifier(case, exports), other_clip(case.but(batch=1), 1)
    first, _, again = (
        [tensor.clone() for tensor in tensors_in(model.output(each, model.module))] for each in (clip, -clip, clip)
    )
    if not same_output(first, again):
        raise UnsupportedError(
            f"{case.model} gives two answers for one clip, so its answers would depend on the videos before. Clear "
            "its state at the start of `forward`."
        )
    names = _names_for(case, model.workload.module)
    counts = [*({len(each.names)} for each in names[:1]), *counts, {case.classes or 0}]
    reading = find_reading(first, model.named_scores(clip), counts, case.frames)
    if reading.axis is None:
        reading = reading._replace(is_probability=model.stays_within_0_and_1(clip, reading.position))
    count, entry = classes_of(first, reading), lookup(case.model)
    fitting = (count, 1) if reading.axis is None else (count,)
    if names and names[0].source is Origin.MODEL and len(names[0].names) not in fitting:
        raise InputError(
            f"{case.model} has {len(names[0].names)} class_names and {count} outputs. Give one name for each."
        )
    is_random = not (case.weights or entry.is_graph)
    if is_random and entry.origin == "user":
        # A factory may load its own weights. If it does not, another seed gives other answers.
        plain, other = (model.output(clip, each) for each in (model.workload.module, build(case, seed=1).module))
        is_random = not same_output(tensors_in(plain)[reading.position], tensors_in(other)[reading.position])
    return Outputs(reading, count, names, is_random)


@dataclass(frozen=True)
class Showing:
    """How a case is shown the videos."""

    case: Case
    exports: Path
    footage: Footage
    views: tuple[int, int]
    reading: Reading


_others: dict[Case, nn.Module] = {}


def _module_for(file: Path, showing: Showing) -> nn.Module:
    """The module to score a video with. If int8 was calibrated on that video, it is one calibrated on others."""
    case, runtime = showing.case, runtime_of(showing.case)
    if not (isinstance(runtime, ExportRuntime) and needs_quantising(case) and file in showing.footage.files):
        return _classifier(case, showing.exports).module
    if case not in _others:
        _others[case] = runtime.calibrated_on(case, showing.exports, showing.footage.swapped())
    return _others[case]


def shuffle_for(name: str, frames: int) -> Tensor:
    """A video's own permutation, the same for every model. If there is room, it is not the reversal."""
    generator, steps = torch.Generator().manual_seed(zlib.crc32(name.encode(errors="replace"))), torch.arange(frames)
    while True:
        order = torch.randperm(frames, generator=generator)
        if frames == 1 or not (order.equal(steps) or (frames > 2 and order.equal(steps.flip(0)))):
            return order


def predict(showing: Showing, file: Path, blank: Prediction) -> Prediction:
    """Average the probabilities of a video's views. A labelled video is also shown in other orders."""
    case, footage = showing.case, showing.footage
    try:
        sampled = footage.read(file, case, showing.views)
    except UnsupportedError:
        raise
    except InputError as error:
        return blank.but(problem=str(error).replace(str(file), blank.video))
    if sampled.source.damaged:
        return blank.but(problem=sampled.warnings[0])
    changes: dict[str, Callable[[Tensor], Tensor]] = {"top": lambda clip: clip}
    if blank.label is not None:
        changes["reversed"] = lambda clip: clip.flip(2)
        changes["shuffled"] = lambda clip: clip[:, :, shuffle_for(blank.video, case.frames)]
        changes["one_frame"] = lambda clip: clip[:, :, [case.frames // 2] * case.frames]
    model, module = _classifier(case, showing.exports), _module_for(file, showing)
    totals, errors = dict.fromkeys(changes, torch.zeros(())), []
    for clip in footage.clips(sampled, case, showing.views[1]):
        outputs = {name: tensors_in(model.output(change(clip), module)) for name, change in changes.items()}
        totals = {name: totals[name] + probabilities(outputs[name], showing.reading) for name in changes}
        if case.runtime != "torch" and case.dtype != "float32" and not lookup(case.model).is_graph:
            errors.append(largest_error(tensors_in(model.output(clip, model.workload.module)), outputs["top"]))
    top = totals.pop("top").argsort(descending=True, stable=True)[:TOP].tolist()
    others = {name: int(each.argmax()) for name, each in totals.items()}
    largest = max(filter(math.isfinite, errors), default=None)
    return blank.but(top=top, is_short=bool(sampled.warnings), output_error=largest, **others)
