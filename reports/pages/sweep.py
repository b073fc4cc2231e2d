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
from framecost.reports.sections.block_scaling import BlockScaling
from framecost.reports.sections.budgets import Budget, Fit
from framecost.reports.sections.cameras import Candidates
from framecost.reports.sections.crossovers import Crossover, crossover_findings, crossover_section, crossovers_of
from framecost.reports.sections.estimates import with_estimates
from framecost.reports.sections.explanations import Method, Term
from framecost.reports.sections.language import parts_findings, parts_section
from framecost.reports.sections.latency_plot import latency_against_macs
from framecost.reports.sections.live_streams import STREAM_METHOD, live_table, stream_findings
from framecost.reports.sections.page import page
from framecost.reports.sections.prediction import prediction_section
from framecost.reports.sections.scaling import SYMBOLS, exponents_section, growth_findings, scaling_section
from framecost.reports.sections.sparse_attention import sparse_attention_findings
from framecost.reports.sections.speedups import (
    Speedup,
    machine_findings,
    speedup_findings,
    speedup_section,
    speedups_of,
)
from framecost.reports.sections.tables import on_screen, pivot

# How the records of `framecost gate` were timed, for when several gates are joined.
GATE_TIMING = (
    "Latency is the gate's, for the working tree: it includes any optical flow, and on one thread it is CPU time."
)
# The fields that the table of all cases shows, if any record has them.
_CASE_METRICS = (
    *("params", "macs", "elementwise_ops", "latency_ms", "mean_ms", "p90_ms", "flow_ms", "flow_macs"),
    *("clips_per_s", "frames_per_s", "gmacs_per_s", "movement_share", "ceiling_share", "latency_ratio"),
    *("device_ms", "device_ratio", "peak_memory_mb", "resident_mb", "output_error", "compile_s"),
)


@dataclass(frozen=True)
class View:
    """What the reader asked to see, by the flags of `framecost report`.

    `rows` and `columns` are the axes of a pivot table, and `metric` is the field in its cells.
    """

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
        """The command line that asks for this view, with DIR for the results folder."""
        flags = {"rows": ",".join(self.rows), "columns": ",".join(self.columns), "metric": self.metric}
        if self.budget_ms:
            flags["budget-ms"] = f"{self.budget_ms:g}"
        if self.budget_mb:
            flags["budget-mb"] = f"{self.budget_mb:g}"
        return shlex.join(["framecost", "report", "DIR", *(f"--{name}={text}" for name, text in flags.items() if text)])


@dataclass(frozen=True)
class _Sweep:
    """A sweep's records, with the analyses and tables that several parts of its report use.

    A list of tables is empty if the sweep has no such table.
    """

    records: Sequence[Record]
    axes: Axes
    # Those of "frames" and "size" that were swept. The report shows how the costs grow along them.
    scaling_axes: Sequence[str]
    # What any temporal block and its rivals add to their baselines along those axes.
    block_scaling: BlockScaling
    # The models that were measured with several values of their own options.
    ablations: Sequence[Ablation]
    # For each axis that leaves the work as it is, such as the threads, the speed-ups along it.
    speedups: dict[str, list[Speedup]]
    # The lengths of clip at which one model becomes cheaper than another.
    crossovers: Sequence[Crossover]
    # The records for which the number of live streams that the machine sustains was counted.
    cameras: Candidates
    budget: Budget
    # For each model, the longest clip that fits the budget.
    fits: Sequence[Fit]
    pivot_tables: Sequence[Table]
    budget_tables: Sequence[Table]
    # The time for each new frame of a live stream.
    stream_tables: Sequence[Table]
    # The ablations, laid out as a paper prints them.
    paper_tables: Sequence[Table]
    all_cases: Table


def _conditions(records: Sequence[Record]) -> str:
    """The sentences that state the conditions of measurement, the backbones and the number of classes."""
    backbones = distinct(record.backbone for record in records if record.backbone)
    classes = provenance.classes(records)
    details = texts_that_apply({f"Backbones: {backbones}.": backbones, f"With {classes}.": classes})
    return sentences(f"Conditions: {provenance.conditions(records)}.", *details)


def _axis_cell(axis: str, record: Record) -> str:
    return exact(value(record, axis))


