"""Macs and bytes of every operator in every layer, from one real call."""

from collections import Counter, defaultdict
from functools import partial
from typing import Any

import torch
from torch import nn

from framecost.bench.counting.arithmetic import FORWARD_FORMULAS, may_multiply, touches_nothing
from framecost.bench.counting.movement import MOVERS, bytes_read, bytes_written, is_dense
from framecost.bench.counting.tally import Tally, tallying
from framecost.bench.workload.call import Call, tensors_in

Site = tuple[str, str]


def kind_of(operator: str, macs: int = 0) -> str:
    """An operator's kind of work. Normalisation, pooling and reductions count as elementwise."""
    if operator in MOVERS:
        return "movement"
    return "arithmetic" if macs or operator in FORWARD_FORMULAS or may_multiply(operator) else "elementwise"


class Traffic(Tally):
    # A profile shows the work that is done, and not the work that it stands for.
    counts_as_plain = False

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.sites: dict[Site, Counter[str]] = defaultdict(Counter)

    def add(self, operator: str, *, macs: int) -> None:
        before = self.macs
        super().add(operator, macs=macs)
        if self.macs > before:
            self.sites[self.running[-1][0], operator]["macs"] += macs

    def watch(self, name: str, given: dict[str, Any], run: partial[Any]) -> Any:
        result = super().watch(name, given, run)
        if touches_nothing(name, run.func):
            return result
        dense = all(map(is_dense, tensors_in((given, result))))
        written = bytes_written(result) if dense else 0
        if dense and name in MOVERS:
            total = MOVERS[name](given, result)
            # A scatter returns all of its target, and writes only a part.
            written = written if written <= total else total // 2
            read = total - written
        else:
            read = bytes_read([value for key, value in given.items() if key != "out"]) if dense else 0
        self.sites[self.running[-1][0], name].update(calls=1, bytes_read=read, bytes_written=written)
        return result


def traffic_of(call: Call) -> Traffic:
    call.get_ready()
    with torch.no_grad(), tallying(call.module, Traffic) as traffic:
        call()
    return traffic
