"""The trained tasks. Expected scores follow from the clips' symmetries and from each block's reach."""

from pathlib import Path

import pytest
import torch
from helpers import ROOT, record, stored_rows, write

from framecost.bench.experiments.task_clips import draw
from framecost.bench.experiments.tasks import _cases
from framecost.bench.experiments.training import require_trainable, tiny_network, train
from framecost.bench.planning.suite import Suite
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import TaskScore
from framecost.bench.records.tasks import with_controls_checked
from framecost.commands.terminal import screenful
from framecost.errors import InputError
from framecost.reports.formats.markdown import render
from framecost.reports.pages.kinds import report_of

TASKS = ("direction", "speed", "order", "memory")
BLOCKS = """
import torch
from torch import nn
class Same(nn.Module):
    def __init__(self, channels): super().__init__()
    def forward(self, x): return x
class Zero(Same):
    def forward(self, x): return 0 * x
class Narrowing(nn.Sequential):
    def __init__(self, channels):
        super().__init__(nn.Conv3d(channels, channels // 64, 1), nn.Conv3d(channels // 64, channels, 1))
class AlongTheBatch(nn.GRU):
    def __init__(self, channels): super().__init__(channels, channels)
    def forward(self, x): return super().forward(x)[0]
class Root(Same):
    def forward(self, x): return (x - 1).sqrt()
class Broken(Same):
    def forward(self, x): return x + self.missing
"""


@pytest.fixture
def blocks(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    write({"blocks.py": BLOCKS})


def case(model, **fields):
    return Case(model=model, frames=16, size=112, **fields)


def clips_of(task):
    return draw(task, 16, torch.Generator().manual_seed(0))


@pytest.mark.parametrize("task", TASKS[:3])
def test_the_two_classes_hold_the_same_frames_in_another_order(task):
    first, second = clips_of(task)[:, 0]
    assert not torch.equal(first, second)
    for one, other in zip(first, second, strict=True):
        assert torch.equal(one.unique(dim=1), other.unique(dim=1))


def test_no_window_of_11_frames_tells_the_classes_of_memory_apart():
    clips = clips_of("memory")[:, :, 0]
    for start in range(6):
        same, different = clips[..., start : start + 11, :, :]
        assert torch.equal(same.unique(dim=0), different.unique(dim=0))


def test_pooling_stays_at_chance_where_a_shift_learns():
    pooling, shift = (train(tiny_network(case(model), 32, 0), "direction", 0, 75) for model in ("pool-avg", "shift"))
    assert (pooling.accuracy, pooling.responds) == (0.5, False)
    assert shift.accuracy > 0.9 and shift.responds


@pytest.mark.parametrize("gap", [0, 4, 10])
def test_the_flashes_are_the_gap_apart(gap):
    clips = draw("memory", 16, torch.Generator().manual_seed(0), gap=gap).flatten(0, 2)
    # Only the nine pixels of a flash rise above 0.5, each by about as much again.
    is_lit = clips.clamp(min=0.5).sub(0.5).sum((1, 3, 4)) > 2
    assert is_lit.tolist() == [[False] * (10 - gap) + [True] * 3 + [False] * gap + [True] * 3] * 16


@pytest.mark.parametrize(
    ("model", "gap"), [("attention-space", None), ("conv1d", 1), pytest.param("adapter", 3, marks=pytest.mark.slow)]
)
def test_a_block_bridges_two_frames_less_than_its_field(model, gap):
    trained = train(tiny_network(case(model), 32, 0), "memory", 0, 600)
    assert (trained.longest_gap, trained.gap_in_reach, trained.responds) == (gap, gap, False)


def test_a_vits_block_gets_the_small_vits_tokens(blocks):
    network = tiny_network(case("blocks:blocks.py:Same", layout="tokens"), 32, 0)
    shapes = []
    for inserted in network.temporal:
        inserted.block.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    network(torch.randn(2, 3, 16, 8, 8))
    assert shapes == [(2 * 16, 1 + 4, 32)] * 2


@pytest.mark.parametrize(("insert", "cuts_every_path"), [("residual", False), ("blocks", True), ("features", True)])
def test_only_a_residual_block_has_a_shortcut_around_it(blocks, insert, cuts_every_path):
    answers = tiny_network(case(f"{insert}:blocks.py:Zero"), 32, 0)(torch.randn(2, 3, 16, 8, 8))
    assert torch.equal(*answers) == cuts_every_path


@pytest.mark.parametrize(
    ("model", "layout", "message"),
    [
        ("residual:blocks.py:Narrowing", None, "Add --width 64"),
        ("features:blocks.py:AlongTheBatch", "BTC", "mixes the clips of a batch"),
        ("residual:blocks.py:Root", None, "not finite"),
        ("residual:blocks.py:Broken", None, "blocks.py, line 18.*missing"),
    ],
)
def test_a_block_that_cannot_be_trained_is_refused_with_its_cause(blocks, model, layout, message):
    with pytest.raises(InputError, match=message):
        require_trainable(case(model, layout=layout), 32)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("tasks --frames 8", "Leave out --frames"),
        ("tasks --width 20", "--width 24"),
        ("tasks --set kernel=5", "Add a MODEL"),
        ("tasks two-stream", "has a network of its own"),
        ("reversal --width 64", "Leave it out"),
    ],
)
def test_bad_options_are_refused(cli, words, message):
    done = cli("experiment", *words.split())
    assert done.status == 2 and message in done.err


@pytest.mark.parametrize(
    ("models", "controls"), [(["adapter"], ["attention-space"]), (["shift"], ["pool-avg", "conv1d"])]
)
def test_a_named_approach_gets_its_own_backbones_controls(models, controls):
    assert [each.model for each in _cases(Suite(models=models), print)] == models + controls


