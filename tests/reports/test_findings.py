"""Findings, the terminal's screen and the paper's table, on records with chosen figures."""

import re

import pytest
from helpers import FORMAT_1, record
from hypothesis import given
from hypothesis import strategies as st
from reference_pages import records_in, stored_runs

from framecost.commands.terminal import screenful
from framecost.reports.data import figures
from framecost.reports.data.joining import join
from framecost.reports.data.words import listed
from framecost.reports.formats.document import Bullets, Folded, Heading, Table
from framecost.reports.formats.latex import latex_table
from framecost.reports.formats.markdown import render
from framecost.reports.pages.comparison import paper_table
from framecost.reports.pages.kinds import report_of
from framecost.reports.pages.sweep import View
from framecost.reports.sections import findings, runtimes

STORED = [*stored_runs(), *(path for path in FORMAT_1.iterdir() if path.is_dir() and path.name != "gate")]
each_report = pytest.mark.parametrize("folder", STORED, ids=lambda path: f"{path.parent.name}/{path.name}")


def beside(model, low, high, macs=100, **fields):
    """A row beside a baseline of 100 macs and 10 ms."""
    ratio = (low + high) / 2
    timing = {"latency_ms": 10 * ratio, "interval_ms": (10 * low, 10 * high), "latency_ratio": ratio}
    return record(
        model, macs=macs, extra_macs=macs - 100, baseline="base", ratio_interval=(low, high), **timing, **fields
    )


def test_the_findings_of_a_comparison_follow_its_intervals():
    rows = [
        beside("blind", 0.99, 1.01, order="invariant"),
        beside("cheap", 1.01, 1.03, order="sensitive", extra_bytes_moved=5 * 10**6, bytes_moved=6 * 10**6),
        beside("vague", 0.9, 1.16, 101, order="sensitive"),
        beside("lean", 0.4, 0.6, 30, order="sensitive"),
        beside("heavy", 1.9, 2.1, 300, order="sensitive"),
        beside("near", 1.7, 1.95, 200),
        beside("doubted", 8, 10, doubts={"latency": "It caches."}).withheld(),
    ]
    assert findings.against_baselines(rows) == [
        "Seeing order can cost under 5% of the baseline's time: cheap +2.0% (1.0 to 3.0).",
        "heavy adds the largest share to its baseline's time: +100% (90 to 110), for +200% in macs. "
        "Within the noise of that: near.",
        "cheap adds no macs, yet takes 2.0% longer. It moves 5.00 MB more data.",
        "Less arithmetic saves time in lean: 50%.",
    ]


def test_order_is_cheap_only_as_a_small_cost_over_a_blind_baseline():
    cheap = beside("cheap", 1.01, 1.03, order="sensitive")
    baseline = beside(cheap.baseline, 1, 1, order="invariant")
    assert findings.cheapest_order_sensitivity([baseline, cheap])
    for rows in (
        [baseline.but(order="sensitive"), cheap],
        [baseline, beside("saving", 0.1, 0.2, order="sensitive")],
    ):
        assert findings.cheapest_order_sensitivity(rows) == []
    dear = [baseline, beside("dear", 1.2, 1.3, order="sensitive"), beside("dearer", 2, 2.1, order="sensitive")]
    assert findings.cheapest_order_sensitivity(dear)[0].startswith(
        "The cheapest addition that lets a baseline see order is dear:"
    )


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [(1.1, 1.2, "is slower than"), (0.8, 0.9, "is faster than"), (0.9, 1.3, "cannot be told")],
)
def test_a_verdict_needs_the_whole_interval(low, high, verdict):
    (sentence,) = findings.against_baselines([beside("m", low, high)])
    assert sentence.startswith(f"m {verdict}")


def test_the_fastest_is_named_only_if_it_is_clear():
    def timed(model, ms, margin):
        return record(model, latency_ms=ms, interval_ms=(ms - margin, ms + margin))

    (clear,) = findings.fastest([timed("b", 30, 1), timed("a", 10, 1), timed("c", 11, 1)])
    assert re.fullmatch(r"a is the fastest, at 10.0 ms ±1\d%, within the noise of c. b takes 3.0 times as long.", clear)
    assert "cannot be told" in findings.fastest([timed("b", 12, 3), timed("a", 10, 3)])[0]


@each_report
def test_a_report_opens_with_findings_and_explains_the_main_terms_at_once(folder):
    title, found, *_ = document = report_of(records_in(folder)).document
    assert isinstance(title, Heading) and isinstance(found, Bullets) and found.items
    paragraphs = [part for part in render(document).split("\n\n") if not part.startswith(("#", "<", "```"))]
    if uses := [at for at, part in enumerate(paragraphs) if re.search(r"\bmacs\b|GMAC", part)]:
        # A table is followed by its caption and its notes.
        assert any("Macs are multiply-accumulates" in part for part in paragraphs[uses[0] : uses[0] + 4])


