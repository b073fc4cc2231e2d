"""flex_attention's macs, against a count of the token pairs in each block that keeps any."""

from functools import cache

import pytest
import torch
from helpers import Apply, case_of, write
from torch import nn
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import framecost
from framecost.bench.counting.cases import counts_of
from framecost.bench.counting.counter import count_running, count_shapes
from framecost.bench.counting.tally import Tally, tallying
from framecost.bench.estimating.replay import replay_call
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import FLEX_KERNEL
from framecost.bench.workload import block_masks
from framecost.bench.workload.call import Call, tensors_in

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
WIDTH = 16
FRAME_OF = torch.arange(300) // 70


def causal(b, h, q, k):
    return q >= k


def window(b, h, q, k):
    return (q - k).abs() <= 20 + 70 * b + 30 * h


def same_frame(b, h, q, k):
    return FRAME_OF[q] == FRAME_OF[k]


def brute_force(mask_mod, batch, heads, queries, keys, block=(128, 128)):
    """The macs of one call: for each pair in a computed block, one dot product and one weighted sum."""
    mask = create_mask(mask_mod, batch, heads, queries, keys, "cpu").flatten(0, 1)
    blocks = (each for head in mask for row in head.split(block[0]) for each in row.split(block[1], 1))
    return 2 * WIDTH * sum(each.numel() for each in blocks if each.any())


def attending(make_mask, attend=flex_attention):
    return Apply(lambda x: attend(x, x, x, block_mask=make_mask(x)))


def tokens(length=300, batch=1, heads=1):
    return torch.randn(batch, heads, length, WIDTH, generator=torch.Generator().manual_seed(length))


@pytest.mark.parametrize(
    ("mask_mod", "sizes", "block"),
    [(causal, (None, None), (128, 128)), (window, (2, 4), (32, 64)), (same_frame, (2, None), (16, 16))],
)
@pytest.mark.parametrize("count", [count_shapes, count_running])
def test_macs_are_those_of_the_computed_blocks(mask_mod, sizes, block, count):
    mask = create_block_mask(mask_mod, *sizes, 300, 270, "cpu", block)
    model = Apply(lambda q, kv: flex_attention(q, kv, kv, block_mask=mask, enable_gqa=True))
    call = Call(model, (tokens(300, 2, 4).requires_grad_(), tokens(270, 2, 2)), {})
    macs = brute_force(mask_mod, 2, 4, 300, 270, block)
    inference, training = count(call), count(call, train=True)
    assert (inference.macs, inference.attention_macs, training.macs) == (macs, macs, 3 * macs)
    assert inference.uncounted == training.uncounted == ()


@pytest.mark.parametrize("mask_mod", [causal, window, same_frame])
def test_a_mask_that_is_built_in_parts_is_torchs_own(mask_mod, monkeypatch):
    monkeypatch.setattr(block_masks, "_PAIRS_AT_ONCE", 9000)
    expected = create_block_mask(mask_mod, 2, 2, 290, 300, "cpu", (16, 48))
    with block_masks.building_masks_in_parts():
        built = create_block_mask(mask_mod, 2, 2, 290, 300, "cpu", (16, 48))
    torch.testing.assert_close(tensors_in(built.as_tuple()), tensors_in(expected.as_tuple()))


@pytest.mark.parametrize("wrap", [lambda function: function, torch.compile])
def test_masks_that_forward_makes_are_told_apart_and_stay_usable(wrap):
    @cache
    def mask_of(reach):
        return wrap(create_block_mask)(lambda b, h, q, k: (q - k).abs() < reach, None, None, 300, 300, "cpu")

    for reach in (1, 50, 1):
        cost = framecost.count(attending(lambda x, reach=reach: mask_of(reach), wrap(flex_attention)), tokens())
        assert cost.macs == brute_force(lambda b, h, q, k, *, reach=reach: (q - k).abs() < reach, 1, 1, 300, 300)
        assert (cost.counted_by, cost._has_unfused_flex) == ("shapes", wrap is not torch.compile)
    assert mask_of(1).to_dense()[0, 0].tolist() == torch.eye(3).tolist()


def test_listed_blocks_count_and_a_mask_that_is_only_applied_does_not():
    numbers, indices = torch.tensor([[[1, 2]]]).int(), torch.tensor([[[[1, 0], [0, 1]]]]).int()
    listed = attending(lambda x: BlockMask.from_kv_blocks(numbers, indices, BLOCK_SIZE=64))
    assert framecost.count(listed, tokens(128, heads=2)).macs == 2 * 3 * 64 * 64 * 2 * WIDTH
    by_score = Apply(lambda x: flex_attention(x, x, x, lambda s, b, h, q, k: torch.where(q >= k, s, -torch.inf)))
    by_sdpa = Apply(lambda x: scaled_dot_product_attention(x, x, x, torch.eye(300, dtype=torch.bool)))
    assert framecost.count(by_score, tokens()).macs == framecost.count(by_sdpa, tokens()).macs == 300**2 * 2 * WIDTH


