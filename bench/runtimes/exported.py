"""What the runtimes that run an exported model share: checking the export, quantising it, and calling it.

An export is a case's model as an ONNX file. An entry `is_graph` if the user gave such a file as the model. `Footage`
names the user's videos, if there are any: int8 is calibrated on its `files`, and checked on its `other_files`. An
`Exported` holds the record's fields about the export.

A `Call` is a module with its arguments, and an `Example` holds the inputs and outputs of one call in plain torch.
A `Stream` is a model that takes one frame and a state. `folder` is always the folder of the exported files.
"""

import math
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

from framecost.bench.host.user_code import as_input_error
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
# An error is the largest difference from torch's output, as a share of the largest output value.
# A correct float32 export stays near 1e-6, and one whose error exceeds this limit is always wrong.
_MAX_FLOAT32_ERROR = 1e-3
# An error up to this is float32 rounding, and is always allowed.
_ROUNDING_ERROR = 2e-5
# With random weights the output hardly depends on the clip, so a wrong export could stay within `_MAX_FLOAT32_ERROR`.
# Its error must therefore also stay below this share of the amount by which another clip changes the output.
_MAX_SHARE_OF_CLIP_EFFECT = 0.1
# In a lower precision, an error of this size or more gets a note in the report.
_LARGE_ERROR = 0.25
# Without real footage, this many synthetic clips are used to calibrate int8 or to check a 16-bit model.
_SYNTHETIC_CLIPS = 4


@dataclass(frozen=True)
class Session:
    """A model that a runtime has loaded. `run` takes its inputs in order. `settings` has its threads and precision."""

    run: Callable[[Arrays], Arrays]
    settings: dict[str, Any]

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [torch.from_numpy(array) for array in self.run([tensor.contiguous().numpy() for tensor in inputs])]


class Loaded(nn.Module):
    """A module that runs a session, which it loads at first use. It returns the output tensors as a flat list."""

    def __init__(self, load: Callable[[], Session]) -> None:
        super().__init__()
        self._load = load

    @cached_property
    def session(self) -> Session:
        return self._load()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.session(tensors_in((args, kwargs)))


class LoadedStream(Loaded):
    """An exported stream's step, which takes a frame and a state, and returns its outputs and the next state.

    An ONNX graph always needs its state inputs. So the first step uses `initial_state`, which plain torch computed.
    """

    def __init__(self, load: Callable[[], Session], stream: Stream, initial_state: Any) -> None:
        super().__init__(load)
        # The record copies these two from the module. `method` says whether the model carries a state or recomputes a
        # window of frames, and `look_ahead` by how many frames its answer lags.
        self.method = stream.method
        self.look_ahead = stream.look_ahead
        self.initial_state = tensors_in(initial_state)

    def forward(self, frame: Tensor, state: Any = None) -> tuple[list[Tensor], list[Tensor]]:
        results = super().forward(frame, self.initial_state if state is None else state)
        output_count = len(results) - len(self.initial_state)
        return results[:output_count], results[output_count:]


def _error_on_examples(session: Session, examples: Sequence[Example]) -> float:
    return max(largest_error(example.outputs, session(example.inputs)) for example in examples)


def _stream_error(session: Session, plain: Call, clips: Sequence[Tensor]) -> float:
    """The worst error over a long stream. torch and the export each carry their own state, in which errors add up.

    `plain` is the stream's call in plain torch, whose arguments are a frame and a state.
    """
    stream = plain.module
    assert isinstance(stream, Stream)
    torch_state = plain.args[1]
    exported = LoadedStream(lambda: session, stream, map_tensors(Tensor.clone, torch_state))
    exported_state = None
    errors = []
    # `long_stream` repeats the clips' frames.
    for frame in long_stream(clips, stream):
        actual, exported_state = exported(frame, exported_state)
        expected, torch_state = stream(frame.clone(), torch_state)
        errors.append(largest_error(tensors_in(expected), actual))
    return max(errors)


