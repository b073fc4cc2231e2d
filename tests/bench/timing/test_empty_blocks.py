"""A user's block is not charged for being inserted. The workers are scripted, so the true ratios are known."""

import pytest
from scripted_rounds import CONTROL, SLICED, run_round

from framecost.bench.host.devices import DEVICES
from framecost.bench.records.case import Case
from framecost.bench.timing.effort import Effort
from framecost.bench.timing.empty_blocks import insertion_of
from framecost.bench.timing.splitting import Splitter
from framecost.bench.workers.terms import CaseFailure
from framecost.bench.workload.build import build
from framecost.models.outside.inserted import inserted_in

BARE = Case(model="pool-avg", backbone="resnet18", frames=2, size=32, classes=3)
SHIFT = BARE.but(model="shift")
BLOCK = BARE.but(model="residual:torch.nn:ReLU", layout="BTCHW")
INSERTIONS = {BLOCK: insertion_of(BLOCK)}
EFFORT = Effort(3, 0.2, 10, 0.01)


def call_ms(case, process):
    """Inserting a block adds 2 ms to the backbone's 40, and the user's block itself adds 4."""
    return {BARE: 40, SHIFT: 50, BLOCK: 46, CONTROL: 20}.get(case, 42)


@pytest.mark.parametrize("traits", [SLICED, {}])
@pytest.mark.parametrize(
    ("case", "baseline", "ms", "baseline_ms"), [(BLOCK, BARE, 44, 40), (BLOCK, SHIFT, 44, 50), (SHIFT, BLOCK, 50, 44)]
)
def test_ratios_and_times_leave_out_the_cost_of_inserting_a_block(case, baseline, ms, baseline_ms, traits):
    timed = run_round(call_ms, EFFORT, cases=[case], baseline=baseline, insertions=INSERTIONS, traits=traits)
    assert set(timed) == {case, baseline}
    assert timed[case].latency_ratio == pytest.approx(ms / baseline_ms)
    assert (timed[case].latency_ms, timed[baseline].latency_ms) == pytest.approx((ms, baseline_ms))


def test_so_does_the_ratio_to_the_control():
    timed = run_round(call_ms, EFFORT, cases=[BLOCK], baseline=BARE, insertions=INSERTIONS, control=CONTROL)[BLOCK]
    assert (timed.latency_ms, timed.reference_ratio) == pytest.approx((44, 44 / 20))


def test_the_ratio_is_withheld_if_the_empty_block_fails():
    def work(case, process):
        if case not in (BARE, BLOCK):
            raise CaseFailure("oom", "Out of memory.")
        return call_ms(case, process)

    timed = run_round(work, EFFORT, cases=[BLOCK], baseline=BARE, insertions=INSERTIONS)[BLOCK]
    assert timed.latency_ratio is None and "Out of memory." in timed.notes[0]


def test_the_empty_block_takes_room_in_a_round_and_is_left_out_if_there_is_none():
    cpu = DEVICES["cpu"]
    one_case_mb = cpu.worker_mb[1] + 100 * cpu.scratch_factor

    def splitter(room_for):
        cases = [BLOCK, SHIFT]
        return Splitter(dict.fromkeys(cases, BARE), dict.fromkeys([*cases, BARE], 100), (room_for + 0.5) * one_case_mb)

    assert [len(splitter(room_for).rounds(8)) for room_for in (4, 3, 2)] == [1, 2, 2]
    assert [splitter(room_for).insertions for room_for in (3, 2)] == [INSERTIONS, {}]


def test_the_empty_block_has_the_place_and_the_layout_of_the_users():
    empty, bare = insertion_of(BLOCK)
    assert bare == BARE
    assert [inserted.layout for inserted in inserted_in(build(empty).module)] == ["BTCHW"] * 8


@pytest.mark.parametrize("deployed", [{"mode": "stream"}, {"optimize": "tuned"}, {"runtime": "onnxruntime"}])
def test_a_network_to_deploy_pays_for_its_insertion(deployed):
    assert insertion_of(BLOCK.but(**deployed)) is None
