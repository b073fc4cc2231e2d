"""VideoMamba (Li et al., 2024): selective scans, both ways, over the patches of all frames in turn."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from framecost.errors import UnsupportedError
from framecost.models.backbones.vit import PATCH, embedding
from framecost.models.entry import Publication
from framecost.models.layouts import Size, fold_frames, require_frames, sides
from framecost.models.parts.mamba import Mamba
from framecost.models.registry import published

PAPER = Publication(
    "Li et al., 2024",
    views=(4, 3),
    note="The printed figure is close to the embedding and the two outer projections alone, as fvcore skips the fused "
    "operator that holds each direction's convolution and projections. Neither count has the scan, whose work is "
    "shown as elementwise operations.",
)
SHARED = {"frames": 16, "size": 224}


class VideoMamba(nn.Module):
    def __init__(self, width: int, depth: int, frames: int, size: Size, classes: int) -> None:
        super().__init__()
        down, across = (side // PATCH for side in sides(size))
        if not down * across:
            raise UnsupportedError(
                f"VideoMamba cuts frames into patches of {PATCH} pixels. Use `--size {PATCH}` or more."
            )
        self.patch_embed = nn.Conv2d(3, width, PATCH, PATCH)
        self.cls_token, self.pos_embed = embedding(1, width), embedding(1 + down * across, width)
        self.time_embed = embedding(frames, width)
        self.blocks = nn.ModuleList(Mamba(width, causal=False) for _ in range(depth))
        self.norm = nn.RMSNorm(width, eps=1e-5)
        self.head = nn.Linear(width, classes)

    def forward(self, clip: Tensor) -> Tensor:
        require_frames(clip, self.time_embed.shape[1])
        patches = self.patch_embed(fold_frames(clip)).flatten(2).transpose(1, 2) + self.pos_embed[:, 1:]
        patches = patches.unflatten(0, (-1, clip.shape[2])) + self.time_embed[:, :, None]
        token = (self.cls_token + self.pos_embed[:, :1]).expand(clip.shape[0], -1, -1)
        tokens = torch.cat([token, patches.flatten(1, 2)], 1)[:, :, None]
        for block in self.blocks:
            tokens = tokens + block(tokens)
        logits: Tensor = self.head(self.norm(tokens[:, 0, 0]))
        return logits


@published("videomamba-ti", replace(PAPER, params_m="7", gmacs="17"), **SHARED)
def videomamba_ti(*, frames: int, size: Size, classes: int) -> VideoMamba:
    """24 two-way selective scans of width 192 over all patches."""
    return VideoMamba(192, 24, frames, size, classes)


@published("videomamba-s", replace(PAPER, params_m="26", gmacs="68"), **SHARED)
def videomamba_s(*, frames: int, size: Size, classes: int) -> VideoMamba:
    """24 two-way selective scans of width 384 over all patches."""
    return VideoMamba(384, 24, frames, size, classes)


@published("videomamba-m", replace(PAPER, params_m="74", gmacs="202"), **SHARED)
def videomamba_m(*, frames: int, size: Size, classes: int) -> VideoMamba:
    """32 two-way selective scans of width 576 over all patches."""
    return VideoMamba(576, 32, frames, size, classes)
