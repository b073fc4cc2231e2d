"""The shapes of clips: their frames' size, and the orders in which models want their axes. Ours is BCTHW."""

from collections.abc import Sequence
from numbers import Integral

from torch import Tensor

from framecost.errors import InputError, UnsupportedError

# A frame's side, or its height and width.
Size = int | tuple[int, int]


def sides(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def is_pair(size: object) -> bool:
    """Whether a value is a height and a width."""
    return isinstance(size, tuple | list) and len(size) == 2 and all(isinstance(side, Integral) for side in size)


def fold_frames(clip: Tensor) -> Tensor:
    """(B, C, T, H, W) to (B*T, C, H, W)."""
    # A batch of one would reshape to a view, and the copy would hide inside the first convolution.
    return clip.transpose(1, 2).contiguous().flatten(0, 1)


def require_frames(clip: Tensor, frames: int) -> None:
    if clip.shape[2] != frames:
        raise UnsupportedError(
            f"This network was built for {frames} frames and was fed {clip.shape[2]}. "
            f"Create it with frames={clip.shape[2]}."
        )


FIVE_AXES = ("BCTHW", "BTCHW", "BTHWC")
FOLDED = "folded"
# A ViT's (B*T, 1 + N, D) tokens, with each frame's class token first.
TOKENS = "tokens"
# The same tokens as (1 + N, B*T, D), which is CLIP's order.
TOKENS_FIRST = "tokens-first"
# In the last, B and T are axes of their own: (B, T, 1 + N, D).
TOKEN_LAYOUTS = (TOKENS, TOKENS_FIRST, "BTND")
# The last two are for a block on pooled features, which have no H and W.
LAYOUTS = (*FIVE_AXES, FOLDED, *TOKEN_LAYOUTS, "BTC", "BCT")
# An axis that is any longer holds something other than colours.
MOST_COLOURS = 4


def layout_named(name: str) -> str:
    for layout in LAYOUTS:
        if name.upper() == layout.upper():
            return layout
    raise InputError(f"No layout is named {name!r}. Choose from {', '.join(LAYOUTS)}.")


def _all_axes(layout: str) -> str:
    return "BTCHW" if layout == FOLDED else layout + ("" if "H" in layout else "HW")


def _require_fit(clip_shape: Sequence[int], layout: str) -> None:
    if layout in TOKEN_LAYOUTS:
        raise UnsupportedError(f"`--layout {layout}` is for a block in a ViT. Give --temporal with `--insert blocks`.")
    if len(layout) == 3 and tuple(clip_shape[3:]) != (1, 1):
        raise UnsupportedError(
            f"`--layout {layout}` has no height and width. Only a block with `--insert features` takes it."
        )


def shape_in_layout(clip_shape: tuple[int, ...], layout: str) -> tuple[int, ...]:
    """The shape that `to_layout` gives a (B, C, T, H, W) clip of this shape."""
    _require_fit(clip_shape, layout)
    batch, channels, frames, height, width = clip_shape
    if layout == FOLDED:
        return batch * frames, channels, height, width
    return tuple(clip_shape["BCTHW".index(axis)] for axis in layout)


def to_layout(clip: Tensor, layout: str) -> Tensor:
    _require_fit(clip.shape, layout)
    arranged = clip.permute(["BCTHW".index(axis) for axis in _all_axes(layout)])
    if layout == FOLDED:
        return arranged.flatten(0, 1)
    return arranged[..., 0, 0] if len(layout) == 3 else arranged


def from_layout(tensor: Tensor, layout: str, frames: int) -> Tensor:
    if layout == FOLDED:
        tensor = tensor.reshape(-1, frames, *tensor.shape[1:])
    elif len(layout) == 3:
        tensor = tensor[..., None, None]
    return tensor.permute([_all_axes(layout).index(axis) for axis in "BCTHW"])
