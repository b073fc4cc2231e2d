"""The forms of MODEL that lie outside the registry."""

from collections.abc import Callable
from functools import partial

from framecost.models.entry import Entry
from framecost.models.outside import zoos
from framecost.models.outside.blocks import block_entry
from framecost.models.outside.factories import factory_entry
from framecost.models.outside.hub import transformers_entry
from framecost.models.outside.onnx_file import onnx_entry

_PREFIXES: dict[str, Callable[[str], Entry]] = {
    "torchvision": zoos.torchvision_entry,
    "timm": zoos.timm_entry,
    "hf": transformers_entry,
    "residual": partial(block_entry, "residual"),
    "features": partial(block_entry, "features"),
    "blocks": partial(block_entry, "blocks"),
}


def outside_entry(reference: str) -> Entry:
    """Imports the code that the reference names."""
    if reference.lower().endswith(".onnx"):
        return onnx_entry(reference)
    prefix, _, rest = reference.partition(":")
    # A user's module may be called `features`: a block's reference has a second colon.
    is_own_module = prefix in ("residual", "features", "blocks") and ":" not in rest
    return _PREFIXES[prefix](rest) if prefix in _PREFIXES and not is_own_module else factory_entry(reference)
