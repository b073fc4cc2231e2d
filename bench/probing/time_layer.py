"""Find the last place where a model has a time axis, by watching it on clips that differ."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from framecost.bench.probing.prober import Operand, Prober, Tap
from framecost.bench.workload.call import tensors_in

# With fewer elements to a step, one that did not change may only have been clipped by a ReLU.
_FEWEST_ELEMENTS = 8


def _watch(prober: Prober, clip: Tensor, keep: Callable[[Tensor], Any]) -> dict[str, list[Any]]:
    """Run the model, and apply `keep` to the first output of each layer's calls. Layers come in the order they end."""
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


def _time_axis(shape: torch.Size, on_longer: torch.Size, frames: int) -> int | None:
    """Find the one axis that grew. An axis of tokens may hold the frames in any order, and is left to be inferred."""
    grown = [axis for axis, (length, longer) in enumerate(zip(shape, on_longer, strict=False)) if length != longer]
    return grown[0] if len(grown) == 1 and shape[grown[0]] <= frames else None


def _last_layer(prober: Prober, longer: Prober | None) -> Tap | None:
    """Find the last layer whose shape, or number of calls, differs on a `longer` clip.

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
                return Tap(name, axes=(0,))
        elif not longer:
            if _keeps_time(output, others[1], prober.frames):
                return Tap(name or None)
        elif len(other := shapes.get(name, [output.shape])[0]) == output.dim() and other != output.shape:
            return Tap(name or None, axes=(_time_axis(output.shape, other, prober.frames),))
    return None


def _operators(prober: Prober) -> list[tuple[str, list[torch.Size], list[torch.Size]]]:
    """Each operator of a call, with its operands' and its results' shapes."""
    seen = []

    def note(name: str, operands: list[Tensor], results: list[Tensor]) -> None:
        shapes = [[torch.Size() if t.is_nested else t.shape for t in tensors] for tensors in (operands, results)]
        seen.append((name, shapes[0], shapes[1]))

    with prober.mode.listening(note):
        prober.observe(prober.clip)
    return seen


def _pooled(prober: Prober, longer: Prober) -> dict[Operand, int | None]:
    """The tensors that lose their time axis, each with that axis: they grow with the clip, and their result does not.

    The two calls are matched from their ends, as far as they run the same operators.
    """
    found, later_calls = {}, Counter[str]()
    for own, other in zip(reversed(_operators(prober)), reversed(_operators(longer)), strict=False):
        (name, operands, results), (other_name, other_operands, other_results) = own, other
        if name != other_name or len(operands) != len(other_operands):
            break
        for position, (shape, grown) in enumerate(zip(operands, other_operands, strict=True)):
            if results and results == other_results and shape != grown:
                found[Operand(name, later_calls[name], position)] = _time_axis(shape, grown, prober.frames)
        later_calls[name] += 1
    return found


def last_with_time(prober: Prober, longer: Prober | None) -> Tap:
    """Tap the last layer with a time axis, and any tensor that another branch or a plain function pools over time."""
    layer = _last_layer(prober, longer)
    if longer is None or (layer and layer.layer is None) or not (pooled := _pooled(prober, longer)):
        return layer or Tap()
    layer = layer or Tap()
    both = Tap(layer.layer, tuple(pooled), (*pooled.values(), *layer.axes))
    plain = prober.observe(prober.clip, tap=both)[1]
    changed = prober.observe(prober.disturbed(range(prober.frames)), tap=both)[1]
    # Weights and masks may grow with the clip too.
    kept = [
        (operand, axis)
        for (operand, axis), a, b in zip(pooled.items(), plain, changed, strict=False)
        if a.is_floating_point() and not torch.equal(a, b)
        if not any(a.numel() == own.numel() and torch.equal(a.flatten(), own.flatten()) for own in plain[len(pooled) :])
    ]
    return Tap(layer.layer, tuple(operand for operand, _ in kept), (*(axis for _, axis in kept), *layer.axes))
