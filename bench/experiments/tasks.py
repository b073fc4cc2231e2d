"""The study of `framecost experiment tasks`: count what each temporal block costs, and train it on every task.

A temporal block is a layer that works along time. It is put into a tiny ResNet or ViT, which is trained on synthetic
clips of a square. The tasks ask for the square's direction, its speed, the order of two flashes, and whether two
flashes have the same colour. The last gets harder as the gap between the flashes grows.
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
_RESNET_APPROACHES = ["pool-avg", "conv1d", "conv1d-symmetric", "conv3d", "shift", "lstm"]
_OPTIONAL_RESNET_APPROACHES = ["pool-max", "conv2plus1d"]
_VIT_APPROACHES = ["attention-space", "adapter", "attention-causal", "attention-divided"]
_OPTIONAL_VIT_APPROACHES = [
    *("attention-joint", "attention-no-position", "attention-window", "attention-linear", "attention-factorised"),
    *("attention-tile", "attention-radial", "attention-chunk-causal", "state-space"),
]
# Two attention blocks run on the ResNet too. They are written as on the command line: LABEL=features:MODULE:CLASS.
# The prefix `features:` puts the block after the backbone, where it gets each frame's features.
_ATTENTION_BLOCKS = [
    "attention (no position)=features:framecost.models.parts.frame_attention:WithoutPosition",
    "attention (position)=features:framecost.models.parts.frame_attention:WithPosition",
]


def _is_in_a_vit(case: Case) -> bool:
    # The prefix `blocks:` puts a user's temporal block before each of a ViT's transformer blocks.
    return case.model in _VIT_APPROACHES + _OPTIONAL_VIT_APPROACHES or case.model.startswith("blocks:")


def _models_to_add(named: Sequence[Case], suite: Suite) -> list[str]:
    """Name the approaches that run beside the named cases, on the same backbones. With none named, both backbones run.

    If the user has named one of framecost's approaches, only the controls are added. Here a control is not the
    glossary's timing control, but a model that must fail a task, and so shows that the task has no shortcut.
    """
    models = []
    if not named or not all(map(_is_in_a_vit, named)):
        models += _RESNET_APPROACHES + _ATTENTION_BLOCKS
    if not named or any(map(_is_in_a_vit, named)):
        models += _VIT_APPROACHES
    # `is_block` is true for a temporal block of the user's, and false for one of framecost's approaches.
    if not all(case.is_block() for case in named):
        # CONTROLS maps each task to its controls, and to the highest accuracy that they may reach.
        return [model for model in models if any(model in controls for controls, _ in CONTROLS.values())]
    # `labels.take` notes each LABEL, and returns the models without it.
    return suite.labels.take(models)


def _cases(suite: Suite, warn: Callable[[str], None]) -> list[Case]:
    """List the cases to train: the user's models, and then framecost's approaches with their default options."""
    fixed_axes = {"frames": FRAMES, "device": "cpu", "threads": 1}
    # `table_cases` makes a case for each model that a suite names, and warns of settings that no model uses.
    named = table_cases(suite.but(**fixed_axes), default_backbones=(), warn=warn) if suite.models_and_blocks() else []
    approaches = _RESNET_APPROACHES + _OPTIONAL_RESNET_APPROACHES + _VIT_APPROACHES + _OPTIONAL_VIT_APPROACHES
    for case in named:
        if case.model not in approaches and not case.is_block():
            raise InputError(
                f"{case.model} has a network of its own, and the tasks put a block into theirs. Choose from "
                f"{', '.join(approaches)}, or give --temporal FILE.py:BLOCK. "
                "`framecost experiment reversal MODEL` takes whole networks."
            )
    models = _models_to_add(named, suite)
    # The attention blocks take (batch, time, channels).
    layouts = [f"{model}=BTC" for model in models if model.startswith("features:")]
    added_suite = Suite.model_validate({"models": models, "layout": layouts or None} | fixed_axes)
    added = table_cases(added_suite, default_backbones=(), warn=warn)
    return list(dict.fromkeys(named + added))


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
    # A seed has no accuracy if its network's outputs stopped being finite. `withheld` is the reason for giving none.
    accuracies = [result.accuracy for result in results if result.accuracy is not None]
    if len(accuracies) < len(results):
        return score.but(withheld=f"On {task}, the outputs of {case.model} stopped being finite. Normalise them.")
    if task == "memory":
        # A network's `longest_gap` is the most dark frames between the flashes at which it solves the task. Its
        # `gap_in_reach` is the most at which it responds, whether or not it answers correctly.
        gaps_in_reach = [result.gap_in_reach for result in results if result.gap_in_reach is not None]
        score = score.but(
            longest_gaps=[result.longest_gap for result in results], gap_in_reach=max(gaps_in_reach, default=None)
        )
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
        # A block that fails in training fails only its own row, and does not end the command.
        Untimed(name="tasks", title="Training", job=job, ends_command=lambda *_: False),
    ]
    # All cases form one group, and each has its default baseline.
    plan = Plan(groups=[cases], baselines=with_baselines(cases, chosen=None))
    # `run` describes the command, and the limits are on a worker's time and memory. A stored row is reused only if it
    # has the same `settings`.
    return Study(plan, stages, run, suite.limits(), settings=f"{suite.effort} {seed} {width}")
