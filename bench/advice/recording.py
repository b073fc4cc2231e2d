"""Record a call as a trace, in which each step knows its place in the model's code."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import count
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from framecost.bench.advice.trace import AttentionLayer, Frame, Step, Trace, Value, substitute
from framecost.bench.host.user_code import is_users, package_folder
from framecost.bench.workload.call import Call, tensors_in
from framecost.bench.workload.holdings import uncompiled
from framecost.bench.workload.torch_patches import replacing_forwards, replacing_from_numpy, replacing_module_init

# The line that built each layer.
_built_at: WeakIdKeyDictionary = WeakIdKeyDictionary()
_NO_PART_OF_A_MODEL = ("torch.", "einops.", "framecost.bench.", "importlib.", "contextlib.", "functools.")


@cache
def _is_users(file: str) -> bool:
    return is_users(Path(file))


@cache
def shown_file(file: str) -> str:
    """A file as a place names it: from the working folder, or in a library from its package. Never a whole path."""
    path = Path(file)
    if "site-packages" in path.parts:
        return Path(*path.parts[path.parts.index("site-packages") + 1 :]).as_posix()
    folders = (Path.cwd(),) if _is_users(file) else (package_folder().parent,)
    return next((path.relative_to(each).as_posix() for each in folders if path.is_relative_to(each)), path.name)


def _models_frames(frame: FrameType | None) -> list[FrameType]:
    """The model's own running functions, from the outermost."""
    found = []
    while frame and frame.f_code not in (record.__code__, noting_where_layers_are_built.__code__):
        name = f"{frame.f_globals.get('__name__')}."
        if name == "framecost.bench.workload.build.":
            break
        if not name.startswith(_NO_PART_OF_A_MODEL):
            found.append(frame)
        frame = frame.f_back
    return found[::-1]


def place_in(stack: Sequence[Frame]) -> str:
    """The innermost line of the user's code, or of a library's if the user has none running."""
    own = [frame for frame in stack if _is_users(frame.file)] or stack
    return f"{shown_file(own[-1].file)}:{own[-1].line}" if own else ""


@contextmanager
def noting_where_layers_are_built() -> Iterator[None]:
    start = nn.Module.__init__

    def noted(layer: nn.Module, *args: Any, **kwargs: Any) -> None:
        start(layer, *args, **kwargs)
        frames = _models_frames(sys._getframe(1))[-1:]
        _built_at[layer] = [Frame(each.f_code.co_filename, each.f_lineno, "", 0) for each in frames]

    with replacing_module_init(noted):
        yield


class _Recorder(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Tensor], device: str) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self._device, self._values = device, WeakIdKeyDictionary()
        self._serials, self._frames = count(), list[tuple[FrameType, int]]()
        # Each running layer, with the number of the model's functions that were running when it was called.
        self.layers: list[tuple[nn.Module, int]] = []
        self.inputs = [self._made(tensor) for tensor in inputs]
        self._since = time.perf_counter()

    def _made(self, tensor: Tensor) -> Value:
        value = self._values[tensor] = Value()
        return value

    def value_of(self, tensor: Tensor) -> Value:
        value: Value = self._values.setdefault(tensor, Value(held=tensor))
        return value

    def _stack(self) -> tuple[Frame, ...]:
        serials = dict(self._frames)
        frames = _models_frames(sys._getframe(1))
        self._frames = [(frame, serials[frame] if frame in serials else next(self._serials)) for frame in frames]
        return tuple(Frame(f.f_code.co_filename, f.f_lineno, f.f_code.co_qualname, n) for f, n in self._frames)

    def _places(self, stack: Sequence[Frame]) -> tuple[str, str | None]:
        """A step's place, and the line that built its layer. In a Sequential, only that line tells the layers apart."""
        place = place_in(stack)
        own = [layer for layer, depth in self.layers if depth == len(stack)]
        built = _built_at.get(own[-1]) if own else None
        if not built or (not _is_users(built[0].file) and any(_is_users(frame.file) for frame in stack)):
            return place, None
        return place_in(built) if len(own) > 1 or not place else place, place_in(built)

    def enter(self, layer: nn.Module, args: Any) -> None:
        start = time.perf_counter()
        self.layers.append((layer, len(_models_frames(sys._getframe(1)))))
        self._since += time.perf_counter() - start

    def leave(self, *_: Any) -> None:
        self.layers.pop()

    def note(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        python_s = time.perf_counter() - self._since
        result = function(*args, **kwargs)
        outputs = tensors_in(result)
        if outputs or getattr(function, "__name__", "") == "__setitem__":
            stack, is_cast = self._stack(), torch.is_autocast_enabled(self._device)
            given, named = substitute((args, kwargs), Tensor, self.value_of)
            autocast = (self._device, torch.get_autocast_dtype(self._device)) if is_cast else None
            made = tuple(map(self._made, outputs))
            self.steps.append(Step(function, given, named, made, *self._places(stack), stack, python_s, autocast))
            python_s = 0
        self._since = time.perf_counter() - python_s
        return result

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return self.note(func, *args, **(kwargs or {}))


@contextmanager
def _keeping_attention_layers_whole(recorder: _Recorder) -> Iterator[None]:
    def whole(forward: Callable[..., Any]) -> Callable[..., Any]:
        def noted(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
            is_torchs = all(type(part).__module__.startswith("torch.nn.") for part in layer.modules())
            if not (is_torchs and torch._C._is_torch_function_mode_enabled()):
                return forward(layer, *args, **kwargs)
            with torch._C.DisableTorchFunction():
                return recorder.note(AttentionLayer(layer, forward), *args, **kwargs)

        return noted

    kinds = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
    with replacing_forwards({kind: whole(kind.forward) for kind in kinds}):
        yield


def record(call: Call, device: str) -> tuple[Trace, list[Tensor]]:
    """Make the call on copies of its inputs, and return its trace and its outputs."""
    copy = call.on_copies()
    recorder = _Recorder(copy.tensors(), device)
    with (
        uncompiled(),
        nn.modules.module.register_module_forward_pre_hook(recorder.enter),
        nn.modules.module.register_module_forward_hook(recorder.leave, always_call=True),
        # A table that NumPy builds comes in through this function.
        replacing_from_numpy(partial(recorder.note, torch.from_numpy)),
        _keeping_attention_layers_whole(recorder),
        recorder,
    ):
        outputs = tensors_in(copy())
    return Trace(recorder.steps, recorder.inputs, list(map(recorder.value_of, outputs)), call.tensors()), outputs
