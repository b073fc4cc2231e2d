"""The report of a sweep, or of several folders together."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from framecost.bench.records.record import Record
from framecost.errors import InputError
from framecost.reports.data import cells
from framecost.reports.data.drift import crosses_rounds, legend, rounds_section
from framecost.reports.data.grouping import Axes, group, value
from framecost.reports.data.metrics import METRICS, metric_named, plain_columns
from framecost.reports.formats.document import Block, Command, Heading, Table, table_of
from framecost.reports.sections import live, provenance
from framecost.reports.sections.budget import budget_table
from framecost.reports.sections.crossovers import crossover_section
from framecost.reports.sections.pivot import pivot
from framecost.reports.sections.prediction import prediction_section
from framecost.reports.sections.runtimes import export_section
from framecost.reports.sections.scaling import SYMBOLS, exponents_section, scaling_section
from framecost.reports.sections.speedups import speedup_section, speedup_tables
from framecost.reports.sections.video_language import stage_section, stage_tables

TRAINING = (
    "A training step is the forward pass, the backward pass of the outputs' mean square, and SGD with momentum. "
    "Its macs are those of both passes; the optimiser has none."
)
GATE_TIMING = (
    "Latency is the gate's, for the working tree: it includes any optical flow, and on one thread it is CPU time."
)
COMPILING = "Compile time is the first call, with an empty compiler cache. It is no part of the latency."
_CASE_METRICS = (
    "params",
    "macs",
    "elementwise_ops",
    "latency_ms",
    "p90_ms",
    "flow_ms",
    "flow_macs",
    "clips_per_s",
    "frames_per_s",
    "gmacs_per_s",
)
_LAST_METRICS = ("peak_memory_mb", "resident_mb", "output_error", "compile_s")


@dataclass(frozen=True)
class View:
    """What the reader asked to see."""

    rows: Sequence[str] = ()
    columns: Sequence[str] = ()
    metric: str | None = None
    budget_ms: float | None = None
    budget_mb: float | None = None

    def is_pivot(self) -> bool:
        return bool(self.rows or self.columns or self.metric)

    def is_default(self) -> bool:
        return not (self.is_pivot() or self.budget_ms or self.budget_mb)

    def command(self) -> str:
        given = {"rows": ",".join(self.rows), "columns": ",".join(self.columns), "metric": self.metric}
        given |= {
            name: f"{most:g}" for name, most in (("budget-ms", self.budget_ms), ("budget-mb", self.budget_mb)) if most
        }
        return shlex.join(["framecost", "report", "DIR", *(f"--{name}={text}" for name, text in given.items() if text)])


def _conditions(records: Sequence[Record]) -> str:
    backbones = " or ".join(dict.fromkeys(record.backbone for record in records if record.backbone))
    sentences = [f"Conditions: {provenance.conditions(records)}.", backbones and f"Backbones: {backbones}."]
    return " ".join(filter(None, [*sentences, provenance.classes(records)]))


def _cases(records: Sequence[Record], axes: Axes) -> Table:
    columns: dict[str, Callable[[Record], str]] = {"Model": lambda r: axes.variant(r) + cells.doubt(r, "input")}
    columns |= {axis: lambda r, axis=axis: cells.exact(value(r, axis)) for axis in axes.shared}
    side = dict(columns)
    names = (*_CASE_METRICS, "movement_share", "ceiling_share", "latency_ratio", *_LAST_METRICS)
    metrics = [METRICS[name] for name in names if any(getattr(record, name) is not None for record in records)]
    if not any(map(cells.has_much_elementwise, records)):
        metrics = [metric for metric in metrics if metric.field != "elementwise_ops"]
    several = crosses_rounds(records)
    for metric in metrics:
        # The marks are for the whole row, so only the latency carries them.
        bare = metric if metric.field == "latency_ms" else replace(metric, timed=False)
        columns[metric.title] = {"latency_ratio": cells.ratio, "output_error": cells.output_error}.get(
            metric.field
        ) or bare.cell(rounds=several, status=False)
    status: dict[str, Callable[[Record], str]] = {}
    if any(record.status != "ok" for record in records):
        status["Status"] = lambda record: record.status
    timed = any(record.latency_ms for record in records)
    table = table_of(
        "cases", records, columns | status, f"{_conditions(records)} {legend(records, ratios=True) if timed else ''}"
    )
    return replace(table, plain=table_of("cases", records, side | plain_columns(m.field for m in metrics) | status))


def _by_model(records: Sequence[Record], axes: Axes) -> list[Record]:
    def position(record: Record) -> tuple[int, ...]:
        return record.batch, *record.sides(), record.frames

    return [record for members in group(records, axes.variant).values() for record in sorted(members, key=position)]


def _second_count(records: Sequence[Record], axes: Axes) -> str:
    traced = [record for record in records if record.fvcore_macs is not None]
    differing = list(dict.fromkeys(axes.variant(r) for r in traced if r.fvcore_macs != r.macs))
    verdict = f"It differs for {', '.join(differing)}." if differing else "It agrees on all of them."
    return f"fvcore's trace counted {len(traced)} cases a second time. {verdict}" if traced else ""


def sweep_report(records: Sequence[Record], view: View) -> tuple[list[Table], list[Block]]:
    axes = Axes(records)
    records = _by_model(records, axes)
    timed = any(record.latency_ms for record in records)
    main: list[Table] = []
    if view.is_pivot() or "machine" in axes.shared:
        metric = metric_named(view.metric or ("latency_ms" if timed else "macs"))
        columns = view.columns or (["machine"] if "machine" not in view.rows else [])
        rows = view.rows or (["model"] if "model" not in columns else [])
        main.append(pivot("pivot", records, axes, metric, axes.named(rows), axes.named(columns)))
    streams = live.live_table(records, axes)
    main += streams
    if (view.budget_ms or view.budget_mb) and not timed and any(record.status == "ok" for record in records):
        raise InputError("A budget needs timings, and these results hold only counts. Leave out the budget.")
    cases = _cases(records, axes)
    most_ms, most_mb = view.budget_ms or records[-1].run.budget_ms, view.budget_mb or records[-1].run.budget_mb
    budget = [budget_table(records, axes, most_ms, most_mb)] if most_ms or most_mb else []
    swept = [axis for axis in SYMBOLS if axis in axes.swept]
    method = [provenance.COUNTING, _second_count(records, axes)]
    timing = [GATE_TIMING] if records[0].gate else [*provenance.timing_method(records), provenance.SHARES]
    method += [*timing, provenance.memory_method(records)] if timed else []
    method += [live.METHOD] if streams else []
    method += [provenance.ORDER] if any(record.order for record in records) else []
    method += provenance.flow_method(records)
    method += [TRAINING] if any(record.mode == "train" for record in records) else []
    method += [COMPILING] if any(record.compile_s for record in records) else []
    document: list[Block] = [Heading("Sweep", 1), f"{cells.cases(len(records))}. {_conditions(records)}", *main]
    document += [Heading("What fits the budget"), *budget] if budget else []
    document += stage_section(records, lambda record: axes.name(record, "frames"))
    speedups = speedup_tables(records, axes)
    document += speedup_section(speedups)
    for along in swept:
        document += scaling_section(records, axes, along)
    document += exponents_section(records, axes, swept)
    document += crossover_section(records, axes) if "frames" in swept else []
    document += [*prediction_section(records, axes), Heading("All cases"), cases, *rounds_section(records)]
    document += export_section(records, axes.name)
    document += provenance.closing(records, list(filter(None, method)), axes.name)
    document += [] if view.is_default() else [Command(view.command())]
    only_some_stream = bool(streams) and main == streams and any(record.p99_ms is None for record in records)
    main += [cases] if not main or only_some_stream else []
    return [
        *main,
        *stage_tables(records, lambda record: axes.name(record, "frames")),
        *speedups.values(),
        *budget,
    ], document
