"""Run a model, and collect its output and the tensors at a "tap", which is a place inside the model.

A classifier's output has pooled time away. Its receptive field and causality show only before that, at a tap.
"""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from framecost.bench.probing.float64 import InFloat64
from framecost.bench.workload.call import full_layer_name, tensors_in
from framecost.errors import InputError


@dataclass(frozen=True)
class Operand:
    """Names a tensor by the operator that reads it, because the tensor may not be the output of any layer.

    It is the tensor at `position` among the operands of one call of `operator`. That call is identified by
    `later_calls`, the number of calls of the same operator that follow it in the forward pass. It is counted from the
    end because a longer clip may add calls before it.
    """

    operator: str
    later_calls: int
    position: int


@dataclass(frozen=True)
class Tap:
    """What to watch beside the model's output: a layer's output, some operands, both, or nothing.

    `axes` are the time axes of the operands and then of the layer's output, where they are known.
    """

    layer: str | None = None
    operands: tuple[Operand, ...] = ()
    axes: tuple[int | None, ...] = ()

    @property
    def name(self) -> str | None:
        """What a report calls this tap, or None if it watches nothing.

        An operand is tapped only if its operator pools it over time, so a tap with operands is called "before pooling".
        """
        return "before pooling" if self.operands else self.layer


def observe(module: nn.Module, run: Callable[[], Any], tap: Tap, mode: InFloat64, seed: int = 0) -> list[list[Tensor]]:
    """Run the model through `run`, and return the tensors at each place that is watched.

    The first list holds the output's tensors. If the tap watches anything, a second list holds its operands and then
    its layer's outputs. `mode` runs the model in float64, and can show each operator to a listener.
    """
    layer_outputs: list[list[Tensor]] = []
    # Each queue keeps just enough of its operator's calls that, at the end, the wanted call is the oldest in it.
    recent_calls: dict[Operand, deque[list[Tensor]]] = {
        operand: deque(maxlen=operand.later_calls + 1) for operand in tap.operands
    }

    def note_layer(_: nn.Module, args: Any, result: Any) -> None:
        # The mode is switched off here, or it would take these copies for operators of the model.
        with _disable_current_modes():
            layer_outputs.append([tensor.clone() for tensor in tensors_in(result)])

    def note_operator(name: str, operands: list[Tensor], results: list[Tensor]) -> None:
        for operand, calls in recent_calls.items():
            if operand.operator == name:
                calls.append(operands[operand.position : operand.position + 1])

    # With a fixed seed, a model that draws random numbers in eval mode gets the same ones each time.
    torch.default_generator.manual_seed(seed)
    # `watching_tolist` lets the mode see the values that Python reads with `Tensor.tolist`, which calls no operator.
    with ExitStack() as hooks, mode, mode.thresholds.watching_tolist():
        if tap.layer is not None:
            layers = dict(module.named_modules())
            # A tap may give only the end of a layer's dotted name, such as "fc".
            hooks.enter_context(layers[full_layer_name(tap.layer, layers)].register_forward_hook(note_layer))
        if tap.operands:
            hooks.enter_context(mode.listening(note_operator))
        observed = [tensors_in(run())]
    if tap.layer is not None and not layer_outputs:
        raise InputError(f"The forward pass never calls {tap.layer!r}. Probe a layer that it calls.")
    if tap.name is not None:
        tapped_operands = [tensor for calls in recent_calls.values() for tensor in calls[0]]
        observed.append(tapped_operands + _join_calls(layer_outputs))
    if not all(observed):
        raise InputError("The probed output holds no tensor. Return tensors, or name a layer that does.")
    return [[_as_real(tensor) for tensor in tensors] for tensors in observed]


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _join_calls(calls: list[list[Tensor]]) -> list[Tensor]:
    """Join the outputs of a layer's calls.

    If every call gave the same shapes, as when the layer is called once for each frame, the outputs are stacked along a
    new first axis. Otherwise they are listed one after another.
    """
    distinct_shapes = {tuple(tensor.shape for tensor in call) for call in calls}
    if len(calls) > 1 and len(distinct_shapes) == 1:
        return [torch.stack(tensors) for tensors in zip(*calls, strict=True)]
    return [tensor for call in calls for tensor in call]
