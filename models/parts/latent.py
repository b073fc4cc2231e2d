"""A network of a video generator, which reads a latent: a video that an autoencoder has compressed."""

import torch
from torch import Tensor, nn

from framecost.errors import UnsupportedError
from framecost.models.layouts import Size, sides

# Wan's and CogVideoX's autoencoders compress alike. The first frame becomes one latent frame, and so does each later
# group of FRAME_STRIDE frames. Each square of PIXEL_STRIDE pixels a side becomes one position.
FRAME_STRIDE = 4
PIXEL_STRIDE = 8
LATENT_CHANNELS = 16


def latent_grid(frames: int, size: Size, *, patch: int = 1) -> tuple[int, int, int]:
    """The frames, height and width of a video's latent, which must divide into squares of `patch` positions a side.

    A generator would round any other video down, and its cost would then be that of a smaller one. So it is refused.
    """
    if left_over := (frames - 1) % FRAME_STRIDE:
        fewer = frames - left_over
        raise UnsupportedError(
            f"This model takes one frame and then groups of {FRAME_STRIDE}, so not {frames} frames. "
            f"Use `--frames {fewer}` or `--frames {fewer + FRAME_STRIDE}`."
        )
    height, width = sides(size)
    multiple = patch * PIXEL_STRIDE
    if height % multiple or width % multiple:
        nearby = "x".join(str(max(multiple, side - side % multiple)) for side in (height, width))
        raise UnsupportedError(
            f"This model takes sides that are multiples of {multiple}, so not {height} x {width}. "
            f"Use `--size {nearby}`."
        )
    return (frames - 1) // FRAME_STRIDE + 1, height // PIXEL_STRIDE, width // PIXEL_STRIDE


class LatentNetwork(nn.Module):
    """Wraps a generator's network, and makes its inputs. `latent_shape` is that of one video, in the model's order."""

    def __init__(self, model: nn.Module, latent_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.model = model
        self.latent_shape = latent_shape

    def inputs(self, batch: int = 1) -> tuple[Tensor, ...]:
        """Random arguments of `forward` for so many videos. The latent comes first."""
        return (torch.randn(batch, *self.latent_shape),)
