"""The worker's side of an evaluation: one model's answers for one video at a time."""

import zlib
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from framecost.bench.records.case import Case, Strict
from framecost.bench.timing.ready import Timeable
from framecost.bench.workload.call import Call, tensors_in
from framecost.bench.workload.footage import Footage
from framecost.errors import InputError, UnsupportedError
from framecost.models.outside.hub import Encoder, class_names
from framecost.models.outside.video_language import VideoLanguage
from framecost.models.registry import lookup

TOP = 5


class Prediction(Strict):
    """The outputs that a model ranks highest for a video, and its first under each change to the frames' order."""

    video: str
    label: str | int | None = None
    top: list[int] = []
    reversed: int | None = None
    shuffled: int | None = None
    one_frame: int | None = None
    is_short: bool = False
    problem: str | None = None


def _logits(output: Any) -> Any:
    return output["logits"] if isinstance(output, dict) and "logits" in output else output


class _Classifier:
    def __init__(self, case: Case, exports: Path) -> None:
        self.timeable = Timeable.built(case)
        self.workload, module = self.timeable.workload, self.timeable.workload.module
        if isinstance(module, Encoder | VideoLanguage):
            raise UnsupportedError(f"{case.model} gives no score for each class. Evaluate a classifier.")
        if self.workload.own_inputs and not self.workload.own_inputs.clip_shape():
            raise UnsupportedError(f"{case.model} brings inputs with no clip, so it cannot be fed a video.")
        if not any(
            tensor.is_floating_point() for tensor in tensors_in((self.workload.plain.args, self.workload.plain.kwargs))
        ):
            raise UnsupportedError(f"{case.model} takes whole numbers. Evaluate a model that takes normalised frames.")
        self.names, self.position = class_names(module), 0
        if case.runtime != "torch" and not lookup(case.model).is_graph:
            # An export returns a plain list.
            output = self.workload.call().on_copies()()
            first = next(iter(tensors_in(_logits(output))), None)
            self.position = next((at for at, tensor in enumerate(tensors_in(output)) if tensor is first), 0)
        self.timeable.prepare(exports=exports)

    def scores(self, call: Call) -> Tensor:
        output: Any = Call(self.timeable.call.module, call.args, call.kwargs).on_copies()()
        scores = next(iter(tensors_in(_logits(output))[self.position :]), torch.empty(0))
        if (
            scores.dim() == 0
            or scores.numel() != max(scores.shape)
            or not scores.is_floating_point()
            or scores.numel() < 2
        ):
            raise UnsupportedError(
                f"Its first output has the shape {list(scores.shape)}. Return (batch, classes) scores."
            )
        if scores.isnan().any():
            raise InputError("Its scores are NaN. Check its weights, --mean and --std, or use another --dtype.")
        scores = scores.flatten().double().cpu()
        # Some models end in a softmax of their own.
        return scores if scores.min() >= 0 and abs(scores.sum() - 1) < 1e-2 else scores.softmax(0)

    def on(self, clip: Tensor) -> Tensor:
        self.workload.require_flow()
        case, estimator = self.timeable.case, self.workload.estimator
        fed = self.workload.feed(clip.to(case.device, getattr(torch, case.tensor_type())))
        return self.scores(Call(fed.module, fed.args, {"flow": estimator(*fed.args)}) if estimator else fed)


_classifier = lru_cache(1)(_Classifier)


def outputs_of(case: Case, exports: Path) -> tuple[int, list[str] | None]:
    """How many classes the model scores, and any names that it has for them."""
    model = _classifier(case, exports)
    count = len(model.scores(model.workload.call()))
    if model.names and len(model.names) != count:
        raise InputError(
            f"{case.model} has {len(model.names)} class_names and {count} outputs. Give one name for each."
        )
    return count, model.names


def shuffle_for(name: str, frames: int) -> Tensor:
    """A video's own permutation, the same for every model. If there is room, it is not the reversal."""
    generator, steps = torch.Generator().manual_seed(zlib.crc32(name.encode(errors="replace"))), torch.arange(frames)
    while True:
        order = torch.randperm(frames, generator=generator)
        if frames == 1 or not (order.equal(steps) or (frames > 2 and order.equal(steps.flip(0)))):
            return order


def predict(
    case: Case, exports: Path, footage: Footage, views: tuple[int, int], file: Path, blank: Prediction
) -> Prediction:
    """Average the probabilities of a video's views. A labelled video is also shown in other orders."""
    try:
        sampled = footage.read(file, case, views)
    except InputError as error:
        return blank.but(problem=str(error).replace(str(file), "it"))
    if sampled.source.damaged:
        return blank.but(problem=sampled.warnings[0])
    changes: dict[str, Callable[[Tensor], Tensor]] = {"top": lambda clip: clip}
    if blank.label is not None:
        changes["reversed"] = lambda clip: clip.flip(2)
        changes["shuffled"] = lambda clip: clip[:, :, shuffle_for(blank.video, case.frames)]
        changes["one_frame"] = lambda clip: clip[:, :, [case.frames // 2] * case.frames]
    model, totals = _classifier(case, exports), dict.fromkeys(changes, torch.zeros(()))
    for clip in footage.clips(sampled, case, views[1]):
        totals = {name: totals[name] + model.on(change(clip)) for name, change in changes.items()}
    top = totals.pop("top").argsort(descending=True, stable=True)[:TOP].tolist()
    return blank.but(
        top=top, is_short=bool(sampled.warnings), **{name: int(each.argmax()) for name, each in totals.items()}
    )
