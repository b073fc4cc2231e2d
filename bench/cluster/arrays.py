"""The job arrays of a results folder. Each has a folder, named as its jobs are, which outlives the submitting shell."""

import json
import secrets
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from framecost.bench.cluster import slurm
from framecost.bench.records.files import replace_file
from framecost.bench.records.journal import Journal
from framecost.bench.records.store import RESULTS, read_records

_TASKS = "tasks.json"
_KEEP_LOGS = "incomplete"
_LAST_WORDS = 300
# NFS may hide a new file from another machine for a minute.
_LATE_FILES_S = 75


class Arrays:
    """Gathers what jobs save. They never write to results.jsonl: several machines cannot safely append to one file."""

    def __init__(self, results: Path, journal: Journal, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self.home, self.journal = results.absolute() / "slurm", journal
        self.running: dict[Path, list[str]] = {}
        self.stopped: list[str] = []
        self._rounds: dict[tuple[Path, int], int] = {}

    def new(self, keys: Sequence[Sequence[str]]) -> Path:
        """Note each task's keys before submitting, so that no job is ever unknown."""
        folder = self.home / f"framecost-{secrets.token_hex(4)}"
        folder.mkdir(parents=True)
        # Logs name hosts and paths.
        replace_file(folder / ".gitignore", b"*\n")
        replace_file(folder / _TASKS, json.dumps(keys).encode())
        return folder

    def collect(self) -> None:
        """Copy new records into the journal, and forget the tasks that have left the queue."""
        arrays = [file.parent for file in sorted(self.home.glob(f"framecost-*/{_TASKS}"))]
        # Asked first: a task that is gone by now has written all that it will, though that may not show yet.
        queued = slurm.in_queue([array.name for array in arrays])
        saved, self.running = {record.key for record in self.journal.records}, {}
        for array in arrays:
            self._collect_array(array, {index for name, index in queued if name == array.name}, saved)

    def _collect_array(self, array: Path, queued: set[int], saved: set[str | None]) -> None:
        tasks: list[list[str]] = json.loads((array / _TASKS).read_bytes())
        for index, keys in enumerate(tasks):
            if keys:
                self._copy(array / str(index), saved)
            if index not in queued and set(keys) - saved and self._may_yet_appear(array, index):
                queued = queued | {index}
            if index in queued:
                self.running[array / str(index)] = keys
            elif missing := len(set(keys) - saved):
                self.stopped.append(f"A job ended with {missing} cases left. {_last_words(array, index)}")
                (array / _KEEP_LOGS).touch()
        left = [keys if index in queued else [] for index, keys in enumerate(tasks)]
        if queued:
            replace_file(array / _TASKS, json.dumps(left).encode())
        elif (array / _KEEP_LOGS).exists():
            (array / _TASKS).unlink()
        else:
            shutil.rmtree(array, ignore_errors=True)

    def _may_yet_appear(self, array: Path, index: int) -> bool:
        """Whether a task ended only just now, and its log gives no cause for the records that are missing."""
        # On disk, so that a later command neither waits again nor gives up sooner.
        if not (seen := array / f"{index}.ended").exists():
            replace_file(seen, str(self._clock()).encode())
        return self._clock() - float(seen.read_text()) < _LATE_FILES_S and not _causes(_log_lines(array, index))

    def _copy(self, task: Path, saved: set[str | None]) -> None:
        # A last line that is still being written reads as damaged, and is whole the next time.
        for record in read_records(task, lambda message: None) if (task / RESULTS).exists() else ():
            if record.key not in saved:
                # Every job counts its rounds from 1.
                if record.round and (task, record.round) not in self._rounds:
                    self._rounds[task, record.round] = self.journal.last_round + 1
                self.journal.add([record.but(round=record.round and self._rounds[task, record.round])])
                saved.add(record.key)


def _logs(array: Path, index: int) -> list[Path]:
    # The log of an array of one has no index in its name.
    return list(array.glob(f"logs/*_{index}_0_log.out")) or [
        log for log in array.glob("logs/*_0_log.out") if log.name.count("_") == 2
    ]


def _log_lines(array: Path, index: int) -> list[str]:
    return [
        line for log in _logs(array, index) for line in log.read_text(errors="replace").splitlines() if line.strip()
    ]


def _causes(lines: list[str]) -> list[str]:
    return [line for line in lines if "***" in line or "Error: " in line]


def _last_words(array: Path, index: int) -> str:
    if lines := _log_lines(array, index):
        return f"{(_causes(lines) or lines)[-1][:_LAST_WORDS]} Its log is {_logs(array, index)[0]}."
    return "It left no log: it was cancelled while it waited, or its node cannot write to the results folder."
