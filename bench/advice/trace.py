"""A call as the list of torch functions that it ran, which can be edited and run again without the model's code."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from framecost.bench.workload.call import tensors_in


@dataclass(eq=False)
class Value:
    """A tensor of the call. A weight, or anything else that the call did not make, is `held`."""

    held: Tensor | None = None


class Frame(NamedTuple):
    """A running function. `serial` tells one run of it from the next."""

    file: str
    line: int
    function: str
    serial: int


@dataclass(frozen=True, eq=False)
class Step:
    """One call of a torch function, with a `Value` in place of each tensor.

    `place` is its FILE:LINE, and `layer_place` the line that built the layer which runs it, if that is a plain one of
    torch's. `python_s` is the time since the step before.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: tuple[Value, ...]
    place: str = ""
    layer_place: str | None = None
    stack: tuple[Frame, ...] = ()
    python_s: float = 0
    autocast: tuple[str, torch.dtype] | None = None

    @cached_property
    def name(self) -> str:
        """The function's name, which is the same for `a * b`, `b * a`, `a.mul(b)` and `a.mul_(b)`."""
        name = getattr(self.function, "__name__", "")
        spelled = {"__rmul__": "mul", "__imul__": "mul", "__truediv__": "div", "__itruediv__": "div"}
        return (spelled | {"__radd__": "add", "__iadd__": "add"}).get(name, name.strip("_"))

    @cached_property
    def inputs(self) -> list[Value]:
        found: list[Value] = []
        substitute((self.args, self.kwargs), Value, found.append)
        return found

    def given(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def but(self, **changes: Any) -> "Step":
        return replace(self, **changes)

    def instead(self, function: Callable[..., Any], *args: Any, outputs: Sequence[Value] | None = None) -> "Step":
        """Another step at the same place. By default it gives the same values."""
        made = self.outputs if outputs is None else tuple(outputs)
        return replace(self, function=function, args=args, kwargs={}, outputs=made)

    def run(self, tensor_of: Callable[[Value], Any]) -> list[Tensor]:
        args, kwargs = substitute((self.args, self.kwargs), Value, tensor_of)
        if self.autocast is None:
            return tensors_in(self.function(*args, **kwargs))
        with torch.autocast(*self.autocast):
            return tensors_in(self.function(*args, **kwargs))


@dataclass(frozen=True)
class AttentionLayer:
    """One of torch's own attention layers as a step's function. Taken apart, it would lose its fused path."""

    layer: nn.Module
    forward: Callable[..., Any]
    __name__ = "attention layer"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return self.forward(self.layer, *args, **kwargs)

    def batch_axis(self) -> int:
        return 0 if any(getattr(part, "batch_first", False) for part in self.layer.modules()) else 1


def substitute(nested: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """Convert every member of one kind in nested tuples, lists and dicts."""
    if isinstance(nested, kind):
        return convert(nested)
    if type(nested) in (tuple, list):
        return type(nested)([substitute(each, kind, convert) for each in nested])
    return {key: substitute(each, kind, convert) for key, each in nested.items()} if type(nested) is dict else nested


class Form(NamedTuple):
    """All that is known of a value without its numbers. Views of one tensor have the same `storage`."""

    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    storage: int

    def bytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


# Each step that goes, with the steps that take its place.
Replacements = Mapping[Step, Sequence[Step]]


@dataclass
class Trace:
    """The steps of a call. `observe` runs them once, to learn each value's form and what each step writes to."""

    steps: list[Step]
    inputs: list[Value]
    outputs: list[Value]
    # The inputs that it is observed on.
    example: Sequence[Tensor] = ()
    form: dict[Value, Form] = field(default_factory=dict)
    writes: dict[Step, set[int]] = field(default_factory=dict)
    seconds: dict[Step, float] = field(default_factory=dict)

    @cached_property
    def maker(self) -> dict[Value, Step]:
        return {value: step for step in self.steps for value in step.outputs}

    @cached_property
    def position(self) -> dict[Step, int]:
        return {step: at for at, step in enumerate(self.steps)}

    @cached_property
    def readers(self) -> dict[Value, list[Step]]:
        found = defaultdict(list)
        for step in self.steps:
            for value in dict.fromkeys(step.inputs):
                found[value].append(step)
        return found

    @cached_property
    def _last_used_by(self) -> list[list[Value]]:
        last = {value: at for at, step in enumerate(self.steps) for value in (*step.inputs, *step.outputs)}
        found: list[list[Value]] = [[] for _ in self.steps]
        for value in last.keys() - set(self.outputs):
            found[last[value]].append(value)
        return found

    def only_reader(self, value: Value) -> Step | None:
        readers = self.readers[value]
        return readers[0] if len(readers) == 1 and value not in self.outputs else None

    def is_read_after(self, step: Step, storage: int) -> bool:
        later = (value for each in self.steps[self.position[step] + 1 :] for value in each.inputs)
        return any(self.form[value].storage == storage for value in (*later, *self.outputs))

    def run(self, inputs: Sequence[Tensor], each: Callable[..., list[Tensor]] = Step.run) -> list[Tensor]:
        """Run the steps, through `each`. A tensor is let go after its last use, as in the model."""
        alive = dict(zip(self.inputs, inputs, strict=True))

        def tensor_of(value: Value) -> Tensor:
            return alive[value] if value.held is None else value.held

        for step, done in zip(self.steps, self._last_used_by, strict=True):
            alive.update(zip(step.outputs, each(step, tensor_of), strict=True))
            for value in done:
                alive.pop(value, None)
        return list(map(tensor_of, self.outputs))

    def observe(self, now: Callable[[], float] = time.perf_counter) -> "Trace":
        """Run the steps, and note their forms and writes. Each keeps the shortest time that it has taken."""
        inputs = [tensor.clone() for tensor in self.example]
        numbers, storages = count(), WeakKeyDictionary[torch.UntypedStorage, int]()

        def note(value: Value, tensor: Tensor) -> None:
            storage = storages.setdefault(tensor.untyped_storage(), next(numbers))
            layout = tensor.shape, tensor.stride(), int(tensor.storage_offset())
            self.form[value] = Form(*layout, tensor.dtype, tensor.device, storage)

        def watched(step: Step, tensor_of: Callable[[Value], Tensor]) -> list[Tensor]:
            before = {value: tensor_of(value)._version for value in step.inputs}
            start = now()
            outputs = step.run(tensor_of)
            self.seconds[step] = min(now() - start, self.seconds.get(step, float("inf")))
            for value, tensor in (*((v, tensor_of(v)) for v in before), *zip(step.outputs, outputs, strict=True)):
                note(value, tensor)
            self.writes[step] = {self.form[v].storage for v in before if tensor_of(v)._version != before[v]}
            return outputs

        given = [*zip(self.inputs, inputs, strict=True), *((v, v.held) for v in self.outputs if v.held is not None)]
        for value, tensor in given:
            note(value, tensor)
        self.run(inputs, watched)
        return self

    def values_of(self, wanted: Collection[Value], *, copies: bool = False) -> dict[Value, Tensor]:
        """Run the example, and return some values: as they are at the end, or with `copies` as they were made."""
        found: dict[Value, Tensor] = {}

        def keeping(step: Step, tensor_of: Callable[[Value], Tensor]) -> list[Tensor]:
            outputs = step.run(tensor_of)
            made = zip(step.outputs, outputs, strict=True)
            found.update((value, tensor.clone() if copies else tensor) for value, tensor in made if value in wanted)
            return outputs

        self.run([tensor.clone() for tensor in self.example], keeping)
        return found

    def is_filled_later(self, value: Value) -> bool:
        """Whether a later step assigns to a part of the value's tensor."""
        later = self.steps[self.position[self.maker[value]] + 1 :]
        return any(step.name == "setitem" and self.form[value].storage in self.writes[step] for step in later)

    def edited(self, replacements: Replacements) -> "Trace":
        """The trace with some steps replaced, and without those that only the replaced steps needed."""
        steps = [new for step in self.steps for new in replacements.get(step, [step])]
        whole = Trace(steps, self.inputs, self.outputs, self.example).observe()
        # What the model computes in vain stays, since no edit removes it.
        idle = set(self.steps) - set(self._needed())
        kept = set(whole._needed(idle))
        return replace(whole, steps=[step for step in steps if step in kept])

    def _needed(self, anyway: Collection[Step] = ()) -> Iterator[Step]:
        """The steps that the outputs depend on, from the last: by their values, or by what they write."""
        values = set(self.outputs)
        storages = {form.storage for value, form in self.form.items() if value in values or value.held is not None}
        for step in reversed(self.steps):
            if step in anyway or not values.isdisjoint(step.outputs) or not storages.isdisjoint(self.writes[step]):
                values.update(step.inputs)
                storages.update(self.form[value].storage for value in step.inputs)
                yield step
