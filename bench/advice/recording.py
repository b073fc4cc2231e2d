"""Record a call as a trace, in which each step knows its location (FILE:LINE) in the model's code.

A `Value` stands for one tensor of the trace. In this file a "frame" is a frame of Python's call stack, and never one of
a video. A frame's invocation number tells one call of its function from the next. A step's
`python_s` is the time of the model's Python code just before it, and `python_lines` divides that time by FILE:LINE.
"""

import sys
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import count
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from framecost.bench.advice.python_clock import PythonClock
from framecost.bench.advice.trace import AttentionLayer, StackFrame, Step, Trace, Value, substitute
from framecost.bench.host.source_files import LIBRARY_PREFIXES, short_path
from framecost.bench.host.user_code import is_users_file
from framecost.bench.workload.call import Call, tensors_in
from framecost.bench.workload.holdings import uncompiled
from framecost.bench.workload.torch_patches import replacing_forwards, replacing_from_numpy, replacing_module_init

# This maps each layer to a list of the one stack frame that built it. The list is empty if no model code was running.
_built_at: WeakIdKeyDictionary = WeakIdKeyDictionary()
# These functions hand a tensor's numbers to code outside torch.
_LEAVING_TORCH = ("numpy", "tolist", "item", "__array__")


def _model_frames(frame: FrameType | None) -> list[FrameType]:
    """The stack frames of the model's code, from the outermost down to `frame`.

    The walk up the stack ends at the function of the harness that called or built the model.
    """
    frames = []
    while frame and frame.f_code not in (_record_with.__code__, noting_where_layers_are_built.__code__):
        module_prefix = f"{frame.f_globals.get('__name__')}."
        if module_prefix == "framecost.bench.workload.build.":
            break
        if not module_prefix.startswith(LIBRARY_PREFIXES):
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def location_in(stack: Sequence[StackFrame]) -> str:
    """The innermost line of the user's code in a stack, or the innermost line of all if none is the user's."""
    if not stack:
        return ""
    user_frames = [frame for frame in stack if is_users_file(frame.file)]
    innermost = user_frames[-1] if user_frames else stack[-1]
    return f"{short_path(innermost.file)}:{innermost.line}"


def _followed_line(frame: FrameType) -> str | None:
    """The frame's FILE:LINE if its code is the user's, or a model of ours. A library's time goes to its caller."""
    file = frame.f_code.co_filename
    module = f"{frame.f_globals.get('__name__')}."
    if module.startswith(LIBRARY_PREFIXES) or not (module.startswith("framecost.models.") or is_users_file(file)):
        return None
    return f"{short_path(file)}:{frame.f_lineno}"


@contextmanager
def noting_where_layers_are_built() -> Iterator[None]:
    """Remember the line that builds each layer inside this block, for the locations in a later recording."""
    original_init = nn.Module.__init__

    def init_and_note(layer: nn.Module, *args: Any, **kwargs: Any) -> None:
        original_init(layer, *args, **kwargs)
        innermost = _model_frames(sys._getframe(1))[-1:]
        _built_at[layer] = [
            StackFrame(file=frame.f_code.co_filename, line=frame.f_lineno, function="", invocation=0)
            for frame in innermost
        ]

    with replacing_module_init(init_and_note):
        yield


def _builder_of(tensor: Tensor) -> Callable[[], Tensor]:
    """A function that stands for the code which built a tensor unseen, and returns the numbers that it has now."""
    numbers = tensor.clone()

    def built_outside_torch() -> Tensor:
        return numbers.clone()

    return built_outside_torch


