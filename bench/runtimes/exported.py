"""What the runtimes that run an exported model share: checking the export, quantising it, and calling it."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from numpy.typing import NDArray
from torch import Tensor, nn

from framecost.bench.host.user_code import blaming
from framecost.bench.optimizations import Prepared, Purpose
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Exported
from framecost.bench.runtimes import Runtime
from framecost.bench.workload.build import build
from framecost.bench.workload.call import Call, map_tensors, tensors_in
from framecost.bench.workload.export import (
    Example,
    ExportFailed,
    as_exported,
    calibration_inputs,
    calls_on,
    examples_of,
    long_stream,
    other_clip,
    stem_of,
)
from framecost.bench.workload.footage import Footage
from framecost.bench.workload.outputs import largest_error
from framecost.errors import UnsupportedError
from framecost.home import expand_home
from framecost.models.modes import Stream
from framecost.models.registry import lookup

Arrays = Sequence[NDArray[Any]]
# Shares of the largest output. Correct exports stay near 1e-6.
_WRONG, _ROUNDING, _LARGE_ERROR = 1e-3, 2e-5, 0.25
# With random weights an output hardly moves, so an error is also set against what another clip changes.
_SHARE_OF_A_CHANGE = 0.1
_SYNTHETIC_CLIPS = 4


@dataclass(frozen=True)
class Session:
    """A loaded model. It `run`s on its inputs in order, and its `settings` are those that the runtime confirms."""

    run: Callable[[Arrays], Arrays]
    settings: dict[str, Any]

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [torch.from_numpy(array) for array in self.run([tensor.contiguous().numpy() for tensor in inputs])]


class Loaded(nn.Module):
    """A session in the place of the module that was exported. It returns that module's tensors as a list."""

    def __init__(self, load: Callable[[], Session]) -> None:
        super().__init__()
        self._load = load

    @cached_property
    def session(self) -> Session:
        return self._load()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.session(tensors_in((args, kwargs)))


class LoadedStream(Loaded):
    """A stream's step. A graph has no step without a state, so it starts from one that plain torch left."""

    def __init__(self, load: Callable[[], Session], stream: Stream, start: Any) -> None:
        super().__init__(load)
        self.method, self.look_ahead, self.start = stream.method, stream.look_ahead, tensors_in(start)

    def forward(self, frame: Tensor, state: Any = None) -> tuple[list[Tensor], list[Tensor]]:
        results = super().forward(frame, self.start if state is None else state)
        outputs = len(results) - len(self.start)
        return results[:outputs], results[outputs:]


def _error(session: Session, examples: Sequence[Example]) -> float:
    return max(largest_error(each.outputs, session(each.inputs)) for each in examples)


def _stream_error(session: Session, plain: Call, clips: Sequence[Tensor]) -> float:
    """The worst error of a long stream. Each side carries its own state, in which errors add up."""
    stream, state = plain.module, plain.args[1]
    assert isinstance(stream, Stream)
    exported, own_state = LoadedStream(lambda: session, stream, map_tensors(Tensor.clone, state)), None
    errors = []
    for frame in long_stream(clips, stream):
        got, own_state = exported(frame, own_state)
        expected, state = stream(frame.clone(), state)
        errors.append(largest_error(tensors_in(expected), got))
    return max(errors)


def _error_on(clips: Sequence[Tensor], session: Session, case: Case) -> float:
    workload = build(as_exported(case))
    if case.mode == "stream":
        return _stream_error(session, workload.plain, clips)
    calls = (call for clip in clips for call in calls_on(workload, clip))
    return max(largest_error(tensors_in(c.on_copies()()), session(c.tensors())) for c in calls)


def _synthetic_clips(case: Case) -> list[Tensor]:
    return [other_clip(case, seed) for seed in range(2, 2 + _SYNTHETIC_CLIPS)]


def _verify(session: Session, groups: list[list[Example]]) -> float:
    """Return a float32 export's error on another clip and on its reversal. Raises if that is more than rounding."""
    own, other, backwards = groups
    changes = (largest_error(other[-1].outputs, group[-1].outputs) for group in (own, backwards))
    allowed = min([_WRONG, *(max(_ROUNDING, _SHARE_OF_A_CHANGE * each) for each in changes if each > _ROUNDING)])
    errors = {"another clip": _error(session, other), "a reversed clip": _error(session, backwards)}
    for clip, error in errors.items():
        if not error <= allowed:
            raise ExportFailed(
                f"Its export is wrong, and was not timed: on {clip}, it differs from plain torch by {error:.2g} of the "
                f"largest output, where {allowed:.1g} is allowed. Look for writes through views, random numbers, or "
                "values that leave torch."
            )
    return max(errors.values())


def needs_quantising(case: Case) -> bool:
    return case.dtype == "int8" and not lookup(case.model).is_quantised


