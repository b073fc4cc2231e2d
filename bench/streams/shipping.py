"""Hand an exported stream to the user, with its first state, its preprocessing, and a script that runs it.

A stream's step takes a frame and a state, and returns an output and the next state. In torch the first state is None,
but an ONNX graph needs tensors. A stream's `method` is "state" if the model has its own step, and "window" if the model
is run again on the latest frames. `workload.plain` is the step's call in torch, with an example of a frame and a state.
`stem_of` gives the start of a case's file names, which ends in a hyphen and a digest.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from framecost.bench.host.user_code import as_input_error
from framecost.bench.records.case import Case
from framecost.bench.records.files import OwnFiles, digest_of
from framecost.bench.records.measurement import Measurement
from framecost.bench.runtimes import runtime_of
from framecost.bench.runtimes.exported import ExportRuntime
from framecost.bench.runtimes.openvino import properties as openvino_properties
from framecost.bench.streams import stream_script
from framecost.bench.workload.build import Workload, build
from framecost.bench.workload.call import Call, map_tensors, tensors_in
from framecost.bench.workload.export import (
    ExportFailed,
    as_exported,
    keep_export,
    other_clip,
    stem_of,
    stream_names,
    structure_of,
    write_graph,
)
from framecost.bench.workload.footage import Footage
from framecost.bench.workload.outputs import largest_error
from framecost.models.modes import Stream
from framecost.models.registry import lookup

# An error is the largest difference between two outputs, as a share of the largest output value.
_MAX_ERROR_OF_EQUAL_OUTPUTS = 1e-6
_MAX_EXPORT_ERROR = 1e-3
# The state's largest values are read after every so many steps, to see whether they keep growing.
_STEPS_BETWEEN_READINGS = 10
_READINGS = 4
# A state grows steadily if its last growth between two readings is at least this share of its first.
_STEADY_GROWTH_SHARE = 1 - 1e-3


def _torch_outputs_and_state(stream: Stream, frames: Sequence[Tensor], state: Any) -> list[Tensor]:
    """List torch's answers to the frames, and then its last state."""
    answers = []
    for frame in frames:
        output, state = stream(frame.contiguous().clone(), state)
        answers += [tensor.clone() for tensor in tensors_in(output)]
    return answers + tensors_in(state)


def _starts_from_zeros(workload: Workload, stream: Stream, case: Case) -> bool:
    """Whether the stream answers the same from a state of zeros as from None.

    Positive and negative frames are both tried, since zero is a fine start for a running maximum of positive values.
    """

    def error_on(clip: Tensor) -> float:
        # `filling_frames` is the number of frames after which the state has its full size.
        frames = [clip[:, :, step % clip.shape[2]] for step in range(workload.filling_frames)]
        zeros = map_tensors(torch.zeros_like, workload.plain.args[1])
        return largest_error(
            _torch_outputs_and_state(stream, frames, None), _torch_outputs_and_state(stream, frames, zeros)
        )

    # This is a synthetic clip, shifted so that its values are mostly positive.
    clip = other_clip(case, seed=1) + 1
    # The user's step was not written for zeros, and may raise anything.
    with suppress(Exception):
        return max(error_on(clip), error_on(-clip)) <= _MAX_ERROR_OF_EQUAL_OUTPUTS
    return False


def _write_start(workload: Workload, case: Case, folder: Path) -> dict[str, Any]:
    """Write what the stream starts from, and return the script's settings that name that file.

    That is a state of zeros where zeros will do, or else an ONNX graph of the first step, which takes no state.
    """
    stream = workload.module
    frame, state = workload.plain.args
    assert isinstance(stream, Stream)
    if stream.method == "window" or _starts_from_zeros(workload, stream, case):
        file = folder / f"{stem_of(case)}.first-state.npz"
        zeros: Any = {f"state_{n}": np.zeros_like(each.numpy()) for n, each in enumerate(tensors_in(state))}
        if not file.exists():
            np.savez_compressed(file, **zeros)
        # The script fills a window of `stream.frames` frames by running the first frame so many extra times.
        return {"first_state": str(file), "first_frame_repeats": stream.frames - 1 if stream.method == "window" else 0}
    first = Call(stream, (frame, None), {})
    file = folder / f"{stem_of(case)}.first-step.onnx"
    # A state's structure is its nesting, with its tensors' shapes and dtypes. An ONNX graph fixes those.
    if structure_of(first.on_copies()()[1]) != structure_of(state):
        raise ExportFailed(
            "Its stream has no first state to export: the state takes several frames to reach its full size, and "
            "zeros in the place of the missing ones change the answer. Fill it to its full size at the first step, "
            "or use --runtime torch."
        )
    if not file.exists():
        write_graph(first, file)
    return {"first_step": str(file)}


