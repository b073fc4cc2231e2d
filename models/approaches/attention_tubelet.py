"""Joint attention over tubelets, as in ViViT (Arnab et al., 2021) and VideoMAE (Tong et al., 2022)."""

import math

import torch
from torch import Tensor, nn

from framecost.models.backbones.catalog import ViTName, vit_config
from framecost.models.backbones.vit import PATCH, ViTConfig
from framecost.models.claims import (
    Claim,
    Growth,
    field_is,
    order_is,
)
from framecost.models.entry import Count
from framecost.models.layouts import Size, require_frames
from framecost.models.parts.timesformer import TOKENS, TimeSformer
from framecost.models.registry import modern


class TubeletViT(TimeSformer):
    """A token stands for a patch of `tubelet` frames. The last frame is repeated to fill the last tubelet."""

    def __init__(self, config: ViTConfig, *, frames: int, size: Size, classes: int, tubelet: int) -> None:
        self.frames, self.steps = frames, math.ceil(frames / tubelet)
        super().__init__(config, "joint", frames=self.steps, size=size, classes=classes)
        self.missing = self.steps * tubelet - frames
        self.patch_embed.proj = nn.Conv3d(3, config.width, (tubelet, PATCH, PATCH), (tubelet, PATCH, PATCH))

    def forward(self, x: Tensor) -> Tensor:
        require_frames(x, self.frames)
        if self.missing:
            x = torch.cat([x, x[:, :, -1:].expand(-1, -1, self.missing, -1, -1)], 2)
        patches = self.patch_embed(x).flatten(3).permute(0, 2, 3, 1).flatten(0, 1)
        tokens = torch.cat([self.cls_token.expand(patches.shape[0], -1, -1), patches], 1) + self.pos_embed
        return self.classify(tokens, self.steps)


CLAIMS = [
    Claim(
        "its blocks cost what joint attention's do on T / tubelet frames",
        lambda trial: trial.macs_in("blocks"),
        lambda trial: trial.other("attention-joint", frames=trial.frames // trial.options["tubelet"]).macs_in("blocks"),
        at={"frames": (8, 16), "tubelet": (2, 4)},
    ),
    field_is("field is the whole clip"),
    order_is("sensitive"),
]
GROWTH = Growth("products: (NT / tubelet)²", lambda frames, patches: (frames * patches) ** 2)


@modern("attention-tubelet", growth=GROWTH, baseline="attention-space", claims=CLAIMS, time_layer=TOKENS)
def attention_tubelet(
    *, frames: int, size: Size, classes: int, backbone: ViTName = "vit-s16", tubelet: Count = 2
) -> TubeletViT:
    """Embed patches that span several frames, and attend over all of them at once."""
    return TubeletViT(vit_config(backbone), frames=frames, size=size, classes=classes, tubelet=tubelet)
