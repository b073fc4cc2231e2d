"""The report that suits a set of records."""

from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple

from framecost.bench.records.record import Record
from framecost.errors import InputError
from framecost.reports.data.drift import corrected_for_drift
from framecost.reports.data.joining import with_baseline_details, with_one_label_each
from framecost.reports.data.naming import with_distinct_names
from framecost.reports.formats.document import Report
from framecost.reports.pages import (
    comparison,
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
    "efficiency": Kind(comparison.efficiency),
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


def report_of(records: Sequence[Record], view: View | None = None) -> Report:
    """Make the page that shows every record, or refuse. Joined runs, chosen views and drafts get a sweep's page."""
    # A stored record may hold a figure that is withheld today.
    view, records = view or View(), with_baseline_details(with_one_label_each([r.withheld() for r in records]))
    records = corrected_for_drift(records)
    # A profile that failed has nothing for its own page, and a sweep's page gives the cause.
    has_no_profile = any(record.run.kind == "profile" and record.profile is None for record in records)
    if has_no_profile or any(record.finished_stages is not None for record in records):
        return sweep_report(records, view)
    names = list(dict.fromkeys(record.run.kind.partition(" ")[0] for record in records))
    is_papers = names[0] in _BECOME_A_PAPERS and any(r.views or r.accuracy is not None for r in records)
    kind = _KINDS.get("efficiency" if is_papers else names[0]) if len(names) == 1 and view.is_default() else None
    if kind and len({(record.folder, kind.share(record)) for record in records}) == 1:
        return kind.page(records if kind.rows_show_input else with_distinct_names(records))
    for name in (name for name in names if name in _KINDS):
        if _KINDS[name].joins == "never":
            others = f"of {' and '.join(names)}" if len(names) > 1 else "of several runs"
            fix = (
                f", and these are {others}. Name that run's own folder alone."
                if view.is_default()
                else ". Name one folder, and leave out --rows, --columns, --metric and any budget."
            )
            raise InputError(f"The results of `framecost {name}` cannot be joined or pivoted{fix}")
        if _KINDS[name].joins == "own" and len(names) > 1:
            raise InputError(
                f"These results are of {' and '.join(names)}. `framecost {name}` times in its own way, so its "
                "latencies cannot stand beside another command's. Name its folder alone."
            )
    return sweep_report(records, view)
