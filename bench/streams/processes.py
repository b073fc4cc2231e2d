"""The process that serves one stream while streams are counted: the shipped script, or a worker.

With a video file, an exported model runs as its script, and a torch model in a worker that uses the script's decoder.
Without one, every model runs in a worker, on frames that are already decoded.
"""

import json
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from framecost.bench.host.devices import DEVICES
from framecost.bench.host.memory import private_peak_mb, reset_resident_peak
from framecost.bench.records.case import Case
from framecost.bench.streams import playback
from framecost.bench.streams.live import LiveFeed, at_frame_rate
from framecost.bench.streams.playback import Served, answer_every_frame, endless_pictures, wait_until
from framecost.bench.timing import timed_case
from framecost.bench.workers.terms import CaseFailure, Limits
from framecost.bench.workers.worker import Worker
from framecost.errors import InputError, how_to_install, quoted

# This script prints the memory of a process that has imported a runtime, with its telemetry off, and OpenCV as a video
# decoder. The libraries' code is shared between processes, so it is left out.
_PRINT_IDLE_MEMORY = """
import contextlib, os, sys, numpy, psutil
os.environ["ORT_DISABLE_TELEMETRY"], sys.modules["openvino_telemetry"] = "1", None
__import__(sys.argv[1])
with contextlib.suppress(ImportError):
    import cv2
memory = psutil.Process().memory_info()
print(memory.rss - getattr(memory, "shared", 0))
"""


@cache
def process_mb(runtime: str, device: str) -> float:
    """The memory of a stream's process without a model: Python, the runtime and a decoder, or a GPU's context."""
    if DEVICES[device].is_accelerator:
        # `worker_mb` is a pair: an empty worker's memory on the host, and on the device.
        return DEVICES[device].worker_mb[1]
    command = [sys.executable, "-P", "-c", _PRINT_IDLE_MEMORY, runtime]
    return int(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1]) / 1e6


def why_not_decoded(video: str) -> str | None:
    """Say why the script's decoder cannot be given this --video, and what to do. Returns None if it can."""
    if not Path(video).is_file():
        return "Give --video a video file in place of images."
    if find_spec("cv2") is None:
        return f"Decoding them needs OpenCV. {how_to_install('opencv')}"
    return None


def decodes(case: Case) -> bool:
    """Whether the case's streams decode its video while they are counted."""
    return case.video is not None and why_not_decoded(case.video) is None


def frame_rate(case: Case) -> float:
    assert case.fps is not None
    return case.fps


def _video_path(case: Case) -> str:
    """The absolute path of the case's video, which the script cannot take for a camera's number or address."""
    assert case.video is not None
    return str(Path(case.video).absolute())


class StreamProcess(ABC):
    """A process with a model and a state of its own."""

    @abstractmethod
    def warm_up(self, number: int) -> None:
        """Load the model and answer a few frames. `number` tells the processes of one count apart."""

    @abstractmethod
    def serve(self, start: float, seconds: float) -> Served:
        """Answer frames at the case's rate, from the reading `start` of `time.time`. Returns their delays and cost."""

    @abstractmethod
    def measured_mb(self) -> float:
        """The peak memory that was measured in this process since its model was loaded."""

    @abstractmethod
    def overhead_mb(self) -> float:
        """The memory that a deployed stream needs beyond `measured_mb`."""

    @abstractmethod
    def close(self) -> None:
        """End the process."""


