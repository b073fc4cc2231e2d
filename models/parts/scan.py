"""The selective scan of Mamba (Gu and Dao, 2023), as one operator.

For each channel e and state s:  h ← exp(Δₑ Aₛₑ) h + Bₛ Δₑ uₑ,  and  yₑ = Σₛ Cₛ h.
`signal` (u) and `pace` (Δ) are (B, L, P, E), for P independent positions. `write` (B) and `read` (C) are (B, L, P, S),
`rates` (A) is (S, E), and a state is (B, P, S, E).
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from framecost.errors import UnsupportedError

# A step on this many elements outweighs Python's time for it, and still fits a core's cache.
_BUSY_ELEMENTS = 400_000
_FEWEST_CHUNKED, _LONGEST_LOOP = 64, 512
_LONGEST_EXPORTED = 256


def _steps(
    state: Tensor, pace: Tensor, rates: Tensor, drive: Tensor, write: Tensor, read: Tensor | None
) -> tuple[list[Tensor], Tensor]:
    """Step along the second axis. Returns any outputs, and the last state."""
    # torch's exp2 takes a third of the time of its exp on some processors.
    outputs, rates = [], rates * math.log2(math.e)
    for index in range(pace.shape[1]):
        decayed = (pace[:, index, :, None] * rates).exp2_().mul_(state)
        state = decayed.addcmul_(write[:, index, :, :, None], drive[:, index, :, None])
        if read is not None:
            outputs.append((read[:, index, :, None] @ state).squeeze(2))
    return outputs, state


def chunks_for(length: int, state_elements: int) -> int:
    """Into how many parts to cut a sequence, so that a step has enough to do and the steps are few."""
    if length <= _FEWEST_CHUNKED:
        return 1
    useful = min(_BUSY_ELEMENTS // state_elements, math.isqrt(length))
    # Chunks are scanned twice, so a few gain nothing.
    return max(useful if useful > 3 else 1, math.ceil(length / _LONGEST_LOOP))


def _scan(
    signal: Tensor, pace: Tensor, rates: Tensor, write: Tensor, read: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """All chunks step together, twice: from nothing, to find where each would end, and then from its true start."""
    (batch, length), drive = map(int, signal.shape[:2]), pace * signal
    chunks = chunks_for(length, int(state.numel()))
    if chunks == 1:
        outputs, state = _steps(state, pace, rates, drive, write, read)
        return torch.stack(outputs, 1), state
    # A step with no pace leaves the state as it is.
    padded = (nn.functional.pad(each, (0, 0, 0, 0, 0, -length % chunks)) for each in (pace, drive, write, read))
    pace, drive, write, read = (each.reshape(batch * chunks, -1, *each.shape[2:]) for each in padded)
    _, added = _steps(torch.zeros_like(state[:1]), pace, rates, drive, write, None)
    kept, starts = (pace.sum(1)[:, :, None] * rates).exp_(), []
    for chunk in range(chunks):
        starts.append(state)
        state = added[chunk::chunks].addcmul(kept[chunk::chunks], state)
    outputs, _ = _steps(torch.stack(starts, 1).flatten(0, 1), pace, rates, drive, write, read)
    return torch.stack(outputs, 1).view(batch, -1, *signal.shape[2:])[:, :length].contiguous(), state


def _recurrence(decay: Tensor, added: Tensor) -> Tensor:
    """Every h of h ← decay h + added, from 0, along the second axis. It halves the length at each level."""
    length = added.shape[1]
    if length == 1:
        return added
    first, second = slice(0, length - 1, 2), slice(1, None, 2)
    states = added.clone()
    states[:, second] = _recurrence(
        decay[:, second] * decay[:, first], added[:, second].addcmul(decay[:, second], added[:, first])
    )
    states[:, 2::2].addcmul_(decay[:, 2::2], states[:, 1 : length - 1 : 2])
    return states


@torch.library.custom_op("framecost::selective_scan_backward", mutates_args=())
def _gradients(
    for_output: Tensor,
    for_last: Tensor,
    signal: Tensor,
    pace: Tensor,
    rates: Tensor,
    write: Tensor,
    read: Tensor,
    state: Tensor,
) -> list[Tensor]:
    """The states are computed again here, since keeping every layer's would take S times its activations."""
    decay, drive = (pace[..., None, :] * rates).exp_(), pace * signal
    added = write[..., None] * drive[..., None, :]
    added[:, 0].addcmul_(decay[:, 0], state)
    states = _recurrence(decay, added)
    asked = read[..., None] * for_output[..., None, :]
    asked[:, -1] += for_last
    for_states = _recurrence(decay.roll(-1, 1).flip(1), asked.flip(1)).flip(1)
    for_exponent = torch.cat([state[:, None], states[:, :-1]], 1).mul_(decay).mul_(for_states)
    for_drive = (write[..., None, :] @ for_states).squeeze(3)
    gradients = [
        for_drive * pace,
        for_drive * signal + (for_exponent * rates).sum(3),
        (for_exponent * pace[..., None, :]).sum((0, 1, 2)),
        (for_states @ drive[..., None]).squeeze(4),
        (states @ for_output[..., None]).squeeze(4),
        for_states[:, 0] * decay[:, 0],
    ]
    return [each.contiguous() for each in gradients]


def _blank(like: Tensor) -> Tensor:
    return torch.empty_like(like, memory_format=torch.contiguous_format)


_operator = torch.library.custom_op("framecost::selective_scan", _scan, mutates_args=())
_operator.register_fake(lambda signal, pace, rates, write, read, state: (_blank(signal), _blank(state)))
_operator.register_autograd(
    lambda ctx, *wanted: tuple(_gradients(*wanted, *ctx.saved_tensors)),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
_gradients.register_fake(lambda for_output, for_last, *inputs: list(map(_blank, inputs)))


def _state_updates(given: dict[str, Any]) -> int:
    return int(given["signal"].numel() * given["rates"].shape[0])


# An update is an exponential and three multiply-adds. None is a matrix product, so these are no macs.
ELEMENTWISE_OPERATORS = {
    "framecost::selective_scan": lambda given: 4 * _state_updates(given),
    "framecost::selective_scan_backward": lambda given: 8 * _state_updates(given),
}


def selective_scan(
    signal: Tensor, pace: Tensor, rates: Tensor, write: Tensor, read: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The outputs, and the last state. Both are computed in float32 or better."""
    exact = torch.promote_types(signal.dtype, torch.float32)
    inputs = [each.to(exact) for each in (signal, pace, rates, write, read)]
    if state is None:
        state = inputs[0].new_zeros(signal.shape[0], signal.shape[2], *rates.shape)
    # ONNX has no such operator, so an export gets the steps, one by one.
    exporting = torch.onnx.is_in_onnx_export() or torch.compiler.is_exporting()
    if exporting and signal.shape[1] > _LONGEST_EXPORTED:
        raise UnsupportedError(
            f"An export spells out every step of a selective scan, and {signal.shape[1]} are over the limit of "
            f"{_LONGEST_EXPORTED}. Use --runtime torch, or a smaller clip."
        )
    inputs.append(state)
    output, last = (_scan if exporting else _operator)(*inputs)
    return output.to(signal.dtype), last
