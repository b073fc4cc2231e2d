"""The plot of the input frames that each of a model's steps in time depends on.

A record's `dependence` has a string for each step of the probed layer, with a digit for each input frame. The digit
is 1 if changing that frame changed the step.
"""

import math
from collections.abc import Sequence
from functools import partial

from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from framecost.bench.records.record import Record
from framecost.reports.data.naming import group, row_name
from framecost.reports.formats.document import Block, Heading, Plot
from framecost.reports.formats.plots import colour, is_narrow, make_room, plot_text

# Only the first so many models get a panel.
_MOST_PANELS = 36
# A grid with more steps or frames than this is too fine for lines between its cells.
_MOST_CELLS_WITH_LINES = 16
_EMPTY_CELL_COLOUR = "#F3F3F3"


def _draw_grid(panel: Axes, record: Record, title: str) -> None:
    """Draw one model's grid, with a row for each step and a column for each frame."""
    assert record.dependence is not None
    grid = [[int(digit) for digit in step] for step in record.dependence]
    steps = len(grid)
    frames = len(grid[0])
    has_lines = max(steps, frames) <= _MOST_CELLS_WITH_LINES
    panel.pcolormesh(
        grid,
        cmap=ListedColormap([_EMPTY_CELL_COLOUR, colour(record)]),
        vmin=0,
        vmax=1,
        edgecolors="white" if has_lines else "face",
        linewidth=0.4 if has_lines else 0,
    )
    for axis, count in ((panel.xaxis, frames), (panel.yaxis, steps)):
        # Only the first and the last cell are numbered, each at its middle.
        numbers = {1, count}
        axis.set_ticks([number - 0.5 for number in numbers], [str(number) for number in numbers], size="small")
    panel.set(ylim=(steps, 0), box_aspect=1)
    panel.set_title(title, size="small", pad=2)
    panel.tick_params(length=0, pad=1)
    panel.spines[:].set_visible(False)


def _draw_grids(records: Sequence[Record], figure: Figure) -> None:
    """Lay out a panel for each record, in rows of about equal length."""
    if is_narrow(figure):
        most_columns = 4
        title_width = 13
    elif len(records) > 12:
        most_columns = 8
        title_width = 13
    else:
        most_columns = 6
        title_width = 17
    rows = math.ceil(len(records) / most_columns)
    # One or two panels that filled the figure's width would be huge, so empty columns pad a short row.
    columns = max(math.ceil(len(records) / rows), most_columns // 2)
    panels = figure.subplots(rows, columns, squeeze=False)
    titles = [plot_text(row_name(record), title_width) for record in records]
    title_lines = max(1 + title.count("\n") for title in titles)
    # The figure's height is that of the titles and labels, plus that of the square grids.
    make_room(figure, lines=rows * (title_lines + 2.2) + 2, exactly=True)
    figure.set_figheight(figure.get_figheight() + rows * 0.75 * figure.get_figwidth() / columns)
    for unused_panel in panels.flat[len(records) :]:
        unused_panel.set_axis_off()
    for record, title, panel in zip(records, titles, panels.flat, strict=False):
        _draw_grid(panel, record, title)
    figure.supxlabel("Input frame", size="medium")
    figure.supylabel("Step", size="medium")


def dependence_section(records: Sequence[Record]) -> list[Block]:
    """The section with the plot, if any record was probed."""
    probed = [record for record in records if record.dependence]
    if not probed:
        return []
    # A model that ran on several runtimes has a row for each, all with the same grid. That grid is drawn once.
    by_grid = group(probed, lambda record: (record.model, record.frames, str(record.dependence), record.backbone))
    shown = [members[0] for members in by_grid.values()][:_MOST_PANELS]
    caption = (
        "A row is one step in time of the probed layer, by default the last that has such steps. A cell is filled if "
        "changing that input frame changed the step. A row's filled span is its receptive field, as far as the clip "
        "goes. A model is causal if no step reads past its own part of the clip. With a step for each frame, that "
        "leaves nothing above the diagonal."
    )
    plot = Plot("frames-seen", "The input frames that each step depends on", partial(_draw_grids, shown), caption)
    return [Heading("Which frames each step sees"), plot]
