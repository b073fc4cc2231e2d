import pytest
from helpers import record
from torch import nn

import framecost
from framecost import Claim
from framecost.bench import claims
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Probed
from framecost.models.registry import lookup
from framecost.reports.formats.markdown import render
from framecost.reports.pages.comparison import comparison


@pytest.fixture
def check(scratch_registry, monkeypatch):
    """Checks a claim about a 1 x 1 x 1 convolution, which costs 3 * width * T * 16 * 16 macs."""
    monkeypatch.setattr(claims, "_trials", {})

    def run(claim):
        @framecost.register("toy", claims=[claim])
        def toy(width: int = 2):
            return nn.Conv3d(3, width, 1)

        return claims.check_claims(Case(model="toy", frames=4, size=16), Probed())[0]

    return run


def true_macs(trial):
    return 3 * trial.options["width"] * trial.frames * 256


GRID = {"frames": (2, 6), "width": (1, 5)}


def test_a_true_claim_holds_at_every_combination(check):
    checked = check(Claim("true", "macs", true_macs, at=GRID))
    assert checked.verdict == "exact"
    assert [point.measured for point in checked.points] == [1536, 7680, 4608, 23040]


def test_frames_of_no_whole_patches_do_not_count_as_zero_patches(check):
    def by_patches(trial):
        return 3 * 2 * trial.frames * 256 * trial.patches

    checked = check(Claim("by patches", "macs", by_patches, at={"size": (24, 32)}))
    assert checked.verdict == "exact"
    assert [(point.at, point.expected) for point in checked.points] == [({"size": 32}, 3 * 2 * 4 * 32 * 32)]


def test_a_false_claim_is_marked_in_the_report(check):
    checked = check(Claim("free of T", "macs", lambda trial: true_macs(trial) * 2 // trial.frames, at=GRID))
    assert checked.verdict == "differs"
    report = render(comparison([record("toy", claims=[checked])]).document)
    assert "differs at 2 of 4, by up to +200%" in report
    assert "No known cause" in report


def test_a_near_claim_is_approximate(check):
    checked = check(Claim("near", "macs", lambda trial: true_macs(trial) / 1.02, at=GRID))
    assert checked.verdict == "approximate"
    assert checked.points[0].deviation == pytest.approx(0.02)


def test_a_false_claim_about_behaviour_differs(check):
    assert check(Claim("wide", "receptive_field", 3)).verdict == "differs"


@pytest.mark.parametrize(("gap", "reason"), [(7, "Seven more."), (8, "")])
def test_a_reason_is_given_only_if_it_predicts_the_gap(check, gap, reason):
    claim = Claim("off", "macs", lambda t: true_macs(t) - 7, at=GRID, reason="Seven more.", gap=lambda t: gap)
    assert check(claim).reason == reason


def test_a_claim_that_cannot_be_measured_is_not_passed(check):
    assert check(Claim("nothing extra", "extra_macs", 0)).verdict == "unchecked"


def checked(model, index, size=112):
    entry = lookup(model)
    trial = claims.CaseTrial(Case(model=model, frames=8, size=size, backbone=entry.backbone), {})
    return claims._check(entry.claims[index], trial)


def test_the_lstm_has_4h_more_parameters_than_the_formula():
    claim = checked("lstm", 0)
    assert [point.measured - point.expected for point in claim.points] == [4 * 64, 4 * 256, 4 * 512]
    assert "two bias" in claim.reason


def test_early_fusion_stops_being_about_c():
    claim = checked("fusion-early", 1)
    stem = 56 * 56 * 64 * 3 * 7 * 7
    assert claim.verdict == "differs"
    assert [point.measured - point.expected for point in claim.points] == [n * stem for n in (1, 3, 7, 15, 31)]


def test_divided_attention_costs_more_than_joint_at_small_t():
    holds = {tuple(point.at.values()): point.holds for point in checked("attention-divided", 2).points}
    assert (holds[4, 49], holds[32, 196]) == (False, True)
