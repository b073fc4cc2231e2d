"""The report of a sweep, or of several folders together."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import geometric_mean

from framecost.bench.records.record import Record
from framecost.errors import InputError
from framecost.reports.data import cells, figures
from framecost.reports.data.cells import listed, number
from framecost.reports.data.comparing import compare, crosses_rounds, legend, rounds_section
from framecost.reports.data.figures import LATENCY, MACS, METRICS, metric_named, plain_columns
from framecost.reports.data.grouping import Axes, caveats, group, value
from framecost.reports.formats.document import Block, Command, Heading, Report, Table, table_of
from framecost.reports.sections import accuracy, findings, live, method, provenance
from framecost.reports.sections.ablation import Ablation, ablation_section, ablations, paper_tables
from framecost.reports.sections.added import added_to_baseline
from framecost.reports.sections.budget import Budget
from framecost.reports.sections.crossovers import crossover_findings, crossover_section, crossovers_of
from framecost.reports.sections.details import latency_against_macs
from framecost.reports.sections.differences import on_screen
from framecost.reports.sections.live import keeps_up
from framecost.reports.sections.page import failures, page
from framecost.reports.sections.pivot import pivot
from framecost.reports.sections.prediction import prediction_section
from framecost.reports.sections.runtimes import export_findings, export_section
from framecost.reports.sections.scaling import SYMBOLS, exponents_section, position, scaling_section
from framecost.reports.sections.speedups import speedup_findings, speedup_section, speedups_of
from framecost.reports.sections.video_language import stage_findings, stage_section

GATE_TIMING = (
    "Latency is the gate's, for the working tree: it includes any optical flow, and on one thread it is CPU time."
)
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


def _stream_findings(records: Sequence[Record], axes: Axes) -> list[str]:
    found = []
    for fps, members in group((record for record in records if record.p99_ms), lambda record: record.fps).items():
        if fps:
            names = [axes.name(record, "fps") for record in members if keeps_up(record)]
            which = f": {listed(names)}" if names else ""
            found.append(f"At {fps:g} frames a second, {len(names)} of {len(members)} keep up{which}.")
        else:
            best = max(members, key=lambda record: record.sustainable_fps or 0)
            name = axes.name(best)
            found.append(f"{name} sustains the most frames a second: {METRICS['sustainable_fps'](best)}.")
    return found


def _growth_findings(records: Sequence[Record], axes: Axes, along: str) -> list[str]:
    """How far the time, or else the macs, rises over the widest range of any series."""
    is_timed = any(record.latency_ms for record in records)
    usable = [record for record in records if record.latency_ms or not is_timed]
    usable = [record for record in usable if is_timed or (record.macs and not record.uncounted)]
    ends = {name: (each[0], each[-1]) for name, each in axes.series(usable, along).items() if len(each) > 1}
    if not ends:
        return []
    spans = {name: (position(first, along), position(last, along)) for name, (first, last) in ends.items()}
    low, high = max(spans.values(), key=lambda span: span[1] / span[0])

    def rise(name: str) -> float:
        first, last = ends[name]
        found = compare(last, first, LATENCY if is_timed else MACS, any_input=True)
        return found.ratio if found else 1

    least, *_, most = 2 * sorted((name for name in ends if spans[name] == (low, high)), key=rise)
    folds = {name: f"{number(rise(name), digits=2)}-fold" for name in (least, most)}
    rises = [f"{fold} for {name}{caveats(ends[name])}" for name, fold in folds.items()]
    if least != most and folds[least] == folds[most] and not any(caveats(pair) for pair in ends.values()):
        rises = [f"{folds[most]} for each"]
    grows = "time grows" if is_timed else "macs grow"
    symbol, between = SYMBOLS[along], f"between {' and '.join(rises)}" if len(rises) > 1 else rises[0]
    others = [name for name in axes.series(records, along) if spans.get(name) != (low, high)]
    apart = f" That leaves out {listed(others)}." if others else ""
    return [f"From {symbol}={low:g} to {high:g}, {grows} {between}.{apart}"]


def _machine_findings(records: Sequence[Record], axes: Axes) -> list[str]:
    """Each machine against the first. A machine's own device and threads count as a part of it."""
    columns = group(records, lambda record: record.column)
    own = [a for a in ("device", "threads") if all(len({value(r, a) for r in each}) == 1 for each in columns.values())]
    times = {
        column + "".join(f" at {axes.describe(each[0], [axis])}" for axis in own if axis in axes.shared): {
            axes.name(record, "machine", *own): record.with_flow(record.latency_ms)
            for record in each
            if record.latency_ms
        }
        for column, each in columns.items()
    }
    first, *others = times
    return [
        f"{other} takes {geometric_mean(ratios):.2f} times as long as {first}, in geometric mean over "
        f"{cells.cases(len(ratios))} that both have."
        for other in others
        if (ratios := [ms / times[first][name] for name, ms in times[other].items() if name in times[first]])
    ]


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
    classes = provenance.classes(records)
    return " ".join(filter(None, [*sentences, classes and f"With {classes}."]))


