"""Make a network for RGB clips take another number of channels."""

import torch
from torch import nn

from framecost.errors import UnsupportedError
from framecost.models.parts.framewise import Stacked

# A user's block and a network on optical flow never see the clip.
_NOT_ON_THE_CLIP = {"temporal", "motion"}


def take_channels(module: nn.Module, channels: int) -> None:
    """Widen or narrow, in place, the convolutions that read the clip."""
    stacks = {name: layer.frames for name, layer in module.named_modules() if isinstance(layer, Stacked)}
    changed = False
    for name, conv in module.named_modules():
        frames = next((frames for stack, frames in stacks.items() if name.startswith(stack)), 1)
        if isinstance(conv, nn.modules.conv._ConvNd) and conv.in_channels == 3 * frames and conv.groups == 1:
            if not _NOT_ON_THE_CLIP.isdisjoint(name.split(".")) or (stacks.get("") and changed):
                continue
            conv.in_channels, changed = channels * frames, True
            weight = conv.weight.detach()
            reused = torch.arange(conv.in_channels, device=weight.device) % weight.shape[1]
            conv.weight = nn.Parameter(weight.index_select(1, reused) * (3 / channels))
            # transformers' patch embeddings check this.
            if hasattr(parent := module.get_submodule(name.rpartition(".")[0]), "num_channels"):
                vars(parent)["num_channels"] = channels
    if not changed:
        raise UnsupportedError("No convolution of this model reads the three colours. Leave out --channels.")
