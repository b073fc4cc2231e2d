"""Axes, suite files and training counts."""

import json
from pathlib import Path

import pytest
import torch
from helpers import ROOT, Apply
from torch import nn

import framecost
from framecost.bench.counting.cases import count_case
from framecost.bench.counting.counter import count_running, count_shapes
from framecost.bench.planning.plan import Plan, expand
from framecost.bench.planning.reading import make_suite
from framecost.bench.planning.suite import Suite
from framecost.bench.records.journal import Journal
from framecost.bench.records.record import Run
from framecost.bench.runs.pipeline import measure
from framecost.bench.runs.resume import Worklist
from framecost.bench.runs.stages import sweep_batches
from framecost.bench.runs.study import Stage, Study
from framecost.bench.workers.terms import Limits
from framecost.bench.workload.build import build
from framecost.bench.workload.call import Call, training_step
from framecost.bench.workload.outputs import require_same_output
from framecost.models.registry import select

EXAMPLE = ROOT / "examples/scaling.toml"


def cases_of(*names, **axes):
    return [case for group in expand(select(names), Suite(device="cpu", **axes)) for case in group]


def test_an_option_or_a_backbone_multiplies_only_the_models_that_take_it():
    cases = cases_of("conv1d", "lstm", "c3d", frames="16,32,16", backbone="resnet18,resnet50", set={"kernel": [3, 5]})
    assert [sum(case.model == name for case in cases) for name in ("conv1d", "lstm", "c3d")] == [8, 4, 2]
    assert len(set(cases)) == len(cases)


def test_models_on_one_input_share_a_round():
    groups = expand(select(["fusion-*"]), Suite(frames=[2, 3, 4, 5, 6, 7], patches=[4]))
    assert [[case.frames for case in batch] for batch in sweep_batches(groups)] == [
        3 * [t] + 3 * [t + 1] for t in (2, 4, 6)
    ]
    assert [len(batch) for batch in sweep_batches(groups[:5])] == [15]
    assert groups[0][0].size == 32


def test_a_sweeps_progress_moves_while_a_batch_is_timed():
    class TwoRounds(Stage):
        name = title = "timing"

        def run(self, pipeline, cases):
            for position, case in enumerate(cases, 1):
                pipeline.progress(0.5, position, 2)
                pipeline.add({case: []})

    plan = Plan.alone(cases_of("pool-avg", frames=[2, 3, 4, 5]))
    run, shares = Run(kind="sweep", command="", date="", effort="quick"), []
    study = Study(plan, [TwoRounds()], run, Limits(), batches=lambda _: [plan.cases[:2], plan.cases[2:]])
    measure(Worklist(study, Journal(None, print)), lambda _, share: shares.append(8 * share))
    assert shares == [0, 1, 3, 4, 5, 7]


def test_options_take_the_place_of_the_suites():
    suite = make_suite(EXAMPLE, {"frames": "2, 3", "patches": "49", "set": {"layers": [2]}, "effort": None})
    assert (suite.frames, suite.size, suite.patches, suite.effort) == ([2, 3], None, [49], "quick")
    assert ([kernel.value for kernel in suite.set["kernel"]], suite.set["layers"]) == ([3], [2])


def test_a_suite_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "suite.toml").write_text(EXAMPLE.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert make_suite(tmp_path / "suite.toml", {}).model_dump() == make_suite(EXAMPLE, {}).model_dump()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("frame = [4]", ["frame is not a key", "Did you mean frames"]),
        ('dtype = ["float32", "bf16"]', ["dtype cannot be 'bf16'", "bfloat16"]),
        ("frames = [4, 0]", ["frames cannot be 0"]),
        ("frames = true", ["frames cannot be True"]),
        ("frames = []", ["frames cannot be []"]),
        ('max-memory = "lots"', ["max_memory cannot be 'lots'", "4GB"]),
        ("frames = 4, 8", ["not valid TOML", "line 2"]),
        ("[set]\nkernal = 3", ["kernal", "Did you mean kernel"]),
        ('backbone = "resnet5"', ["backbone", "Did you mean resnet50"]),
    ],
)
def test_a_bad_suite_is_refused_with_file_key_and_fix(cli, tmp_path, text, expected):
    (tmp_path / "suite.toml").write_text(f'models = "conv1d"\n{text}\n')
    done = cli("run", "--suite", "suite.toml")
    assert (done.status, len(done.err.splitlines())) == (2, 1)
    assert [part for part in ["suite.toml", *expected] if part not in done.err] == []


@pytest.mark.parametrize(("model", "size"), [("lstm", "160,000"), ("fusion-*", "120,000")])
def test_a_huge_sweep_is_refused_with_its_size(cli, model, size):
    values = ",".join(map(str, range(1, 401 if model == "lstm" else 201)))
    done = cli("run", model, "--frames", values, "--batch", values)
    assert (done.status, size in done.err) == (2, True)


