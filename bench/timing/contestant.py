"""The worker's side of a timing round. A worker holds one case."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import nn

from framecost.bench.call import Call
from framecost.bench.case import Case
from framecost.bench.counting.movement import MOVERS
from framecost.bench.profiling.stopwatch import operator_times_ms
from framecost.bench.subject import build
from framecost.bench.timing.load import CpuReading
from framecost.bench.timing.memory import MemoryMeter, page_faults, settle_allocator
from framecost.bench.timing.sampler import Sampler, synchroniser
from framecost.bench.variants import require_same_output, to_channels_last, training_step

TURN_S = 0.03
_LONGEST_SPIN_MS = 300


@dataclass(frozen=True)
class Turn:
    samples_ms: list[float]
    page_faults: float
    flow_ms: float | None
    lost_share: float = 0.0


class _Contestant:
    def __init__(self, case: Case) -> None:
        torch.set_grad_enabled(False)
        self.case = case
        self.allocator = settle_allocator()
        self.subject = build(case)
        self.synchronise = synchroniser([torch.device(case.device)])
        self.compile_s: float | None = None

    def get_ready(self) -> None:
        call = self._optimised(self.subject.call())
        self.network = Sampler(self._step(call), self.synchronise)
        estimate_flow = self.subject.flow_call()
        self.flow = Sampler(estimate_flow, self.synchronise) if estimate_flow else None
        self.memory = MemoryMeter(self.case.device, self.subject.held_bytes())
        self.network.warm_up()

    def _step(self, call: Call) -> Callable[[], Any]:
        return training_step(call) if self.case.mode == "train" else call

    def _optimised(self, call: Call) -> Call:
        if self.case.optimize == "none":
            return call
        plain = call()
        if self.case.optimize == "channels-last":
            to_channels_last(call.module)
            require_same_output(plain, call(), self.case.optimize)
            return call
        compiled = Call(cast(nn.Module, torch.compile(call.module)), call.args, call.kwargs)
        start = time.perf_counter()
        output = self._step(compiled)()
        self.synchronise()
        self.compile_s = time.perf_counter() - start
        if self.case.mode == "inference":
            require_same_output(plain, output, self.case.optimize)
        return compiled


_contestant: _Contestant


def enter(case: Case, compiler_cache: str) -> None:
    global _contestant
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = compiler_cache
    _contestant = _Contestant(case)


def warm_up() -> float | None:
    """Returns the seconds spent compiling, if any."""
    _contestant.get_ready()
    return _contestant.compile_s


def sampler() -> Sampler:
    return _contestant.network


def module() -> nn.Module:
    return _contestant.subject.module


def time_flow() -> float | None:
    if _contestant.flow is None:
        return None
    _contestant.flow.clock = _contestant.network.clock
    return _contestant.flow.samples_ms(0)[0]


def take_turn() -> Turn:
    network = _contestant.network
    # The other workers have emptied the caches, which matters only to a short call.
    if network.typical_s < TURN_S:
        network.samples_ms(0)
    calls, faults = network.calls, page_faults()
    reading = CpuReading.now()
    samples = network.samples_ms(TURN_S)
    lost_share = reading.lost_share(_contestant.case.threads)
    faults_per_call = (page_faults() - faults) / (network.calls - calls)
    flow_ms = time_flow()
    wait_for_threads_to_sleep()
    return Turn(samples, faults_per_call, flow_ms, lost_share)


def peak_memory_mb() -> float:
    return _contestant.memory.peak_mb()


def time_movement() -> float:
    elapsed = sum(operator_times_ms(_contestant.network.call, _contestant.network.now, MOVERS).values())
    wait_for_threads_to_sleep()
    return elapsed


def backend() -> dict[str, Any]:
    """The settings outside the case that bear on its speed."""
    if _contestant.case.device != "cuda":
        return {"allocator": _contestant.allocator}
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
