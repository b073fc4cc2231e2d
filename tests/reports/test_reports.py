import pytest
from helpers import record
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from framecost.reports.data import figures
from framecost.reports.data.joining import join
from framecost.reports.formats.document import Table
from framecost.reports.formats.exports import write_report
from framecost.reports.formats.markdown import markdown_table, render
from framecost.reports.pages.comparison import comparison
from framecost.reports.pages.kinds import report_of
from framecost.reports.pages.sweep import View


@given(st.text("ab_*|`[]()<>\\$&~#;! ", min_size=1).filter(str.strip))
def test_users_text_stays_text_in_markdown(text):
    tokens = MarkdownIt("commonmark").enable("table").parse(markdown_table(Table("t", ["A", "B"], [[text, "x"]])))
    *_, cell, neighbour = (token for token in tokens if token.type == "inline")
    assert {child.type for child in cell.children} == {"text"}
    assert "".join(child.content for child in cell.children) == " ".join(text.split())
    assert neighbour.content == "x"


@pytest.mark.parametrize(("value", "text"), [(0, "0"), (1024, "0.00102"), (-786_432, "-0.786"), (123.4e6, "123")])
def test_only_zero_reads_as_zero(value, text):
    assert figures.number(value, 1e6) == text


def test_the_articles_rows_come_first_and_in_its_order():
    records = [record("pool-max"), record("shift", article_row=(7, "Shift")), record(article_row=(0, "Pooling"))]
    report = comparison(records)
    assert [row[0] for row in report.main.rows] == ["Pooling: pool-avg", "Shift: shift"]
    assert {row[0] for row in report.screen.rows} == {"pool-max", "shift", "pool-avg"}


def test_failures_and_lower_bounds_are_visible(tmp_path):
    timed = {"latency_ms": 2, "interval_ms": (1, 3)}
    records = [record("_$x^$", macs=10**9, uncounted=["my::scan"], **timed), record(status="timeout", error="Slow.")]
    report = write_report(comparison(records).document, tmp_path).report.read_text()
    assert "≥1.000" in report
    assert "no formula for my::scan" in report
    assert "pool-avg: timeout. Slow." in report


def test_a_profile_that_failed_gets_a_report_with_its_cause():
    failed = record(kind="profile", status="timeout", error="No answer within 4 s.")
    assert "No answer within 4 s." in render(report_of(join({"": [failed]})).document)


def test_benchmarks_that_were_saved_without_their_samples_can_be_compared():
    rows = [
        record(name, "pytest", macs=10, latency_ms=ms, quartiles_ms=(ms - 1, ms + 1), samples_per_process=[50])
        for name, ms in (("small", 10), ("large", 30))
    ]
    shown = report_of(join({"": rows}), View(metric="latency_ms")).main
    assert [row[-1] for row in shown.rows] == ["10.0", "30.0"]


def test_a_benchmarks_marks_follow_the_unit_of_its_time():
    row = record("mine", "pytest", latency_ms=5.39, quartiles_ms=(5, 6), samples_per_process=[50], slow_kernel="conv")
    assert "a call takes 5.39 ms (slow kernel) for mine." in render(report_of(join({"": [row]})).document)
