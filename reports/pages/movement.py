"""What moving data costs: the shift's implementations, beside other approaches."""

from collections.abc import Sequence
from fractions import Fraction
from functools import partial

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


def _shifts(records: Sequence[Record]) -> list[Record]:
    return [record for record in records if value(record, "shift") and value(record, "fraction")]


def _shifts_table(records: Sequence[Record]) -> Table:
    shifts = _shifts(records)
    columns: Columns[Record] = {
        "Shift": lambda r: value(r, "shift"),
        "Fraction": lambda r: f"{value(r, 'fraction'):g}",
        "Overhead": lambda r: cells.added_time(r) if r.status == "ok" else r.status,
        **columns_of("extra_bytes_moved", "extra_movement_ms", "conversion_ms"),
    }
    blurred = sum(found.sign == 0 for found in map(against_baseline, shifts) if found)
    caption = sentences(
        f"Overhead is the time over {distinct(r.backbone for r in shifts)} without a shift, with its 95% interval.",
        f"Fraction is the share of channels that move, half each way. All measured: {provenance.conditions(records)}.",
        provenance.mark_notes(shifts),
        f"{blurred} of these overheads cannot be told from none. {provenance.advice_on_noise(records)}"
        if blurred
        else "",
    )
    return table_of("shifts", shifts, columns, caption)


def _others_table(records: Sequence[Record]) -> Table:
    shifts = _shifts(records)
    others = [record for record in records if record not in shifts or "fraction" not in record.options]
    columns: Columns[Record] = {"Model": row_name, "Latency (ms)": LATENCY.with_marks}
    columns |= columns_of("bytes_moved", "movement_ms", "conversion_ms", "movement_share", "ceiling_share")
    caption = (
        "Moving is in operators that only move data. Converting is between layouts, inside oneDNN's convolutions. "
        "The unfolding inside torch's own kernel, which runs small 3D convolutions, cannot be seen."
    )
    return table_of("movement", others, columns, sentences(caption, provenance.mark_notes(others)))


def _draw(timed: Sequence[Record], figure: Figure) -> None:
    axes, ratios, lines = figure.subplots(), figures_by_record_id(timed, RATIO), []
    for index, (way, members) in enumerate(group(timed, lambda record: value(record, "shift")).items()):
        # Nudged apart, so that the intervals do not hide each other.
        nudge, points = 0.008 * (index - 1), []
        for record in members:
            middle, low, high = (100 * (each - 1) for each in ratios[id(record)])
            points.append((value(record, "fraction") + nudge, middle, low, high))
        lines.append(Line(f"{way}: {number(members[-1].extra_bytes_moved, 1e6)} MB more", members[0], points))
    ends = draw_lines(axes, lines)
    axes.axhline(0, color="black", lw=0.8)
    fractions = sorted({value(record, "fraction") for record in timed})
    axes.set_xticks(fractions, [str(Fraction(each).limit_denominator(64)) for each in fractions])
    axes.set(xlabel="Fraction of channels shifted", ylabel="Added time, % (measured)")
    axes.grid()
    label_lines(figure, axes, ends)


def shift_findings(records: Sequence[Record]) -> list[str]:
    """Say what each implementation costs at the second fraction, which is the usual one, or else at the only one."""
    fractions = list(group(filter(RATIO.of, _shifts(records)), lambda record: value(record, "fraction")).items())
    if not fractions:
        return []
    fraction, members = fractions[1] if len(fractions) > 1 else fractions[0]
    ranked = sorted(members, key=lambda record: record.latency_ratio or 0)
    each = listed(f"{cells.added_time(record)} as {value(record, 'shift')}" for record in ranked)
    return [f"Shifting {fraction:g} of the channels adds no macs, and in time {each}."]


def _share_findings(records: Sequence[Record]) -> list[str]:
    ranked = sorted((record for record in records if record.movement_share), key=lambda r: r.movement_share or 0)
    if not ranked:
        return []
    least, most = ranked[0], ranked[-1]
    return [
        f"Moving and converting data takes from {share(least.movement_share)} of a call in {row_name(least)} to "
        f"{share(most.movement_share)} in {row_name(most)}."
    ]


def movement(records: Sequence[Record]) -> Report:
    shifts, others = _shifts_table(records), _others_table(records)
    timed = list(filter(against_baseline, _shifts(records)))
    plot = Plot("shift-overhead", "The shift's overhead against its fraction", partial(_draw, timed))
    body: list[Block] = [shifts, *([plot] if timed else []), Heading("Beside other approaches"), others]
    found = shift_findings(records) + _share_findings(records) or findings.fewest_macs(records)
    main = shifts if shifts.rows else others
    return table_page("What moving data costs", records, found, body, main, main.without_empty_columns())
