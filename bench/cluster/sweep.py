"""A sweep on a cluster: the login node splits it into tasks, and each node runs one as a small sweep of its own."""

import json
import shutil
import signal
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from framecost.bench.cluster import slurm
from framecost.bench.cluster.slurm import Arrays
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

_USUAL_JOB, _COUNTS_JOB = 8, 256
# Slurm's default limit on an array is 1001.
_MOST_TASKS = 500
_FIRST_POLL_S, _LAST_POLL_S, _FAILED_POLLS = 1.0, 30.0, 5


@dataclass(frozen=True)
class Task:
    """One job's share of a sweep."""

    plan: Plan
    suite: Suite
    run: Run
    node: NodeKind
    folder: Path


def run_task(task: Task) -> None:
    # submitit would sit out a cancellation, and requeue on the other signal.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    suite, models = task.suite, list(dict.fromkeys(case.model for case in task.plan.baselines))
    start_server([*models, *(suite.along("backbone"))])
    for device in {case.device for case in task.plan.baselines}:
        resolve_device(device)
    resolve(models, first_request(suite), suite.limits(), later_text_values(suite))
    task.folder.mkdir(exist_ok=True)
    study = sweep_study(task.plan, suite, task.run)
    # The folder holds records already if Slurm has requeued the job.
    journal = Journal(task.folder, print)
    measure(Worklist(study, journal, task.node))
    journal.keep_drafts()
    slurm.leave_full_messages(task.folder, journal.records)


def plan_on(node: Node, suite: Suite, plan: Callable[[Suite], Plan]) -> tuple[Suite, Plan]:
    """Plan the sweep for a kind of node, whose devices and cores are not the login node's."""
    here = suite.model_copy(update={"device": ["cpu"], "threads": node.threads})
    on_cpu = plan(here)
    devices = list(dict.fromkeys(node.device or ()))
    return here, Plan(
        [[case.but(device=device) for case in group] for device in devices for group in on_cpu.groups],
        {c.but(device=d): base and base.but(device=d) for d in devices for c, base in on_cpu.baselines.items()},
    )


def jobs_of(groups: Sequence[list[Case]], size: int) -> list[list[list[Case]]]:
    """Groups, packed into jobs of at least `size` cases. A group is never split, since its cases are compared."""
    size = max(size, -(-sum(map(len, groups)) // _MOST_TASKS))
    jobs: list[list[list[Case]]] = []
    for group in filter(None, groups):
        if not jobs or sum(map(len, jobs[-1])) >= size:
            jobs.append([])
        jobs[-1].append(group)
    return jobs


def _kind(name: str, node: Node) -> NodeKind:
    hardware = node.model_dump(include={"partition", "constraint", "gpus", "cpus", "exclusive"})
    return NodeKind(name, json.dumps([name, hardware, describe_machine("cpu").versions], sort_keys=True))


def _request(work: Worklist, case: Case) -> str:
    """A case's key and what is asked of it, by which a later command knows a job that is still in the queue."""
    return f"{work.keys[case]} {digest_of_parts([json.dumps(work.study.scope(case)).encode()])}"


class ClusterSweep:
    def __init__(self, suite: Suite, plan: Callable[[Suite], Plan], run: Run) -> None:
        self.run, self.nodes = run, suite.kinds_of_node()
        self.plans = {name: plan_on(node, suite, plan) for name, node in self.nodes.items()}
        self.total = sum(len(plan.cases) for _, plan in self.plans.values())
        refuse_if_huge(self.total, exact=True)

    def start(self, journal: Journal, say: Callable[[str], None]) -> None:
        """Pick up the jobs that are still in the queue, and submit what neither they nor the results cover."""
        journal.require_only(self.run.kind)
        folder = journal.folder or Path()
        self.arrays = Arrays(folder, journal)
        # Damaged lines go first, since new rows are appended after them.
        journal.retire([])
        self.arrays.collect()
        self.arrays.stopped.clear()
        queued = {key for keys in self.arrays.running.values() for key in keys}
        self.work: dict[str, Worklist] = {}
        for name, (suite, plan) in self.plans.items():
            work = Worklist(sweep_study(plan, suite, self.run), journal, _kind(name, self.nodes[name]))
            self.work[name] = work
            done = len(work.keys) - len(work.todo)
            waiting = {case for case in work.todo if _request(work, case) in queued}
            work.todo -= waiting
            work.start()
            ids = self._submit(suite, work, self.nodes[name])
            submitted = f"{len(work.todo):,} submitted" + (f" as job {ids[0].partition('_')[0]}" if ids else "")
            say(
                f"{name}: {len(work.keys):,} cases, {done:,} already in {folder}, {len(waiting):,} queued, {submitted}."
            )

    def _submit(self, suite: Suite, work: Worklist, node: Node) -> list[str]:
        jobs = jobs_of(work.remaining(), _COUNTS_JOB if suite.counts_only else _USUAL_JOB)
        if not jobs or work.node is None:
            return []
        array = self.arrays.new([[_request(work, case) for group in job for case in group] for job in jobs])
        tasks = [
            Task(
                Plan(job, work.study.plan.beside_baselines(chain(*job))), suite, self.run, work.node, array / str(index)
            )
            for index, job in enumerate(jobs)
        ]
        try:
            return slurm.submit(array.name, node, array / "logs", run_task, tasks)
        except InputError:
            shutil.rmtree(array)
            raise

    def wait(self, progress: Callable[[float], None]) -> list[str]:
        """Wait for the jobs. Returns what is known of each job that ended early, and the causes that records omit."""
        pause, failures = _FIRST_POLL_S, 0
        while True:
            try:
                self.arrays.collect()
            except InputError:
                # A busy controller times out now and then.
                if (failures := failures + 1) >= _FAILED_POLLS:
                    raise
            else:
                failures = 0
                if not self.arrays.running:
                    for work in self.work.values():
                        work.finish()
                    return [*self.arrays.stopped, *dict.fromkeys(self.arrays.full_messages)]
            progress(len(self.records()) / self.total)
            time.sleep(pause)
            pause = min(_LAST_POLL_S, 1.1 * pause)

    def records(self) -> list[Record]:
        return [record for work in self.work.values() for record in work.saved().values()]

    def job_names(self) -> list[str]:
        return sorted({task.parent.name for task in self.arrays.running})
