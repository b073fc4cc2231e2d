"""The worker's side of an evaluation: check that a model is a classifier, and make its prediction for each video."""

import math
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from framecost.bench.evaluation.class_map import ClassMap, Origin, class_map_in
from framecost.bench.evaluation.scores import (
    ScoreLocation,
    class_count,
    locate_scores,
    named_position,
    position_among,
    probabilities,
)
from framecost.bench.records.case import Case, Strict
from framecost.bench.runtimes import runtime_of
from framecost.bench.runtimes.exported import ExportRuntime, needs_quantising
from framecost.bench.timing.ready import ReadyWorkload
from framecost.bench.workload.build import build, require_reads_clips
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

# A prediction keeps this many of the highest-ranked outputs, for the top-5 accuracy.
_TOP_K = 5


class Prediction(Strict):
    """A model's answers for one video, as indices of its outputs."""

    video: str
    label: str | int | None = None
    # The highest-ranked outputs, the best first.
    top: list[int] = []
    # The top output with each clip's frames reversed, shuffled, or all replaced by the middle one.
    reversed: int | None = None
    shuffled: int | None = None
    one_frame: int | None = None
    # Whether the video is shorter than a clip, so that its last frame was repeated.
    is_short: bool = False
    # For an export in a lower precision: the largest relative difference from plain torch's output.
    output_error: float | None = None
    # Why the video could not be used. It then has no answers.
    problem: str | None = None


class ScoreInfo(NamedTuple):
    """What is known of a model's class scores before it has seen any video."""

    # Which tensor and axis of the output hold the scores, and how many classes they stand for.
    location: ScoreLocation
    classes: int
    # The class names that come with the model, from each source that has any. A `ClassMap` holds the `names` in the
    # order of the outputs, and their `source`: the model itself, its checkpoint, or a zoo.
    names: list[ClassMap]
    # Whether the model's weights are random.
    is_random: bool


@contextmanager
def _undoing_state_changes(module: nn.Module) -> Iterator[None]:
    """Undo what a call leaves in the module, so that no clip's answer depends on the clips before it."""
    # Copying every tensor for each call would be slow. Only those that are not parameters are copied and restored.
    parameter_ids = set(map(id, module.parameters()))
    copies = [(tensor, tensor.clone()) for tensor in tensors_of(module) if id(tensor) not in parameter_ids]
    # `restoring_state` undoes changes other than in-place writes, such as a replaced attribute.
    with restoring_state(module, restore_values=False):
        yield
    for tensor, copy in copies:
        if not torch.equal(tensor, copy):
            tensor.copy_(copy)


def _class_maps_of(case: Case, module: nn.Module) -> list[ClassMap]:
    """List the model's own class names, or else those in its checkpoint, and then those that torchvision has for it."""
    class_maps = []
    if names := class_names(module):
        class_maps.append(ClassMap(names, Origin.MODEL))
    else:
        # `noted_classes` returns whatever the loaded checkpoint said about its classes.
        for metadata in noted_classes(module):
            if class_map := class_map_in(metadata, Origin.CHECKPOINT):
                class_maps.append(class_map)
    if zoo_names := torchvision_classes(case.model):
        class_maps.append(ClassMap(zoo_names, Origin.ZOO))
    return class_maps


