"""Reports on records whose figures follow known laws."""

import csv
import io
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import FORMAT_1, MACHINE, record
from hypothesis import given
from hypothesis import strategies as st

from framecost.bench.records.store import write_records
from framecost.reports.data.drift import corrected_for_drift
from framecost.reports.data.joining import join
from framecost.reports.formats.document import Table
from framecost.reports.formats.exports import csv_table, write_report
from framecost.reports.formats.latex import latex_table
from framecost.reports.formats.markdown import render
from framecost.reports.pages.comparison import paper_table
from framecost.reports.pages.kinds import report_of
from framecost.reports.pages.sweep import View, sweep_report


def timed(model, frames, macs, ms, *, round=1, drift=1, **fields):
    reference = {"reference_ms": 10 * drift, "reference_ratio": ms / 10, "reference_interval": (ms / 10.2, ms / 9.8)}
    time = {"latency_ms": ms * drift, "interval_ms": (0.98 * ms * drift, 1.02 * ms * drift), "round": round}
    return record(model, "sweep", frames=frames, macs=macs, **time, **reference, **fields)


def tables(records, **view):
    return {b.name: b for b in report_of(join({"": records}), View(**view)).document if isinstance(b, Table)}


def test_exponents_see_through_drift():
    growth = [{"says": "T²", "amount": t**2} for t in (2, 4, 8)]
    records = [
        timed("m", t, 5 * t**2, t**1.5, round=t, drift=t, growth=g) for t, g in zip((2, 4, 8), growth, strict=True)
    ]
    found = tables(records)
    assert found["exponents"].rows == [["m", "T = 2–8", "T²", "2.00", "–", "2.00", "1.50 †", "–"]]
    # The typical round is four times as slow as the model's formula.
    assert [cell.split()[0] for cell in found["latency_ms-against-T"].rows[0][1:]] == ["11.3", "32.0", "90.5"]
    assert "corrected for the drift" in found["latency_ms-against-T"].caption
    assert [row[found["cases"].headers.index("Round")] for row in found["cases"].rows] == ["2", "4", "8"]


@given(st.lists(st.tuples(st.floats(1, 100), st.integers(1, 3), st.floats(0.7, 1.4)), min_size=2, max_size=9))
def test_a_correction_keeps_the_ratios_within_each_round(rows):
    records = [
        # A row's own ratio to the control is noisy, and must not move it past its neighbours.
        timed(f"m{at}", 8, 100, ms, round=number, drift=number).but(reference_ratio=noise * ms / 10)
        for at, (ms, number, noise) in enumerate(rows)
    ]
    factors = {}
    for before, after in zip(records, corrected_for_drift(records), strict=True):
        factor = after.latency_ms / before.latency_ms
        assert factor == pytest.approx(factors.setdefault(before.round, factor))


def test_a_row_follows_a_baseline_that_was_measured_again_and_keeps_its_shares():
    compared = {"baseline": "base", "extra_macs": 0, "reference_ms": None}
    row = timed("m", 8, 100, 30, latency_ratio=1.5, movement_ms=3, ceiling_gmacs_per_s=100).but(**compared)
    baseline = timed("base", 8, 100, 40, round=2, latency_ratio=1, ratio_interval=(1, 1)).but(**compared)
    row, baseline = corrected_for_drift([row, baseline])
    assert (baseline.latency_ms, row.latency_ms, row.movement_ms, row.ceiling_gmacs_per_s) == (40, 60, 6, 50)


def test_the_crossover_by_macs_and_by_the_clock():
    lengths = (4, 8, 16, 32)
    joint = [timed("attention-joint", t, 10 * t * t, t * t) for t in lengths]
    divided = [timed("attention-divided", t, 105 * t, 16 * t) for t in lengths]
    (row,) = tables(joint + divided)["crossovers"].rows
    assert row[:2] == ["attention-divided", "attention-joint"]
    # At T=16 the clock cannot tell them apart.
    assert row[3:5] == ["between T=8 and 16; from 11 by interpolation", "between T=8 and 32"]


