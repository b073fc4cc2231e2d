"""Correct the times of several rounds for the machine's drift, so that a report has one set of figures.

Each round gets one factor, so its rows keep their order and their ratios.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from statistics import median

from framecost.bench.records.record import Record
from framecost.bench.records.scaling import at_another_speed
from framecost.reports.data import cells
from framecost.reports.data.comparing import round_of
from framecost.reports.data.naming import group

_Rounds = Mapping[Hashable, Sequence[Record]]


def _setting(record: Record, model: str | None, macs: int | None) -> Hashable:
    """What a row shares with its baseline's row, given that baseline's name and macs."""
    return record.case().but(
        model=model or "", options={}, backbone=None, classes=None, weights=None, layout=None
    ), macs


def _factors(rounds: _Rounds) -> dict[Hashable, float]:
    """The factor of each of one machine's rounds.

    A baseline is timed in every round that has a row to compare with it, and its own row shows one of these rounds.
    The other rounds are scaled to that row. A round without such a baseline is scaled to the typical control case.
    """
    controls = {name: members[0].reference_ms for name, members in rounds.items()}
    known_controls = [ms for ms in controls.values() if ms is not None]
    rows = [record for members in rounds.values() for record in members if cells.is_baseline(record)]
    baselines = group(rows, lambda record: _setting(record, record.model, record.macs))
    factors: dict[Hashable, float] = {}

    def through_baseline(record: Record) -> float | None:
        if record.macs is None or record.extra_macs is None or not (record.latency_ms and record.latency_ratio):
            return None
        found = baselines.get(_setting(record, record.baseline, record.macs - record.extra_macs), [])
        if len(found) != 1 or round_of(found[0]) == round_of(record) or found[0].latency_ms is None:
            return None
        return factor_of(round_of(found[0])) * found[0].latency_ms * record.latency_ratio / record.latency_ms

    def factor_of(name: Hashable) -> float:
        if name not in factors:
            # This is set first, so that two rounds which hold each other's baselines do not ask each other forever.
            control_ms = controls[name]
            factors[name] = 1 if control_ms is None else median(known_controls) / control_ms
            if found := list(filter(None, map(through_baseline, rounds[name]))):
                factors[name] = median(found)
        return factors[name]

    return {name: factor_of(name) for name in rounds}


def _corrected(record: Record, factor: float) -> Record:
    scaled = at_another_speed(record, factor).but(drift_factor=factor)
    if not (scaled.latency_ms and scaled.interval_ms and record.reference_interval):
        return scaled
    # The correction is no surer than the row's ratio to the control case.
    margin = max(math.sqrt(high / low) for low, high in (scaled.interval_ms, record.reference_interval))
    return scaled.but(interval_ms=(scaled.latency_ms / margin, scaled.latency_ms * margin))


def corrected_for_drift(records: Sequence[Record]) -> list[Record]:
    """The records, with the times of each machine's rounds brought to one speed."""
    corrected: dict[int, Record] = {}
    timed = (record for record in records if record.latency_ms and record.round)
    for members in group(timed, lambda record: (record.column, record.device)).values():
        rounds: _Rounds = group(members, round_of)
        factors = _factors(rounds)
        if not all(math.isclose(factor, 1) for factor in factors.values()):
            corrected |= {id(record): _corrected(record, factors[round_of(record)]) for record in members}
    return [corrected.get(id(record), record) for record in records]
