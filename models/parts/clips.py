"""Reshaping and checking (B, C, T, H, W) clips."""

from torch import Tensor

from framecost.errors import UnsupportedError

# A frame's side, or its height and width.
Size = int | tuple[int, int]


def sides(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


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
