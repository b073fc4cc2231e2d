"""Give a transformers model the sizes that its config's `quantization_config` states, without that method's library.

transformers reads those settings only when it loads a checkpoint, so a model that is built from the config alone has
weights of full width. Here its linear layers are replaced by ones of the stored size.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from math import ceil
from typing import Any, NamedTuple

from torch import nn

from framecost.models.outside.quantised_layer import QuantisedLinear, Scratch

Settings = Mapping[str, Any]

_FLOAT16_BYTES = 2
_FLOAT32_BYTES = 4
_INT32_BYTES = 4
# bitsandbytes has a scale for each block of this many 4-bit weights, and a table of their 16 values. With "double
# quantisation" those scales are stored in 8 bits, in blocks of the second size and with a table of 256 values.
_WEIGHT_BLOCK = 64
_SCALE_BLOCK = 256
# With any of these settings, some layers are stored in a way that the formulas below do not describe.
_UNFOLLOWED_SETTINGS = ("dynamic", "lm_head", "llm_int8_has_fp16_weight", "modules_to_convert", "dequantize")
# A model whose stored size is unknown has the reason in this attribute.
_DOUBT_ATTRIBUTE = "_framecost_size_doubt"


def _awq_bytes(settings: Settings, inputs: int, outputs: int) -> int:
    """Each group of inputs has, for each output, a scale in float16 and a zero point that is as wide as a weight."""
    bits = settings.get("bits", 4)
    group_size = settings.get("group_size", 128)
    # A group size of -1 puts all inputs in one group.
    groups = outputs * (ceil(inputs / group_size) if group_size > 0 else 1)
    return int(ceil((inputs * outputs + groups) * bits / 8) + groups * _FLOAT16_BYTES)


def _gptq_bytes(settings: Settings, inputs: int, outputs: int) -> int:
    """GPTQ stores what AWQ does, and the number of each input's group."""
    return _awq_bytes(settings, inputs, outputs) + inputs * _INT32_BYTES


def _fp8_bytes(settings: Settings, inputs: int, outputs: int) -> int:
    """Each block of weights has a scale in float32. Without a block size, the whole weight has one."""
    block_outputs, block_inputs = settings.get("weight_block_size", (128, 128)) or (outputs, inputs)
    return int(inputs * outputs + ceil(outputs / block_outputs) * ceil(inputs / block_inputs) * _FLOAT32_BYTES)


def _bitsandbytes_8bit_bytes(settings: Settings, inputs: int, outputs: int) -> int:
    return inputs * outputs + outputs * _FLOAT32_BYTES


def _bitsandbytes_4bit_bytes(settings: Settings, inputs: int, outputs: int) -> int:
    blocks = ceil(inputs * outputs / _WEIGHT_BLOCK)
    values_and_table = ceil(inputs * outputs / 2) + 16 * _FLOAT32_BYTES
    if not settings.get("bnb_4bit_use_double_quant"):
        return values_and_table + blocks * _FLOAT32_BYTES
    # The scales have scales of their own, their table, and their mean.
    return values_and_table + blocks + (ceil(blocks / _SCALE_BLOCK) + 256 + 1) * _FLOAT32_BYTES


class _Method(NamedTuple):
    """A method of quantisation. `stored_bytes` is given the settings and a linear layer's inputs and outputs."""

    stored_bytes: Callable[[Settings, int, int], int]
    scratch: Scratch


_METHODS = {
    "awq": _Method(_awq_bytes, "dequantised weight"),
    "gptq": _Method(_gptq_bytes, "dequantised weight"),
    "fp8": _Method(_fp8_bytes, "8-bit input"),
    "bitsandbytes 4-bit": _Method(_bitsandbytes_4bit_bytes, "dequantised weight"),
    "bitsandbytes 8-bit": _Method(_bitsandbytes_8bit_bytes, "8-bit input and integer sums"),
}


def quantisation_settings(config: Any) -> Settings | None:
    """Return the `quantization_config` of a config or of its language model, or None if it has none."""
    for part in (config, config.get_text_config()):
        if settings := getattr(part, "quantization_config", None):
            return settings if isinstance(settings, Mapping) else dict(settings.to_dict())
    return None


def _method_name(settings: Settings) -> str:
    # bitsandbytes' older configs have no "quant_method".
    for bits in (4, 8):
        if settings.get(f"load_in_{bits}bit"):
            return f"bitsandbytes {bits}-bit"
    return str(settings.get("quant_method")).lower()