def _all_cases_table(records: Sequence[Record], axes: Axes, ablated: Sequence[Ablation]) -> Table:
    """A row for each case: what identifies it, then its figures, and then any accuracy and status."""
    identity: Columns[Record] = {"Model": axes.variant}
    for axis in axes.shared:
        identity[axis] = partial(_axis_cell, axis)

    fields = [name for name in _CASE_METRICS if any(getattr(record, name) is not None for record in records)]
    if not any(map(cells.has_much_elementwise, records)):
        fields = [name for name in fields if name != "elementwise_ops"]
    measured = columns_of(*fields)
    # A mark such as "(busy)" holds for every time in its row, so only the latency shows it. The latency and its ratio
    # also show their intervals.
    for metric in (LATENCY, RATIO):
        if metric.field in fields:
            measured[metric.title] = partial(metric.with_marks, with_cause=False)
    if crosses_rounds(records):
        measured["Round"] = lambda record: exact(record.round)

    outcome: Columns[Record] = {}
    if any(record.accuracy is not None for record in records):
        outcome["Accuracy (supplied)"] = cells.accuracy
    if any(record.status != "ok" for record in records):
        outcome["Status"] = lambda record: record.status

    timing = provenance.time_notes(records) if main_metric(records).timed else ""
    caption = sentences(*(f"{ablation.title()}." for ablation in ablated), _conditions(records), timing)
    for_csv = identity | plain_columns(fields) | outcome
    return table_of("cases", records, identity | measured | outcome, caption, plain=for_csv)


def _rounds_section(records: Sequence[Record]) -> list[Block]:
    """A row for each round, with its control case's time and its correction for drift. One round needs no table."""
    if not crosses_rounds(records):
        return []

    def drift_factor(members: Sequence[Record]) -> str:
        factor = members[0].drift_factor
        # A round that was not corrected has no factor, which is the same as a factor of 1.
        return number(1 if factor is None else factor)

    rounds = list(group((record for record in records if record.reference_ms), round_of).values())
    columns: Columns[list[Record]] = {
        "Round": lambda members: str(members[0].round),
        "Machine": lambda members: members[0].column,
        "Cases": lambda members: str(len(members)),
        "Control (ms)": lambda members: number(members[0].reference_ms),
        "Times multiplied by": drift_factor,
    }
    caption = (
        "The control case is ResNet-18 on two frames of 112 × 112, timed in every round. Its changes are the drift."
    )
    return section("Rounds", table_of("rounds", rounds, columns, caption))


def _sorted_by_model(records: Sequence[Record], axes: Axes) -> list[Record]:
    """Put the rows of each variant of a model together, from its smallest input to its largest."""

    def input_size(record: Record) -> tuple[int, ...]:
        return record.batch, *record.sides(), record.frames

    ordered = []
    for members in group(records, axes.variant).values():
        ordered += sorted(members, key=input_size)
    return ordered


def _fvcore_check(records: Sequence[Record], axes: Axes) -> str:
    """Say whether the fvcore library, which counts independently, found the same macs. It is empty if it never ran."""
    traced = [record for record in records if record.fvcore_macs is not None]
    if not traced:
        return ""
    differing = distinct((axes.variant(record) for record in traced if record.fvcore_macs != record.macs), ", ")
    verdict = f"It differs for {differing}." if differing else "It agrees on all of them."
    return f"fvcore's trace counted {len(traced)} cases a second time. {verdict}"


def _method(records: Sequence[Record], axes: Axes) -> list[str]:
    """The paragraphs that say how these records were measured."""
    paragraphs = [provenance.counting_method(records), _fvcore_check(records, axes)]
    if records[0].gate and any(record.latency_ms for record in records):
        paragraphs.append(GATE_TIMING)
    else:
        paragraphs += provenance.timing_method(records)
    if any(record.p99_ms for record in records):
        paragraphs.append(STREAM_METHOD)
    paragraphs += provenance.probing_method(records)
    if any(record.mode == "train" for record in records):
        paragraphs.append(Method.TRAINING)
    if any(record.compile_s for record in records):
        paragraphs.append(Method.COMPILING)
    return [paragraph for paragraph in paragraphs if paragraph]


def _pivot_tables(records: Sequence[Record], axes: Axes, view: View) -> list[Table]:
    """The pivot table that the reader asked for. Records of several machines get one of models by machines anyway."""
    if not (view.is_pivot() or "machine" in axes.shared):
        return []
    metric = metric_named(view.metric) if view.metric else main_metric(records)
    columns = view.columns
    if not columns and "machine" not in view.rows:
        columns = ["machine"]
    rows = view.rows
    if not rows and "model" not in columns:
        rows = ["model"]
    return [pivot("pivot", records, axes, metric, axes.named(rows), axes.named(columns))]


