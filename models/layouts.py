"""The orders in which models want a clip's axes. Ours is BCTHW."""

from torch import Tensor

from framecost.errors import InputError, UnsupportedError

FOLDED = "folded"
# The last two are for a block on pooled features, which have no H and W.
LAYOUTS = ("BCTHW", "BTCHW", "BTHWC", FOLDED, "BTC", "BCT")


def layout_named(name: str) -> str:
    for layout in LAYOUTS:
        if name.upper() == layout.upper():
            return layout
    raise InputError(f"No layout is named {name!r}. Choose from {', '.join(LAYOUTS)}.")


def _all_axes(layout: str) -> str:
    return "BTCHW" if layout == FOLDED else layout + ("" if "H" in layout else "HW")


def to_layout(clip: Tensor, layout: str) -> Tensor:
    arranged = clip.permute(["BCTHW".index(axis) for axis in _all_axes(layout)])
    if len(layout) == 3 and clip.shape[3:] != (1, 1):
        raise UnsupportedError(f"--layout {layout} has no height and width. It is for --insert features.")
    if layout == FOLDED:
        return arranged.flatten(0, 1)
    return arranged[..., 0, 0] if len(layout) == 3 else arranged


def from_layout(tensor: Tensor, layout: str, frames: int) -> Tensor:
    if layout == FOLDED:
        tensor = tensor.reshape(-1, frames, *tensor.shape[1:])
    elif len(layout) == 3:
        tensor = tensor[..., None, None]
    return tensor.permute([_all_axes(layout).index(axis) for axis in "BCTHW"])
