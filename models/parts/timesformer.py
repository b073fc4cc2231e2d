"""A ViT over the patches of all frames (Bertasius et al., 2021)."""

from typing import Literal

import torch
from torch import Tensor, nn

from framecost.models.backbones.vit import Attention, Block, ViT, ViTConfig, embedding, layer_norm
from framecost.models.parts.clips import Size, fold_frames, require_frames


class DividedBlock(Block):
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

        x = torch.cat([token, patches.flatten(1, 2)], 1)
        result: Tensor = x + self.mlp(self.norm2(x))
        return result


class TimeSformer(ViT):
    def __init__(
        self,
        config: ViTConfig,
        attention: Literal["space", "joint", "divided"],
        *,
        frames: int,
        size: Size,
        classes: int,
        time_embedding: bool = True,
    ) -> None:
        super().__init__(config, size=size, classes=classes, block=DividedBlock if attention == "divided" else Block)
        self.attention = attention
        self.time_embed = embedding(frames, config.width) if time_embedding and attention != "space" else None
        # A place to read the last block's patch tokens as (B, T, N, D).
        self.patch_tokens = nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        if self.time_embed is not None:
            require_frames(x, self.time_embed.shape[1])
        frames = x.shape[2]
        tokens = self.embed(fold_frames(x))
        token = self._within_frames(tokens, frames) if self.attention == "space" else self._across(tokens, frames)
        result: Tensor = self.head(self.norm(token))
        return result

    def through_blocks(self, tokens: Tensor, frames: int) -> Tensor:
        """The blocks on (B*T, 1 + N, D) tokens, each frame on its own."""
        result: Tensor = self.blocks(tokens)
        return result

    def _within_frames(self, tokens: Tensor, frames: int) -> Tensor:
        by_frame: Tensor = self.through_blocks(tokens, frames).unflatten(0, (-1, frames))
        self.patch_tokens(by_frame[:, :, 1:])
        return by_frame[:, :, 0].mean(1)

    def _across(self, tokens: Tensor, frames: int) -> Tensor:
        tokens = tokens.unflatten(0, (-1, frames))
        patches = tokens[:, :, 1:].transpose(1, 2)
        if self.time_embed is not None:
            patches = patches + self.time_embed
        tokens = torch.cat([tokens[:, 0, :1], patches.flatten(1, 2)], 1)
        for block in self.blocks:
            tokens = block(tokens, frames) if self.attention == "divided" else block(tokens)
        self.patch_tokens(tokens[:, 1:].unflatten(1, (-1, frames)).transpose(1, 2))
        return tokens[:, 0]
