"""Make the CPU's autocast convert the operators that CUDA's converts, to the same types.

An operator is written as "name" or as "name.overload".
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.library import fallthrough_kernel

from framecost.bench.workload.call import map_tensors, tensors_in

# The installed torch says which operators an autocast converts, but not to which type. That is in the next four lists,
# which follow ATen/autocast_mode.h. They leave out the operators that both autocasts treat alike.
# CUDA's autocast converts the inputs of these to float32.
_IN_FLOAT32 = """acos asin cosh sinh tan erfinv exp expm1 log log10 log1p log2 logsumexp reciprocal rsqrt softplus
    pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor layer_norm native_layer_norm group_norm rms_norm cosine_similarity
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d
    upsample_trilinear3d _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa dist pdist renorm"""
# It asks these for a result in float32.
_RESULT_IN_FLOAT32 = "softmax.int log_softmax.int cumsum cumprod sum sum.dim_IntList linalg_vector_norm"
# It converts the inputs of these to its own dtype, which is usually one of half precision.
_IN_AUTOCAST_DTYPE = "einsum mv addmv addr lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell"
# It converts the inputs of these to the widest type among them.
_IN_WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"
HALF_TYPES = (torch.float16, torch.bfloat16)


@cache
def _converted_by(dispatch_key: str) -> frozenset[str]:
    """Ask torch which of its own operators an autocast converts."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(dispatch_key)
    return frozenset(name.removeprefix("aten::") for name in names if name.startswith("aten::"))


def _without_autocast(operator: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastCPU)):
        return operator(*args, **kwargs)


def _with_inputs_in(dtype: torch.dtype, operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Run an operator with its floating-point inputs converted to `dtype`. Autocast leaves float64 alone."""

    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor

    args, kwargs = map_tensors(convert, (args, kwargs))
    return _without_autocast(operator, *args, **kwargs)


def _with_inputs_in_autocast_dtype(operator: Any, *args: Any, **kwargs: Any) -> Any:
    return _with_inputs_in(torch.get_autocast_dtype("cpu"), operator, *args, **kwargs)


def _with_inputs_in_widest(operator: Any, *args: Any, **kwargs: Any) -> Any:
    if any(tensor.dtype == torch.float32 for tensor in tensors_in((args, kwargs))):
        return _with_inputs_in(torch.float32, operator, *args, **kwargs)
    return _with_inputs_in_autocast_dtype(operator, *args, **kwargs)


def _with_float32_result(operator: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Ask an operator for a float32 result, if its input is in half precision and its caller has named no dtype."""
    if tensor.dtype not in HALF_TYPES or "dtype" in kwargs or any(isinstance(arg, torch.dtype) for arg in args):
        return _without_autocast(operator, tensor, *args, **kwargs)
    return _without_autocast(operator, tensor, *args, **kwargs, dtype=torch.float32)


@cache
def autocast_kernels() -> dict[str, Callable[..., Any]]:
    """Map operators to the kernels that must replace those of the CPU's autocast."""
    on_cuda = _converted_by("AutocastCUDA")
    # A fallthrough kernel makes the dispatcher skip autocast for the operator.
    kernels: dict[str, Callable[..., Any]] = dict.fromkeys(_converted_by("AutocastCPU") - on_cuda, fallthrough_kernel)
    conversions: dict[str, Callable[..., Any]] = {
        _IN_FLOAT32: partial(_with_inputs_in, torch.float32),
        _RESULT_IN_FLOAT32: _with_float32_result,
        _IN_AUTOCAST_DTYPE: _with_inputs_in_autocast_dtype,
        _IN_WIDEST: _with_inputs_in_widest,
    }
    for names, convert in conversions.items():
        # The lists differ between versions of torch. For example, 2.11 does not convert rms_norm.
        for name in on_cuda.intersection(names.split()):
            base_name, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, base_name), overload or "default")
            kernels[name] = partial(convert, operator)
    return kernels