class _Classifier:
    """A case's model, built and ready to run on clips. `exports` is the folder of other runtimes' files."""

    def __init__(self, case: Case, exports: Path) -> None:
        self.case = case
        require_reads_clips(case)
        # `ready` is the built workload together with what is needed to run it on its runtime.
        self.ready = ReadyWorkload.built(case)
        self.workload = self.ready.workload
        # An `Encoder` returns features, and a `VideoLanguage` model returns text.
        if isinstance(self.workload.module, Encoder | VideoLanguage):
            raise UnsupportedError(f"{case.model} gives no score for each class. Evaluate a classifier.")
        # `own_inputs` are example inputs that the user's factory returned with the model.
        if self.workload.own_inputs and not self.workload.own_inputs.clip_shape():
            raise UnsupportedError(f"{case.model} brings inputs with no clip, so it cannot be fed a video.")
        if not any(tensor.is_floating_point() for tensor in self.workload.plain.tensors()):
            raise UnsupportedError(f"{case.model} takes whole numbers. Evaluate a model that takes normalised frames.")
        # A graph is a model that the user gave as an ONNX file. `workload.plain` is the unoptimised model's call.
        # An input with fewer than four axes cannot hold frames.
        if lookup(case.model).is_graph and any(tensor.dim() < 4 for tensor in self.workload.plain.args):
            raise UnsupportedError(
                f"{case.model} takes inputs beside its clip, and does not state their values. Export it without."
            )
        # This raises if the model takes optical flow, and the library that estimates it is not installed.
        self.workload.require_flow()
        self.ready.prepare(exports=exports)
        # This is the module on the case's runtime, with its optimization. `workload.module` is the plain torch one.
        self.module = self.ready.call.module

    def output(self, clip: Tensor, module: nn.Module) -> Any:
        """Run one version of the model on a (1, C, T, H, W) clip, with its optical flow if the model takes that."""
        case = self.case
        # `feed` makes the model's call on this clip. `on_copies` copies a call's inputs, which a model may change.
        inputs = self.workload.feed(clip.to(case.device, getattr(torch, case.tensor_type())))
        flow_estimator = self.workload.estimator
        kwargs = {"flow": flow_estimator(*inputs.args)} if flow_estimator else inputs.kwargs
        call = Call(module, inputs.args, kwargs).on_copies()
        # A model that the user wrote may keep state between calls.
        undoes_state = self.ready.is_users and case.optimize == "none"
        with _undoing_state_changes(module) if undoes_state else nullcontext():
            output = call()
            # The output may be a view of the module's state, which is about to be restored.
            return output.clone() if isinstance(output, Tensor) else output

    def position_of_named_scores(self, clip: Tensor) -> int | None:
        """Find the position of the output that has a name such as "logits", if there is one."""
        # The plain module is asked, because the outputs of an export have lost their names.
        module = self.workload.module
        if isinstance(module, OnnxFile):
            return position_among([output.name for output in read_graph(module.path).graph.output])
        return named_position(self.output(clip, module))

    def stays_within_0_and_1(self, clip: Tensor, position: int) -> bool:
        """Whether a single score stays in [0, 1] on extreme clips, as a probability does and a logit does not."""
        channels = clip.shape[1]
        for signs in product((-1, 1), repeat=3):
            # Each colour channel is shifted up or down, and the clip is amplified: twofold, or reversed and 30-fold.
            tint = torch.tensor(signs).repeat(channels)[:channels].view(-1, 1, 1, 1)
            for extreme in (2 * (clip + tint), 30 * (clip.flip(2) + tint)):
                score = tensors_in(self.output(extreme, self.module))[position]
                if ((score < 0) | (score > 1)).any():
                    return False
        return True


# A worker is called once for each video, and builds its model only the first time.
_classifier = lru_cache(maxsize=1)(_Classifier)


def _has_random_weights(model: _Classifier, clip: Tensor, location: ScoreLocation) -> bool:
    entry = lookup(model.case.model)
    # An ONNX file brings its own weights. Our models and the zoos' have random ones, unless the case names weights.
    if model.case.weights or entry.is_graph:
        return False
    if entry.origin != "user":
        return True
    # The user's factory may load weights itself. If it does not, a build with another seed gives other scores.
    reseeded = build(model.case, seed=1).module
    scores = tensors_in(model.output(clip, model.workload.module))[location.position]
    reseeded_scores = tensors_in(model.output(clip, reseeded))[location.position]
    return not same_output(scores, reseeded_scores)


def score_info_of(case: Case, exports: Path, class_counts: Sequence[Collection[int]]) -> ScoreInfo:
    """Run the model on a synthetic clip, and find its class scores.

    `class_counts` are sets of the numbers of classes that the labels suggest, the most reliable first.
    """
    model = _classifier(case, exports)
    # `other_clip` makes a synthetic clip of the case's shape.
    clip = other_clip(case.but(batch=1), seed=1)

    def output_tensors(clip: Tensor) -> list[Tensor]:
        return [tensor.clone() for tensor in tensors_in(model.output(clip, model.module))]

    # A different clip goes between two calls on the same one, to reveal any state that outlives a call.
    tensors = output_tensors(clip)
    output_tensors(-clip)
    if not same_output(tensors, output_tensors(clip)):
        raise UnsupportedError(
            f"{case.model} gives two answers for one clip, so its answers would depend on the videos before. Clear "
            "its state at the start of `forward`."
        )
    class_maps = _class_maps_of(case, model.workload.module)
    if class_maps:
        class_counts = [{len(class_maps[0].names)}, *class_counts]
    if case.classes is not None:
        class_counts = [*class_counts, {case.classes}]
    location = locate_scores(tensors, model.position_of_named_scores(clip), class_counts, case.frames)
    # A location without an axis of classes means that the model gives a single score, for two classes.
    if location.axis is None:
        location = location._replace(is_probability=model.stays_within_0_and_1(clip, location.position))
    classes = class_count(tensors, location)
    if class_maps and class_maps[0].source is Origin.MODEL:
        name_count = len(class_maps[0].names)
        # A model with a single score may name both of its classes, or only the one that it detects.
        if name_count != classes and not (location.axis is None and name_count == 1):
            raise InputError(
                f"{case.model} has {name_count} class_names and {classes} outputs. Give one name for each."
            )
    return ScoreInfo(location, classes, class_maps, _has_random_weights(model, clip, location))


