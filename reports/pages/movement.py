"""What moving data costs: the shift's implementations, beside other approaches."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial

from matplotlib.figure import Figure

from framecost.bench.records.record import Record
from framecost.reports.data import cells, figures
from framecost.reports.data.cells import label, number
from framecost.reports.data.families import looks
from framecost.reports.data.figures import LATENCY, columns_of
from framecost.reports.data.grouping import group, value
from framecost.reports.formats.document import Heading, Plot, Report, Table, table_of
from framecost.reports.formats.plots import label_lines
from framecost.reports.sections import findings, provenance
from framecost.reports.sections.details import details, table_page


def _overhead(record: Record) -> str:
    if record.latency_ratio is None or record.ratio_interval is None:
        return record.status if record.status != "ok" else cells.MISSING
    middle, low, high = (f"{100 * (ratio - 1):+.1f}" for ratio in (record.latency_ratio, *record.ratio_interval))
    return f"{middle}% ({low} to {high}){cells.clock(record)}"


def _shifts(records: Sequence[Record]) -> list[Record]:
    return [record for record in records if value(record, "shift") and value(record, "fraction")]


def _tables(records: Sequence[Record]) -> list[Table]:
    shifts = _shifts(records)
    by_shift: dict[str, Callable[[Record], str]] = {
        "Shift": lambda r: value(r, "shift"),
        "Fraction": lambda r: f"{value(r, 'fraction'):g}",
        "Overhead": _overhead,
        **columns_of("extra_bytes_moved", "extra_movement_ms", "conversion_ms"),
    }
    by_model: dict[str, Callable[[Record], str]] = {
        "Model": label,
        "Latency (ms)": LATENCY.with_marks,
        **columns_of("bytes_moved", "movement_ms", "conversion_ms"),
        "Share in movement": cells.movement_share,
        "Share of ceiling": figures.ceiling_share,
    }
    backbones = " or ".join(dict.fromkeys(str(record.backbone) for record in shifts))
    caption = (
        f"Overhead is the time over {backbones} without a shift, with its 95% interval. Fraction is the share of "
        f"channels that move, half each way. All measured: {provenance.conditions(records)}.{cells.legend(shifts)}"
    )
    if blurred := sum(r.ratio_interval[0] < 1 < r.ratio_interval[1] for r in shifts if r.ratio_interval):
        caption += f" {blurred} of these overheads cannot be told from none. {provenance.against_noise(records)}"
    others = [record for record in records if record not in shifts or "fraction" not in record.options]
    explained = (
        "Moving is in operators that only move data. Converting is between layouts, inside oneDNN's convolutions. "
        "The unfolding inside torch's own kernel, which runs small 3D convolutions, cannot be seen."
    ) + cells.legend(others, ratios=False)
    return [table_of("shifts", shifts, by_shift, caption), table_of("movement", others, by_model, explained)]


def _draw(timed: Sequence[Record], figure: Figure) -> None:
    axes, ends, ways = figure.subplots(), [], group(timed, lambda record: value(record, "shift"))
    for index, ((name, members), look) in enumerate(zip(ways.items(), looks(timed), strict=False)):
        # Nudged apart, so that the intervals do not hide each other.
        x = [value(record, "fraction") + 0.008 * (index - 1) for record in members]
        ratios = [(r.latency_ratio or 1, *(r.ratio_interval or ())) for r in members]
        errors = [[100 * (m - low) for m, low, _ in ratios], [100 * (high - m) for m, _, high in ratios]]
        y = [100 * (middle - 1) for middle, *_ in ratios]
        axes.errorbar(x, y, errors, capsize=2, mfc="white", **look)
        ends.append((x[-1], y[-1], f"{name}: {number(members[-1].extra_bytes_moved, 1e6)} MB more"))
    axes.axhline(0, color="black", lw=0.8)
    fractions = sorted({value(record, "fraction") for record in timed})
    axes.set_xticks(fractions, [str(Fraction(each).limit_denominator(64)) for each in fractions])
    axes.set(xlabel="Fraction of channels shifted", ylabel="Added time, % (measured)")
    axes.grid()
    label_lines(figure, axes, ends)


def _findings(records: Sequence[Record]) -> list[str]:
    shifts = [record for record in _shifts(records) if record.latency_ratio]
    found = []
    for fraction, members in list(group(shifts, lambda record: value(record, "fraction")).items())[:2][-1:]:
        each = (
            f"{cells.change(r.latency_ratio or 1, r.ratio_interval)} as {value(r, 'shift')}"
            for r in sorted(members, key=lambda record: record.latency_ratio or 0)
        )
        found.append(f"Shifting {fraction:g} of the channels adds no macs, and in time {cells.listed(each)}.")
    if shares := [record for record in records if record.movement_share]:
        least, *_, most = 2 * sorted(shares, key=lambda record: record.movement_share or 0)
        found.append(
            f"Moving and converting data takes from {cells.movement_share(least)} of a call in {label(least)} to "
            f"{cells.movement_share(most)} in {label(most)}."
        )
    return found or findings.fewest_macs(records, label)


def movement(records: Sequence[Record]) -> Report:
    shifts, others = _tables(records)
    timed = [record for record in _shifts(records) if record.latency_ratio and record.ratio_interval]
    plots = (
        [Plot("shift-overhead", "The shift's overhead against its fraction", partial(_draw, timed))] if timed else []
    )
    body = [shifts, *plots, Heading("Beside other approaches"), others, *details(records)]
    main = shifts if shifts.rows else others
    screen = replace(main.without_empty_columns(), caption=provenance.at_a_glance(records))
    return table_page("What moving data costs", records, _findings(records), body, main, screen)
