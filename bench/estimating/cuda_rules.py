"""Make torch choose, for fake tensors on the CPU, the operators and the types that it would choose on CUDA.

Fake tensors cannot simply claim to be on CUDA: attention then asks the GPU what it supports, and autograd asks for its
streams. So the few operators that allocate differently there are replaced in torch's dispatcher.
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
# From torch's ATen/autocast_mode.h. The CPU's autocast leaves all of these alone.
_IN_FLOAT32 = """acos asin cosh sinh tan erfinv exp expm1 log log10 log1p log2 logsumexp reciprocal rsqrt softplus
    pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor layer_norm native_layer_norm group_norm rms_norm cosine_similarity
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d
    upsample_trilinear3d"""
_RESULT_IN_FLOAT32 = "softmax.int log_softmax.int cumsum cumprod sum sum.dim_IntList linalg_vector_norm"
_IN_HALF = "einsum mv addmv addr lstm_cell gru_cell"
# The CPU's autocast runs these in float32, and CUDA's leaves them alone.
_AS_GIVEN = """avg_pool3d max_pool3d adaptive_avg_pool3d adaptive_max_pool3d reflection_pad1d reflection_pad2d
    replication_pad1d replication_pad2d replication_pad3d"""
_HALF_TYPES = (torch.float16, torch.bfloat16)
_ALIGNMENT_BYTES, _WIDEST_FLASH_HEAD = 16, 256


def _without_autocast(operator: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastCPU)):
        return operator(*args, **kwargs)


def _on_inputs_of(dtype: torch.dtype, operator: Any, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, (args, kwargs))
    return _without_autocast(operator, *args, **kwargs)


def _with_float32_result(operator: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if tensor.dtype not in _HALF_TYPES or "dtype" in kwargs or any(isinstance(arg, torch.dtype) for arg in args):
        return _without_autocast(operator, tensor, *args, **kwargs)
    if operator is aten.softmax.int:
        # CUDA's kernel reads the half-precision scores itself, so they are never copied.
        return aten._softmax(tensor, *args, True)
    return _without_autocast(operator, tensor, *args, **kwargs, dtype=torch.float32)


def _dropout(tensor: Tensor, share: float, train: bool) -> Tensor:
    """CUDA keeps a mask of bytes for the backward pass, where the CPU keeps one of floats."""
    dropped: Tensor = aten.native_dropout(tensor, share, True)[0] if train and share else tensor
    return dropped


class CudaRules:
    """The rules of a GPU with flash attention, or of an older one. `flash_mattered` says whether they would differ."""

    def __init__(self, *, has_flash: bool = True) -> None:
        self.has_flash, self.flash_mattered = has_flash, False
        # The steps that recurrent layers take one after another, by the bytes of the weight that each reads.
        self.recurrent_steps: Counter[int] = Counter()

    def _recurrent(self, sequence: Tensor, state: Any, weights: list[Tensor], *settings: Any) -> tuple[Tensor, ...]:
        """Stand in for cuDNN, which takes a whole layer at once. The CPU unrolls some layers and not others."""
        has_biases, layers, _, _, is_bidirectional, batch_first = settings
        states, directions = state if isinstance(state, list | tuple) else [state], 1 + is_bidirectional
        each, (hidden, width) = len(weights) // (layers * directions), (states[-1].shape[-1], states[0].shape[-1])
        for layer in range(layers):
            outputs = []
            for start in range(layer * directions * each, (layer + 1) * directions * each, each):
                of_input, of_state, *others = weights[start : start + each]
                gates = linear(sequence, of_input, others[0] if has_biases else None)
                gates = gates + linear(gates[..., :width], of_state, others[1] if has_biases else None)
                output = gates.sigmoid_()[..., :hidden].tanh()
                outputs.append(output if width == hidden else linear(output, others[-1]))
                self.recurrent_steps[of_state.numel() * gates.element_size()] += sequence.shape[int(batch_first)]
            sequence = torch.cat(outputs, -1) if is_bidirectional else outputs[0]
        # The last states depend on all of it, and have their own shapes.
        return sequence, *(first.to(sequence.dtype) + sequence.mean() for first in states)

    def _fuses(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
        tensors = (query, key, value)
        if any(each.dim() != 4 or each.stride(-1) != 1 or len(each) != len(query) for each in tensors):
            return False
        is_aligned = all(each.shape[-1] * each.element_size() % _ALIGNMENT_BYTES == 0 for each in tensors)
        # The model may have switched kernels off, with sdpa_kernel.
        if is_aligned and query.shape[1] == key.shape[1] and torch.backends.cuda.mem_efficient_sdp_enabled():
            return True
        # Only flash attention takes heads of any width, or fewer heads of keys than of queries.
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
        """CUDA's fused attention also takes dropout and a learnt mask, for which the CPU would store every score."""
        fused, inputs = self._fuses(query, key, value, mask), (query, key, value)
        if mask is not None and mask.dtype == torch.bool:
            mask = query.new_empty(mask.shape).masked_fill_(mask, 0)
        if not fused:
            return aten._scaled_dot_product_attention_math(*inputs, mask, dropout, is_causal, **settings)[0]
        bias = None if mask is None else mask.expand(*query.shape[:-1], key.shape[-2])
        is_trained = torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
        return aten._scaled_dot_product_efficient_attention(*inputs, bias, is_trained, dropout, is_causal)[0]

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Apply the rules to the whole process, which must be a worker."""
        casts: dict[str, Callable[..., Any]] = {
            _IN_FLOAT32: partial(_on_inputs_of, torch.float32),
            _RESULT_IN_FLOAT32: _with_float32_result,
            _IN_HALF: lambda *args, **kwargs: _on_inputs_of(torch.get_autocast_dtype("cpu"), *args, **kwargs),
        }
        had_fast_path = torch.backends.mha.get_fastpath_enabled()
        # torch warns that a kernel is being replaced.
        with (
            warnings.catch_warnings(action="ignore"),
            _scoped_library("aten", "IMPL") as library,
            cuda_autocast_on_cpu(),
        ):
            for names, cast in casts.items():
                for name in names.split():
                    packet, _, overload = name.partition(".")
                    operator = getattr(getattr(aten, packet), overload or "default")
                    library.impl(name, partial(cast, operator), "AutocastCPU")
            for name in _AS_GIVEN.split():
                library.impl(name, fallthrough_kernel, "AutocastCPU")
            for key in ("CPU", "AutogradCPU"):
                for layer in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
                    library.impl(f"{layer}.input", self._recurrent, key)
                library.impl("dropout", _dropout, key)
                library.impl("scaled_dot_product_attention", self._attention, key)
            # The fast path is one operator, which would hide its allocations.
            torch.backends.mha.set_fastpath_enabled(False)
            try:
                yield
            finally:
                torch.backends.mha.set_fastpath_enabled(had_fast_path)
