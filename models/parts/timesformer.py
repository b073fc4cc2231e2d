"""A ViT over the patches of all frames (Bertasius et al., 2021)."""

from collections.abc import Iterable
from itertools import repeat
from typing import Any, Literal

import torch
from torch import Tensor, nn

from framecost.models.backbones.vit import Attention, Block, ViT, ViTConfig, embedding, layer_norm
from framecost.models.layouts import Size, fold_frames, require_frames
from framecost.models.parts.framewise import pool_step

# Where the last block's patch tokens can be read, and their time axis.
TOKENS = ("patch_tokens", 1)


class TemporalBlock(Block):
    """A block that is told how many frames form a clip: `forward(x, frames)`."""


class ClipBlock(TemporalBlock):
    """A block whose attention takes a clip's (B, T, 1 + N, D) tokens."""

    def forward(self, x: Tensor, frames: int = 1) -> Tensor:
        return self.feed_forward(x + self.attn(self.norm1(x).unflatten(0, (-1, frames))).flatten(0, 1))


class AfterTemporalLayer(TemporalBlock):
    """A frame-wise block, after a residual branch that maps (B, T, 1 + N, D) tokens to the same shape."""

    def __init__(self, config: ViTConfig, temporal: nn.Module) -> None:
        super().__init__(config)
        self.temporal = temporal

    def forward(self, x: Tensor, frames: int = 1) -> Tensor:
        return super().forward(x + self.temporal(x.unflatten(0, (-1, frames))).flatten(0, 1))

    def step(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        branch, state = self.temporal.step(x, state)  # type: ignore[operator]
        return super().forward(x + branch), state


class DividedBlock(TemporalBlock):
    """Attends across frames at each position, then within each frame."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__(config)
        self.temporal_norm1 = layer_norm(config.width)
        self.temporal_attn = Attention(config)
        self.temporal_fc = nn.Linear(config.width, config.width)

    def forward(self, x: Tensor, frames: int = 1) -> Tensor:
        batch = x.shape[0]
        token, patches = x[:, :1], x[:, 1:].unflatten(1, (-1, frames))  # (B, N, T, D)
        over_time = self.temporal_attn(self.temporal_norm1(patches).flatten(0, 1))
        patches = patches + self.temporal_fc(over_time).unflatten(0, (batch, -1))

        # Every frame gets a copy of the class token, and the copies are averaged afterwards.
        by_frame = torch.cat([token.unsqueeze(1).expand(-1, frames, -1, -1), patches.transpose(1, 2)], 2)
        over_space = self.attn(self.norm1(by_frame).flatten(0, 1)).unflatten(0, (batch, frames))
        token = token + over_space[:, :, :1].mean(1)
        patches = patches + over_space[:, :, 1:].transpose(1, 2)

        return self.feed_forward(torch.cat([token, patches.flatten(1, 2)], 1))


class TimeSformer(ViT):
    """With "space", each frame is a sequence with its own class token. Otherwise the clip is one sequence: the class
    token, and then the frames of each position in turn."""

    def __init__(
        self,
        config: ViTConfig,
        attention: Literal["space", "joint", "divided"],
        *,
        frames: int,
        size: Size,
        classes: int,
        time_embedding: bool = True,
        altered: Iterable[Block] = (),
    ) -> None:
        if attention == "divided":
            altered = (DividedBlock(config) for _ in range(config.depth))
        super().__init__(config, size=size, classes=classes, altered=altered)
        self.attention = attention
        self.time_embed = embedding(frames, config.width) if time_embedding and attention != "space" else None
        # A place to read the last block's patch tokens as (B, T, N, D).
        self.patch_tokens = nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        if self.time_embed is not None:
            require_frames(x, self.time_embed.shape[1])
        return self.classify(self.embed(fold_frames(x)), x.shape[2])

    def classify(self, tokens: Tensor, frames: int) -> Tensor:
        """Logits from embedded (B*T, 1 + N, D) tokens."""
        token = self._within_frames(tokens, frames) if self.attention == "space" else self._across(tokens, frames)
        result: Tensor = self.head(self.norm(token))
        return result

    def through_blocks(self, tokens: Tensor, frames: int) -> Tensor:
        for block in self.blocks:
            tokens = block(tokens, frames) if isinstance(block, TemporalBlock) else block(tokens)
        return tokens

    def pooled(self, class_tokens: Tensor) -> Tensor:
        """Pool the frames' (B, T, D) class tokens into one."""
        return class_tokens.mean(1)

    def _within_frames(self, tokens: Tensor, frames: int) -> Tensor:
        by_frame: Tensor = self.through_blocks(tokens, frames).unflatten(0, (-1, frames))
        self.patch_tokens(by_frame[:, :, 1:])
        return self.pooled(by_frame[:, :, 0])

    def _as_one_sequence(self, tokens: Tensor, frames: int) -> Tensor:
        """Join the frames' patches behind one class token. The copies on the way are freed before the blocks run."""
        tokens = tokens.unflatten(0, (-1, frames))
        patches = tokens[:, :, 1:].transpose(1, 2)
        if self.time_embed is not None:
            patches = patches + self.time_embed
        return torch.cat([tokens[:, 0, :1], patches.flatten(1, 2)], 1)

    def _across(self, tokens: Tensor, frames: int) -> Tensor:
        tokens = self.through_blocks(self._as_one_sequence(tokens, frames), frames)
        # Merged tokens belong to no frame.
        if tokens.shape[1] == 1 + frames * self.patches:
            self.patch_tokens(tokens[:, 1:].unflatten(1, (-1, frames)).transpose(1, 2))
        return tokens[:, 0]


class SinusoidViT(TimeSformer):
    """A ViT whose time embedding is fixed sinusoids, so that its parameters suit a clip of any length."""

    def positions(self, frames: int, device: torch.device, dtype: torch.dtype) -> Tensor:
        """The position in time that is embedded for each frame."""
        return torch.arange(frames, device=device, dtype=dtype)

    def with_time(self, tokens: Tensor, frames: int) -> Tensor:
        """Add the time embedding to (B*T, 1 + N, D) tokens."""
        exact = torch.promote_types(tokens.dtype, torch.float32)
        half = self.num_features // 2
        steps = self.positions(frames, tokens.device, exact)
        angles = steps[:, None, None] * 1e-4 ** (torch.arange(half, device=tokens.device, dtype=exact) / half)
        moments = torch.cat([angles.sin(), angles.cos()], 2).to(tokens.dtype)
        by_frame: Tensor = tokens.unflatten(0, (-1, frames))
        return (by_frame + moments).flatten(0, 1)

    def through_blocks(self, tokens: Tensor, frames: int) -> Tensor:
        return super().through_blocks(self.with_time(tokens, frames), frames)


class CausalViT(TimeSformer):
    """A frame-wise ViT whose temporal blocks look only back, and have a `step(x, state)`."""

    def step(self, frame: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Take one more frame, and return what `forward` gives for all the frames so far."""
        in_blocks, in_pool = state or (repeat(None), None)
        tokens, kept = self.embed(frame), []
        for block, earlier in zip(self.blocks, in_blocks, strict=False):
            tokens, own = block.step(tokens, earlier) if isinstance(block, TemporalBlock) else (block(tokens), None)  # type: ignore[operator]
            kept.append(own)
        token, in_pool = pool_step(tokens[:, 0], in_pool, "avg")
        return self.head(self.norm(token)), (kept, in_pool)