class _Recorder(TorchFunctionMode):
    """Intercepts every torch function that runs inside its `with` block, and adds it to `steps`.

    `older_tensors` are those that the model's previous call used, if that call was recorded.
    """

    def __init__(self, device: str, older_tensors: Container[Tensor] | None = None) -> None:
        super().__init__()
        self.steps: list[Step] = []
        # The values whose numbers the model hands to code outside torch.
        self.used_outside: set[Value] = set()
        # The clock is stopped during torch's functions, and during the recorder's own work.
        self.clock = PythonClock()
        self._older_tensors = older_tensors
        self._device = device
        # The value that now stands for each live tensor.
        self.values = WeakIdKeyDictionary()
        self._unused_invocations = count()
        # The model's stack frames at the last step, each with its invocation number.
        self._invocations: dict[FrameType, int] = {}
        # Each running layer, with the depth of the model's stack when the layer was called.
        self._running_layers: list[tuple[nn.Module, int]] = []

    def new_value(self, tensor: Tensor) -> Value:
        value = Value()
        self.values[tensor] = value
        return value

    def value_of(self, tensor: Tensor) -> Value:
        """The tensor's value. An unseen tensor, such as a weight, gets a new one that holds it in `captured`."""
        value: Value = self.values.setdefault(tensor, Value(captured=tensor))
        return value

    def _stack(self) -> tuple[StackFrame, ...]:
        """The model's current stack. A function that was running at the last step keeps its invocation number."""
        previous = self._invocations
        self._invocations = {}
        stack = []
        for frame in _model_frames(sys._getframe(1)):
            invocation = previous[frame] if frame in previous else next(self._unused_invocations)
            self._invocations[frame] = invocation
            stack.append(StackFrame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_qualname, invocation))
        return tuple(stack)

    def _locations(self, stack: Sequence[StackFrame]) -> tuple[str, str | None]:
        """Return a step's location, and the line that built the step's layer."""
        called_at = location_in(stack)
        # These layers were entered from the innermost frame of the model's code, so their own code is a library's.
        library_layers = [layer for layer, depth in self._running_layers if depth == len(stack)]
        built = _built_at.get(library_layers[-1]) if library_layers else None
        if not built:
            return called_at, None
        # A line of the user's code is more useful than the line at which a library built the layer.
        if not is_users_file(built[0].file) and any(is_users_file(frame.file) for frame in stack):
            return called_at, None
        built_at = location_in(built)
        # All the layers of a container such as nn.Sequential are called from one line. So a step in such a layer is
        # located at the line that built the layer.
        is_in_container = len(library_layers) > 1
        if is_in_container or not called_at:
            return built_at, built_at
        return called_at, built_at

    def enter_layer(self, layer: nn.Module, args: Any) -> None:
        was_running = self.clock.stop()
        self._running_layers.append((layer, len(_model_frames(sys._getframe(1)))))
        if was_running:
            self.clock.start()

    def leave_layer(self, *_: Any) -> None:
        self._running_layers.pop()

    def _add_step(self, function: Callable[..., Any], args: Any, kwargs: Any, outputs: Sequence[Tensor]) -> None:
        stack = self._stack()
        location, layer_location = self._locations(stack)
        autocast = None
        if torch.is_autocast_enabled(self._device):
            autocast = (self._device, torch.get_autocast_dtype(self._device))
        # An in-place function returns its input, so the inputs are looked up before the outputs get new values.
        step_args, step_kwargs = substitute((args, kwargs), Tensor, self.value_of)
        values = tuple(map(self.new_value, outputs))
        # `take` gives each line's seconds since the previous step, and clears them.
        python_lines = self.clock.take()
        python_s = sum(python_lines.values())
        self.steps.append(
            Step(
                function=function,
                args=step_args,
                kwargs=step_kwargs,
                outputs=values,
                location=location,
                layer_location=layer_location,
                stack=stack,
                python_s=python_s,
                autocast=autocast,
                python_lines=python_lines,
            )
        )

    def _add_steps_for_new_tensors(self, tensors: Sequence[Tensor]) -> None:
        """Give a step to each tensor that this call built unseen, as by `torch.FloatTensor(array)`."""
        for tensor in tensors:
            if tensor in self.values:
                continue
            if self._older_tensors is None or tensor in self._older_tensors:
                self.value_of(tensor)
            else:
                self._add_step(_builder_of(tensor), args=(), kwargs={}, outputs=[tensor])

    def run_and_record(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a torch function. It becomes a step if it returns a tensor or assigns to a part of one."""
        self.clock.stop()
        name = getattr(function, "__name__", "")
        inputs = tensors_in((args, kwargs))
        with torch._C.DisableTorchFunction():
            self._add_steps_for_new_tensors(inputs)
        if name in _LEAVING_TORCH:
            self.used_outside.update(map(self.value_of, inputs))
            # No step holds this function's time. On a GPU that time is a wait for earlier steps, which have their own.
            if self._device == "cpu":
                self.clock.start()
        try:
            result = function(*args, **kwargs)
            outputs = tensors_in(result)
            if outputs or name == "__setitem__":
                self._add_step(function, args, kwargs, outputs)
            return result
        finally:
            # The clock may be running already, and stopping it first keeps the time that it has counted.
            self.clock.stop()
            self.clock.start()

    def live_values(self) -> set[Value]:
        """The values whose tensors outlive the call."""
        # A stack frame keeps its local variables alive.
        self._invocations = {}
        return set(self.values.values())

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return self.run_and_record(func, *args, **({} if kwargs is None else kwargs))


@contextmanager
def _keeping_attention_layers_whole(recorder: _Recorder) -> Iterator[None]:
    """Record each of torch's attention layers as one step.

    Such a layer would skip its fused kernel if the torch functions inside it were intercepted.
    """

    def as_one_step(forward: Callable[..., Any]) -> Callable[..., Any]:
        def recorded_forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
            has_only_torch_layers = all(type(part).__module__.startswith("torch.nn.") for part in layer.modules())
            # Interception is off inside an outer attention layer, which is already being recorded as one step.
            if not (has_only_torch_layers and torch._C._is_torch_function_mode_enabled()):
                return forward(layer, *args, **kwargs)
            with torch._C.DisableTorchFunction():
                return recorder.run_and_record(AttentionLayer(layer, forward), *args, **kwargs)

        return recorded_forward

    kinds = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
    with replacing_forwards({kind: as_one_step(kind.forward) for kind in kinds}):
        yield


def _record_with(recorder: _Recorder, call: Call, *, follows_lines: bool = False) -> tuple[Trace, list[Tensor]]:
    """Record the call once, on copies of its inputs. With `follows_lines`, Python's time is kept for each line."""
    copy = call.on_copies()
    inputs = list(map(recorder.new_value, copy.tensors()))
    with (
        # The functions inside a compiled module cannot be seen, so such modules run eagerly.
        uncompiled(),
        nn.modules.module.register_module_forward_pre_hook(recorder.enter_layer),
        nn.modules.module.register_module_forward_hook(recorder.leave_layer, always_call=True),
        # A table that NumPy builds comes in through torch.from_numpy, which a TorchFunctionMode does not see.
        replacing_from_numpy(partial(recorder.run_and_record, torch.from_numpy)),
        _keeping_attention_layers_whole(recorder),
        recorder.clock.following_lines(_followed_line) if follows_lines else nullcontext(),
        recorder,
    ):
        recorder.clock.start()
        outputs = tensors_in(copy())
        recorder.clock.stop()
    trace = Trace(
        recorder.steps,
        inputs,
        [recorder.value_of(tensor) for tensor in outputs],
        example=call.tensors(),
        model=call.module,
        used_outside=recorder.used_outside | recorder.live_values(),
        # This is the time of the Python code that follows the last step.
        final_python_lines=recorder.clock.take(),
    )
    return trace, outputs


def _scaled(seconds: Mapping[str, float], other: Mapping[str, float]) -> dict[str, float]:
    """Scale the lines' `seconds` down to the total of an `other` reading of the same code, if that is less."""
    total = sum(seconds.values())
    least = min(total, sum(other.values()))
    return {line: line_s * least / total for line, line_s in seconds.items() if line_s > 0}


def record(call: Call, device: str) -> tuple[Trace, list[Tensor]]:
    """Make the call on copies of its inputs, and return its trace and its outputs.

    The call is made three times. The first shows which tensors the model holds, and so which ones later calls build.
    The second times the Python code between the steps. The third follows that code line by line, which slows it, so
    the third only divides the time among the lines.
    """
    first = _Recorder(device)
    _record_with(first, call)
    second = _Recorder(device, first.values)
    timed, timed_outputs = _record_with(second, call)
    followed, outputs = _record_with(_Recorder(device, second.values), call, follows_lines=True)
    # If the two calls ran different steps, their times cannot be matched.
    if [step.name for step in followed.steps] != [step.name for step in timed.steps]:
        return timed, timed_outputs
    steps = []
    for step, timed_step in zip(followed.steps, timed.steps, strict=True):
        python_lines = _scaled(step.python_lines, timed_step.python_lines)
        steps.append(step.but(python_s=sum(python_lines.values()), python_lines=python_lines))
    final_lines = _scaled(followed.final_python_lines, timed.final_python_lines)
    return replace(followed, steps=steps, final_python_lines=final_lines), outputs
