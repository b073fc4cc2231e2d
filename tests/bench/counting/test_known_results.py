"""Fake results that come from memory have the layouts that torch gives real ones."""

import pytest
import torch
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
