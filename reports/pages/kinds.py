"""The report that suits a set of records."""

from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple

from framecost.bench.records.record import Record
from framecost.errors import InputError
from framecost.reports.data.drift import corrected_for_drift
from framecost.reports.data.joining import with_baseline_details, with_one_label_each
from framecost.reports.data.naming import users_rows, with_distinct_names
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


def _machine(record: Record) -> Hashable:
    # A record's `column` is the name of its machine.
    return record.column


def _video_pipeline(record: Record) -> Hashable:
    """All that decides how a video is processed, except the runtime and the optimization, which a page compares."""
    return (
        record.machine.model_dump_json(),
        record.case().but(video=None, runtime="", optimize=""),
        record.views,
        record.sampler,
        record.stride,
    )


def _machine_and_experiment(record: Record) -> Hashable:
    return record.column, record.run.kind


def _machine_and_base_commit(record: Record) -> Hashable:
    return record.column, None if record.gate is None else record.gate.commit


class Kind(NamedTuple):
    """The page for one kind of run, and the records that it can show."""

    page: Callable[[Sequence[Record]], Report]
    # The page can show records together only if this gives the same key for all of them.
    key: Callable[[Record], Hashable] = _machine
    # Records that cannot share the page go on a sweep's page. This says which other records may be there with them:
    # those of any kind, or only those of the same kind. With "never", the report is refused.
    joins: Literal["any", "same kind", "never"] = "any"
    # Whether the page shows each row's input itself. If not, rows are first given names that tell them apart.
    rows_show_input: bool = False


_KINDS = {
    "comparison": Kind(comparison.comparison),
    "modern": Kind(comparison.modern),
    "efficiency": Kind(comparison.efficiency),
    "published": Kind(published.published),
    "movement": Kind(movement.movement),
    "count": Kind(facts.facts_report, rows_show_input=True),
    "probe": Kind(facts.facts_report, joins="never", rows_show_input=True),
    # A profile's page shows one record, and `id` gives no two records the same key.
    "profile": Kind(profile.profile_report, key=id),
    "video": Kind(video.video_report, key=_video_pipeline, joins="never"),
    "evaluation": Kind(evaluation.evaluation_report, joins="never", rows_show_input=True),
    "experiment": Kind(experiments.experiment_report, key=_machine_and_experiment, joins="never"),
    # The gate's latency is CPU time and includes any optical flow, so it cannot stand beside another command's.
    "gate": Kind(gate.gate_report, key=_machine_and_base_commit, joins="same kind"),
    "pytest": Kind(pytest_run.pytest_report, rows_show_input=True),
}
# If the user supplied accuracies or views, these kinds get the "efficiency" page, which has the table for a paper.
_EFFICIENCY_IF_ANNOTATED = ("comparison", "modern", "count")


def _common_kind(records: Sequence[Record], kind_names: Sequence[str]) -> Kind | None:
    """The kind whose own page can show all the records, if there is one."""
    if len(kind_names) != 1:
        return None
    name = kind_names[0]
    if name in _EFFICIENCY_IF_ANNOTATED and any(record.views or record.accuracy is not None for record in records):
        name = "efficiency"
    if name not in _KINDS:
        return None
    kind = _KINDS[name]
    keys = {(record.folder, kind.key(record)) for record in records}
    return kind if len(keys) == 1 else None


def _require_joinable(kind_names: Sequence[str], view: View) -> None:
    """Refuse records of these kinds if they cannot stand together on a sweep's page."""
    all_kinds = " and ".join(kind_names)
    for name in kind_names:
        if name not in _KINDS:
            continue
        if _KINDS[name].joins == "never":
            refusal = f"The results of `framecost {name}` cannot be joined or pivoted"
            if not view.is_default():
                fix = "Name one folder, and leave out --rows, --columns, --metric and any budget."
                raise InputError(f"{refusal}. {fix}")
            sources = all_kinds if len(kind_names) > 1 else "several runs"
            raise InputError(f"{refusal}, and these are of {sources}. Name that run's own folder alone.")
        if _KINDS[name].joins == "same kind" and len(kind_names) > 1:
            raise InputError(
                f"These results are of {all_kinds}. `framecost {name}` times in its own way, so its "
                "latencies cannot stand beside another command's. Name its folder alone."
            )


def report_of(records: Sequence[Record], view: View | None = None) -> Report:
    """Make the page that shows every record, or refuse.

    One run gets the page of its kind. Joined runs, drafts, and a `view` with a pivot or a budget get a sweep's page.
    """
    if view is None:
        view = View()
    # An earlier release may have stored a figure beside a doubt about it. Such a figure is removed here.
    records = [record.withheld() for record in records]
    records = with_one_label_each(records)
    records = with_baseline_details(records)
    records = corrected_for_drift(records)
    if users_rows(records):
        # In a report about the user's model, our models are only rivals, so the checks of their claims are left out.
        records = [record.but(claims=[]) for record in records]

    # A profile that failed has nothing for its own page, and a sweep's page gives the cause.
    has_failed_profile = any(record.run.kind == "profile" and record.profile is None for record in records)
    has_drafts = any(record.finished_stages is not None for record in records)
    if has_failed_profile or has_drafts:
        return sweep_report(records, view)

    # An experiment's kind has two words, as in "experiment reversal".
    kind_names = list(dict.fromkeys(record.run.kind.partition(" ")[0] for record in records))
    kind = _common_kind(records, kind_names) if view.is_default() else None
    if kind is not None:
        return kind.page(records if kind.rows_show_input else with_distinct_names(records))
    _require_joinable(kind_names, view)
    return sweep_report(records, view)
