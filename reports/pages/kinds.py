"""The report that suits a set of records."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple

from framecost.bench.records.record import Record
from framecost.errors import InputError
from framecost.reports.data import cells
from framecost.reports.data.grouping import group
from framecost.reports.formats.document import Report
from framecost.reports.pages import (
    comparison,
    efficiency,
    evaluation,
    experiments,
    facts,
    gate,
    movement,
    profile,
    published,
    pytest_run,
    video,
)
from framecost.reports.pages.sweep import View, sweep_report


def _same_machine(record: Record) -> Hashable:
    return record.column


def _same_pipeline(record: Record) -> Hashable:
    return (
        record.machine.model_dump_json(),
        record.case().but(video=None, runtime="", optimize=""),
        record.views,
        record.sampler,
        record.stride,
    )


class Kind(NamedTuple):
    """The page for one kind of run.

    Its records must agree in what they `share`. If they do not, they stand in a sweep's tables where `joins` allows:
    beside records of any kind, only beside their own, or never.
    """

    page: Callable[[Sequence[Record]], Report]
    share: Callable[[Record], Hashable] = _same_machine
    joins: Literal["any", "own", "never"] = "any"
    rows_show_input: bool = False


_KINDS = {
    "comparison": Kind(comparison.comparison),
    "modern": Kind(comparison.modern),
    "efficiency": Kind(efficiency.efficiency),
    "published": Kind(published.published),
    "movement": Kind(movement.movement),
    "count": Kind(facts.facts_report, rows_show_input=True),
    "probe": Kind(facts.facts_report, joins="never", rows_show_input=True),
    "profile": Kind(profile.profile_report, share=id),
    "video": Kind(video.video_report, _same_pipeline, "never"),
    "evaluation": Kind(evaluation.evaluation_report, joins="never", rows_show_input=True),
    "experiment": Kind(experiments.experiment_report, lambda r: (r.column, r.run.kind), "never"),
    # Its latency is another quantity: CPU time, with any optical flow.
    "gate": Kind(gate.gate_report, lambda r: (r.column, r.gate and r.gate.commit), "own"),
    "pytest": Kind(pytest_run.pytest_report, rows_show_input=True),
}
# Accuracies or views make a paper's table of these.
_BECOME_A_PAPERS = ("comparison", "modern", "count")
_TELLING_AXES = ("backbone", "frames", "size", "frame_width", "channels", "classes", "batch", "runtime", "weights")


def _told_apart(records: Sequence[Record]) -> list[Record]:
    """Have the rows of one model show the axes on which they differ. A label gets only the options that differ."""
    namesakes = group(records, lambda record: record.model)

    def shown(record: Record) -> Record:
        others = namesakes[record.model]
        axes = [axis for axis in _TELLING_AXES if len({getattr(other, axis) for other in others}) > 1]
        telling = {axis: getattr(record, axis) for axis in axes if getattr(record, axis) or axis != "weights"}
        differing = {k: v for k, v in record.options.items() if any(other.options.get(k) != v for other in others)}
        settings = cells.settings((differing if record.label else record.options) | telling)
        return record.but(shown_label=cells.name(record) + f" ({settings})" * bool(settings))

    return [shown(record) for record in records]


def _with_one_label_each(records: Sequence[Record]) -> Sequence[Record]:
    """Runs that were labelled apart may disagree. A model gets its last label, and no two models get the same."""
    labels = {record.model: record.label for record in records if record.label}
    owners = Counter(labels.get(model, model) for model in {record.model for record in records})
    labels = {model: label if owners[label] == 1 else f"{label} ({model})" for model, label in labels.items()}
    return [record.but(label=labels.get(record.model)) for record in records] if labels else records


def _knowing_their_baselines(records: Sequence[Record]) -> Sequence[Record]:
    """Give each row its baseline's label, and what is wrong with that baseline's figures."""
    labels = {record.model: record.label for record in records if record.label}
    baselines = [record for record in records if record.baseline == record.model]
    doubted = {record.model for record in baselines if "latency" in record.all_doubts()}
    undercounted = {record.model for record in baselines if record.uncounted}
    return [
        record.but(
            baseline_label=labels.get(record.baseline),
            baseline_time_in_doubt=record.baseline in doubted,
            baseline_is_undercounted=record.baseline in undercounted,
        )
        if record.baseline
        else record
        for record in records
    ]


def report_of(records: Sequence[Record], view: View | None = None) -> Report:
    """Every record is shown, or the set is refused. Joined runs, chosen views and drafts are shown as a sweep is."""
    view, records = view or View(), _knowing_their_baselines(_with_one_label_each(records))
    if any(record.finished_stages is not None for record in records):
        return sweep_report(records, view)
    names = list(dict.fromkeys(record.run.kind.partition(" ")[0] for record in records))
    is_papers = names[0] in _BECOME_A_PAPERS and any(r.views or r.accuracy is not None for r in records)
    kind = _KINDS.get("efficiency" if is_papers else names[0]) if len(names) == 1 and view.is_default() else None
    if kind and len({(record.folder, kind.share(record)) for record in records}) == 1:
        return kind.page(records if kind.rows_show_input else _told_apart(records))
    for name in (name for name in names if name in _KINDS):
        if _KINDS[name].joins == "never":
            others = f"of {' and '.join(names)}" if len(names) > 1 else "of several runs"
            raise InputError(
                f"The results of `framecost {name}` cannot be joined or pivoted"
                f"{f', and these are {others}' if view.is_default() else ''}. Name that run's own folder alone."
            )
        if _KINDS[name].joins == "own" and len(names) > 1:
            raise InputError(
                f"These results are of {' and '.join(names)}. `framecost {name}` times in its own way, so its "
                "latencies cannot stand beside another command's. Name its folder alone."
            )
    return sweep_report(records, view)
