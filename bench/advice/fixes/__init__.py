"""The kinds of fix, one in each file. A file's function `edits(trace)` yields every `Edit` of its kind.

A `Value` stands for one tensor of the trace. `trace.producer` has the step that outputs each value. `trace.meta` has
each value's shape.

`step.argument` finds an argument by its position or its name, with a default. `step.with_call(f, *args)` copies a step,
so that it calls `f(*args)` instead.
"""

import pkgutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import NamedTuple

from torch import Tensor

from framecost.bench.advice.snippets import Code, run_lines
from framecost.bench.advice.trace import Replacements, Step, Trace, Value

_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
# These lines also serve a layer whose padding is "same" or "valid", or that has a `padding_mode` other than zeros.
# torch's attribute lists the amounts for both ends of each axis, from the last axis to the first.
_ANY_PADDING = """pad = self._reversed_padding_repeated_twice
padding = pad[::-2]
if self.padding_mode != "zeros" or pad[::2] != pad[1::2]:
    x = F.pad(x, pad, "constant" if self.padding_mode == "zeros" else self.padding_mode)
    padding = [0] * len(padding)"""


@dataclass(frozen=True)
class Edit:
    """A change to some steps of a trace.

    Edits with the same `what` and `key` are tried together, as one piece of advice. Edits with the same `key` and
    a different `what` are alternatives, and only the fastest of those is offered.
    """

    # The sentence that tells the user what to change.
    what: str
    # The code that the user pastes.
    code: Code
    # The advice points to this step's line, unless `location` names another.
    step: Step
    # This maps each step to remove to the steps that take its place.
    replacements: Replacements
    # This tells apart the places at which one kind of fix applies. It is usually a FILE:LINE.
    key: str = ""
    # Steps that are not replaced, but whose time the edit may also save.
    also_affects: Iterable[Step] = ()
    # The FILE:LINE to edit, if it is not the line of `step`.
    location: str | None = None


Fix = Callable[[Trace], Iterator[Edit]]


def all_fixes() -> dict[str, Fix]:
    """The fixes by name, in the order in which they are applied when several are combined.

    A fix has its file's name, with spaces for underscores.
    A file may set `ORDER`, which is 0 by default. A fix with a lower number is applied earlier.
    """
    modules = [import_module(f"{__name__}.{file.name}") for file in pkgutil.iter_modules(__path__)]
    modules.sort(key=lambda module: getattr(module, "ORDER", 0))
    return {module.__name__.rpartition(".")[2].replace("_", " "): module.edits for module in modules}


def by_line(steps: Iterable[Step]) -> dict[str, list[Step]]:
    """Group steps by their FILE:LINE. An edit to a line's source changes all the steps of its group."""
    groups = defaultdict(list)
    for step in steps:
        groups[step.location].append(step)
    return groups


class Convolution(NamedTuple):
    """The arguments of conv1d, conv2d or conv3d, in their order. Each tuple has a number for each convolved axis."""

    input: Value
    weight: Value
    bias: Value | None
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


def convolution_in(step: Step | None, trace: Trace) -> Convolution | None:
    """The step's arguments, if the step convolves a batch and pads both ends of each axis alike."""
    if step is None or step.name not in _CONVOLUTIONS:
        return None
    features = step.argument(0, "input")
    weight = step.argument(1, "weight")
    kernel_size = trace.meta[weight].shape[2:]

    def for_each_axis(setting: int | Iterable[int]) -> tuple[int, ...]:
        numbers = (setting,) if isinstance(setting, int) else tuple(setting)
        return numbers * (len(kernel_size) // len(numbers))

    stride = for_each_axis(step.argument(3, "stride", 1))
    dilation = for_each_axis(step.argument(5, "dilation", 1))
    padding = step.argument(4, "padding", 0)
    if padding == "same":
        # With an even kernel size, "same" may pad one end more than the other.
        if any(size % 2 == 0 for size in kernel_size):
            return None
        padding = [size // 2 * spacing for size, spacing in zip(kernel_size, dilation, strict=True)]
    elif padding == "valid":
        padding = 0
    has_batch_axis = len(trace.meta[features].shape) == len(kernel_size) + 2
    if not has_batch_axis:
        return None
    bias = step.argument(2, "bias")
    groups = step.argument(6, "groups", 1)
    return Convolution(features, weight, bias, stride, for_each_axis(padding), dilation, groups)


def convolutions(trace: Trace) -> Iterator[tuple[Step, Convolution]]:
    """Each step that `convolution_in` accepts, with its arguments."""
    for step in trace.steps:
        if conv := convolution_in(step, trace):
            yield step, conv


def with_lines(step: Step, conv: Convolution, lines: str, **names: object) -> Step:
    """A step that runs printed lines in a convolution's place.

    The lines get the input as `x`, and a stand-in for the layer as both `self` and `conv`. `padding` is the layer's.
    """
    return step.with_call(partial(_run_as_layer, lines, conv, names), conv.input, conv.weight, conv.bias)


def _run_as_layer(
    lines: str, conv: Convolution, names: dict[str, object], x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """Run the lines with these names bound, and return their `y`."""
    layer = SimpleNamespace(**conv._asdict() | {"weight": weight, "bias": bias, "kernel_size": weight.shape[2:]})
    return run_lines(lines, x=x, self=layer, conv=layer, padding=conv.padding, **names)


def padding_setup(trace: Trace) -> str:
    """The lines with which a subclass of a convolution finds its `padding`, as a number for each axis."""
    is_plain = not any(
        isinstance(step.argument(4, "padding"), str) or has_padding_mode(step, trace)
        for step in trace.steps
        if step.name in _CONVOLUTIONS
    )
    return "padding = self.padding" if is_plain else _ANY_PADDING


def has_padding_mode(step: Step, trace: Trace) -> bool:
    """Whether a convolution's input was padded inside its layer, as for a `padding_mode` other than zeros."""
    previous = trace.producer.get(step.inputs[0])
    # A step's `stack` holds the running lines of the model's code. Two steps of one torch layer have the same stack.
    if previous is None or previous.name != "pad" or previous.stack != step.stack:
        return False
    return bool(previous.argument(2, "mode", "constant") != "constant")
