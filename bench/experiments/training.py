"""Put a temporal block into a tiny ResNet or ViT, and train that network on one synthetic task of two classes.

A temporal block is a layer that mixes frames. The clips show a square. The "memory" task asks whether two flashes of it
have the same colour, and a "gap" is the number of dark frames between them. A network bridges a gap if its accuracy
there is at least SOLVED. A gap is "in reach" if the output depends at all on what the task varies, rightly or wrongly.
"""

import re
import warnings
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from framecost.bench.experiments.task_clips import FRAMES, SIZE, draw
from framecost.bench.host.user_code import as_input_error
from framecost.bench.records.case import Case
from framecost.bench.records.tasks import LONGEST_GAP, SOLVED
from framecost.bench.workload.build import build
from framecost.errors import InputError
from framecost.models.backbones.catalog import TINY
from framecost.models.parts.timesformer import TimeSformer

_TRAINING_BATCH = 16
_VALIDATION_CLIPS = 128
_TEST_CLIPS = 512
_STEPS_BETWEEN_VALIDATIONS = 25
# Parameters whose names match are the layers' weights and biases. The others, such as position embeddings and gates,
# often start near zero. They would grow too slowly at the weights' learning rate, so they get a higher one.
_WEIGHT_OR_BIAS = re.compile("weight|bias")
_WEIGHT_LEARNING_RATE = 3e-3
_OTHER_LEARNING_RATE = 3e-2
# A clip's margin is the logit of its true class less that of the other class. A task counts as solved once every
# validation clip has more than this margin.
_SOLVED_MARGIN = 1
# The memory task moves on to a longer gap once the accuracy is above this.
_LEARNT = 0.97
# Weights that start at zero can hide a block's reach. After this many steps they have moved.
_STEPS_TO_RESPOND = 150
# float32's rounding changes a sum of margins by less than this share of the largest margin.
_ROUNDING_SHARE = 1e-4
# If a block fails at the requested width, these widths are tried, to suggest one that works.
_OTHER_WIDTHS = (48, 64, 96, 128)
# The channels of a ResNet-18's first residual blocks.
_RESNET18_WIDTH = 64


class Trained(NamedTuple):
    """The result of training with one seed."""

    # None if the network's outputs stopped being finite.
    accuracy: float | None
    # The training steps that were taken, which are fewer than allowed if training stopped early.
    steps: int
    # Whether the network's output depends at all on what the task varies, such as the order of the frames.
    responds: bool
    # On the memory task, the most dark frames that the network bridges. None if it bridges no gap.
    longest_gap: int | None = None
    # On that task, the longest gap that was tried and at which the output responds. None if there is no such gap.
    gap_in_reach: int | None = None


def tiny_network(case: Case, width: int, seed: int) -> nn.Module:
    """Build the case's model on a tiny ResNet or ViT with `width` channels."""
    network = build(case.but(backbone=f"{TINY}{width}", size=SIZE, classes=2), seed).module
    # A TimeSformer is a ViT for clips.
    if isinstance(network, TimeSformer):
        # The last norm follows the average over the frames. It is not linear, and so could compare two flashes at any
        # distance without a temporal block.
        network.register_module("norm", nn.Identity())
        # Divided attention attends over time and over space in turn. Its embedding of time starts small, and would take
        # longer to grow than the tasks train for.
        if network.attention == "divided" and network.time_embed is not None:
            nn.init.normal_(network.time_embed)
    return network


def _margins(network: nn.Module, clips: Tensor) -> Tensor:
    """Run (class, member, group, 3, T, H, W) clips, and return their margins as (class, member, group).

    A group is a set of clips that differ only in what the task varies. `member` numbers a group's clips of one class.
    """
    # The clips are shuffled, so that a block cannot tell a clip's class from its place in the batch.
    order = torch.randperm(clips.shape[:3].numel())
    shuffled = clips.flatten(0, 2)[order]
    logits = torch.cat([network(batch) for batch in shuffled.split(_VALIDATION_CLIPS)])
    lead_of_class_1 = (logits[:, 1] - logits[:, 0])[order.argsort()].view(clips.shape[:3])
    # The tiny term gives a tie to class 0, so that a constant answer is right half the time.
    return torch.stack([torch.finfo().tiny - lead_of_class_1[0], lead_of_class_1[1]])


def _responds(margins: Tensor) -> bool:
    """Whether the network gives different outputs within some group of clips.

    If it gives the same output for all clips of a group, the margins of the two classes cancel, apart from rounding.
    """
    largest_group_sum = margins.sum((0, 1)).abs().max()
    return bool(largest_group_sum > _ROUNDING_SHARE * margins.abs().max().clamp(min=1))


def _optimiser(network: nn.Module) -> torch.optim.Adam:
    weights = [parameter for name, parameter in network.named_parameters() if _WEIGHT_OR_BIAS.search(name)]
    others = [parameter for name, parameter in network.named_parameters() if not _WEIGHT_OR_BIAS.search(name)]
    groups = [{"params": weights, "lr": _WEIGHT_LEARNING_RATE}, {"params": others, "lr": _OTHER_LEARNING_RATE}]
    return torch.optim.Adam(groups, betas=(0.9, 0.99), foreach=True)


def _accuracy(margins: Tensor) -> float:
    return float((margins > 0).double().mean())


@torch.no_grad()
def _test(network: nn.Module, task: str, clips: int, gap: int, random: torch.Generator) -> Tensor:
    """Return the margins on new clips."""
    network.eval()
    return _margins(network, draw(task, clips, random, gap=gap))


