"""The search for a commit, on simulated histories and on a real one."""

import json
import math
from itertools import accumulate
from pathlib import Path

import numpy as np
import pytest
from helpers import commit, git, record, write
from hypothesis import given
from hypothesis import strategies as st

from framecost.bench.gate.history import Unbuildable
from framecost.bench.gate.pairs import judge
from framecost.bench.gate.search import Search
from framecost.bench.records.gate import Commit, CommitChange, CommitSearch, Gate, Visit
from framecost.reports.formats.markdown import render
from framecost.reports.pages.gate import summary


class Simulated:
    """Commit "n" adds `steps[n - 1]`. At an `unclear` commit, the pairs that steer never settle, and lean low."""

    def __init__(self, steps, broken=(), unclear=(), noise=0.002, seed=0):
        self.levels = {str(n): level for n, level in enumerate(accumulate(steps, initial=0))}
        self.line, self.broken, self.unclear = list(self.levels), set(map(str, broken)), set(map(str, unclear))
        self.skipped, self.asked, self.merges = set(), [], {}
        self.draw = lambda mean: mean + np.random.default_rng([seed, len(self.asked)]).normal(0, noise, (2, 4))

    def rise(self, before, after):
        self.asked.append((before, after))
        if failed := self.broken & {before, after}:
            self.skipped |= failed
            raise Unbuildable
        return self.levels[after] - self.levels[before]

    def compare(self, before, after, quantity, threshold, confirms=False):
        step, rise = CommitChange(commit=after, parent=before), self.rise(before, after)
        if quantity == "counts":
            return step.but(changes={"macs": rise} if rise else {})
        found = judge(self.draw(rise), threshold, 1)
        if after in self.unclear and not confirms:
            found = found.but(verdict="inconclusive", ratio=1.0, interval=(0.8, 1.25))
        return step.but(finding=found)

    def merged_line(self, commit, parent):
        return self.merges.get(commit, [])

    def timed(self, suspects=(), total=None):
        self.total = judge(self.draw(self.levels[self.line[-1]] if total is None else total), 0.03, 1)
        return Search(self, "time", set(suspects)).explain(self.line, self.total)


def one_step(at, commits=12):
    return [math.log(1.08) * (n == at) for n in range(1, commits + 1)]


def named(found):
    return found.kind, [int(step.commit) for step in found.steps]


@given(st.integers(1, 200).flatmap(lambda n: st.tuples(st.just(n), st.integers(1, n))), st.integers(0, 99))
def test_one_step_is_found_by_halving_and_confirmed_against_its_parent(place, seed):
    commits, at = place
    history = Simulated(one_step(at, commits), seed=seed)
    found = history.timed()
    assert named(found) == ("found", [at])
    assert found.steps[0].finding.ratio == pytest.approx(1.08, abs=0.005)
    assert history.asked[-1] == (str(at - 1), str(at))
    assert len(history.asked) <= math.ceil(math.log2(commits)) + 1


@given(st.lists(st.sampled_from([0, 0, 0, 7]), min_size=1, max_size=14).filter(any))
def test_counts_name_exactly_the_commits_that_added(steps):
    history = Simulated(steps)
    found = Search(history, "counts", set()).explain(history.line, None)
    assert [(int(s.commit), s.changes) for s in found.steps] == [(n, {"macs": 7}) for n, s in enumerate(steps, 1) if s]


def test_an_inconclusive_step_is_not_taken_for_good():
    assert named(Simulated(one_step(2), unclear=[6, 3]).timed()) == ("found", [2])


def test_commits_that_do_not_build_are_skipped_and_may_share_the_blame():
    assert named(Simulated(one_step(2), broken=[6, 7]).timed()) == ("found", [2])
    (step,) = Simulated(one_step(6), broken=[5, 6]).timed().steps
    assert (step.parent, step.or_skipped, step.commit) == ("4", ["5", "6"], "7")


@pytest.mark.parametrize(
    ("steps", "commits"), [([0.004] * 12, []), ([0.008] * 12, []), ([0, 0.06, 0, 0, 0, 0, 0, 0.05, 0], [2, 8])]
)
def test_a_slowdown_over_several_commits_is_reported_as_such(steps, commits):
    assert named(Simulated(steps).timed()) == ("crept", commits)


def test_a_slowdown_that_fresh_pairs_do_not_confirm_blames_no_commit():
    assert named(Simulated([0] * 12).timed(total=0.08)) == ("undecided", [])


