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
    kept = {"export_folder": "my exports", "stream_files": ["seeing.py"], "weights": "w.pt"}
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


def decoding(row, **fields):
    return row.but(video="door.mp4", capacity=row.capacity.but(includes_decoding=True, **fields))


def test_the_answer_says_whether_it_includes_decoding_and_the_two_are_never_ranked_together():
    without, with_decoding = report(BLIND.but(order="sensitive"), decoding(SEEING)).findings[:2]
    assert "9 streams" in without and "on decoded frames" in without
    assert "6 streams" in with_decoding and "decoding included" in with_decoding


def test_the_advised_rate_allows_for_decoding():
    late = decoding(counted("late", 0, samples_ms=[5]), slowest_ms=80)
    assert "lower --fps to 10" in report(late).findings[0]


@pytest.mark.parametrize(
    ("fields", "is_said"), [({}, True), ({"weights": "w.pt"}, False), ({"counted_by": "graph"}, False)]
)
@pytest.mark.parametrize("row", [SEEING, record("clip", "sweep", latency_ms=20, interval_ms=(19, 21))])
def test_the_terminal_says_that_an_export_is_untrained(row, fields, is_said):
    assert ("untrained" in screenful(report(row.but(export_folder="ex", **fields), BLIND))) == is_said


@pytest.mark.parametrize(
    ("fields", "largest_t"),
    [
        ({}, "4"),
        ({"mode": "stream"}, "unknown"),
        ({"mode": "stream", "fps": 30}, "unknown"),
        ({"runtime": "onnxruntime"}, "unknown"),
        ({"optimize": "tuned"}, "unknown"),
    ],
)
def test_counts_give_no_verdict_on_memory_that_only_a_run_shows(fields, largest_t):
    found = report(record("a", "sweep", frames=4, macs=1, estimated_memory_mb=0.045, **fields), budget_mb=100)
    assert found.screen.rows[0][1] == largest_t
    assert ("--counts-only" in found.findings[0]) == (largest_t == "unknown")


def test_the_longest_window_is_held_to_the_memory_of_its_whole_process():
    rows = [counted("a", 3, memory_mb, frames=frames, peak_memory_mb=1) for frames, memory_mb in ((4, 90), (8, 110))]
    assert any("(T=4" in finding for finding in report(*rows, budget_mb=100).findings)


def test_clips_beside_counted_streams_are_still_held_to_the_budget():
    clips = record("seeing", "sweep", frames=SEEING.frames, latency_ms=20, interval_ms=(19, 21), peak_memory_mb=700)
    findings = report(SEEING, clips, budget_mb=500).findings
    assert findings[0].startswith("Choose seeing on openvino:") and any("None of the" in each for each in findings)
