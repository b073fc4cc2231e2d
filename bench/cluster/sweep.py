"""A sweep on a cluster: the login node splits it into tasks, and each node runs one as a small sweep of its own.

A "job" here is Slurm's, and runs one task. The jobs are submitted together, as a job array. A sweep can run on several
kinds of node, each of which is a name with a request to Slurm, such as a partition and a number of GPUs.

A `Plan` holds the cases to measure, in groups that are timed together, and maps each case to its baseline. A `Worklist`
compares a study with the journal: `keys` has the digest that identifies each case, and `todo` the cases without a row.
"""

import json
import math
import shutil
import signal
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from framecost.bench.cluster import slurm
from framecost.bench.cluster.arrays import Arrays, leave_full_messages
from framecost.bench.host.devices import resolve_device
from framecost.bench.host.machine import describe_machine
from framecost.bench.planning.digests import digest_of_parts
from framecost.bench.planning.plan import Plan, first_request, later_text_values
from framecost.bench.planning.resolve import resolve
from framecost.bench.planning.suite import Node, Suite, refuse_if_huge
from framecost.bench.records.case import Case
from framecost.bench.records.journal import Journal
from framecost.bench.records.record import Record, Run
from framecost.bench.runs.pipeline import measure
from framecost.bench.runs.resume import NodeKind, Worklist
from framecost.bench.studies.studies import sweep_study
from framecost.bench.workers.worker import start_server
from framecost.errors import InputError

# A job gets at least this many cases. Counting is quick, so with --counts-only a job gets many more.
_CASES_PER_JOB = 8
_CASES_PER_COUNTING_JOB = 256
# By default Slurm refuses an array of over 1001 tasks. Jobs get more cases if there would be more tasks than this.
_MOST_TASKS = 500
# The pause between two looks at the queue starts short, and grows by a factor each time.
_SHORTEST_POLL_S = 1.0
_LONGEST_POLL_S = 30.0
_POLL_GROWTH = 1.1
# A busy Slurm controller times out now and then, so the command gives up only after this many failures in a row.
_MOST_FAILED_POLLS = 5


@dataclass(frozen=True)
class Task:
    """One job's share of a sweep. The job saves its records in `folder`."""

    plan: Plan
    suite: Suite
    # The description of the command, which every record stores.
    run: Run
    # The kind of node that the job was submitted to.
    node: NodeKind
    folder: Path


def run_task(task: Task) -> None:
    """Measure a task's cases. This runs on a compute node."""
    # submitit's handlers ignore SIGTERM, by which Slurm cancels a job, and requeue the job on SIGUSR2. A task should
    # end when it is cancelled, and not requeue itself.
    # By the shell's convention, a process that a signal ends has the status 128 plus the signal's number.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    suite = task.suite
    # The keys of `baselines` are all of the plan's cases, including those that serve only as baselines.
    cases = list(task.plan.baselines)
    models = list(dict.fromkeys(case.model for case in cases))
    # This is a new process, so it repeats the command's preparation. First it starts the server that forks the workers.
    # The server imports any zoo that a model or one of the suite's backbones (image networks) comes from.
    start_server([*models, *suite.values_on("backbone")])
    # This raises an error if the node lacks a device.
    for device in {case.device for case in cases}:
        resolve_device(device)
    # This looks up the models' entries. A user's model is built with the first value of every axis, and with the later
    # values of any options that are text, to learn which files it reads.
    resolve(models, first_request(suite), suite.limits(), later_text_values(suite))
    task.folder.mkdir(exist_ok=True)
    study = sweep_study(task.plan, suite, task.run)
    # If Slurm has requeued the job, the folder holds records already, and those cases are not measured again.
    journal = Journal(task.folder, warn=print)
    measure(Worklist(study, journal, task.node))
    # With no drafts named to keep, this drops them all.
    journal.keep_drafts()
    # Records leave private text out of errors. This saves the whole messages, for the login node to show.
    leave_full_messages(task.folder, journal.records)


def plan_for_node(node: Node, suite: Suite, make_plan: Callable[[Suite], Plan]) -> tuple[Suite, Plan]:
    """Plan the sweep for a kind of node. Returns the suite with the node's threads, and the plan.

    The login node may lack the node's devices. So the plan is made for the CPU, and then copied for each device.
    """
    cpu_suite = suite.model_copy(update={"device": ["cpu"], "threads": node.threads})
    cpu_plan = make_plan(cpu_suite)
    groups = []
    baselines = {}
    for device in dict.fromkeys(() if node.device is None else node.device):
        for group in cpu_plan.groups:
            groups.append([case.but(device=device) for case in group])
        for case, baseline in cpu_plan.baselines.items():
            baselines[case.but(device=device)] = None if baseline is None else baseline.but(device=device)
    return cpu_suite, Plan(groups, baselines)


def pack_into_jobs(groups: Sequence[list[Case]], size: int) -> list[list[list[Case]]]:
    """Pack groups of cases into jobs of at least `size` cases. A group is never split, since its cases are compared."""
    case_count = sum(map(len, groups))
    size = max(size, math.ceil(case_count / _MOST_TASKS))
    jobs: list[list[list[Case]]] = []
    for group in groups:
        if not group:
            continue
        if not jobs or sum(map(len, jobs[-1])) >= size:
            jobs.append([])
        jobs[-1].append(group)
    return jobs


