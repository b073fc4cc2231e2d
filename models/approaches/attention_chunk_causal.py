"""Attention by chunks of frames, after Self-Forcing (Huang et al., 2025) and LongLive (Yang et al., 2025).

A chunk sees all of itself, the few chunks before it, and the first chunk, which LongLive calls the sink. In a stream,
the chunk whose frames are still arriving is "open", and those before it are "closed".
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from framecost.models.backbones.catalog import ViTName, altered_blocks, vit_config
from framecost.models.backbones.vit import Attention, ViTConfig
from framecost.models.claims import (
    NO_EXTRA_PARAMETERS,
    WINDOW_GROWTH,
    Claim,
    Trial,
    first_products,
    order_is,
    sees_whole_clip,
    token_width,
)
from framecost.models.entry import Count
from framecost.models.layouts import Size
from framecost.models.parts.framewise import pool_step
from framecost.models.parts.sparse_attention import overlapping
from framecost.models.parts.timesformer import TOKENS, ClipBlock, SinusoidViT
from framecost.models.registry import modern

# The keys and the values of `window` chunks: the first chunk, and then the latest ones, oldest first.
Cache = tuple[Tensor, Tensor]


class CacheUse(NamedTuple):
    """How every block uses its cache in one step. Places count through the cache, and then the open chunk."""

    # Whether each token is seen, as (1, tokens).
    is_seen: Tensor
    # The places of the chunks that form the next cache.
    kept: Tensor


class ChunkAttention(Attention):
    """Attends over (B, T, n, D) tokens. A chunk sees the first one, and `window` chunks that end with itself."""

    def __init__(self, config: ViTConfig, chunk: int, window: int) -> None:
        super().__init__(config)
        self.chunk = chunk
        self.window = window

    def _calls(self, frames: int) -> list[range]:
        """Group the chunks into calls of fused attention, in each of which all chunks have equal sizes."""
        chunks = math.ceil(frames / self.chunk)
        whole = frames // self.chunk
        # Each early chunk sees all frames up to its own end, and so has a length of its own.
        early = min(self.window + 1, chunks)
        # A later one sees a copy of window + 1 chunks. A call copies about as many keys as the clip has.
        most = math.ceil(chunks / (self.window + 1))
        calls = [range(index, index + 1) for index in range(early)]
        calls += [range(first, min(first + most, whole)) for first in range(early, whole, most)]
        if early <= whole < chunks:
            calls.append(range(whole, chunks))
        return calls

    def _seen_by(self, chunks: range, tokens: Tensor, chunk_length: int) -> Tensor:
        """Of (B, L, d) keys or values, the (B, chunks, seen, d) that each of these chunks sees."""
        end = min(chunks.stop * chunk_length, int(tokens.shape[1]))
        if chunks.start <= self.window:
            return tokens[:, None, :end]
        start = (chunks.start - self.window + 1) * chunk_length
        latest = overlapping(tokens[:, start:end], min(self.window * chunk_length, end - start), chunk_length)
        first = tokens[:, None, :chunk_length].expand(-1, len(chunks), -1, -1)
        return torch.cat([first, latest], 2)

    def forward(self, x: Tensor) -> Tensor:
        batch, frames, tokens = map(int, x.shape[:3])
        length = self.chunk * tokens
        query, key, value = (each.flatten(0, 1) for each in self.split(x.flatten(1, 2)))
        attended = []
        for chunks in self._calls(frames):
            queries = query[:, chunks.start * length : chunks.stop * length].unflatten(1, (len(chunks), -1))
            seen = (self._seen_by(chunks, each, length) for each in (key, value))
            attended.append(self.attend(queries, *seen).flatten(1, 2))
        return self.join(torch.cat(attended, 1).unflatten(0, (batch, -1))).view(x.shape)

    def step(self, x: Tensor, cache: Cache | None, use: CacheUse) -> tuple[Tensor, Cache]:
        """Attend from one chunk's (B, L, D) tokens. The cache starts at its full size, so every step costs the same."""
        query, key, value = self.split(x)
        if cache is None:
            blank = key.new_zeros(*key.shape[:2], self.window * x.shape[1], key.shape[3])
            cache = blank, blank
        key = torch.cat([cache[0], key], 2)
        value = torch.cat([cache[1], value], 2)
        attended = scaled_dot_product_attention(query, key, value, use.is_seen)

        def kept(tokens: Tensor) -> Tensor:
            by_chunk: Tensor = tokens.unflatten(2, (self.window + 1, -1))
            return by_chunk.index_select(2, use.kept).flatten(2, 3)

        return self.join(attended), (kept(key), kept(value))


class ChunkBlock(ClipBlock):
    attn: ChunkAttention

    def step(self, x: Tensor, cache: Cache | None, use: CacheUse) -> tuple[Tensor, Cache]:
        """Run one chunk's (B × chunk, n, D) tokens."""
        by_chunk = self.norm1(x).unflatten(0, (-1, self.attn.chunk)).flatten(1, 2)
        attended, cache = self.attn.step(by_chunk, cache, use)
        return self.feed_forward(x + attended.view(x.shape)), cache