def _error_on_clips(clips: Sequence[Tensor], session: Session, case: Case) -> float:
    """The session's worst error against the case's float32 model in plain torch."""
    # `as_exported` gives the case as it was exported: in torch and in float32.
    workload = build(as_exported(case))
    if case.mode == "stream":
        return _stream_error(session, workload.plain, clips)
    errors = []
    for clip in clips:
        # These are the model's calls in plain torch with this clip as their input.
        for call in calls_on(workload, clip):
            # torch runs on copies of the inputs, since a model may change them and the session needs them next.
            expected = tensors_in(call.on_copies()())
            errors.append(largest_error(expected, session(call.tensors())))
    return max(errors)


def _synthetic_clips(case: Case) -> list[Tensor]:
    # The seeds start at 2, since seed 1 gives the clip on which the float32 export is checked.
    return [other_clip(case, seed) for seed in range(2, 2 + _SYNTHETIC_CLIPS)]


def _describe_calibration(clip_count: int, footage: Footage, *, is_real: bool) -> str:
    """The phrase that a record stores in `calibrated_on`, such as "4 synthetic clips"."""
    kind = "real" if is_real else "synthetic"
    noun = "clips" if clip_count > 1 else "clip"
    source = f" from {len(footage.files)} of the videos" if is_real and footage.other_files else ""
    return f"{clip_count} {kind} {noun}{source}"


def _verify(session: Session, examples: list[list[Example]]) -> float:
    """Return a float32 export's error on another clip and on its reversal. Raises if that is more than rounding.

    `examples` has torch's inputs and outputs for three clips: the one that was exported with, and those two.
    """
    # Each clip has an example for each of its calls: one for a whole clip, or one for each frame of a stream.
    on_export_clip, on_other_clip, on_reversed_clip = examples
    allowed = _MAX_FLOAT32_ERROR
    for compared in (on_export_clip, on_reversed_clip):
        clip_effect = largest_error(on_other_clip[-1].outputs, compared[-1].outputs)
        # An effect as small as rounding is ignored. A reversed clip has none on a model that ignores frame order.
        if clip_effect > _ROUNDING_ERROR:
            allowed = min(allowed, max(_ROUNDING_ERROR, _MAX_SHARE_OF_CLIP_EFFECT * clip_effect))
    errors = {
        "another clip": _error_on_examples(session, on_other_clip),
        "a reversed clip": _error_on_examples(session, on_reversed_clip),
    }
    for clip, error in errors.items():
        if not error <= allowed:
            raise ExportFailed(
                f"Its export is wrong, and was not timed: on {clip}, it differs from plain torch by {error:.2g} of the "
                f"largest output, where {allowed:.1g} is allowed. Look for writes through views, random numbers, or "
                "values that leave torch."
            )
    return max(errors.values())


def needs_quantising(case: Case) -> bool:
    """Whether the case asks for int8, and its model is not already quantised."""
    return case.dtype == "int8" and not lookup(case.model).is_quantised