def _node_kind(name: str, node: Node) -> NodeKind:
    """Identify a kind of node by what the login node knows: the request to Slurm, and the libraries' versions."""
    hardware = node.model_dump(include={"partition", "constraint", "gpus", "cpus", "exclusive"})
    return NodeKind(name, json.dumps([name, hardware, describe_machine("cpu").versions], sort_keys=True))


def _request_key(worklist: Worklist, case: Case) -> str:
    """Join a case's key with a digest of its scope. This tells a later command that a queued job covers the case."""
    scope = json.dumps(worklist.study.scope(case))
    return f"{worklist.keys[case]} {digest_of_parts([scope.encode()])}"


class ClusterSweep:
    """The login node's side of a sweep. Call `start`, and then `wait`."""

    def __init__(self, suite: Suite, make_plan: Callable[[Suite], Plan], run: Run) -> None:
        self.run = run
        # These three are keyed by the name of a kind of node.
        self.nodes = suite.kinds_of_node()
        self.plans = {name: plan_for_node(node, suite, make_plan) for name, node in self.nodes.items()}
        self.worklists: dict[str, Worklist] = {}
        self.total = sum(len(plan.cases) for _, plan in self.plans.values())
        # This raises an error if there are too many cases. `exact` says that the total is not just a lower bound.
        refuse_if_huge(self.total, exact=True)

    def start(self, journal: Journal, show_message: Callable[[str], None]) -> None:
        """Pick up the jobs that are still in the queue, and submit what neither they nor the results cover."""
        # The folder must hold no results but those of sweeps.
        journal.require_only(self.run.kind)
        folder = Path() if journal.folder is None else journal.folder
        # This tracks the folder's job arrays. Its `collect` copies their new records into the journal. After that,
        # `running` maps each unfinished task's folder to its cases' keys, and `stopped` has a message for each task
        # that ended early.
        self.arrays = Arrays(folder, journal)
        # Even with no rows given, `retire` moves unreadable lines out of the results, such as one that a killed command
        # left half written. That must be done before any new row is appended.
        journal.retire([])
        self.arrays.collect()
        # An earlier command's jobs that ended early are not reported, because their cases are submitted again below.
        self.arrays.stopped.clear()
        queued_keys = {key for keys in self.arrays.running.values() for key in keys}
        for name, (suite, plan) in self.plans.items():
            worklist = Worklist(sweep_study(plan, suite, self.run), journal, _node_kind(name, self.nodes[name]))
            self.worklists[name] = worklist
            total = len(worklist.keys)
            done = total - len(worklist.todo)
            queued = {case for case in worklist.todo if _request_key(worklist, case) in queued_keys}
            worklist.todo -= queued
            # This retires the failed rows of the cases that are about to be measured again.
            worklist.start()
            task_ids = self._submit(suite, worklist, self.nodes[name])
            submitted = f"{len(worklist.todo):,} submitted"
            if task_ids:
                # A task's id is the array's number and the task's index, as in 1234_0.
                submitted += f" as job {task_ids[0].partition('_')[0]}"
            show_message(f"{name}: {total:,} cases, {done:,} already in {folder}, {len(queued):,} queued, {submitted}.")

    def _submit(self, suite: Suite, worklist: Worklist, node: Node) -> list[str]:
        """Submit the worklist's remaining cases as one job array. Returns Slurm's id for each task."""
        jobs = pack_into_jobs(worklist.remaining(), _CASES_PER_COUNTING_JOB if suite.counts_only else _CASES_PER_JOB)
        if not jobs or worklist.node is None:
            return []
        # This makes the array's folder, and notes in it which cases each task covers.
        array_folder = self.arrays.new([[_request_key(worklist, case) for case in chain(*job)] for job in jobs])
        tasks = []
        for index, groups in enumerate(jobs):
            # A task's plan covers only its own cases and their baselines.
            plan = Plan(groups, worklist.study.plan.cases_and_baselines(chain(*groups)))
            tasks.append(Task(plan, suite, self.run, worklist.node, array_folder / str(index)))
        try:
            return slurm.submit(array_folder.name, node, array_folder / "logs", run_task, tasks)
        except InputError:
            shutil.rmtree(array_folder)
            raise

    def wait(self, show_progress: Callable[[float], None]) -> list[str]:
        """Wait for the jobs, and collect their records.

        Returns a message for each job that ended early, and the full text of errors that the records shorten.
        """
        pause_s = _SHORTEST_POLL_S
        failed_polls = 0
        while True:
            try:
                self.arrays.collect()
            except InputError:
                failed_polls += 1
                if failed_polls >= _MOST_FAILED_POLLS:
                    raise
            else:
                failed_polls = 0
                if not self.arrays.running:
                    # This retires the earlier rows that the new ones replace.
                    for worklist in self.worklists.values():
                        worklist.finish()
                    return [*self.arrays.stopped, *dict.fromkeys(self.arrays.full_messages)]
            show_progress(len(self.records()) / self.total)
            time.sleep(pause_s)
            pause_s = min(_LONGEST_POLL_S, _POLL_GROWTH * pause_s)

    def records(self) -> list[Record]:
        """List the sweep's rows that are in the journal so far."""
        return [record for worklist in self.worklists.values() for record in worklist.saved().values()]

    def job_names(self) -> list[str]:
        """List the names of the job arrays that have unfinished tasks."""
        return sorted({task_folder.parent.name for task_folder in self.arrays.running})
