"""What a reader sees first: the terminal, a pull request's summary, and a table in a paper."""

import re

import pytest
from helpers import ROOT, record
from reference_pages import records_in, stored_runs

from framecost.commands.terminal import screenful
from framecost.reports.data.joining import join
from framecost.reports.formats.document import Table, unfolded
from framecost.reports.formats.latex import latex_table
from framecost.reports.formats.markdown import render
from framecost.reports.pages.gate import summary
from framecost.reports.pages.kinds import report_of

STORED = [*stored_runs(), *(file.parent for file in sorted(ROOT.glob("tests/data/*/*/results.jsonl")))]
each_run = pytest.mark.parametrize("run", STORED, ids=lambda run: f"{run.parent.name}/{run.name}")


def report_on(kind, *rows):
    return report_of(join({"": [row.but(run=row.run.but(kind=kind)) for row in rows]}))


def timed(model, ms, **fields):
    return record(model, macs=10**9, params=1, latency_ms=ms, interval_ms=(0.99 * ms, 1.01 * ms), **fields)


@each_run
def test_the_terminal_has_a_table_one_line_of_setting_three_findings_and_no_legend(run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    screen = screenful(report_of(records_in(run)))
    _, setting, findings = screen.split("\n\n")
    assert "\n" not in setting and 1 <= len(re.findall(r"(?m)^- ", findings)) <= 3
    assert sum(set(line) == {"─"} for line in screen.splitlines()) == 1
    assert max(map(len, screen.splitlines())) <= 80 and not re.search(r"[*‡†?#]|multiply-accumulates", screen)


@pytest.mark.parametrize("kind", ["efficiency", "comparison", "sweep"])
def test_the_first_finding_is_about_the_users_model(kind):
    rows = [timed("shift", 10), timed("timm:resnet18", 80), timed("my.py:build", 20), record("lstm", status="error")]
    first, second, *_ = report_on(kind, *rows).findings
    assert first.startswith("my.py:build takes 20.0 ms") and "2.00 times as long as shift" in first
    assert "lstm (error)" in second


def test_in_a_sweep_too():
    costs = {"lstm": 1, "my.py:build": 1.5, "shift": 2}
    rows = [timed(model, frames**power, frames=frames) for model, power in costs.items() for frames in (4, 16)]
    assert report_on("sweep", *rows).findings[0] == "From T=4 to 16, time grows 8.0-fold for my.py:build."


def test_that_the_users_model_failed_comes_first():
    report = report_on("efficiency", timed("shift", 10), record("my.py:build", status="error"))
    assert "my.py:build (error)" in report.findings[0]


@pytest.mark.parametrize("cases", [1, 5, 40])
def test_a_pull_requests_summary_has_twelve_lines_before_its_details(cases):
    (stored,) = records_in(ROOT / "tests/data/51b1450/gate")
    rows = [stored.but(gate=stored.gate.but(name=f"net-{number}"), notes=["A note."]) for number in range(cases)]
    opening, details = render(summary(rows)).split("<details>")
    assert len(opening.splitlines()) <= 12 and "net-0: slower, +3.0%" in opening and "--accept" in opening
    assert all(f"| net-{number} " in details for number in range(cases))


def test_latex_gets_a_column_for_each_part_of_the_setting_that_differs():
    rows = [timed("shift", 1, backbone="resnet18"), timed("attention-joint", 2, backbone="vit-s16", frames=3, batch=2)]
    for table in unfolded(report_on("comparison", *rows).document):
        if isinstance(table, Table) and len(table.rows) == 2:
            assert all(text in latex_table(table) for text in ("resnet18", "vit-s16", "Batch")), table.name
            assert re.search(r"& 3 (&|\$\\times)", latex_table(table)), table.name
    assert "Backbone" not in latex_table(report_on("comparison", rows[0], rows[0].but(model="lstm")).main)


@each_run
def test_no_stored_table_in_latex_mixes_backbones_without_saying_so(run):
    records = records_in(run)
    backbones = {each.model: each.backbone for each in records if each.backbone}
    for table in (block for block in unfolded(report_of(records).document) if isinstance(block, Table)):
        named = {backbones.get(re.split(r"[ ,]", row[0].rpartition(": ")[2])[0]) for row in table.rows}
        if len(named - {None}) > 1:
            assert "Backbone" in latex_table(table), table.name


def test_latex_has_minus_signs_and_keeps_hyphens():
    shown = latex_table(Table("t", ["Model", "Change"], [["ResNet-50", "-2% (-3 to -1)"]]))
    assert r"ResNet-50 & $-$2\% ($-$3 to $-$1)" in shown
