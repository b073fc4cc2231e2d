"""What runs on a node: a small sweep of its own, into a folder of its own."""

import signal
from dataclasses import dataclass
from pathlib import Path

from framecost.bench.host.machine import resolve_device
from framecost.bench.planning.cases import first_request, named_variants
from framecost.bench.planning.resolve import resolve
from framecost.bench.planning.suite import Suite
from framecost.bench.records.case import Case
from framecost.bench.records.journal import Journal
from framecost.bench.records.record import Run
from framecost.bench.runs.pipeline import Sweep
from framecost.bench.runs.resume import Place, Worklist
from framecost.bench.workers.worker import start_server


@dataclass(frozen=True)
class Task:
    """`baselines` may hold cases that are done already, and are timed again only to be compared with."""

    groups: list[list[Case]]
    baselines: dict[Case, Case | None]
    suite: Suite
    run: Run
    place: Place
    folder: Path


def run_task(task: Task) -> None:
    # submitit would sit out a cancellation, and requeue on the other signal.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    suite, models = task.suite, list(dict.fromkeys(case.model for case in task.baselines))
    start_server([*models, *(suite.backbone or [])])
    for device in {case.device for case in task.baselines}:
        resolve_device(device)
    resolve(models, first_request(suite), suite.limits(), named_variants(suite))
    task.folder.mkdir(exist_ok=True)
    # It holds records already if Slurm has requeued the job.
    journal = Journal(task.folder, print)
    work = Worklist(task.baselines, journal.records, suite.manner(), task.place)
    work.todo &= {case for group in task.groups for case in group}
    work.set_aside_outdated(journal, print)
    Sweep(work, journal, task.run, suite.limits()).measure(task.groups)