def _cases(records: Sequence[Record], axes: Axes, ablated: Sequence[Ablation]) -> Table:
    columns: dict[str, Callable[[Record], str]] = {"Model": lambda r: axes.variant(r)}
    columns |= {axis: lambda r, axis=axis: cells.exact(value(r, axis)) for axis in axes.shared}
    side = dict(columns)
    names = (*_CASE_METRICS, "movement_share", "ceiling_share", "latency_ratio", *_LAST_METRICS)
    metrics = [METRICS[name] for name in names if any(getattr(record, name) is not None for record in records)]
    if not any(map(figures.has_much_elementwise, records)):
        metrics = [metric for metric in metrics if metric.field != "elementwise_ops"]
    for metric in metrics:
        # The marks are for the whole row, so only the latency carries them.
        is_marked = metric.field in ("latency_ms", "latency_ratio")
        columns[metric.title] = partial(metric.with_marks, says_why=False) if is_marked else metric
    if any(record.output_error is not None for record in records):
        columns["Output error"] = cells.output_error
    if crosses_rounds(records):
        columns["Round"] = lambda record: cells.exact(record.round)
    status: dict[str, Callable[[Record], str]] = {}
    if any(record.accuracy is not None for record in records):
        status["Accuracy (supplied)"] = cells.accuracy
    if any(record.status != "ok" for record in records):
        status["Status"] = lambda record: record.status
    timed = any(record.latency_ms for record in records)
    caption = [*(f"{each.title()}." for each in ablated), _conditions(records), legend(records, ratios=True) * timed]
    table = table_of("cases", records, columns | status, " ".join(caption))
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


def _method(records: Sequence[Record], axes: Axes) -> list[str]:
    steps = [provenance.counting(records), _second_count(records, axes)]
    steps += [GATE_TIMING] if records[0].gate and any(r.latency_ms for r in records) else method.timing(records)
    steps += [live.METHOD] if any(record.p99_ms for record in records) else []
    steps += method.probing(records)
    steps += method.summaries("Training") if any(record.mode == "train" for record in records) else []
    steps += method.summaries("Compiling") if any(record.compile_s for record in records) else []
    return list(filter(None, steps))


def _chosen_pivot(records: Sequence[Record], axes: Axes, view: View) -> list[Table]:
    if not (view.is_pivot() or "machine" in axes.shared):
        return []
    metric = metric_named(view.metric or ("latency_ms" if any(record.latency_ms for record in records) else "macs"))
    columns = view.columns or (["machine"] if "machine" not in view.rows else [])
    rows = view.rows or (["model"] if "model" not in columns else [])
    return [pivot("pivot", records, axes, metric, axes.named(rows), axes.named(columns))]


def _budget(records: Sequence[Record], view: View) -> Budget:
    is_timed = any(record.latency_ms or "latency" in record.doubts for record in records)
    if (view.budget_ms or view.budget_mb) and not is_timed and any(record.status == "ok" for record in records):
        raise InputError("A budget needs timings, and these results hold only counts. Leave out the budget.")
    return Budget(view.budget_ms or records[-1].run.budget_ms, view.budget_mb or records[-1].run.budget_mb)