@dataclass(frozen=True)
class PredictionSetup:
    """All that a worker needs for a case's predictions, other than the videos."""

    case: Case
    # The folder of the files that other runtimes load.
    exports: Path
    # How clips are cut from a video and prepared, and which videos int8 is calibrated on.
    footage: Footage
    # The clips of each video, and the crops of each clip.
    views: tuple[int, int]
    # Where the class scores are in the model's output.
    location: ScoreLocation


# For each int8 case, this holds a second module, calibrated on other videos. It scores the videos on which the case's
# usual module was calibrated.
_recalibrated_modules: dict[Case, nn.Module] = {}


def _module_for(file: Path, setup: PredictionSetup) -> nn.Module:
    """Choose the module to score a video with. An int8 module never scores a video on which it was calibrated."""
    case = setup.case
    runtime = runtime_of(case)
    # The usual module is calibrated on `footage.files`. `swapped` puts other videos in their place.
    if not (isinstance(runtime, ExportRuntime) and needs_quantising(case) and file in setup.footage.files):
        return _classifier(case, setup.exports).module
    if case not in _recalibrated_modules:
        _recalibrated_modules[case] = runtime.calibrated_on(case, setup.exports, setup.footage.swapped())
    return _recalibrated_modules[case]


def shuffle_for(name: str, frames: int) -> Tensor:
    """Draw a permutation of the frames that depends only on the video's name, so that every model gets the same.

    It is neither the original order nor its reversal, unless there are too few frames for that.
    """
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode(errors="replace")))
    original = torch.arange(frames)
    while True:
        order = torch.randperm(frames, generator=generator)
        is_original = frames > 1 and order.equal(original)
        is_reversal = frames > 2 and order.equal(original.flip(0))
        if not (is_original or is_reversal):
            return order


def predict(setup: PredictionSetup, file: Path, blank: Prediction) -> Prediction:
    """Fill in a prediction that has only its video's name and label, by averaging the probabilities of all views.

    A view is one crop of one clip of the video.
    A video with a label is also run with its frames rearranged, to show how much the model relies on their order.
    """
    case = setup.case
    try:
        sampled = setup.footage.read(file, case, setup.views)
    except UnsupportedError:
        # An UnsupportedError is an InputError too, but it is about the case, and not about one video.
        raise
    except InputError as error:
        return blank.but(problem=str(error).replace(str(file), blank.video))
    # `sampled` holds the frames that were read, and its `source` describes the video's file.
    if sampled.source.damaged:
        return blank.but(problem=sampled.warnings[0])
    # Each key is the field of the prediction that gets the answer for that arrangement of the frames.
    arrangements: dict[str, Callable[[Tensor], Tensor]] = {"top": lambda clip: clip}
    if blank.label is not None:
        arrangements["reversed"] = lambda clip: clip.flip(2)
        arrangements["shuffled"] = lambda clip: clip[:, :, shuffle_for(blank.video, case.frames)]
        arrangements["one_frame"] = lambda clip: clip[:, :, [case.frames // 2] * case.frames]
    model = _classifier(case, setup.exports)
    module = _module_for(file, setup)
    is_low_precision_export = case.runtime != "torch" and case.dtype != "float32" and not lookup(case.model).is_graph
    totals = dict.fromkeys(arrangements, torch.zeros(()))
    errors = []
    _, crop_count = setup.views
    for clip in setup.footage.clips(sampled, case, crop_count):
        outputs = {name: tensors_in(model.output(arrange(clip), module)) for name, arrange in arrangements.items()}
        totals = {name: totals[name] + probabilities(outputs[name], setup.location) for name in arrangements}
        if is_low_precision_export:
            plain_output = tensors_in(model.output(clip, model.workload.module))
            errors.append(largest_error(plain_output, outputs["top"]))
    top = totals.pop("top").argsort(descending=True, stable=True)[:_TOP_K].tolist()
    rearranged_answers = {name: int(total.argmax()) for name, total in totals.items()}
    output_error = max(filter(math.isfinite, errors), default=None)
    # An undamaged video's only possible warning is that it is shorter than a clip.
    return blank.but(top=top, is_short=bool(sampled.warnings), output_error=output_error, **rearranged_answers)