def test_a_wider_terminal_gets_more_columns_and_no_figure_is_cut(monkeypatch):
    report = report_of(records_in(next(run for run in stored_runs() if run.name == "paper")))
    shown = {}
    for width in (80, 200):
        monkeypatch.setenv("COLUMNS", str(width))
        shown[width] = screenful(report)
    for row in report.screen.rows:
        assert all(cell in shown[200] for cell in row)
        assert row[0] in shown[80] and row[report.screen.headers.index("Added time")] in shown[80]
    assert "Moved (MB)" in shown[200] and "Moved" not in shown[80]


def test_the_article_has_each_formula_beside_its_measurement_and_the_claims_come_last():
    report = report_of(records_in(next(run for run in stored_runs() if run.name == "paper")))
    lstm = dict(zip(report.main.headers, report.main.rows[1], strict=True))
    width, hidden, classes = 2048, 256, 400
    # nn.LSTM has two biases, and the classifier then reads the hidden state.
    extra = 4 * hidden * (width + hidden + 2) - classes * (width - hidden)
    assert (lstm["Extra params: formula"], lstm["Extra params (M)"]) == ("4h(d + h + 1)", f"+{extra / 1e6:.2f}")
    assert isinstance(report.document[-1], Folded) and "claims" in report.document[-1].summary


@given(st.booleans(), st.booleans(), st.booleans())
def test_a_papers_caption_is_two_sentences_about_its_columns(timed, has_views, has_accuracy):
    fields = {"latency_ms": 5, "interval_ms": (4, 6), "peak_memory_mb": 3} if timed else {}
    fields |= {"views": (10, 3)} if has_views else {}
    fields |= {"accuracy": 79.1, "accuracy_text": "79.10"} if has_accuracy else {}
    table = paper_table([record(params=10**6, macs=10**9, classes=400, **fields)])
    assert len(re.findall(r"\.( |$)", table.caption)) == 2 and len(table.caption.split()) <= 45
    for word, is_there in {"latency": timed, "memory": timed, "view": has_views, "accuracy": has_accuracy}.items():
        assert (word in table.caption.lower()) == (word in " ".join(table.headers).lower()) == is_there
    assert ("79.10" in latex_table(table)) == has_accuracy


def swept(fraction, blocks, ms):
    options = {"fraction": fraction, "blocks": blocks}
    return record("shift", "sweep", options=options, macs=9, latency_ms=ms, interval_ms=(ms - 1, ms + 1))


def test_an_ablation_names_its_options_in_the_caption_of_the_main_table_and_of_a_plot():
    rows = [swept(fraction, blocks, 10 + 8 * fraction * blocks) for fraction in (0.25, 0.5, 1) for blocks in (1, 4)]
    report = report_of(join({"": rows}))
    named = "Ablation of shift over fraction and blocks"
    assert report.main.caption.startswith(named) and f"![{named}](ablation-1.png)" in render(report.document)
    assert [[cell.split()[0] for cell in row[1:]] for row in report.screen.rows] == [
        ["1", "12.0", "14.0", "18.0"],
        ["4", "18.0", "26.0", "42.0"],
    ]


def test_a_sweep_says_how_far_time_grows():
    laws = {"linear": lambda t: t, "square": lambda t: t * t}
    rows = [
        record(name, "sweep", frames=t, macs=t, latency_ms=law(t), interval_ms=(law(t), law(t)))
        for name, law in laws.items()
        for t in (2, 4, 8)
    ]
    expected = "From T=2 to 8, time grows between 4.0-fold for linear and 16-fold for square."
    assert report_of(join({"": rows})).findings[0] == expected


def test_models_that_grow_alike_get_one_figure():
    rows = [
        record(name, "sweep", frames=t, macs=t, latency_ms=t + fixed, interval_ms=(t + fixed, t + fixed))
        for name, fixed in (("a", 0), ("b", 0.01))
        for t in (2, 4)
    ]
    assert report_of(join({"": rows})).findings[0] == "From T=2 to 4, time grows 2.0-fold for each."


def test_a_baseline_whose_time_is_withheld_gives_no_ratio():
    base = beside("base", 1, 1, doubts={"latency": "It caches."})
    report = report_of(join({"": [base, beside("m", 49, 51)]}))
    assert "4900" not in str([report.findings, report.screen.rows]) and "withheld" in report.screen.rows[0]


