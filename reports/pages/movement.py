"""What moving data costs: the implementations of the temporal shift, beside other approaches.

A shift moves a fraction of the channels by one frame, and computes nothing. Its option `shift` names the
implementation, and its option `fraction` says how many channels move.
"""

from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from operator import attrgetter

from matplotlib.figure import Figure

from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import LATENCY, RATIO, columns_of
from framecost.reports.data.comparing import against_baseline, figures_by_record_id
from framecost.reports.data.figures import number, share
from framecost.reports.data.naming import group, row_name, value
from framecost.reports.data.words import distinct, listed, sentences
from framecost.reports.formats.document import Block, Columns, Heading, Plot, Report, Table, table_of
from framecost.reports.formats.labels import label_lines
from framecost.reports.formats.plots import Line, draw_lines
from framecost.reports.sections import findings, provenance
from framecost.reports.sections.details import table_page

# The plot moves each implementation's points this far sideways from the last one's, so that intervals do not overlap.
_SIDEWAYS_OFFSET = 0.008


def _shift_rows(records: Sequence[Record]) -> list[Record]:
    return [record for record in records if value(record, "shift") and value(record, "fraction")]


def _shifts_table(records: Sequence[Record]) -> Table:
    """A row for each implementation at each fraction, with what it adds to the network without a shift."""
    shifts = _shift_rows(records)
    columns: Columns[Record] = {
        "Shift": lambda record: value(record, "shift"),
        "Fraction": lambda record: f"{value(record, 'fraction'):g}",
        "Overhead": lambda record: cells.added_time(record) if record.status == "ok" else record.status,
        **columns_of("extra_bytes_moved", "extra_movement_ms", "conversion_ms"),
    }
    backbones = distinct(record.backbone for record in shifts)
    caption = [
        f"Overhead is the time over {backbones} without a shift, with its 95% interval.",
        f"Fraction is the share of channels that move, half each way. All measured: {provenance.conditions(records)}.",
        provenance.mark_notes(shifts),
    ]
    # A comparison has the sign 0 if its interval includes no change.
    within_noise = sum(comparison.sign == 0 for comparison in map(against_baseline, shifts) if comparison)
    if within_noise:
        advice = provenance.advice_on_noise(records)
        caption.append(f"{within_noise} of these overheads cannot be told from none. {advice}")
    return table_of("shifts", shifts, columns, sentences(*caption))


def _approaches_table(records: Sequence[Record]) -> Table:
    """The data that each approach moves. Shifts appear only at their model's default fraction."""
    shifts = _shift_rows(records)
    rows = [record for record in records if record not in shifts or "fraction" not in record.options]
    columns: Columns[Record] = {"Model": row_name, "Latency (ms)": LATENCY.with_marks}
    columns |= columns_of("bytes_moved", "movement_ms", "conversion_ms", "movement_share", "ceiling_share")
    caption = (
        "Moving is in operators that only move data. Converting is between layouts, inside oneDNN's convolutions. "
        "The unfolding inside torch's own kernel, which runs small 3D convolutions, cannot be seen."
    )
    return table_of("movement", rows, columns, sentences(caption, provenance.mark_notes(rows)))


def _draw_overheads(shifts: Sequence[Record], figure: Figure) -> None:
    """Plot the added time against the fraction, with a line for each implementation."""
    axes = figure.subplots()
    ratios = figures_by_record_id(shifts, RATIO)
    by_implementation = group(shifts, lambda record: value(record, "shift"))
    lines = []
    for index, (implementation, members) in enumerate(by_implementation.items()):
        # There are three implementations, and the middle one stays in place.
        offset = _SIDEWAYS_OFFSET * (index - 1)
        points = []
        for record in members:
            middle, low, high = (100 * (ratio - 1) for ratio in ratios[id(record)])
            points.append((value(record, "fraction") + offset, middle, low, high))
        label = f"{implementation}: {number(members[-1].extra_bytes_moved, 1e6)} MB more"
        lines.append(Line(label, members[0], points))
    line_ends = draw_lines(axes, lines)
    axes.axhline(0, color="black", lw=0.8)
    fractions = sorted({value(record, "fraction") for record in shifts})
    axes.set_xticks(fractions, [str(Fraction(fraction).limit_denominator(64)) for fraction in fractions])
    axes.set(xlabel="Fraction of channels shifted", ylabel="Added time, % (measured)")
    axes.grid()
    label_lines(figure, axes, line_ends)


def shift_findings(records: Sequence[Record]) -> list[str]:
    """Say what each implementation costs at one fraction."""
    timed = [record for record in _shift_rows(records) if record.latency_ratio and cells.ratio_can_be_explained(record)]
    by_fraction = group(timed, lambda record: value(record, "fraction"))
    if not by_fraction:
        return []
    # The preset measures 1/8, 1/4, 1/2 and 1. The second of those is the usual fraction.
    fractions = list(by_fraction)
    fraction = fractions[1] if len(fractions) > 1 else fractions[0]
    fastest_first = sorted(by_fraction[fraction], key=attrgetter("latency_ratio"))
    overheads = listed(f"{cells.added_time(record)} as {value(record, 'shift')}" for record in fastest_first)
    return [f"Shifting {fraction:g} of the channels adds no macs, and in time {overheads}."]


def _movement_share_findings(records: Sequence[Record]) -> list[str]:
    """Name the rows that spend the least and the most of their time on moving data."""
    ranked = sorted((record for record in records if record.movement_share), key=attrgetter("movement_share"))
    if not ranked:
        return []
    least = ranked[0]
    most = ranked[-1]
    return [
        f"Moving and converting data takes from {share(least.movement_share)} of a call in {row_name(least)} to "
        f"{share(most.movement_share)} in {row_name(most)}."
    ]


def movement(records: Sequence[Record]) -> Report:
    shifts_table = _shifts_table(records)
    approaches_table = _approaches_table(records)
    body: list[Block] = [shifts_table]
    timed_shifts = [record for record in _shift_rows(records) if against_baseline(record)]
    if timed_shifts:
        draw = partial(_draw_overheads, timed_shifts)
        body.append(Plot("shift-overhead", "The shift's overhead against its fraction", draw))
    body += [Heading("Beside other approaches"), approaches_table]
    lines = [*shift_findings(records), *_movement_share_findings(records)]
    if not lines:
        lines = findings.fewest_macs(records)
    main = shifts_table if shifts_table.rows else approaches_table
    return table_page("What moving data costs", records, lines, body, main, main.without_empty_columns())
