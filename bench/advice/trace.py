"""A call as the list of torch functions that it ran, which can be edited and run again without the model's code."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from framecost.bench.workload.call import tensors_in

# Python's reflected, in-place and division operators, each with the torch function that does the same arithmetic.
_OPERATOR_NAMES = {
    "__rmul__": "mul",
    "__imul__": "mul",
    "__truediv__": "div",
    "__itruediv__": "div",
    "__radd__": "add",
    "__iadd__": "add",
}


@dataclass(eq=False)
class Value:
    """A placeholder for one tensor of the call. Two values are equal only if they are the same object.

    A tensor that is neither an input nor computed by the call, such as a weight, is kept in `captured`.
    """

    captured: Tensor | None = None


class StackFrame(NamedTuple):
    """A running Python function. `invocation` is a number that tells one call of the function from the next."""

    file: str
    line: int
    function: str
    invocation: int


@dataclass(frozen=True, eq=False)
class Step:
    """One call of a torch function, with a `Value` in place of each tensor."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: tuple[Value, ...]
    # The FILE:LINE of the model's code to which the step's time is attributed.
    location: str = ""
    # The FILE:LINE that built the step's layer, if that layer is one of torch's own, such as nn.Conv3d.
    layer_location: str | None = None
    # The model's running functions, from the outermost.
    stack: tuple[StackFrame, ...] = ()
    # The seconds that the model's Python code took between the previous step and this one.
    python_s: float = 0
    # The device type and the dtype of autocast, if autocast was on.
    autocast: tuple[str, torch.dtype] | None = None
    # How `python_s` divides among the lines that spent it, by FILE:LINE.
    python_lines: Mapping[str, float] = field(default_factory=dict)

    @cached_property
    def name(self) -> str:
        """The function's name, which is the same for `a * b`, `b * a`, `a.mul(b)` and `a.mul_(b)`."""
        name = getattr(self.function, "__name__", "")
        if name == "__get__":
            # The step reads a property, such as `x.mT`.
            name = getattr(getattr(self.function, "__self__", None), "__name__", name)
        return _OPERATOR_NAMES.get(name, name.strip("_"))

    @cached_property
    def inputs(self) -> list[Value]:
        """The values among the arguments, in their order."""
        values: list[Value] = []
        substitute((self.args, self.kwargs), Value, values.append)
        return values

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        """An argument of the function, whether it was passed by position or by name."""
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def but(self, **changes: Any) -> "Step":
        """A copy of the step with some fields changed."""
        return replace(self, **changes)

    def with_call(self, function: Callable[..., Any], *args: Any, outputs: Sequence[Value] | None = None) -> "Step":
        """A step at the same location that calls `function(*args)`. By default it has the same outputs."""
        new_outputs = self.outputs if outputs is None else tuple(outputs)
        return replace(self, function=function, args=args, kwargs={}, outputs=new_outputs)

    def run(self, tensor_of: Callable[[Value], Any]) -> list[Tensor]:
        """Call the function on the tensor that `tensor_of` gives for each value, and return its output tensors."""
        args, kwargs = substitute((self.args, self.kwargs), Value, tensor_of)
        if self.autocast is None:
            return tensors_in(self.function(*args, **kwargs))
        with torch.autocast(*self.autocast):
            return tensors_in(self.function(*args, **kwargs))


@dataclass(frozen=True)
class AttentionLayer:
    """One of torch's attention layers, such as nn.MultiheadAttention, as the function of a single step.

    Such a layer skips its fused kernel while its torch functions are intercepted, so it is never split into steps.
    """

    layer: nn.Module
    forward: Callable[..., Any]
    __name__ = "attention layer"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # In training the layer has no fused kernel to lose, and its dropout must stay visible to the code that
        # compares an edit's gradients with the model's.
        with nullcontext() if self.layer.training else torch._C.DisableTorchFunction():
            return self.forward(self.layer, *args, **kwargs)

    def batch_axis(self) -> int:
        """The position of the batch axis in the layer's queries, keys and values."""
        return 0 if any(getattr(part, "batch_first", False) for part in self.layer.modules()) else 1


