"""Mamba's selective scan (Gu and Dao, 2023), and its mixing layer with VideoMamba's second direction (Li et al., 2024).

For each channel e and state s:  h ← exp(Δₑ Aₛₑ) h + Bₛ Δₑ uₑ,  and  yₑ = Σₛ Cₛ h.
`signal` (u) and `pace` (Δ) are (B, L, P, E), for P independent positions. `write` (B) and `read` (C) are (B, L, P, S),
`rates` (A) is (S, E), and a state is (B, P, S, E).
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu, softplus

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
    """Scan all chunks together, twice: from a zero state, to find what each adds, and then from its true start."""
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
    """Compute every h of h ← decay h + added along the second axis, from 0. Each level halves the length."""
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
    """Compute the scan's gradients. It finds the states again, as keeping them would take S times the activations."""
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
# The bytes that each operator allocates for a while: about so many tensors of the signal's size, or of all its states'.
SCRATCH_BYTES = {
    "framecost::selective_scan": lambda given: 5 * given["signal"].nbytes,
    "framecost::selective_scan_backward": lambda given: 10 * given["signal"].nbytes * given["rates"].shape[0],
}


def selective_scan(
    signal: Tensor, pace: Tensor, rates: Tensor, write: Tensor, read: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Run the scan in float32 or better. Returns the outputs and the last state."""
    exact = torch.promote_types(signal.dtype, torch.float32)
    inputs = [each.to(exact) for each in (signal, pace, rates, write, read)]
    if state is None:
        state = inputs[0].new_zeros(signal.shape[0], signal.shape[2], *rates.shape)
    # ONNX has no such operator, so an export gets the steps, one by one.
    exporting = torch.onnx.is_in_onnx_export() or torch.compiler.is_exporting()
    if exporting and signal.shape[1] > _LONGEST_EXPORTED:
        raise UnsupportedError(
            f"An export spells out every step of a selective scan, and {signal.shape[1]} are over the limit of "
            f"{_LONGEST_EXPORTED}. Use `--runtime torch`, or a smaller clip."
        )
    inputs.append(state)
    output, last = (_scan if exporting else _operator)(*inputs)
    return output.to(signal.dtype), last


STATES, TAPS = 16, 4
_SLOWEST_PACE, _FASTEST_PACE = 1e-3, 1e-1
# The convolution's latest inputs, and the scan's state.
State = tuple[Tensor, Tensor]


class Direction(nn.Module):
    """A causal convolution and a scan, along the second axis of (B, L, P, E) tokens."""

    stands_in_for = "Mamba's fused scan kernel"

    def __init__(self, inner: int, rank: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inner, inner, (TAPS, 1), groups=inner)
        self.select = nn.Linear(inner, rank + 2 * STATES, bias=False)
        self.pace = nn.Linear(rank, inner)
        # Small steps, so that the state remembers many tokens from the start of training.
        nn.init.uniform_(self.pace.bias, math.log(_SLOWEST_PACE), math.log(_FASTEST_PACE))
        self.log_rates = nn.Parameter(torch.arange(1.0, STATES + 1).log()[:, None].repeat(1, inner))
        self.skip = nn.Parameter(torch.ones(inner))

    def forward(self, x: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        window = pad(x, (0, 0, 0, 0, TAPS - 1, 0)) if state is None else torch.cat([state[0], x], 1)
        # To the convolution the tokens are a channels-last picture, so nothing is copied.
        signal = silu(self.conv(window.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))
        narrow, write, read = self.select(signal).split([self.pace.in_features, STATES, STATES], 3)
        pace, rates = softplus(self.pace(narrow)), -self.log_rates.exp()
        output, scanned = selective_scan(signal, pace, rates, write, read, None if state is None else state[1])
        return output.addcmul(signal, self.skip), (window[:, 1 - TAPS :], scanned)


class Mamba(nn.Module):
    """A residual branch on (B, L, P, D) tokens. It mixes along L, at each of the P positions."""

    def __init__(self, width: int, *, causal: bool) -> None:
        super().__init__()
        inner, rank = 2 * width, math.ceil(width / 16)
        self.norm = nn.RMSNorm(width, eps=1e-5)
        self.widen = nn.Linear(width, 2 * inner, bias=False)
        self.forwards = Direction(inner, rank)
        self.backwards = None if causal else Direction(inner, rank)
        self.narrow = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        signal, gate = self.widen(self.norm(x)).chunk(2, 3)
        mixed = self.forwards(signal)[0]
        if self.backwards is not None:
            mixed = mixed + self.backwards(signal.flip(1))[0].flip(1)
        result: Tensor = self.narrow(mixed * silu(gate))
        return result

    def step(self, x: Tensor, state: State | None) -> tuple[Tensor, State]:
        """Mix the next (B, P, D) tokens into a causal layer's state."""
        signal, gate = self.widen(self.norm(x[:, None])).chunk(2, 3)
        mixed, after = self.forwards(signal, state)
        return self.narrow(mixed * silu(gate))[:, 0], after