class ExportRuntime(Runtime):
    """Runs the ONNX file of a case, on the CPU."""

    # The seconds that preparing a case usually takes. --dry-run uses this to estimate the length of a run.
    typical_preparation_s = 15
    # The runtime's name in messages.
    title: str
    # The values of --dtype that the runtime supports.
    dtypes: tuple[str, ...]
    # The suffix of the file that `quantise` writes.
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
        """Raise UnsupportedError if this runtime cannot run the case."""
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
        """The file that the case runs: its int8 model or its export in `folder`, or the user's own ONNX file."""
        # `stem_of` makes a file name without a suffix, from the model's name and a digest of the case.
        if needs_quantising(case):
            return folder / f"{stem_of(case)}.int8-{case.runtime}{self.quantised_suffix}"
        return expand_home(case.model) if lookup(case.model).is_graph else folder / f"{stem_of(case)}.onnx"

    def _quantise_once(self, case: Case, folder: Path, target: Path, clips: Sequence[Tensor]) -> None:
        """Write the int8 model to `target`, calibrated on `clips`, unless that file exists."""
        # Cases that differ only in their threads share one int8 file, and their workers may get here at the same time.
        with (
            FileLock(f"{target}.lock"),
            as_input_error(f"{self.title} could not quantise it", advice="Use `--dtype float32`."),
        ):
            if not target.exists():
                inputs = calibration_inputs(build(as_exported(case)), clips)
                source = self.file_of(case.but(dtype="float32"), folder)
                self.quantise(source, target, [[tensor.numpy() for tensor in batch] for batch in inputs])

    def calibrated_on(self, case: Case, folder: Path, footage: Footage) -> Loaded:
        """Make a second int8 model of a checked case, calibrated on `footage`.

        An evaluation uses this model for the videos that calibrated the first one, so that no model is scored on
        the videos that it was calibrated on.
        """
        clips = footage.calibration_clips(case) if footage.files and footage.other_files else []
        if not clips:
            raise UnsupportedError("int8 is calibrated on other videos than the one that it scores. Give two or more.")
        target = self.file_of(case, folder).with_suffix(f".other{self.quantised_suffix}")
        self._quantise_once(case, folder, target, clips)
        return Loaded(partial(self.load, target, case.threads, case.dtype))

    def check(self, case: Case, folder: Path, footage: Footage) -> Exported:
        """Check the case's float32 export against plain torch. For a lower precision, also measure that model's error.

        For int8, this writes the quantised file.
        """
        file = self.file_of(case, folder)
        # A model that the user gave as an ONNX file has no torch model to be compared with.
        has_torch_model = not lookup(case.model).is_graph
        result = Exported(exported_file=file.name)
        with torch.no_grad(), as_input_error(f"{self.title} could not run it", advice="Use another --runtime."):
            session = self.load(self.file_of(case.but(dtype="float32"), folder), case.threads, "float32")
            error = _verify(session, examples_of(case, folder)) if has_torch_model else None
            del session
            if needs_quantising(case):
                real_clips = footage.calibration_clips(case)
                clips = real_clips if real_clips else _synthetic_clips(case)
                self._quantise_once(case, folder, file, clips)
                calibration = _describe_calibration(len(clips), footage, is_real=bool(real_clips))
                # A model that is calibrated on synthetic clips takes the right time, but its outputs mean nothing.
                # So neither its file nor its error is reported.
                if not real_clips:
                    return Exported(calibrated_on=calibration)
                result = result.but(calibrated_on=calibration)
            if case.dtype != "float32" and has_torch_model:
                clips = footage.checking_clips(case)
                # int8's ranges were calibrated on real footage, so synthetic clips can check only the other dtypes.
                if not clips and case.dtype != "int8":
                    clips = _synthetic_clips(case)
                error = _error_on_clips(clips, self.load(file, case.threads, case.dtype), case) if clips else None
        if error is not None and not error < _LARGE_ERROR:
            result = result.but(
                notes=[f"In {case.dtype} its output is off by {error:.0%}. framecost evaluate shows what that costs."]
            )
        is_finite = error is not None and math.isfinite(error)
        return result.but(output_error=error if is_finite else None)

    def prepare(self, call: Call, purpose: Purpose) -> Prepared:
        """Make a call of the case's checked export. The file is loaded at first use, so its memory can be metered.

        `call` is the same call in plain torch, and `purpose` holds the case and the folder of exports. The result's
        `load` is a function that loads the file at once, and returns the runtime's settings for the record.
        """
        case = purpose.case
        folder = purpose.exports
        assert folder is not None
        self.import_library()
        load = partial(self.load, self.file_of(case, folder), case.threads, case.dtype)
        # A stream's arguments are a frame and its state.
        module = LoadedStream(load, call.module, call.args[1]) if isinstance(call.module, Stream) else Loaded(load)
        return Prepared(Call(module, call.args, call.kwargs), load=lambda: module.session.settings)
