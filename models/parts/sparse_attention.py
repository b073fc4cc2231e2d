"""What the approaches with sparse attention share. They skip work by giving torch's fused attention only the keys that
some queries see, so they need no compiler."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from framecost.models.backbones.vit import Attention


def overlapping(tokens: Tensor, length: int, step: int) -> Tensor:
    """View (B, L, d) tokens as (B, windows, length, d), with a window at every `step` tokens. Nothing is copied.

    The windows take the place of heads, as the fused kernels have only two batch axes.
    """
    return tokens.unfold(1, length, step).transpose(2, 3)


class PatchAttention(Attention):
    """Attends over (B, T, 1 + N, D) tokens. A subclass says which patches a patch sees.

    A class token has no place among the patches. So it attends to its own frame, and no patch attends to it.
    """

    def attend_to_patches(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The inputs and the result are (B, heads, T, N, D / heads)."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        batch, frames = map(int, x.shape[:2])
        query, key, value = self.split(x.flatten(0, 1))
        class_tokens = self.attend(query[:, :, :1], key, value)
        by_clip = (each[:, :, 1:].unflatten(0, (batch, frames)).transpose(1, 2) for each in (query, key, value))
        patches = self.attend_to_patches(*by_clip).transpose(1, 2).flatten(0, 1)
        return self.join(torch.cat([class_tokens, patches], 2)).view(x.shape)


class _Call(NamedTuple):
    """One call of fused attention: so many blocks of queries, each of which sees so many blocks of keys."""

    queries: int
    keys_each: int


class GatheredBlocks(nn.Module):
    """Attention between equal blocks of tokens, in which block `i` sees the blocks that `seen[i]` lists.

    The keys of each block of queries are copied side by side, and blocks that see equally many share a call.
    """

    order: Tensor
    places: Tensor
    gathered: Tensor

    def __init__(self, seen: Sequence[NDArray[np.int64]]) -> None:
        super().__init__()
        counts = [len(keys) for keys in seen]
        # Training keeps every copy for its backward pass anyway, and so makes the fewest calls.
        self.training_calls = [_Call(queries, keys) for keys, queries in sorted(Counter(counts).items())]
        # In inference a call copies no more keys than the sequence has, which bounds the memory.
        self.inference_calls = []
        for queries, keys in self.training_calls:
            most = len(seen) // keys
            self.inference_calls += [_Call(min(most, queries - done), keys) for done in range(0, queries, most)]
        # The blocks of queries in the order of the calls, each block's place in that order, and the keys of all calls.
        order = np.argsort(counts, kind="stable")
        gathered = np.concatenate([seen[block] for block in order])
        for name, indices in {"order": order, "places": order.argsort(), "gathered": gathered}.items():
            self.register_buffer(name, torch.tensor(indices), persistent=False)

    def _copies(self, tokens: Tensor, calls: Sequence[_Call]) -> Iterator[Tensor]:
        """Yield the (heads, blocks, tokens, d) keys or values of each call."""
        counts = [call.queries * call.keys_each for call in calls]
        if tokens.requires_grad:
            yield from _by_head(tokens, self.gathered).split(counts, 1)
        else:
            yield from (_by_head(tokens, blocks) for blocks in self.gathered.split(counts))

    def forward(self, query: Tensor, key: Tensor, value: Tensor, is_real: Tensor | None = None) -> Tensor:
        """Attend over (blocks, tokens, heads, d) inputs. `is_real` is (blocks, tokens, 1, 1), and False for padding."""
        heads, width = map(int, query.shape[2:])
        calls = self.training_calls if key.requires_grad else self.inference_calls
        queries = _by_head(query, self.order).split([call.queries for call in calls], 1)
        keys = self._copies(key, calls)
        values = self._copies(value, calls)
        masks = None if is_real is None else self._copies(is_real, calls)
        attended = []
        for call, own in zip(calls, queries, strict=True):
            # The heads are the kernel's batch, and the blocks of queries take the place of its heads.
            shape = (heads, call.queries, -1, width)
            mask = None if masks is None else next(masks).view(1, call.queries, 1, -1)
            attended.append(scaled_dot_product_attention(own, next(keys).view(shape), next(values).view(shape), mask))
        return torch.cat(attended, 1).permute(1, 2, 0, 3).index_select(0, self.places)


def _by_head(tokens: Tensor, blocks: Tensor) -> Tensor:
    """Copy some blocks of (blocks, tokens, heads, d), and view them as (heads, blocks, tokens, d)."""
    return tokens.index_select(0, blocks).permute(2, 0, 1, 3)
