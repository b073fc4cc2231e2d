"""Three implementations of a temporal shift and the convolution after it, on (B*T, C, H, W) maps."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from framecost.models.backbones.resnet import AroundConvolution

# Some channels, and the frame that they are read from: 1 is the next, and -1 the previous.
Move = tuple[slice, int]


def frames_of(offset: int) -> tuple[slice, slice, int]:
    """The frames that are written, those that they are read from, and the one that gets zeros."""
    return (slice(None, -1), slice(1, None), -1) if offset > 0 else (slice(1, None), slice(None, -1), 0)


def _move(target: Tensor, source: Tensor, offset: int) -> None:
    written, read, empty = frames_of(offset)
    target[:, written] = source[:, read]
    target[:, empty].zero_()


def as_one_view(parts: list[Tensor]) -> Tensor:
    """One or two parts of a tensor that have the same shape, as one view whose first axis runs over them."""
    first, *others = sorted(parts, key=lambda part: int(part.storage_offset()))
    distance = int(others[0].storage_offset() - first.storage_offset()) if others else 0
    return first.as_strided((len(parts), *first.shape), (distance, *first.stride()))


def _zero_the_ends(clips: Tensor, moves: list[Move]) -> None:
    """Zero the frames of (B, T, C, H, W) clips that no move writes."""
    ends = [clips[:, frames_of(offset)[2], channels] for channels, offset in moves]
    # One view saves a GPU the launch of a kernel. A CPU would gain nothing, and the view's fixed strides would keep a
    # profile from trying the recorded call in another memory format.
    for end in [as_one_view(ends)] if clips.is_cuda else ends:
        end.zero_()


def _moved(x: Tensor, frames: int, offset: int) -> Tensor:
    """Move frames without writing through a view, which one exporter turns into slow scatters and the other loses."""
    if torch.compiler.is_compiling() and not torch.compiler.is_exporting():
        # Inductor makes one kernel of a concatenation only up to eight parts, and the loop below has two for each clip.
        clips = x.unflatten(0, (-1, frames))
        padding = torch.zeros_like(clips[:, :1])
        return torch.cat([clips[:, 1:], padding] if offset > 0 else [padding, clips[:, :-1]], 1).flatten(0, 1)
    # The runtimes that load an export are slow at slices with five axes, so an export slices clip by clip.
    zeros = x.new_zeros(1, *x.shape[1:])
    parts = []
    for start in range(0, int(x.shape[0]), int(frames)):
        parts += [x[start + 1 : start + frames], zeros] if offset > 0 else [zeros, x[start : start + frames - 1]]
    return torch.cat(parts)


class TemporalShift(AroundConvolution):
    """Copies the whole tensor. Of the shifted channels, the first half comes from the next frame and the second from
    the previous one; if `causal`, all come from the previous one."""

    def __init__(self, fraction: float = 0.25, causal: bool = False) -> None:
        super().__init__()
        self.fraction, self.causal = fraction, causal
        self.carries_state = causal

    def moves(self, channels: int) -> tuple[list[Move], int]:
        """List the moves. Also returns how many of the first channels they cover."""
        half = int(channels * self.fraction / 2)
        both_ways = [(slice(0, half), 1), (slice(half, 2 * half), -1)]
        return [(slice(0, 2 * half), -1)] if self.causal else both_ways, 2 * half

    def forward(self, x: Tensor, frames: int, conv: nn.Module) -> Tensor:
        clips = x.unflatten(0, (-1, frames))
        moves, moved = self.moves(x.shape[1])
        if is_being_recorded():
            shifted = torch.cat(
                [*(_moved(x[:, channels], frames, offset) for channels, offset in moves), x[:, moved:]], 1
            )
        else:
            shifted = torch.empty_like(x)
            shifted_clips = shifted.view_as(clips)
            _zero_the_ends(shifted_clips, moves)
            for channels, offset in moves:
                written, read, _ = frames_of(offset)
                shifted_clips[:, written, channels] = clips[:, read, channels]
            shifted[:, moved:] = x[:, moved:]
        result: Tensor = conv(shifted)
        return result

    def step(self, x: Tensor, earlier: Tensor | None, conv: nn.Module) -> tuple[Tensor, Tensor]:
        """Shift and convolve one frame. The state is its channels that move."""
        kept = x[:, : self.moves(x.shape[1])[1]].clone()
        return self._convolve_with(torch.zeros_like(kept) if earlier is None else earlier, x, kept, conv), kept

    def _convolve_with(self, earlier: Tensor, x: Tensor, kept: Tensor, conv: Any) -> Tensor:
        result: Tensor = conv(torch.cat([earlier, x[:, kept.shape[1] :]], 1))
        return result


def _needs_gradients(x: Tensor, conv: nn.Module) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *conv.parameters()))


def is_being_recorded() -> bool:
    """Whether a tracer or a compiler is at work. They get slices and concatenation."""
    return bool(torch.jit.is_tracing()) or torch.compiler.is_compiling()  # type: ignore[attr-defined,no-untyped-call]


@contextmanager
def _shifted_for_now(x: Tensor, frames: int, moves: list[Move], moved: int) -> Iterator[None]:
    """Shift `x` in place, and then put it back for the shortcut. The two overlap, so the source is a saved copy."""
    # Through .data, since autograd would refuse a tensor that was written to, even with its own values.
    part = x.data[:, :moved]
    saved = part.clone()
    try:
        for channels, offset in moves:
            _move(
                part.unflatten(0, (-1, frames))[:, :, channels],
                saved.unflatten(0, (-1, frames))[:, :, channels],
                offset,
            )
        yield
    finally:
        part.copy_(saved)


class _ConvolveShifted(torch.autograd.Function):
    """Convolves a tensor that is shifted in place. The backward pass shifts it again, for the weight's gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, conv: nn.Conv2d, frames: int, moves: list[Move], moved: int
    ) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.settings = conv, frames, moves, moved
        with _shifted_for_now(x, frames, moves, moved):
            return conv(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (conv, frames, moves, moved) = ctx.saved_tensors, ctx.settings
        with _shifted_for_now(x, frames, moves, moved):
            for_x, for_weight, _ = torch.ops.aten.convolution_backward(
                gradient, x.to(gradient.dtype), weight.to(gradient.dtype), None, conv.stride, conv.padding,
                conv.dilation, False, [0, 0], conv.groups, [True, True, False],
            )  # fmt: skip
        clips = for_x.unflatten(0, (-1, frames))
        for channels, offset in moves:
            _move(clips[:, :, channels], clips[:, :, channels].clone(), -offset)
        return for_x, for_weight, None, None, None, None


class InPlaceShift(TemporalShift):
    """Moves only the shifted channels: out to a copy, in again shifted, and back after the convolution."""

    def forward(self, x: Tensor, frames: int, conv: nn.Module) -> Tensor:
        if is_being_recorded() or (_needs_gradients(x, conv) and conv.bias is not None):
            return super().forward(x, frames, conv)
        if _needs_gradients(x, conv):
            result: Tensor = _ConvolveShifted.apply(x, conv.weight, conv, frames, *self.moves(x.shape[1]))
        else:
            with _shifted_for_now(x, frames, *self.moves(x.shape[1])):
                result = conv(x)
        return result

    def _convolve_with(self, earlier: Tensor, x: Tensor, kept: Tensor, conv: Any) -> Tensor:
        if is_being_recorded() or _needs_gradients(x, conv):
            return super()._convolve_with(earlier, x, kept, conv)
        part = x[:, : kept.shape[1]].copy_(earlier)
        result: Tensor = conv(x)
        part.copy_(kept)
        return result


def _is_channels_last(x: Tensor) -> bool:
    return x.stride(1) == 1 and x.is_contiguous(memory_format=torch.channels_last)


def _product(weight: Tensor, x: Tensor, bias: Tensor | None, *, channels_last: bool) -> Tensor:
    """The 1 x 1 convolution of some channels of `x`, which are a strided view."""
    frames, _, height, width = x.shape
    if channels_last:
        rows = x.permute(0, 2, 3, 1).flatten(0, 2)
        product = rows @ weight.T if bias is None else torch.addmm(bias, rows, weight.T)
        return product.view(frames, height, width, -1).permute(0, 3, 1, 2)
    factors = weight.expand(frames, -1, -1), x.flatten(2)
    product = torch.bmm(*factors) if bias is None else torch.baddbmm(bias[:, None], *factors)
    return product.view(frames, -1, height, width)


def _add_product(total: Tensor, weight: Tensor, x: Tensor, *, channels_last: bool) -> None:
    # Under autocast the product has another dtype, and an in-place operator does not cast.
    weight, x = weight.to(total.dtype), x.to(total.dtype)
    # view(), as a reshape that copied would lose the sum without a word.
    if channels_last:
        total.permute(0, 2, 3, 1).view(-1, total.shape[1]).addmm_(x.permute(0, 2, 3, 1).flatten(0, 2), weight.T)
    else:
        total.view(*total.shape[:2], -1).baddbmm_(weight.expand(len(x), -1, -1), x.flatten(2))


class FusedShift(TemporalShift):
    """A 1 x 1 convolution is a sum over groups of channels, so each shifted group is read from its own frame."""

    stands_in_for = "a convolution kernel that shifts as it reads"

    def forward(self, x: Tensor, frames: int, conv: Any) -> Tensor:
        if is_being_recorded():
            return super().forward(x, frames, conv)
        moves, moved = self.moves(x.shape[1])
        weight, channels_last = conv.weight.flatten(1), _is_channels_last(x)
        total = _product(weight[:, moved:], x[:, moved:], conv.bias, channels_last=channels_last)
        # Clip by clip, so that no frame reads another clip's.
        for start in range(0, len(x), frames) if frames > 1 else ():
            clip = slice(start, start + frames)
            for channels, offset in moves:
                written, read, _ = frames_of(offset)
                _add_product(
                    total[clip][written], weight[:, channels], x[clip][read, channels], channels_last=channels_last
                )
        return total

    def _convolve_with(self, earlier: Tensor, x: Tensor, kept: Tensor, conv: Any) -> Tensor:
        if is_being_recorded():
            return super()._convolve_with(earlier, x, kept, conv)
        weight, moved, channels_last = conv.weight.flatten(1), kept.shape[1], _is_channels_last(x)
        total = _product(weight[:, moved:], x[:, moved:], conv.bias, channels_last=channels_last)
        _add_product(total, weight[:, :moved], earlier, channels_last=channels_last)
        return total

    def plain_macs(self, x: Tensor, frames: int, conv: nn.Conv2d) -> int:
        """The plain convolution's macs. This one skips the zeros at a clip's ends, which count like any padding."""
        return x.numel() * conv.out_channels