def test_sparse_attention_wins_from_the_length_after_which_it_always_does():
    def rows(model, times, megabytes, **fields):
        figures = zip((2, 4, 8, 16), times, megabytes, strict=True)
        return [timed(model, t, t, ms, peak_memory_mb=mb, size=224, **fields) for t, ms, mb in figures]

    dense = rows("attention-joint", (10, 20, 40, 100), (50, 60, 80, 120))
    unfused = rows("attention-joint", (90, 90, 90, 900), (90, 90, 90, 900), options={"fused": False})
    # Its lead at T=2 does not last, since at T=4 it only ties.
    tile = rows("attention-tile", (5, 20, 30, 50), (50, 60, 90, 150))
    radial = rows("attention-radial", (20, 30, 50, 100), (40, 50, 60, 60))
    chunks = rows("attention-chunk-causal", (5, 9, 20, 40), (48, 57, 76, 114))
    found = report_of(join({"": tile + radial + chunks + dense + unfused}), View()).findings
    of_tile, of_radial, of_chunks = (next(f for f in found if name in f) for name in ("-tile", "-radial", "-chunk"))
    assert "wins in time from 1,568 tokens (T=8; not at 784), and loses in memory even at 3,136" in of_tile
    assert re.search(r"0\.50.* times the time and 1\.25 times the memory", of_tile)
    assert "ties in time even at 3,136 tokens, and wins in memory from 392 tokens" in of_radial
    assert "wins in time from 392 tokens" in of_chunks and "within 10% in memory" in of_chunks


def test_divided_overtakes_joint_where_the_formulas_say(cli):
    cli("run", "attention-joint", "attention-divided", "--frames", "4,8,32", "--counts-only", "--out", "out")
    n, d = 49, 384

    def excess(t):
        """Divided's macs minus joint's in one block."""
        linear = 5 * d * d * n * t + 4 * d * d * (t - 1)
        return linear + 2 * d * (n * t * t + t * (n + 1) ** 2 - (n * t + 1) ** 2)

    first = next(t for t in range(8, 33) if excess(t) < 0)
    assert f"between T=8 and 32; from {first} by interpolation" in Path("out/report.md").read_text()


