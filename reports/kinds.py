"""The report that suits a set of records."""

from collections import defaultdict
from collections.abc import Sequence

from framecost.bench.records import Record
from framecost.errors import InputError
from framecost.reports import comparison, efficiency, experiments, gate, movement, profile, published, pytest_run, video
from framecost.reports.document import Block, Table
from framecost.reports.sweep import View, sweep_report

_KINDS = {
    "comparison": (comparison.overview, comparison.comparison),
    "efficiency": (efficiency.overview, efficiency.efficiency),
    "movement": (movement.overview, movement.movement),
    "profile": (profile.overview, profile.profile_report),
    "video": (video.overview, video.video_report),
    "experiment": (experiments.overview, experiments.experiment_report),
    "gate": (gate.overview, gate.summary),
    "pytest": (pytest_run.overview, pytest_run.pytest_report),
    "published": (published.overview, published.published),
}
_TELLING_AXES = ("backbone", "frames", "size", "classes", "batch")


def _told_apart(records: Sequence[Record]) -> list[Record]:
    """Rows of one model show, beside its options, the axes on which they differ."""
    namesakes = defaultdict(list)
    for record in records:
        namesakes[record.model].append(record)

    def shown(record: Record) -> Record:
        axes = [a for a in _TELLING_AXES if len({getattr(other, a) for other in namesakes[record.model]}) > 1]
        return record.model_copy(update={"options": record.options | {a: getattr(record, a) for a in axes}})

    return [shown(record) for record in records]


def report_of(records: Sequence[Record], view: View) -> tuple[list[Table], list[Block]]:
    """The main tables, and the whole report. Joined folders and chosen views are shown as a sweep is."""
    as_measured = len({record.folder for record in records}) == 1 and view.is_default()
    kind = records[0].run.kind.partition(" ")[0]
    if not as_measured and kind in ("video", "experiment"):
        raise InputError(f"The results of `framecost {kind}` cannot be joined or pivoted. Name that folder alone.")
    if not as_measured or kind not in _KINDS:
        return sweep_report(records, view)
    overview, document = _KINDS[kind]
    if kind != "pytest":
        records = _told_apart(records)
    return overview(records), document(records)