def test_a_commit_that_the_counts_named_is_tried_first_but_not_trusted():
    history = Simulated(one_step(9))
    assert (named(history.timed(["9"])), history.asked) == (("found", [9]), [("8", "9")])
    assert named(Simulated(one_step(9)).timed(["4"])) == ("found", [9])


def test_the_search_goes_on_inside_a_merge():
    history = Simulated(one_step(5))
    history.levels |= {"a": 0, "b": math.log(1.08), "c": math.log(1.08)}
    history.merges["5"] = ["2", "a", "b", "c"]
    (step,) = history.timed().steps
    assert (step.commit, step.parent, step.merged_by) == ("b", "a", "5")


@pytest.mark.parametrize(
    ("levels", "kind", "commits"), [((0.04, 0.04, 0.08), "crept", ["a", "c"]), ((0, 0.035, 0.035), "found", ["5"])]
)
def test_a_merge_is_blamed_only_for_what_its_branch_does_not_show(levels, kind, commits):
    history = Simulated(one_step(5))
    history.levels |= dict(zip("abc", levels, strict=True))
    history.merges["5"] = ["2", "a", "b", "c"]
    found = history.timed()
    assert (found.kind, [step.commit for step in found.steps]) == (kind, commits)


def test_a_revert_does_not_hide_the_rise_that_lasted():
    history = Simulated([0, 0.2, 0, 0, 0, 0, 0, -0.2, 0, 0.08, 0, 0])
    assert [(step.commit, step.is_rise()) for step in history.timed().steps] == [
        ("2", True),
        ("8", False),
        ("10", True),
    ]
    found = Search(counts := Simulated([100, 0, -100, 7]), "counts", set()).explain(counts.line, None)
    assert [step.changes["macs"] for step in found.steps] == [100, -100, 7]


def test_a_fork_that_does_not_build_is_skipped():
    history = Simulated(one_step(3), broken=[0])
    total = judge(history.draw(0.08), 0.03, 1)
    assert named(Search(history, "time", set()).explain(history.line, total, is_measured=False)) == ("found", [3])


def test_a_base_that_improved_after_the_fork_blames_no_commit():
    history = Simulated([0] * 4)
    total = judge(history.draw(0.08), 0.03, 1)
    assert named(Search(history, "time", set()).explain(history.line, total, is_measured=False)) == ("elsewhere", [])


def test_the_summary_says_that_it_crept_in_and_keeps_subjects_as_text():
    history = Simulated([0, 0.06, 0, 0.05])
    found = history.timed()
    commits = {name: Commit(subject=f"<b>|{name}", number=int(name)) for name in history.line}
    search = CommitSearch(conclusions=[found], visits=[Visit(commit="3", skipped="It raised.")], commits=commits)
    about = {"increases": [], "accepted": False, "revision": "main", "commit": "0", "base": {}, "base_versions": {}}
    gate = Gate(name="net", verdict="slower", time=history.total, search=search, **about)
    text = render(summary([record(gate=gate)]))
    assert "it crept in" in text and r'2 "\<b\>\|2": +6.' in text and "skipped: It raised." in text


NET = """
import time, torch
class Net(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Conv3d(3, {width}, 1), Wait())
class Wait(torch.nn.Module):
    def forward(self, x):
        time.sleep({wait})
        return x
"""


@pytest.mark.slow
def test_a_real_history(cli, tmp_path_factory):
    commit({"net.py": NET.format(width=4, wait=0.005)})
    for subject, wait in {"Widen it": 0.005, "Break it": "("}.items():
        write({"net.py": NET.format(width=5, wait=wait)})
        git("commit", "-am", subject)
    write({"net.py": NET.format(width=5, wait=0.02)})
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    out, options = tmp_path_factory.mktemp("out"), ["--frames", 2, "--size", 4, "--threshold", "50%", "--max-time", 4]

    done = cli("gate", "net.py:Net", "--base", "HEAD~2", "--find-commit", *options, "--json", "--out", out)

    search = json.loads(done.out)[0]["gate"]["search"]
    subjects = {name: about["subject"] for name, about in search["commits"].items()}
    found = {
        each["quantity"]: [(subjects.get(s["commit"], s["commit"]), s["grown"][0]["part"]) for s in each["steps"]]
        for each in search["conclusions"]
    }
    assert (done.status, found) == (1, {"counts": [("Widen it", "layer 0")], "time": [("working tree", "layer 1")]})
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before
    report = (out / "report.md").read_text()
    assert '"Widen it": +4 parameters, +96 macs' in report
    assert "slower with the uncommitted changes" in report and "It may as well be" in report
    assert any("Break it" in line and "skipped" in line for line in report.splitlines())
