"""Choose a command's results folder when it is given no --out. Every such folder is under results/.

- Most commands get a new folder, results/NAME-DATE-TIME. If the same command line was interrupted earlier, it gets the
  folder of that attempt instead, so that it can resume (`interrupted_then_new`).
- `run` always gets results/run-HASH, where the hash is of what the sweep measures. So repeating a sweep finds its
  folder, whether or not the sweep finished (`for_sweep`).
- `evaluate --class-map` first looks for an evaluation folder that already holds every prediction that it needs, because
  scoring those against another class map runs no model (`with_predictions`). --overwrite turns that search off.
- `report` rewrites the report inside its source folder if it has one source and no pivot or budget. Any other report,
  and a pytest run, gets a new folder (`new`).

`count`, `probe`, `gate` and the Python calls have no default folder: without --out they keep nothing.
"""

import datetime
import hashlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from framecost.errors import InputError

if TYPE_CHECKING:
    from framecost.bench.evaluation.accuracy import Accuracy
    from framecost.bench.planning.suite import Suite
    from framecost.bench.records.record import Run
    from framecost.bench.runs.study import Study

_PARENT = Path("results")
# These keys of a suite do not change what is measured, so a sweep keeps its folder when they change.
_SLURM_LIMITS = ("time_limit", "memory", "account")
_LIMITS_AND_BUDGETS = ("timeout", "max_memory", "budget_ms", "budget_mb")


def new(command_name: str) -> Path:
    """Return results/NAME-DATE-TIME, with a number after it if that folder exists."""
    stem = f"{command_name}-{datetime.datetime.now():%Y%m%d-%H%M%S}"
    folder = _PARENT / stem
    number = 1
    while folder.exists():
        number += 1
        folder = _PARENT / f"{stem}-{number}"
    return folder


def interrupted_then_new(command_name: str, run: "Run") -> Iterator[Path]:
    """Yield the folders in which this command line was interrupted, the latest first, and then new ones without end.

    Another process may be using a folder, so the caller takes the first one that it can lock.
    """
    from framecost.bench.records.store import UNFINISHED, read_drafts

    for drafts_file in sorted(_PARENT.glob(f"{command_name}-*/{UNFINISHED}"), reverse=True):
        drafts = read_drafts(drafts_file.parent).values()
        if any(draft.run.command == run.command for draft in drafts):
            yield drafts_file.parent
    while True:
        yield new(command_name)


def for_sweep(suite: "Suite") -> Path:
    """Return results/run-HASH, where the hash is of the suite's keys that decide what is measured."""
    ignored: Any = dict.fromkeys((*_SLURM_LIMITS, *_LIMITS_AND_BUDGETS), True)
    # Each kind of Slurm node has limits of its own. "__all__" is pydantic's key for every item of a collection.
    ignored["nodes"] = {"__all__": dict.fromkeys(_SLURM_LIMITS, True)}
    measured = suite.model_dump_json(exclude=ignored, exclude_defaults=True)
    return _PARENT / f"run-{hashlib.sha256(measured.encode()).hexdigest()[:8]}"


def with_predictions(study: "Study", accuracy: "Accuracy") -> Path | None:
    """Return the latest evaluation folder in which no case of the study is left to measure, if there is one."""
    from framecost.bench.records.journal import Journal
    from framecost.bench.runs.resume import Worklist

    for folder in sorted(_PARENT.glob("evaluate-*"), reverse=True):
        # The accuracy stage looks for stored predictions in its own `folder`.
        accuracy.folder = folder
        # A folder that holds the results of another evaluation is refused with an InputError.
        with suppress(InputError):
            if not Worklist(study, Journal(folder, lambda _warning: None)).todo:
                return folder
    return None
