import pytest
import torch
from helpers import Apply

import framecost

N = 4 * 6 * 4  # bytes in the (4, 6) float32 input


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x.t()[1:].unsqueeze(0).expand(3, -1, -1), 0),
        (lambda x: (x + 1).relu().sum(), 0),
        (lambda x: x.contiguous().reshape(-1), 0),
        (lambda x: x.clone(), 2 * N),
        (lambda x: x.t().contiguous(), 2 * N),
        (lambda x: x.t().reshape(-1), 2 * N),
        (lambda x: torch.cat([x, x]), 4 * N),
        (lambda x: x.roll(1, 0), 2 * N),
        (lambda x: x.half(), N + N // 2),
        (lambda x: torch.zeros_like(x), N),
        (lambda x: torch.nn.functional.pad(x, (3, 3)), N + 2 * N),
        (lambda x: x.expand(5, 4, 6).contiguous(), N + 5 * N),
        (lambda x: torch.empty_like(x)[:2].copy_(x[2:]), N),
        (lambda x: x.index_select(0, torch.arange(2)), N + 2 * 8),
    ],
)
def test_bytes_read_plus_bytes_written(function, expected):
    assert framecost.count(Apply(function), torch.randn(4, 6)).bytes_moved == expected
