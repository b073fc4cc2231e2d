"""What every report of `framecost table` shares."""

from collections.abc import Callable, Sequence
from functools import partial

from matplotlib.figure import Figure

from framecost.bench.records.record import Record
from framecost.reports.data import cells, figures
from framecost.reports.data.cells import exact, label, number
from framecost.reports.data.families import colour
from framecost.reports.data.figures import MACS, PEAK_MEMORY, columns_of
from framecost.reports.formats.document import Block, Folded, Heading, Plot, Report, Table, table_of
from framecost.reports.formats.plots import label_points, log_log, make_room
from framecost.reports.sections import claims, method, provenance
from framecost.reports.sections.page import failures, page
from framecost.reports.sections.runtimes import export_section, ranking_section, ranking_tables, runtime_findings

_MOST_POINTS = 40


def _counts(records: Sequence[Record]) -> list[Block]:
    columns: dict[str, Callable[[Record], str]] = {
        "Model": label,
        "Parameters": lambda r: exact(r.params),
        "Extra params": lambda r: exact(r.extra_params),
        "Macs": lambda r: MACS.figure(r).bound() + exact(r.macs),
        "Extra macs": lambda r: exact(r.extra_macs),
        "Bytes moved": lambda r: exact(r.bytes_moved),
        "Extra bytes": lambda r: exact(r.extra_bytes_moved),
    }
    if any(record.elementwise_ops is not None for record in records):
        columns["Elementwise ops"] = lambda r: exact(r.elementwise_ops)
    return [
        Heading("Exact counts"),
        table_of("counts", records, columns, "Extra is over the row's baseline, on the same input."),
    ]


def _agreement(record: Record) -> str:
    if record.fvcore_macs is None or record.macs is None:
        return "not traced"
    return "equal" if record.fvcore_macs == record.macs else f"differs: {exact(record.fvcore_macs)}"


def _stock_shortfall(record: Record) -> str:
    if record.fvcore_macs is None or record.stock_fvcore_macs is None:
        return cells.MISSING
    missed = record.fvcore_macs - record.stock_fvcore_macs
    operators = ", ".join(name.removeprefix("aten::") for name in record.stock_fvcore_misses)
    return f"{number(missed, 1e9)} G in {operators}" if missed else "nothing"


def _second_count(records: Sequence[Record]) -> list[Block]:
    if all(record.fvcore_macs is None for record in records):
        return []
    columns: dict[str, Callable[[Record], str]] = {
        "Model": label,
        "GMACs": figures.all_arithmetic,
        "fvcore's macs": _agreement,
        "fvcore total (G)": lambda r: number(r.fvcore_total, 1e9, digits=4),
        "Stock fvcore misses": _stock_shortfall,
    }
    caption = (
        "fvcore traces a real run, with handles added for the operators that it lacks or miscounts. Its total "
        "adds normalisation and pooling to the macs, and is what model zoos print as FLOPs."
    )
    return [Heading("The count, checked by fvcore"), table_of("fvcore", records, columns, caption)]


def _timing(records: Sequence[Record]) -> list[Block]:
    if not any(record.latency_ms for record in records):
        return []
    columns: dict[str, Callable[[Record], str]] = {
        "Model": label,
        "Latency (ms)": lambda r: figures.time_with_flow(r.but(busy=False)),
        "95% interval": lambda r: (
            cells.span(r.interval_ms) + (f" ({', '.join(cells.flags(r))})" if cells.flags(r) else "")
        ),
        "Processes × calls": lambda r: f"{len(r.samples_per_process)} × {min(r.samples_per_process, default=0)}",
        **columns_of("movement_ms", "extra_movement_ms", "conversion_ms"),
        "In movement": cells.movement_share,
        "Of ceiling": figures.ceiling_share,
        "Peak memory (MB)": PEAK_MEMORY,
        **columns_of("resident_mb"),
        "Page faults": lambda r: number(r.page_faults and round(r.page_faults), digits=1),
    }
    caption = (
        "Moving is the time in operators that only move data, and converting is between layouts inside convolutions. "
        "Page faults are for one call."
    )
    caption += cells.legend(records, ratios=False)
    return [Heading("Time and memory"), table_of("timing", records, columns, caption)]


