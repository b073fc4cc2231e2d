"""Layout conversions inside oneDNN's convolutions. torch's profiler cannot see them, but oneDNN's log times them."""

import os
from collections import defaultdict
from collections.abc import Callable
from tempfile import TemporaryFile
from typing import Any

import torch
from torch import nn

from framecost.bench.timing.stopwatch import following_layers

_ENTER, _LEAVE = "framecost enters ", "framecost leaves"


def conversions_ms(module: nn.Module, call: Callable[[], Any]) -> dict[str, float]:
    """Make the call, and time its conversions by layer. It borrows standard output, so it is for workers."""
    if not torch.backends.mkldnn.is_available():
        call()
        return {}

    def say(line: str) -> None:
        os.write(1, f"\n{line}\n".encode())

    with TemporaryFile("w+", errors="replace") as log:
        output = os.dup(1)
        os.dup2(log.fileno(), 1)
        try:
            with (
                following_layers(module, lambda name: say(_ENTER + name), lambda: say(_LEAVE)),
                torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON),
            ):
                call()
        finally:
            os.dup2(output, 1)
            os.close(output)
        log.seek(0)
        return reorders_in(log.read())


def reorders_in(log: str) -> dict[str, float]:
    times_ms: dict[str, float] = defaultdict(float)
    running = [""]
    for line in log.splitlines():
        if line.startswith(_ENTER):
            running.append(line.removeprefix(_ENTER))
        elif line == _LEAVE:
            running.pop()
        elif "_verbose," in line and ",exec,cpu,reorder," in line:
            times_ms[running[-1]] += float(line.rpartition(",")[2])
    return dict(times_ms)
