"""What is offered and what is not, on a clock that charges each step a set time."""

import json
import math
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Apply, case_of, write
from scipy import stats
from scripted_timer import Scripted
from torch import nn

from framecost.bench.advice import adviser as module
from framecost.bench.advice import case as advising
from framecost.bench.advice.adviser import Adviser
from framecost.bench.advice.confirming import confirmed
from framecost.bench.advice.fixes import Edit, all_fixes
from framecost.bench.advice.paired_timing import PairedTimer
from framecost.bench.advice.recording import record
from framecost.bench.advice.selection import TOGETHER, AdviceId
from framecost.bench.advice.snippets import Code
from framecost.bench.host.load import CpuReading
from framecost.bench.records.case import Case
from framecost.bench.records.profiles import Advice, Advised
from framecost.bench.timing.effort import EFFORTS
from framecost.bench.workload.build import build
from framecost.bench.workload.call import Call, tensors_in, with_noise
from framecost.bench.workload.outputs import largest_error
from framecost.errors import InputError
from framecost.models.registry import select

CASE = Case(model="", frames=1, size=1)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def advised(monkeypatch, forward, fixes, *ratios):
    call = Call(Apply(forward), (torch.randn(4, 64),), {})
    monkeypatch.setattr(module, "all_fixes", lambda: fixes)
    monkeypatch.setattr(module, "_MIN_SHARE_TO_TRY", 0)
    adviser = Adviser(call, CASE, Scripted(call, *ratios))
    return *adviser.advise(1), adviser.tried


def swapping(name, function):
    def edits(trace):
        for step in (step for step in trace.steps if step.name == name):
            yield Edit(f"Swap {name}.", Code("always", "guarded"), step, {step: [step.with_call(function, *step.args)]})

    return edits


SAME = {"exp": swapping("exp", lambda x: math.e**x), "sin": swapping("sin", lambda x: (x - math.pi / 2).cos())}


def test_fixes_are_ranked_by_gain_and_combined(monkeypatch):
    advice, together, tried = advised(monkeypatch, lambda x: x.exp().sin(), SAME, 1, 0.9, 0.7, 0.6)
    assert [round(each.ratio, 6) for each in (*advice, together)] == [0.7, 0.9, 0.6] and not tried
    assert all(each.interval[0] < each.ratio < each.interval[1] and each.output_error < 1e-4 for each in advice)
    assert advice[0].where.startswith("tests/bench/advice/test_adviser.py:") and not advice[0].is_derived


def confirmed_with(*readings):
    """Each fix has a ratio in each of four processes. Any fixes together have the product of their first ratios."""
    names = [AdviceId(f"fix {number}", "", "") for number in range(len(readings))]
    later = {name: iter(ratios[1:]) for name, ratios in zip(names, readings, strict=True)}

    def advice(fix, ratio):
        return Advice(fix=fix, what="Edit.", where="a.py:1", ratio=ratio, interval=(ratio, ratio), output_error=0)

    def retime(alone, combined):
        product = math.prod(readings[names.index(name)][0] for name in combined)
        return {name: next(later[name]) for name in alone} | {TOGETHER: product}

    first = [advice(name[0], ratios[0]) for name, ratios in zip(names, readings, strict=True)]
    together = advice("all", math.prod(each.ratio for each in first))
    return confirmed(Advised(advice=first, advice_together=together), names, retime, 4)


def test_an_interval_is_over_the_processes():
    ratios = [0.7, 0.8, 0.75, 0.72]
    (advice,) = confirmed_with(ratios).advice
    logs = np.log(ratios)
    assert advice.interval == pytest.approx(np.exp(stats.t.interval(0.95, 3, logs.mean(), stats.sem(logs))))


def test_a_gain_that_other_processes_do_not_show_is_dropped_and_leaves_the_sum():
    found = confirmed_with([0.5, 1.1, 0.9, 1.0], [0.8] * 4, [0.7] * 4)
    assert [advice.fix for advice in found.advice] == ["fix 2", "fix 1"] and "Fix 0 at a.py:1" in found.tried[0]
    assert found.advice_together.ratio == pytest.approx(0.56) and found.advice_together.what == "Edit."


def test_edits_that_gain_no_more_together_than_the_best_alone_are_not_all_advised():
    assert "make only that one" in confirmed_with([0.9, 0.7, 0.7, 0.7], [0.95, 0.9, 0.9, 0.9]).advice_together.what


@pytest.mark.parametrize(
    ("function", "ratio", "why"),
    [
        (torch.exp, 0.995, "no sure gain"),
        (torch.exp, 1.2, "no sure gain"),
        (torch.exp2, 0.5, "it changes the output"),
        (lambda x: x[:, :3], 0.5, "the model then fails"),
    ],
)
def test_a_fix_that_does_not_help_or_is_wrong_is_not_offered(monkeypatch, function, ratio, why):
    advice, _, tried = advised(monkeypatch, lambda x: x.exp() + x, {"swap": swapping("exp", function)}, 1, ratio)
    assert advice == [] and why in tried[0]


def test_a_wrong_fix_behind_a_gate_that_starts_at_zero_is_not_offered(monkeypatch):
    advice, _, tried = advised(monkeypatch, lambda x: x + 0 * x.exp(), {"swap": swapping("exp", torch.exp2)}, 1, 0.5)
    assert advice == [] and "changes the output" in tried[0]