def scored(model, extra, **seeds):
    """A record that is at chance on every task but those in `seeds`."""
    tasks = {
        task: TaskScore(
            seeds=[0, 1], width=32, steps=[25, 25], responds=task in seeds, accuracy=sum(each) / 2, accuracies=each
        )
        for task in TASKS
        for each in [seeds.get(task, [0.5, 0.5])]
    }
    counts = {"macs": 1000 + extra, "extra_macs": extra, "extra_params": extra, "backbone": "resnet18"}
    return record(model, "experiment tasks", tasks=tasks, **counts)


OURS = [scored("pool-avg", 0), scored("conv1d", 20, order=[1, 1])]


@pytest.mark.parametrize(
    ("extra", "verdict"),
    [(50, "5.0% in macs. These tasks show no gain over conv1d"), (10, "1.0% in macs. None of ours does as much for")],
)
def test_the_first_finding_weighs_the_users_block_against_ours(extra, verdict):
    first = report_of([*OURS, scored("residual:my.py:Block", extra, order=[1, 1])]).findings[0]
    assert first.startswith("Block solves order, but did not learn direction") and verdict in first


def with_gaps(row, *gaps):
    return row.but(tasks=row.tasks | {"memory": row.tasks["memory"].but(longest_gaps=list(gaps))})


@pytest.mark.parametrize(("gaps", "cell", "is_matched"), [((1, 1), "1", True), ((5, 7), "5 (5 to 7)", False)])
def test_a_longer_gap_is_a_gain_over_ours(gaps, cell, is_matched):
    mine = with_gaps(scored("residual:my.py:Block", 50, order=[1, 1]), *gaps)
    report = report_of([with_gaps(OURS[0], None, None), with_gaps(OURS[1], 1, 1), mine])
    assert [row[5] for row in report.main.rows] == [cell, "none", "1"]
    assert ("conv1d" in report.findings[0]) == is_matched


def test_an_average_that_bridges_a_gap_withholds_the_gaps():
    checked = with_controls_checked([with_gaps(scored("attention-space", 0), None, 0), with_gaps(OURS[1], 1, 1)])
    assert [row.tasks["memory"].longest_gaps for row in checked] == [[], []]


def uncounted(model):
    return scored(model, 0, order=[1, 1]).but(macs=None, extra_macs=None, extra_params=None)


def test_a_block_that_could_not_be_counted_is_not_the_cheapest():
    first = report_of([*OURS, uncounted("lstm")]).findings[0]
    assert first.startswith(report_of(OURS).findings[0]) and "lstm" in first


@pytest.mark.parametrize(
    "blocks",
    [
        [OURS[1], uncounted("residual:my.py:Block")],
        [uncounted("lstm"), scored("residual:my.py:Block", 10, order=[1, 1])],
    ],
)
def test_an_unknown_cost_is_not_compared_as_zero(blocks):
    first = report_of([OURS[0], *blocks]).findings[0]
    assert "cannot be compared" in first and "no parameters" not in first


def test_a_failure_to_train_does_not_read_as_inability(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    name = "residual:temporal_difference.py:TemporalDifference"
    report = report_of([*OURS, scored(name, 5, speed=[1, 0.5], order=[1, 1], memory=[0.6, 0.5])])
    assert "speed in 1 of 2 seeds" in report.findings[1] and "responds to memory" in report.findings[1]
    # The deviation of 100 and 50 is 25 times the root of 2.
    assert "75 ±35" in screenful(report) and "macs" in screenful(report).partition("─")[0] and len(report.findings) == 3


def test_a_control_that_passes_withholds_its_task_and_no_other():
    records = [OURS[0], scored("conv1d", 20, order=[1, 1], memory=[0.5, 0.8]), scored("lstm", 30, memory=[1, 1])]
    checked = with_controls_checked(records)
    assert [(r.tasks["memory"].accuracy, r.tasks["order"].accuracy) for r in checked] == [
        (None, 0.5),
        (None, 1),
        (None, 0.5),
    ]
    assert with_controls_checked(checked) == checked
    report = report_of(records)
    assert {row[4] for row in report.main.rows} == {"withheld"}
    assert "control conv1d must fail it and scored 80%" in report.findings[1]


@pytest.mark.parametrize("kind", ["comparison", "efficiency"])
@pytest.mark.parametrize(("model", "is_shown"), [("conv3d", True), ("residual:my.py:Block", False), ("lstm", False)])
def test_a_table_shows_published_accuracies_where_they_bear_on_it(kind, model, is_shown):
    text = render(report_of([record(name, kind) for name in ("pool-avg", model)]).document)
    # The source's gains over pooling are 27.4 to 31.5 points, and -0.3 to 1.9.
    assert ("about 30 points on Mini-Something-Something, and at most 2 on" in text) == is_shown
    assert ("Published, and not measured here" in text) == is_shown


@pytest.mark.slow
def test_the_manuals_block_beside_the_controls(cli):
    write({"my.py": (ROOT / "examples/temporal_difference.py").read_text()})
    done = cli(
        *[
            "experiment",
            "tasks",
            "conv1d",
            "--temporal",
            "Mine=my.py:TemporalDifference",
            "--effort",
            "quick",
            "--out",
            "out",
        ]
    )
    assert done.status == 0 and "- Mine solves direction, speed and order, but did not learn memory" in done.out
    (mine,) = (row for row in stored_rows("out") if row["label"] == "Mine")
    # Two 1 x 1 convolutions with biases, through a quarter of the channels, before each block of a ResNet-18.
    assert mine["extra_params"] == sum(c * c // 2 + c // 4 + c for c in (64, 64, 64, 128, 128, 256, 256, 512))
    written = Path("out/report.md").read_text()
    assert cli("report", "out").out == done.out and Path("out/report.md").read_text() == written
