"""Choose the kernel that scaled_dot_product_attention would run on CUDA, and allocate what that kernel would.

A "fused" kernel never stores the matrix of scores, and the "math" kernel does. torch's own choice asks the GPU what it
supports, so the rules here follow its source, in sdp_utils.cpp, sdp_utils_cpp.h and attention.cpp. A test compares
them with torch's choice wherever there is a GPU.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda as cuda_backend
from torch.nn.attention import SDPBackend
from torch.nn.functional import pad

from framecost.bench.estimating.cuda_autocast import HALF_TYPES
from framecost.errors import UnsupportedError

aten = torch.ops.aten
# Since torch 2.14, the fused kernels take inputs without a batch axis, and keys with one head for all queries. The
# memory-efficient kernel also takes grouped queries, which have more heads than their keys.
FUSES_MORE_SHAPES = torch.__version__ >= "2.14.0.dev0"
# Flash attention and cuDNN take heads of up to this many elements.
_WIDEST_FLASH_HEAD = 256
_WIDEST_CUDNN_HEAD = 128
# Tensor cores need each head's width to be a multiple of this many bytes.
_ALIGNMENT_BYTES = 16
# Flash attention pads its heads, and the memory-efficient kernel the rows of its mask, to a multiple of this length.
_PADDED_LENGTH = 8
# A kernel's grid of blocks can be this long on the axis that runs over the batch.
_MOST_SEQUENCES = 65_535
# No GPU from before Ampere, NVIDIA's architecture of 2020, has more memory than this.
_MOST_BYTES_BEFORE_AMPERE = 52e9


class NoCudaKernel(UnsupportedError):
    """The model would raise an error on the GPU, although it runs on the CPU."""


@dataclass(frozen=True)
class Attention:
    """The arguments of scaled_dot_product_attention. Usually, tensors are (batch, heads, tokens, width)."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    dropout: float = 0
    is_causal: bool = False
    scale: float | None = None
    # This allows grouped-query attention, in which several heads of the queries share one of the keys and values.
    enable_gqa: bool = False

    @property
    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    def with_batch_axis(self) -> "Attention":
        """Give inputs of three axes a batch of one, if this version of torch does."""
        if FUSES_MORE_SHAPES and all(tensor.dim() == 3 for tensor in self.inputs):
            return replace(self, query=self.query[None], key=self.key[None], value=self.value[None])
        return self

    def kernel(self, *, is_ampere_or_later: bool) -> SDPBackend:
        """The first kernel that suits, of those that the model has not switched off with `sdpa_kernel`.

        The H100 tries cuDNN first. Where another fused kernel suits too, that makes little difference to the memory.
        """
        is_fusable = self._has_fusable_layout()
        is_half_fusable = is_fusable and is_ampere_or_later and self.query.dtype in HALF_TYPES
        if cuda_backend.flash_sdp_enabled() and is_half_fusable and self._suits_flash():
            return SDPBackend.FLASH_ATTENTION
        if cuda_backend.mem_efficient_sdp_enabled() and is_fusable and self._suits_efficient(is_ampere_or_later):
            return SDPBackend.EFFICIENT_ATTENTION
        if cuda_backend.math_sdp_enabled():
            return SDPBackend.MATH
        if cuda_backend.cudnn_sdp_enabled() and is_half_fusable and self._suits_cudnn():
            return SDPBackend.CUDNN_ATTENTION
        return SDPBackend.ERROR

    def _has_fusable_layout(self) -> bool:
        """Whether the inputs have the shapes and strides that every fused kernel needs."""
        if any(tensor.dim() != 4 or len(tensor) != len(self.query) or not tensor.numel() for tensor in self.inputs):
            return False
        with_mask = self.inputs if self.mask is None else (*self.inputs, self.mask)
        if any(tensor.stride()[-1:] != (1,) for tensor in with_mask):
            return False
        query_heads, key_heads, value_heads = (tensor.shape[1] for tensor in self.inputs)
        if key_heads != value_heads:
            return False
        if self.enable_gqa or (FUSES_MORE_SHAPES and key_heads == 1):
            return query_heads % key_heads == 0
        return query_heads == key_heads

    def _suits_flash(self) -> bool:
        widths = {tensor.shape[-1] for tensor in self.inputs}
        is_square = self.query.shape[-2] == self.key.shape[-2]
        has_one_narrow_width = len(widths) == 1 and max(widths) <= _WIDEST_FLASH_HEAD
        return self.mask is None and has_one_narrow_width and (is_square or not self.is_causal)

    def _has_aligned_heads(self) -> bool:
        return all(tensor.shape[-1] * tensor.element_size() % _ALIGNMENT_BYTES == 0 for tensor in self.inputs)

    def _suits_efficient(self, is_ampere_or_later: bool) -> bool:
        if self.query.shape[1] != self.key.shape[1] and not FUSES_MORE_SHAPES:
            return False
        if is_ampere_or_later:
            return self.query.dtype in (torch.float32, *HALF_TYPES) and self._has_aligned_heads()
        # An older GPU has no bfloat16, and uses its tensor cores only for float16.
        return self.query.dtype == torch.float32 or (self.query.dtype == torch.float16 and self._has_aligned_heads())

    def _suits_cudnn(self) -> bool:
        is_narrow = all(tensor.shape[-1] <= _WIDEST_CUDNN_HEAD for tensor in self.inputs)
        learns_mask = self.mask is not None and self.mask.requires_grad
        return is_narrow and self._has_aligned_heads() and not learns_mask

    def differs_before_ampere(self) -> bool:
        """Whether an older GPU would allocate other tensors, or take a batch that a later one refuses."""
        older = self.kernel(is_ampere_or_later=False)
        later = self.kernel(is_ampere_or_later=True)
        if (older, later) != (SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION):
            return older != later
        # These two kernels allocate the same, but only flash attention limits the batch. That makes a difference only
        # if a batch at the limit would fit in an older GPU's memory.
        like_output = self.query
        sequence_bytes = sum(tensor.nbytes for tensor in (*self.inputs, like_output)) / len(self.query)
        return sequence_bytes * _MOST_SEQUENCES < _MOST_BYTES_BEFORE_AMPERE

    def run(self, kernel: SDPBackend) -> Tensor:
        """Allocate what the kernel would, and return its output. Raises NoCudaKernel if the GPU would raise."""
        if kernel == SDPBackend.ERROR:
            raise NoCudaKernel(
                "No attention kernel that the model allows takes its inputs on the GPU. "
                "Allow SDPBackend.MATH too, or change --dtype."
            )
        mask = self.mask
        if mask is not None and mask.dtype == torch.bool:
            # torch turns a boolean mask into one of floats. `new_full` would allocate it even in a replay on shapes.
            mask = self.query.new_empty(mask.shape).fill_(-math.inf).masked_fill_(mask, 0)
        if kernel != SDPBackend.MATH:
            return self._run_fused(kernel, mask)
        settings: dict[str, Any] = {"scale": self.scale, "enable_gqa": self.enable_gqa}
        arguments = (*self.inputs, mask, self.dropout, self.is_causal)
        output: Tensor = aten._scaled_dot_product_attention_math(*arguments, **settings)[0]
        return output

    def _run_fused(self, kernel: SDPBackend, mask: Tensor | None) -> Tensor:
        # Only the memory-efficient kernel splits a batch that is too long for its grid, and only without dropout.
        splits_batch = kernel == SDPBackend.EFFICIENT_ATTENTION and not self.dropout
        if len(self.query) > _MOST_SEQUENCES and not splits_batch:
            raise NoCudaKernel(
                f"Its attention has a batch of {len(self.query):,} sequences, and CUDA's fused kernel takes "
                f"{_MOST_SEQUENCES:,}. Lower --batch or --size."
            )
        # Padding the heads must not change the scale of the scores.
        scale = self.query.shape[-1] ** -0.5 if self.scale is None else self.scale
        query, key, value = map(_padded, self.inputs) if kernel == SDPBackend.FLASH_ATTENTION else self.inputs
        if mask is not None:
            if any(stride % _PADDED_LENGTH for stride in mask.stride()[:-1]):
                # The slice has the mask's own shape, but its rows now start at aligned addresses.
                mask = _padded(mask)[..., : mask.shape[-1]]
            mask = mask.expand(*query.shape[:-1], key.shape[-2])
        if query.shape[1] != key.shape[1] and not FUSES_MORE_SHAPES and mask is None:
            # This version's memory-efficient kernel takes no grouped queries, so flash attention itself runs.
            results = aten._scaled_dot_product_flash_attention(
                query, key, value, self.dropout, self.is_causal, scale=scale
            )
        else:
            # In training, the kernel also keeps the log-sum-exp of the scores, for its backward pass.
            is_trained = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.inputs)
            # The memory-efficient kernel stands in for every fused kernel whose inputs it takes.
            results = aten._scaled_dot_product_efficient_attention(
                query, key, value, mask, is_trained, self.dropout, self.is_causal, scale=scale
            )
        output: Tensor = results[0]
        # If the heads were padded, the padding is cut off again.
        return output if value is self.value else output[..., : self.value.shape[-1]]


def _padded(tensor: Tensor) -> Tensor:
    """Pad the last axis to a multiple of _PADDED_LENGTH."""
    missing = -tensor.shape[-1] % _PADDED_LENGTH
    return pad(tensor, (0, missing)) if missing else tensor
