"""A transformer over time on top of a frame-wise ViT: ViViT's factorised encoder (Arnab et al., 2021)."""

from torch import Tensor, nn

from framecost.models.backbones.catalog import ViTName, vit_config
from framecost.models.backbones.vit import Block, ViTConfig, embedding
from framecost.models.claims import (
    Claim,
    Growth,
    Trial,
    field_is,
    order_is,
    token_width,
)
from framecost.models.entry import Count
from framecost.models.layouts import Size, require_frames
from framecost.models.parts.timesformer import TimeSformer
from framecost.models.registry import modern


class FactorisedViT(TimeSformer):
    def __init__(self, config: ViTConfig, *, frames: int, size: Size, classes: int, layers: int) -> None:
        super().__init__(config, "space", frames=frames, size=size, classes=classes)
        self.frame_embed = embedding(frames, config.width)
        self.temporal = nn.Sequential(*(Block(config) for _ in range(layers)))

    def forward(self, x: Tensor) -> Tensor:
        require_frames(x, self.frame_embed.shape[1])
        return super().forward(x)

    def pooled(self, class_tokens: Tensor) -> Tensor:
        return super().pooled(self.temporal(class_tokens + self.frame_embed))


def _layer_macs(trial: Trial) -> int:
    frames, width = trial.frames, token_width(trial)
    return 12 * frames * width**2 + 2 * frames**2 * width


CLAIMS = [
    Claim(
        "a temporal layer has 12D² weights, and 13D biases and scales",
        lambda trial: trial.params_in("temporal"),
        lambda trial: trial.options["layers"] * token_width(trial) * (12 * token_width(trial) + 13),
        at={"layers": (1, 4)},
    ),
    Claim(
        "a temporal layer costs 12TD² + 2T²D",
        "extra_macs",
        lambda trial: trial.options["layers"] * _layer_macs(trial),
        at={"frames": (4, 16), "layers": (1, 4)},
    ),
    Claim("field is one frame before the temporal layers", lambda trial: trial.receptive_field_at("patch_tokens"), 1),
    field_is("field is the whole clip after them"),
    order_is("sensitive"),
]
GROWTH = Growth("products: TN² + T²", lambda frames, patches: frames * patches**2 + frames**2)


@modern("attention-factorised", growth=GROWTH, baseline="attention-space", claims=CLAIMS, time_layer=("temporal", 1))
def attention_factorised(
    *, frames: int, size: Size, classes: int, backbone: ViTName = "vit-s16", layers: Count = 4
) -> FactorisedViT:
    """Attend within each frame, and then across the frames' class tokens."""
    return FactorisedViT(vit_config(backbone), frames=frames, size=size, classes=classes, layers=layers)
