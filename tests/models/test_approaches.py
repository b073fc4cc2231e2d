import pytest
import torch
from helpers import case_of
from hypothesis import given
from hypothesis import strategies as st

import framecost
from framecost.bench.counting.dispatch import OperatorWatcher
from framecost.bench.workload.build import build_shapes
from framecost.bench.workload.call import tensors_in
from framecost.bench.workload.clips import DRIFT_PIXELS, drifting_texture
from framecost.models.approaches.conv1d import SymmetricConv1d
from framecost.models.approaches.fusion import slow_fusion_extents
from framecost.models.parts.flow import optical_flow
from framecost.models.parts.shifts import TemporalShift
from framecost.models.registry import select


@given(batch=st.integers(1, 3), frames=st.integers(1, 5), channels=st.integers(1, 20))
def test_shift_moves_an_eighth_each_way(batch, frames, channels):
    x = torch.randn(batch, frames, channels, 2, 2)
    expected, fold = torch.zeros_like(x), channels // 8
    for t in range(frames):
        for c in range(channels):
            source = t + 1 if c < fold else t - 1 if c < 2 * fold else t
            if 0 <= source < frames:
                expected[:, t, c] = x[:, source, c]
    assert torch.equal(TemporalShift()(x.flatten(0, 1), frames, torch.nn.Identity()), expected.flatten(0, 1))


def test_shift_leaves_the_shortcut_alone():
    block = framecost.create("shift").get_submodule("features.backbone.layer1.0").eval()
    torch.nn.init.zeros_(block.bn2.weight)
    x = torch.rand(4, 64, 3, 3)
    assert torch.equal(block(x, 4), x)


def test_shift_costs_bytes_and_nothing_else():
    frames, clip = 8, torch.empty(1, 3, 8, 112, 112)
    shift, plain = (framecost.count(framecost.create(name), clip) for name in ("shift", "pool-avg"))
    assert (shift.params, shift.macs) == (plain.params, plain.macs)
    block_inputs = [(64, 28)] * 3 + [(128, 14)] * 2 + [(256, 7)] * 2 + [(512, 4)]
    # Everything is written, and read too but for the two eighths that fall off the clip's ends.
    expected = sum(4 * side**2 * (2 * frames * width - 2 * (width // 8)) for width, side in block_inputs)
    assert shift.bytes_moved - plain.bytes_moved == expected


@given(st.integers(1, 200))
def test_slow_fusion_covers_every_frame_and_ends_at_one_step(frames):
    for kernel, stride, _ in slow_fusion_extents(frames):
        assert stride <= kernel
        assert (frames - kernel) % stride == 0
        frames = (frames - kernel) // stride + 1
    assert frames == 1


def test_slow_fusion_has_the_papers_kernels_at_ten_frames():
    assert [extent[:2] for extent in slow_fusion_extents(10)] == [(4, 2), (2, 2), (2, 2)]


def test_the_symmetric_kernel_stays_symmetric_in_training():
    conv, x = SymmetricConv1d(4, 5), torch.randn(2, 4, 9)
    optimiser = torch.optim.SGD(conv.parameters(), 0.1)
    (conv(x) * torch.randn(2, 4, 9)).sum().backward()
    optimiser.step()
    torch.testing.assert_close(conv(x.flip(2)), conv(x).flip(2))


@given(kernel=st.sampled_from([1, 3, 5]), frames=st.integers(1, 6))
def test_the_symmetric_convolution_is_that_of_the_mirrored_kernel(kernel, frames):
    conv, x = SymmetricConv1d(4, kernel), torch.randn(2, 4, frames)
    mirrored = torch.cat([conv.taps[..., 1:].flip(2), conv.taps], 2)
    torch.testing.assert_close(conv(x), torch.nn.functional.conv1d(x, mirrored, padding=kernel // 2))


class WorkOnWeights(OperatorWatcher):
    """Notes the elements that operators make without reading the clip."""

    def __init__(self, clip):
        super().__init__()
        self.from_clip, self.made = [clip], 0

    def watch(self, name, given, run):
        result, operands = run(), tensors_in(list(given.values()))
        if any(operand is known for operand in operands for known in self.from_clip):
            self.from_clip += tensors_in(result)
        elif operands:
            storages = {operand.untyped_storage()._cdata for operand in operands}
            self.made += sum(t.numel() for t in tensors_in(result) if t.untyped_storage()._cdata not in storages)
        return result


# Mamba's own code also takes the exponential of its rates in every call, and optical flow needs values.
@pytest.mark.parametrize(
    "name", [e.name for e in select(["*"]) if not e.publication and e.name not in ("state-space", "two-stream")]
)
def test_no_approach_remakes_its_weights_in_every_call(name):
    call = build_shapes(case_of(name, size=32, frames=4)).call()
    with torch.no_grad(), WorkOnWeights(*call.args) as watcher:
        call()
    assert watcher.made < 20_000


def test_flow_finds_the_clips_motion():
    flow = optical_flow(drifting_texture(1, 3, 4, 64, 64))[..., 16:-16, 16:-16]
    down, right = DRIFT_PIXELS
    assert flow.shape == (1, 2, 3, 32, 32)
    assert flow[:, 0].median().item() == pytest.approx(right, abs=0.1)
    assert flow[:, 1].median().item() == pytest.approx(down, abs=0.1)


def test_flow_inside_the_call_is_named_as_uncounted():
    cost = framecost.count(framecost.create("two-stream", frames=3), torch.zeros(1, 3, 3, 32, 32))
    assert cost.uncounted == ("framecost::optical_flow",)


@pytest.mark.parametrize("name", ["fusion-early", "fusion-slow", "attention-joint"])
def test_a_fixed_length_model_refuses_another_length(name):
    with pytest.raises(framecost.InputError, match="frames=9"):
        framecost.create(name, frames=8, size=32)(torch.zeros(1, 3, 9, 32, 32))