def test_a_table_on_two_runtimes_ranks_each_model_on_both():
    times = {("a", "torch"): 10, ("b", "torch"): 20, ("a", "openvino"): 8, ("b", "openvino"): 4}
    rows = [record(m, runtime=way, latency_ms=ms, interval_ms=(ms - 1, ms + 1)) for (m, way), ms in times.items()]
    report = report_of(join({"": rows}))
    assert [[cell[:3] for cell in row] for row in report.screen.rows] == [
        ["a", "1st", "2nd"],
        ["b", "2nd", "1st"],
    ]
    assert report.findings == [
        "openvino takes 0.40 times as long as torch, in geometric mean over 2 models.",
        "The ranking changes: b takes 2.00 times as long as a on torch, and 0.50 times on openvino.",
    ]


def on_runtimes(times, **fields):
    return [record(m, runtime=way, latency_ms=ms, interval_ms=(ms, ms), **fields) for (m, way), ms in times.items()]


CACHES = {"latency": "It caches."}


def test_a_withheld_time_is_neither_ranked_nor_compared_across_runtimes():
    rows = on_runtimes({("a", "torch"): 10, ("a", "openvino"): 5, ("b", "openvino"): 50})
    report = report_of(join({"": rows + on_runtimes({("b", "torch"): 1}, doubts=CACHES)}))
    assert [[cell[:4] for cell in row] for row in report.screen.rows] == [["a", "10.0", "1st:"], ["b", "–", "2nd:"]]
    assert report.findings == ["openvino takes 0.50 times as long as torch."]


def test_only_rows_with_the_same_input_are_ranked():
    rows = on_runtimes({("a", "torch"): 10, ("a", "openvino"): 5, ("b", "torch"): 7, ("b", "openvino"): 6})
    rows += on_runtimes({("short", "torch"): 1, ("short", "openvino"): 20}, frames=1)
    report = report_of(join({"": rows}))
    ranks = {row[0]: [cell.rpartition(":")[0] for cell in row[2:]] for row in report.screen.rows}
    assert ranks == {"a": ["2nd", "1st"], "b": ["1st", "2nd"], "short": ["", ""]}
    assert report.screen.headers[1] == "Input"
    on_torch = [row.but(macs=int(row.latency_ms)) for row in rows if row.runtime == "torch"]
    said = report.findings + findings.fastest(on_torch) + findings.fewest_macs(on_torch)
    assert "short" not in " ".join(said) and "b is the fastest at " in " ".join(said)


def test_a_papers_table_names_backbones_where_they_differ():
    rows = [record("a", backbone="resnet18"), record("b", backbone="vit-s16")]
    assert [row[1] for row in paper_table(rows).rows] == ["resnet18", "vit-s16"]
    assert "Backbone" not in paper_table(rows[:1]).headers
    assert "resnet18" in paper_table(rows[:1]).notes
    assert "resnet18" not in paper_table(rows).notes


def test_one_finding_covers_every_row_with_optical_flow():
    flows = {"torch": 16, "onnxruntime": 21, "openvino": 12}
    rows = [row for way, ms in flows.items() for row in on_runtimes({("a", way): 10}, flow_ms=ms)]
    report = report_of(join({"": rows}))
    assert report.findings[1:] == ["a also needs optical flow, which takes another 12.0 to 21.0 ms."]
    assert "Ranks leave out optical flow." in report.screen.caption
    three = [rows[0].but(model=name) for name in "abc"]
    assert findings.flow_findings(three) == ["a, b and c also need optical flow, which takes another 16.0 ms."]


@pytest.mark.parametrize("run", ["sweep", "networks", "movement", "pans"])
def test_no_finding_gives_a_withheld_time(run):
    def unmarked(records):
        about_time = r"A (call|video) \w+ [\d.]+ ms|ms a video|cheapest|in time|of a call|budget"
        return [line for line in report_of(records).findings if re.search(about_time, line)]

    records = records_in([folder for folder in STORED if folder.name == run][-1])
    assert unmarked(records) and not unmarked([each.but(doubts=CACHES) for each in records])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"doubts": CACHES}, "withheld"),
        ({"doubts": {"flow": "No OpenCV."}}, "flow not timed"),
        ({"uncounted": ["work outside torch"], "resident_mb": 400}, "400 MB"),
    ],
)
def test_what_was_not_measured_fits_no_budget(fields, cause):
    row = record("a", "sweep", frames=4, latency_ms=10, interval_ms=(9, 11), peak_memory_mb=1, **fields)
    (shown,) = report_of(join({"": [row]}), View(budget_ms=20, budget_mb=50)).screen.rows
    assert (shown[1], shown[-1]) == ("unknown" if row.doubts else "none", f"T=4: {cause}")


def test_a_withheld_time_breaks_no_tie_in_accuracy():
    sure = records_in(next(run for run in stored_runs() if run.name == "pans"))[0].but(model="sure")
    cached = sure.but(model="cached", latency_ms=1, interval_ms=(1, 1), doubts=CACHES)
    assert report_of([cached, sure]).findings[0].startswith("The fastest of the most accurate is sure:")


