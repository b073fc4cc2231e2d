"""Mamba's mixing layer (Gu and Dao, 2023), with VideoMamba's optional second direction (Li et al., 2024)."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu, softplus

from framecost.models.parts.scan import selective_scan

STATES, TAPS = 16, 4
_SLOWEST_PACE, _FASTEST_PACE = 1e-3, 1e-1
# The convolution's latest inputs, and the scan's state.
State = tuple[Tensor, Tensor]


class Direction(nn.Module):
    """A causal convolution and a scan, along the second axis of (B, L, P, E) tokens."""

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
        """The next (B, P, D) tokens of a causal layer."""
        signal, gate = self.widen(self.norm(x[:, None])).chunk(2, 3)
        mixed, after = self.forwards(signal, state)
        return self.narrow(mixed * silu(gate))[:, 0], after