def _at_a_glance(records: Sequence[Record], axes: Axes, swept: Sequence[str], ablated: Sequence[Ablation]) -> Table:
    """The time, or else the macs, across the axis that matters most. Without such an axis, a row for each case."""
    metric = METRICS["latency_ms" if any(record.latency_ms for record in records) else "macs"]
    options = (option for each in ablated for option in each.options)
    across = [
        *swept,
        *axes.swept,
        *(option for option in options if all(value(r, option) is not None for r in records)),
    ]
    if not across:
        return on_screen([record.but(shown_label=axes.name(record)) for record in records])
    table = pivot("screen", [record.but(flow_ms=None) for record in records], axes, metric, ["model"], across[:1])
    sides = len(table.headers) - len({value(record, across[0]) for record in records})
    if any(map(cells.reads_flow, records)):
        flow = pivot("flow", records, axes, METRICS["flow_ms"], ["model"], across[:1])
        timed = (row for row in flow.rows if any(cell[0].isdigit() for cell in row[sides:]))
        table = replace(table, rows=[*table.rows, *([f"{name}'s flow", *rest] for name, *rest in timed)])
    titles = "".join(f"{each.title()}. " for each in ablated)
    # The ends of the range say the most.
    inner = table.headers[sides + 1 : -1]
    caption = f"{titles}{metric.title}. {provenance.at_a_glance(records)}"
    return replace(table, caption=caption, spare=[*inner[::2], *inner[1::2]])


def sweep_report(records: Sequence[Record], view: View) -> Report:
    axes = Axes(records)
    records = _by_model(records, axes)
    swept, ablated = [axis for axis in SYMBOLS if axis in axes.swept], ablations(records, axes)
    chosen, streams, most = _chosen_pivot(records, axes, view), live.live_table(records, axes), _budget(records, view)
    fits = most.fits(records, axes) if most.ms or most.mb else []
    budget = [most.table(fits, records)] if fits else []
    cases, speedups = _cases(records, axes, ablated), speedups_of(records, axes)
    crossovers = crossovers_of(records, axes) if "frames" in swept else []
    scored, forms = accuracy.supplied(records, axes.name), paper_tables(records, axes, ablated)

    def whatever_t(record: Record) -> str:
        return axes.name(record, "frames")

    found = [*failures(records), *most.findings(fits)]
    found += _stream_findings(records, axes) + accuracy.front_findings(scored)
    found += _machine_findings(records, axes) if "machine" in axes.shared else []
    found += speedup_findings(speedups)
    found += export_findings([record for record in records if record.dtype != "float32"])
    found += [line for along in swept for line in _growth_findings(records, axes, along)]
    found += crossover_findings(crossovers)
    found += stage_findings(records, whatever_t)
    if not (axes.swept or streams) or not found:
        found += findings.of_models(records, axes.name) or findings.fewest_macs(records, axes.name)

    body: list[Block] = [f"{cells.cases(len(records))}. {_conditions(records)}", *chosen, *streams, *forms]
    body += [Heading("What fits the budget"), *budget] if budget else []
    body += [*ablation_section(ablated), *accuracy.accuracy_section(scored), *stage_section(records, whatever_t)]
    body += speedup_section(speedups)
    body += [block for along in swept for block in scaling_section(records, axes, along, most.ms)]
    if not (swept or ablated or "machine" in axes.shared):
        body += [*added_to_baseline(records, axes.name), *latency_against_macs(records, axes.name)]
    body += [
        *exponents_section(records, axes, swept),
        *crossover_section(crossovers),
        *prediction_section(records, axes),
    ]
    body += [Heading("All cases"), cases, *rounds_section(records), *export_section(records, axes.name)]
    body += provenance.closing(records, _method(records, axes), axes.name)
    body += [] if view.is_default() else [Command(view.command())]

    all_stream = streams if all(record.p99_ms or record.status != "ok" for record in records) else []
    screen = next(iter([*chosen, *budget, *all_stream]), None) or _at_a_glance(records, axes, swept, ablated)
    main = [*chosen, *streams, *(replace(table, plain=cases.plain) for table in forms), cases][0]
    return page("Sweep", found, body, main, screen)
