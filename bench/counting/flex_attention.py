"""Show flex_attention to the counter as its fused kernel runs: as one operator, which skips the masked blocks.

torch's own operator takes functions, needs the compiler, and has no backward pass on the CPU. So during a count, two
operators of ours take its place. They allocate what the kernel would, and are told how many token pairs it computes.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._higher_order_ops.flex_attention import math_attention
from torch.nn.attention import flex_attention as torch_flex

from framecost.bench.workload.block_masks import UNEVALUATED, PairMask, building_masks_in_parts, has_values
from framecost.bench.workload.call import tensors_in
from framecost.bench.workload.mask_functions import Mod, ModTrace, unobserved
from framecost.bench.workload.torch_patches import replacing_flex_attention

FLEX_ATTENTION = "framecost::flex_attention"
FLEX_ATTENTION_BACKWARD = "framecost::flex_attention_backward"
# Where a count needs attention's real output, at most about this many scores are held at once.
_SCORES_AT_ONCE = 2**22
# Uncompiled, flex_attention holds this many bytes for each pair of tokens: three copies of a score, and a mask.
_UNFUSED_BYTES_PER_PAIR = 13


class UnknownBlockMaskError(Exception):
    """A count on shapes cannot tell which blocks flex_attention computes."""

    def __init__(self) -> None:
        super().__init__(
            "Its macs are unknown, as its block mask comes from tensors that have no values. Make those on the CPU, "
            "or build the model with real weights."
        )


def flex_macs(arguments: dict[str, Any], result: Any) -> int | None:
    """The macs of the scores and the weighted sums, in the blocks that are computed."""
    if arguments["pairs"] is None:
        return None
    return int(arguments["pairs"] * (arguments["query"].shape[-1] + arguments["value"].shape[-1]))


def flex_backward_macs(arguments: dict[str, Any], result: Any) -> int | None:
    """The macs of the gradients, of which each of the two products has two."""
    forward_macs = flex_macs(arguments, result)
    return None if forward_macs is None else 2 * forward_macs


def unfused_scratch(arguments: dict[str, Any]) -> int:
    """The bytes of the scores that a call holds if it is not compiled."""
    all_pairs = math.prod(arguments["query"].shape[:-1]) * arguments["key"].shape[-2]
    return 0 if arguments["is_compiled"] else int(_UNFUSED_BYTES_PER_PAIR * all_pairs)


def _outputs(
    query: Tensor, key: Tensor, value: Tensor, others: list[Tensor], pairs: int | None, is_compiled: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Allocate the output, and each query's log-sum-exp and largest score. `others` are the other tensors read."""
    rows = query.shape[:-1]
    # The output's axes lie in memory in the order of the query's.
    order = [*sorted(range(3), key=query.stride, reverse=True), 3]
    output = torch.empty_permuted((*rows, value.shape[-1]), order, dtype=query.dtype, device=query.device)
    return output, query.new_empty(rows, dtype=torch.float32), query.new_empty(rows, dtype=torch.float32)


def _gradients(
    query: Tensor, key: Tensor, value: Tensor, learnt: list[Tensor], others: list[Tensor], pairs: int | None
) -> list[Tensor]:
    """Allocate the gradients. They are zeros, since no count depends on their values."""
    return [torch.zeros_like(tensor) for tensor in (query, key, value, *learnt)]


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    query, key, value, others, ctx.pairs, _ = inputs
    ctx.is_learnt = [tensor.requires_grad for tensor in others]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(query, key, value, *others, *output)


def _backward(ctx: Any, *output_gradients: Tensor | None) -> tuple[Any, ...]:
    query, key, value, *others = ctx.saved_tensors
    learnt = [tensor for tensor, is_learnt in zip(others, ctx.is_learnt, strict=False) if is_learnt]
    gradients = _backward_operator(query, key, value, learnt, [*others, *tensors_in(output_gradients)], ctx.pairs)
    of_learnt = iter(gradients[3:])
    return *gradients[:3], [next(of_learnt) if is_learnt else None for is_learnt in ctx.is_learnt], None, None


_forward_operator = torch.library.custom_op(FLEX_ATTENTION, _outputs, mutates_args=())
_forward_operator.register_fake(_outputs)
_forward_operator.register_autograd(_backward, setup_context=_save_for_backward)
_backward_operator = torch.library.custom_op(FLEX_ATTENTION_BACKWARD, _gradients, mutates_args=())
_backward_operator.register_fake(_gradients)


class _Blocks(NamedTuple):
    """The blocks that the kernel computes. `visits` is (batch, heads, rows, columns), and is 0 for a skipped block."""

    visits: Tensor
    height: int
    width: int

    def pairs(self, query: Tensor, key: Tensor) -> int:
        """Count the pairs of a query and a key in these blocks. A block at the edge ends with the last token."""
        batch, heads, queries, _ = query.shape
        mask_batch, mask_heads, rows, columns = self.visits.shape
        heights = (queries - self.height * torch.arange(rows)).clamp(0, self.height)
        widths = (key.shape[-2] - self.width * torch.arange(columns)).clamp(0, self.width)
        by_head = ((self.visits.cpu() * widths).sum(-1) * heights).sum(-1)
        # The kernel repeats a mask that has fewer clips or heads than the query.
        return int(by_head[torch.arange(batch) % mask_batch][:, torch.arange(heads) % mask_heads].sum())