def _growth_notes(shipped: stream_script.Stream, frame: Tensor) -> list[str]:
    """Name the states that grow steadily on a still picture, as a sum or a counter does."""
    readings = []
    for _ in range(_READINGS):
        for _ in range(_STEPS_BETWEEN_READINGS):
            shipped(frame.contiguous().numpy())
        readings.append([np.abs(each.astype(float)).max(initial=0) for each in (shipped.state or {}).values()])
    return [
        f"Its exported {name} grows with every frame, as a sum or a counter does. Unless its step caps or wraps that, "
        "it loses precision or overflows on a camera. Keep a running mean, and clamp any counter."
        for name, (first_growth, *_, last_growth) in zip(shipped.state or {}, np.diff(readings, axis=0).T, strict=True)
        if last_growth >= _STEADY_GROWTH_SHARE * first_growth > 0
    ]


def _settings_file(case: Case, folder: Path) -> Path:
    return folder / f"{stem_of(case)}.{case.runtime}-{case.dtype}-{case.threads}.json"


@torch.no_grad()
def prepare_stream(case: Case, folder: Path, footage: Footage) -> Measurement:
    """Write a stream's first state or step and its settings, and check that stream_script.py answers as torch does."""
    # `as_exported` resets the axes that have no bearing on the ONNX file, such as the runtime and the threads.
    workload = build(as_exported(case))
    graph = folder / f"{stem_of(case)}.onnx"
    # These are the names of the graph's inputs and outputs. The first input is the frame.
    (_, *states), outputs = stream_names(workload.plain)
    # The same model's cases on other runtimes share these files, and may be prepared at the same time.
    with FileLock(f"{graph}.lock"):
        start = _write_start(workload, case, folder)
    settings = {"runtime": case.runtime, "model": str(graph), **start, "states": states, "outputs": outputs}
    shipped = stream_script.Stream(settings | {"openvino": openvino_properties("float32")}, case.threads)
    # These are the frames of a synthetic clip.
    frames = other_clip(case, seed=2).unbind(2)
    stream = workload.module
    assert isinstance(stream, Stream)
    with as_input_error(f"{case.runtime} could not start its stream", "Use another --runtime."):
        actual = [torch.tensor(each) for frame in frames for each in shipped(frame.contiguous().numpy()).values()]
    error = largest_error(_torch_outputs_and_state(stream, frames, None)[: len(actual)], actual)
    # Written this way round, the test also fails for NaN.
    if not error <= _MAX_EXPORT_ERROR:
        raise ExportFailed(
            f"From its first frame on, its exported stream differs from plain torch by {error:.2g} of the largest "
            "output. Keep all state in the value that step returns, in the same order each time."
        )
    # `footage` knows how a picture is resized, cropped and normalised for this model.
    settings |= {"preprocessing": footage.preprocessing(case)}
    settings |= {"openvino": openvino_properties(case.dtype)} if case.runtime == "openvino" else {}
    _settings_file(case, folder).write_text(json.dumps(settings))
    is_users_step = lookup(case.model).origin == "user" and stream.method == "state"
    return Measurement(notes=_growth_notes(shipped, frames[-1]) if is_users_step else [])


def script_settings(case: Case, folder: Path) -> dict[str, Any]:
    """The settings with which the script runs the case's export in `folder`, whether or not --export has kept it."""
    if not _settings_file(case, folder).exists():
        prepare_stream(case, folder, Footage.of(files=[], cases=[case]))
    runtime = runtime_of(case)
    assert isinstance(runtime, ExportRuntime)
    settings: dict[str, Any] = json.loads(_settings_file(case, folder).read_text())
    # The file that the case runs may be an int8 version of the graph.
    return settings | {"model": str(runtime.file_of(case, folder))}


def keep_stream(case: Case, folder: Path, model: str, own: OwnFiles) -> list[str]:
    """Write the script, its settings and the first state or step to the user's folder, and return their names.

    `model` is the name of the exported model's file, which is already in the user's folder. `own` writes files
    there, without overwriting any of the user's, and `folder` is the one that `prepare_stream` wrote to.
    """
    settings = json.loads(_settings_file(case, folder).read_text()) | {"model": model}
    kind = "first_state" if "first_state" in settings else "first_step"
    # `keep_export` copies a file to the user's folder, and returns its name there.
    settings[kind] = keep_export(Path(settings[kind]), own)
    text = (json.dumps(settings, indent=2) + "\n").encode()
    name = f"{stem_of(case).rpartition('-')[0]}-{case.runtime}-{digest_of(text)[:8]}"
    written = own.write(f"{name}.json", text)
    script = Path(stream_script.__file__).read_text().replace(f'"{stream_script.SETTINGS}"', json.dumps(written))
    return [own.write(f"{name}.py", script.encode()), written, settings[kind]]
