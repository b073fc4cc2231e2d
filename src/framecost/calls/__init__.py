"""The commands as Python calls, for scripts and notebooks.

A call runs its command in a process of its own. So a script needs no main guard, and nothing that the caller has
imported or set can change a measurement.
"""

import json
import os
import pickle
import subprocess
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from framecost.bench.host.system import require_supported
from framecost.bench.records.record import stored_record
from framecost.calls.arguments import Call
from framecost.commands import experiment as experiment_command
from framecost.commands import profile as profile_command
from framecost.commands import report as report_command
from framecost.commands import run as run_command
from framecost.commands import table as table_command
from framecost.commands.facts import entries_matching, entry_as_json
from framecost.commands.terminal import last_problems, screenful
from framecost.errors import InputError, in_keywords, in_python
from framecost.home import expand_home
from framecost.reports.data.dataframe import frame_of, records_in
from framecost.reports.formats.document import Report

Folder = str | os.PathLike[str]


def _run_in_subprocess(call: Call, scratch: Path) -> list[dict[str, Any]]:
    """Run a call's command, pass on its progress and warnings, and return what it prints as JSON."""
    call_file = scratch / "call"
    stdout_file = scratch / "printed"
    error_file = scratch / "raised"
    call_file.write_bytes(pickle.dumps((call.words, partial(call.command, **call.arguments()))))
    call.objects.write(scratch)
    # A notebook sets MPLBACKEND to a plotting back end that would not load outside the notebook.
    env = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    # The command can import the module of objects in `scratch`, and whatever this program can. In sys.path, an empty
    # entry means the working folder.
    env["PYTHONPATH"] = os.pathsep.join([str(scratch), *(entry or os.curdir for entry in sys.path)])
    program = (
        "from framecost.commands.process import run_pickled_command; "
        f"run_pickled_command({str(call_file)!a}, {str(error_file)!a}, {os.getpid()})"
    )
    # -P keeps Python from putting the working folder before that path.
    command = [sys.executable, "-P", "-c", program]
    with (
        stdout_file.open("w") as stdout,
        subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        ) as process,
    ):
        try:
            for line in filter(str.strip, process.stderr or ()):
                line = in_python(line, call.options) if line.startswith("warning: ") else line
                print(line, end="", file=sys.stderr, flush=True)
        except BaseException:
            # On SIGTERM the command saves what it has measured, and ends its workers.
            process.terminate()
            process.communicate()
            raise
    if process.returncode:
        raise RuntimeError(f"framecost ended with status {process.returncode}. Its last messages are above.")
    error = pickle.loads(error_file.read_bytes()) if error_file.exists() else None
    if isinstance(error, InputError):
        raise error
    # Any other error is a `Failed`. A case that failed is a row of the results, and raises nothing here. The error
    # has `problems` only if cases are missing altogether.
    if error and error.problems:
        raise RuntimeError(" ".join(error.problems))
    rows: list[dict[str, Any]] = json.loads(stdout_file.read_bytes())
    return rows


def _measure(
    command: Callable[..., None], models: Sequence[Any], options: Mapping[str, Any], **leading: Any
) -> pd.DataFrame:
    """Run a command with the arguments of a Python call, and return its records as a DataFrame."""
    require_supported(command.__name__)
    call = Call(command, models, options, **leading)
    if len(call.objects) and options.get("executor") == "slurm":
        raise InputError("A cluster's nodes cannot see this program's objects. Name the factory as FILE.py:NAME.")
    with TemporaryDirectory(prefix="framecost-") as scratch, in_keywords(call.options):
        rows = _run_in_subprocess(call, Path(scratch))
    if options.get("dry_run"):
        return pd.DataFrame([row["options"] | row for row in rows])
    records = [stored_record(row, "A record", warnings.warn) for row in rows]
    failed = sum(record.has_failed() for record in records)
    if failed:
        warnings.warn(f"{failed} of {len(records)} cases failed. See the columns status and error.", stacklevel=3)
    return frame_of(records, options.get("set") or ())


def table(*models: Any, **options: Any) -> pd.DataFrame:
    """Measure the comparison table, or with models a paper's table. It takes the options of `framecost table`.

    A model is a name, a factory or a module, and `{"Ours": model}` labels it. Files are written only to `out`.
    """
    return _measure(table_command.table, models, options)


def run(*models: Any, **options: Any) -> pd.DataFrame:
    """Sweep models over every combination of the axes. It takes the options of `framecost run`.

    Axes take lists, as in `frames=[4, 8]` and `set={"hidden": [64, 256]}`. Models and files are as in `table`.
    """
    return _measure(run_command.run, models, options)


def profile(*models: Any, **options: Any) -> pd.DataFrame:
    """Find where one model's time goes, and which edits would save some. It takes the options of `framecost profile`.

    The result has one row, with the columns `lines` and `advice`. The model and any files are as in `table`.
    """
    return _measure(profile_command.profile, models, options)


def experiment(name: str, /, *models: Any, **options: Any) -> pd.DataFrame:
    """Show what each approach can see, on synthetic clips. It takes the options of `framecost experiment`.

    `name` is "tasks", "reversal", "sampling" or "position". Models and files are as in `table`.
    """
    return _measure(experiment_command.experiment, models, options, name=name)


def list_models(pattern: str = "*") -> pd.DataFrame:
    """The registered models, or those that match a glob or a part of a name."""
    return pd.DataFrame(map(entry_as_json, entries_matching(str(pattern))))


class ShownReport:
    """A report that a notebook shows whole, with its plots, and that prints as the command line's summary."""

    def __init__(self, report: Report) -> None:
        self._report = report

    def _repr_html_(self) -> str:
        from framecost.reports.formats.markdown import as_html

        return as_html(self._report.document)

    def __repr__(self) -> str:
        return "\nwarning: ".join([screenful(self._report), *last_problems(self._report)])


def report(results: pd.DataFrame | Folder | Sequence[Folder], **options: Any) -> ShownReport:
    """The report of results folders, or of a DataFrame of results or some of its rows. It measures nothing.

    It takes the options of `framecost report`, such as `label={"Ours": "my.py:build"}` and `accuracy={"Ours": 79.1}`.
    """
    call = Call(report_command.report, (), options)
    records = []
    folders: list[Any] = []
    if isinstance(results, pd.DataFrame | pd.Series):
        records = records_in(pd.DataFrame([results]) if isinstance(results, pd.Series) else results)
        if not records:
            raise InputError("There are no results to report. Give at least one row.")
    else:
        folders += results if isinstance(results, list | tuple) else [results]
        if not (folders and all(isinstance(folder, str | os.PathLike) for folder in folders)):
            raise InputError("Give framecost.report one DataFrame, or folders. pandas.concat joins several DataFrames.")
    with in_keywords(call.options):
        paths = [expand_home(folder) for folder in folders]
        return ShownReport(report_command.report_from(records, paths, **call.arguments()))
