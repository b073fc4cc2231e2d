"""Find the last place in a model that has a time axis, by watching the model on clips that differ.

A classifier's output has pooled time away, so a probe must watch a place before that. The result here is a `Tap`,
which names that place. A `Prober` runs the model on a random clip, and on "disturbed" copies with some frames changed.
Its `observe` makes one such run.

A tap is `Tap(layer, operands, axes)`: a layer whose output is watched, tensors that are watched as an operator reads
them, and the time axes of the operands and then of the layer's output. An empty `Tap()` watches only the model's
output. An `Operand` is given by its operator's name, the number of later calls of that operator, and its position among
the operator's tensors.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from framecost.bench.probing.prober import Prober
from framecost.bench.probing.taps import Operand, Tap
from framecost.bench.workload.call import tensors_in

# A step is one position along a time axis. If it has fewer elements than this, a ReLU may have zeroed them all, so an
# unchanged step proves nothing.
_FEWEST_ELEMENTS = 8


class _OperatorCall(NamedTuple):
    name: str
    operand_shapes: list[torch.Size]
    result_shapes: list[torch.Size]


def _layer_outputs(prober: Prober, clip: Tensor, keep: Callable[[Tensor], Any]) -> dict[str, list[Any]]:
    """Run the model, and collect `keep(tensor)` for the first tensor that each call of each layer returns.

    The layers come in the order in which their last calls end.
    """
    names = {id(layer): name for name, layer in prober.module.named_modules()}
    outputs: dict[str, list[Any]] = {}

    def note(layer: nn.Module, args: Any, result: Any) -> None:
        first = next(iter(tensors_in(result)), None)
        if id(layer) in names and first is not None and first.is_floating_point() and not first.is_nested:
            name = names[id(layer)]
            # Taking the entry out and putting it back moves it to the end of the dict.
            earlier_calls = outputs.pop(name, [])
            outputs[name] = [*earlier_calls, keep(first)]

    with nn.modules.module.register_module_forward_hook(note):
        prober.observe(clip)
    return outputs


def _has_time_axis(output: Tensor, with_last_frame_changed: Tensor, frames: int) -> bool:
    """Guess from its values whether a layer's output has a time axis.

    An axis is taken for time if it is as long as the clip, or if changing the last frame changes that axis's last step
    but not its first.
    """
    for axis, length in enumerate(output.shape):
        # The only axis of a vector is not taken for time. Nor is the second axis of a matrix, which holds its features.
        could_hold_steps = length < output.numel() and (output.dim() > 2 or axis == 0)
        if length == frames and could_hold_steps:
            return True
        changed = (output != with_last_frame_changed).movedim(axis, 0).reshape(length, -1)
        if changed.shape[1] >= _FEWEST_ELEMENTS and changed[-1].any() and not changed[0].any():
            return True
    return False


def _time_axis(shape: torch.Size, shape_on_longer_clip: torch.Size, frames: int) -> int | None:
    """Return the one axis that grows with the clip, or None if the shapes do not show which axis is time.

    An axis that is longer than the clip holds tokens, which need not be ordered by frame, so it gives None too. For
    None, the probe later infers the axis from the frames that affect each element.
    """
    lengths = zip(shape, shape_on_longer_clip, strict=False)
    grown = [axis for axis, (length, longer_length) in enumerate(lengths) if length != longer_length]
    return grown[0] if len(grown) == 1 and shape[grown[0]] <= frames else None


def _last_layer(prober: Prober, longer: Prober | None) -> Tap | None:
    """Tap the last layer that has a time axis, or return None if no layer has one.

    That is the last layer whose shape, or number of calls, differs on the `longer` clip. If the model takes only one
    length, `longer` is None, and the layers' values decide.
    """
    undisturbed = _layer_outputs(prober, prober.clip, Tensor.clone)
    last_frame_changed = _layer_outputs(prober, prober.disturbed([prober.frames - 1]), Tensor.clone)
    longer_shapes = {} if longer is None else _layer_outputs(longer, longer.clip, Tensor.size)
    all_frames_changed = _layer_outputs(prober, prober.disturbed(range(prober.frames)), Tensor.clone)
    for name, calls in reversed(undisturbed.items()):
        output = calls[0]
        with_all_changed = all_frames_changed.get(name, calls)[0]
        with_last_changed = last_frame_changed.get(name, calls)[0]
        shape_depends_on_values = with_all_changed.shape != output.shape or with_last_changed.shape != output.shape
        # A layer is no use to a probe if its output cannot be compared between clips, or does not depend on the clip.
        if shape_depends_on_values or torch.equal(output, with_all_changed):
            continue
        # The layer named "" is the whole model, whose output is watched without a tap.
        layer = None if name == "" else name
        if len(calls) > 1:
            # A layer that is called once for each frame has its calls stacked along axis 0, as a time axis. Any other
            # that is called several times is shared between places in the model, and is passed over.
            if longer is None:
                is_called_per_frame = len(calls) == prober.frames
            else:
                is_called_per_frame = len(longer_shapes.get(name, ())) > len(calls)
            if is_called_per_frame and all(call.shape == output.shape for call in calls):
                return Tap(name, axes=(0,))
        elif longer is None:
            if _has_time_axis(output, with_last_changed, prober.frames):
                return Tap(layer)
        else:
            longer_shape = longer_shapes.get(name, [output.shape])[0]
            if len(longer_shape) == output.dim() and longer_shape != output.shape:
                return Tap(layer, axes=(_time_axis(output.shape, longer_shape, prober.frames),))
    return None


def _operator_calls(prober: Prober) -> list[_OperatorCall]:
    """Run the model, and list the operators that it calls."""
    calls = []

    def shapes_of(tensors: list[Tensor]) -> list[torch.Size]:
        # A nested tensor has no single shape.
        return [torch.Size() if tensor.is_nested else tensor.shape for tensor in tensors]

    def note(name: str, operands: list[Tensor], results: list[Tensor]) -> None:
        calls.append(_OperatorCall(name, shapes_of(operands), shapes_of(results)))

    # The prober's dispatch mode shows each operator to `note`.
    with prober.mode.listening(note):
        prober.observe(prober.clip)
    return calls


def _pooled_operands(prober: Prober, longer: Prober) -> dict[Operand, int | None]:
    """Find the tensors that an operator pools over time, and map each to its time axis.

    Such an operand grows with the clip, while the operator's result does not. The operators of the two clips are
    matched from the end of the forward pass backwards, for as long as they are the same.
    """
    pooled = {}
    later_calls: Counter[str] = Counter()
    for call, longer_call in zip(reversed(_operator_calls(prober)), reversed(_operator_calls(longer)), strict=False):
        if call.name != longer_call.name or len(call.operand_shapes) != len(longer_call.operand_shapes):
            break
        if call.result_shapes and call.result_shapes == longer_call.result_shapes:
            shapes = zip(call.operand_shapes, longer_call.operand_shapes, strict=True)
            for position, (shape, longer_shape) in enumerate(shapes):
                if shape != longer_shape:
                    operand = Operand(call.name, later_calls[call.name], position)
                    pooled[operand] = _time_axis(shape, longer_shape, prober.frames)
        later_calls[call.name] += 1
    return pooled


def _have_same_values(first: Tensor, second: Tensor) -> bool:
    return first.numel() == second.numel() and torch.equal(first.flatten(), second.flatten())


def tap_last_time_axis(prober: Prober, longer: Prober | None) -> Tap:
    """Tap the last layer with a time axis, and any tensor that another branch or a plain function pools over time.

    `longer` probes the same model on a longer clip. It is None if the model takes only one length.
    """
    layer_tap = _last_layer(prober, longer)
    if layer_tap is None:
        layer_tap = Tap()
    elif layer_tap.layer is None:
        # The model's own output has a time axis, so no tap is needed.
        return layer_tap
    pooled = {} if longer is None else _pooled_operands(prober, longer)
    if not pooled:
        return layer_tap

    def tap_with(operands: dict[Operand, int | None]) -> Tap:
        return Tap(layer_tap.layer, tuple(operands), (*operands.values(), *layer_tap.axes))

    # `observe` returns the output's tensors and then the tap's. A tap's tensors are its operands, and then its layer's
    # outputs.
    _, undisturbed = prober.observe(prober.clip, tap=tap_with(pooled))
    _, disturbed = prober.observe(prober.disturbed(range(prober.frames)), tap=tap_with(pooled))
    layer_outputs = undisturbed[len(pooled) :]
    kept = {}
    for (operand, axis), values, disturbed_values in zip(pooled.items(), undisturbed, disturbed, strict=False):
        # Weights and masks may grow with the clip too, but their values do not depend on it.
        depends_on_clip = values.is_floating_point() and not torch.equal(values, disturbed_values)
        # An operand that only repeats the tapped layer's output would add nothing.
        if depends_on_clip and not any(_have_same_values(values, output) for output in layer_outputs):
            kept[operand] = axis
    return tap_with(kept)
