"""Make `create_block_mask` work on a few blocks at a time, where torch would build a mask of all token pairs.

A BlockMask lists, for each block of queries, the blocks of keys that flex_attention computes. A block is "full" if the
mask keeps all its pairs, and "partial" if it keeps some. An "unevaluated" mask's lists have only their sizes.
"""

import itertools
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.attention import flex_attention as torch_flex

from framecost.bench.workload.mask_functions import Mod, ModTrace, unobserved
from framecost.bench.workload.torch_patches import replacing_flex_attention

# An unevaluated mask gives this as the number of blocks in each row. It survives when the mask is copied.
UNEVALUATED = -1
# A mask_mod is run on about this many pairs at once, which fit in a processor's cache.
_PAIRS_AT_ONCE = 2**20
# A mask of up to this many pairs takes milliseconds, so it is evaluated even where only its size matters.
_FEW_PAIRS = 2**24
# A model may make the same mask in each layer and each call, so the blocks of this many masks are remembered.
_MOST_REMEMBERED = 16

_remembered: dict[Any, tuple[Tensor, Tensor]] = {}
_sizes_only = ContextVar("sizes_only", default=False)
_create_mask = torch_flex.create_mask
_to_blocks = torch_flex._convert_mask_to_block_mask
_to_block_mask = torch_flex._create_sparse_block_from_block_mask


def has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


class PairMask(NamedTuple):
    """A mask of all token pairs that has not been built. Its `shape` is (batch, heads, queries, keys)."""

    mask_mod: Mod
    shape: tuple[int, ...]
    device: Any

    def blocks_shape(self, block_size: tuple[int, int]) -> tuple[int, ...]:
        batch, heads, queries, keys = self.shape
        return batch, heads, math.ceil(queries / block_size[0]), math.ceil(keys / block_size[1])

    def _part(self, *starts: int, queries: int, keys: int) -> Tensor:
        """Build one head's mask for so many queries and keys. `starts` has the first index on each axis."""

        def shifted(*indices: Tensor) -> Tensor:
            return self.mask_mod(*(index + start for index, start in zip(indices, starts, strict=True)))

        # torch tells the kinds of mod apart by their numbers of named arguments.
        return _create_mask(lambda b, h, q, k: shifted(b, h, q, k), 1, 1, queries, keys, self.device)[0, 0]

    def _evaluate(self, block_size: tuple[int, int]) -> tuple[Tensor, Tensor]:
        batch, heads, queries, keys = self.shape
        height, width = block_size
        kept = torch.zeros(self.blocks_shape(block_size), dtype=torch.bool, device=self.device)
        full = torch.zeros_like(kept)
        columns = min(kept.shape[3], math.ceil(_PAIRS_AT_ONCE / (height * width)))
        rows = math.ceil(_PAIRS_AT_ONCE / (height * width * columns))
        corners = range(0, kept.shape[2], rows), range(0, kept.shape[3], columns)
        for clip, head, row, column in itertools.product(range(batch), range(heads), *corners):
            part_queries = min(rows * height, queries - row * height)
            part_keys = min(columns * width, keys - column * width)
            part = self._part(clip, head, row * height, column * width, queries=part_queries, keys=part_keys)
            if part.dtype != torch.bool:
                raise TypeError(f"A mask_mod must return booleans, not {part.dtype}.")
            # As in torch, the pairs beyond the last token are masked, so a block that holds any is never full.
            padded = torch.nn.functional.pad(part, (0, -part_keys % width, 0, -part_queries % height))
            # Bytes are reduced many times faster than booleans.
            blocks = padded.view(torch.uint8).unflatten(1, (-1, width)).unflatten(0, (-1, height))
            place = clip, head, slice(row, row + rows), slice(column, column + columns)
            kept[place] = blocks.amax(1).amax(-1)
            full[place] = blocks.amin(1).amin(-1)
        return kept, full

    def blocks(self, block_size: tuple[int, int], is_known: Callable[[Tensor], bool]) -> tuple[Tensor, Tensor] | None:
        """Find the blocks that are kept, and those that are full. Return None if the mask is to stay unevaluated.

        `is_known` says whether the values of a tensor that the mask_mod reads can be trusted.
        """
        if _sizes_only.get() and math.prod(self.shape) > _FEW_PAIRS:
            return None
        trace = ModTrace(self.mask_mod, self.device)
        if not all(map(is_known, trace.captured)):
            return None
        key = (trace.digest(), self.shape, block_size, str(self.device))
        if key not in _remembered:
            if len(_remembered) == _MOST_REMEMBERED:
                del _remembered[next(iter(_remembered))]
            with unobserved():
                _remembered[key] = self._evaluate(block_size)
        return _remembered[key]