class ChunkViT(SinusoidViT):
    """Its time embedding is of a frame's place in its chunk, so a stream can go on for ever."""

    def __init__(
        self, config: ViTConfig, *, frames: int, size: Size, classes: int, chunk: int, window: int, blocks: int
    ) -> None:
        altered = (ChunkBlock(config, ChunkAttention(config, chunk, window)) for _ in range(blocks))
        super().__init__(config, "space", frames=frames, size=size, classes=classes, altered=altered)
        self.chunk = chunk
        self.window = window

    def positions(self, frames: int, device: torch.device, dtype: torch.dtype) -> Tensor:
        return super().positions(frames, device, dtype) % self.chunk

    def _cache_use(self, has_arrived: Tensor, closed: Tensor) -> CacheUse:
        """`has_arrived` marks the open chunk's frames so far, and `closed` is the number of chunks before it."""
        places = torch.arange(self.window, device=closed.device)
        is_first = places == 0
        # Place p holds the chunk from window − p chunks ago. If that is the first chunk, place 0 has it already.
        is_filled = closed > torch.where(is_first, 0, self.window - places)
        frames_seen = torch.cat([is_filled[:, None].expand(-1, self.chunk).flatten(), has_arrived])
        is_seen = frames_seen[:, None].expand(-1, 1 + self.patches).reshape(1, -1)
        # When the open chunk closes, the latest chunks move up by one place. Only the first chunk ever takes place 0.
        once_closed = torch.where(is_first, torch.where(closed == 0, self.window, 0), places + 1)
        return CacheUse(is_seen, torch.where(has_arrived[-1], once_closed, places))

    def step(self, frame: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Take one more frame, and return what `forward` gives for all the frames so far.

        The earlier frames of the open chunk see the new one too, so each step runs that whole chunk. The state holds
        its embedded frames, the next frame's place in it, the blocks' caches, and the closed chunks' mean and number.
        """
        newest = self.embed(frame)[:, None]
        if state is None:
            zero = torch.zeros((), dtype=torch.long, device=frame.device)
            no_mean = torch.zeros_like(newest[:, 0, 0], dtype=torch.promote_types(newest.dtype, torch.float32))
            state = torch.zeros_like(newest), zero, [None] * len(self.blocks), (no_mean, zero)
        embedded, place, caches, (mean, closed) = state
        places = torch.arange(self.chunk, device=frame.device)
        embedded = torch.where((places == place)[:, None, None], newest, embedded)
        has_arrived = places <= place
        use = self._cache_use(has_arrived, closed)

        tokens = self.with_time(embedded.flatten(0, 1), self.chunk)
        next_caches = []
        for block, cache in zip(self.blocks, caches, strict=True):
            tokens, next_cache = (
                block.step(tokens, cache, use) if isinstance(block, ChunkBlock) else (block(tokens), None)
            )
            next_caches.append(next_cache)

        class_tokens = tokens[:, 0].unflatten(0, (-1, self.chunk)).to(mean.dtype)
        arrived = (place + 1).to(mean.dtype)
        open_mean = (class_tokens * has_arrived[:, None]).sum(1) / arrived
        pooled = mean + (open_mean - mean) * (arrived / (closed * self.chunk + arrived))
        _, (mean_once_closed, count_once_closed) = pool_step(open_mean, (mean, closed), "avg")
        closes = has_arrived[-1]
        in_pool = torch.where(closes, mean_once_closed, mean), torch.where(closes, count_once_closed, closed)
        logits = self.head(self.norm(pooled.to(tokens.dtype)))
        return logits, (embedded, (place + 1) % self.chunk, next_caches, in_pool)


def _products(trial: Trial) -> int:
    """A block's products on a clip of whole chunks."""
    chunk = trial.options["chunk"]
    chunk_pairs = sum(min(index + 1, trial.options["window"] + 1) for index in range(trial.frames // chunk))
    return int(2 * chunk_pairs * (chunk * (trial.patches + 1)) ** 2 * token_width(trial))


CLAIMS = [
    NO_EXTRA_PARAMETERS,
    Claim(
        "a chunk sees at most window + 1 chunks, and each costs 2(chunk × (N + 1))²D in a block",
        first_products,
        _products,
        at={"frames": (12, 24), "patches": (49,), "chunk": (3,), "window": (1, 3), "blocks": (1,)},
    ),
    Claim("causal with chunks of one frame", "causal", True, at={"frames": (8,), "chunk": (1,)}),
    Claim("a frame sees the later frames of its chunk", "causal", False, at={"frames": (8,), "chunk": (3,)}),
    sees_whole_clip("field is the whole clip in one layer, as the last chunk sees the first", "blocks.0"),
    order_is("sensitive"),
]


@modern("attention-chunk-causal", growth=WINDOW_GROWTH, baseline="attention-space", claims=CLAIMS, time_layer=TOKENS)
def attention_chunk_causal(
    *,
    frames: int,
    size: Size,
    classes: int,
    backbone: ViTName = "vit-s16",
    chunk: Count = 3,
    window: Count = 3,
    blocks: Count | None = None,
) -> ChunkViT:
    """Attend from each chunk of frames to itself, to the few chunks before it, and to the first."""
    config = vit_config(backbone)
    depth = len(altered_blocks(backbone, blocks))
    return ChunkViT(config, frames=frames, size=size, classes=classes, chunk=chunk, window=window, blocks=depth)
