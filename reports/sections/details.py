"""The sections that follow the main table in every report of `framecost table`."""

from collections.abc import Callable, Sequence

from matplotlib.figure import Figure

from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import exact, label, number
from framecost.reports.formats.document import Block, Heading, Plot, table_of
from framecost.reports.formats.plots import log_log, plain, style
from framecost.reports.sections import claims, provenance
from framecost.reports.sections.runtimes import export_section


def _counts(records: Sequence[Record]) -> list[Block]:
    columns: dict[str, Callable[[Record], str]] = {
        "Model": label,
        "Parameters": lambda r: exact(r.params),
        "Extra params": lambda r: exact(r.extra_params),
        "Macs": lambda r: cells.at_least(r) + exact(r.macs),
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
    columns: dict[str, Callable[[Record], str]] = {
        "Model": label,
        "GMACs": cells.gmacs,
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
    columns: dict[str, Callable[[Record], str]] = {
        "Model": label,
        "Latency (ms)": cells.latency,
        "95% interval": lambda r: cells.span(r.interval_ms) + cells.marks(r),
        "Processes × calls": lambda r: f"{len(r.samples_per_process)} × {min(r.samples_per_process, default=0)}",
        "Moving (ms)": lambda r: number(r.movement_ms, digits=2),
        "Extra moving (ms)": lambda r: number(r.extra_movement_ms, signed=True, digits=2),
        "Converting (ms)": lambda r: number(r.conversion_ms, digits=2),
        "Peak memory (MB)": cells.peak_memory,
        "Resident (MB)": lambda r: number(r.resident_mb),
        "Page faults": lambda r: number(r.page_faults and round(r.page_faults), digits=1),
    }
    caption = (
        "Moving is the time in operators that only move data, and converting is between layouts inside convolutions. "
        "Page faults are for one call."
    )
    caption += cells.legend(records, ratios=False)
    return [Heading("Time and memory"), table_of("timing", records, columns, caption)]


def _ratios(records: Sequence[Record]) -> list[Block]:
    clocked = [record for record in records if record.shared_layers_ratio]
    columns: dict[str, Callable[[Record], str]] = {
        "Model": label,
        "Baseline": lambda r: exact(r.baseline),
        "In shared layers": lambda r: cells.share(r.shared_layers_share),
        "By shared layers": lambda r: (
            cells.with_interval(r.latency_ratio, r.ratio_interval) if cells.clock(r) else "set aside"
        ),
        "By whole calls": lambda r: cells.with_interval(r.whole_call_ratio, r.whole_call_interval),
    }
    caption = (
        "The time over the baseline's, found in two ways. The shared layers' ratio is the finer, and is used unless "
        "whole calls contradict it. A slowdown of the shared layers themselves is ruled out only as far as the "
        "interval of whole calls goes."
    )
    return [Heading("The two ratios"), table_of("ratios", clocked, columns, caption)] if clocked else []


def _probe_clip(record: Record) -> str:
    is_own = record.frame_width and record.probe_size == record.size
    return f"{record.probe_frames} × {cells.size(record) if is_own else f'{record.probe_size}²'}"


def _behaviour(records: Sequence[Record]) -> list[Block]:
    if not any(record.probe_frames for record in records):
        return []
    columns: dict[str, Callable[[Record], str]] = {
        "Model": label,
        "Order": lambda r: exact(r.order) + cells.doubt(r, "input", "order"),
        "Probed layer": lambda r: r.probe_layer or "output",
        "Field there": lambda r: exact(r.receptive_field) + cells.doubt(r, "input", "field"),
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
        "Model": lambda r: r.model,
        "Input": cells.shape,
        "Backbone": lambda r: exact(r.backbone),
        "Options": lambda r: cells.settings(
            {k: v for k, v in sorted((r.default_options | {"classes": r.classes} | r.options).items()) if v is not None}
        ),
        "What it does": lambda r: r.summary,
    }
    return [Heading("Models"), table_of("models", records, columns)]


def details(records: Sequence[Record]) -> list[Block]:
    method = [provenance.COUNTING, *provenance.timing_method(records), provenance.MOVEMENT, provenance.SHARES]
    method.append(provenance.memory_method(records))
    if any(record.probe_frames for record in records):
        method.append(provenance.PROBING)
    method += provenance.flow_method(records)
    return [
        *export_section(records),
        *claims.claim_section(records),
        *_counts(records),
        *_second_count(records),
        *_timing(records),
        *_ratios(records),
        *_behaviour(records),
        *_models(records),
        *provenance.closing(records, method),
    ]


def latency_against_macs(records: Sequence[Record]) -> list[Plot]:
    points = [
        (r, r.macs / 1e9, r.latency_ms, r.interval_ms) for r in records if r.macs and r.latency_ms and r.interval_ms
    ]

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        for index, (record, gmacs, time, (low, high)) in enumerate(points):
            look = style(index) | {"linestyle": "none", "markersize": 7, "alpha": 0.85}
            name = plain(cells.published_label(record) + cells.doubt(record, "latency"))
            axes.errorbar(gmacs, time, [[time - low], [high - time]], label=name, capsize=2, **look)  # type: ignore[arg-type]
            if record.flow_ms:
                axes.errorbar(gmacs, time + record.flow_ms, label=f"{name} + flow", fillstyle="none", **look)  # type: ignore[arg-type]
        log_log(axes, "GMACs (counted)", "Latency, ms (measured, with 95% interval)")
        figure.legend(loc="outside right upper", frameon=False, fontsize=9 if len(points) < 20 else 7.5)

    return [Plot("latency-against-macs", "Latency against macs", draw)] if points else []
