"""What moving data costs: the shift's implementations, beside other approaches."""

from collections.abc import Callable, Sequence
from fractions import Fraction

from matplotlib.figure import Figure

from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import label, number
from framecost.reports.data.grouping import group, value
from framecost.reports.formats.document import Block, Heading, Plot, Table, table_of
from framecost.reports.formats.plots import style
from framecost.reports.sections import provenance
from framecost.reports.sections.details import details


def _overhead(record: Record) -> str:
    if record.latency_ratio is None or record.ratio_interval is None:
        return record.status if record.status != "ok" else cells.MISSING
    middle, low, high = (f"{100 * (ratio - 1):+.1f}" for ratio in (record.latency_ratio, *record.ratio_interval))
    return f"{middle}% ({low} to {high}){cells.clock(record)}"


def _shifts(records: Sequence[Record]) -> list[Record]:
    return [record for record in records if value(record, "shift") and value(record, "fraction")]


def overview(records: Sequence[Record]) -> list[Table]:
    shifts = _shifts(records)
    by_shift: dict[str, Callable[[Record], str]] = {
        "Shift": lambda r: value(r, "shift"),
        "Fraction": lambda r: f"{value(r, 'fraction'):g}",
        "Overhead": _overhead,
        "Extra moved (MB)": lambda r: number(r.extra_bytes_moved, 1e6),
        "Extra moving (ms)": lambda r: number(r.extra_movement_ms, signed=True, digits=2),
        "Converting (ms)": lambda r: number(r.conversion_ms, digits=2),
    }
    by_model: dict[str, Callable[[Record], str]] = {
        "Model": label,
        "Latency (ms)": cells.latency_with_margin,
        "Moved (MB)": lambda r: number(r.bytes_moved, 1e6),
        "Moving (ms)": lambda r: number(r.movement_ms, digits=2),
        "Converting (ms)": lambda r: number(r.conversion_ms, digits=2),
        "Share in movement": cells.movement_share,
        "Share of ceiling": cells.ceiling_share,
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


def _plot(shifts: Sequence[Record]) -> list[Plot]:
    timed = [record for record in shifts if record.latency_ratio and record.ratio_interval]

    def draw(figure: Figure) -> None:
        axes, moved = figure.subplots(1, 2, sharex=True)
        for index, (name, members) in enumerate(group(timed, lambda record: value(record, "shift")).items()):
            # Nudged apart, so that the intervals do not hide each other.
            x = [value(record, "fraction") + 0.006 * (index - 1) for record in members]
            ratios = [(r.latency_ratio or 1, *(r.ratio_interval or ())) for r in members]
            errors = [[100 * (m - low) for m, low, _ in ratios], [100 * (high - m) for m, _, high in ratios]]
            axes.errorbar(x, [100 * (m - 1) for m, *_ in ratios], errors, capsize=3, label=name, **style(index))
            moved.plot(x, [(record.extra_bytes_moved or 0) / 1e6 for record in members], **style(index))
        axes.axhline(0, color="black", lw=0.8)
        axes.set_ylabel("Time over no shift, % (measured, with 95% interval)")
        moved.set_ylabel("Extra MB moved (counted)")
        fractions = sorted({value(record, "fraction") for record in timed})
        for panel in (axes, moved):
            panel.set_xticks(fractions, [str(Fraction(each).limit_denominator(64)) for each in fractions])
            panel.set_xlabel("Fraction of channels shifted")
            panel.spines[["top", "right"]].set_visible(False)
            panel.grid(alpha=0.25)
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)

    return [Plot("shift-overhead", "The shift's overhead against its fraction", draw)] if timed else []


def movement(records: Sequence[Record]) -> list[Block]:
    shifts, others = overview(records)
    return [
        Heading("What moving data costs", 1),
        shifts,
        *_plot(_shifts(records)),
        Heading("Beside other approaches"),
        others,
        *details(records),
    ]
