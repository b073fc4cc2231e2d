"""What must be seen though real workers are stopped and continued. The costs are large, as tests share cores."""

import gc
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from statistics import median

import pytest
import torch
from helpers import write

import framecost
from framecost.bench.host.load import busiest_since, cpu_by_thread
from framecost.bench.timing.ready import uses_clocks_or_threads
from framecost.bench.timing.rounds import EFFORTS, Effort
from framecost.bench.workers.serving import OwnTime

on_linux = pytest.mark.skipif(not OwnTime.available, reason="needs Linux's scheduler statistics")

# The baseline computes for 40 ms, and each of the others adds as much.
PLANTED = """
import ctypes, itertools, threading, time, torch
def spin(clock=time.thread_time):
    end = clock() + 0.04
    while clock() < end:
        pass
class Net(torch.nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.extra, self.calls = extra, itertools.count()
    def forward(self, x):
        if type(x) is torch.Tensor:
            spin()
            self.extra(next(self.calls))
        return x + 1
def on_a_thread(call):
    helper = threading.Thread(target=spin)
    helper.start()
    helper.join()
def base(): return Net(lambda call: None)
def most_calls(): return Net(lambda call: call % 5 and spin())
def native_sleep(): return Net(lambda call, libc=ctypes.CDLL(None): libc.usleep(40_000))
def sleep(): return Net(lambda call: time.sleep(0.04))
def helper(): return Net(on_a_thread)
def wall_clock(): return Net(lambda call: call % 5 and spin(time.perf_counter))
"""
INPUT = ["--device", "cpu", "--threads", 1, "--frames", 2, "--size", 8, "--out", "out"]


def rows_of(cli, monkeypatch, *names):
    monkeypatch.setitem(EFFORTS, "quick", Effort(2, 0.35, 10, 0.01))
    write({"nets.py": PLANTED})
    models = [*(f"nets.py:{name}" for name in names), "--baseline", "nets.py:base"]
    done = cli("run", *models, *INPUT, "--effort", "quick", "--json")
    return {row["model"].removeprefix("nets.py:"): row for row in json.loads(done.out)}


@on_linux
def test_in_slices_a_cost_in_most_calls_and_a_sleep_outside_python_are_seen(cli, monkeypatch):
    rows = rows_of(cli, monkeypatch, "most_calls", "native_sleep")
    assert rows["base"]["latency_ms"] == pytest.approx(40, rel=0.05)
    for name in ("most_calls", "native_sleep"):
        assert (rows[name]["ratio_method"], rows[name]["latency_ratio"]) == ("slices", pytest.approx(2, rel=0.1))
        assert rows[name]["latency_ms"] == pytest.approx(rows["base"]["latency_ms"] * rows[name]["latency_ratio"])


def test_a_sleep_a_helper_thread_and_a_wait_for_the_clock_are_seen_in_whole_calls(cli, monkeypatch):
    rows = rows_of(cli, monkeypatch, "sleep", "helper", "wall_clock")
    for name in ("sleep", "helper", "wall_clock"):
        assert rows[name]["ratio_method"] == "whole calls"
        # Other tests may slow any call, and can speed up none.
        assert median(rows[name]["samples_ms"]) / rows[name]["levelled_by"] >= 79
        assert 1.3 < rows[name]["latency_ratio"] < 3


def test_a_sweeps_rows_follow_a_baseline_that_is_measured_again(cli, monkeypatch):
    monkeypatch.setitem(EFFORTS, "normal", Effort(2, 0.05, 10, 0.01))
    before = rows_of(cli, monkeypatch, "most_calls")["most_calls"]
    cli("run", "nets.py:base", "--baseline", "nets.py:base", *INPUT, "--effort", "normal")
    base, row = framecost.load("out").sort_values("model").itertuples()
    assert (base.run["effort"], row.latency_ratio) == ("normal", before["latency_ratio"])
    assert row.latency_ms / base.latency_ms == pytest.approx(row.latency_ratio, rel=1e-12)


def on_a_new_thread():
    helper = threading.Thread(target=int)
    helper.start()
    helper.join()


def test_clocks_and_threads_are_noticed_however_they_are_reached(request):
    # hypothesis reads the clock in every collection.
    gc.disable()
    request.addfinalizer(gc.enable)
    read, network, clip = time.monotonic_ns, framecost.create("lstm"), torch.ones(1, 3, 2, 16, 16)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        minding = [read, datetime.now, lambda: time.sleep(0), on_a_new_thread, lambda: pool.submit(int).result()]
        assert [uses_clocks_or_threads(lambda call=call: call()) for call in minding] == [True] * 5
    assert not uses_clocks_or_threads(lambda: (network(clip), time.thread_time()))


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
