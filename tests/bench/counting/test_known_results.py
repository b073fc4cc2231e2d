"""An operator that is answered from memory gives the tensors that a real run gives."""

import pytest
import torch
from torch import nn

from framecost.bench.counting.dispatch import shapes_only
from framecost.bench.workload.call import tensors_in

OPERATIONS = {
    "whole and fractional scalars": lambda x: (x.long() * 1, x.long() * 1.0, x.long() * True),
    "strides": lambda x: (x.exp(), x.mT.exp(), x.mT.reshape(-1), x.reshape(-1)),
    "offsets": lambda x: (x[0][1:], x[1][1:], x.unbind(1), x.split(3, 2)),
    "in place": lambda x: (x.relu_(), x.clone().unsqueeze_(0), x.clone().transpose_(0, 1)),
    "several results": lambda x: (x.max(1), x.sort(), x.sum(1, dtype=torch.float64), x.sum(1)),
    "batch norm": lambda x: [
        torch.native_batch_norm(maps, x[0, 0], x[0, 1], None, None, True, 0.1, 1e-5) for maps in (x, x[..., None])
    ],
    "a view in disguise": lambda x: torch.ops.aten._unsafe_view(x, [8, 4]),
}


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_a_repeated_operator_gives_the_layouts_and_views_of_a_real_run(operation):
    def describe(x):
        return [
            (y.shape, y.stride(), y.storage_offset(), y.dtype, y.untyped_storage() is x.untyped_storage())
            for y in tensors_in(operation(x))
        ]

    expected = describe(torch.ones(2, 4, 4))
    with shapes_only(nn.Identity(), "cpu") as mode:
        inputs = [mode.fake(torch.ones(2, 4, 4)) for _ in range(3)]
        with mode:
            assert [describe(x) for x in inputs] == [expected] * 3
