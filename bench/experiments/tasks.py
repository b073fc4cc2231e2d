"""The study of `framecost experiment tasks`: count what each block costs, and train it on every task."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean

import torch

from framecost.bench.counting.cases import counts_of
from framecost.bench.experiments.task_clips import FRAMES
from framecost.bench.experiments.training import require_trainable, tiny_network, train
from framecost.bench.host.machine import on_one_thread
from framecost.bench.host.user_code import blaming
from framecost.bench.planning.plan import Plan, table_cases, with_baselines
from framecost.bench.planning.suite import Suite
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Counts, Scored, TaskScore
from framecost.bench.records.record import Run
from framecost.bench.records.tasks import CONTROLS
from framecost.bench.runs.stages import Count, Untimed
from framecost.bench.runs.study import Study
from framecost.errors import InputError

# The seeds, and the most steps of training.
_EFFORTS = {"quick": (2, 450), "normal": (5, 900), "careful": (8, 2700)}
_OURS = ["pool-avg", "conv1d", "conv1d-symmetric", "conv3d", "shift", "lstm"]
_ON_REQUEST = ["pool-max", "conv2plus1d"]
_ATTENTION = [
    "attention (no position)=features:framecost.models.parts.frame_attention:WithoutPosition",
    "attention (position)=features:framecost.models.parts.frame_attention:WithPosition",
]


def _cases(suite: Suite, warn: Callable[[str], None]) -> list[Case]:
    """Plan the named models and then ours, which keep their defaults. Naming one of ours leaves only the controls."""
    fixed = {"frames": FRAMES, "device": "cpu", "threads": 1}
    named = table_cases(suite.but(**fixed), (), warn) if suite.model_names() else []
    for case in named:
        if case.model not in _OURS + _ON_REQUEST and not case.is_block():
            raise InputError(
                f"{case.model} has a network of its own, and the tasks put a block into theirs. Choose from "
                f"{', '.join(_OURS + _ON_REQUEST)}, or give --temporal FILE.py:BLOCK. Attention runs when none of "
                "ours is named, and `framecost experiment reversal MODEL` takes whole networks."
            )
    ours = {"models": [model for models, _ in CONTROLS.values() for model in models]}
    if all(case.is_block() for case in named):
        ours = {"models": _OURS + suite.labels.take(_ATTENTION), "layout": ["BTC"]}
    return list(dict.fromkeys(named + table_cases(Suite.model_validate(ours | fixed), (), warn)))


def _count_if_trainable(case: Case, width: int) -> Counts:
    if case.is_block() or case.options:
        require_trainable(case, width)
    return counts_of(case, identify=True)


def _score(case: Case, task: str, width: int, seeds: Sequence[int], most_steps: int) -> TaskScore:
    accuracies, steps, responds = zip(
        *(train(tiny_network(case, width, seed), task, seed, most_steps) for seed in seeds), strict=True
    )
    score = TaskScore(seeds=list(seeds), width=width, steps=list(steps), responds=any(responds))
    if None in accuracies:
        return score.but(withheld=f"On {task}, the outputs of {case.model} stopped being finite. Normalise them.")
    return score.but(accuracy=fmean(accuracies), accuracies=list(accuracies))


def _scores(case: Case, width: int, seeds: Sequence[int], most_steps: int) -> Scored:
    # The gradients of a solved task become so small that they would slow the processor down.
    torch.set_flush_denormal(True)
    with on_one_thread(), blaming(f"{case.model} failed in training"):
        return Scored(tasks={task: _score(case, task, width, seeds, most_steps) for task in CONTROLS})


def tasks_study(suite: Suite, seed: int, width: int, run: Run, warn: Callable[[str], None]) -> Study:
    cases, (seeds, most_steps) = _cases(suite, warn), _EFFORTS[suite.effort]
    job = partial(_scores, width=width, seeds=range(seed, seed + seeds), most_steps=most_steps)
    stages = [
        Count(job=partial(_count_if_trainable, width=width)),
        Untimed("tasks", "Training", job, ends_command=lambda *_: False),
    ]
    plan = Plan([cases], with_baselines(cases, None))
    return Study(plan, stages, run, suite.limits(), f"{suite.effort} {seed} {width}")