@pytest.mark.parametrize("fps", [30, None])
def test_a_stream_whose_time_is_withheld_does_not_keep_up(fps):
    timing = {"latency_ms": 1, "interval_ms": (1, 1), "p99_ms": 1, "frames_arrived": 50, "frames_missed": 0}
    stream = record("a", "sweep", mode="stream", fps=fps, **timing)
    said = [" ".join(report_of(join({"": [row]})).findings) for row in (stream, stream.but(doubts=CACHES))]
    assert [bool(re.search("keep up|sustains", each)) for each in said] == [True, False]


def test_two_models_under_one_label_make_two_series():
    rows = [
        record(model, "sweep", label=label, frames=t, macs=t)
        for model, label, t in (("a", "X", 2), ("a", None, 4), ("b", "X", 8))
    ]
    assert [row[0] for row in report_of(join({"": rows})).screen.rows] == ["X (a)", "X (b)"]


def test_a_busy_time_is_marked_and_is_not_ranked_against_a_quiet_one():
    def said(busy):
        rows = [
            record("lean", macs=1, latency_ms=300, interval_ms=(290, 310), busy=busy),
            record("heavy", macs=40, latency_ms=60, interval_ms=(59, 61), busy=False),
        ]
        return findings.fastest(rows) + findings.macs_mislead(rows), paper_table(rows)

    assert said(False)[0][-1] == "Macs can mislead: heavy has 40 times as many as lean, and is faster."
    found, table = said(True)
    assert found == [] and ["(busy)" in " ".join(row) for row in table.rows] == [True, False]


@pytest.mark.parametrize(("quotient", "text"), [(0.004, "-99.6%"), (0.00002, "-99.998%"), (0, "-100%"), (0.5, "-50%")])
def test_only_a_whole_saving_reads_as_a_hundred_percent(quotient, text):
    assert figures.change(quotient) == text


def test_an_absurd_end_of_an_interval_is_capped_unless_the_change_itself_is_that_large():
    assert figures.change(1.2, (0.5, 1e12)) == "+20% (-50 to over 9900)"
    assert figures.change(150, (140, 160)) == "+14900% (13900 to 15900)"


def test_names_that_hold_commas_are_listed_with_semicolons():
    assert listed(["a, T=2", "a, T=4"]) == "a, T=2; and a, T=4"
    assert listed(["a (k=1, n=2)", "b"]) == "a (k=1, n=2) and b"


@pytest.mark.parametrize(("accuracies", "warns"), [((0.741, 75.2), True), ((0.7, 0.8), False), ((70, 80), False)])
def test_accuracies_on_two_scales_get_a_warning(accuracies, warns):
    rows = [record(f"m{at}", "efficiency", accuracy=each) for at, each in enumerate(accuracies)]
    assert ("one scale" in render(report_of(join({"": rows})).document)) == warns


def test_an_ablation_prints_a_papers_columns_and_keeps_all_of_them_in_csv():
    rows = [
        record("m", "sweep", options={"k": k}, params=10**6, macs=k * 10**9, accuracy=70 + k, **timing)
        for k in (1, 3)
        for timing in [{"latency_ms": 10.0 * k, "interval_ms": (9.5 * k, 10.45 * k), "p90_ms": 40}]
    ]
    main = report_of(join({"": rows})).main
    assert main.headers == ["Model", "k", "Params (M)", "GMACs", "Latency (ms)", "Accuracy (supplied)"]
    assert main.rows[1] == ["m", "3", "1.000", "3.000", "30.0 ±5%", "73.0"]
    assert "p90 (ms)" in main.plain.headers and main.caption.startswith("Ablation of m over k.")


@pytest.mark.parametrize(("columns", "environment"), [(3, "table"), (12, "table*")])
def test_a_wide_latex_table_spans_both_columns(columns, environment):
    text = latex_table(Table("t", ["A"] * columns, [["12.34"] * columns]))
    assert f"\\begin{{{environment}}}" in text and text.endswith(f"\\end{{{environment}}}")


def test_a_large_excess_is_a_multiple_and_not_a_percentage():
    assert [figures.more(quotient) for quotient in (1.5, 6.83, 9.97, 1234.2)] == [
        "50% more",
        "6.8 times as many",
        "10 times as many",
        "1,234 times as many",
    ]


def test_the_worst_export_is_given_with_its_calibration():
    rows = [record(output_error=2e-7), record(output_error=0.034, calibrated_on="4 synthetic clips"), record()]
    worst = "The worst export is off by 0.034 of its largest output. int8 was calibrated on 4 synthetic clips."
    assert (runtimes.export_findings(rows), runtimes.export_findings(rows[2:])) == ([worst], [])
