"""The committed reference results still say what their records and the code say."""

import re
import shlex

import pandas as pd
import pytest
from helpers import record as make_record
from reference_counts import CASES_BY_MODEL, check_counts
from reference_findings import macs_and_time
from reference_pages import HOME, ROOT, RUNS, command_of, front_page, records_in, report_in, stored_runs

from framecost.bench.planning.reading import make_suite
from framecost.reports.data.cells import MACS, PARAMS, added_time, sees_order
from framecost.reports.data.figures import Figure
from framecost.reports.formats.markdown import render
from framecost.reports.sections.findings import macs_mislead

MEND = "Run: python benchmarks/reference.py --render-only"
each_run = pytest.mark.parametrize("run", stored_runs(), ids=lambda run: f"{run.parent.name}/{run.name}")


def test_every_run_is_stored():
    assert {run.name for run in stored_runs()} == set(RUNS)


@each_run
def test_the_report_is_what_its_records_render_to(run):
    text = (run / "report.md").read_text(encoding="utf-8")
    assert text == render(report_in(run)), MEND
    assert set(re.findall(r"\]\((.+\.png)\)", text)) == {plot.name for plot in run.glob("*.png")}


def test_the_front_page_is_what_the_records_render_to():
    assert (HOME / "README.md").read_text(encoding="utf-8") == front_page(), MEND


@each_run
def test_the_records_come_from_the_committed_suites(run):
    records = records_in(run)
    words = command_of(run.name, records[0].device)
    assert {(record.run.command, record.status) for record in records} == {(shlex.join(["framecost", *words]), "ok")}
    if "--suite" in words:
        suite = make_suite(ROOT / words[words.index("--suite") + 1], {})
        asked = {"model": suite.models} | suite.shared_axes()
        assert {axis: {getattr(r, axis) for r in records} for axis in asked} == {a: set(v) for a, v in asked.items()}
        assert len(records) == len(suite.models) * suite.cases_per_model()
        effort = words[words.index("--effort") + 1] if "--effort" in words else suite.effort
        assert {record.run.effort for record in records} == {effort}


@pytest.mark.parametrize("cases", CASES_BY_MODEL.values(), ids=CASES_BY_MODEL)
def test_the_exact_counts_are_still_the_codes(cases):
    """One case of each model. tests/docs recounts all of them."""
    check_counts(*next(iter(cases.items())))


def test_a_finding_needs_a_difference_beyond_the_interval():
    def beside(model, macs, low, high):
        timing = {"latency_ratio": (low + high) / 2, "ratio_interval": (low, high)}
        return make_record(model, macs=macs, extra_macs=macs - 100, baseline="base", **timing)

    vague, quick = beside("vague", 100, 0.9, 9), beside("quick", 200, 1.3, 1.5)
    assert macs_and_time([vague]) == []
    assert macs_and_time([vague, quick]) == [
        "Beside base, quick has 2.00 times the macs, and takes 1.40 (1.30–1.50) times as long."
    ]


def test_the_worst_ranking_has_the_largest_factor_in_macs():
    figures = {"lean": (1, 50), "middle": (3, 10), "heavy": (8, 40), "heaviest": (20, 100)}
    records = [
        make_record(name, macs=g * 10**9, latency_ms=ms, interval_ms=(ms - 1, ms + 1))
        for name, (g, ms) in figures.items()
    ]
    assert macs_mislead(records) == ["Macs can mislead: heavy has 8.0 times as many as lean, and is faster."]


def test_the_readmes_advice_on_long_clips_has_the_measured_figures():
    advice = re.search(r"at 64 frames it adds (\d+)%, divided attention (\d+)%, and .+ (\d+)%", readme_opening())
    ratios = {row.model: row.latency_ratio for row in records_in(HOME / "amd-epyc-2-cores/lengths") if row.frames == 64}
    measured = [round(100 * (ratios[f"attention-{kind}"] - 1)) for kind in ("joint", "divided", "window")]
    assert list(map(int, advice.groups())) == measured


def readme_opening():
    return (ROOT / "README.md").read_text(encoding="utf-8").partition("\n## ")[0]


def test_the_readmes_table_is_what_the_reference_runs_measured():
    opening = readme_opening()
    (picture,) = re.findall(r"\]\((.+\.png)\)", opening)
    on_cpu = {record.model: record for record in records_in((ROOT / picture).parent)}
    longer = {row.model: row for row in records_in(HOME / "amd-epyc-2-cores/lengths") if row.frames == 32}
    on_h100 = {row.model: row.estimates[0] for row in records_in(HOME / "amd-epyc-2-cores/h100-32-frames")}
    rows = [line.strip("| ").split(" | ") for line in opening.splitlines() if line.startswith("| `")]
    assert len(rows) >= 8
    for name, *shown in rows:
        cpu = on_cpu[name.strip("`")]
        estimate = on_h100[cpu.model]
        h100_ms = str(Figure(estimate.latency_ms, "estimated", estimate.latency_range, 2))
        added = [added_time(cpu), added_time(longer[cpu.model])]
        assert shown == [PARAMS(cpu), MACS(cpu), sees_order(cpu), *added, h100_ms]
    measured = pd.read_csv(ROOT / "benchmarks/h100.csv").query("dtype == 'autocast' and batch == 16").set_index("model")
    named = re.findall(r"(\d+) ms with `(\S+)`", opening)
    assert named and all(round(measured.ms[model]) == int(ms) for ms, model in named)
