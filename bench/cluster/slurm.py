"""Submit job arrays to Slurm, and gather what their jobs save."""

import contextlib
import io
import json
import secrets
import shutil
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from framecost.bench.planning.suite import Node
from framecost.bench.records.files import replace_file
from framecost.bench.records.journal import Journal
from framecost.bench.records.measurements import Supplied
from framecost.bench.records.record import Record
from framecost.bench.records.store import RESULTS, read_records
from framecost.errors import InputError, missing_extra

_DEFAULT_TIME_LIMIT = "60"
_TASKS = "tasks.json"
_KEEP_LOGS = "incomplete"
_LAST_WORDS = 300
# NFS may hide a new file from another machine for a minute.
_LATE_FILES_S = 75
_FULL_MESSAGES = "full-messages.json"


def require_slurm() -> None:
    if missing := [name for name in ("sbatch", "srun", "squeue") if shutil.which(name) is None]:
        raise InputError(
            f"There is no {missing[0]} on the PATH. Run this on a cluster's login node, or leave out --executor "
            "and the options for its jobs."
        )
    try:
        import submitit  # noqa: F401
    except ImportError:
        raise missing_extra("`--executor slurm`", "submitit", "slurm") from None


def submit(name: str, node: Node, logs: Path, job: Callable[[Any], None], tasks: Sequence[Any]) -> list[str]:
    """One job array. Returns its tasks' ids."""
    import submitit

    executor = submitit.SlurmExecutor(logs)
    executor.update_parameters(
        job_name=name,
        partition=node.partition,
        constraint=node.constraint,
        account=node.account,
        cpus_per_task=node.cpus,
        # In Slurm 22.05 to 23.02, srun does not inherit it.
        srun_args=[f"--cpus-per-task={node.cpus}"],
        ntasks_per_node=1,
        gpus_per_node=node.gpus or None,
        exclusive=node.exclusive or None,
        mem=node.memory and f"{node.memory:.0f}M",
        # Records are saved as they finish, so a warning before the time limit has no use.
        signal_delay_s=0,
        stderr_to_stdout=True,
        additional_parameters={"time": node.time_limit or _DEFAULT_TIME_LIMIT},
    )
    try:
        # submitit prints the message that it also raises.
        with contextlib.redirect_stderr(io.StringIO()):
            return [str(each.job_id) for each in executor.map_array(job, tasks)]
    except (submitit.core.utils.FailedJobError, submitit.core.utils.FailedSubmissionError) as error:
        raise InputError(
            f"Slurm rejected the jobs: {' '.join(str(error).split())}. "
            "Check --partition, --gpus, --cpus, --constraint and --time-limit against `sinfo`."
        ) from None


def in_queue(names: Collection[str]) -> set[tuple[str, int]]:
    """The name and index of each task that is waiting or running. Not from sacct, which needs a database."""
    if not names:
        return set()
    command = ["squeue", "--noheader", "--all", "--array", f"--name={','.join(names)}", "--format=%j %K"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise InputError(f"squeue failed: {' '.join(done.stderr.split())}. The same command picks the jobs up again.")
    # An array of one is submitted as a plain job, which has no index.
    return {(name, int(index) if index.isdigit() else 0) for name, index in map(str.split, done.stdout.splitlines())}


def leave_full_messages(task: Path, records: Sequence[Record]) -> None:
    """Leave the messages that records do not store whole. The submitting command shows them, and deletes the file."""
    if messages := [f"In full: {message}" for record in records for message in record.full_messages]:
        replace_file(task / _FULL_MESSAGES, json.dumps(messages).encode())


_RowsByKey = dict[str | None, list[Record]]


def _as_measured(record: Record) -> Record:
    """A row without its round's number and its labels, which the journal's copy of a job's row has of its own."""
    return record.without(Supplied).but(round=None)


class Arrays:
    """The job arrays of a results folder. Each has a folder, named as its jobs are, that outlives the submitting shell.

    Jobs save their records there, and never in results.jsonl: several machines cannot safely append to one file.
    """

    def __init__(self, results: Path, journal: Journal, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self.home, self.journal = results.absolute() / "slurm", journal
        self.running: dict[Path, list[str]] = {}
        self.stopped: list[str] = []
        self.full_messages: list[str] = []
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
        queued = in_queue([array.name for array in arrays])
        self.running = {}
        saved: _RowsByKey = defaultdict(list)
        for record in self.journal.records:
            saved[record.key].append(record)
        for array in arrays:
            self._collect_array(array, {index for name, index in queued if name == array.name}, saved)

    def _collect_array(self, array: Path, queued: set[int], saved: _RowsByKey) -> None:
        tasks: list[list[str]] = json.loads((array / _TASKS).read_bytes())
        for index, keys in enumerate(tasks):
            if (file := array / str(index) / _FULL_MESSAGES).exists():
                self.full_messages += json.loads(file.read_bytes())
                file.unlink()
            missing = len(keys) - self._copy(array / str(index), saved) if keys else 0
            if index not in queued and missing and self._may_yet_appear(array, index):
                queued = queued | {index}
            if index in queued:
                self.running[array / str(index)] = keys
            elif missing:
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

    def _copy(self, task: Path, saved: _RowsByKey) -> int:
        """Add a task's new rows to the journal. Returns the number of cases that the task has finished."""
        # A last line that is still being written reads as damaged, and is whole the next time.
        records = read_records(task, lambda message: None) if (task / RESULTS).exists() else []
        for record in records:
            if _as_measured(record) not in map(_as_measured, saved[record.key]):
                # Every job counts its rounds from 1.
                if record.round and (task, record.round) not in self._rounds:
                    self._rounds[task, record.round] = self.journal.last_round + 1
                self.journal.add([record.but(round=record.round and self._rounds[task, record.round])])
                saved[record.key].append(record)
        return len({record.key for record in records})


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
