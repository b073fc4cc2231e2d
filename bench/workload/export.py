"""Export a workload to ONNX, and save plain torch's inputs and outputs on several clips for checking it.

A `Call` is a module with its arguments, and `on_copies` makes the same call on copies of its tensors. A workload's
`plain` call is that of its unoptimised module. A `Stream` is a module that maps (frame, state) to (output, next state),
and one such call is a "step". A clip's axes are the batch, the channels, the frames, the height and the width.
"""

import hashlib
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from framecost.bench.host.user_code import describe, is_out_of_memory
from framecost.bench.records.case import Case
from framecost.bench.records.files import OwnFiles, digest_of
from framecost.bench.records.measurement import Measurement
from framecost.bench.workload.build import Workload, build
from framecost.bench.workload.call import Call, FlatCallModule, map_tensors, tensors_in, with_noise
from framecost.bench.workload.clips import drifting_texture
from framecost.errors import InputError, UnsupportedError
from framecost.models.modes import Stream, set_training
from framecost.models.outside.onnx_file import OnnxFile, remove_notes
from framecost.models.parts.latent import LatentNetwork

# A stream's export is checked on this many steps of each clip.
_STREAM_STEPS = 6
# To check and to calibrate an export, a stream whose model carries its own state also gets a long run of this many
# frames, because that state changes slowly and errors add up.
_LONG_STREAM_FRAMES = 300
# Quantising to int8 is calibrated on at most this many steps, evenly spread over that long run.
_CALIBRATED_STEPS = 50
# A file's name keeps at most this many characters of the model's name.
_LONGEST_NAME = 60


class ExportFailed(InputError):
    """The model could not be exported, or its export gives other answers."""


class Example(NamedTuple):
    """The input and output tensors of one call in plain torch. For a stream, the state comes last in both lists."""

    inputs: list[Tensor]
    outputs: list[Tensor]


def as_exported(case: Case) -> Case:
    """Reset the axes that have no bearing on the ONNX file, so that cases which differ only in those share one."""
    # `case` may be of a subclass, such as a record. Only the fields of a plain case are kept.
    plain = Case(**{name: getattr(case, name) for name in Case.model_fields})
    # Each of these axes gets a fixed value. `allocator` is how freed memory is treated, and "keep" is its default.
    return plain.but(runtime="torch", dtype="float32", threads=1, allocator="keep", fps=None, video=None)


def stem_of(case: Case) -> str:
    """Make the stem of the names of a case's exported files: MODEL-FRAMESxSIZE-DIGEST."""
    digest = hashlib.sha256(as_exported(case).model_dump_json().encode()).hexdigest()[:8]
    name = re.sub(r"[^\w-]+", "-", Path(case.model).name).strip("-")[-_LONGEST_NAME:]
    return f"{name}-{case.frames}x{case.size}{'-stream' if case.mode == 'stream' else ''}-{digest}"


def _input_copies(call: Call) -> list[Tensor]:
    return [tensor.detach().contiguous().clone() for tensor in call.tensors()]


def _state_after(step: Call) -> Any:
    """Run a stream's step, whose arguments are (frame, state), and return its next state. The step stays unchanged."""
    _, state = step.on_copies()()
    return state


def calls_on(workload: Workload, clip: Tensor) -> Iterator[Call]:
    """Yield the calls that run a clip. That is a single call, unless the workload is a stream.

    A stream has a step for each frame. Each step is given the state that plain torch computed in the step before.
    """
    if isinstance(workload.module, Stream):
        state = workload.plain.args[1]
        for frame in clip.unbind(2):
            step = Call(workload.module, (frame.contiguous(), state), {})
            yield step
            state = _state_after(step)
        return
    if isinstance(workload.module, LatentNetwork) or (workload.own_inputs and not workload.own_inputs.clip_shape()):
        # A generator's inputs, like those of some factories, hold no clip to replace. They get noise instead, from a
        # seed that differs from clip to clip.
        call = with_noise(workload.plain, seed=int(clip.abs().sum()))
    else:
        # This is the workload's call with `clip` in place of its own.
        call = workload.feed(clip)
    # This model also takes the clip's optical flow, which is computed outside the exported graph.
    if workload.estimator:
        call = Call(call.module, call.args, {"flow": workload.estimator(*call.args)})
    yield call


