"""The worker's side of a timing round. A worker holds one case."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from framecost.bench.counting.movement import MOVERS
from framecost.bench.host.load import CpuReading
from framecost.bench.host.machine import synchroniser
from framecost.bench.host.memory import MemoryMeter, page_faults, settle_allocator
from framecost.bench.records.case import Case
from framecost.bench.runtimes.tuned import optimised
from framecost.bench.timing.ceilings import product_gmacs_per_s
from framecost.bench.timing.conversions import conversions_ms
from framecost.bench.timing.live import Arrivals, LiveFeed, on_the_clock
from framecost.bench.timing.sampler import Sampler
from framecost.bench.timing.stopwatch import operator_times_ms
from framecost.bench.workload.build import build
from framecost.bench.workload.call import Call
from framecost.bench.workload.training import training_step

TURN_S = 0.03
# Enough frames for a 99th percentile, even at quick effort.
_STREAM_TURN_S = 0.6
_LONGEST_SPIN_MS = 300


@dataclass(frozen=True)
class Turn:
    samples_ms: list[float]
    page_faults: float
    flow_ms: float | None
    lost_share: float = 0.0
    arrivals: Arrivals | None = None


class _Contestant:
    def __init__(self, case: Case) -> None:
        torch.set_grad_enabled(False)
        self.case = case
        self.allocator = settle_allocator()
        self.workload = build(case)
        self.synchronise = synchroniser([torch.device(case.device)])
        self.compile_s: float | None = None
        self.optimizations: list[str] = []

    def get_ready(self, *, graphs: bool) -> None:
        self.call, self.optimizations, self.compile_s = optimised(
            self.workload.call(), self.case, self.synchronise, graphs=graphs
        )
        self.network = Sampler(self._step(self.call), self.synchronise)
        estimate_flow = self.workload.flow_call()
        self.flow = Sampler(estimate_flow, self.synchronise) if estimate_flow else None
        # The plain model is no longer needed, and must not count as the variant's memory.
        self.workload = replace(self.workload, plain=self.call, own_inputs=None)
        self.memory = MemoryMeter(self.case.device, self.workload.held_bytes())
        self.network.warm_up()
        if self.case.mode == "stream":
            self.network.block = 1

    def _step(self, call: Call) -> Callable[[], Any]:
        if self.case.mode == "stream":
            return LiveFeed(call.module, self.case)
        return training_step(call) if self.case.mode == "train" else call


_contestant: _Contestant


def enter(case: Case, compiler_cache: str) -> None:
    global _contestant
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = compiler_cache
    _contestant = _Contestant(case)


def warm_up(*, graphs: bool = True) -> float | None:
    """Returns the seconds spent compiling, if any."""
    _contestant.get_ready(graphs=graphs)
    return _contestant.compile_s


def sampler() -> Sampler:
    return _contestant.network


def call() -> Call:
    return _contestant.call


def time_flow() -> float | None:
    if _contestant.flow is None:
        return None
    _contestant.flow.clock = _contestant.network.clock
    return _contestant.flow.samples_ms(0)[0]


def take_turn() -> Turn:
    network, case = _contestant.network, _contestant.case
    # The other workers have emptied the caches, which matters only to a short call.
    if network.typical_s < TURN_S:
        network.samples_ms(0)
    calls, faults = network.calls, page_faults()
    reading, arrivals = CpuReading.now(), None
    if case.fps:
        samples, arrivals = on_the_clock(network, case.fps, _STREAM_TURN_S)
    else:
        samples = network.samples_ms(_STREAM_TURN_S if case.mode == "stream" else TURN_S)
    lost_share = reading.lost_share(case.threads)
    faults_per_call = (page_faults() - faults) / (network.calls - calls)
    flow_ms = time_flow()
    wait_for_threads_to_sleep()
    return Turn(samples, faults_per_call, flow_ms, lost_share, arrivals)


def peak_memory_mb() -> float:
    return _contestant.memory.peak_mb()


def time_movement() -> tuple[float, float | None] | None:
    """In operators that move data, and in conversions inside convolutions. None if they cannot be timed apart."""
    network, case = _contestant.network, _contestant.case
    if case.optimize == "compile" or "CUDA graph" in _contestant.optimizations:
        return None
    moving = sum(operator_times_ms(network.call, network.now, MOVERS).values())
    converting = sum(conversions_ms(_contestant.call.module, network.call).values()) if case.device == "cpu" else None
    wait_for_threads_to_sleep()
    return moving, converting


def ceiling() -> float:
    rate = product_gmacs_per_s(_contestant.case.dtype, _contestant.case.device)
    wait_for_threads_to_sleep()
    return rate


def facts() -> dict[str, Any]:
    """Record fields that need no clock."""
    found: dict[str, Any] = {"backend": _backend(), "optimizations": _contestant.optimizations}
    if isinstance(feed := _contestant.network.call, LiveFeed):
        found |= {"stream_method": feed.stream.method, "look_ahead_frames": feed.stream.look_ahead}
        found["state_bytes"] = feed.state_bytes()
    return found


def _backend() -> dict[str, Any]:
    """The settings outside the case that bear on its speed."""
    if _contestant.case.device != "cuda":
        keeps = any("keeps freed pages" in change for change in _contestant.optimizations)
        return {"allocator": "glibc, keeping its pages" if keeps else _contestant.allocator}
    return {
        "matmul_tf32": torch.backends.cuda.matmul.allow_tf32,
        "cudnn_tf32": torch.backends.cudnn.allow_tf32,
        "cudnn_benchmark": torch.backends.cudnn.benchmark,
        "cudnn_deterministic": torch.backends.cudnn.deterministic,
    }


def wait_for_threads_to_sleep() -> None:
    """OpenMP threads spin after their work, and would take a core from the next worker."""
    for _ in range(_LONGEST_SPIN_MS // 5):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return
