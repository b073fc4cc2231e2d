"""The kinds of fix. Each file here is one, and has a function `edits(trace)` that yields every `Edit` of that kind."""

import pkgutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import NamedTuple

from torch import Tensor

from framecost.bench.advice.trace import Replacements, Step, Trace, Value


@dataclass(frozen=True)
class Edit:
    """A change to some steps. Edits with the same `what` and `key` are tried together, as one piece of advice.

    Those with the same `key` and another `what` are rivals, of which the best is offered. `at` is the step that gives
    the edit its place, and `about` are the steps whose time it may save, if not only the replaced ones.
    """

    what: str
    at: Step
    replacements: Replacements
    key: str = ""
    about: Iterable[Step] = ()
    place: str | None = None


Fix = Callable[[Trace], Iterator[Edit]]


def all_fixes() -> dict[str, Fix]:
    """The fixes by name, in the order in which they are combined. A file's `ORDER` moves it from the middle."""
    files = [import_module(f"{__name__}.{file.name}") for file in pkgutil.iter_modules(__path__)]
    files.sort(key=lambda file: getattr(file, "ORDER", 0))
    return {file.__name__.rpartition(".")[2].replace("_", " "): file.edits for file in files}


def unchanged(tensor: Tensor) -> Tensor:
    return tensor


class Convolution(NamedTuple):
    """The arguments of conv1d, conv2d or conv3d, in their order, with a number for each axis."""

    input: Value
    weight: Value
    bias: Value | None
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


def convolution_in(step: Step | None, trace: Trace) -> Convolution | None:
    """The step's arguments, if it convolves a batch and pads both ends alike."""
    if step is None or step.name not in ("conv1d", "conv2d", "conv3d"):
        return None
    clip, weight = step.given(0, "input"), step.given(1, "weight")
    window = trace.form[weight].shape[2:]

    def for_each_axis(given: int | Iterable[int]) -> tuple[int, ...]:
        numbers = (given,) if isinstance(given, int) else tuple(given)
        return numbers * (len(window) // len(numbers))

    stride, dilation = for_each_axis(step.given(3, "stride", 1)), for_each_axis(step.given(5, "dilation", 1))
    padding = step.given(4, "padding", 0)
    if padding == "same" and all(size % 2 for size in window):
        padding = [size // 2 * gap for size, gap in zip(window, dilation, strict=True)]
    if padding == "same" or len(trace.form[clip].shape) != len(window) + 2:
        return None
    padding = for_each_axis(0 if padding == "valid" else padding)
    return Convolution(clip, weight, step.given(2, "bias"), stride, padding, dilation, step.given(6, "groups", 1))


def convolutions(trace: Trace) -> Iterator[tuple[Step, Convolution]]:
    return ((step, found) for step in trace.steps if (found := convolution_in(step, trace)))


def has_padding_mode(step: Step, trace: Trace) -> bool:
    """Whether a convolution's input was padded inside its layer, as for a `padding_mode` other than zeros."""
    before = trace.maker.get(step.inputs[0])
    if not (before and before.name == "pad" and before.stack == step.stack):
        return False
    return bool(before.given(2, "mode", "constant") != "constant")
