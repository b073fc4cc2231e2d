"""What runs on a node: a small sweep of its own, into a folder of its own."""

import signal
import sys
from dataclasses import dataclass
from pathlib import Path

from framecost.bench.host.devices import resolve_device
from framecost.bench.planning.plan import Plan, first_request, named_variants
from framecost.bench.planning.resolve import resolve
from framecost.bench.planning.suite import Suite
from framecost.bench.records.journal import Journal
from framecost.bench.records.record import Run
from framecost.bench.runs.pipeline import Pipeline
from framecost.bench.runs.resume import NodeKind
from framecost.bench.runs.studies import sweep_study
from framecost.bench.workers.worker import start_server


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
    resolve(models, first_request(suite), suite.limits(), named_variants(suite))
    task.folder.mkdir(exist_ok=True)
    study = sweep_study(task.plan, suite, task.run)
    # The folder holds records already if Slurm has requeued the job.
    work = study.worklist(Journal(task.folder, print), task.node)
    work.clear_the_way()
    Pipeline(study, work).run()
    work.journal.keep_drafts([])
