"""The same models on several runtimes: how each runtime ranks them, and how exact their exports are.

The first runtime among the records is the one that the others are compared with.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import geometric_mean

from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import LATENCY, OUTPUT_ERROR, columns_of
from framecost.reports.data.comparing import compare, time_of
from framecost.reports.data.figures import exact, ratio
from framecost.reports.data.naming import Axes, group, row_name, users_rows, varies, with_names
from framecost.reports.data.words import listed, ordinal, sentences, within_the_noise
from framecost.reports.formats.document import MISSING, Block, Bullets, Columns, Table, section, table_of
from framecost.reports.sections import provenance
from framecost.reports.sections.findings import flow_findings

# One model's timed records, by the name of their runtime.
ByRuntime = dict[str, Record]
# The most pairs that the report lists as changing places.
_MOST_CHANGES = 8
# Two models may change places without their intervals confirming it. That is mentioned only if the ratio of their
# times differs between the two runtimes by more than this factor.
_LARGE_CHANGE = 1.35


def _runtimes(records: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys(record.runtime for record in records))


def _latency_ms(record: Record) -> float:
    return time_of(record).middle


def _any_record(model: ByRuntime) -> Record:
    return next(iter(model.values()))


def _can_be_ranked(model: ByRuntime) -> bool:
    return all(map(cells.can_be_explained, model.values()))


def _models(records: Sequence[Record]) -> dict[str, ByRuntime]:
    """Group the timed records by model, under a name that is the same on every runtime."""
    axes = Axes(records)
    axes_left_out = ["runtime", "classes", "frames", "size"]
    # Only torch has an --optimize. If all of torch's rows share its value, then naming it would only keep those rows
    # apart from the same models' rows on the other runtimes.
    if not varies((record for record in records if record.runtime == "torch"), "optimize"):
        axes_left_out.append("optimize")
    timed = [record for record in records if record.latency_ms]
    named = with_names(timed, lambda record: axes.name(record, *axes_left_out))
    return {name: {record.runtime: record for record in members} for name, members in group(named, row_name).items()}


def ranking_table(records: Sequence[Record]) -> Table | None:
    """Each model's latency and rank on each runtime. None unless there are times and several runtimes."""
    runtimes = _runtimes(records)
    models = _models(records)
    if len(runtimes) < 2 or not models:
        return None
    # Only models with the same input, which is a shape and a batch, are ranked together.
    inputs = {name: cells.same_input(_any_record(model)) for name, model in models.items()}
    inputs_differ = len(set(inputs.values())) > 1

    def cell(runtime: str, name: str) -> str:
        record = models[name].get(runtime)
        if record is None:
            return MISSING
        comparable = [model for other_name, model in models.items() if inputs[other_name] == inputs[name]]
        times_ms = [_latency_ms(model[runtime]) for model in comparable if runtime in model]
        if len(times_ms) == 1:
            return LATENCY.with_marks(record)
        rank = 1 + sum(time_ms < _latency_ms(record) for time_ms in times_ms)
        return f"{ordinal(rank)}: {LATENCY.with_marks(record)}"

    # Each row is written from a model's name.
    columns: Columns[str] = {"Model": str}
    if inputs_differ:
        columns["Input"] = lambda name: cells.shape(_any_record(models[name]))
    for runtime in runtimes:
        columns[f"{runtime} (ms)"] = partial(cell, runtime)
    among = ", among rows with the same input" if inputs_differ else ""
    caption = sentences(
        f"Measured latency, with the rank on that runtime{among}. Close ranks may be chance.",
        "Ranks leave out optical flow." if any(map(cells.reads_flow, records)) else "",
        provenance.mark_notes(records),
    )
    table = table_of("runtimes", list(models), columns, caption)
    return replace(table, sources=[tuple(model.values()) for model in models.values()])


def ranking_changes(records: Sequence[Record]) -> list[str]:
    """A sentence for each model that is slower than another on the first runtime, and faster on some other runtime.

    Changes that the intervals confirm come first, and among those the largest.
    """
    models = _models(records)
    first_runtime, *other_runtimes = _runtimes(records)
    changes = []
    for runtime in other_runtimes:
        on_both = {name: model for name, model in models.items() if first_runtime in model and runtime in model}
        comparable = [name for name, model in on_both.items() if _can_be_ranked(model)]
        for name, other_name in itertools.permutations(comparable, 2):
            before = compare(on_both[name][first_runtime], on_both[other_name][first_runtime])
            after = compare(on_both[name][runtime], on_both[other_name][runtime])
            if before is None or after is None or not before.ratio > 1 > after.ratio:
                continue
            # A comparison's sign is 0 if its interval does not tell the two times apart.
            is_confirmed = before.sign > 0 > after.sign
            factor = before.ratio / after.ratio
            if is_confirmed or factor > _LARGE_CHANGE:
                sentence = sentences(
                    f"{name} takes {ratio(before.ratio)} times as long as {other_name} on {first_runtime},",
                    f"and {ratio(after.ratio)} times on {runtime}.",
                    "" if is_confirmed else "That is by the medians, and their intervals do not confirm it.",
                )
                changes.append((is_confirmed, factor, sentence))
    return [sentence for _, _, sentence in sorted(changes, reverse=True)]


