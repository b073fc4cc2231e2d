"""The choice of a model for cameras, on records with chosen figures."""

import pytest
from helpers import record

from framecost.bench.records.streams import Capacity
from framecost.bench.streams.capacity import CountStreams
from framecost.commands.terminal import screenful
from framecost.reports.data.joining import join
from framecost.reports.pages.sweep import View, sweep_report


def counted(model, streams, memory_mb=100, *, busy=False, limit="time", order="sensitive", **fields):
    frames = {"deadline_ms": 1000 / 30, "frames_arrived": 200, "frames_missed": 1, "p99_ms": 30}
    found = Capacity(streams=streams, limit=limit, busy=busy, threads=1, memory_mb=memory_mb, **frames)
    fields = {"mode": "stream", "fps": 30, "runtime": "openvino", "order": order, "capacity": found} | fields
    return record(model, "sweep", latency_ms=20, interval_ms=(19, 21), p99_ms=25, **fields)


def report(*records, **view):
    return sweep_report(join({"": records}), View(**view))


BLIND, SEEING = counted("blind", 9, order="invariant"), counted("seeing", 6, 200)


def test_a_model_that_sees_order_wins_and_the_blind_one_is_named():
    kept = {"export_folder": "my exports", "stream_files": ["seeing.py"]}
    answer, reason, *_ = report(BLIND, SEEING.but(**kept), counted("slower", 2)).findings
    assert answer.startswith("Choose seeing on openvino: this machine sustains 6 streams at 30 frames a second")
    assert answer.endswith("python 'my exports/seeing.py' VIDEO")
    assert reason.endswith("blind on openvino sustains 9, but is blind to order.")


def test_accuracy_decides_among_those_that_qualify():
    rows = BLIND.but(accuracy=70), SEEING.but(accuracy=60), counted("late", 0, accuracy=90), counted("unscored", 3)
    answer, reason, *_ = report(*rows).findings
    assert answer.startswith("Choose blind") and "It is blind to order" in reason and "leaving out unscored" in reason


def test_the_budget_is_for_all_streams_together():
    found = report(SEEING, counted("lean", 4, 110, limit="search"), counted("large", 9, 600), budget_mb=500)
    assert [row[2] for row in found.screen.rows] == ["4 (by memory)", "2 (by memory)", "0 (by memory)"]
    assert "sustains 4 streams" in found.findings[0] and "440 of the 500 MB" in found.findings[0]
    assert SEEING.but(run=SEEING.run.but(budget_mb=500)).streams == 2


@pytest.mark.parametrize(
    ("row", "view", "advice"),
    [
        (SEEING, {"budget_mb": 150}, "raise --budget-mb to 201"),
        # 80 ms is four fifths of a tenth of a second.
        (counted("late", 0, samples_ms=[70, 80]), {}, "lower --fps to 10"),
        (SEEING, {"budget_ms": 28}, "Give this --budget-ms to framecost run"),
    ],
)
def test_if_nothing_qualifies_it_says_what_to_change(row, view, advice):
    answer = report(row, **view).findings[0]
    assert answer.startswith("No candidate sustains") and advice in answer


def test_a_busy_count_is_no_capacity_and_is_measured_again():
    busy = counted("busy", 2, busy=True)
    found = report(SEEING, busy)
    assert "unknown" in found.findings[0] and "Choose" not in str(found.findings) and busy.streams is None
    assert [CountStreams(None, True, None).is_still_good(row) for row in (SEEING, busy)] == [True, False]


def test_the_table_fits_a_terminal_and_shows_what_failed(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    late = counted("shift", 0, options={"causal": True}, runtime="onnxruntime", accuracy=74.1)
    found = report(late, SEEING, counted("broken", 5, status="error", error="It raised."))
    assert [row[2] for row in found.screen.rows] == ["6", "0 (too slow)", "error"]
    assert all(word in screenful(found) for header in found.screen.headers for word in header.split())
