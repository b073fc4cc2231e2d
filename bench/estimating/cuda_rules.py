"""Make torch choose, for fake tensors on the CPU, the operators and the types that it would choose on CUDA.

Fake tensors cannot simply claim to be on CUDA: attention then asks the GPU what it supports, and autograd asks for
CUDA streams. So the few operators that allocate differently on CUDA are replaced in torch's dispatcher.

A fake tensor has a shape and a dtype, but no values. An operator is written as "name" or as "name.overload".
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.library import _scoped_library, fallthrough_kernel
from torch.nn.functional import linear

from framecost.bench.workload.call import map_tensors
from framecost.bench.workload.torch_patches import cuda_autocast_on_cpu

aten = torch.ops.aten
# The next three lists of operators are from torch's ATen/autocast_mode.h. The CPU's autocast leaves all of their
# operators alone. CUDA's autocast converts the inputs of those in this first list to float32.
_IN_FLOAT32 = """acos asin cosh sinh tan erfinv exp expm1 log log10 log1p log2 logsumexp reciprocal rsqrt softplus
    pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor layer_norm native_layer_norm group_norm rms_norm cosine_similarity
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d
    upsample_trilinear3d"""
# CUDA's autocast asks these for a result in float32.
_RESULT_IN_FLOAT32 = "softmax.int log_softmax.int cumsum cumprod sum sum.dim_IntList linalg_vector_norm"
# CUDA's autocast converts the inputs of these to half precision.
_IN_HALF = "einsum mv addmv addr lstm_cell gru_cell"
# The CPU's autocast runs these in float32, and CUDA's leaves them alone.
_NOT_CAST = """avg_pool3d max_pool3d adaptive_avg_pool3d adaptive_max_pool3d reflection_pad1d reflection_pad2d
    replication_pad1d replication_pad2d replication_pad3d"""
_HALF_TYPES = (torch.float16, torch.bfloat16)
# CUDA's memory-efficient attention needs each head's width to be a multiple of this many bytes.
_ALIGNMENT_BYTES = 16
# Flash attention takes heads of up to this many elements.
_WIDEST_FLASH_HEAD = 256


def _without_autocast(operator: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastCPU)):
        return operator(*args, **kwargs)


def _with_inputs_in(dtype: torch.dtype, operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Run an operator with its floating-point inputs converted to `dtype`."""

    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    args, kwargs = map_tensors(convert, (args, kwargs))
    return _without_autocast(operator, *args, **kwargs)


