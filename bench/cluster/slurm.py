"""What is said to Slurm."""

import contextlib
import io
import shutil
import subprocess
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from framecost.bench.planning.suite import Node
from framecost.errors import InputError, missing_extra

_DEFAULT_TIME_LIMIT = "60"


def require_slurm() -> None:
    if missing := [name for name in ("sbatch", "srun", "squeue") if shutil.which(name) is None]:
        raise InputError(
            f"There is no {missing[0]} on the PATH. Run this on a cluster's login node, or leave out --executor slurm."
        )
    try:
        import submitit  # noqa: F401
    except ImportError:
        raise missing_extra("--executor slurm", "submitit", "slurm") from None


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
