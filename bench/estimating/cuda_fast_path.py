"""Allocate what the "fast path" of nn.MultiheadAttention and nn.TransformerEncoderLayer would allocate on CUDA.

In inference, each of those layers may run as a single operator, which hides the tensors inside it. The layers still
decide whether to take that path. The functions here then stand in for its operators, and follow torch's attention.cu,
transformer.cpp and SoftMax.cu. They take their arguments in the order in which the layers pass them.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import layer_norm, linear, scaled_dot_product_attention

from framecost.bench.estimating.cuda_attention import Attention
from framecost.bench.estimating.real_values import with_true_values

# The fast path uses fused attention only for heads whose width is a multiple of this.
_FUSED_HEAD_MULTIPLE = 8
# CUDA's kernel for a masked softmax takes rows of up to this many scores.
_LONGEST_MASKED_ROW = 1024


def _masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    mask = mask.to(torch.bool)
    # A mask of two axes marks each sequence's padding. Any other has the shape of the scores.
    if mask.dim() == 2:
        mask = mask[:, None, None]
    if scores.shape[-1] <= _LONGEST_MASKED_ROW:
        # The kernel applies the mask itself, and allocates only its output, as a plain softmax does.
        return scores.softmax(-1)
    # torch allocates the kernel's output before it finds the rows too long. So it holds four tensors of this size: the
    # scores, that output, the masked scores and their softmax.
    unused_output = torch.empty_like(scores)
    weights = scores.masked_fill(mask, -math.inf).softmax(-1)
    del unused_output
    return weights


class FastPath:
    """The fast path's operators. `choose_kernel` says which kernel an attention would run on the GPU.

    An `Attention` holds the arguments of one call of scaled_dot_product_attention. Every kernel but MATH is "fused",
    and never stores the matrix of scores. `wait` is called wherever the host would wait for the GPU.
    """

    def __init__(self, choose_kernel: Callable[[Attention], SDPBackend], wait: Callable[[], None]) -> None:
        self._choose_kernel = choose_kernel
        self._wait = wait

    def functions(self) -> dict[str, Callable[..., Any]]:
        """Map the names of functions in `torch` to their stand-ins."""
        return {
            "_native_multi_head_attention": with_true_values(self._attention, torch._native_multi_head_attention),
            "_transformer_encoder_layer_fwd": with_true_values(
                self._encoder_layer, torch._transformer_encoder_layer_fwd
            ),
            # nn.TransformerEncoder packs padded sequences into a nested tensor, and then needs no mask. The longest
            # that it can be is the whole batch, so a copy of the batch stands in for it.
            "_nested_tensor_from_mask_left_aligned": self._is_left_aligned,
            "_nested_tensor_from_mask": self._pack,
        }

    def _is_left_aligned(self, tokens: Tensor, is_token: Tensor) -> bool:
        """Whether each sequence has its padding at its end. A mask without values is taken to be of that usual kind."""
        is_aligned = (is_token[:, 1:] <= is_token[:, :-1]).all()
        if isinstance(is_aligned, FakeTensor):
            self._wait()
            return True
        return bool(is_aligned)

    def _pack(self, tokens: Tensor, is_token: Tensor, mask_check: bool) -> Tensor:
        # torch copies the sequences' lengths to the host.
        self._wait()
        return tokens.clone()

    def _attention(self, tokens: Tensor, _key: Tensor, _value: Tensor, *settings: Any) -> tuple[Tensor, Tensor | None]:
        """Run self-attention on (batch, tokens, width), and return its output with any weights that were asked for."""
        width, heads, qkv_weight, qkv_bias, out_weight, out_bias = settings[:6]
        mask, need_weights, average_weights, _mask_type = settings[6:]

        def split_heads(tensor: Tensor) -> Tensor:
            return torch.unflatten(tensor, -1, (heads, -1)).transpose(1, 2)

        def project(attended: Tensor) -> Tensor:
            return linear(attended.transpose(1, 2).flatten(2), out_weight, out_bias)

        may_fuse = mask is None and not need_weights and width // heads % _FUSED_HEAD_MULTIPLE == 0
        # torch chooses the kernel by the layer's input, and not by the projections that the kernel will get.
        input_heads = split_heads(tokens)
        on_input = Attention(query=input_heads, key=input_heads, value=input_heads)
        if may_fuse and self._choose_kernel(on_input) != SDPBackend.MATH:
            query, key, value = map(split_heads, linear(tokens, qkv_weight, qkv_bias).chunk(3, -1))
            return project(scaled_dot_product_attention(query, key, value)), None

        # One kernel adds the bias, and copies the projections into (3, batch, heads, tokens, width).
        query, key, value = linear(tokens, qkv_weight).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4).contiguous()
        weights = query @ key.mT
        # Without a mask the softmax works in place, and so does this operator that stands in for it.
        weights = weights.exp_() if mask is None else _masked_softmax(weights, mask)
        attended = weights @ value
        if not need_weights:
            del weights
            return project(attended), None
        # A sum over the heads stands in for their average, since only its shape matters.
        return project(attended), weights.sum(1) if average_weights else weights

    def _encoder_layer(self, tokens: Tensor, *settings: Any) -> Tensor:
        # These are the width, the heads, and the weights and biases of the attention's two projections.
        attention_settings = settings[:6]
        use_gelu, norm_first, epsilon = settings[6:9]
        # Each norm is a weight and a bias.
        first_norm = settings[9:11]
        second_norm = settings[11:13]
        up_weight, up_bias, down_weight, down_bias, mask, mask_type = settings[13:]

        def attend(x: Tensor) -> Tensor:
            need_weights = False
            average_weights = True
            return self._attention(x, x, x, *attention_settings, mask, need_weights, average_weights, mask_type)[0]

        def feed_forward(x: Tensor) -> Tensor:
            # The activation is part of the first product's kernel, and so needs no tensor of its own.
            hidden = torch._addmm_activation(up_bias, x.flatten(0, 1), up_weight.T, use_gelu=use_gelu)
            return linear(hidden, down_weight, down_bias).view_as(x)

        def normalise(x: Tensor, norm: tuple[Tensor, ...]) -> Tensor:
            weight, bias = norm
            return layer_norm(x, x.shape[-1:], weight, bias, epsilon)

        for sublayer, norm in ((attend, first_norm), (feed_forward, second_norm)):
            if norm_first:
                tokens = sublayer(normalise(tokens, norm)).add_(tokens)
            else:
                tokens = normalise(sublayer(tokens).add_(tokens), norm)
        return tokens
