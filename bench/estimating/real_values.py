"""Let a replay run on real values, for a model that reads them.

CUDA's rules choose some operators that the CPU lacks or runs very slowly, and put stand-ins in the place of others.
The code here computes their values in another way, which the replay does not see.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from framecost.bench.counting.dispatch import BaseDispatchMode
from framecost.bench.estimating.cuda_autocast import HALF_TYPES
from framecost.bench.workload.call import map_tensors, tensors_in

aten = torch.ops.aten
# Most CPUs multiply in half precision many times slower than in float32.
_PRODUCTS = (aten.convolution, aten.convolution_backward, aten.mm, aten.addmm, aten.bmm, aten.baddbmm)


def _in_float32(value: Any) -> Any:
    return map_tensors(lambda tensor: tensor.float() if tensor.dtype in HALF_TYPES else tensor, value)


def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: Any) -> Any:
    """Compute attention without dropout, and if possible without storing its scores."""
    key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1) for tensor in (key, value))
    if query.shape[-1] == value.shape[-1]:
        kernel = aten._scaled_dot_product_flash_attention_for_cpu
    else:
        kernel = aten._scaled_dot_product_attention_math
    return kernel(query, key, value, attn_mask=mask, is_causal=is_causal, scale=scale)[0]


def _efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    _is_trained: bool,
    _dropout: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Any:
    return _attention(query, key, value, mask, is_causal, scale)


def _flash_attention(
    query: Tensor, key: Tensor, value: Tensor, _dropout: float = 0, is_causal: bool = False, scale: float | None = None
) -> Any:
    return _attention(query, key, value, None, is_causal, scale)


# Each of these operators has a function that computes its first results from arguments in float32. The other results
# are zeros. Those include attention's gradients, since a model hardly ever reads a gradient.
_ONLY_ON_CUDA: dict[Any, Callable[..., Any]] = {
    aten._scaled_dot_product_efficient_attention: _efficient_attention,
    aten._scaled_dot_product_flash_attention: _flash_attention,
    aten._scaled_dot_product_efficient_attention_backward: lambda *args, **kwargs: (),
    aten._scaled_dot_product_flash_attention_backward: lambda *args, **kwargs: (),
}
# CUDA's softmax can take one dtype and give another, and the CPU's cannot.
_SOFTMAX: dict[Any, Callable[..., Any]] = {
    aten._softmax: lambda scores, axis, _widens: aten._softmax(scores, axis, False),
    aten._softmax_backward_data: lambda gradient, output, axis, _dtype: aten._softmax_backward_data(
        gradient, output, axis, output.dtype
    ),
}


def _overwrite(results: Any, values: Any) -> None:
    for result, value in zip(tensors_in(results), tensors_in(values), strict=False):
        result.data.copy_(value)


class RealValues(BaseDispatchMode):
    """Runs every operator on the CPU. It takes the place that `ShapesOnly` has in other replays."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if kwargs is None:
            kwargs = {}
        operator = getattr(func, "overloadpacket", None)
        compute = _ONLY_ON_CUDA.get(operator, _SOFTMAX.get(operator))
        if operator in _PRODUCTS and args[0].dtype in HALF_TYPES:
            compute = func
        if compute is None or func._schema.is_mutable:
            return func(*args, **kwargs)
        meta_args, meta_kwargs = map_tensors(lambda tensor: tensor.to("meta"), (args, kwargs))
        results = map_tensors(partial(torch.zeros_like, device="cpu"), func(*meta_args, **meta_kwargs))
        _overwrite(results, compute(*_in_float32(args), **_in_float32(kwargs)))
        return results


def with_true_values(stand_in: Callable[..., Any], true_function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a stand-in whose results have only the right shapes. On real inputs, they get the true function's values."""

    def function(*args: Any) -> Any:
        results = stand_in(*args)
        if not any(isinstance(tensor, FakeTensor) for tensor in tensors_in(results)):
            with (
                _disable_current_modes(),
                torch._C.DisableTorchFunction(),
                torch.no_grad(),
                torch.autocast("cpu", enabled=False),
            ):
                _overwrite(results, true_function(*_in_float32(args)))
        return results

    return function


def run_recurrent(layer: str, sequence: Tensor, state: Any, weights: list[Tensor], *settings: Any) -> Any:
    """Run a recurrent operator such as "lstm" by its overload for packed sequences, which has no stand-in."""
    *other_settings, batch_first = settings
    by_step = sequence.transpose(0, 1) if batch_first else sequence
    steps, batch, _ = by_step.shape
    batch_sizes = torch.full([steps], batch)
    packed, *states = getattr(aten, layer).data(by_step.flatten(0, 1), batch_sizes, state, weights, *other_settings)
    output = packed.unflatten(0, (steps, batch))
    return output.transpose(0, 1) if batch_first else output, *states
