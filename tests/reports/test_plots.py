import itertools
import re
from unittest.mock import patch

import numpy as np
import pytest
from helpers import record
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.text import Text
from reference_pages import records_in, stored_runs

from framecost.models.registry import entries
from framecost.reports.data.joining import join
from framecost.reports.formats.document import Plot
from framecost.reports.formats.exports import write_report
from framecost.reports.formats.labels import label_points
from framecost.reports.formats.plots import COLOURS, FAMILIES, family, picture
from framecost.reports.pages.kinds import report_of
from framecost.reports.pages.sweep import View
from framecost.reports.sections.accuracy import pareto_front
from framecost.reports.sections.added_cost import _is_arithmetic, added_to_baseline, bars_of

# Machado, Oliveira and Fernandes (2009) at full severity, on linear RGB.
VISION = {
    "usual": np.eye(3),
    "protanopia": [[0.152286, 1.052583, -0.204868], [0.114503, 0.786281, 0.099216], [-0.003882, -0.048116, 1.051998]],
    "deuteranopia": [[0.367322, 0.860646, -0.227968], [0.280085, 0.672501, 0.047413], [-0.01182, 0.04294, 0.968881]],
    "tritanopia": [[1.255528, -0.076749, -0.178779], [-0.078411, 0.930809, 0.147602], [0.004733, 0.691367, 0.3039]],
}


def lab(colour, vision):
    rgb = np.array(to_rgb(colour))
    linear = np.clip(np.array(vision) @ np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92), 0, 1)
    to_xyz = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])
    x, y, z = np.maximum(to_xyz @ linear / to_xyz.sum(1), 0.008856) ** (1 / 3)
    return np.array([116 * y - 16, 500 * (x - y), 200 * (y - z)])


@pytest.mark.parametrize("vision", VISION.values(), ids=VISION)
def test_colour_blind_readers_can_tell_the_families_apart(vision):
    used = [COLOURS[name] for name in ("black", *(colour for colour, _ in FAMILIES.values()))]
    assert min(np.linalg.norm(lab(a, vision) - lab(b, vision)) for a, b in itertools.combinations(used, 2)) > 10


def test_every_registered_model_has_a_family_and_no_outside_one_does():
    assert [name for name in entries() if family(record(name)) is None] == []
    assert [family(record(name)) for name in ("tsm-r50", "i3d-two-stream", "swin3d-t", "lstm.py:build")] == [
        "temporal shift",
        "optical flow",
        "attention",
        None,
    ]


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 5)), max_size=8))
def test_the_pareto_front_holds_what_nothing_dominates(points):
    def is_dominated(a):
        return any(b[0] <= a[0] and b[1] >= a[1] and b != a for b in points)

    assert sorted(pareto_front(points)) == [at for at, point in enumerate(points) if not is_dominated(point)]


def test_a_bar_is_split_by_the_extra_time_in_moving_data():
    timing = {"latency_ms": 110, "latency_ratio": 1.1, "ratio_interval": (1.08, 1.12), "extra_movement_ms": 4}
    moving, same_bytes, unknown = bars_of(
        [
            record("a", bytes_moved=100, extra_bytes_moved=90, flow_ms=25, **timing),
            record("b", bytes_moved=100, extra_bytes_moved=1, **timing),
            record("c", **timing),
        ],
    )
    assert (moving.amount, *moving.interval, moving.movement_share, moving.flow) == pytest.approx((10, 8, 12, 0.4, 25))
    assert (same_bytes.movement_share, unknown.movement_share) == (0, None)


@pytest.mark.parametrize(("extra_macs", "is_arithmetic"), [(1, False), (15, True)])
def test_a_bar_is_arithmetic_only_if_the_macs_can_account_for_it(extra_macs, is_arithmetic):
    timing = {"latency_ms": 12, "latency_ratio": 1.2, "ratio_interval": (1.1, 1.3), "extra_bytes_moved": 0}
    (bar,) = bars_of([record("a", macs=100 + extra_macs, extra_macs=extra_macs, **timing)])
    assert _is_arithmetic(bar) == is_arithmetic