class ScriptProcess(StreamProcess):
    """Runs the shipped script's code on the case's video. `settings` are those of the script's JSON file."""

    def __init__(self, case: Case, settings: dict[str, Any], limits: Limits) -> None:
        self.case = case
        self.settings = settings
        self.timeout_s = limits.timeout_s
        self._errors = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        # In a session of its own, the process gets no Ctrl-C. If the command dies, the end of its input ends it.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", playback.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
            start_new_session=True,
        )

    def _reply_to(self, *request: Any) -> Any:
        requests = self._process.stdin
        replies = self._process.stdout
        assert requests is not None and replies is not None
        # If the process has ended, the missing reply shows that below.
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=requests, flush=True)
        if not wait([replies.fileno()], self.timeout_s):
            raise CaseFailure("timeout", f"Its script gave no answer within {self.timeout_s:g} s. Raise --timeout.")
        if reply := replies.readline():
            return json.loads(reply)
        status = self._process.wait()
        self._errors.seek(0)
        last_line = self._errors.read().strip().rpartition("\n")[2]
        raise CaseFailure(
            "error",
            f"Its script ended with status {status} on this video: {quoted(last_line)} "
            "Convert the video to H.264, or leave out --video.",
        )

    def warm_up(self, number: int) -> None:
        self._reply_to(self.settings, self.case.threads, _video_path(self.case), number)
        # Memory that is needed only to load the export is left out, as it is for a worker.
        reset_resident_peak(self._process.pid)

    def serve(self, start: float, seconds: float) -> Served:
        return Served(*self._reply_to(frame_rate(self.case), start, seconds))

    def measured_mb(self) -> float:
        # This is the resident peak without the libraries' code, which processes share.
        return private_peak_mb(self._process.pid)

    def overhead_mb(self) -> float:
        return 0

    def close(self) -> None:
        self._process.kill()
        # Leaving the `with` closes the pipes and waits for the process. A request may be left unsent in one of them.
        with suppress(BrokenPipeError), self._errors, self._process:
            pass


def _build_and_warm_up(case: Case, exports: Path, number: int) -> None:
    """In a worker, build the case's workload. The module `timed_case` keeps it for the worker's later jobs."""
    if decodes(case):
        # `process_mb` has the memory of OpenCV itself, so it is imported before the model's memory is measured.
        import_module("cv2")
    timed_case.build(case)
    # `cache` is torch.compile's folder. `inspect` would also read the peak memory from the first calls.
    timed_case.warm_up(cache=str(exports / "compiled"), inspect=False, exports=exports)
    if decodes(case):
        ready = timed_case.workload()
        # `forward` is the function that `ready.sampler` times. A `LiveFeed` gives the model a new picture in each call.
        feed = ready.scenario.forward
        assert isinstance(feed, LiveFeed)
        # Each of a batch's samples stands for a camera, so each decodes the video.
        first = number * case.batch
        try:
            videos = [endless_pictures(_video_path(case), first + sample) for sample in range(case.batch)]
        except ValueError as error:
            raise InputError(f"{error} Convert the video to H.264, or leave out --video.") from None
        # All the videos are decoded, for the cost of that. The feed then fills the whole batch from the first one.
        feed.switch_to(pictures[0] for pictures in zip(*videos, strict=True))
        ready.sampler.samples_ms(seconds=0)


def _serve(start: float, seconds: float) -> Served:
    """In a worker, answer frames at the case's rate from the time `start`."""
    ready = timed_case.workload()
    fps = frame_rate(ready.case)
    if decodes(ready.case):
        wait_until(start)
        # Sampling for 0 s takes the camera's next picture, which decodes it, and makes exactly one call.
        return answer_every_frame(lambda: ready.sampler.samples_ms(seconds=0), fps, seconds)
    cpu_before_s = time.process_time()
    # This makes the first picture ahead of the start.
    ready.sampler.get_ready()
    wait_until(start)
    samples_ms, arrivals = at_frame_rate(ready.sampler, fps, seconds)
    cpu_s = time.process_time() - cpu_before_s
    return Served(arrivals.delays_ms, arrivals.arrived, slowest_ms=max(samples_ms), cpu_s=cpu_s)


class WorkerProcess(StreamProcess):
    """Runs the case's workload in a worker. `exports` is the folder of ONNX files."""

    def __init__(self, case: Case, exports: Path, limits: Limits) -> None:
        self.case = case
        self.exports = exports
        self._worker = Worker(case.threads, limits, case.device)

    def warm_up(self, number: int) -> None:
        self._worker.call(_build_and_warm_up, self.case, self.exports, number)

    def serve(self, start: float, seconds: float) -> Served:
        return self._worker.call(_serve, start, seconds)

    def measured_mb(self) -> float:
        """The peak memory of the model. On the CPU it is the resident peak, which every runtime has."""
        peak = self._worker.call(timed_case.memory)
        # `peak_memory_mb` is None for a torch model on the CPU.
        size_mb = peak.resident_mb if peak.peak_memory_mb is None else peak.peak_memory_mb
        assert size_mb is not None
        return size_mb

    def overhead_mb(self) -> float:
        return process_mb(self.case.runtime, self.case.device)

    def close(self) -> None:
        self._worker.close()
