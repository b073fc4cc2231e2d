"""A user's block is not charged for being inserted. The workers are scripted, so the true ratios are known."""

import pytest
from scripted_rounds import CONTROL, SLICED, run_round

from framecost.bench.records.case import Case
from framecost.bench.timing.effort import Effort
from framecost.bench.timing.empty_blocks import insertion_of
from framecost.bench.workers.terms import CaseFailure
from framecost.bench.workload.build import build
from framecost.models.outside.inserted import inserted_in

BARE = Case(model="pool-avg", backbone="resnet18", frames=2, size=32, classes=3)
SHIFT = BARE.but(model="shift")
BLOCK = BARE.but(model="residual:torch.nn:ReLU", layout="BTCHW")
EFFORT = Effort(3, 0.2, 10, 0.01)


def call_ms(case, process):
    """Inserting a block adds 5% to the backbone's 40 ms, and the user's block itself adds 10%."""
    return {BARE: 40, SHIFT: 50, BLOCK: 40 * 1.05 * 1.1, CONTROL: 20}.get(case, 40 * 1.05)


@pytest.mark.parametrize("traits", [SLICED, {}])
@pytest.mark.parametrize(
    ("case", "baseline", "ratio"), [(BLOCK, BARE, 1.1), (BLOCK, SHIFT, 44 / 50), (SHIFT, BLOCK, 50 / 44)]
)
def test_a_ratio_leaves_out_the_cost_of_inserting_a_block(case, baseline, ratio, traits):
    timed = run_round(call_ms, EFFORT, cases=[case], baseline=baseline, traits=traits)
    assert set(timed) == {case, baseline}
    assert timed[case].latency_ratio == pytest.approx(ratio)


def test_so_do_a_blocks_time_and_its_ratio_to_the_control():
    timed = run_round(call_ms, EFFORT, cases=[BLOCK], baseline=BARE, control=CONTROL)[BLOCK]
    assert (timed.latency_ms, timed.reference_ratio) == pytest.approx((44, 44 / 20))


def test_the_ratio_is_withheld_if_the_empty_block_fails():
    def work(case, process):
        if case not in (BARE, BLOCK):
            raise CaseFailure("oom", "Out of memory.")
        return call_ms(case, process)

    timed = run_round(work, EFFORT, cases=[BLOCK], baseline=BARE)[BLOCK]
    assert (timed.latency_ratio, len(timed.notes)) == (None, 1)


def test_the_empty_block_has_the_place_and_the_layout_of_the_users():
    empty, bare = insertion_of(BLOCK)
    assert bare == BARE
    assert [inserted.layout for inserted in inserted_in(build(empty).module)] == ["BTCHW"] * 8


@pytest.mark.parametrize("deployed", [{"mode": "stream"}, {"optimize": "tuned"}, {"runtime": "onnxruntime"}])
def test_a_network_to_deploy_pays_for_its_insertion(deployed):
    assert insertion_of(BLOCK.but(**deployed)) is None