def _with_float32_result(operator: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Ask an operator for a float32 result, if its input is in half precision and its caller has named no dtype."""
    if tensor.dtype not in _HALF_TYPES or "dtype" in kwargs or any(isinstance(arg, torch.dtype) for arg in args):
        return _without_autocast(operator, tensor, *args, **kwargs)
    if operator is aten.softmax.int:
        # With this last argument, CUDA's kernel reads half precision and writes float32, and makes no copy between.
        return aten._softmax(tensor, *args, True)
    return _without_autocast(operator, tensor, *args, **kwargs, dtype=torch.float32)


def _dropout(tensor: Tensor, probability: float, train: bool) -> Tensor:
    """Run dropout as CUDA does. For the backward pass, CUDA keeps a mask of bytes, and the CPU one of floats."""
    dropped: Tensor = aten.native_dropout(tensor, probability, True)[0] if train and probability else tensor
    return dropped


class CudaRules:
    """CUDA's choice of operators and dtypes, on a GPU that has flash attention or on an older one that has not."""

    def __init__(self, *, has_flash: bool = True) -> None:
        self.has_flash = has_flash
        # Whether the model has run an attention that only the flash kernel can fuse. If so, GPUs with and without that
        # kernel would run different operators.
        self.flash_mattered = False
        # This maps the bytes of a recurrent layer's hidden-to-hidden weight to the number of time steps that read such
        # a weight. The caller estimates the time of those steps from it.
        self.recurrent_steps: Counter[int] = Counter()

    def _recurrent(self, sequence: Tensor, state: Any, weights: list[Tensor], *settings: Any) -> tuple[Tensor, ...]:
        """Stand in for cuDNN's recurrent layers, which take a whole sequence at once.

        torch's CPU code may instead loop over the sequence's steps. The tensors have no values, so only their shapes,
        their allocations and the macs have to be right.
        """
        has_biases, layers, _dropout_probability, _train, is_bidirectional, batch_first = settings
        # An LSTM has a hidden state and a cell state. The other layers have only a hidden state.
        states = state if isinstance(state, list | tuple) else [state]
        hidden_size = states[-1].shape[-1]
        # This is less than the hidden size if an LSTM projects its output.
        output_size = states[0].shape[-1]
        directions = 2 if is_bidirectional else 1
        weights_per_direction = len(weights) // (layers * directions)
        for layer in range(layers):
            outputs = []
            for direction in range(directions):
                start = (layer * directions + direction) * weights_per_direction
                # The rest are the two biases, if there are any, and then the weight of any projection.
                input_weight, state_weight, *rest = weights[start : start + weights_per_direction]
                gates = linear(sequence, input_weight, rest[0] if has_biases else None)
                # A slice of the gates stands in for the hidden states of all steps, since it has their shape.
                gates = gates + linear(gates[..., :output_size], state_weight, rest[1] if has_biases else None)
                output = gates.sigmoid_()[..., :hidden_size].tanh()
                outputs.append(output if output_size == hidden_size else linear(output, rest[-1]))
                steps = sequence.shape[1 if batch_first else 0]
                self.recurrent_steps[state_weight.numel() * gates.element_size()] += steps
            sequence = torch.cat(outputs, -1) if is_bidirectional else outputs[0]
        # The final states have the shapes of the initial ones. Adding the output's mean makes them depend on every
        # layer, so that a backward pass from a final state reaches every layer.
        final_states = [initial.to(sequence.dtype) + sequence.mean() for initial in states]
        return sequence, *final_states

    def _can_fuse(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
        """Whether CUDA would run this attention in a fused kernel, which never stores the matrix of scores."""
        # Every fused kernel needs (batch, heads, tokens, width) tensors of one batch size, with a contiguous last axis.
        tensors = (query, key, value)
        if any(tensor.dim() != 4 or tensor.stride(-1) != 1 or len(tensor) != len(query) for tensor in tensors):
            return False
        is_aligned = all(tensor.shape[-1] * tensor.element_size() % _ALIGNMENT_BYTES == 0 for tensor in tensors)
        has_equal_heads = query.shape[1] == key.shape[1]
        # The model may have switched a kernel off, with torch.nn.attention.sdpa_kernel.
        if is_aligned and has_equal_heads and torch.backends.cuda.mem_efficient_sdp_enabled():
            return True
        # Only flash attention takes heads whose width is not aligned, or fewer heads of keys than of queries.
        suits_flash = query.dtype in _HALF_TYPES and mask is None and query.shape[-1] <= _WIDEST_FLASH_HEAD
        suits_flash &= torch.backends.cuda.flash_sdp_enabled() or torch.backends.cuda.cudnn_sdp_enabled()
        self.flash_mattered |= suits_flash
        return suits_flash and self.has_flash

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        dropout: float = 0,
        is_causal: bool = False,
        **settings: Any,
    ) -> Any:
        """Run scaled_dot_product_attention as CUDA does.

        CUDA's fused kernels also take dropout and a learnt mask, for which the CPU would store every score.
        """
        is_fused = self._can_fuse(query, key, value, mask)
        inputs = (query, key, value)
        if mask is not None and mask.dtype == torch.bool:
            # torch turns a boolean mask into one of floats. Only its size matters here, since it has no values.
            mask = query.new_empty(mask.shape).masked_fill_(mask, 0)
        if not is_fused:
            return aten._scaled_dot_product_attention_math(*inputs, mask, dropout, is_causal, **settings)[0]
        bias = None if mask is None else mask.expand(*query.shape[:-1], key.shape[-2])
        # In training, the kernel also keeps the log-sum-exp of the scores, for its backward pass.
        is_trained = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        # The memory-efficient kernel stands in for every fused kernel, flash attention included.
        return aten._scaled_dot_product_efficient_attention(*inputs, bias, is_trained, dropout, is_causal)[0]

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Apply the rules in a `with` block. They affect every thread, so use them only in a worker process."""
        casts: dict[str, Callable[..., Any]] = {
            _IN_FLOAT32: partial(_with_inputs_in, torch.float32),
            _RESULT_IN_FLOAT32: _with_float32_result,
            _IN_HALF: lambda *args, **kwargs: _with_inputs_in(torch.get_autocast_dtype("cpu"), *args, **kwargs),
        }
        had_fast_path = torch.backends.mha.get_fastpath_enabled()
        # Warnings are ignored because torch gives one for each kernel that is replaced.
        with (
            warnings.catch_warnings(action="ignore"),
            _scoped_library("aten", "IMPL") as library,
            cuda_autocast_on_cpu(),
        ):
            for names, cast in casts.items():
                for name in names.split():
                    base_name, _, overload = name.partition(".")
                    operator = getattr(getattr(aten, base_name), overload or "default")
                    library.impl(name, partial(cast, operator), "AutocastCPU")
            for name in _NOT_CAST.split():
                # A fallthrough kernel makes the dispatcher skip autocast for the operator.
                library.impl(name, fallthrough_kernel, "AutocastCPU")
            for dispatch_key in ("CPU", "AutogradCPU"):
                for layer in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
                    library.impl(f"{layer}.input", self._recurrent, dispatch_key)
                library.impl("dropout", _dropout, dispatch_key)
                library.impl("scaled_dot_product_attention", self._attention, dispatch_key)
            # The fast path of nn.MultiheadAttention is a single operator, which would hide the allocations inside it.
            torch.backends.mha.set_fastpath_enabled(False)
            try:
                yield
            finally:
                torch.backends.mha.set_fastpath_enabled(had_fast_path)
