"""Keep track of a results folder's job arrays, and copy the records that their tasks save into its journal.

Each array has a folder under RESULTS/slurm/, so that a later command can pick it up after the submitting one has ended.
A "job" here is Slurm's, and a "task" is one job of an array. A case's key is a digest that identifies it.

An array's folder has the same name as its jobs, and holds:

    tasks.json    for each task, a key for each of its cases; a task's list is emptied once the task has ended
    0/, 1/, ...   each task's own results folder, because several machines cannot safely append to one file
    logs/         the scripts of submitit, the library that submits the jobs, and the tasks' output
    0.ended, ...  the time at which a task with missing records was first seen to have ended
    incomplete    an empty file, if a task ended early
"""

import json
import secrets
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from framecost.bench.cluster import slurm
from framecost.bench.records.files import replace_file
from framecost.bench.records.journal import Journal
from framecost.bench.records.measurements import Supplied
from framecost.bench.records.record import Record
from framecost.bench.records.store import RESULTS, read_records

_TASKS_FILE = "tasks.json"
# An empty file of this name marks an array in which a task ended early. Its folder is then kept, for the logs.
_INCOMPLETE_MARKER = "incomplete"
# A file in a task's folder, for error messages that may hold private text and so are not stored whole in records.
_FULL_MESSAGES_FILE = "full-messages.json"
# A message quotes at most this much of a line from a task's log.
_MOST_QUOTED_CHARACTERS = 300
# On a network file system, a new file may stay invisible to other machines for a minute. So after a task has ended,
# its missing records are awaited for this long.
_LATE_FILES_S = 75

_RowsByKey = dict[str | None, list[Record]]


def leave_full_messages(task_folder: Path, records: Sequence[Record]) -> None:
    """Save the full text of the error messages from which the records leave out private text.

    The command that submitted the task shows the messages, and deletes the file.
    """
    messages = [f"In full: {message}" for record in records for message in record.full_messages]
    if messages:
        replace_file(task_folder / _FULL_MESSAGES_FILE, json.dumps(messages).encode())


def _as_measured(record: Record) -> Record:
    """Strip a row of the parts in which the journal's copy may differ from the task's.

    These are its round's number, and what the user supplied, such as its label and its accuracy.
    """
    # `Supplied` is the group of the fields that come from the user.
    return record.without(Supplied).but(round=None)