def ranking_change_blocks(records: Sequence[Record]) -> list[Block]:
    """The list of pairs that change places, which stands under the ranking table."""
    changes = ranking_changes(records)
    if not changes:
        return []
    items = changes[:_MOST_CHANGES]
    if len(changes) > _MOST_CHANGES:
        items.append(f"{len(changes) - _MOST_CHANGES} more pairs change places.")
    return ["Where the ranking changes:", Bullets(items)]


def _fastest_runtime_finding(model: ByRuntime) -> str:
    """Name the runtime on which one model is fastest, and any that are not clearly slower."""
    first = next(iter(model.values()))
    fastest = min(model.values(), key=_latency_ms)
    finding = f"{row_name(fastest)} is fastest on {fastest.runtime}, at {LATENCY.figure(fastest).with_margin('ms')}"
    against_first = None if fastest is first else compare(fastest, first)
    if against_first is not None:
        finding += f": {against_first} times as long as on {first.runtime}"
    tied_runtimes = []
    for runtime, record in model.items():
        comparison = None if record is fastest else compare(record, fastest)
        if comparison is not None and comparison.sign <= 0:
            tied_runtimes.append(runtime)
    return f"{finding}.{within_the_noise(tied_runtimes)}"


def _mean_ratio_findings(models: Sequence[ByRuntime], runtime: str, first_runtime: str) -> list[str]:
    """Say how long the models take on `runtime`, as a multiple of their time on the first runtime."""
    on_both = [model for model in models if runtime in model and first_runtime in model]
    comparisons = [compare(model[runtime], model[first_runtime]) for model in on_both]
    ratios = [comparison.ratio for comparison in comparisons if comparison is not None]
    if not ratios:
        return []
    over = f", in geometric mean over {len(ratios)} models" if len(ratios) > 1 else ""
    return [f"{runtime} takes {ratio(geometric_mean(ratios))} times as long as {first_runtime}{over}."]


def runtime_findings(records: Sequence[Record]) -> list[str]:
    """The findings of a table on several runtimes. They start with the only model, or else the user's first."""
    models = list(_models(records).values())
    first_runtime, *other_runtimes = _runtimes(records)
    featured = models
    if len(models) > 1:
        users_models = {record.model for record in users_rows(records)}
        featured = [model for model in models if any(record.model in users_models for record in model.values())]
    findings = []
    if featured and len(featured[0]) > 1:
        findings.append(_fastest_runtime_finding(featured[0]))
    if len(models) > 1:
        for runtime in other_runtimes:
            findings += _mean_ratio_findings(models, runtime, first_runtime)

    # A ranking can change only if two models with the same input ran on the first runtime and on another.
    inputs = [cells.same_input(model[first_runtime]) for model in models if first_runtime in model and len(model) > 1]
    if len(set(inputs)) < len(inputs):
        if changes := ranking_changes(records):
            findings.append(f"The ranking changes: {changes[0]}")
        else:
            left_out = [row_name(_any_record(model)) for model in models if not _can_be_ranked(model)]
            exception = f"That leaves out {listed(left_out)}, whose time cannot be compared." if left_out else ""
            findings.append(sentences("No two models change places beyond their intervals.", exception))
    timed = [record for model in models for record in model.values()]
    return findings + export_findings(records) + flow_findings(timed)


def export_findings(records: Sequence[Record]) -> list[str]:
    """State the largest difference between an exported model's output and torch's."""
    errors = [(record.output_error, record) for record in records if record.output_error is not None]
    if not errors:
        return []
    _, worst = max(errors, key=lambda pair: pair[0])
    finding = f"The worst export is off by {OUTPUT_ERROR(worst)} of its largest output."
    if clips := [record.calibrated_on for record in records if record.calibrated_on]:
        finding += f" int8 was calibrated on {listed(clips)}."
    return [finding]


def export_section(records: Sequence[Record]) -> list[Block]:
    """The table of the models that were exported to a file or quantised."""
    columns: Columns[Record] = {
        "Model": row_name,
        **columns_of("output_error", "peak_memory_mb"),
        "File": lambda row: exact(row.exported_file),
    }
    exported = [record for record in records if record.exported_file or record.calibrated_on]
    if any(record.calibrated_on for record in exported):
        columns["Calibrated on"] = lambda row: exact(row.calibrated_on)
    caption = "The error is the largest difference from plain float32 torch, over the largest output."
    return section("Exports", table_of("exports", exported, columns, caption))