def _budget(records: Sequence[Record], view: View) -> Budget:
    """The limits on time and memory that the reader asked for, or else those that the sweep was run with."""
    is_timed = any(record.latency_ms or "latency" in record.doubts for record in records)
    if view.budget_ms and not is_timed and any(record.status == "ok" for record in records):
        raise InputError("--budget-ms needs timings, and these results hold only counts. Leave out the budget.")
    run = records[-1].run
    return Budget(view.budget_ms or run.budget_ms, view.budget_mb or run.budget_mb)


def _analyse(records: Sequence[Record], view: View) -> _Sweep:
    """Sort and name the rows, and work out what the parts of the report share."""
    axes = Axes(records)
    records = with_names(_sorted_by_model(records, axes), axes.name)
    scaling_axes = [axis for axis in SYMBOLS if axis in axes.swept]
    ablated = ablations(records, axes)
    pivot_tables = _pivot_tables(records, axes, view)
    budget = _budget(records, view)
    cameras = Candidates(records, axes, budget.ms, budget.mb)
    # Where streams were counted, their own table applies the budget. A second table then lists them only if there is
    # a number of frames to choose.
    budgeted = [record for record in records if not (cameras.groups and record.fps) or "frames" in scaling_axes]
    fits = budget.fits(budgeted, axes) if budget.ms or budget.mb else []
    return _Sweep(
        records=records,
        axes=axes,
        scaling_axes=scaling_axes,
        block_scaling=BlockScaling(records, axes, scaling_axes),
        ablations=ablated,
        speedups=speedups_of(records, axes),
        crossovers=crossovers_of(records, axes) if "frames" in scaling_axes else [],
        cameras=cameras,
        budget=budget,
        fits=fits,
        pivot_tables=pivot_tables,
        budget_tables=[budget.table(fits, budgeted)] if fits else [],
        stream_tables=live_table(records),
        paper_tables=paper_tables(records, axes, ablated),
        all_cases=_all_cases_table(records, axes, ablated),
    )


def _video_language_rows(sweep: _Sweep) -> list[Record]:
    """The rows of video-language models. Their table has a column for the frames, so their names leave those out."""
    rows = [record for record in sweep.records if record.stages]
    return with_names(rows, lambda record: sweep.axes.name(record, "frames"))


def _users_model_finding(sweep: _Sweep) -> list[str]:
    """The main finding for the user's own models alone. There is none unless other models stand beside them."""
    users = users_rows(sweep.records)
    if len(users) in (0, len(sweep.records)):
        return []
    speedups = speedup_findings(speedups_of(users, sweep.axes))
    lines = [f"For {listed(map(model_name, users))}, {line}" for line in speedups]
    for axis in sweep.scaling_axes:
        lines += growth_findings(users, sweep.axes, axis)
    return lines[:1] or findings.users_model(sweep.records)


def _findings(sweep: _Sweep) -> list[str]:
    """The sentences that open the report. The answer about any streams or budget comes first."""
    records = sweep.records
    axes = sweep.axes
    lines = [*sweep.cameras.findings(), *sweep.budget.findings(sweep.fits), *stream_findings(records, axes)]
    if not lines:
        lines += sweep.block_scaling.findings() or _users_model_finding(sweep)
    lines += sparse_attention_findings(records, axes)
    lines += accuracy.front_findings(accuracy.supplied(records))
    if "machine" in axes.shared:
        lines += machine_findings(records, axes)
    lines += speedup_findings(sweep.speedups)
    lines += runtimes.export_findings([record for record in records if record.dtype != "float32"])
    for axis in sweep.scaling_axes:
        lines += growth_findings(records, axes, axis)
    lines += crossover_findings(sweep.crossovers)
    lines += parts_findings(_video_language_rows(sweep))
    compares_only_models = not (axes.swept or sweep.stream_tables)
    if compares_only_models or not lines:
        lines += findings.table_findings(records) or findings.fewest_macs(records)
    elif sweep.scaling_axes:
        lines += findings.slow_kernels(records)
    return lines


def _body(sweep: _Sweep) -> list[Block]:
    """The report's sections, in order. One that does not apply to the records comes back empty."""
    records = sweep.records
    axes = sweep.axes
    body: list[Block] = [
        f"{cases(len(records))}. {_conditions(records)}",
        *sweep.pivot_tables,
        *sweep.cameras.tables(),
        *sweep.stream_tables,
        *sweep.paper_tables,
        *section("What fits the budget", *sweep.budget_tables),
        *sweep.block_scaling.section(),
        *ablation_section(sweep.ablations),
        *accuracy.accuracy_section(accuracy.supplied(records)),
        *parts_section(_video_language_rows(sweep)),
        *speedup_section(sweep.speedups),
    ]
    for axis in sweep.scaling_axes:
        # A block's cost is lost in a plot of whole networks, so its own figure takes their place.
        body += scaling_section(records, axes, axis, sweep.budget.ms, with_plots=not sweep.block_scaling.metrics)
    if not (sweep.scaling_axes or sweep.ablations or "machine" in axes.shared):
        body += added_to_baseline(records)
        body += latency_against_macs(records)
    body += [
        *exponents_section(records, axes, sweep.scaling_axes),
        *crossover_section(sweep.crossovers),
        *prediction_section(records, axes),
        Heading("All cases"),
        sweep.all_cases,
        *_rounds_section(records),
        *runtimes.export_section(records),
        *provenance.closing_sections(records, _method(records, axes)),
    ]
    return body


