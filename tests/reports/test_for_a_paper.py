"""What a report gives the author of a block or a model, and which times its findings may rest on."""

import pytest
from helpers import record
from matplotlib.figure import Figure
from reference_pages import HOME, records_in

from framecost.reports.data.cells import MACS
from framecost.reports.data.comparing import quotient_of
from framecost.reports.data.joining import join
from framecost.reports.formats.document import Plot, Table, unfolded
from framecost.reports.formats.latex import latex_table
from framecost.reports.pages.kinds import report_of

BLOCK = "residual:my.py:Block"


def timed(model, ms, kind="sweep", **fields):
    return record(model, kind, latency_ms=ms, interval_ms=(0.99 * ms, 1.01 * ms), **{"macs": 1000} | fields)


def beside_baseline(model, ratio, extra_macs, kind="sweep", **fields):
    interval = (1, 1) if model == "pool-avg" else (ratio - 0.01, ratio + 0.01)
    figures = {"latency_ratio": ratio, "ratio_interval": interval, "macs": 1000 + extra_macs, "extra_macs": extra_macs}
    return timed(model, 100 * ratio, kind, baseline="pool-avg", **figures, **fields)


def block_sweep():
    """The block adds T + N percent in time and T percent in macs. Its rival saves a fifth of each."""
    rows = []
    for frames in (4, 8, 16):
        for size, patches in ((32, 4), (64, 16)):
            clip = {"frames": frames, "size": size}
            rows += [
                beside_baseline("pool-avg", 1, 0, **clip),
                beside_baseline("fusion-early", 0.8, -200, **clip),
                beside_baseline(BLOCK, 1 + (frames + patches) / 100, 10 * frames, label="Ours", **clip),
            ]
    return rows


def report(rows):
    return report_of(join({"": rows}))


def parts(rows, kind):
    return {block.name: block for block in unfolded(report(rows).document) if isinstance(block, kind)}


def drawn(plot):
    figure = Figure()
    plot.draw(figure)
    return figure.axes


def test_a_sweep_with_a_block_has_one_figure_of_what_it_and_its_rivals_add():
    (plot,) = parts(block_sweep(), Plot).values()
    # Time and then macs, each against T at the largest N, and against N at the largest T.
    expected = [([4, 8, 16], [20, 24, 32]), ([4, 16], [20, 32]), ([4, 8, 16], [4, 8, 16]), ([4, 16], [16, 16])]
    for panel, (xs, ys) in zip(drawn(plot), expected, strict=True):
        lines = {bars.get_label(): bars.lines[0] for bars in panel.containers}
        assert list(lines) == ["Ours", "fusion-early"]
        assert list(lines["Ours"].get_xdata()) == xs
        assert list(lines["Ours"].get_ydata()) == pytest.approx(ys)
        assert list(lines["fusion-early"].get_ydata()) == pytest.approx([-20] * len(xs))


def test_a_counted_sweep_with_a_block_draws_only_the_macs():
    untimed = dict.fromkeys(["latency_ms", "interval_ms", "latency_ratio", "ratio_interval"])
    (plot,) = parts([row.but(**untimed) for row in block_sweep() if row.size == 32], Plot).values()
    (panel,) = drawn(plot)
    assert list(panel.containers[0].lines[0].get_ydata()) == pytest.approx([4, 8, 16])


def test_the_main_latex_table_has_added_time_with_its_interval():
    table = [beside_baseline(name, ratio, 0, "efficiency") for name, ratio in (("pool-avg", 1), (BLOCK, 1.08))]
    for rows in (table, block_sweep()):
        assert r"+8.0\% (7.0 to 9.0)" in latex_table(report(rows).main)


def test_a_report_about_the_users_model_has_no_audit_of_ours():
    stored = records_in(HOME / "amd-epyc-2-cores/paper")
    ours = [row.but(run=row.run.but(kind="efficiency")) for row in stored if row.model in ("two-stream", "shift")]
    audit = {"claims", "claim-gap-1", "published-accuracy"}
    assert audit <= parts(ours, Table).keys()
    for model in (BLOCK, "my.py:build"):
        assert audit.isdisjoint(parts([*ours, ours[0].but(model=model, claims=[])], Table))


def test_no_crossing_rests_on_the_slow_kernel():
    def sweep(kernel):
        conv3d = [timed("conv3d", 168, frames=8, slow_kernel=kernel), timed("conv3d", 135, frames=16)]
        return [*conv3d, timed("attention-joint", 100, frames=8), timed("attention-joint", 200, frames=16)]

    assert "crossovers" in parts(sweep(None), Table)
    assert "crossovers" not in parts(sweep("slow_conv3d"), Table)


@pytest.mark.parametrize("slow_model", ["pool-avg", "my.py:build"])
def test_no_finding_on_a_users_model_rests_on_the_slow_kernel(slow_model):
    rows = [beside_baseline(name, ratio, 0, "efficiency") for name, ratio in (("pool-avg", 1), ("my.py:build", 1.37))]
    assert "37%" in report(rows).findings[0]
    slow = [row.but(slow_kernel="slow_conv3d") if row.model == slow_model else row for row in rows]
    assert [line for line in report(slow).findings if "37%" in line or "1.37" in line] == []


def test_a_stand_in_is_marked_in_the_plot_of_its_time_and_not_of_its_macs():
    plots = parts([timed("state-space", t, frames=t, stands_in_for="a kernel") for t in (4, 8)], Plot)
    names = [drawn(plots[name])[0].texts[0].get_text() for name in ("against-T-1", "macs-against-T-1")]
    assert names == ["state-space (stand-in)", "state-space"]


def test_rows_that_cannot_be_compared_have_no_quotient():
    assert quotient_of(record(macs=6), record(macs=2), MACS) == 3
    assert quotient_of(record(macs=6), record(), MACS) is None


def test_the_terminals_table_with_rows_for_flow_can_be_written_as_latex():
    rows = [timed("two-stream", 10 * t, frames=t, flow_ms=t) for t in (4, 8)]
    assert "two-stream's flow & 4.00 & 8.00" in latex_table(report(rows).screen)