def _pair_mask(*args: Any, **kwargs: Any) -> Any:
    """Stand in for `create_mask`. Any caller but `create_block_mask` gets the real mask, and so does the compiler."""
    if torch.compiler.is_dynamo_compiling() or sys._getframe(1).f_code is not torch_flex.create_block_mask.__code__:
        return _create_mask(*args, **kwargs)
    mask_mod, *shape, device = args
    # The CPU stands in for the meta device. It also does for CUDA, which is torch's default here even without a GPU.
    is_missing_gpu = str(device).startswith("cuda") and not torch.cuda.is_available()
    return PairMask(mask_mod, tuple(shape), "cpu" if str(device) == "meta" or is_missing_gpu else device)


def _partial_and_full(is_known: Callable[[Tensor], bool], mask: Tensor | PairMask, *args: Any, **settings: Any) -> Any:
    """Stand in for torch's function that finds a mask's blocks. A mask that stays unevaluated is returned as it is."""
    if not isinstance(mask, PairMask):
        return _to_blocks(mask, *args, **settings)
    blocks = mask.blocks((settings["Q_BLOCK_SIZE"], settings["KV_BLOCK_SIZE"]), is_known)
    if blocks is None:
        return mask, None
    kept, full = blocks
    return (kept & ~full, full) if settings["separate_full_blocks"] else (kept, None)


def _block_mask(blocks: Any, mask_mod: Mod, lengths: tuple[int, int], *block_size: Any) -> torch_flex.BlockMask:
    """Stand in for torch's function that lists the blocks, given the result of `_partial_and_full`."""
    mask, _ = blocks
    if not isinstance(mask, PairMask):
        return _to_block_mask(blocks, mask_mod, lengths, *block_size)
    batch, heads, rows, columns = mask.blocks_shape(block_size)
    lists: list[Any] = []
    # A mask lists its partial and its full blocks by row, and then by column for the backward pass.
    for sides in [(rows, columns)] * 2 + [(columns, rows)] * 2:
        lists.append(torch.full((batch, heads, sides[0]), UNEVALUATED, dtype=torch.int32, device=mask.device))
        lists.append(torch.empty((batch, heads, *sides), dtype=torch.int32, device=mask.device))
    arguments: list[Any] = [lengths, *lists, block_size, mask_mod]
    return torch_flex.BlockMask(*arguments)


def building_masks_in_parts(is_known: Callable[[Tensor], bool] = has_values) -> AbstractContextManager[None]:
    """In a `with` block, `create_block_mask` gives torch's result in little memory. See `PairMask.blocks`."""
    return replacing_flex_attention(
        create_mask=_pair_mask,
        _convert_mask_to_block_mask=partial(_partial_and_full, is_known),
        _create_sparse_block_from_block_mask=_block_mask,
    )


@contextmanager
def leaving_masks_unevaluated() -> Iterator[None]:
    """Skip the work on large masks in a `with` block. Their blocks affect a call's macs, but not its memory."""
    token = _sizes_only.set(True)
    try:
        yield
    finally:
        _sizes_only.reset(token)