def plots_of(records):
    return {block.name: block for block in report_of(join({"": records})).document if isinstance(block, Plot)}


def labels_in(plot, suffix="png"):
    """Each text inside or beside the axes, with its box."""
    found = []

    def draw(figure):
        plot.draw(figure)
        figure.draw_without_rendering()
        found.extend((t.get_text(), Text.get_window_extent(t).padded(-1.5)) for a in figure.axes for t in a.texts)
        assert all(figure.bbox.padded(2).contains(*corner) for _, box in found for corner in box.corners())

    picture(Plot("", "", draw), suffix)
    return found


@pytest.mark.parametrize(("run", "plot"), [("paper", "latency-against-macs"), ("frames", "against-T-1")])
@pytest.mark.parametrize("suffix", ["png", "pdf"])
def test_every_model_is_named_in_the_plot_and_no_name_covers_another(run, plot, suffix):
    records = records_in(next(each for each in stored_runs() if each.name == run))
    labels = labels_in(plots_of(records)[plot], suffix)
    assert [(a, b) for (a, one), (b, other) in itertools.combinations(labels, 2) if one.overlaps(other)] == []
    assert {text.split()[0] for text, _ in labels} == {each.model for each in records}


def overlaps_in(plot, suffix):
    """The pairs of texts that overlap, among all that are drawn: names, ticks, titles and legends."""
    boxes, draw_text = {}, Text.draw

    def noting(text, renderer):
        if text.get_visible() and text.get_text().strip():
            boxes[text] = Text.get_window_extent(text, renderer).padded(-0.5)
        draw_text(text, renderer)

    def draw(figure):
        plot.draw(figure)
        with patch.object(Text, "draw", noting):
            figure.draw_without_rendering()

    picture(Plot("", "", draw), suffix)
    return [(a.get_text(), b.get_text()) for a, b in itertools.combinations(boxes, 2) if boxes[a].overlaps(boxes[b])]


def test_the_check_of_overlaps_finds_one():
    def draw(figure):
        figure.text(0.5, 0.5, "one")
        figure.text(0.51, 0.5, "two")

    assert overlaps_in(Plot("", "", draw), "png") == [("one", "two")]


@pytest.mark.slow
@pytest.mark.parametrize("run", stored_runs(), ids=lambda run: f"{run.parent.name}/{run.name}")
def test_no_labels_overlap_in_any_reference_plot(run):
    plots = itertools.product(plots_of(records_in(run)).values(), ("png", "pdf"))
    assert {(plot.name, suffix): pairs for plot, suffix in plots if (pairs := overlaps_in(plot, suffix))} == {}


def test_each_runtime_has_a_plot_of_its_own():
    rows = [record("a", runtime=way, macs=10**9, latency_ms=5, interval_ms=(4, 6)) for way in ("torch", "openvino")]
    plots = plots_of([each.but(run=each.run.but(kind="efficiency")) for each in rows])
    for name in ("latency-against-macs", "latency-against-macs-openvino"):
        assert {text for text, _ in labels_in(plots[name]) if text} == {"a"}


def test_optical_flow_that_would_dwarf_the_bars_is_not_drawn():
    timing = {"latency_ms": 150, "latency_ratio": 1.5, "ratio_interval": (1.4, 1.6)}
    bars = bars_of([record("a", flow_ms=ms, **timing) for ms in (40, 2000)])
    assert [(bar.flow, bar.shows_flow) for bar in bars] == [(40, True), (2000, False)]


def test_a_gpus_stored_time_in_movement_splits_no_bar():
    timing = {"latency_ms": 11, "latency_ratio": 1.1, "ratio_interval": (1.08, 1.12), "extra_movement_ms": 4}
    row = record("a", bytes_moved=100, extra_bytes_moved=90, device="cuda", **timing)
    assert [bar.movement_share for bar in bars_of([row.withheld(), row.but(device="cpu").withheld()])] == [None, 1]


