"""What the approaches with sparse attention share. They skip work by giving torch's fused attention only the keys that
some queries see, so they need no compiler."""

from collections import defaultdict
from collections.abc import Sequence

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


class GatheredBlocks(nn.Module):
    """Attention between equal blocks of tokens, in which block `i` sees the blocks that `seen[i]` lists.

    The keys of each block of queries are copied side by side, and blocks that see equally many share a call. A call
    copies no more keys than the sequence has, which bounds the memory of inference.
    """

    order: Tensor
    places: Tensor
    gathered: Tensor

    def __init__(self, seen: Sequence[NDArray[np.int64]]) -> None:
        super().__init__()
        by_count = defaultdict[int, list[int]](list)
        for block, keys in enumerate(seen):
            by_count[len(keys)].append(block)
        calls = []
        for count, blocks in by_count.items():
            most = len(seen) // count
            calls += [blocks[first : first + most] for first in range(0, len(blocks), most)]
        # For each call, the numbers of its blocks of queries and of keys.
        self.query_counts = [len(call) for call in calls]
        self.key_counts = [len(call) * len(seen[call[0]]) for call in calls]
        # The blocks of queries in the order of the calls, each block's place in that order, and the keys of all calls.
        order = np.concatenate(calls)
        gathered = np.concatenate([seen[block] for block in order])
        for name, indices in {"order": order, "places": order.argsort(), "gathered": gathered}.items():
            self.register_buffer(name, torch.tensor(indices), persistent=False)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, is_real: Tensor | None = None) -> Tensor:
        """Attend over (blocks, tokens, heads, d) inputs. `is_real` is (blocks, tokens), and False for padding."""
        heads, width = map(int, query.shape[2:])
        queries = query.index_select(0, self.order).split(self.query_counts)
        attended = []
        for count, own, seen in zip(self.query_counts, queries, self.gathered.split(self.key_counts), strict=True):
            keys = key.index_select(0, seen).view(count, -1, heads, width).transpose(1, 2)
            values = value.index_select(0, seen).view(count, -1, heads, width).transpose(1, 2)
            mask = None if is_real is None else is_real.index_select(0, seen).view(count, 1, 1, -1)
            attended.append(scaled_dot_product_attention(own.transpose(1, 2), keys, values, mask).transpose(1, 2))
            # Otherwise these copies would still be held while the next ones are made.
            del keys, values
        return torch.cat(attended).index_select(0, self.places)