def _main_table(sweep: _Sweep) -> Table:
    """The table that --format prints: the first of the report's tables that the sweep has."""
    # As CSV, a paper's table is replaced by the full figures of all cases.
    for_papers = [
        replace(table, plain=sweep.all_cases.plain) for table in (*sweep.block_scaling.tables(), *sweep.paper_tables)
    ]
    tables = [*sweep.pivot_tables, *sweep.cameras.tables(), *sweep.stream_tables, *for_papers, sweep.all_cases]
    return tables[0]


def _main_axis(sweep: _Sweep) -> str | None:
    """The axis to show across the terminal: frames or size, then any swept axis, then an option of every model."""
    candidates = [*sweep.scaling_axes, *sweep.axes.swept]
    for ablation in sweep.ablations:
        for option in ablation.options:
            if all(value(record, option) is not None for record in sweep.records):
                candidates.append(option)
    return candidates[0] if candidates else None


def _overview_table(sweep: _Sweep, axis: str) -> Table:
    """Each model's time, or else its macs, with a column for each value of `axis`. Optical flow gets its own rows."""
    records = sweep.records
    without_flow = [record.but(flow_ms=None) for record in records]
    table = pivot("screen", without_flow, sweep.axes, main_metric(records), ["model"], [axis])
    models_with_flow = {model_name(record) for record in records if record.flow_ms}
    if models_with_flow:
        flow_table = pivot("flow", records, sweep.axes, METRICS["flow_ms"], ["model"], [axis])
        for (name, *rest), source in zip(flow_table.rows, flow_table.sources, strict=True):
            if name in models_with_flow:
                table = replace(table, rows=[*table.rows, [f"{name}'s flow", *rest]], sources=[*table.sources, source])
    return table


def _with_spare_columns(table: Table, records: Sequence[Record], axis: str) -> Table:
    """Choose the columns that a narrow terminal leaves out of a table that has one for each value of `axis`."""
    # The first and last values of the axis say the most, so only the values between are spare, and every second one of
    # those goes first.
    value_count = len({value(record, axis) for record in records})
    first_value_column = len(table.headers) - value_count
    inner_headers = table.headers[first_value_column + 1 : -1]
    return replace(table, spare=[*inner_headers[::2], *inner_headers[1::2]])


def _terminal_table(sweep: _Sweep) -> Table:
    """The table that the terminal shows: the one that answers what was asked, or else an overview."""
    answers = [*sweep.pivot_tables, *sweep.cameras.screens(), *sweep.budget_tables]
    # Only a live stream has a `p99_ms`.
    if all(record.p99_ms or record.status != "ok" for record in sweep.records):
        answers += sweep.stream_tables
    if answers:
        return answers[0]
    axis = _main_axis(sweep)
    if axis is None:
        return on_screen(sweep.records)
    added_tables = sweep.block_scaling.tables()
    table = added_tables[0] if added_tables else _overview_table(sweep, axis)
    return _with_spare_columns(table, sweep.records, axis)


def _uses_symbols(sweep: _Sweep, view: View) -> bool:
    """Whether the report writes T for frames or N for patches, and so must explain them."""
    shown_axes = {*sweep.axes.shared, *view.rows, *view.columns}
    return bool(sweep.budget_tables) or not shown_axes.isdisjoint(SYMBOLS) or "patches" in view.columns


def sweep_report(records: Sequence[Record], view: View) -> Report:
    sweep = _analyse(records, view)
    body = _body(sweep)
    if not view.is_default():
        body.append(Command(view.command()))
    terms = [Term.T_AND_N] if _uses_symbols(sweep, view) else []
    report = page("Sweep", sweep.records, _findings(sweep), body, _main_table(sweep), _terminal_table(sweep), terms)
    # Estimates for other GPUs may become the main table, unless a pivot table or a budget already answers the reader.
    return with_estimates(report, sweep.records, may_lead=not (sweep.pivot_tables or sweep.budget_tables))