def _without_containers(name: str) -> str:
    """Drop the parts of a layer's name that differ between transformers' releases, and so between checkpoints."""
    return ".".join(part for part in name.split(".") if part not in ("model", "language_model"))


def _is_listed(name: str, entries: Sequence[str]) -> bool:
    """Whether a config's list names this layer or one around it, in whole, in part or by a regular expression."""
    for entry in entries:
        if f".{entry}." in f".{name}." or f"{_without_containers(name)}.".startswith(f"{_without_containers(entry)}."):
            return True
        if "*" in entry and re.search(rf"(?:{entry.lstrip('*')})(?:(?<=\.)|\.|$)", name):
            return True
    return False


def _gptq_layers(model: Any, settings: Settings, linear: dict[str, nn.Linear]) -> list[str]:
    """GPTQ quantises the layers in the blocks of a language model, or those of them that the settings name."""
    lists = [] if not hasattr(model, "get_decoder") else model.get_decoder().children()
    in_blocks = {id(layer) for blocks in lists if isinstance(blocks, nn.ModuleList) for layer in blocks.modules()}
    if blocks_name := settings.get("block_name_to_quantize"):
        names = [name for name in linear if _is_listed(name, [blocks_name])]
    else:
        names = [name for name, layer in linear.items() if id(layer) in in_blocks]
    if groups := settings.get("modules_in_block_to_quantize"):
        return [name for name in names if any(_is_listed(name, group) for group in groups)]
    return names


def _quantised_layers(model: Any, settings: Settings) -> list[str]:
    """List the names of the linear layers that the method quantises."""
    linear = {name: layer for name, layer in model.named_modules() if type(layer) is nn.Linear}
    method = _method_name(settings)
    if method == "gptq":
        return _gptq_layers(model, settings, linear)
    lists = (settings.get(key) for key in ("llm_int8_skip_modules", "modules_to_not_convert", "ignored_layers"))
    listed = next((names for names in lists if names is not None), None)
    # A weight that is tied to an embedding keeps its width.
    kept = [layer.weight for layer in model.modules() if isinstance(layer, nn.Embedding)]
    # So does the model's head, unless the settings have a list of their own. AWQ adds the head to any list.
    if listed is None or method == "awq":
        head = model.get_output_embeddings()
        kept.append(list(model.parameters())[-1])
        if head is not None:
            kept.append(head.weight)
    kept_ids = set(map(id, kept))
    skipped = [*(listed or ()), *(model._keep_in_fp32_modules or ())]
    candidates = (name for name, layer in linear.items() if id(layer.weight) not in kept_ids)
    return [name for name in candidates if not _is_listed(name, skipped)]


def _unfollowed_part(model: Any, settings: Settings) -> str | None:
    """Name what the settings ask for that has no formula here, or return None if they can be followed."""
    method = _method_name(settings)
    if method not in _METHODS:
        return f"the method {method!r}"
    if key := next(filter(settings.get, _UNFOLLOWED_SETTINGS), None):
        return f"{method} with `{key}`"
    # transformers keeps all the experts of a layer in one tensor, and not in linear layers.
    if any(".experts." in name and weight.dim() > 2 for name, weight in model.named_parameters()):
        return f"{method} for a mixture of experts"
    if not _quantised_layers(model, settings):
        return f"{method} for this kind of model"
    return None


def apply_stored_sizes(model: Any, settings: Settings) -> None:
    """Replace the layers that the settings quantise. If that cannot be done, `why_size_is_unknown` gives the cause."""
    if unfollowed := _unfollowed_part(model, settings):
        vars(model)[_DOUBT_ATTRIBUTE] = (
            f"Its memory is not estimated, as the stored size of its weights is unknown: its quantization_config asks "
            f"for {unfollowed}. Measure it with `--weights pretrained`."
        )
        return
    method = _METHODS[_method_name(settings)]
    for name in _quantised_layers(model, settings):
        layer = model.get_submodule(name)
        stored_bytes = method.stored_bytes(settings, layer.in_features, layer.out_features)
        model.set_submodule(name, QuantisedLinear(layer, stored_bytes, method.scratch))


def why_size_is_unknown(module: nn.Module) -> str | None:
    """Say why the module's weights are wider than those of its checkpoint, or return None if they are not."""
    return next(filter(None, (vars(layer).get(_DOUBT_ATTRIBUTE) for layer in module.modules())), None)
