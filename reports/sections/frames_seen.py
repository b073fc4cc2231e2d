"""The plot of the input frames that each step depends on."""

import math
from collections.abc import Sequence
from functools import partial

from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from framecost.bench.records.record import Record
from framecost.reports.data.naming import group, row_name
from framecost.reports.formats.document import Block, Heading, Plot
from framecost.reports.formats.plots import colour, is_narrow, make_room, plot_text

_MOST_PANELS = 36
# A finer grid has no lines between its cells.
_MOST_RULED = 16


def _draw_grids(records: Sequence[Record], figure: Figure) -> None:
    most = 4 if is_narrow(figure) else 8 if len(records) > 12 else 6
    rows = math.ceil(len(records) / most)
    columns = math.ceil(len(records) / rows)
    # A few panels would be huge.
    panels = figure.subplots(rows, max(columns, most // 2), squeeze=False)
    titles = [plot_text(row_name(r), 104 // most if most > 4 else 13) for r in records]
    title_lines = max(1 + title.count("\n") for title in titles)
    make_room(figure, rows * (title_lines + 2.2) + 2, exactly=True)
    figure.set_figheight(figure.get_figheight() + rows * 0.75 * figure.get_figwidth() / panels.shape[1])
    for panel in panels.flat[len(records) :]:
        panel.set_axis_off()
    for record, title, panel in zip(records, titles, panels.flat, strict=False):
        grid = [list(map(int, step)) for step in record.dependence or ()]
        steps, frames, shades = len(grid), len(grid[0]), ListedColormap(["#F3F3F3", colour(record)])
        ruled = 0.4 if max(steps, frames) <= _MOST_RULED else 0
        panel.pcolormesh(grid, cmap=shades, vmin=0, vmax=1, edgecolors="white" if ruled else "face", linewidth=ruled)
        for axis, count in ((panel.xaxis, frames), (panel.yaxis, steps)):
            axis.set_ticks([end - 0.5 for end in {1, count}], [str(end) for end in {1, count}], size="small")
        panel.set(ylim=(steps, 0), box_aspect=1)
        panel.set_title(title, size="small", pad=2)
        panel.tick_params(length=0, pad=1)
        panel.spines[:].set_visible(False)
    figure.supxlabel("Input frame", size="medium")
    figure.supylabel("Step", size="medium")


def dependence_section(records: Sequence[Record]) -> list[Block]:
    # A model's rows on several runtimes have one probe.
    once = group((r for r in records if r.dependence), lambda r: (r.model, r.frames, str(r.dependence), r.backbone))
    shown = [first for first, *_ in once.values()][:_MOST_PANELS]
    caption = (
        "A row is one step in time of the probed layer, by default the last that has such steps. A cell is filled if "
        "changing that input frame changed the step. A row's filled span is its receptive field, as far as the clip "
        "goes. A model is causal if no step reads past its own part of the clip. With a step for each frame, that "
        "leaves nothing above the diagonal."
    )
    plot = Plot("frames-seen", "The input frames that each step depends on", partial(_draw_grids, shown), caption)
    return [Heading("Which frames each step sees"), plot] if shown else []