def test_pythons_own_time_stays_in_the_call(monkeypatch):
    # The model takes twice as long as its trace, so halving the trace saves a quarter.
    (advice,), *_ = advised(monkeypatch, lambda x: x.exp(), {"exp": SAME["exp"]}, 2, 0.5)
    assert advice.ratio == pytest.approx(0.75) and advice.is_derived


def test_a_path_that_depends_on_the_clip_makes_a_gain_derived(monkeypatch):
    (advice,), *_ = advised(monkeypatch, lambda x: x.exp() * x.mean().item(), {"exp": SAME["exp"]}, 1, 0.5)
    assert advice.is_derived


class WrongBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.exp()

    @staticmethod
    def backward(context, gradient):
        return gradient


@pytest.mark.parametrize(
    ("function", "code"),
    [
        (lambda x: math.e**x, "always"),
        (WrongBackward.apply, "guarded"),
        (lambda x: x.exp().add_(0), "guarded"),
    ],
    ids=["the same", "another gradient", "backward raises"],
)
def test_an_edit_acts_in_training_only_if_its_gradients_are_the_models(monkeypatch, function, code):
    (advice,), *_ = advised(monkeypatch, lambda x: x.exp(), {"swap": swapping("exp", function)}, 1, 0.5)
    assert (advice.code, advice.inference_only) == (code, code == "guarded")
    assert (advice.training_error is None) == advice.inference_only


def test_a_fix_that_cannot_read_a_trace_leaves_the_others(monkeypatch):
    advice, *_ = advised(monkeypatch, lambda x: x.exp(), {"odd": lambda trace: [][0], "exp": SAME["exp"]}, 1, 0.5)
    assert len(advice) == 1


def test_paired_timing_finds_a_ratio_on_a_clock_that_drifts():
    clock = [0.0]

    def taking(seconds):
        return lambda call: clock.append(clock[-1] + seconds * (1 + len(clock) / 100))

    timer = PairedTimer(Call(nn.Identity(), (torch.rand(2, 2),), {}), lambda: None, EFFORTS["normal"])
    timer.now = lambda: clock[-1]
    timer.run([comparison := timer.new_comparison(taking(0.6), taking(1))], math.inf)
    assert comparison.ratio()[0] == pytest.approx(0.6, rel=0.002)


def test_on_crowded_cores_the_fixes_are_withheld(monkeypatch, own_case, tmp_path):
    monkeypatch.setattr(CpuReading, "lost_share", lambda *_: 0.5)
    monkeypatch.setattr(advising.ReadyWorkload, "built", lambda case: advising.ReadyWorkload(case, build(case), []))
    case = own_case(nn.ReLU).but(threads=2)
    found, _ = advising.advise_case(case, EFFORTS["quick"], 1, tmp_path, tries_fixes=True)
    with pytest.raises(InputError, match="other work took the cores"):
        advising.retime_case(case, EFFORTS["quick"], tmp_path, [], [])
    assert not found.advice and "--threads 1" in found.doubts["advice"]


SLEEPY = """import time, torch
class Net(torch.nn.Module):
    def forward(self, x):
        x = x.flip(2)
        time.sleep(0.02)
        table = torch.tensor([0.5] * x.shape[-1])  # a-private-comment
        return x + table
def build(): return Net()
"""


def test_a_profile_names_the_line_and_stores_no_source(cli):
    write({"src/net.py": SLEEPY})
    options = ["--size", 8, "--threads", 1, "--device", "cpu", "--effort", "quick", "--out", "out"]
    done = cli("profile", "src/net.py:build", *options)
    text = Path("out/results.jsonl").read_text()
    row = json.loads(text)
    lines = {line["where"]: line for line in row["lines"]}
    assert (lines["src/net.py:4"]["calls"], lines["src/net.py:4"]["bytes"]) == (1, 2 * 3 * 8 * 8**2 * 4)
    assert (row["lines"][0]["where"], row["advice"][0]["where"]) == ("src/net.py:5", "src/net.py:6")
    code = row["advice"][0]["code"]
    assert row["advice"][0]["is_derived"] and f"```python\n{code}\n```" in Path("out/report.md").read_text()
    assert textwrap.indent(code, "    ") in done.out
    assert "a-private-comment" not in text and "src/net.py:6" in done.out and row["busy"] in (True, False)


@pytest.mark.slow
@pytest.mark.parametrize("model", [entry.name for entry in select(["*"]) if not entry.publication])
def test_every_edit_to_an_approach_that_runs_keeps_its_output(model):
    call = build(case_of(model, size=32, backbones=[])).call()
    trace, other = record(call, "cpu")[0].observe(), with_noise(call)
    expected = tensors_in(other.on_copies()())
    assert largest_error(expected, trace.run(other.on_copies().tensors())) < 1e-5
    for fix in all_fixes():
        for candidate in module._candidates(fix, trace):
            try:
                outputs = module._edited(trace, candidate.edits).run(other.on_copies().tensors())
            except RuntimeError as error:
                # Such an edit is never offered.
                assert "view size is not compatible" in str(error), fix
            else:
                assert largest_error(expected, outputs) < 1e-4, fix