def test_no_leader_runs_through_another_point():
    points = [(9.8, y, f"model number {at}") for at, y in enumerate([6.1, 6.4, 5.0, 4.1, 5.7])]

    def draw(figure):
        axes = figure.subplots(subplot_kw={"xlim": (0, 10), "ylim": (0, 10)})
        label_points(figure, axes, points)
        assert sorted(text.get_text() for text in axes.texts) == sorted(name for *_, name in points)
        assert len(axes.lines) == len(points)
        for leader in axes.lines:
            along = np.linspace(*leader.get_xydata(), 200)
            assert sum(np.hypot(*(along - point[:2]).T).min() < 0.04 for point in points) == 1

    assert picture(Plot("", "", draw), "png")


# Crowds in which the labels' first order puts a name against a point. Not every crowd has an order that does not.
@pytest.mark.parametrize("seed", [4, 9, 12, 15])
def test_another_order_takes_a_name_away_from_a_point(seed):
    spots = np.random.default_rng(seed).uniform(3.5, 6.5, (9, 2))

    def draw(figure):
        axes = figure.subplots(subplot_kw={"xlim": (0, 10), "ylim": (0, 10)})
        label_points(figure, axes, [(x, y, f"model number {at}") for at, (x, y) in enumerate(spots)])
        # A marker is 10 pixels wide.
        near = [
            text.get_window_extent().padded(10).count_contains(axes.transData.transform(spots)) for text in axes.texts
        ]
        assert near == [0] * len(spots)

    assert picture(Plot("", "", draw), "png")


def test_a_model_with_one_point_is_shown():
    rows = [record(name, "sweep", frames=t, macs=t) for name, t in (("line", 4), ("line", 8), ("point", 8))]
    assert {text for text, _ in labels_in(plots_of(rows)["against-T-1"])} == {"line", "point"}


def test_vector_figures_are_a_column_wide_hold_their_fonts_and_follow_the_results(tmp_path):
    def write(macs, figures):
        rows = [record("m", "sweep", frames=t, macs=t * macs) for t in (4, 8)]
        write_report(report_of(join({"": rows})).document, tmp_path, figures)
        return (tmp_path / "against-T-1.pdf").read_bytes()

    pdf = write(1, "pdf")
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf
    assert float(re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", pdf)[1]) == 3.25 * 72
    assert write(1, "svg") == pdf != write(7, None)
    assert "<text" not in (tmp_path / "against-T-1.svg").read_text()
    write_report(report_of(join({"": [record(kind="sweep", macs=1)]})).document, tmp_path)
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["report.md"]


def test_a_time_budget_is_drawn_at_its_height():
    timed = [record("m", "sweep", frames=t, latency_ms=10 * t, interval_ms=(9 * t, 11 * t)) for t in (4, 8)]
    document = report_of(join({"": timed}), View(budget_ms=55)).document
    figure = Figure()
    next(block for block in document if isinstance(block, Plot)).draw(figure)
    assert [list(line.get_ydata()) for line in figure.axes[0].lines if line.get_linestyle() == "--"] == [[55, 55]]
    assert "Budget, 55 ms" in [text.get_text() for text in figure.axes[0].texts]


def test_savings_and_costs_point_opposite_ways_on_a_linear_axis():
    spans = {"dearer": (1.1, 1.2), "unsure": (0.97, 1.05), "cheaper": (0.5, 0.6)}
    rows = [
        record(name, baseline="b", latency_ms=10, latency_ratio=sum(span) / 2, ratio_interval=span)
        for name, span in spans.items()
    ]
    figure = Figure()
    next(block for block in added_to_baseline(rows) if isinstance(block, Plot)).draw(figure)
    axes = figure.axes[0]
    assert axes.get_xscale() == "linear"
    assert [label.get_text() for label in axes.get_yticklabels()] == ["dearer", "unsure", "cheaper"]
    assert [bar.get_x() for bar in axes.patches] == [0, 0, 0]
    assert [bar.get_width() for bar in axes.patches] == pytest.approx([15, 1, -45])
