"""What must be seen though real workers are stopped and continued. The costs are large, as tests share cores."""

import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import pytest
from helpers import write

from framecost.bench.host.load import busiest_since, cpu_by_thread
from framecost.bench.timing.effort import EFFORTS, Effort
from framecost.bench.workers.serving import OwnTime

on_linux = pytest.mark.skipif(not OwnTime.available, reason="needs Linux's scheduler statistics")

# The baseline computes for 40 ms, and each of the others adds as much. `overlapped` and `pipelined` take 160 ms.
PLANTED = """
import ctypes, fcntl, itertools, sqlite3, subprocess, sys, threading, time, torch
LIBC = ctypes.CDLL(None)
def spin(clock=time.thread_time, seconds=0.04):
    end = clock() + seconds
    while clock() < end:
        pass
class Net(torch.nn.Module):
    def __init__(self, extra=lambda call: None, before=lambda: None):
        super().__init__()
        self.extra, self.before, self.calls = extra, before, itertools.count()
    def forward(self, x):
        if type(x) is torch.Tensor:
            held = self.before()
            spin()
            self.extra(next(self.calls))
        return x + 1
def on_a_thread(call):
    helper = threading.Thread(target=spin)
    helper.start()
    helper.join()
def native_clock():
    reading = (ctypes.c_long * 2)()
    LIBC.clock_gettime(time.CLOCK_MONOTONIC, reading)
    return reading[0] + reading[1] / 1e9
def answers_after(seconds):
    code = f"import sys, time\\nfor line in sys.stdin:\\n    time.sleep({seconds})\\n    print(flush=True)"
    return subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1, bufsize=0)
def base(): return Net()
def most_calls(): return Net(lambda call: call % 5 and spin())
def native_sleep(): return Net(lambda call: LIBC.usleep(40_000))
def helper(): return Net(on_a_thread)
def wall_clock(): return Net(lambda call: call % 5 and spin(native_clock))
def overlapped():
    other = answers_after(0.16)
    return Net(lambda call: other.stdout.readline(), lambda: other.stdin.write(b"\\n"))
def pipelined():
    other = answers_after(0.12)
    other.stdin.write(b"\\n")
    return Net(lambda call: other.stdin.write(b"\\n"), other.stdout.readline)
def lock():
    fcntl.flock(file := open("model.lock", "w"), fcntl.LOCK_EX)
    return file
def locked(copy=0): return Net(before=lock)
def logs(copy=0):
    run = lambda statement, log=sqlite3.connect("log.db", 1, isolation_level=None): log.execute(statement)
    run("pragma synchronous = off")
    return Net(lambda call: run("commit"), lambda: run("begin exclusive"))
"""
INPUT = ["--device", "cpu", "--threads", 1, "--frames", 2, "--size", 8, "--out", "out"]


@pytest.fixture
def run(cli, monkeypatch):
    monkeypatch.setitem(EFFORTS, "quick", Effort(2, 0.35, 10, 0.01))
    write({"nets.py": PLANTED})
    return lambda *words: json.loads(cli("run", *words, *INPUT, "--effort", "quick", "--json").out)


@on_linux
def test_in_slices_a_sleep_outside_python_is_seen(run, monkeypatch):
    # Other tests' work could make the check of the clock fail, and then the round would not be in slices.
    monkeypatch.setattr("framecost.bench.timing.rounds.slices_are_true", lambda workers, clock: True)
    base, row = run("nets.py:base", "nets.py:native_sleep", "--baseline", "nets.py:base")
    assert base["latency_ms"] == pytest.approx(40, rel=0.05)
    # The true ratio is 2, and a clock that missed the sleep would give 1. Under load, a pause may overlap some of it.
    assert row["ratio_method"] == "slices" and 1.6 < row["latency_ratio"] < 2.2


@pytest.mark.parametrize(
    "name",
    [
        "overlapped",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("most_calls", "helper", "wall_clock", "pipelined")),
    ],
)
def test_a_wait_that_would_run_out_during_a_pause_is_seen(run, name):
    (row,) = (row for row in run(f"nets.py:{name}", "--baseline", "nets.py:base") if row["model"].endswith(name))
    # Other tests may slow any call, and can speed up none.
    true_ms = 160 if name in ("overlapped", "pipelined") else 80
    assert median(row["samples_ms"]) / row["levelled_by"] >= true_ms - 4
    assert 1.3 < row["latency_ratio"] < 1.5 * true_ms / 40


@pytest.mark.slow
@pytest.mark.parametrize("name", ["locked", "logs"])
def test_cases_that_share_a_lock_do_not_wait_for_each_other(run, name):
    rows = run(f"nets.py:{name}", "--set", "copy=0,1", "--timeout", 20)
    assert [row["status"] for row in rows] == ["ok", "ok"]
    assert all(39 < min(row["samples_ms"]) < 48 for row in rows)


@on_linux
def test_only_threads_that_worked_are_busy():
    def spin():
        end = time.thread_time() + 0.05
        while time.thread_time() < end:
            pass
        return threading.get_native_id()

    with ThreadPoolExecutor(1) as working, ThreadPoolExecutor(1) as idle:
        resting, before = idle.submit(threading.get_native_id).result(), cpu_by_thread()
        helper = working.submit(spin).result()
        assert helper in busiest_since(before) and resting not in busiest_since(before)


@on_linux
def test_the_clock_leaves_out_most_of_its_own_readings():
    clock, cpu = OwnTime(), time.thread_time()
    readings = [clock() for _ in range(2000)]
    assert readings[-1] - readings[0] < 0.5 * (time.thread_time() - cpu)


@on_linux
def test_the_clock_counts_a_sleep_but_not_another_process():
    clock, cores = OwnTime(), os.sched_getaffinity(0)
    start = clock()
    time.sleep(0.05)
    assert clock() - start >= 0.045
    os.sched_setaffinity(0, {min(cores)})
    rival = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        start, wall, cpu = clock(), time.perf_counter(), time.thread_time()
        while time.thread_time() - cpu < 0.15:
            pass
        assert clock() - start < 0.75 * (time.perf_counter() - wall)
    finally:
        rival.kill()
        os.sched_setaffinity(0, cores)
