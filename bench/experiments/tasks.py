"""The study of `framecost experiment tasks`: count what each temporal block costs, and train it on every task.

A temporal block is a layer that works along time. It is put into a tiny ResNet, which is trained on synthetic clips of
a square. The tasks ask for the square's direction, its speed, the order of two flashes, and whether two flashes far
apart have the same colour.
"""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean

import torch

from framecost.bench.counting.cases import counts_of
from framecost.bench.experiments.task_clips import FRAMES
from framecost.bench.experiments.training import require_trainable, tiny_network, train
from framecost.bench.host.machine import on_one_thread
from framecost.bench.host.user_code import as_input_error
from framecost.bench.planning.plan import Plan, table_cases, with_baselines
from framecost.bench.planning.suite import Suite
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Counts, Scored, TaskScore
from framecost.bench.records.record import Run
from framecost.bench.records.tasks import CONTROLS
from framecost.bench.runs.stages import Count, Untimed
from framecost.bench.runs.study import Study
from framecost.errors import InputError

# For each value of --effort: the number of seeds, and the most training steps for each seed.
_EFFORTS = {"quick": (2, 450), "normal": (5, 900), "careful": (8, 2700)}
# framecost's approaches that the tasks can train: those that run by default, and those that run only if named.
_DEFAULT_APPROACHES = ["pool-avg", "conv1d", "conv1d-symmetric", "conv3d", "shift", "lstm"]
_OPTIONAL_APPROACHES = ["pool-max", "conv2plus1d"]
# Two attention blocks also run by default. They are written as on the command line: LABEL=features:MODULE:CLASS.
# The prefix `features:` puts the block after the backbone, where it gets each frame's features.
_ATTENTION_BLOCKS = [
    "attention (no position)=features:framecost.models.parts.frame_attention:WithoutPosition",
    "attention (position)=features:framecost.models.parts.frame_attention:WithPosition",
]


def _cases(suite: Suite, warn: Callable[[str], None]) -> list[Case]:
    """List the cases to train: the user's models, and then framecost's approaches with their default options.

    If the user has named one of those approaches, only the controls are added. Here a control is not the glossary's
    timing control, but a model that must fail a task, and so shows that the task has no shortcut.
    """
    fixed_axes = {"frames": FRAMES, "device": "cpu", "threads": 1}
    named = table_cases(suite.but(**fixed_axes), (), warn) if suite.models_and_blocks() else []
    approaches = _DEFAULT_APPROACHES + _OPTIONAL_APPROACHES
    for case in named:
        if case.model not in approaches and not case.is_block():
            raise InputError(
                f"{case.model} has a network of its own, and the tasks put a block into theirs. Choose from "
                f"{', '.join(approaches)}, or give --temporal FILE.py:BLOCK. Attention runs when none of "
                "ours is named, and `framecost experiment reversal MODEL` takes whole networks."
            )
    # `is_block` is true for a temporal block of the user's, and false for one of framecost's approaches.
    if all(case.is_block() for case in named):
        # `labels.take` notes each LABEL, and returns the models without it. BTC is (batch, time, channels).
        added = {"models": _DEFAULT_APPROACHES + suite.labels.take(_ATTENTION_BLOCKS), "layout": ["BTC"]}
    else:
        # CONTROLS maps each task to its controls, and to the highest accuracy that they may reach.
        added = {"models": [model for controls, _ in CONTROLS.values() for model in controls]}
    added_cases = table_cases(Suite.model_validate(added | fixed_axes), (), warn)
    return list(dict.fromkeys(named + added_cases))


def _count_if_trainable(case: Case, width: int) -> Counts:
    """Count the case. If the user wrote its block or set its options, first check that it can be trained."""
    if case.is_block() or case.options:
        require_trainable(case, width)
    # `identify` adds a digest of the user's model to the counts.
    return counts_of(case, identify=True)


def _score_task(case: Case, task: str, width: int, seeds: Sequence[int], most_steps: int) -> TaskScore:
    """Train a new network of `width` channels for each seed, and average their accuracies."""
    results = [train(tiny_network(case, width, seed), task, seed, most_steps) for seed in seeds]
    score = TaskScore(
        seeds=list(seeds),
        width=width,
        steps=[result.steps for result in results],
        # A network responds if its output depends at all on what the task varies.
        responds=any(result.responds for result in results),
    )
    accuracies = [result.accuracy for result in results if result.accuracy is not None]
    if len(accuracies) < len(results):
        return score.but(withheld=f"On {task}, the outputs of {case.model} stopped being finite. Normalise them.")
    return score.but(accuracy=fmean(accuracies), accuracies=accuracies)


def _score_all_tasks(case: Case, width: int, seeds: Sequence[int], most_steps: int) -> Scored:
    # Once a task is solved, gradients shrink to denormal floats, with which a CPU computes slowly. Flush those to zero.
    torch.set_flush_denormal(True)
    with on_one_thread(), as_input_error(f"{case.model} failed in training"):
        # CONTROLS has a key for every task.
        return Scored(tasks={task: _score_task(case, task, width, seeds, most_steps) for task in CONTROLS})


def tasks_study(suite: Suite, seed: int, width: int, run: Run, warn: Callable[[str], None]) -> Study:
    """Make the study. `seed` is the first of its seeds, and `width` the channels of the network that is trained."""
    cases = _cases(suite, warn)
    seed_count, most_steps = _EFFORTS[suite.effort]
    job = partial(_score_all_tasks, width=width, seeds=range(seed, seed + seed_count), most_steps=most_steps)
    stages = [
        Count(job=partial(_count_if_trainable, width=width)),
        # The arguments are the stage's name, its title in the progress bar, and its job. A block that fails in training
        # fails only its own row.
        Untimed("tasks", "Training", job, ends_command=lambda *_: False),
    ]
    # All cases form one group, and each has its default baseline.
    plan = Plan([cases], with_baselines(cases, None))
    return Study(plan, stages, run, suite.limits(), settings=f"{suite.effort} {seed} {width}")
