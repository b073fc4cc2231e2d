"""Models whose calls do more than compute. As a script, it prints one model's median and mean in a plain loop.

python benchmarks/awkward_models.py housekeeping 1
"""

import fcntl
import gc
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext
from itertools import count
from pathlib import Path

import torch
from torch import nn

SLOW_ECHO = "import sys, time\nfor request in sys.stdin:\n    time.sleep(0.12)\n    print(request, end='', flush=True)"


class Surrounded(nn.Module):
    """Some tens of milliseconds of products, inside whatever `around` does."""

    def __init__(self, around=nullcontext):
        super().__init__()
        self.around = around
        self.layers = nn.Sequential(*(nn.Conv3d(64 if depth else 3, 64, 3, padding=1) for depth in range(12)))

    def forward(self, clip):
        with self.around():
            return self.layers(clip).mean((2, 3, 4))


def plain(frames=4, size=24):
    return Surrounded()


def overlapped(frames=4, size=24):
    echo = subprocess.Popen([sys.executable, "-c", SLOW_ECHO], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

    @contextmanager
    def while_another_process_answers():
        echo.stdin.write(b"\n")
        yield
        echo.stdout.readline()

    return Surrounded(while_another_process_answers)


def collects(frames=4, size=24):
    return Surrounded(lambda: nullcontext(gc.collect()))


def housekeeping(frames=4, size=24):
    calls = count()
    return Surrounded(lambda: nullcontext(next(calls) % 7 == 0 and sum(range(20_000_000))))


def locked(frames=4, size=24):
    @contextmanager
    def holding_a_lock():
        with Path("awkward.lock").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    return Surrounded(holding_a_lock)


def waits_for_a_tick(frames=4, size=24):
    @contextmanager
    def at_most_ten_a_second():
        end = time.monotonic() + 0.1
        yield
        while time.monotonic() < end:
            pass

    return Surrounded(at_most_ten_a_second)


def sets_threads(frames=4, size=24):
    torch.set_num_threads(1)
    return Surrounded()


if __name__ == "__main__":
    model, clip, times_ms = globals()[sys.argv[1]]().eval(), torch.randn(1, 3, 4, 24, 24), []
    torch.set_num_threads(int(sys.argv[2]))
    with torch.no_grad():
        for _ in range(77):
            start = time.perf_counter()
            model(clip)
            times_ms.append(1000 * (time.perf_counter() - start))
    print(statistics.median(times_ms[7:]), statistics.mean(times_ms[7:]))
