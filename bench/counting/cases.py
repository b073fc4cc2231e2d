"""Count a case."""

from dataclasses import asdict
from typing import Any

from framecost.bench.case import Case
from framecost.bench.counting.counter import Cost, count_shapes
from framecost.bench.counting.fvcore_count import count_with_fvcore
from framecost.bench.subject import build, build_shapes


def count_case(case: Case) -> Cost:
    return count_shapes(build_shapes(case).call(), case.device)


def count_fields(case: Case) -> dict[str, Any]:
    cost = count_case(case)
    names = ("params", "macs", "attention_macs", "bytes_moved", "uncounted", "counted_by")
    return {name: getattr(cost, name) for name in names}


def fvcore_fields(case: Case) -> dict[str, Any]:
    return asdict(count_with_fvcore(build(case).call()))


def extra_fields(own: dict[str, Any], baseline: Case, theirs: dict[str, Any]) -> dict[str, Any]:
    shared = [name for name in ("params", "macs", "bytes_moved") if name in own and name in theirs]
    return {"baseline": baseline.model} | {f"extra_{name}": own[name] - theirs[name] for name in shared}
