"""Submit a job array to Slurm, and ask which of its tasks are still in the queue.

A job array is a set of Slurm jobs that are submitted together, and a task is one of them. The library submitit writes
their scripts, and has each task call a Python function.
"""

import contextlib
import io
import shutil
import subprocess
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from framecost.bench.planning.suite import Node
from framecost.errors import InputError, missing_extra

_DEFAULT_TIME_LIMIT_MINUTES = "60"


def require_slurm() -> None:
    """Refuse to go on unless Slurm's commands and the submitit library are installed."""
    missing = [name for name in ("sbatch", "srun", "squeue") if shutil.which(name) is None]
    if missing:
        raise InputError(
            f"There is no {missing[0]} on the PATH. Run this on a cluster's login node, or leave out --executor "
            "and the options for its jobs."
        )
    try:
        import submitit  # noqa: F401
    except ImportError:
        raise missing_extra("`--executor slurm`", library="submitit", extra="slurm") from None


def submit(name: str, node: Node, logs: Path, job: Callable[[Any], None], tasks: Sequence[Any]) -> list[str]:
    """Submit one job array, which calls `job` on each of the `tasks`. Returns Slurm's id for each task.

    `node` is what each task requests of Slurm, and `logs` is the folder for the scripts and the tasks' output.
    """
    import submitit

    executor = submitit.SlurmExecutor(logs)
    executor.update_parameters(
        job_name=name,
        partition=node.partition,
        constraint=node.constraint,
        account=node.account,
        cpus_per_task=node.cpus,
        # In Slurm 22.05 to 23.02, srun does not inherit --cpus-per-task from sbatch.
        srun_args=[f"--cpus-per-task={node.cpus}"],
        ntasks_per_node=1,
        # submitit leaves an option out of the script only if it is None, and would write out a 0 or a False.
        gpus_per_node=node.gpus if node.gpus else None,
        exclusive=True if node.exclusive else None,
        # `node.memory` is in megabytes.
        mem=None if node.memory is None else f"{node.memory:.0f}M",
        # Records are saved as they finish, so a job needs no warning signal ahead of its time limit.
        signal_delay_s=0,
        stderr_to_stdout=True,
        additional_parameters={"time": _DEFAULT_TIME_LIMIT_MINUTES if node.time_limit is None else node.time_limit},
    )
    try:
        # submitit prints an error before it raises it. The printed copy is hidden, so that the user sees it once.
        with contextlib.redirect_stderr(io.StringIO()):
            return [str(submitted.job_id) for submitted in executor.map_array(job, tasks)]
    except (submitit.core.utils.FailedJobError, submitit.core.utils.FailedSubmissionError) as error:
        raise InputError(
            f"Slurm rejected the jobs: {' '.join(str(error).split())}. "
            "Check --partition, --gpus, --cpus, --constraint and --time-limit against `sinfo`."
        ) from None


def in_queue(names: Collection[str]) -> set[tuple[str, int]]:
    """Find the job name and the array index of each waiting or running task, among the jobs with these names.

    This asks squeue and not sacct, because sacct needs an accounting database, which a cluster may lack.
    """
    if not names:
        return set()
    # In the format, %j is the job's name and %K is the task's index in its array.
    command = ["squeue", "--noheader", "--all", "--array", f"--name={','.join(names)}", "--format=%j %K"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise InputError(f"squeue failed: {' '.join(result.stderr.split())}. The same command picks the jobs up again.")
    tasks = set()
    for line in result.stdout.splitlines():
        name, index = line.split()
        # submitit submits an array of one task as a plain job, for which squeue prints no number as the index.
        tasks.add((name, int(index) if index.isdigit() else 0))
    return tasks
