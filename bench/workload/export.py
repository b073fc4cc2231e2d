"""Export a workload to ONNX, and keep what plain torch answers on other clips, to check the export against."""

import hashlib
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from framecost.bench.host.user_code import describe, is_out_of_memory
from framecost.bench.records.case import Case
from framecost.bench.records.files import OwnFiles, digest_of
from framecost.bench.records.measurement import Measurement
from framecost.bench.workload.build import Workload, build
from framecost.bench.workload.call import Call, Flat, map_tensors, tensors_in, with_noise
from framecost.bench.workload.clips import drifting_texture
from framecost.errors import InputError, UnsupportedError
from framecost.models.modes import Stream, set_training
from framecost.models.outside.onnx_file import OnnxFile, remove_notes

_STREAM_STEPS, _LONG_STREAM, _CALIBRATED_STEPS = 6, 300, 50


class ExportFailed(InputError):
    """The model could not be exported, or its export gives other answers."""


class Example(NamedTuple):
    """One call, as flat tensors. A stream's state comes last among both."""

    inputs: list[Tensor]
    outputs: list[Tensor]


def as_exported(case: Case) -> Case:
    """The case without what has no bearing on its ONNX file."""
    plain = Case(**{name: getattr(case, name) for name in Case.model_fields})
    return plain.but(runtime="torch", dtype="float32", threads=1, allocator="keep", fps=None, video=None)


def stem_of(case: Case) -> str:
    """The start of the names of a case's files."""
    digest = hashlib.sha256(as_exported(case).model_dump_json().encode()).hexdigest()[:8]
    name = re.sub(r"[^\w-]+", "-", Path(case.model).name).strip("-")[-60:]
    return f"{name}-{case.frames}x{case.size}{'-stream' if case.mode == 'stream' else ''}-{digest}"


def _flat(call: Call) -> list[Tensor]:
    return [tensor.detach().contiguous().clone() for tensor in call.tensors()]


def calls_on(workload: Workload, clip: Tensor) -> Iterator[Call]:
    """The calls that a clip leads to: one, or a stream's steps, each with the state that plain torch left."""
    if not isinstance(workload.module, Stream):
        has_clip = not workload.own_inputs or workload.own_inputs.clip_shape()
        call = workload.feed(clip) if has_clip else with_noise(workload.plain, seed=int(clip.abs().sum()))
        yield Call(call.module, call.args, {"flow": workload.estimator(*call.args)}) if workload.estimator else call
        return
    state = workload.plain.args[1]
    for frame in clip.unbind(2):
        call = Call(workload.module, (frame.contiguous(), state), {})
        yield call
        state = call.on_copies()()[1]


def long_stream(clips: Sequence[Tensor], stream: Stream) -> Iterator[Tensor]:
    """The clips' frames over and over, for as long as it takes a state to drift."""
    frames = (frame.contiguous() for clip in cycle(clips) for frame in clip.unbind(2))
    return islice(frames, _LONG_STREAM if stream.method == "state" else 2 * stream.frames)