class Arrays:
    """The job arrays of one results folder."""

    def __init__(self, results: Path, journal: Journal, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._folder = results.absolute() / "slurm"
        self._journal = journal
        # The folder of each task that was unfinished at the last `collect`, with the keys of its cases.
        self.running: dict[Path, list[str]] = {}
        # A message for each task that ended before it had finished its cases.
        self.stopped: list[str] = []
        # The whole text of the errors that the tasks' records store only in part.
        self.full_messages: list[str] = []
        # This maps a task's folder and the task's number for a round to that round's number in the journal.
        self._journal_rounds: dict[tuple[Path, int], int] = {}

    def new(self, keys: Sequence[Sequence[str]]) -> Path:
        """Make an array's folder, with each task's keys. Call this before submitting, so that no job is untracked."""
        folder = self._folder / f"framecost-{secrets.token_hex(4)}"
        folder.mkdir(parents=True)
        # The logs name hosts and paths, so they are kept out of git.
        replace_file(folder / ".gitignore", b"*\n")
        replace_file(folder / _TASKS_FILE, json.dumps(keys).encode())
        return folder

    def collect(self) -> None:
        """Copy new records into the journal, and stop tracking the tasks that have left the queue."""
        arrays = [file.parent for file in sorted(self._folder.glob(f"framecost-*/{_TASKS_FILE}"))]
        # The queue is read before the records. In the other order, a task could save its last record and end between
        # the two readings, and would seem to have ended early.
        queued = slurm.in_queue([array.name for array in arrays])
        self.running = {}
        journal_rows: _RowsByKey = defaultdict(list)
        for record in self._journal.records:
            journal_rows[record.key].append(record)
        for array in arrays:
            queued_indices = {index for name, index in queued if name == array.name}
            self._collect_array(array, queued_indices, journal_rows)

    def _collect_array(self, array: Path, queued: set[int], journal_rows: _RowsByKey) -> None:
        """Collect one array, and remove its folder once it is done. `queued` are its tasks that are in the queue."""
        keys_by_task: list[list[str]] = json.loads((array / _TASKS_FILE).read_bytes())
        unfinished = set(queued)
        for index, keys in enumerate(keys_by_task):
            task_folder = array / str(index)
            messages_file = task_folder / _FULL_MESSAGES_FILE
            if messages_file.exists():
                self.full_messages += json.loads(messages_file.read_bytes())
                messages_file.unlink()
            missing = len(keys) - self._copy_new_rows(task_folder, journal_rows) if keys else 0
            if index in queued or (missing and self._records_may_yet_appear(array, index)):
                unfinished.add(index)
                self.running[task_folder] = keys
            elif missing:
                self.stopped.append(f"A job ended with {missing} cases left. {_why_it_ended(array, index)}")
                (array / _INCOMPLETE_MARKER).touch()
        if unfinished:
            remaining = [keys if index in unfinished else [] for index, keys in enumerate(keys_by_task)]
            replace_file(array / _TASKS_FILE, json.dumps(remaining).encode())
        elif (array / _INCOMPLETE_MARKER).exists():
            (array / _TASKS_FILE).unlink()
        else:
            shutil.rmtree(array, ignore_errors=True)

    def _records_may_yet_appear(self, array: Path, index: int) -> bool:
        """Whether to keep waiting for an ended task's missing records: it ended recently, and its log has no error."""
        # The time at which the task was first seen to have ended is kept on disk, so that a later command continues
        # the same wait.
        ended_file = array / f"{index}.ended"
        if not ended_file.exists():
            replace_file(ended_file, str(self._clock()).encode())
        waited_s = self._clock() - float(ended_file.read_text())
        return waited_s < _LATE_FILES_S and not _error_lines(_log_lines(array, index))

    def _copy_new_rows(self, task_folder: Path, journal_rows: _RowsByKey) -> int:
        """Add a task's new rows to the journal. Returns the number of cases that the task has finished."""
        # RESULTS is the name of a folder's file of records.
        if not (task_folder / RESULTS).exists():
            return 0
        # Warnings are dropped: a last line that is still being written reads as damaged, and is whole the next time.
        records = read_records(task_folder, warn=lambda warning: None)
        for record in records:
            if _as_measured(record) not in map(_as_measured, journal_rows[record.key]):
                self._journal.add([record.but(round=self._journal_round(task_folder, record.round))])
                journal_rows[record.key].append(record)
        return len({record.key for record in records})

    def _journal_round(self, task_folder: Path, task_round: int | None) -> int | None:
        """Give a task's round a number that no other round in the journal has. Every task counts its rounds from 1."""
        if task_round is None:
            return None
        if (task_folder, task_round) not in self._journal_rounds:
            self._journal_rounds[task_folder, task_round] = self._journal.last_round + 1
        return self._journal_rounds[task_folder, task_round]


def _log_files(array: Path, index: int) -> list[Path]:
    """Find a task's log.

    submitit names it JOB_INDEX_0_log.out, or JOB_0_log.out if the array has only one task. JOB is Slurm's number for
    the array, INDEX is the task's position in it, and 0 is the rank of the task's only process.
    """
    indexed = list(array.glob(f"logs/*_{index}_0_log.out"))
    if indexed:
        return indexed
    # A name without an index has only two underscores.
    return [log for log in array.glob("logs/*_0_log.out") if log.name.count("_") == 2]


def _log_lines(array: Path, index: int) -> list[str]:
    lines = []
    for log in _log_files(array, index):
        lines += [line for line in log.read_text(errors="replace").splitlines() if line.strip()]
    return lines


def _error_lines(lines: list[str]) -> list[str]:
    """Pick Slurm's notices, such as "*** JOB 7 CANCELLED DUE TO TIME LIMIT ***", and Python's exceptions."""
    return [line for line in lines if "***" in line or "Error: " in line]


def _why_it_ended(array: Path, index: int) -> str:
    """Quote the last error in a task's log, or else the log's last line."""
    lines = _log_lines(array, index)
    if not lines:
        return "It left no log: it was cancelled while it waited, or its node cannot write to the results folder."
    errors = _error_lines(lines)
    quoted = errors[-1] if errors else lines[-1]
    return f"{quoted[:_MOST_QUOTED_CHARACTERS]} Its log is {_log_files(array, index)[0]}."
