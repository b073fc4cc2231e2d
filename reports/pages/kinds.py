"""The report that suits a set of records."""

from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple

from framecost.bench.records.record import Record
from framecost.errors import InputError
from framecost.reports.data.grouping import group
from framecost.reports.formats.document import Block, Heading, Table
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
from framecost.reports.sections.runtimes import ranking_section, ranking_tables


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
    """The page for one kind of run. `overview` is the part of it that the terminal shows.

    Its records must agree in what they `share`. If they do not, they stand in a sweep's tables where `joins` allows:
    beside records of any kind, only beside their own, or never.
    """

    overview: Callable[[Sequence[Record]], Sequence[str | Table]]
    document: Callable[[Sequence[Record]], list[Block]]
    share: Callable[[Record], Hashable] = _same_machine
    joins: Literal["any", "own", "never"] = "any"
    rows_show_input: bool = False
    ranks_runtimes: bool = False


_KINDS = {
    "comparison": Kind(comparison.overview, comparison.comparison, ranks_runtimes=True),
    "modern": Kind(comparison.modern_overview, comparison.modern, ranks_runtimes=True),
    "efficiency": Kind(efficiency.overview, efficiency.efficiency, ranks_runtimes=True),
    "published": Kind(published.overview, published.published, ranks_runtimes=True),
    "movement": Kind(movement.overview, movement.movement),
    "count": Kind(facts.overview, facts.facts_report, rows_show_input=True),
    "probe": Kind(facts.overview, facts.facts_report, joins="never", rows_show_input=True),
    "profile": Kind(profile.overview, profile.profile_report, share=id),
    "video": Kind(video.overview, video.video_report, _same_pipeline, "never"),
    "evaluation": Kind(
        evaluation.overview,
        evaluation.evaluation_report,
        joins="never",
        rows_show_input=True,
    ),
    "experiment": Kind(experiments.overview, experiments.experiment_report, lambda r: (r.column, r.run.kind), "never"),
    # Its latency is another quantity: CPU time, with any optical flow.
    "gate": Kind(gate.overview, gate.summary, lambda r: (r.column, r.gate and r.gate.commit), "own"),
    "pytest": Kind(pytest_run.overview, pytest_run.pytest_report, rows_show_input=True),
}
_TELLING_AXES = ("backbone", "frames", "size", "frame_width", "channels", "classes", "batch", "runtime", "weights")


def _told_apart(records: Sequence[Record]) -> list[Record]:
    """Have the rows of one model show, beside its options, the axes on which they differ."""
    namesakes = group(records, lambda record: record.model)

    def shown(record: Record) -> Record:
        axes = [a for a in _TELLING_AXES if len({getattr(other, a) for other in namesakes[record.model]}) > 1]
        return record.but(
            options=record.options | {a: getattr(record, a) for a in axes if getattr(record, a) or a != "weights"}
        )

    return [shown(record) for record in records]


def report_of(records: Sequence[Record], view: View | None = None) -> tuple[Sequence[str | Table], list[Block]]:
    """The main parts, and the whole report. Every record is shown, or the set is refused.

    Joined runs, chosen views and unfinished records are shown as a sweep is.
    """
    view = view or View()
    if any(record.finished_stages is not None for record in records):
        return sweep_report(records, view)
    names = list(dict.fromkeys(record.run.kind.partition(" ")[0] for record in records))
    kind = _KINDS.get(names[0]) if len(names) == 1 and view.is_default() else None
    if kind and len({(record.folder, kind.share(record)) for record in records}) == 1:
        shown = records if kind.rows_show_input else _told_apart(records)
        if not kind.ranks_runtimes or not (ranking := ranking_section(records)):
            return kind.overview(shown), kind.document(shown)
        title, *rest = kind.document(shown)
        main = [*kind.overview(shown), *ranking_tables(records)]
        return main, [title, *ranking, Heading("Each model on each runtime"), *rest]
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
