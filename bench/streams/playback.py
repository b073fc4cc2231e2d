"""Play a video file as a camera would deliver it, through the code of the script that --export ships.

`processes.py` runs this module as a program, once for each stream. It must not import torch, so that the process has
the memory of the shipped script. It reads a request from each line of its input, and answers with a line of JSON.

A trial is a run of some seconds, in which frames arrive at a fixed rate.
"""

import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from framecost.bench.streams import stream_script

# These frames are answered before any is timed. The first two load the model's graphs.
_WARM_UP_FRAMES = 5
# A keyframe takes several times as long to decode as other frames, and separate cameras send theirs at different
# moments. So each stream starts this many frames later in the file than the one before, within the first 30.
_START_STEP_FRAMES = 7
_START_RANGE_FRAMES = 30


class Served(NamedTuple):
    """How one stream fared in a trial. `delays_ms` run from a frame's arrival to its answer."""

    delays_ms: list[float]
    # The number of frames that arrived, whether or not they were answered.
    arrived: int
    # The longest time that one frame took, without any wait for the frames before it.
    slowest_ms: float
    # The processor time that this process used during the trial.
    cpu_s: float


def _in_a_loop(video: str) -> Iterator[np.ndarray]:
    import cv2

    while True:
        capture = stream_script.opened(video)
        # Opening a file takes longer than a frame, and a camera is opened only once. So the file is rewound, unless
        # that gives no more pictures.
        has_pictures = True
        while has_pictures:
            has_pictures = False
            for picture in stream_script.pictures(capture):
                has_pictures = True
                yield picture
            capture.set(cv2.CAP_PROP_POS_FRAMES, 0)


def endless_pictures(video: str, stream_number: int) -> Iterator[np.ndarray]:
    """Decode a video over and over with the script's decoder, from a frame that depends on the stream's number."""
    if next(stream_script.pictures(stream_script.opened(video)), None) is None:
        raise ValueError("OpenCV, which the exported script uses, cannot decode the video.")
    return islice(_in_a_loop(video), stream_number * _START_STEP_FRAMES % _START_RANGE_FRAMES, None)


def answer_every_frame(
    answer_next: Callable[[], object],
    fps: float,
    seconds: float,
    clock: Callable[[], float] = time.perf_counter,
    sleep: Callable[[float], None] = time.sleep,
) -> Served:
    """Answer frames that arrive at a fixed rate from now on. Those that still wait at the end get no answer.

    The script skips no frame, so a slow frame also delays those behind it.
    """
    count = max(2, math.ceil(seconds * fps))
    cpu_before_s = time.process_time()
    start = clock()
    delays_ms = []
    slowest_ms = 0.0
    for frame in range(count):
        arrival = start + frame / fps
        sleep(max(0.0, arrival - clock()))
        began = clock()
        answer_next()
        now = clock()
        delays_ms.append(1000 * (now - arrival))
        slowest_ms = max(slowest_ms, 1000 * (now - began))
        if now > start + count / fps:
            break
    return Served(delays_ms, count, slowest_ms, time.process_time() - cpu_before_s)


def wait_until(start: float) -> None:
    """Sleep until a reading of `time.time`, which all processes share."""
    time.sleep(max(0.0, start - time.time()))


def main() -> None:
    """Warm up on the first request, which describes the stream. Each later request starts a trial."""
    # The script's printing is part of its work. It goes to the null device, and the replies take the real output.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    settings, threads, video, stream_number = json.loads(sys.stdin.readline())
    lines = stream_script.answer_lines(settings, threads, endless_pictures(video, stream_number))

    def answer_next() -> None:
        print(next(lines), flush=True)

    for _ in range(_WARM_UP_FRAMES):
        answer_next()
    # This empty reply says that the stream is ready.
    print(json.dumps(None), file=replies, flush=True)
    for request in sys.stdin:
        fps, start, seconds = json.loads(request)
        wait_until(start)
        print(json.dumps(answer_every_frame(answer_next, fps, seconds)), file=replies, flush=True)


if __name__ == "__main__":
    main()
