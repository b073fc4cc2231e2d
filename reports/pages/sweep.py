"""The report of a sweep, or of several folders together."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from framecost.bench.records.record import Record
from framecost.errors import InputError
from framecost.reports.data import cells
from framecost.reports.data.cells import LATENCY, METRICS, RATIO, columns_of, main_metric, metric_named, plain_columns
from framecost.reports.data.comparing import crosses_rounds, round_of
from framecost.reports.data.figures import exact, number
from framecost.reports.data.naming import Axes, group, model_name, users_rows, value, with_names
from framecost.reports.data.words import cases, distinct, listed, sentences, texts_that_apply
from framecost.reports.formats.document import Block, Columns, Command, Heading, Report, Table, section, table_of
from framecost.reports.sections import accuracy, findings, provenance, runtimes
from framecost.reports.sections.ablation import Ablation, ablation_section, ablations, paper_tables
from framecost.reports.sections.added_cost import added_to_baseline
from framecost.reports.sections.budgets import Budget
from framecost.reports.sections.cameras import Candidates
from framecost.reports.sections.crossovers import crossover_findings, crossover_section, crossovers_of
from framecost.reports.sections.estimates import with_estimates
from framecost.reports.sections.explanations import Method, Term
from framecost.reports.sections.language import parts_findings, parts_section
from framecost.reports.sections.latency_plot import latency_against_macs
from framecost.reports.sections.live_streams import STREAM_METHOD, live_table, stream_findings
from framecost.reports.sections.page import page
from framecost.reports.sections.prediction import prediction_section
from framecost.reports.sections.scaling import SYMBOLS, exponents_section, growth_findings, scaling_section
from framecost.reports.sections.speedups import machine_findings, speedup_findings, speedup_section, speedups_of
from framecost.reports.sections.tables import on_screen, pivot

GATE_TIMING = (
    "Latency is the gate's, for the working tree: it includes any optical flow, and on one thread it is CPU time."
)
_CASE_METRICS = (
    *("params", "macs", "elementwise_ops", "latency_ms", "mean_ms", "p90_ms", "flow_ms", "flow_macs"),
    *("clips_per_s", "frames_per_s", "gmacs_per_s", "movement_share", "ceiling_share", "latency_ratio"),
    *("peak_memory_mb", "resident_mb", "output_error", "compile_s"),
)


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
    backbones, classes = distinct(record.backbone for record in records if record.backbone), provenance.classes(records)
    more = texts_that_apply({f"Backbones: {backbones}.": backbones, f"With {classes}.": classes})
    return sentences(f"Conditions: {provenance.conditions(records)}.", *more)


def _cases(records: Sequence[Record], axes: Axes, ablated: Sequence[Ablation]) -> Table:
    side: Columns[Record] = {"Model": axes.variant}
    side |= {axis: lambda r, axis=axis: exact(value(r, axis)) for axis in axes.shared}
    fields = [name for name in _CASE_METRICS if any(getattr(record, name) is not None for record in records)]
    if not any(map(cells.has_much_elementwise, records)):
        fields = [name for name in fields if name != "elementwise_ops"]
    columns = side | columns_of(*fields)
    # The marks are for the whole row, so only the latency and its ratio carry them.
    columns |= {m.title: partial(m.with_marks, with_cause=False) for m in (LATENCY, RATIO) if m.field in fields}
    if crosses_rounds(records):
        columns["Round"] = lambda record: exact(record.round)
    last: Columns[Record] = {}
    if any(record.accuracy is not None for record in records):
        last["Accuracy (supplied)"] = cells.accuracy
    if any(record.status != "ok" for record in records):
        last["Status"] = lambda record: record.status
    timing = provenance.time_notes(records) if main_metric(records).timed else ""
    caption = sentences(*(f"{each.title()}." for each in ablated), _conditions(records), timing)
    return table_of("cases", records, columns | last, caption, plain=side | plain_columns(fields) | last)


def _rounds(records: Sequence[Record]) -> list[Block]:
    rounds = list(group((record for record in records if record.reference_ms), round_of).values())
    columns: Columns[list[Record]] = {
        "Round": lambda members: str(members[0].round),
        "Machine": lambda members: members[0].column,
        "Cases": lambda members: str(len(members)),
        "Control (ms)": lambda members: number(members[0].reference_ms),
        "Times multiplied by": lambda members: number(members[0].drift_factor or 1),
    }
    caption = (
        "The control case is ResNet-18 on two frames of 112 × 112, timed in every round. Its changes are the drift."
    )
    return section("Rounds", table_of("rounds", rounds, columns, caption)) if crosses_rounds(records) else []


def _by_model(records: Sequence[Record], axes: Axes) -> list[Record]:
    def position(record: Record) -> tuple[int, ...]:
        return record.batch, *record.sides(), record.frames

    return [record for members in group(records, axes.variant).values() for record in sorted(members, key=position)]


def _second_count(records: Sequence[Record], axes: Axes) -> str:
    traced = [record for record in records if record.fvcore_macs is not None]
    differing = distinct((axes.variant(record) for record in traced if record.fvcore_macs != record.macs), ", ")
    verdict = f"It differs for {differing}." if differing else "It agrees on all of them."
    return f"fvcore's trace counted {len(traced)} cases a second time. {verdict}" if traced else ""


def _method(records: Sequence[Record], axes: Axes) -> list[str]:
    steps = [provenance.counting_method(records), _second_count(records, axes)]
    steps += (
        [GATE_TIMING] if records[0].gate and any(r.latency_ms for r in records) else provenance.timing_method(records)
    )
    steps += [STREAM_METHOD] if any(record.p99_ms for record in records) else []
    steps += provenance.probing_method(records)
    steps += [Method.TRAINING] if any(record.mode == "train" for record in records) else []
    steps += [Method.COMPILING] if any(record.compile_s for record in records) else []
    return list(filter(None, steps))


def _chosen_pivot(records: Sequence[Record], axes: Axes, view: View) -> list[Table]:
    if not (view.is_pivot() or "machine" in axes.shared):
        return []
    metric = metric_named(view.metric) if view.metric else main_metric(records)
    columns = view.columns or (["machine"] if "machine" not in view.rows else [])
    rows = view.rows or (["model"] if "model" not in columns else [])
    return [pivot("pivot", records, axes, metric, axes.named(rows), axes.named(columns))]


def _budget(records: Sequence[Record], view: View) -> Budget:
    is_timed = any(record.latency_ms or "latency" in record.doubts for record in records)
    if view.budget_ms and not is_timed and any(record.status == "ok" for record in records):
        raise InputError("--budget-ms needs timings, and these results hold only counts. Leave out the budget.")
    return Budget(view.budget_ms or records[-1].run.budget_ms, view.budget_mb or records[-1].run.budget_mb)


def _at_a_glance(records: Sequence[Record], axes: Axes, swept: Sequence[str], ablated: Sequence[Ablation]) -> Table:
    """The time, or else the macs, across the axis that matters most. Without such an axis, a row for each case."""
    options = [axis for each in ablated for axis in each.options if all(value(r, axis) is not None for r in records)]
    if not (across := [*swept, *axes.swept, *options][:1]):
        return on_screen(records)
    metric = main_metric(records)
    table = pivot("screen", [record.but(flow_ms=None) for record in records], axes, metric, ["model"], across)
    if with_flow := {model_name(record) for record in records if record.flow_ms}:
        flow = pivot("flow", records, axes, METRICS["flow_ms"], ["model"], across)
        rows = ([f"{name}'s flow", *rest] for name, *rest in flow.rows if name in with_flow)
        table = replace(table, rows=[*table.rows, *rows])
    # The ends of the range say the most.
    values = len({value(record, across[0]) for record in records})
    inner = table.headers[len(table.headers) - values + 1 : -1]
    return replace(table, spare=[*inner[::2], *inner[1::2]])


def _of_the_users_model(records: Sequence[Record], axes: Axes, swept: Sequence[str]) -> list[str]:
    """The sweep's main finding for the user's own model alone, if other models stand beside it."""
    own = users_rows(records)
    if len(own) in (0, len(records)):
        return []
    found = speedup_findings(speedups_of(own, axes))
    found = [f"For {listed(map(model_name, own))}, {line}" for line in found]
    found += [line for along in swept for line in growth_findings(own, axes, along)]
    return found[:1] or findings.users_model(records)


def sweep_report(records: Sequence[Record], view: View) -> Report:
    axes = Axes(records)
    records = with_names(_by_model(records, axes), axes.name)
    swept, ablated = [axis for axis in SYMBOLS if axis in axes.swept], ablations(records, axes)
    chosen, streams, most = _chosen_pivot(records, axes, view), live_table(records), _budget(records, view)
    cameras = Candidates(records, axes, most.ms, most.mb)
    fits = most.fits(records, axes) if (most.ms or most.mb) and (not cameras.groups or "frames" in swept) else []
    budget = [most.table(fits, records)] if fits else []
    every, speedups = _cases(records, axes, ablated), speedups_of(records, axes)
    crossovers = crossovers_of(records, axes) if "frames" in swept else []
    scored, forms = accuracy.supplied(records), paper_tables(records, axes, ablated)
    # Their table has a column for the frames.
    with_language = with_names((record for record in records if record.stages), lambda r: axes.name(r, "frames"))

    found = [*cameras.findings(), *most.findings(fits), *stream_findings(records, axes)]
    found = found or _of_the_users_model(records, axes, swept)
    found += accuracy.front_findings(scored)
    found += machine_findings(records, axes) if "machine" in axes.shared else []
    found += speedup_findings(speedups)
    found += runtimes.export_findings([record for record in records if record.dtype != "float32"])
    found += [line for along in swept for line in growth_findings(records, axes, along)]
    found += [*crossover_findings(crossovers), *parts_findings(with_language)]
    if not (axes.swept or streams) or not found:
        found += findings.table_findings(records) or findings.fewest_macs(records)

    body: list[Block] = [f"{cases(len(records))}. {_conditions(records)}", *chosen, *cameras.tables(), *streams, *forms]
    body += [*section("What fits the budget", *budget), *ablation_section(ablated), *accuracy.accuracy_section(scored)]
    body += [*parts_section(with_language), *speedup_section(speedups)]
    body += [block for along in swept for block in scaling_section(records, axes, along, most.ms)]
    if not (swept or ablated or "machine" in axes.shared):
        body += [*added_to_baseline(records), *latency_against_macs(records)]
    body += [*exponents_section(records, axes, swept), *crossover_section(crossovers)]
    body += [*prediction_section(records, axes), Heading("All cases"), every, *_rounds(records)]
    body += [*runtimes.export_section(records), *provenance.closing_sections(records, _method(records, axes))]
    body += [] if view.is_default() else [Command(view.command())]

    all_stream = streams if all(record.p99_ms or record.status != "ok" for record in records) else []
    screen = next(iter([*chosen, *cameras.screens(), *budget, *all_stream]), None) or _at_a_glance(
        records, axes, swept, ablated
    )
    main = [*chosen, *cameras.tables(), *streams, *(replace(table, plain=every.plain) for table in forms), every][0]
    shows_symbols = budget or SYMBOLS.keys() & {*axes.shared, *view.rows, *view.columns} or "patches" in view.columns
    report = page("Sweep", records, found, body, main, screen, [Term.T_AND_N] if shows_symbols else [])
    return with_estimates(report, records, may_lead=not (chosen or budget))
