"""Are our networks as fast as the library ones that they mirror? Times each pair in alternation."""

import math
import statistics
import time

import timm
import torch
import torchvision
from transformers import TimesformerConfig, TimesformerForVideoClassification

import framecost
from framecost.models.backbones.resnet import RESNETS, ResNet
from framecost.models.backbones.vit import VITS, ViT

SECONDS = 20


def seconds(module: torch.nn.Module, x: torch.Tensor) -> float:
    start = time.perf_counter()
    module(x)
    return time.perf_counter() - start


def compare(name: str, ours: tuple, theirs: tuple) -> None:
    for module, x in (ours, theirs):
        seconds(module.eval(), x)
    logs, deadline = [], time.monotonic() + SECONDS
    while time.monotonic() < deadline or len(logs) < 5:
        a, b, c, d = (seconds(*side) for side in (ours, theirs, theirs, ours))
        logs.append(math.log(a * d / (b * c)) / 2)
    margin = 2 * statistics.stdev(logs) / math.sqrt(len(logs))
    print(f"{name}: {math.expm1(statistics.mean(logs)):+.1%} ± {margin:.1%}")


@torch.no_grad()
def main() -> None:
    images, clip = torch.randn(4, 3, 112, 112), torch.randn(1, 3, 4, 112, 112)
    for name, config in RESNETS.items():
        compare(name, (ResNet(config, classes=1000), images), (torchvision.models.get_model(name), images))
    their_vit = timm.create_model("vit_small_patch16_224", img_size=112)
    compare("vit-s16", (ViT(VITS["vit-s16"], size=112, classes=1000), images), (their_vit, images))
    for kind in ("space", "joint", "divided"):
        attention = "space_only" if kind == "space" else f"{kind}_space_time"
        config = TimesformerConfig(image_size=112, num_frames=4, num_labels=400, attention_type=attention)
        ours = framecost.create(f"timesformer-{kind}", frames=4, size=112)
        theirs = TimesformerForVideoClassification(config)
        compare(f"timesformer-{kind}", (ours, clip), (theirs, clip.transpose(1, 2).contiguous()))


if __name__ == "__main__":
    main()