def substitute(nested: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """Copy nested tuples, lists and dicts, with `convert(item)` in place of every item that is of the type `kind`."""
    if isinstance(nested, kind):
        return convert(nested)
    if type(nested) in (tuple, list):
        return type(nested)([substitute(item, kind, convert) for item in nested])
    if type(nested) is dict:
        return {key: substitute(item, kind, convert) for key, item in nested.items()}
    return nested


class TensorMeta(NamedTuple):
    """A tensor's metadata. `storage` is a number that identifies its memory, and is the same for all its views."""

    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    storage: int

    def bytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


# Each step to remove, with the steps that take its place.
Replacements = Mapping[Step, Sequence[Step]]


@dataclass
class Trace:
    """The steps of a call, in their order. `meta`, `writes` and `seconds` are empty until `observe` has run."""

    steps: list[Step]
    inputs: list[Value]
    outputs: list[Value]
    # The tensors that `observe` and `tensors_of` use as the inputs.
    example: Sequence[Tensor] = ()
    # The module that was called.
    model: nn.Module | None = None
    # The values that the model uses in ways that no step shows: it keeps them after the call, or hands them to NumPy.
    used_outside: Collection[Value] = ()
    # The seconds of the Python code that follows the last step, by FILE:LINE.
    final_python_lines: Mapping[str, float] = field(default_factory=dict)
    meta: dict[Value, TensorMeta] = field(default_factory=dict)
    # The storages that each step changes in place.
    writes: dict[Step, set[int]] = field(default_factory=dict)
    # The shortest time that each step has taken.
    seconds: dict[Step, float] = field(default_factory=dict)

    @cached_property
    def producer(self) -> dict[Value, Step]:
        """The step that outputs each value. Inputs and captured tensors have none."""
        return {value: step for step in self.steps for value in step.outputs}

    @cached_property
    def position(self) -> dict[Step, int]:
        return {step: index for index, step in enumerate(self.steps)}

    @cached_property
    def readers(self) -> dict[Value, list[Step]]:
        """The steps that take each value as an input."""
        readers = defaultdict(list)
        for step in self.steps:
            for value in dict.fromkeys(step.inputs):
                readers[value].append(step)
        return readers

    @cached_property
    def _values_to_free(self) -> list[list[Value]]:
        """For each step in order, the values that no later step uses and that the call does not return."""
        last_use = {}
        for index, step in enumerate(self.steps):
            for value in (*step.inputs, *step.outputs):
                last_use[value] = index
        to_free: list[list[Value]] = [[] for _ in self.steps]
        for value in last_use.keys() - set(self.outputs):
            to_free[last_use[value]].append(value)
        return to_free

    def python_s(self) -> float:
        """The seconds that the model's Python code takes in the whole call."""
        return sum(step.python_s for step in self.steps) + sum(self.final_python_lines.values())

    def storages_of(self, values: Collection[Value]) -> set[int]:
        return {self.meta[value].storage for value in values}

    def written_storages(self) -> set[int]:
        """The storages that any step changes in place."""
        return set[int]().union(*self.writes.values())

    def only_reader(self, value: Value) -> Step | None:
        """The step that reads the value, if no other step does and the model neither returns nor keeps the value."""
        readers = self.readers[value]
        is_used_otherwise = value in self.outputs or value in self.used_outside
        return readers[0] if len(readers) == 1 and not is_used_otherwise else None

    def is_read_after(self, step: Step, storage: int) -> bool:
        """Whether a later step reads the storage, or the call returns a tensor in it."""
        later_steps = self.steps[self.position[step] + 1 :]
        later_inputs = [value for later in later_steps for value in later.inputs]
        return storage in self.storages_of([*later_inputs, *self.outputs])

    def run(self, inputs: Sequence[Tensor], run_step: Callable[..., list[Tensor]] = Step.run) -> list[Tensor]:
        """Run each step with `run_step`. A tensor is freed after its last use, as it would be in the model."""
        alive = dict(zip(self.inputs, inputs, strict=True))

        def tensor_of(value: Value) -> Tensor:
            return alive[value] if value.captured is None else value.captured

        for step, to_free in zip(self.steps, self._values_to_free, strict=True):
            alive.update(zip(step.outputs, run_step(step, tensor_of), strict=True))
            for value in to_free:
                alive.pop(value, None)
        return list(map(tensor_of, self.outputs))

    def observe(self, now: Callable[[], float] = time.perf_counter) -> "Trace":
        """Run the example, to fill in `meta`, `writes` and `seconds`. Returns this trace."""
        inputs = [tensor.clone() for tensor in self.example]
        unused_numbers = count()
        storage_numbers = WeakKeyDictionary[torch.UntypedStorage, int]()

        def store_meta(value: Value, tensor: Tensor) -> None:
            storage = storage_numbers.setdefault(tensor.untyped_storage(), next(unused_numbers))
            offset = int(tensor.storage_offset())
            self.meta[value] = TensorMeta(tensor.shape, tensor.stride(), offset, tensor.dtype, tensor.device, storage)

        def run_and_observe(step: Step, tensor_of: Callable[[Value], Tensor]) -> list[Tensor]:
            # torch increments a tensor's version counter at every in-place write.
            versions = {value: tensor_of(value)._version for value in step.inputs}
            start = now()
            outputs = step.run(tensor_of)
            self.seconds[step] = min(now() - start, self.seconds.get(step, math.inf))
            for value in versions:
                store_meta(value, tensor_of(value))
            for value, tensor in zip(step.outputs, outputs, strict=True):
                store_meta(value, tensor)
            changed = [value for value, version in versions.items() if tensor_of(value)._version != version]
            self.writes[step] = self.storages_of(changed)
            return outputs

        for value, tensor in zip(self.inputs, inputs, strict=True):
            store_meta(value, tensor)
        for value in self.outputs:
            if value.captured is not None:
                store_meta(value, value.captured)
        self.run(inputs, run_and_observe)
        return self

    def tensors_of(self, wanted: Collection[Value], *, copies: bool = False) -> dict[Value, Tensor]:
        """Run the example, and return the tensors of the `wanted` values.

        They include later in-place writes, unless `copies` asks for each tensor as its step returned it.
        """
        tensors: dict[Value, Tensor] = {}

        def run_and_keep(step: Step, tensor_of: Callable[[Value], Tensor]) -> list[Tensor]:
            outputs = step.run(tensor_of)
            for value, tensor in zip(step.outputs, outputs, strict=True):
                if value in wanted:
                    tensors[value] = tensor.clone() if copies else tensor
            return outputs

        self.run([tensor.clone() for tensor in self.example], run_and_keep)
        return tensors

    def is_filled_later(self, value: Value) -> bool:
        """Whether a later step assigns to a part of the value's tensor."""
        later_steps = self.steps[self.position[self.producer[value]] + 1 :]
        return any(step.name == "setitem" and self.meta[value].storage in self.writes[step] for step in later_steps)

    def edited(self, replacements: Replacements) -> "Trace":
        """The trace with some steps replaced, and without the steps that only the replaced ones needed."""
        steps = [new for step in self.steps for new in replacements.get(step, [step])]
        unpruned = replace(self, steps=steps, meta={}, writes={}, seconds={}).observe()
        # The model may compute results that it never uses. The advised edit would leave those steps in the user's
        # code, so they stay here too, or their time would count as a gain.
        unused_before = set(self.steps) - set(self._needed_steps())
        kept = set(unpruned._needed_steps(unused_before))
        return replace(unpruned, steps=[step for step in steps if step in kept])

    def _needed_steps(self, always_kept: Collection[Step] = ()) -> Iterator[Step]:
        """From last to first, the steps that give a needed value or write to a needed storage.

        The call's outputs and its captured tensors are needed, and so are the inputs of every needed step.
        """
        values = set(self.outputs)
        storages = {meta.storage for value, meta in self.meta.items() if value in values or value.captured is not None}
        for step in reversed(self.steps):
            if step in always_kept or not values.isdisjoint(step.outputs) or not storages.isdisjoint(self.writes[step]):
                values.update(step.inputs)
                storages.update(self.storages_of(step.inputs))
                yield step
