import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from framecost.bench.probing.float64 import InFloat64

# Length, kernel, stride and padding.
AXIS = st.tuples(st.integers(1, 6), st.integers(1, 3), st.integers(1, 2), st.integers(0, 2))


@settings(max_examples=150)
@given(
    st.lists(AXIS.filter(lambda a: a[0] + 2 * a[3] >= a[1]), min_size=1, max_size=3),
    st.booleans(),
    st.sampled_from([1, 2, 4]),
)
def test_values_and_gradients_equal_torchs_own_kernel(axes, bias, groups):
    lengths, kernel, stride, padding = zip(*axes, strict=True)
    kind = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(axes) - 1]
    layer = kind(4, 4 if groups == 4 else 6, kernel, stride, padding, groups=groups, bias=bias, dtype=torch.float64)
    x = torch.randn(2, 4, *lengths, dtype=torch.float64, requires_grad=True)
    with InFloat64():
        ours = layer(x)
    theirs = layer(x)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (ours, theirs)))


def test_a_weight_that_changes_is_rearranged_again():
    layer, x, mode = nn.Conv2d(2, 2, 3, bias=False).double(), torch.randn(1, 2, 4, 4).double(), InFloat64()
    with torch.no_grad():
        with mode:
            before = layer(x)
        layer.weight *= 2
        with mode:
            torch.testing.assert_close(layer(x), 2 * before)