class ExportRuntime(Runtime):
    """Runs the ONNX file of a case, on the CPU."""

    typical_preparation_s = 15
    title: str
    dtypes: tuple[str, ...]
    quantised_suffix: str

    @abstractmethod
    def import_library(self) -> Any:
        """Import the runtime, with its telemetry off."""

    @abstractmethod
    def load(self, file: Path, threads: int, dtype: str) -> Session:
        """Load a model with exactly these threads and this precision, or refuse."""

    @abstractmethod
    def quantise(self, source: Path, target: Path, batches: Sequence[Arrays]) -> None:
        """Write an int8 model with the runtime's own static quantiser, calibrated on the batches."""

    def require(self, case: Case) -> None:
        if case.device != "cpu":
            raise UnsupportedError(f"framecost runs {self.title} on the CPU alone. Add `--device cpu`.")
        if case.dtype not in self.dtypes:
            raise UnsupportedError(
                f"{self.title} has no {case.dtype} on the CPU. Use `--dtype {'` or `--dtype '.join(self.dtypes)}`."
            )
        if case.mode == "train":
            raise UnsupportedError(f"{self.title} runs inference. Use `--runtime torch` with `--mode train`.")
        if case.mode == "stream" and lookup(case.model).is_graph:
            raise UnsupportedError("An ONNX file is timed call by call. Use `--mode inference`.")

    def file_of(self, case: Case, folder: Path) -> Path:
        if needs_quantising(case):
            return folder / f"{stem_of(case)}.int8-{case.runtime}{self.quantised_suffix}"
        return expand_home(case.model) if lookup(case.model).is_graph else folder / f"{stem_of(case)}.onnx"

    def _quantise_once(self, case: Case, folder: Path, target: Path, clips: Sequence[Tensor]) -> None:
        # Cases that differ only in their threads are checked side by side.
        with FileLock(f"{target}.lock"), blaming(f"{self.title} could not quantise it", "Use `--dtype float32`."):
            if not target.exists():
                inputs = calibration_inputs(build(as_exported(case)), clips)
                source = self.file_of(case.but(dtype="float32"), folder)
                self.quantise(source, target, [[tensor.numpy() for tensor in each] for each in inputs])

    def calibrated_on(self, case: Case, folder: Path, footage: Footage) -> Loaded:
        """Make a second int8 model, calibrated on other footage, for a case whose files have been checked."""
        if not (footage.other_files and footage.files and (clips := footage.calibration_clips(case))):
            raise UnsupportedError("int8 is calibrated on other videos than the one that it scores. Give two or more.")
        target = self.file_of(case, folder).with_suffix(f".other{self.quantised_suffix}")
        self._quantise_once(case, folder, target, clips)
        return Loaded(partial(self.load, target, case.threads, case.dtype))

    def check(self, case: Case, folder: Path, footage: Footage) -> Exported:
        """Check the case's export against plain torch, and make and try its form in any lower precision."""
        file, is_graph = self.file_of(case, folder), lookup(case.model).is_graph
        found = Exported(exported_file=file.name)
        with torch.no_grad(), blaming(f"{self.title} could not run it", "Use another --runtime."):
            session = self.load(self.file_of(case.but(dtype="float32"), folder), case.threads, "float32")
            error = None if is_graph else _verify(session, examples_of(case, folder))
            del session
            if needs_quantising(case):
                real = footage.calibration_clips(case)
                self._quantise_once(case, folder, file, clips := real or _synthetic_clips(case))
                kind = f"{len(clips)} {'real' if real else 'synthetic'} clip{'s' if len(clips) > 1 else ''}"
                kind += f" from {len(footage.files)} of the videos" if real and footage.other_files else ""
                # Ranges from synthetic clips will do for a time, and for nothing else.
                if not real:
                    return Exported(calibrated_on=kind)
                found = found.but(calibrated_on=kind)
            if case.dtype != "float32" and not is_graph:
                clips = footage.checking_clips(case) or ([] if case.dtype == "int8" else _synthetic_clips(case))
                error = _error_on(clips, self.load(file, case.threads, case.dtype), case) if clips else None
        if error is not None and not error < _LARGE_ERROR:
            found = found.but(
                notes=[f"In {case.dtype} its output is off by {error:.0%}. framecost evaluate shows what that costs."]
            )
        return found.but(output_error=error if error is None or error < float("inf") else None)

    def prepare(self, call: Call, purpose: Purpose) -> Prepared:
        """Make a call of the case's checked export. The file is loaded late, so that its memory can be metered."""
        case, folder = purpose.case, purpose.exports
        assert folder is not None
        self.import_library()
        load = partial(self.load, self.file_of(case, folder), case.threads, case.dtype)
        module = LoadedStream(load, call.module, call.args[1]) if isinstance(call.module, Stream) else Loaded(load)
        return Prepared(Call(module, call.args, call.kwargs), load=lambda: module.session.settings)
