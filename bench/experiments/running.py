"""Experiments as records."""

from collections.abc import Sequence
from functools import partial

import torch

from framecost.bench.experiments import brief_event, position, reversal, squares
from framecost.bench.experiments.networks import score_network
from framecost.bench.host.machine import describe_machine
from framecost.bench.records.case import Case
from framecost.bench.records.privacy import without_paths
from framecost.bench.records.record import Record, Run
from framecost.bench.runs.recording import make_record
from framecost.bench.runs.table import StageProgress, measure_table
from framecost.bench.timing.rounds import EFFORTS
from framecost.bench.workers.pool import Pool
from framecost.bench.workers.worker import CaseFailure, Limits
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
    about = {"frames": frames, "size": squares.SIZE, "machine": describe_machine("cpu")}
    about["run"] = without_paths(run.model_dump())
    return [Record.model_validate(about | {"model": score.name, "score": score}) for score in scores]


def network_records(
    cases: Sequence[Case], seed: int, run: Run, limits: Limits, progress: StageProgress
) -> list[Record]:
    if any(case.frames < 2 for case in cases):
        raise InputError("A clip of one frame is its own reversal. Use --frames 2 or more.")
    rows = measure_table(dict.fromkeys(cases), EFFORTS[run.effort], limits, progress, probe=False)
    healthy = [case for case in cases if "status" not in rows[case]]
    with Pool(limits, []) as pool:
        for case, outcome in pool.map(
            partial(score_network, seed=seed), healthy, partial(progress, "Showing the task")
        ):
            rows[case] |= outcome.fields() if isinstance(outcome, CaseFailure) else outcome
    return [make_record(case, row, run) for case, row in rows.items()]