def long_stream(clips: Sequence[Tensor], stream: Stream) -> Iterator[Tensor]:
    """Repeat the clips' frames for a long run of a stream.

    A stream whose `method` is "state" carries the model's own state. Any other only runs the model again on a window of
    the latest `stream.frames` frames, so the length of two windows is enough.
    """
    frames = (frame.contiguous() for clip in cycle(clips) for frame in clip.unbind(2))
    return islice(frames, _LONG_STREAM_FRAMES if stream.method == "state" else 2 * stream.frames)


def calibration_inputs(workload: Workload, clips: Sequence[Tensor]) -> list[list[Tensor]]:
    """List the input tensors of each call that calibrates int8."""
    if not isinstance(workload.module, Stream):
        return [_input_copies(call) for clip in clips for call in calls_on(workload, clip)]
    # A stream's state is slow to reach its full range of values, so the steps are taken from all over a long run.
    long_clip = torch.stack(list(long_stream(clips, workload.module)), 2)
    stride = 1 + long_clip.shape[2] // _CALIBRATED_STEPS
    return [_input_copies(step) for step in islice(calls_on(workload, long_clip), 0, None, stride)]


def other_clip(case: Case, seed: int) -> Tensor:
    """Make a synthetic clip that differs from the one that the case is exported with, and from its own reversal."""
    shape = case.but(frames=_STREAM_STEPS if case.mode == "stream" else case.frames).clip_shape()
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    # Each frame gets a colour of its own, so that frames still differ after a network has pooled over their pixels.
    frame_colours = noise[:, :, :, :1, :1]
    # The texture is smooth noise that moves from frame to frame. The two weights keep the additions fainter than it.
    return drifting_texture(*shape, seed=seed) + 0.3 * noise + 0.5 * frame_colours


def _root_cause(error: BaseException) -> BaseException:
    """Find the original error, which torch's exporter wraps in others that hold pages of hints."""
    while error.__cause__:
        error = error.__cause__
    return error


def _is_no_fault_of_the_exporter(cause: BaseException) -> bool:
    return isinstance(cause, InputError) or is_out_of_memory(cause)


def stream_names(step: Call) -> tuple[list[str], list[str]]:
    """Name a step's inputs and its outputs. Each `next_state_N` is the next step's `state_N`."""
    output, next_state = step.on_copies()()
    state_count = len(step.tensors()) - 1
    input_names = ["frame", *(f"state_{number}" for number in range(state_count))]
    output_names = [f"output_{number}" for number in range(len(tensors_in(output)))]
    output_names += [f"next_state_{number}" for number in range(len(tensors_in(next_state)))]
    return input_names, output_names


def _depends_on_values(module: nn.Module, inputs: Sequence[Tensor]) -> bool:
    """Whether the module's control flow or shapes may depend on its inputs' values.

    The inputs are replaced by fake tensors, which have a shape and no values. So is everything that is computed from
    them, while constants stay real.
    """
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    try:
        module(*map(mode.from_tensor, inputs))
    except Exception:
        return True
    return False


def _export(call: Call, file: Path) -> None:
    """Export with torch's dynamo exporter, or with its older, tracing one for what the former cannot read."""
    inputs = tuple(_input_copies(call))
    if isinstance(call.module, Stream):
        input_names, output_names = stream_names(call)
    else:
        input_names = [f"input_{number}" for number in range(len(inputs))]
        output_names = None
    # This wrapper takes and returns only tensors, with no nesting, as the exporters require.
    module = FlatCallModule(call)
    set_training(module, False)
    export = partial(
        torch.onnx.export,
        args=inputs,
        f=file,
        input_names=input_names,
        output_names=output_names,
        external_data=False,
        verbose=False,
    )
    # dynamo cannot read TorchScript.
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in call.module.modules()):
        export(torch.jit.trace(module, inputs), dynamo=False)
        return
    try:
        export(module, dynamo=True)
    except Exception as error:
        # dynamo refuses every branch on a tensor, even on a constant, as in torchvision's `normalize`. A trace keeps
        # the branch that it took, which is right only if no input can change that.
        if _is_no_fault_of_the_exporter(_root_cause(error)) or _depends_on_values(module, inputs):
            raise
        try:
            export(module, dynamo=False)
        except Exception:
            # The first exporter's cause is the one to report, as it is the exporter that torch maintains.
            raise error from error.__cause__


