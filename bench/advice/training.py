"""Check that an edit leaves a model's training as it was: the same outputs, and the same gradients.

The model is recorded again in training mode, since it may take another path there. An edited recording is then
compared with the model itself.

A `Call` is a module with its inputs, and `on_copies` gives the same call with copies of those inputs.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from framecost.bench.advice.recording import record
from framecost.bench.advice.trace import Trace
from framecost.bench.workload.call import Call, tensors_in, with_noise
from framecost.bench.workload.holdings import restoring_state, uncompiled
from framecost.bench.workload.outputs import largest_error
from framecost.models.modes import set_training

# Some gradients are zero but for rounding, such as that of a bias before a batch norm. So a gradient's error is taken
# as a share of its own norm, or of this share of the largest gradient's norm if that is more.
_LEAST_GRADIENT_SHARE = 1e-2


class _DropoutAsScaling(TorchFunctionMode):
    """Makes dropout multiply by 1 - p, so that a result depends on the rate of dropout but not on random numbers.

    An edit that is right may still draw its random numbers in another order than the model does.
    """

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = {} if kwargs is None else dict(kwargs)
        if func is functional.dropout:
            # F.dropout hands its settings on by name.
            return args[0] * (1 - kwargs["p"]) if kwargs["training"] else args[0]
        if func is functional.scaled_dot_product_attention:
            # `dropout_p` is this function's fifth argument.
            rate = args[4] if len(args) > 4 else kwargs.pop("dropout_p", 0.0)
            without_dropout = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
            return func(*without_dropout, **kwargs) * (1 - rate)
        return func(*args, **kwargs)


class _TrainingStep(NamedTuple):
    outputs: list[Tensor]
    gradients: Sequence[Tensor]


def _training_step(call: Call, forward: Callable[[Call], list[Tensor]]) -> _TrainingStep:
    """Run `forward` on a copy of the call, and differentiate it by the weights, or by the inputs if there are none."""
    sources: list[Tensor] = [weight for weight in call.module.parameters() if weight.requires_grad]
    call = call.on_copies()
    if not sources:
        sources = [tensor.requires_grad_() for tensor in call.tensors() if tensor.is_floating_point()]
    torch.manual_seed(0)
    # `uncompiled` makes any compiled module run eagerly, as it does while it is recorded.
    with torch.enable_grad(), uncompiled():
        with _DropoutAsScaling():
            outputs = forward(call)
        differentiable = [output for output in outputs if output.requires_grad]
        # A plain sum would not do as the loss, since the sum of a softmax or of a normalised output is constant.
        generator = torch.Generator().manual_seed(0)
        directions = [torch.randn(output.shape, generator=generator).to(output) for output in differentiable]
        gradients = torch.autograd.grad(differentiable, sources, directions, materialize_grads=True)
    return _TrainingStep([output.detach() for output in outputs], gradients)


def _gradient_error(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> float:
    norms = torch.stack([gradient.double().norm().cpu() for gradient in expected])
    differences = torch.stack([(a.double() - b.double()).norm().cpu() for a, b in zip(expected, actual, strict=True)])
    errors = differences / norms.clamp(min=_LEAST_GRADIENT_SHARE * float(norms.max()))
    return float(errors.nan_to_num(nan=math.inf, posinf=math.inf).max())


class TrainingCheck:
    """The `trace` of a model in training mode, with the outputs and gradients that an edit of it must give."""

    def __init__(self, call: Call, device: str) -> None:
        trace, _ = record(call, device)
        # `observe` runs the trace once, to note the shapes and in-place writes that the fixes look at.
        self.trace = trace.observe()
        # Noise is added to the inputs, since inputs of zeros would hide a wrong edit.
        self._call = with_noise(call)
        self._expected = _training_step(self._call, lambda copy: tensors_in(copy()))

    def error(self, edited: Trace) -> float:
        """The largest relative error in any output or gradient of an edited `trace`."""
        actual = _training_step(self._call, lambda copy: edited.run(copy.tensors()))
        output_error = largest_error(self._expected.outputs, actual.outputs)
        return max(output_error, _gradient_error(self._expected.gradients, actual.gradients))


@contextmanager
def checking_training(call: Call, device: str) -> Iterator[TrainingCheck]:
    """Put the model in training mode for the block. Its mode and its running statistics are restored afterwards."""
    with restoring_state(call.module, restore_values=True):
        set_training(call.module, True)
        yield TrainingCheck(call, device)
