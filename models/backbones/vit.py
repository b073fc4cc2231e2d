"""The Vision Transformer (Dosovitskiy et al., 2021) with timm's parameter names."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from framecost.errors import UnsupportedError
from framecost.models.layouts import Size, sides

PATCH = 16


@dataclass(frozen=True)
class ViTConfig:
    width: int
    heads: int
    depth: int = 12
    # The side of a patch, in pixels.
    patch: int = PATCH


VITS = {"vit-ti16": ViTConfig(192, 3), "vit-s16": ViTConfig(384, 6), "vit-b16": ViTConfig(768, 12)}


def embedding(rows: int, width: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(1, rows, width).normal_(std=0.02))


def layer_norm(width: int) -> nn.LayerNorm:
    return nn.LayerNorm(width, eps=1e-6)


def patch_grid(config: ViTConfig, size: Size) -> tuple[int, int]:
    """The rows and the columns of patches in a frame."""
    patch = config.patch
    if uneven := [side for side in sides(size) if side % patch]:
        nearest = dict.fromkeys(str(max(1, round(side / patch)) * patch) for side in sides(size))
        raise UnsupportedError(
            f"A ViT cuts frames into patches of {patch} pixels, and {uneven[0]} is not a multiple of that. "
            f"Use `--size {'x'.join(nearest)}`."
        )
    return sides(size)[0] // patch, sides(size)[1] // patch


class Attention(nn.Module):
    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.proj = nn.Linear(config.width, config.width)

    def split(self, x: Tensor) -> tuple[Tensor, ...]:
        """Queries, keys and values of (B, L, D) tokens, each (B, heads, L, D / heads)."""
        projected: Tensor = self.qkv(x)
        return tuple(projected.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind())

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return nn.functional.scaled_dot_product_attention(query, key, value)

    def join(self, x: Tensor) -> Tensor:
        result: Tensor = self.proj(x.transpose(1, 2).flatten(2))
        return result

    def forward(self, x: Tensor) -> Tensor:
        return self.join(self.attend(*self.split(x)))


class Block(nn.Module):
    def __init__(self, config: ViTConfig, attention: Attention | None = None) -> None:
        super().__init__()
        width = config.width
        self.norm1 = layer_norm(width)
        self.attn = attention or Attention(config)
        self.norm2 = layer_norm(width)
        self.mlp = nn.Sequential(
            OrderedDict(fc1=nn.Linear(width, 4 * width), act=nn.GELU(), fc2=nn.Linear(4 * width, width))
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.feed_forward(x + self.attn(self.norm1(x)))

    def feed_forward(self, x: Tensor) -> Tensor:
        result: Tensor = x + self.mlp(self.norm2(x))
        return result


class ViT(nn.Module):
    """Images to the class token's features, or to logits if `classes` is given. `altered` are its first blocks."""

    def __init__(
        self, config: ViTConfig, *, size: Size, classes: int | None = None, altered: Iterable[Block] = ()
    ) -> None:
        super().__init__()
        self.num_features = config.width
        self.grid = patch_grid(config, size)
        self.patches = self.grid[0] * self.grid[1]
        self.cls_token = embedding(1, config.width)
        self.pos_embed = embedding(self.patches + 1, config.width)
        self.patch_embed = nn.Sequential(OrderedDict(proj=nn.Conv2d(3, config.width, config.patch, config.patch)))
        self.blocks = nn.Sequential(*altered)
        self.blocks.extend(Block(config) for _ in range(len(self.blocks), config.depth))
        self.norm = layer_norm(config.width)
        self.head = nn.Linear(config.width, classes) if classes else nn.Identity()

    def embed(self, images: Tensor) -> Tensor:
        patches = self.patch_embed(images).flatten(2).transpose(1, 2)
        return torch.cat([self.cls_token.expand(images.shape[0], -1, -1), patches], 1) + self.pos_embed

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.head(self.norm(self.blocks(self.embed(x)))[:, 0])
        return result