def write_graph(call: Call, file: Path) -> None:
    """Export the call as an ONNX file."""
    # The exporter's logs, warnings and printed graphs are hidden. If it fails, its cause is reported below.
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            _export(call, file)
    except Exception as error:
        cause = _root_cause(error)
        if _is_no_fault_of_the_exporter(cause):
            raise cause from None
        raise ExportFailed(f"torch could not export it to ONNX. {describe(cause)} Use --runtime torch.") from None
    finally:
        logging.disable(logging.NOTSET)
    # The exporter's comments in the file quote the user's source code and its paths.
    remove_notes(file)


def structure_of(state: Any) -> Any:
    """Reduce a state to what an export cannot vary: its nesting, Python values, and tensors' shapes and types."""
    return map_tensors(lambda tensor: (tuple(tensor.shape), tensor.dtype), state)


def _require_fixed_state(step: Call) -> None:
    if structure_of(step.args[1]) != structure_of(_state_after(step)):
        raise UnsupportedError(
            "An exported step needs a state of tensors whose shapes stay the same, and this one grows, or holds a "
            "changing Python value. Fill it to its full size at the first step, or use --runtime torch."
        )


def _inputs_and_outputs(call: Call) -> tuple[list[Tensor], list[Tensor]]:
    """Run the call for an example. This is a plain tuple, because `torch.load` with `weights_only` reads no classes."""
    return _input_copies(call), [tensor.clone() for tensor in tensors_in(call.on_copies()())]


def export_case(case: Case, folder: Path) -> Measurement:
    """Write STEM.onnx, and STEM.pt with a list of examples for each of three clips.

    STEM is `stem_of(case)`. A worker runs this function as the job of a stage, and every such job returns a
    measurement. This one measures nothing, so its measurement is empty.
    """
    with torch.no_grad():
        workload = build(as_exported(case))
        file = folder / f"{stem_of(case)}.onnx"
        # A model that was given as an ONNX file needs no export.
        if isinstance(workload.module, OnnxFile) or file.exists():
            return Measurement()
        call = workload.call()
        if isinstance(call.module, Stream):
            _require_fixed_state(call)
        inputs, outputs = _inputs_and_outputs(call)
        if not outputs:
            raise ExportFailed("The model returns no tensor, so its export cannot be checked. Return its output.")
        examples = [[(inputs, outputs)]]
        other = other_clip(case, seed=1)
        for clip in (other, other.flip(2)):
            calls = islice(calls_on(workload, clip), _STREAM_STEPS)
            examples.append(list(map(_inputs_and_outputs, calls)))
        torch.save(examples, file.with_suffix(".pt"))
        write_graph(call, file)
    return Measurement()


def examples_of(case: Case, folder: Path) -> list[list[Example]]:
    """Load the examples for three clips: the one that was exported with, another, and that one reversed."""
    saved = torch.load(folder / f"{stem_of(case)}.pt", weights_only=True)
    return [[Example(inputs, outputs) for inputs, outputs in of_one_clip] for of_one_clip in saved]


def keep_export(file: Path, destination: OwnFiles) -> str:
    """Copy an export to the user's folder, and return its name there.

    The new name ends in a digest of the export's contents, so that a different export never overwrites it.
    `destination` writes into that folder, and never replaces a file that framecost did not write.
    """
    stem, _, suffixes = file.name.partition(".")
    # OpenVINO keeps a model's weights in a .bin file, and ONNX those of a large graph in a .data file.
    weight_files = [path for path in (file.with_suffix(".bin"), file.with_name(f"{file.name}.data")) if path.exists()]
    file_digests = "".join(digest_of(path) for path in (file, *weight_files))
    stem_without_digest = stem.rpartition("-")[0]
    name = f"{stem_without_digest}-{digest_of(file_digests.encode())[:8]}"
    if any(path.suffix == ".data" for path in weight_files):
        # A graph refers to its .data file by name. So the two keep their names, and the new name goes to a folder.
        name += f"/{stem}"
    for path in weight_files:
        destination.write(name + path.name.removeprefix(stem), path)
    return destination.write(f"{name}.{suffixes}", file)