def test_a_mask_that_depends_on_the_input_is_counted_by_running():
    def mask_of(x):
        is_kept = torch.zeros(300, dtype=torch.bool)
        is_kept[:128] = x[0, 0, :128, 0] > 0
        return create_block_mask(lambda b, h, q, k: is_kept[k], None, None, 300, 300, x.device)

    cost = framecost.count(attending(mask_of), tokens())
    assert (cost.macs, cost.counted_by) == (300 * 128 * 2 * WIDTH, "running")
    assert replay_call(Call(attending(mask_of), (tokens(),), {}), Case(model="", frames=1, size=1)).unknown


def test_a_real_run_under_the_counter_gets_attentions_output(monkeypatch):
    monkeypatch.setattr("framecost.bench.counting.flex_attention._SCORES_AT_ONCE", 100_000)
    x, bias = tokens(batch=2, heads=2), torch.linspace(0, 3, 300)
    mask = create_block_mask(window, 2, 2, 300, 300, "cpu", 32)
    with tallying(nn.Identity(), Tally):
        output = flex_attention(x, x, x, lambda s, b, h, q, k: s + bias[k], mask)
    added = torch.where(create_mask(window, 2, 2, 300, 300, "cpu"), bias, -torch.inf)
    torch.testing.assert_close(output, scaled_dot_product_attention(x, x, x, added))


class Biased(nn.Module):
    def __init__(self, length):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(length))

    def forward(self, x):
        mask = create_block_mask(causal, None, None, x.shape[2], x.shape[2], x.device)
        return flex_attention(x, x, x, lambda s, b, h, q, k: s + self.bias[k], mask)


@pytest.mark.parametrize(("mode", "passes"), [("inference", 1), ("train", 3)])
def test_an_estimate_has_the_blocks_macs_and_no_scores(mode, passes):
    call = Call(Biased(2048), (tokens(2048),), {})
    replay = replay_call(call, Case(model="", frames=1, size=1, mode=mode))
    macs = sum(kernel.macs * calls for kernel, calls in replay.kernels.items())
    assert (macs, replay.unknown) == (passes * (16 * 17 // 2) * 128**2 * 2 * WIDTH, set())
    assert replay.peak.total() < 2048**2 / 2
    assert replay.bytes_of("optimiser") == (4 * 2048 if mode == "train" else 0)


def test_a_cached_mask_from_a_search_for_limits_is_evaluated_when_it_is_counted():
    with block_masks.leaving_masks_unevaluated(), block_masks.building_masks_in_parts():
        mask = create_block_mask(causal, None, None, 40 * 128, 40 * 128, "cpu")
    assert (mask.kv_num_blocks == block_masks.UNEVALUATED).all()
    assert framecost.count(attending(lambda x: mask), tokens(40 * 128)).macs == (40 * 41 // 2) * 128**2 * 2 * WIDTH


FACTORIES = """
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

class Net(torch.nn.Linear):
    def __init__(self, mask):
        super().__init__(3, 16)
        self.mask = mask
    def forward(self, clip):
        x = super().forward(clip.flatten(2).mT)[:, None]
        return flex_attention(x, x, x, block_mask=self.mask)

def causal():
    with torch.device("meta"):
        return Net(create_block_mask(lambda b, h, q, k: q >= k, 1, 1, 256, 256, "meta"))

def by_table():
    with torch.device("meta"):
        frame = torch.arange(256) // 64
        return Net(create_block_mask(lambda b, h, q, k: frame[q] == frame[k], 1, 1, 256, 256))

def listed():
    with torch.device("meta"):
        return Net(BlockMask.from_kv_blocks(torch.ones(1, 1, 2).int(), torch.zeros(1, 1, 2, 2).int()))
"""


def test_a_model_on_the_meta_device_is_counted_or_withheld(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write({"flexible.py": FACTORIES})
    known, *unknown = (
        counts_of(case_of(f"flexible.py:{name}", frames=4, size=8)) for name in ("causal", "by_table", "listed")
    )
    assert (known.attention_macs, known.stands_in_for) == (3 * 128**2 * 2 * WIDTH, FLEX_KERNEL)
    assert [(counts.macs, counts.params, list(counts.doubts)) for counts in unknown] == [(None, 64, ["counts"])] * 2