def calibration_inputs(workload: Workload, clips: Sequence[Tensor]) -> list[list[Tensor]]:
    """List the inputs that calibrate int8. A stream's span a long run, as its state is slow to reach its range."""
    if not isinstance(workload.module, Stream):
        return [_flat(call) for clip in clips for call in calls_on(workload, clip)]
    whole = torch.stack(list(long_stream(clips, workload.module)), 2)
    steps = islice(calls_on(workload, whole), 0, None, 1 + whole.shape[2] // _CALIBRATED_STEPS)
    return list(map(_flat, steps))


def other_clip(case: Case, seed: int) -> Tensor:
    """A clip that is not the one that was exported with, and that looks different in reverse."""
    shape = case.but(frames=_STREAM_STEPS if case.mode == "stream" else case.frames).clip_shape()
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return drifting_texture(*shape, seed=seed) + 0.3 * noise + 0.5 * noise[:, :, :, :1, :1]


def _cause(error: BaseException) -> BaseException:
    """Find the first error, which the exporter wraps in pages of advice."""
    while error.__cause__:
        error = error.__cause__
    return error


def stream_names(step: Call) -> tuple[list[str], list[str]]:
    """Name a step's inputs and its outputs. Each `next_state_N` is the next step's `state_N`."""
    outputs, states = (range(len(tensors_in(part))) for part in step.on_copies()())
    inputs = ["frame", *(f"state_{n}" for n in range(len(step.tensors()) - 1))]
    return inputs, [*(f"output_{n}" for n in outputs), *(f"next_state_{n}" for n in states)]


def write_graph(call: Call, file: Path) -> None:
    inputs = _flat(call)
    numbered = [f"input_{n}" for n in range(len(inputs))], None
    names: Any = stream_names(call) if isinstance(call.module, Stream) else numbered
    # Only the tracing exporter reads TorchScript.
    scripted = any(isinstance(layer, torch.jit.ScriptModule) for layer in call.module.modules())
    flat: nn.Module = Flat(call)
    set_training(flat, False)
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            flat = torch.jit.trace(flat, tuple(inputs)) if scripted else flat
            torch.onnx.export(
                flat,
                tuple(inputs),
                file,
                input_names=names[0],
                output_names=names[1],
                dynamo=not scripted,
                external_data=False,
                verbose=False,
            )
    except Exception as error:
        if isinstance(cause := _cause(error), InputError) or is_out_of_memory(cause):
            raise cause from None
        raise ExportFailed(f"torch could not export it to ONNX. {describe(cause)} Use `--runtime torch`.") from None
    finally:
        logging.disable(logging.NOTSET)
    remove_notes(file)


def structure_of(state: Any) -> Any:
    """All that a graph fixes of a state: its nesting, its Python values, and its tensors' shapes and types."""
    return map_tensors(lambda tensor: (tuple(tensor.shape), tensor.dtype), state)


def _require_fixed_state(step: Call) -> None:
    if structure_of(step.args[1]) != structure_of(step.on_copies()()[1]):
        raise UnsupportedError(
            "An exported step needs a state of tensors whose shapes stay the same, and this one grows, or holds a "
            "changing Python value. Fill it to its full size at the first step, or use `--runtime torch`."
        )


def export_case(case: Case, folder: Path) -> Measurement:
    """Write STEM.onnx, and STEM.pt with the examples. Those are grouped by clip."""
    with torch.no_grad():
        workload, file = build(as_exported(case)), folder / f"{stem_of(case)}.onnx"
        if isinstance(workload.module, OnnxFile) or file.exists():
            return Measurement()
        call, other = workload.call(), other_clip(case, 1)
        if isinstance(call.module, Stream):
            _require_fixed_state(call)

        def example(each: Call) -> tuple[list[Tensor], list[Tensor]]:
            return _flat(each), [tensor.clone() for tensor in tensors_in(each.on_copies()())]

        clips = [other, other.flip(2)]
        examples = [
            [example(call)],
            *(list(map(example, islice(calls_on(workload, clip), _STREAM_STEPS))) for clip in clips),
        ]
        if not examples[0][0][1]:
            raise ExportFailed("The model returns no tensor, so its export cannot be checked. Return its output.")
        torch.save(examples, file.with_suffix(".pt"))
        write_graph(call, file)
    return Measurement()


def examples_of(case: Case, folder: Path) -> list[list[Example]]:
    """Load the examples for three clips: the one that was exported with, another, and that one reversed."""
    saved = torch.load(folder / f"{stem_of(case)}.pt", weights_only=True)
    return [[Example(*each) for each in group] for group in saved]


def keep_export(file: Path, own: OwnFiles) -> str:
    """Copy an export, and return its name. That holds a digest of its contents, so no other export takes its place."""
    stem, _, suffixes = file.name.partition(".")
    # OpenVINO's weights lie in a second file, as do those of a large graph.
    weights = [part for part in (file.with_suffix(".bin"), file.with_name(f"{file.name}.data")) if part.exists()]
    name = f"{stem.rpartition('-')[0]}-{digest_of(''.join(map(digest_of, [file, *weights])).encode())[:8]}"
    # A large graph names its second file, so the two keep their names, in a folder.
    name += f"/{stem}" if any(part.suffix == ".data" for part in weights) else ""
    for part in weights:
        own.write(name + part.name.removeprefix(stem), part)
    return own.write(f"{name}.{suffixes}", file)
