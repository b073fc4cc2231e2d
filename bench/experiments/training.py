"""Put a temporal block into the tiny backbone, and train that network on one task."""

import re
import warnings
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from framecost.bench.experiments.task_clips import FRAMES, SIZE, draw
from framecost.bench.host.user_code import blaming
from framecost.bench.records.case import Case
from framecost.bench.workload.build import build
from framecost.errors import InputError
from framecost.models.backbones.catalog import TINY
from framecost.models.backbones.resnet import BlockGroup

_BATCH, _CHECKED_CLIPS, _TESTED_CLIPS, _CHECK_EVERY = 16, 128, 512, 25
_WEIGHT_RATE, _OTHER_RATE = 3e-3, 3e-2
_IN_A_LAYER = re.compile("weight|bias")
# In logits: the margin at which training stops, and the difference that float32's rounding stays below.
_CLEAR_MARGIN, _ROUNDING = 1, 1e-4
_OTHER_WIDTHS = (48, 64, 96, 128)


class Trained(NamedTuple):
    """The result of one seed. The accuracy is None if the network's outputs stopped being finite."""

    accuracy: float | None
    steps: int
    responds: bool


def tiny_network(case: Case, width: int, seed: int) -> nn.Module:
    """Build the case's model on the tiny backbone. What goes before a ViT's blocks goes before its residual ones."""
    before_blocks = case.model.startswith("blocks:")
    model = case.model.replace("blocks:", "residual:", 1) if before_blocks else case.model
    network = build(case.but(model=model, backbone=f"{TINY}{width}", size=SIZE, classes=2), seed).module
    for group in [each for each in network.modules() if before_blocks and isinstance(each, BlockGroup)]:
        for position, block in enumerate(list(group)):
            group.insert(2 * position, block.get_submodule("temporal"))
            block.register_module("temporal", None)
    return network


def _margins(network: nn.Module, clips: Tensor) -> Tensor:
    """Say by how much each clip's own class leads the other. Shuffling keeps a clip's place from telling its class."""
    order = torch.randperm(clips.shape[:3].numel())
    logits = torch.cat([network(part) for part in clips.flatten(0, 2)[order].split(_CHECKED_CLIPS)])
    first, second = (logits[:, 1] - logits[:, 0])[order.argsort()].view(clips.shape[:3])
    # A tie goes to the first class, so that a constant answer is right half the time.
    return torch.stack([torch.finfo().tiny - first, second])


def train(network: nn.Module, task: str, seed: int, most_steps: int) -> Trained:
    """Train on new clips at every step until the task is solved, and then test on clips that were never seen."""
    random, responds = torch.Generator().manual_seed(seed), False
    tested, checked = draw(task, _TESTED_CLIPS, random), draw(task, _CHECKED_CLIPS, random)
    # Position embeddings and gates often start near zero, and would grow too slowly at the weights' rate.
    usual = [each for name, each in network.named_parameters() if _IN_A_LAYER.search(name)]
    others = [each for name, each in network.named_parameters() if not _IN_A_LAYER.search(name)]
    groups = [{"params": usual, "lr": _WEIGHT_RATE}, {"params": others, "lr": _OTHER_RATE}]
    optimiser = torch.optim.Adam(groups, betas=(0.9, 0.99), foreach=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, most_steps)
    for step in range(1, most_steps + 1):
        network.train()
        # Short gaps teach a recurrence what to keep, which it is slow to find from long ones alone.
        loss = nn.functional.softplus(-_margins(network, draw(task, _BATCH, random, easy=step % 2 == 0))).mean()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        network.eval()
        if step % _CHECK_EVERY == 0:
            with torch.no_grad():
                margins = _margins(network, checked)
            # A group's margins cancel exactly in a network that is blind to what the task varies.
            responds |= bool(margins.sum((0, 1)).abs().max() > _ROUNDING * margins.abs().max().clamp(min=1))
            if margins.min() > _CLEAR_MARGIN or (not responds and 3 * step >= most_steps):
                break
    with torch.no_grad():
        margins = _margins(network, tested)
    return Trained(float((margins > 0).double().mean()) if margins.isfinite().all() else None, step, responds)


def _try_training(case: Case, width: int) -> None:
    failed = f"{case.model} cannot be trained on {FRAMES} frames of {width} channels"
    with blaming(failed, "Check --layout, and give the block a `frames` argument if it needs their number."):
        with warnings.catch_warnings(action="ignore"):
            network = tiny_network(case, width, 0)
        if any(parameter.numel() == 0 for parameter in network.parameters()):
            raise InputError(f"{failed}, which leave one of its layers with none. Divide the channels by less.")
        if train(network, "order", 0, most_steps=2).accuracy is None:
            raise InputError(f"{failed}: its outputs or gradients are not finite. Check its roots, logs and divisions.")
        clips, answers = torch.randn(3, 3, FRAMES, SIZE, SIZE), []
        for batch in ([0, 1, 0], [2, 1, 2]):
            torch.manual_seed(0)
            answers.append(network(clips[batch])[1])
    if not torch.allclose(answers[0], answers[1], atol=1e-6):
        raise InputError(f"{case.model} mixes the clips of a batch. Check --layout, and any batch_first argument.")


def require_trainable(case: Case, width: int) -> None:
    """Refuse a block that cannot be trained, before any long work. If it only needs another width, name one."""
    try:
        _try_training(case, width)
    except InputError as error:
        # Its cost is counted in a ResNet-18, whose first blocks have 64 channels.
        for other in (each for each in _OTHER_WIDTHS if each <= 64 or not case.model.startswith("residual:")):
            with suppress(InputError):
                _try_training(case, other)
                break
        else:
            raise
        cause = f"{case.model} does not work with the tasks' {width} channels, and does with {other}."
        raise InputError(f"{cause} Add --width {other}.") from error
