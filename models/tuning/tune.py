"""The tuned path, as changes to a module's layers: folded batch norms, fused blocks and channels-last weights."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from framecost.models.backbones.resnet import Block
from framecost.models.modes import set_training
from framecost.models.parts.shifts import FusedShift, InPlaceShift, TemporalShift
from framecost.models.tuning.merging import Dataflow, merge
from framecost.models.tuning.packed import Packed, PackedConv, pack

# Exact classes, as a subclass may do more: timm's batch norms hold an activation.
_NORMS = {nn.Conv1d: nn.BatchNorm1d, nn.Conv2d: nn.BatchNorm2d, nn.Conv3d: nn.BatchNorm3d}


def folded_weights(tensors: Sequence[Tensor | None], eps: float) -> tuple[Tensor, Tensor]:
    """The weight and the bias of a convolution that also does its batch norm's work.

    The `tensors` are the convolution's weight and bias, and the norm's mean, variance, weight and bias.
    """
    # In float32 or better, since a half-precision scale would cost accuracy for nothing.
    dtype = cast(Tensor, tensors[0]).dtype
    widened: list[Any] = [
        each if each is None else each.to(torch.promote_types(dtype, torch.float32)) for each in tensors
    ]
    weight, bias, mean, variance, scale, offset = widened
    weight, bias = fuse_conv_bn_weights(weight, bias, mean, variance, eps, scale, offset)
    return weight.detach().to(dtype), bias.detach().to(dtype)


def fold(layer: Any, norm: Any) -> bool:
    """Fold a batch norm into the layer before it. If this returns True, the caller must remove `norm`."""
    if type(norm) is not _NORMS.get(type(layer)) or norm.running_var is None:
        return False
    tensors = (layer.weight, layer.bias, norm.running_mean, norm.running_var, norm.weight, norm.bias)
    layer.weight, layer.bias = (nn.Parameter(each, requires_grad=False) for each in folded_weights(tensors, norm.eps))
    return True


class FusedBlock(Block):
    """Every activation rides on its convolution, and the last convolution adds itself to the shortcut in place."""

    def finish(self, branch: Tensor, x: Tensor) -> Tensor:
        shortcut = x if self.downsample is None else self.downsample(x)
        result: Tensor = self.conv3(self.conv2(branch), shortcut) if self.bottleneck else self.conv2(branch, shortcut)
        return result


def _numbers(block: Block) -> str:
    return "123" if block.bottleneck else "12"


def convolutions_of(block: Block) -> list[Any]:
    return [getattr(block, f"conv{number}") for number in _numbers(block)]


def fold_block(block: Block) -> int:
    """Fold a block's batch norms, and return how many."""
    folded = [n for n in _numbers(block) if fold(getattr(block, f"conv{n}"), getattr(block, f"bn{n}"))]
    for number in folded:
        setattr(block, f"bn{number}", nn.Identity())
    return len(folded)


def fuse_block(block: Block) -> bool:
    folded = all(type(getattr(block, f"bn{number}")) is nn.Identity for number in _numbers(block))
    if not folded or not all(isinstance(conv, PackedConv) for conv in convolutions_of(block)):
        return False
    for conv in convolutions_of(block):
        conv.activation = "relu"
    block.__class__ = FusedBlock
    return True


def choose_shift(block: Block) -> str | None:
    """Give a block the shift that suits its kernels. The fused shift needs strided matrix products, which oneDNN's
    kernels do not take. Beside those it is faster to move the shifted channels and keep the kernel."""
    shift = block.temporal
    if not isinstance(shift, TemporalShift):
        return None
    fused = block.bottleneck and not isinstance(block.conv1, PackedConv)
    shift.__class__ = FusedShift if fused else InPlaceShift
    return "fused" if fused else "in-place"


CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def to_channels_last(module: nn.Module) -> int:
    """Make convolutions' weights channels-last, which keeps their outputs, and the layers after them, in that
    format."""
    convolutions = [m for m in module.modules() if isinstance(m, nn.modules.conv._ConvNd)]
    convolutions = [layer for layer in convolutions if layer.weight.dim() in CHANNELS_LAST]
    for layer in convolutions:
        if not isinstance(layer, Packed):
            layer.weight.data = layer.weight.data.to(memory_format=CHANNELS_LAST[layer.weight.dim()])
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
    """Tune `module` in place, and list the changes. `call` runs it once, to show which layers feed which."""
    set_training(module, False)
    module.requires_grad_(False)
    done: Counter[str] = Counter()
    flow = Dataflow(module, call)
    layers = [layer for layer in module.modules() if layer in flow.called and layer not in flow.lending]
    blocks = [layer for layer in module.modules() if type(layer) is Block]
    in_blocks = {conv for block in blocks for conv in convolutions_of(block)}

    done["batch norms folded"] = sum(map(fold_block, blocks))
    norms = {layer: flow.only_reader(layer) for layer in set(layers) - in_blocks - flow.mentioned}
    folded = {layer: norm for layer, norm in norms.items() if norm is not None and fold(layer, norm)}
    done["batch norms folded"] += len(folded)
    followers = {layer: [norm] for layer, norm in folded.items()}

    packed = [layer for layer in {*layers, *in_blocks} if pack(layer, convolutions=channels_last)]
    done["weights packed for oneDNN"] = len(packed)
    for layer in set(packed) - in_blocks:
        follower = flow.only_reader(folded.get(layer, layer))
        if isinstance(layer, Packed) and follower is not None and (activation := _activation_of(follower)):
            layer.activation = activation
            followers.setdefault(layer, []).append(follower)
            done["activations fused"] += 1
    merge(module, followers)

    done["residual blocks fused"] = sum(map(fuse_block, blocks))
    done.update(f"shifts made {kind}" for kind in map(choose_shift, blocks) if kind)
    done["convolutions made channels-last"] = to_channels_last(module) if channels_last else 0
    done["attention switched to the fused kernel"] = _fuse_attention(module)
    return [f"{change}: {count}" for change, count in done.items() if count]