def _visits(numbers: Tensor, indices: Tensor, columns: int) -> Tensor:
    """Count how often each block is listed. Only the first `numbers` of a row's `indices` are part of its list."""
    is_listed = torch.arange(indices.shape[-1], device=indices.device) < numbers[..., None]
    is_listed = is_listed & (indices >= 0) & (indices < columns)
    visits = indices.new_zeros((*is_listed.shape[:-1], columns), dtype=torch.int32)
    visits.scatter_add_(-1, torch.where(is_listed, indices, 0).long(), is_listed.int())
    return visits[(None,) * (4 - visits.dim())]


def _blocks_of(mask: Sequence[Any], key: Tensor, is_known: Callable[[Tensor], bool]) -> _Blocks | None:
    """Read the blocks from the result of `BlockMask.as_tuple`. Return None if they are unknown."""
    queries, keys, numbers, indices, full_numbers, full_indices, *_, height, width, mask_mod = mask
    if not all(map(is_known, tensors_in([numbers, indices, full_numbers, full_indices]))):
        return None
    columns = math.ceil(key.shape[-2] / width)
    with unobserved(), torch._C.DisableTorchFunction():
        if not (numbers == UNEVALUATED).any():
            visits = _visits(numbers, indices, columns)
            if full_numbers is not None:
                visits = visits + _visits(full_numbers, full_indices, columns)
            return _Blocks(visits, height, width)
    # The model may have cached this mask at a time when only its size mattered.
    blocks = PairMask(mask_mod, (*numbers.shape[:2], queries, keys), numbers.device).blocks((height, width), is_known)
    return None if blocks is None else _Blocks(blocks[0], height, width)


def _attend(
    inputs: Sequence[Tensor], rows: Tensor, score_mod: Mod, mask_mod: Mod, scale: float, blocks: _Blocks
) -> Any:
    """Compute the outputs for the queries at the positions `rows`, from the keys in their blocks alone."""
    query, key, value = inputs
    key_blocks = torch.arange(key.shape[-2], device=key.device) // blocks.width
    is_read = blocks.visits[:, :, rows // blocks.height].flatten(0, 2).any(0)[key_blocks]
    # torch needs at least one key. If this one is in none of the blocks, it is masked below.
    is_read[0] = True
    columns = is_read.nonzero()[:, 0]
    mask_batch, mask_heads, _, _ = blocks.visits.shape

    def part_score(score: Tensor, clip: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        return score_mod(score, clip, head, rows[row], columns[column])

    def part_mask(clip: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        block = clip % mask_batch, head % mask_heads, rows[row] // blocks.height, columns[column] // blocks.width
        return (blocks.visits[block] > 0) & mask_mod(clip, head, rows[row], columns[column])

    parts = query[:, :, rows], key[:, :, columns], value[:, :, columns]
    return math_attention(*parts, part_score, (part_mask,), scale, {})


def _is_in_compiled_call() -> bool:
    """Whether a function from torch.compile is running. Its wrapper still runs while compiling is switched off."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "compile_wrapper":
        frame = frame.f_back
    return frame is not None


def _as_fused_kernel(
    is_known: Callable[[Tensor], bool],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod,
    mask: Sequence[Any],
    scale: float,
    _kernel_options: dict[str, Any],
) -> Any:
    """Stand in for torch's operator. `mask` is the result of `BlockMask.as_tuple`."""
    inputs = [query, key, value]
    if torch.is_autocast_enabled("cpu" if query.is_meta else query.device.type) and query.dtype != torch.float64:
        inputs = [tensor.to(torch.get_autocast_dtype(query.device.type)) for tensor in inputs]
    *_, height, _, mask_mod = mask
    blocks = _blocks_of(mask, key, is_known)
    pairs = None
    # torch gives a call without a mask one block of this size.
    if height == torch_flex._LARGE_SPARSE_BLOCK_SIZE:
        pairs = math.prod(query.shape[:-1]) * key.shape[-2]
    elif blocks is not None:
        with unobserved(), torch._C.DisableTorchFunction():
            pairs = blocks.pairs(query, key)
    # A score_mod may read tensors that need gradients, such as a learnt bias.
    captured = ModTrace(score_mod, query.device, takes_score=True).captured
    outputs = _forward_operator(*inputs, [*captured, *tensors_in(mask)], pairs, _is_in_compiled_call())

    if blocks is not None and has_values(outputs[0]):
        queries_at_once = math.ceil(_SCORES_AT_ONCE / (math.prod(query.shape[:2]) * key.shape[-2]))
        with unobserved():
            for rows in torch.arange(query.shape[-2], device=query.device).split(queries_at_once):
                parts = _attend(inputs, rows, score_mod, mask_mod, scale, blocks)
                for output, part in zip(outputs, parts, strict=True):
                    output.data[:, :, rows] = part.to(output.dtype)
    return outputs


@contextmanager
def flex_attention_as_fused(is_known: Callable[[Tensor], bool]) -> Iterator[None]:
    """Run flex_attention by our operators in a `with` block. `is_known` says whether a tensor has its true values."""
    with (
        building_masks_in_parts(is_known),
        replacing_flex_attention(
            flex_attention_hop=partial(_as_fused_kernel, is_known),
            # This keeps flex_attention from handing its operator to the compiler.
            _FLEX_ATTENTION_DISABLE_COMPILE_DEBUG=True,
            # This check refuses gradients on the CPU, which also stands in for a GPU.
            _validate_device=lambda query, key, value: None,
        ),
    ):
        yield
