"""The command `framecost gate`: compare the working tree with a git revision, and fail on a regression."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from framecost.commands import flags
from framecost.commands.destination import (
    Destination,
    describe_run,
)
from framecost.commands.flags import SEVERAL, SuiteFlags
from framecost.commands.terminal import print_json, progress_bar, say, say_full_messages, show, warn
from framecost.errors import Failed

if TYPE_CHECKING:
    from framecost.bench.records.journal import Journal
    from framecost.bench.records.record import Record


class _CaseFlags(SuiteFlags):
    """The flags of a suite, passed on as a dictionary of keys.

    The gate also reads settings from files, which its flags override. It makes its suite only after merging the two.
    """

    def from_flags(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return self.keys_from(given)


def gate(
    *,
    base: Annotated[str | None, Option(metavar="REF", help="The commit, branch or tag to compare with.")] = None,
    base_python: Annotated[
        Path | None, Option(metavar="PATH", help="Another environment's Python, for the base.")
    ] = None,
    threshold: Annotated[str | None, Option(metavar="PERCENT", help="For time. [default: 3%]")] = None,
    memory_threshold: Annotated[str | None, Option(metavar="PERCENT", help="For peak memory. [default: 10%]")] = None,
    max_time: Annotated[
        float | None, Option(metavar="SECONDS", help="For all the timing. [default: 120 for each case]")
    ] = None,
    exact_only: Annotated[
        bool, Option("--exact-only", "--counts-only", help="Compare counts alone, and time nothing.")
    ] = False,
    find_commit: Annotated[
        bool, Option("--find-commit", help="Name the commit since REF that made a case slower or larger.")
    ] = False,
    on_inconclusive: Annotated[
        Literal["warn", "fail"] | None, Option(help="When --max-time runs out first. [default: warn]")
    ] = None,
    accept: Annotated[
        list[str] | None, Option(metavar="CASE", help="An intended change: a case, a model or a glob.")
    ] = None,
    cases: Annotated[
        dict[str, Any], _CaseFlags("gpu", without=("threads", "new_tokens", "fps", "video", "flow"), several=True)
    ],
    threads: Annotated[str | None, Option(metavar=SEVERAL, help="CPU threads. [default: 1]")] = None,
    out: flags.Keep = None,
    as_json: flags.Json = False,
) -> None:
    """Is the working tree slower or larger than a git revision?"""
    from framecost.bench.gate.comparison import Comparison, exit_status
    from framecost.bench.gate.repository import Repository
    from framecost.bench.gate.settings import SettingsFiles
    from framecost.bench.records.gate import Overall, overall

    given = cases | {
        "threads": threads,
        "accept": accept,
        "base": base,
        "base_python": base_python,
        "threshold": threshold,
        "memory_threshold": memory_threshold,
        "max_time": max_time,
        "exact_only": exact_only,
        "on_inconclusive": on_inconclusive,
        "find_commit": find_commit,
    }
    repository = Repository.around(Path.cwd())
    sources = SettingsFiles(given, repository.root, Path.cwd().resolve())
    run = describe_run("gate", "")
    with Destination(out).journal(None, run) as journal:
        journal.require_only(run.kind)
        with ExitStack() as stack:
            scratch = stack.enter_context(TemporaryDirectory(prefix="framecost-", ignore_cleanup_errors=True))
            comparison = Comparison(repository, sources, Path(scratch).resolve())
            stack.callback(comparison.stop)
            records = comparison.run(run, stack.enter_context(progress_bar()))
        if records:
            _present(records, journal, as_json)
    problems = []
    result = overall([record.gate for record in records if record.gate])
    if result in (Overall.NONE_COMPARED, Overall.SOME_UNCOMPARED):
        cause = "No case ran" if result is Overall.NONE_COMPARED else "A case did not run"
        problem = f"{cause} on both sides, so {result}. Choose a --base that can run it, or --accept it."
        if any(record.weights for record in records):
            problem += " If the layers have changed, leave out --weights."
        problems.append(problem)
    status = exit_status(records, fail_if_inconclusive=comparison.settings.on_inconclusive == "fail")
    if status or problems:
        raise Failed(*problems, status=status)


def _present(records: Sequence["Record"], journal: "Journal", as_json: bool) -> None:
    """Print the gate's summary, and store it in place of any earlier one if the journal has a folder."""
    from framecost.reports.formats.exports import write_report
    from framecost.reports.formats.markdown import render
    from framecost.reports.pages.gate import remarks, summary

    document = summary(records)
    if as_json:
        print_json([record.model_dump() for record in records])
    else:
        show(render(document).removesuffix("\n"))
    undecided = [record for record in records if record.gate and record.gate.verdict in ("inconclusive", "new")]
    for remark in remarks(undecided):
        warn(remark)
    say_full_messages(records)
    if journal.folder:
        journal.retire(journal.records)
        journal.add(records)
        report, warnings = write_report(document, journal.folder, changed=True)
        for warning in warnings:
            warn(warning)
        say(f"Report: {report}")
    # GitHub Actions shows what is added to this file on the job's page.
    step_summary = os.environ.get("GITHUB_STEP_SUMMARY")
    if step_summary:
        try:
            with Path(step_summary).open("a", encoding="utf-8") as file:
                file.write(f"\n{render(document)}")
        except OSError as error:
            # The exit status must stay that of the comparison, so this is only a warning.
            warn(f"The summary could not be added to GITHUB_STEP_SUMMARY: {error.strerror}.")
