"""Fake results that come from memory have the layouts that torch gives real ones."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from framecost.bench.counting.dispatch import shapes_only


@pytest.mark.parametrize(("sizes", "axis"), [([2, 2, 1, 1], 1), ([3, 0, 3], 1), ([1, 3], -1), ([4, 1], 0)])
def test_the_parts_of_a_split_and_their_results_lie_in_memory_as_real_ones_do(sizes, axis):
    def layouts(x):
        parts = x[1:].transpose(1, 2).split(sizes, axis)
        results = [result for part in parts for result in (part, part.sin(), part.unsqueeze(0), part.contiguous())]
        return [
            (each.shape, each.stride(), each.storage_offset(), each.untyped_storage() is x.untyped_storage())
            for each in results
            if each.numel()
        ]

    real = torch.zeros(6, 4, 6)
    with shapes_only(nn.Identity(), "cpu") as mode:
        fake = mode.fake(real)
        with mode:
            found = layouts(fake)
    assert found == layouts(real)


def products_and_norms(x, weight):
    """Each operator that is worked out on tiny tensors, forwards and backwards."""
    rows = x.flatten(0, 1)
    normed = nn.functional.layer_norm(x, x.shape[-1:], weight[0], weight[0])
    results = [
        rows @ weight.T,
        nn.functional.linear(rows, weight, weight[:, 0]),
        x @ x.transpose(1, 2),
        normed,
        nn.functional.layer_norm(x, x.shape[1:]),
        nn.functional.batch_norm(x, None, None, training=True),
        nn.functional.gelu(x, approximate="tanh"),
        x * weight[0] > 0,
        x.transpose(0, 2).exp(),
        x.half() + x.sum(),
        x[..., None].clone(memory_format=torch.channels_last),
    ]
    gradients = torch.autograd.grad(sum(each.sum() for each in results), (x, weight))
    # The stride of an axis with one element means nothing.
    return [
        (each.shape, [stride for stride, side in zip(each.stride(), each.shape, strict=True) if side > 1], each.dtype)
        for each in (*results, *gradients)
    ]


@given(st.lists(st.integers(1, 6), min_size=4, max_size=4).filter(lambda sides: sides[0] * sides[2] > 1))
def test_results_from_tiny_calls_lie_in_memory_as_real_ones_do(sides):
    real = torch.ones(sides[:3], requires_grad=True), torch.ones(sides[3], sides[2], requires_grad=True)
    with shapes_only(nn.Identity(), "cpu") as mode:
        fakes = list(map(mode.fake, real))
        with mode:
            found = products_and_norms(*fakes)
    assert found == products_and_norms(*real)


@pytest.mark.parametrize(
    "misfit",
    [
        lambda x: x @ x,
        lambda x: x + x[:, :23].contiguous(),
        lambda x: x.view(23, 23),
        lambda x: nn.functional.layer_norm(x, [23]),
    ],
)
def test_sides_that_do_not_fit_are_refused_with_their_true_sizes(misfit):
    with shapes_only(nn.Identity(), "cpu") as mode:
        fake = mode.fake(torch.ones(23, 37))
        with mode, pytest.raises(RuntimeError, match="23"):
            misfit(fake)
