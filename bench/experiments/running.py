"""Experiments as records."""

from collections.abc import Sequence
from functools import partial

import torch

from framecost.bench.experiments import brief_event, position, reversal, squares
from framecost.bench.experiments.networks import score_network
from framecost.bench.host.machine import describe_machine
from framecost.bench.planning.plan import Plan
from framecost.bench.records.case import Case
from framecost.bench.records.record import Record, Run
from framecost.bench.runs.pipeline import Study
from framecost.bench.runs.stages import table_stages
from framecost.bench.runs.untimed import Untimed
from framecost.bench.workers.worker import Limits
from framecost.errors import InputError

_ARTICLE = {
    "reversal": (reversal.reversal, reversal.FRAMES),
    "sampling": (brief_event.brief_event, brief_event.FRAMES),
    "position": (position.position, reversal.FRAMES),
}


def article_records(name: str, seed: int, run: Run) -> list[Record]:
    experiment, frames = _ARTICLE[name]
    # The order of a sum depends on the threads, and a seed should give the same figures on any number of cores.
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        scores = experiment(seed)
    finally:
        torch.set_num_threads(before)
    blank = Record(model=name, frames=frames, size=squares.SIZE, machine=describe_machine("cpu"), run=run)
    return [blank.but(model=score.name, score=score).shareable() for score in scores]


def networks_study(cases: Sequence[Case], seed: int, run: Run, limits: Limits) -> Study:
    """Time whole networks as a table does, and then show them the reversal task."""
    if any(case.frames < 2 for case in cases):
        raise InputError("A clip of one frame is its own reversal. Use --frames 2 or more.")
    score = Untimed("score", "Showing the task", partial(score_network, seed=seed), refuses=lambda *_: False)
    return Study(
        Plan.alone(cases), [*table_stages(run.effort, claims=False), score], run, limits, [f"{run.effort} {seed}"]
    )