def _gap_to_learn(
    network: nn.Module, task: str, gap: int, step: int, gaps_in_reach: set[int], random: torch.Generator
) -> int | None:
    """Find the shortest gap from `gap` on that is left to learn, or None if training has nothing more to gain.

    A gap is passed over if the network has learnt it, or if its output has never responded to what the task varies.
    The gaps at which it responds are added to `gaps_in_reach`.
    """
    for candidate in range(gap, LONGEST_GAP + 1):
        margins = _test(network, task, _VALIDATION_CLIPS, candidate, random)
        if _responds(margins):
            gaps_in_reach.add(candidate)
        # Training ends once the longest gap is learnt, so that gap has the stricter test.
        is_learnt = margins.min() > _SOLVED_MARGIN if candidate == LONGEST_GAP else _accuracy(margins) > _LEARNT
        is_out_of_reach = step >= _STEPS_TO_RESPOND and candidate not in gaps_in_reach
        if not (is_learnt or is_out_of_reach):
            return candidate
    return None


def _longest_gap(network: nn.Module, random: torch.Generator) -> int | None:
    """Find the longest gap at which the network solves the memory task, and does at every shorter gap too."""
    longest = None
    for gap in range(LONGEST_GAP + 1):
        if _accuracy(_test(network, "memory", _VALIDATION_CLIPS, gap, random)) < SOLVED:
            break
        longest = gap
    return longest


def train(network: nn.Module, task: str, seed: int, most_steps: int) -> Trained:
    """Train on new clips at every step until the task is solved, and then test on clips that were never seen.

    The memory task starts with no gap between its flashes, and the gap grows whenever the network has learnt it.
    The other tasks have no gap, and are trained like memory at its longest.
    """
    random = torch.Generator().manual_seed(seed)
    optimiser = _optimiser(network)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, most_steps)
    gap = 0 if task == "memory" else LONGEST_GAP
    # Training may first flatten the output, so the response of the random weights counts too.
    gaps_in_reach = {gap} if _responds(_test(network, task, _VALIDATION_CLIPS, gap, random)) else set()
    # Training gives up at this step, unless it has moved on to a longer gap by then.
    last_step = most_steps
    for step in range(1, most_steps + 1):
        network.train()
        # Every second batch has shorter gaps too, so that the network does not forget them.
        batch = draw(task, _TRAINING_BATCH, random, gap=gap, or_shorter=step % 2 == 0)
        # With two classes, softplus(-margin) is the cross-entropy.
        loss = nn.functional.softplus(-_margins(network, batch)).mean()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), max_norm=1)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        if step % _STEPS_BETWEEN_VALIDATIONS == 0:
            next_gap = _gap_to_learn(network, task, gap, step, gaps_in_reach, random)
            if next_gap is None or (next_gap == gap and step >= last_step):
                break
            if next_gap > gap:
                # A longer gap is the same task again, so it gets only a third of the steps.
                last_step = step + most_steps // 3
                gap = next_gap
    margins = _test(network, task, _TEST_CLIPS, LONGEST_GAP, random)
    accuracy = _accuracy(margins) if margins.isfinite().all() else None
    responds = LONGEST_GAP in gaps_in_reach or _responds(margins)
    if task != "memory":
        return Trained(accuracy, step, responds)
    return Trained(accuracy, step, responds, _longest_gap(network, random), max(gaps_in_reach, default=None))


def _mixes_clips(network: nn.Module) -> bool:
    """Whether the network's output for one clip changes with the other clips of its batch."""
    clips = torch.randn(3, 3, FRAMES, SIZE, SIZE)
    outputs = []
    # Clip 1 is in the middle of both batches.
    for batch in ([0, 1, 0], [2, 1, 2]):
        torch.manual_seed(0)
        outputs.append(network(clips[batch])[1])
    return not torch.allclose(outputs[0], outputs[1], atol=1e-6)


def _try_training(case: Case, width: int) -> None:
    """Build the network and train it for two steps. Raises InputError if anything is wrong with it."""
    failed = f"{case.model} cannot be trained on {FRAMES} frames of {width} channels"
    with as_input_error(failed, "Check --layout, and give the block a `frames` argument if it needs their number."):
        with warnings.catch_warnings(action="ignore"):
            network = tiny_network(case, width, seed=0)
        if any(parameter.numel() == 0 for parameter in network.parameters()):
            raise InputError(f"{failed}, which leave one of its layers with none. Divide the channels by less.")
        # Any task would do for this check. "order" asks which of two flashes came first.
        if train(network, "order", seed=0, most_steps=2).accuracy is None:
            raise InputError(f"{failed}: its outputs or gradients are not finite. Check its roots, logs and divisions.")
        mixes_clips = _mixes_clips(network)
    if mixes_clips:
        raise InputError(f"{case.model} mixes the clips of a batch. Check --layout, and any batch_first argument.")


def _working_width(case: Case) -> int | None:
    """Find the first of _OTHER_WIDTHS at which the block can be trained."""
    for width in _OTHER_WIDTHS:
        # The prefix "residual:" puts a block into every residual branch, and its macs are counted inside a ResNet-18. A
        # block that needs more channels than that network starts with could not be counted, so no such width is named.
        if width > _RESNET18_WIDTH and case.model.startswith("residual:"):
            continue
        with suppress(InputError):
            _try_training(case, width)
            return width
    return None


def require_trainable(case: Case, width: int) -> None:
    """Refuse a block that cannot be trained, before any long work. If it only needs another width, name one."""
    try:
        _try_training(case, width)
    except InputError as error:
        other = _working_width(case)
        if other is None:
            raise
        cause = f"{case.model} does not work with the tasks' {width} channels, and does with {other}."
        raise InputError(f"{cause} Add --width {other}.") from error
