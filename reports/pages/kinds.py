"""The report that suits a set of records."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from framecost.bench.records.record import Record
from framecost.errors import InputError
from framecost.reports.data.grouping import group
from framecost.reports.formats.document import Block, Table
from framecost.reports.pages import (
    comparison,
    efficiency,
    experiments,
    gate,
    movement,
    profile,
    published,
    pytest_run,
    video,
)
from framecost.reports.pages.sweep import View, sweep_report


class Kind(NamedTuple):
    """`overview` is what the terminal shows. A kind `joins` if its records can stand in a sweep's tables."""

    overview: Callable[[Sequence[Record]], Sequence[str | Table]]
    document: Callable[[Sequence[Record]], list[Block]]
    joins: bool = True
    rows_show_input: bool = False


_KINDS = {
    "comparison": Kind(comparison.overview, comparison.comparison),
    "efficiency": Kind(efficiency.overview, efficiency.efficiency),
    "published": Kind(published.overview, published.published),
    "movement": Kind(movement.overview, movement.movement),
    "profile": Kind(profile.overview, profile.profile_report),
    "video": Kind(video.overview, video.video_report, joins=False),
    "experiment": Kind(experiments.overview, experiments.experiment_report, joins=False),
    "gate": Kind(gate.overview, gate.summary),
    "pytest": Kind(pytest_run.overview, pytest_run.pytest_report, rows_show_input=True),
}
_TELLING_AXES = ("backbone", "frames", "size", "classes", "batch")


def _told_apart(records: Sequence[Record]) -> list[Record]:
    """Rows of one model show, beside its options, the axes on which they differ."""
    namesakes = group(records, lambda record: record.model)

    def shown(record: Record) -> Record:
        axes = [a for a in _TELLING_AXES if len({getattr(other, a) for other in namesakes[record.model]}) > 1]
        return record.model_copy(update={"options": record.options | {a: getattr(record, a) for a in axes}})

    return [shown(record) for record in records]


def report_of(records: Sequence[Record], view: View) -> tuple[Sequence[str | Table], list[Block]]:
    """The main parts, and the whole report. Joined folders and chosen views are shown as a sweep is."""
    names = list(dict.fromkeys(record.run.kind.partition(" ")[0] for record in records))
    if len({record.folder for record in records}) == 1 and view.is_default() and (kind := _KINDS.get(names[0])):
        shown = records if kind.rows_show_input else _told_apart(records)
        return kind.overview(shown), kind.document(shown)
    for name in names:
        if name in _KINDS and not _KINDS[name].joins:
            raise InputError(f"The results of `framecost {name}` cannot be joined or pivoted. Name that folder alone.")
    return sweep_report(records, view)