def in_processes(ms, **fields):
    """Two equal samples in each process."""
    samples = {"samples_ms": [each for each in ms for _ in range(2)], "samples_per_process": [2] * len(ms)}
    return timed("m", 8, 100, sorted(ms)[len(ms) // 2], **samples, **fields)


def test_a_speed_up_is_the_quotient_of_its_times_with_an_interval_that_holds_for_the_pairs_too():
    # The machine's speed moves by a factor of four, and the quotients are 1, 2 and 4.
    found = tables([in_processes([10, 80, 80], threads=1), in_processes([10, 40, 20], threads=2)])
    margin = 2 ** (4.303 / 3**0.5)  # Student's t for two degrees of freedom, and log2 quotients with a deviation of 1
    assert found["speedup-by-threads"].rows == [["m", "2", "80.0", "20.0", f"4.00 ({2 / margin:.2f}–{4 * margin:.2f})"]]


def test_a_speed_up_across_rounds_is_corrected_and_marked():
    found = tables([timed("m", 8, 100, 30), timed("m", 8, 100, 10, optimize="tuned", round=2, drift=3)])
    assert found["speedup-by-optimize"].rows == [["m", "tuned", "60.0", "20.0", "3.00 †"]]


def test_a_caption_names_an_unusual_way_of_running():
    assert "float32, 1 thread, Test CPU" in tables([timed("m", 8, 100, 30)])["cases"].caption
    caption = tables([timed("m", 8, 100, 30, mode="train", optimize="compile")])["cases"].caption
    assert "mode train, optimize compile" in caption


@pytest.mark.parametrize(("flow_ms", "warned"), [(None, True), (5, False)])
def test_an_estimator_that_nothing_used_is_a_problem(flow_ms, warned):
    document = sweep_report([timed("m", 8, 100, 30, flow="dis", flow_ms=flow_ms)], View()).document
    assert ("--flow had no effect" in render(document)) == warned


def test_wrongly_ranked_pairs_are_beyond_noise_and_drift():
    records = [
        timed("lean", 8, 100, 30),
        timed("heavy", 8, 300, 10),
        timed("close", 8, 299, 10.1),
        timed("drifted", 8, 50, 5, round=2, drift=10),
        timed("far", 8, 60, 20, round=2, drift=10),
    ]
    rows = tables(records)["ranked-wrongly"].rows
    assert rows == [
        ["lean", "heavy", "0.333", "3.00"],
        ["lean", "close", "0.334", "2.97"],
        ["far", "heavy", "0.200", "2.00 †"],
    ]


def test_timed_and_untimed_series_plot_together(tmp_path):
    counted = [record(f"m{n}", "sweep", frames=t, macs=t, batch=2) for n in range(9) for t in (2, 4)]
    write_report(
        sweep_report(join({"": [*counted, timed("a", 2, 2, 1), timed("a", 4, 4, 2)]}), View()).document, tmp_path
    )
    assert len(list(tmp_path.glob("against-T-*.png"))) == 2


def test_a_batch_does_not_multiply_the_cost_of_a_view():
    row = paper_table([record(batch=2, params=1, macs=4 * 10**9, views=(10, 3))]).rows[0]
    assert row[4:6] == ["2.000 × 10 × 3", "60.00"]


def test_a_papers_table_as_csv_has_one_figure_in_each_cell():
    timing = {"latency_ms": 5, "interval_ms": (4, 6.25), "noisy": True, "peak_memory_mb": 7}
    table = paper_table([record(params=10**6, macs=2 * 10**9, views=(10, 3), accuracy=70, **timing)])
    assert csv_table(table).splitlines()[1] == "pool-avg,8,112,1,2.000,10,3,60.00,5,4,6.25,noisy,7,70.0"


def test_a_papers_caption_names_the_classes():
    caption = paper_table([record("a", classes=51, baseline="b"), record("my.py:f")]).caption
    assert "with 51 classes (or for my.py:f its own)." in caption


def test_joined_runs_do_not_share_a_round():
    folders = {name: [timed(name, t, t, t, round=t) for t in (1, 2)] for name in ("a", "b")}
    assert [row.round for row in join(folders)] == [1, 2, 3, 4]


def test_a_report_with_another_budget_says_how_to_repeat_it():
    assert "framecost report DIR --budget-ms=50\n" in render(
        sweep_report([timed("a", 2, 2, 1)], View(budget_ms=50)).document
    )


def test_budgets():
    records = [timed("a", t, t, 10 * t, peak_memory_mb=t) for t in (2, 4, 8)]
    records += [timed("b", t, t, t, peak_memory_mb=30 * t) for t in (2, 4, 8)]
    records += [timed("tie", 2, 2, 41, peak_memory_mb=1), timed("flow", 2, 2, 30, flow_ms=30, peak_memory_mb=1)]
    assert tables(records, budget_ms=40.5, budget_mb=100)["budget"].rows == [
        ["a", "4", "40.0 (uncertain)", "4.00", "T=8: 80.0 ms"],
        ["b", "2", "2.00", "60.0", "T=4: 120 MB"],
        ["tie", "none", "–", "–", "T=2: 41.0 ms (uncertain)"],
        ["flow", "none", "–", "–", "T=2: 60.0 ms"],
    ]


@pytest.fixture
def machines(tmp_path):
    for name, speed, machine in [
        ("a", 1, MACHINE),
        ("twin", 2, MACHINE),
        ("b", 4, MACHINE.model_copy(update={"accelerator": "GPU"})),
    ]:
        (tmp_path / name).mkdir()
        write_records(tmp_path / name, [timed("m", t, t * 10**9, t / speed, machine=machine) for t in (4, 8)])


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("a b", [["model", "frames", "Test CPU, 2 cores", "GPU"], ["m", "4", "4", "1"], ["m", "8", "8", "2"]]),
        (
            "a twin",
            [
                ["model", "frames", "Test CPU, 2 cores [a]", "Test CPU, 2 cores [twin]"],
                ["m", "4", "4", "2"],
                ["m", "8", "8", "4"],
            ],
        ),
        (
            "b --rows machine --columns frames --metric macs",
            [["machine", "model", "T=4", "T=8"], ["GPU", "m", "4", "8"]],
        ),
    ],
)
def test_joining_machines(cli, machines, words, expected):
    done = cli("report", *words.split(), "--format", "csv", "--out", "joined")
    assert list(csv.reader(io.StringIO(done.out))) == expected
    assert Path("joined/tables/pivot.csv").read_text() == done.out


