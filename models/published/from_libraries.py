"""Published transformers that torchvision and transformers build. They download nothing."""

from typing import Any

from torch import Tensor, nn

from framecost.models.entry import Publication
from framecost.models.layouts import Size
from framecost.models.outside.hub import classifier
from framecost.models.outside.zoos import library, torchvision_entry
from framecost.models.protocol import Protocol, of_imagenet
from framecost.models.registry import published

_BY_TORCHVISION: dict[str, Any] = {"resize": (256,), "crop": 224, "rounds_as_torchvision": True}
SWIN = Publication(
    "Liu et al., 2022",
    params_m="28.2",
    gmacs="88",
    views=(4, 3),
    checked_against="torchvision's swin3d_t",
    note="torchvision's metadata gives 43.88 G, which is the cost of 16 frames. The paper's figure is for 32.",
)
MVIT = Publication(
    "Li et al., 2022", params_m="34.5", gmacs="64", views=(5, 1), checked_against="torchvision's mvit_v2_s"
)
VIDEOMAE = Publication(
    "Tong et al., 2022", params_m="87", gmacs="180", views=(5, 3), checked_against="transformers' VideoMAE"
)
VIVIT = Publication(
    "Arnab et al., 2021",
    params_m="88.9",
    gmacs="455.2",
    views=(4, 3),
    checked_against="transformers' ViViT",
    note="The parameters agree if the printed figure is truncated. The printed cost is of the authors' JAX model. "
    "It probably includes softmax and normalisation, which are no macs, but the paper does not say.",
)
VJEPA = Publication(
    "Assran et al., 2025",
    checked_against="transformers' V-JEPA 2",
    note="Its parameters include the 22 M of the predictor, which only pretraining runs.",
)


class Logits(nn.Module):
    """A classifier of transformers', which reads (B, T, C, H, W), with the interface of ours."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, clip: Tensor) -> Tensor:
        logits: Tensor = self.model(clip.transpose(1, 2)).logits
        return logits


def _from_transformers(kind: str, frames: int, size: Size, classes: int, **settings: Any) -> Logits:
    return Logits(classifier(library("transformers").AutoConfig.for_model(kind, **settings), frames, size, classes))


@published("swin3d-t", SWIN, needs="torchvision", frames=32, size=224, protocol=of_imagenet(**_BY_TORCHVISION, rate=15))
def swin3d_t(*, frames: int, size: Size, classes: int) -> Any:
    """Video Swin-T: attention in shifted windows of 8 × 7 × 7 tubelets."""
    return torchvision_entry("swin3d_t").build(frames=frames, size=size, classes=classes)


@published("mvit-v2-s", MVIT, needs="torchvision", frames=16, size=224, protocol=Protocol(**_BY_TORCHVISION, rate=7.5))
def mvit_v2_s(*, frames: int, size: Size, classes: int) -> Any:
    """MViTv2-S: attention over pooled keys and values, at four scales."""
    return torchvision_entry("mvit_v2_s").build(frames=frames, size=size, classes=classes)


@published(
    "videomae-b", VIDEOMAE, needs="transformers", frames=16, size=224, min_frames=2, protocol=of_imagenet(stride=4)
)
def videomae_b(*, frames: int, size: Size, classes: int) -> Logits:
    """ViT-B with joint attention over tubelets, and their mean in the classifier."""
    model = _from_transformers("videomae", frames, size, classes)
    # The published model's keys have no bias. Some releases of transformers, such as 5.17, give them one.
    for name, layer in model.named_modules():
        if name.endswith(".key"):
            layer.register_parameter("bias", None)
    return model


@published("vivit-b", VIVIT, needs="transformers", frames=32, size=224, min_frames=2)
def vivit_b(*, frames: int, size: Size, classes: int) -> Logits:
    """ViViT-B/16x2: joint attention over tubelets, with a class token."""
    return _from_transformers("vivit", frames, size, classes)


@published("vjepa2-l", VJEPA, needs="transformers", frames=16, size=256, classes=174, min_frames=2)
def vjepa2_l(*, frames: int, size: Size, classes: int) -> Logits:
    """V-JEPA 2's ViT-L with rotary embeddings, and its attentive classifier."""
    return _from_transformers("vjepa2", frames, size, classes)
