"""The time that a call spends in operators that only move data."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from framecost.bench.counting.dispatch import OperatorWatcher
from framecost.bench.counting.movement import MOVERS


class _MovementClock(OperatorWatcher):
    def __init__(self, synchronise: Callable[[], None]) -> None:
        super().__init__()
        self.synchronise = synchronise
        self.seconds = 0.0

    def watch(self, name: str, given: dict[str, Any], run: partial[Any]) -> Any:
        if name not in MOVERS:
            return run()
        self.synchronise()
        start = time.perf_counter()
        result = run()
        self.synchronise()
        self.seconds += time.perf_counter() - start
        return result


def movement_ms(call: Callable[[], Any], synchronise: Callable[[], None]) -> float:
    clock = _MovementClock(synchronise)
    with torch.no_grad(), clock:
        call()
    return 1000 * clock.seconds
