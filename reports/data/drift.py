"""Correct the times of several rounds for drift, which is the change in a machine's speed between them.

All the times of a round are multiplied by one factor, so its rows keep their order and their ratios.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from statistics import median

from framecost.bench.records.record import Record
from framecost.bench.records.scaling import at_another_speed
from framecost.reports.data import cells
from framecost.reports.data.comparing import round_of
from framecost.reports.data.naming import group

# The records of each round, under a key that identifies the round.
_Rounds = Mapping[Hashable, Sequence[Record]]


def _baseline_key(record: Record, baseline: str, baseline_macs: int | None) -> Hashable:
    """A key that is equal for a row and for its baseline's row.

    It holds the baseline's name and macs, and the axes that the two rows share, such as the input and the device.
    """
    case = record.case().but(model=baseline, options={}, backbone=None, classes=None, weights=None, layout=None)
    return case, baseline_macs


def _factors(rounds: _Rounds) -> dict[Hashable, float]:
    """The factor by which to multiply the times of each of one machine's rounds.

    A baseline is timed in every round that has a row to compare with it, but the baseline's own row holds the time
    from only one of those rounds. Each other round is scaled so that its time for the baseline matches that row.
    A round without such a baseline is scaled so that its control case takes the median time of all rounds' controls.
    """
    # The control case is so small that on a GPU it mostly times Python, which says nothing about the GPU's speed.
    control_ms = {
        key: members[0].reference_ms if members[0].device == "cpu" else None for key, members in rounds.items()
    }
    known_control_ms = [ms for ms in control_ms.values() if ms is not None]
    baseline_rows = [record for members in rounds.values() for record in members if cells.is_baseline(record)]
    baselines = group(baseline_rows, lambda record: _baseline_key(record, record.model, record.macs))
    factors: dict[Hashable, float] = {}

    def factor_from_control(round_key: Hashable) -> float:
        ms = control_ms[round_key]
        return 1 if ms is None else median(known_control_ms) / ms

    def factor_from_baseline(record: Record) -> float | None:
        """The factor for the record's round, if its baseline has exactly one row, and that is from another round."""
        if record.baseline is None or record.macs is None or record.extra_macs is None:
            return None
        if not (record.latency_ms and record.latency_ratio):
            return None
        matches = baselines.get(_baseline_key(record, record.baseline, record.macs - record.extra_macs), [])
        if len(matches) != 1:
            return None
        baseline = matches[0]
        if round_of(baseline) == round_of(record) or baseline.latency_ms is None:
            return None
        corrected_baseline_ms = factor_of(round_of(baseline)) * baseline.latency_ms
        return corrected_baseline_ms * record.latency_ratio / record.latency_ms

    def factor_of(round_key: Hashable) -> float:
        if round_key not in factors:
            # Two rounds may each hold a baseline of the other. Storing a first answer now ends that recursion.
            factors[round_key] = factor_from_control(round_key)
            from_baselines = [factor for factor in map(factor_from_baseline, rounds[round_key]) if factor is not None]
            if from_baselines:
                factors[round_key] = median(from_baselines)
        return factors[round_key]

    return {round_key: factor_of(round_key) for round_key in rounds}


def _corrected(record: Record, factor: float) -> Record:
    """A copy of the record with its times multiplied by `factor`."""
    scaled = at_another_speed(record, factor).but(drift_factor=factor)
    if not (scaled.latency_ms and scaled.interval_ms and record.reference_interval):
        return scaled
    # A corrected time is at least as uncertain as the row's ratio to the control case. So its interval gets the larger
    # of two relative widths: its own, and that of the ratio's interval.
    margin = max(math.sqrt(high / low) for low, high in (scaled.interval_ms, record.reference_interval))
    return scaled.but(interval_ms=(scaled.latency_ms / margin, scaled.latency_ms * margin))


def corrected_for_drift(records: Sequence[Record]) -> list[Record]:
    """The records, with the times of each machine's rounds brought to one speed."""
    corrected_by_id: dict[int, Record] = {}
    timed = [record for record in records if record.latency_ms and record.round]
    # A record's `column` is the name of its machine.
    for members in group(timed, lambda record: (record.column, record.device)).values():
        rounds: _Rounds = group(members, round_of)
        factors = _factors(rounds)
        if all(math.isclose(factor, 1) for factor in factors.values()):
            continue
        for record in members:
            corrected_by_id[id(record)] = _corrected(record, factors[round_of(record)])
    return [corrected_by_id.get(id(record), record) for record in records]
