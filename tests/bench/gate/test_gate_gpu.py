"""The gate with --gpu. The planted edits are those of benchmarks/gpu_edits.py, compared here without workers."""

import json
import runpy
from pathlib import Path

import pytest
from helpers import ROOT, commit, git, record, write
from hypothesis import given
from hypothesis import strategies as st

from framecost.bench.counting.cases import counts_of
from framecost.bench.gate.causes import CodeLine, CodeSite, causes_of_rise
from framecost.bench.gate.comparison import exact_increases, exit_status, with_verdict
from framecost.bench.gate.gpu_comparison import OnGpu, compare_on_gpu
from framecost.bench.gate.gpu_job import replay_on_gpus
from framecost.bench.gate.matching import Match
from framecost.bench.gate.settings import SettingsFiles, require_complete
from framecost.bench.planning.gpus import gpus_named
from framecost.bench.records.gate import Gate
from framecost.bench.records.measurements import Counts, GpuEstimate
from framecost.reports.formats.markdown import render
from framecost.reports.pages.gate import summary

EDITS = runpy.run_path(str(ROOT / "benchmarks/gpu_edits.py"))
(H100,) = gpus_named(["h100"])
_base = []


@pytest.fixture
def compare(own_case, tmp_path):
    def replay(source, folder):
        file = tmp_path / folder / "my.py"
        write({file: source})
        case = own_case(runpy.run_path(str(file))["build"]).but(**EDITS["CASE"])
        return OnGpu.from_reply(*replay_on_gpus(case, [H100])), counts_of(case)

    def with_base(source):
        if not _base:
            _base.append(replay(EDITS["BASE"], "base"))
        base, base_counts = _base[0]
        now, counts = replay(source, "now")
        assert counts.macs == base_counts.macs
        comparison = compare_on_gpu(base, now, memory_percent=10)
        return comparison.but(increases=exact_increases(Match(None, base_counts, counts)) + comparison.increases)

    return with_base


@pytest.mark.parametrize("name", EDITS["REGRESSIONS"])
def test_a_regression_is_caught_at_its_line(compare, name):
    quantity, *edits = EDITS["REGRESSIONS"][name]
    comparison = compare(EDITS["edited"](edits))
    assert quantity in comparison.increases
    blamed = [grown.part for grown in comparison.grown if grown.quantity == quantity]
    assert blamed == [f"my.py:{EDITS['line_to_blame'](edits)}"]


@pytest.mark.parametrize("name", EDITS["REFACTORINGS"])
def test_a_refactoring_passes(compare, name):
    comparison = compare(EDITS["edited"](EDITS["REFACTORINGS"][name]))
    assert (comparison.increases, comparison.doubt) == ([], None)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(0, 5), st.integers(0, 99), st.randoms())
def test_only_the_line_that_grew_is_a_cause_wherever_the_lines_have_moved(amounts, grown, shift, random):
    def sites(order, first_line, variable):
        lines = [CodeLine(f"my.py:{first_line + n}", f"{variable} = x.f{i}()", "") for n, i in enumerate(order)]
        return [CodeSite("item", line.where, (line,)) for line in lines]

    order = random.sample(range(len(amounts)), len(amounts))
    base = dict(zip(sites(range(len(amounts)), 1, "old"), amounts, strict=True))
    now = dict(zip(sites(order, shift, "new"), (amounts[i] + 2 * (i == grown) for i in order), strict=True))
    expected = [(f"my.py:{shift + order.index(grown)}", amounts[grown] + 2, 2)] if grown in order else []
    assert causes_of_rise(base, now) == expected


def gated(accepted=False, doubt=None, applies=True, **changes):
    figures = {"gpu": "h100", "syncs": 3, "kernels": 100, "memory_mb": 50, "fits": True}
    base, now = OnGpu(GpuEstimate(**figures)), OnGpu(GpuEstimate(**figures | changes), doubt, applies=applies)
    match = Match(record().case(), Counts(), Counts(), on_gpus={H100: (base, now)})
    about = {"name": "a", "increases": [], "revision": "main", "commit": "c" * 40, "base": {}, "base_versions": {}}
    gate = Gate(verdict="inconclusive", accepted=accepted, gpus=[compare_on_gpu(base, now, 20)], **about)
    return with_verdict(record(), gate, match, None, same_python=True)


@pytest.mark.parametrize(
    ("changes", "verdict", "increases", "status"),
    [
        ({"syncs": 2, "kernels": 110, "memory_mb": 60}, "unchanged", [], 0),
        ({"syncs": 4}, "larger", ["syncs"], 1),
        ({"kernels": 111}, "larger", ["kernels"], 1),
        ({"memory_mb": 60.1}, "larger", ["gpu_memory"], 1),
        ({"fits": False}, "larger", ["fits"], 1),
        ({"syncs": 4, "accepted": True}, "larger", ["syncs"], 0),
        ({"syncs": None, "doubt": "It needs a GPU."}, "inconclusive", [], 3),
        ({"syncs": None, "doubt": "A stream has none.", "applies": False}, "unchanged", [], 0),
    ],
)
def test_each_figure_has_its_threshold(changes, verdict, increases, status):
    row = gated(**changes)
    assert (row.gate.verdict, row.gate.increases) == (verdict, increases)
    assert exit_status([row], fail_if_inconclusive=True) == status
    assert changes.get("doubt", "h100") in render(summary([row]))


def test_the_projects_gpu_also_holds_for_other_models_and_is_read_from_its_folder(tmp_path):
    write({tmp_path / "pyproject.toml": "[tool.framecost.gate]\nbase = 'main'\ngpu = ['t4', 'ours.toml']"})
    settings, _ = SettingsFiles({"models": ["shift"]}, tmp_path, tmp_path / "below").read()
    require_complete(settings)
    assert settings.gpu == ["t4", str(tmp_path / "ours.toml")]


@pytest.mark.slow
def test_the_command_names_the_line_and_the_commit(cli):
    commit({"my.py": EDITS["BASE"]})
    git("checkout", "-b", "work")
    _, *edits = EDITS["REGRESSIONS"]["branch"]
    write({"my.py": EDITS["edited"](edits)})
    git("commit", "-am", "Guard against NaN")
    source = "# This moves every line.\n" + EDITS["edited"](edits)
    write({"my.py": source})

    flags = ["--frames", 2, "--size", 8, "--exact-only", "--find-commit", "--out", "out"]
    done = cli("gate", "my.py:build", "--base", "main", "--gpu", "h100", *flags)

    assert done.status == 1
    assert f"my.py:{EDITS['line_to_blame'](edits) + 1}" in "".join(done.out.splitlines()[:12])
    stored = Path("out/results.jsonl").read_text()
    row = json.loads(stored)
    assert (row["gate"]["gpus"][0]["base"]["syncs"], row["estimates"][0]["syncs"]) == (1, 2)
    assert row["estimates"][0]["latency_ms"] is None and "isnan" not in stored
    search = row["gate"]["search"]
    (step,) = search["conclusions"][0]["steps"]
    assert (search["commits"][step["commit"]]["subject"], step["changes"]["syncs"]) == ("Guard against NaN", 1)