@pytest.mark.parametrize(
    ("words", "message"),
    [("a --metric latency", "latency_ms"), ("a --rows frame", "Did you mean frames"), ("a b --out a", "other results")],
)
def test_a_bad_report_request(cli, machines, words, message):
    done = cli("report", *words.split())
    assert (done.status, message in done.err) == (2, True)


AWKWARD = ["=SUM(A1)", "[x] *y*", r"a_b & 100% #1 $ {\input} ~^<>|`", "é × ± ≥ − – † 8² 10⁹ --flag", "αλΩ ≤ ≈"]


def test_csv_keeps_text_as_text_and_numbers_as_numbers():
    table = Table("t", ["A", "B"], [["=SUM(A1)", "-1,024"], ['a,"b"', "–"], ["@x", "+0.5"]])
    assert list(csv.reader(io.StringIO(csv_table(table))))[1:] == [
        ["'=SUM(A1)", "-1024"],
        ['a,"b"', ""],
        ["'@x", "0.5"],
    ]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_every_table_compiles_as_latex_and_with_graphicx_fits_the_page(cli, tmp_path):
    exported = [latex_table(Table("t", ["A"], [[text] for text in AWKWARD], " ".join(AWKWARD)))]
    for sample in FORMAT_1.iterdir():
        assert cli("report", sample, "--format", "latex", "--out", sample.name).status == 0
        exported += [path.read_text() for path in Path(sample.name, "tables").iterdir()]
    body = "\n\\clearpage\n".join(exported)
    preamble = r"\documentclass{article}\usepackage{booktabs}"
    # The first table is set where graphicx's command is unknown.
    without = "{\\let\\resizebox\\undefined\n" + latex_table(Table("u", ["A"], [["x"]])) + "}"
    Path("paper.tex").write_text(
        f"{preamble}\\usepackage{{graphicx}}\\begin{{document}}\n{without}\n{body}\\end{{document}}"
    )
    compiled = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper.tex"], capture_output=True, text=True, errors="replace"
    )
    assert compiled.returncode == 0, compiled.stdout[-2000:]
    # A caption's line may stick out a little.
    assert max(map(float, re.findall(r"Overfull .hbox .([\d.]+)pt", compiled.stdout)), default=0) < 50
    assert len(exported) > 20


def test_a_streams_budget_is_for_its_99th_percentile_and_state_has_no_largest_t():
    def live(model, frames, p99, method):
        return timed(model, frames, 1, 20, mode="stream", p99_ms=p99, stream_method=method, peak_memory_mb=1)

    records = [live("window", 4, 24, "window"), live("window", 8, 28, "window")]
    records += [live("quick", 4, 21, "state"), live("quick", 8, 22, "state"), live("late", 8, 28, "state")]
    assert [row[:3] + row[4:] for row in tables(records, budget_ms=25)["budget"].rows] == [
        ["window", "4", "24.0 (p99)", "T=8: 28.0 ms (p99)"],
        ["quick", "any", "22.0 (p99)", "it carries state, so T sets no cost"],
        ["late", "none", "–", "28.0 ms (p99)"],
    ]
