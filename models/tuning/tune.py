"""The tuned path, as changes to a module's layers."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from framecost.models.backbones.resnet import Block
from framecost.models.modes import set_training
from framecost.models.tuning import folding
from framecost.models.tuning.dataflow import Dataflow
from framecost.models.tuning.folding import fold
from framecost.models.tuning.merged import merge
from framecost.models.tuning.packed import Packed, pack, use_winograd

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def to_channels_last(module: nn.Module) -> int:
    """Make convolutions' weights channels-last, which keeps their outputs, and the layers after them, in that
    format."""
    convolutions = [m for m in module.modules() if isinstance(m, nn.modules.conv._ConvNd)]
    convolutions = [layer for layer in convolutions if layer.weight.dim() in _CHANNELS_LAST]
    for layer in convolutions:
        if not isinstance(layer, Packed):
            layer.weight.data = layer.weight.data.to(memory_format=_CHANNELS_LAST[layer.weight.dim()])
    return len(convolutions)


def _fuse_attention(module: nn.Module) -> int:
    """Switch on fused attention in timm's and transformers' layers. Ours is always fused."""
    unfused = [layer for layer in module.modules() if getattr(layer, "fused_attn", None) is False]
    unfused = [layer for layer in unfused if type(layer).__module__.startswith("timm.")]
    for layer in unfused:
        vars(layer)["fused_attn"] = True
    models: list[Any] = [layer for layer in module.modules() if getattr(layer, "_supports_sdpa", False)]
    eager = [model for model in models if model.config._attn_implementation == "eager"]
    for model in eager:
        model.set_attn_implementation("sdpa")
    return len(unfused) + len(eager)


def _activation_of(layer: nn.Module | None) -> Any:
    if type(layer) is nn.GELU and layer.approximate == "none":
        return "gelu"
    return "relu" if type(layer) is nn.ReLU else None


def tune(module: nn.Module, call: Callable[[], Any], *, channels_last: bool = True) -> list[str]:
    """Changes `module` in place, and says how. `call` runs it once, to show which layers feed which."""
    set_training(module, False)
    module.requires_grad_(False)
    done: Counter[str] = Counter()
    flow = Dataflow(module, call)
    layers = [layer for layer in module.modules() if layer in flow.called and layer not in flow.lending]
    blocks = [layer for layer in module.modules() if type(layer) is Block]
    in_blocks = {conv for block in blocks for conv in folding.convolutions_of(block)}

    done["batch norms folded"] = sum(map(folding.fold_block, blocks))
    norms = {layer: flow.only_reader(layer) for layer in set(layers) - in_blocks - flow.mentioned}
    folded = {layer: norm for layer, norm in norms.items() if norm is not None and fold(layer, norm)}
    done["batch norms folded"] += len(folded)
    followers = {layer: [norm] for layer, norm in folded.items()}

    packed = [layer for layer in {*layers, *in_blocks} if pack(layer, convolutions=channels_last)]
    done["weights packed for oneDNN"] = len(packed)
    done["Winograd convolutions"] = sum(use_winograd(layer, flow.called.get(layer)) for layer in packed)
    for layer in set(packed) - in_blocks:
        follower = flow.only_reader(folded.get(layer, layer))
        if isinstance(layer, Packed) and follower is not None and (activation := _activation_of(follower)):
            layer.activation = activation
            followers.setdefault(layer, []).append(follower)
            done["activations fused"] += 1
    merge(module, followers)

    done["residual blocks fused"] = sum(map(folding.fuse_block, blocks))
    done.update(f"shifts made {kind}" for kind in map(folding.choose_shift, blocks) if kind)
    done["convolutions made channels-last"] = to_channels_last(module) if channels_last else 0
    done["attention switched to the fused kernel"] = _fuse_attention(module)
    return [f"{change}: {count}" for change, count in done.items() if count]