def _probe_clip(record: Record) -> str:
    is_own = record.frame_width and record.probe_size == record.size
    return f"{record.probe_frames} × {cells.size(record) if is_own else f'{record.probe_size}²'}"


def _behaviour(records: Sequence[Record]) -> list[Block]:
    if not any(record.probe_frames for record in records):
        return []
    columns: dict[str, Callable[[Record], str]] = {
        "Model": label,
        "Order": lambda r: exact(r.order),
        "Probed layer": lambda r: r.probe_layer or "output",
        "Field there": lambda r: exact(r.receptive_field),
        "Causal there": lambda r: exact(r.causal),
        "Field at output": lambda r: exact(r.output_receptive_field),
        "Probe clip": lambda r: _probe_clip(r) if r.probe_frames else cells.MISSING,
    }
    caption = (
        "The probed layer is the last one with a time axis. A field wider than the timed clip is what the "
        "network would see of a longer one."
    )
    return [Heading("Order and receptive field"), table_of("behaviour", records, columns, caption)]


def _models(records: Sequence[Record]) -> list[Block]:
    columns: dict[str, Callable[[Record], str]] = {
        "Model": label,
        "Stands for": lambda r: r.model if r.label else cells.MISSING,
        "Input": cells.shape,
        "Backbone": lambda r: exact(r.backbone),
        "Options": lambda r: cells.settings(
            {k: v for k, v in sorted((r.default_options | {"classes": r.classes} | r.options).items()) if v is not None}
        ),
        "What it does": lambda r: r.summary,
    }
    return [Heading("Models"), table_of("models", records, columns).without_empty_columns()]


def details(records: Sequence[Record]) -> list[Block]:
    """All that follows a table's main parts. The long tables are folded."""
    sections = (find(records) for find in (_counts, _second_count, _timing, _behaviour, _models))
    folded = [Folded(section[0].text, section[1:]) for section in sections if section and type(section[0]) is Heading]
    steps = [provenance.counting(records), *method.timing(records), *method.probing(records)]
    return [
        *export_section(records),
        *provenance.closing(records, steps),
        Heading("Details"),
        *folded,
        *claims.claim_section(records),
    ]


def table_page(
    title: str, records: Sequence[Record], findings: Sequence[str], body: Sequence[Block], main: Table, screen: Table
) -> Report:
    """The report of a table. On several runtimes, it starts with how they rank the models."""
    if ranking := ranking_tables(records):
        front = [line for line in findings if "Pareto" in line]
        findings, screen = [*runtime_findings(records), *front], ranking[0]
        body = [*ranking_section(records), Heading("Each model on each runtime"), *body]
    return page(title, [*failures(records), *findings], body, main, screen)


def _draw(records: Sequence[Record], name: Callable[[Record], str], figure: Figure) -> None:
    make_room(figure, 16 + 0.9 * len(records))
    axes, points = figure.subplots(), []
    for record in records:
        gmacs, time = (record.macs or 0) / 1e9, record.with_flow(record.latency_ms or 0)
        low, high = map(record.with_flow, record.interval_ms or (0, 0))
        axes.vlines(gmacs, low, high, colour(record), lw=0.8)
        axes.plot(gmacs, time, "o", color=colour(record), zorder=3, mec="white", mew=0.4)
        marks = (
            (" + flow" if cells.reads_flow(record) else "")
            + (" (≥)" if record.uncounted else "")
            + cells.latency_marks(record)
        )
        # A runtime's name explains itself, and there are as many more points to label as runtimes.
        short = name(record).replace(f"runtime={record.runtime}", record.runtime)
        points.append((gmacs, time, short + marks))
    axes.set(xscale="log", yscale="log")
    axes.margins(x=0.22, y=0.12)
    log_log(axes, "GMACs (counted)", "Latency, ms (measured, with 95% interval)")
    label_points(figure, axes, points, list(map(colour, records)))


def latency_against_macs(records: Sequence[Record], name: Callable[[Record], str] = label) -> list[Block]:
    shown = [record for record in records if record.macs and record.latency_ms and record.interval_ms]
    plot = Plot("latency-against-macs", "Latency against macs", partial(_draw, shown, name))
    return [Heading("Time against arithmetic"), plot] if 0 < len(shown) <= _MOST_POINTS else []