def test_a_dry_run_estimates_and_writes_nothing(cli, tmp_path):
    short, long = json.loads(cli("run", "pool-avg", "--frames", "2,8", "--dry-run", "--json").out)
    assert long["estimated_latency_ms"] == pytest.approx(4 * short["estimated_latency_ms"], rel=0.01)
    stem_output_mb = 8 * 64 * 56 * 56 * 4 / 1e6
    assert 2 * stem_output_mb < long["estimated_memory_mb"] - 4 * long["params"] / 1e6 < 4 * stem_output_mb
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_every_way_of_running_is_timed(cli, tmp_path):
    (tmp_path / "net.py").write_text("import torch\ndef build(): return torch.nn.Conv3d(3, 4, 3)\n")
    axes = ["--dtype", "float32,bfloat16", "--optimize", "none,channels-last", "--mode", "inference,train"]
    done = cli("run", "net.py:build", "--frames", "4", "--size", "8", *axes, "--effort", "quick", "--out", "out")
    rows = framecost.load("out")
    assert "times the speed of dtype=float32" in done.out
    assert (done.status, len(rows), rows.latency_ms.min() > 0) == (0, 8, True)
    forward = 4 * 2 * 6 * 6 * 81
    assert set(zip(rows["mode"], rows.macs, strict=True)) == {("inference", forward), ("train", 2 * forward)}


def test_a_budget_says_which_models_see_order(cli, tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def local(): return nn.Sequential(nn.Conv3d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool3d(1))\n"
        "def pooled(): return nn.AdaptiveAvgPool3d(1)\n"
    )
    small = ["--frames", "4", "--size", "8", "--effort", "quick"]
    done = cli("run", "net.py:local", "net.py:pooled", *small, "--budget-ms", "1e6", "--out", "out")
    assert list(framecost.load("out").order) == ["sensitive", "invariant"]
    assert "invariant" in done.out


def linear_first(*layers):
    """The first layer's input needs no gradient, so it costs twice its forward pass; later ones three times."""
    return nn.Sequential(nn.Linear(4, 4), *layers)


@pytest.mark.parametrize(
    ("module", "shape", "forward"),
    [
        (linear_first(nn.Linear(4, 3)), (5, 4), 5 * 12),
        (linear_first(nn.Conv2d(6, 6, 3, padding=1, groups=6)), (1, 6, 4, 4), 6 * 16 * 9),
        (linear_first(nn.ConvTranspose2d(2, 3, 2, 2)), (1, 2, 4, 4), 2 * 16 * 3 * 4),
        (linear_first(nn.LSTM(4, 3)), (5, 2, 4), 10 * 12 * 7),
        (linear_first(Apply(lambda x: nn.functional.scaled_dot_product_attention(x, x, x))), (1, 2, 5, 4), 2 * 25 * 8),
    ],
)
@pytest.mark.parametrize("count", [count_shapes, count_running])
def test_training_macs(count, module, shape, forward):
    x = torch.randn(shape)
    cost = count(Call(module, (x,), {}), train=True)
    assert (cost.macs, cost.uncounted) == (2 * 4 * x.numel() + 3 * forward, ())


@pytest.mark.parametrize("name", ["shift", "lstm", "attention-divided"])
@pytest.mark.parametrize("axes", [{"mode": "train"}, {"optimize": "channels-last"}])
def test_variants_count_from_shapes_as_they_run(name, axes):
    (plain,), (case,) = (cases_of(name, frames=3, size=32, **each) for each in ({}, axes))
    cost, forward = count_case(case), count_case(plain).macs
    first_layer = 3 * (4 * 768 * 384 if "attention" in name else 16 * 16 * 64 * 147)
    assert cost.counted_by == "shapes"
    assert cost.macs == (3 * forward - first_layer if "mode" in axes else forward)


def test_a_training_step_changes_the_weights():
    call = build(cases_of("pool-avg", frames=2, size=32)[0]).call()
    before = call.module.head.bias.clone().zero_()
    call.module.head.bias.data.zero_()
    training_step(call)()
    assert not torch.equal(call.module.head.bias, before)


def test_an_optimised_output_must_match():
    plain = torch.tensor([1.0, -100.0])
    require_same_output(plain, plain + 0.01, "compile")
    with pytest.raises(framecost.InputError, match="differs"):
        require_same_output(plain, plain + 1, "compile")


def test_a_sweep_with_a_block_measures_what_it_adds_to_the_baseline(cli):
    block = "import torch\nclass Mix(torch.nn.Conv3d):\n    def __init__(self, c): super().__init__(c, c, 1)"
    Path("mix.py").write_text(block)
    words = "run shift --temporal mix.py:Mix --frames 2,4 --size 32 --counts-only --json"
    printed = cli(*words.split()).out
    added = {(row["model"], row["frames"]): row["extra_macs"] for row in json.loads(printed)}
    assert [added[model, frames] for model in ("pool-avg", "shift") for frames in (2, 4)] == [0, 0, 0, 0]
    assert added["residual:mix.py:Mix", 4] == 2 * added["residual:mix.py:Mix", 2] > 0
