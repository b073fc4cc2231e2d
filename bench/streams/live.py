"""Live video: frames from a synthetic camera, one at a time, as fast as the model takes them or at a set rate."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from framecost.bench.host.machine import on_one_thread
from framecost.bench.records.case import Case
from framecost.bench.timing.stopwatch import Sampler
from framecost.bench.video.container import Picture
from framecost.bench.video.preparing import centred, to_input
from framecost.bench.workload.call import tensors_in
from framecost.bench.workload.clips import camera


@dataclass(frozen=True)
class Arrivals:
    """How a live feed's frames fared. `delays_ms` run from a frame's arrival to its answer.

    A frame is missed if it is dropped, or if the next one arrives before its answer.
    """

    delays_ms: list[float]
    arrived: int
    missed: int


def p99(delays_ms: list[float]) -> float:
    """The time within which 99% of the frames were answered. With fewer than 100 frames, it is the longest delay."""
    return float(np.percentile(delays_ms, 99, method="inverted_cdf"))


class LiveFeed:
    """A call takes the camera's next frame all the way to an answer: resize, transfer, and the model's step."""

    def __init__(self, stream: nn.Module, case: Case, state: Any = None) -> None:
        self.stream = stream
        self.case = case
        self.state = state
        self._camera = camera(case)
        # This holds the picture that waits for the next call, or is empty.
        self._arrived = list[Picture]()

    def switch_to(self, pictures: Iterator[Picture]) -> None:
        """Take all further pictures from another source than the synthetic camera."""
        self._camera = pictures
        self._arrived = []

    def get_ready(self) -> None:
        """Take the camera's next picture ahead of the call, so that making it is not timed."""
        self._arrived = self._arrived or [next(self._camera)]

    def next_step(self) -> Callable[[], None]:
        """Resize and transfer the next frame now, and return a function that runs the model's step on it."""
        self.get_ready()
        picture = self._arrived.pop()
        # torch does the resizing, and its threads spin for a while afterwards. They would take the cores from another
        # runtime's threads, so with another runtime torch uses only one.
        with nullcontext() if self.case.runtime == "torch" else on_one_thread():
            # `centred` crops and resizes to the case's frame size. `to_input` makes a normalised tensor on the device.
            pictures = np.stack([centred(picture, self.case) for _ in range(self.case.batch)])
            frame = to_input(pictures, self.case.device, self.case.tensor_type())

        def step() -> None:
            _, self.state = self.stream(frame, self.state)

        return step

    def __call__(self) -> None:
        self.next_step()()

    def state_bytes(self) -> int:
        """The size of the state. A tensor that is a view keeps all of its storage alive, so whole storages count."""
        storages = (tensor.untyped_storage() for tensor in tensors_in(self.state))
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def at_frame_rate(
    sampler: Sampler, fps: float, seconds: float, sleep: Callable[[float], None] = time.sleep
) -> tuple[list[float], Arrivals]:
    """Feed frames at a fixed rate. Returns the time of each call, and the frames' delays, which include waiting.

    `sampler` makes and times the calls, each on one frame. A model that falls behind skips to the newest frame.
    """
    count = max(2, math.ceil(seconds * fps))
    samples = []
    delays = []
    start = sampler.clock()
    frame = 0
    while frame < count:
        arrival = start + frame / fps
        # This fetches the next picture, so that making it is no part of the frame's delay.
        sampler.get_ready()
        sleep(max(0.0, arrival - sampler.clock()))
        # Sampling for 0 s makes exactly one call.
        samples += sampler.samples_ms(seconds=0)
        now = sampler.clock()
        delays.append(1000 * (now - arrival))
        frame = max(frame + 1, int((now - start) * fps))
    in_time = sum(delay <= 1000 / fps for delay in delays)
    return samples, Arrivals(delays, count, count - in_time)
