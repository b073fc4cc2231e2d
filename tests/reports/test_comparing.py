"""One figure, and one comparison."""

import pytest
from helpers import record

from framecost.reports.data.cells import LATENCY, MACS, PEAK_MEMORY, plain_columns
from framecost.reports.data.comparing import compare


def timed(ms, **fields):
    return record(latency_ms=ms, interval_ms=(0.9 * ms, 1.1 * ms), **fields)


@pytest.mark.parametrize(("ms", "busy", "sign"), [(20, False, 1), (20, True, 0), (11, False, 0), (5, True, -1)])
def test_a_time_is_larger_only_beyond_its_interval_and_on_a_quiet_machine(ms, busy, sign):
    first, second = timed(ms, busy=busy), timed(10)
    assert compare(first, second)[:2] == (ms / 10, sign) and compare(second, first).sign == -sign


def test_other_inputs_and_lower_bounds_are_not_compared():
    assert compare(timed(20, frames=16), timed(10)) is None
    assert compare(timed(20, frames=16), timed(10), any_input=True).ratio == 2
    assert compare(record(macs=3), record(macs=2), MACS)[:2] == (1.5, 1)
    assert compare(record(macs=3), record(macs=2, uncounted=["aten::fft"]), MACS) is None
    assert compare(record(peak_memory_mb=100.5), record(peak_memory_mb=100), PEAK_MEMORY).sign == 0


def test_a_figure_reads_alike_in_a_cell_and_in_full():
    row = timed(12.3456, macs=1_234_567_890, uncounted=["aten::fft"], busy=True)
    assert (MACS(row), LATENCY(row), LATENCY.with_marks(timed(10).but(interval_ms=(9, 10.45)))) == (
        "≥1.235",
        "12.3",
        "10.0 ±5%",
    )
    in_full = [cell(row) for cell in plain_columns(["macs", "latency_ms"]).values()]
    assert in_full == ["≥1.23456789", "12.3456", "11.111", "13.5802", "busy"]
