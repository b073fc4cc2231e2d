"""Find a model's last layer with a time axis, by watching every layer on clips that differ."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from framecost.bench.probing.prober import Prober
from framecost.bench.workload.call import tensors_in

# With fewer elements to a step, one that did not change may only have been clipped by a ReLU.
_FEWEST_ELEMENTS = 8


@dataclass(frozen=True)
class TimeLayer:
    """`name` is None for the output. `axis` is None where only the dependence on the frames can tell it."""

    name: str | None = None
    axis: int | None = None


def _watch(prober: Prober, clip: Tensor, keep: Callable[[Tensor], Any]) -> dict[str, list[Any]]:
    """What to `keep` of each layer's first output, for each of its calls. The layer that ends last comes last."""
    names = {id(layer): name for name, layer in prober.module.named_modules()}
    seen: dict[str, list[Any]] = {}

    def note(layer: nn.Module, args: Any, result: Any) -> None:
        first = next(iter(tensors_in(result)), None)
        if id(layer) in names and first is not None and first.is_floating_point() and not first.is_nested:
            seen[names[id(layer)]] = [*seen.pop(names[id(layer)], []), keep(first)]

    with nn.modules.module.register_module_forward_hook(note):
        prober.observe(clip)
    return seen


def _keeps_time(plain: Tensor, changed: Tensor, frames: int) -> bool:
    """Whether an axis is as long as the clip, or has a first step that a change in the last frame does not reach."""
    for axis, length in enumerate(plain.shape):
        moved = (plain != changed).movedim(axis, 0).reshape(length, -1)
        as_long = length == frames < plain.numel() and (plain.dim() > 2 or axis == 0)
        if as_long or (moved.shape[1] >= _FEWEST_ELEMENTS and moved[-1].any() and not moved[0].any()):
            return True
    return False


def last_time_layer(prober: Prober, longer: Prober | None) -> TimeLayer:
    """A layer has a time axis if its shape, or its number of calls, is another on a `longer` clip.

    A model of one length leaves only the layers' values to go by.
    """
    plain = _watch(prober, prober.clip, Tensor.clone)
    changed = _watch(prober, prober.disturbed([prober.frames - 1]), Tensor.clone)
    shapes = _watch(longer, longer.clip, Tensor.size) if longer else {}
    all_changed = _watch(prober, prober.disturbed(range(prober.frames)), Tensor.clone)
    for name, (output, *again) in reversed(plain.items()):
        others = all_changed.get(name, [output])[0], changed.get(name, [output])[0]
        if any(other.shape != output.shape for other in others) or torch.equal(output, others[0]):
            continue
        if again:
            # A layer that is called for each frame has its calls as a time axis. Any other is used in several places.
            for_each_frame = len(shapes.get(name, ())) > 1 + len(again) if longer else 1 + len(again) == prober.frames
            if for_each_frame and all(each.shape == output.shape for each in again):
                return TimeLayer(name, 0)
        elif not longer:
            if _keeps_time(output, others[1], prober.frames):
                return TimeLayer(name or None)
        elif len(other := shapes.get(name, [output.shape])[0]) == output.dim() and other != output.shape:
            (axis, *more) = (axis for axis, length in enumerate(other) if length != output.shape[axis])
            # An axis of tokens may hold the frames in any order.
            is_plain = not more and output.shape[axis] <= prober.frames
            return TimeLayer(name or None, axis if is_plain else None)
    return TimeLayer()
