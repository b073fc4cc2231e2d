"""Models from other libraries and from the user's repository, through the commands."""

import json
import os
import subprocess
import sys

import pytest
import transformers
from helpers import ROOT, case_of

import framecost
from framecost.bench.counting.cases import count_case
from framecost.bench.probing.search import find_behaviour

EXAMPLE = f"{ROOT}/examples/temporal_difference.py:TemporalDifference"
SMALL = ["--frames", "4", "--size", "8"]
PIXELS = 4 * 8 * 8
REPOSITORY = {
    "models/__init__.py": "from .net import Net\n",
    "models/net.py": """
from torch import nn
from .width import WIDTH

class Net(nn.Conv3d):
    def __init__(self, kernel: int = 1):
        super().__init__(3, WIDTH, (kernel, 1, 1), padding=(kernel // 2, 0, 0))
""",
    "models/width.py": "WIDTH = 2\n",
    "other/models/__init__.py": "WIDTH = 5\n",
    "other/net.py": "import models, torch\ndef build(): return torch.nn.Conv3d(3, models.WIDTH, 1)\n",
    "tools/sibling.py": "import dataclasses\n@dataclasses.dataclass\nclass Output:\n    logits: object\n",
    "tools/zoo.py": """
import argparse, torch
from torch import nn
from models import Net
from sibling import Output

argparse.ArgumentParser().parse_args()
print("chatter")

def channels_last(): return nn.Linear(3, 2)
def folded(): return nn.Conv2d(3, 2, 1)
def lazy(): return nn.LazyConv3d(2, 1)

class TimeFirst(Net):
    def forward(self, x):
        return Output(super().forward(x.transpose(1, 2)).mean(2))

class Pathways(Net):
    def forward(self, pathways):
        return tuple(map(super().forward, pathways))

def pathways(frames, size):
    return Pathways(), [torch.ones(1, 3, frames // 2, size, size), torch.ones(1, 3, frames, size, size)]

class Keywords(Net):
    def forward(self, batch, *, scale):
        return {"logits": scale * super().forward(batch["video"])}

def fixed():
    return Keywords(3), ({"video": torch.ones(2, 3, 6, 10, 10)},), {"scale": 2}

def broken():
    return 1 / 0

class Picky(Net):
    def forward(self, x):
        return x.view(7, 11)

def nothing(): pass
def wide(size=4): return Net(), (torch.ones(1, 3, 2, size, 6),)
def flag(bias=True, dims=(1, 1)): return nn.Conv3d(3, 2, 1, bias=bias)
def headed(classes=10): return nn.Conv3d(3, classes, 1)
def needy(width): return Net()
""",
}


@pytest.fixture
def repository(tmp_path):
    for name, text in REPOSITORY.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)


def answer(done):
    assert done.status == 0, done.err
    return json.loads(done.out)


@pytest.mark.parametrize(
    ("words", "macs"),
    [
        ("models.net:Net", 6 * PIXELS),
        ("models/net.py:Net --set kernel=3", 18 * PIXELS),
        ("tools/zoo.py:TimeFirst --layout BTCHW", 6 * PIXELS),
        ("tools/zoo.py:channels_last --layout bthwc", 6 * PIXELS),
        ("tools/zoo.py:folded --layout folded --batch 3", 3 * 6 * PIXELS),
        ("tools/zoo.py:lazy", 6 * PIXELS),
        ("tools/zoo.py:pathways --batch 2", 2 * 9 * PIXELS),
    ],
)
def test_factories_and_layouts(cli, repository, words, macs):
    assert answer(cli("count", *words.split(), *SMALL, "--json"))["macs"] == macs


def test_a_baseline_keeps_its_own_defaults(cli, repository):
    counted = answer(
        cli("count", "tools/zoo.py:flag", "--set", "bias=no", "--baseline", "tools/zoo.py:headed", "--json")
    )
    assert (counted["classes"], counted["params"], counted["extra_params"]) == (None, 6, 6 - 40)
    counted = answer(cli("count", "conv1d", "--set", "kernel=5", "--baseline", "conv1d", "--json"))
    assert counted["extra_params"] == 2 * 512**2


def test_a_factorys_own_inputs_set_the_recorded_shape(cli, repository):
    counted = answer(cli("count", "tools/zoo.py:fixed", "--json"))
    assert (counted["batch"], counted["frames"], counted["size"], counted["macs"]) == (2, 6, 10, 2 * 600 * 18)


@pytest.mark.parametrize(
    ("words", "order", "field"),
    [
        ("tools/zoo.py:TimeFirst --layout BTCHW", "invariant", 1),
        ("tools/zoo.py:fixed", "sensitive", 3),
        ("models.net:Net --set kernel=11", "sensitive", 11),
    ],
)
def test_probing_factories(cli, repository, words, order, field):
    seen = answer(cli("probe", *words.split(), "--json"))
    assert (seen["order"], seen["receptive_field"]) == (order, field)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("tools/zo.py:broken", ["no file tools/zo.py", "tools/zoo.py"]),
        ("tools/zoo.py", ["Name a factory in it: tools/zoo.py:"]),
        ("tools/zoo.py:brokne", ["Did you mean broken"]),
        ("modles.net:Net", ["no module 'modles.net'"]),
        ("tools/zoo.py:broken", ["zoo.py, line 33, `return 1 / 0`", "ZeroDivisionError"]),
        ("tools/zoo.py:Picky", ["`return x.view(7, 11)`", "1 x 3 x 8 x 112 x 112", "--size, --channels or --layout"]),
        ("tools/zoo.py:nothing", ["returned NoneType"]),
        ("tools/zoo.py:wide --baseline pool-avg", ["no clip of the size that it was told"]),
        ("tools/zoo.py:flag --set dims=4,4", ["dims=[1,2]"]),
        ("tools/zoo.py:flag --classes 5", ["`classes` argument"]),
        (
            "--temporal torch.nn:BatchNorm1d --insert features --layout BCTHW",
            ["fed (1, 512, 8, 1, 1)", "--insert features --layout BCT"],
        ),
        ("tools/zoo.py:needy", ["--set width=VALUE"]),
        ("tools/zoo.py:fixed --frames 4", ["6 frames of 10 x 10, not 4"]),
        ("models.net:Net --set kernal=3", ["Did you mean kernel"]),
        ("models.net:Net --set kernel=wide", ["valid integer"]),
        ("--temporal torch.nn:Flatten", ["Return the same shape"]),
    ],
)
def test_errors_show_the_cause_and_the_fix(cli, repository, words, expected):
    done = cli("count", *words.split())
    assert (done.status, len(done.err.splitlines())) == (2, 1)
    assert [part for part in expected if part not in done.err] == []


def test_the_efficiency_table_of_two_repositories(cli, repository, tmp_path):
    other = f"{tmp_path}/other/net.py:build"
    options = ["--views", "10x3", "--accuracy", f"{other}=71.5", "--baseline", "models.net:Net", "--effort", "quick"]
    done = cli("table", other, *SMALL, *options, "--views", "models.net:Net=2x1", "--out", "out")
    assert done.status == 0, done.err
    assert list(framecost.load("out").views) == [(10, 3), (2, 1)]
    theirs = framecost.load("out").set_index("model").loc["other/net.py:build"]
    assert (theirs.macs, theirs.extra_macs, theirs.extra_params) == (15 * PIXELS, 9 * PIXELS, 3 * 4)
    assert theirs.latency_ratio > 0
    report = " ".join((tmp_path / "out/report.md").read_text().split())
    assert "| 0.000003840 × 10 × 3 | 0.0001152 |" in report
    assert "| 71.5 |" in report
    assert "supplied by the author" in report
    assert str(tmp_path) not in report + (tmp_path / "out/results.jsonl").read_text()


def test_the_example_block_in_the_residual_branches(cli):
    counted = answer(cli("count", "--temporal", EXAMPLE, "--json"))
    inputs = [(64, 28)] * 3 + [(128, 14)] * 2 + [(256, 7)] * 2 + [(512, 4)]
    assert counted["extra_macs"] == sum(8 * side**2 * width**2 // 2 for width, side in inputs)
    assert counted["extra_params"] == sum(width**2 // 2 + width + width // 4 for width, _ in inputs)
    seen = answer(cli("probe", "--temporal", EXAMPLE, "--json"))
    assert (seen["order"], seen["receptive_field"], seen["causal"]) == ("sensitive", 1 + 8, True)


def test_the_example_block_on_features(cli):
    counted = answer(cli("count", "--temporal", EXAMPLE, "--insert", "features", "--set", "reduction=8", "--json"))
    assert counted["extra_macs"] == 8 * 2 * 512 * 64


def test_timm_frame_by_frame_and_as_a_backbone():
    per_frame = 4_087_136_256
    assert count_case(case_of("timm:resnet50", frames=2)).macs == 2 * (per_frame + 2048 * 400)
    lstm = count_case(case_of("lstm", size=224, frames=2, backbones=["timm:resnet50"]))
    assert lstm.macs == 2 * (per_frame + 1024 * (2048 + 256) + 256 * 400)
    seen = find_behaviour(case_of("conv1d", backbones=["timm:vit_tiny_patch16_224"]))
    assert (seen.order, seen.receptive_field) == ("sensitive", 3)


@pytest.mark.parametrize(("kind", "tokens"), [("Timesformer", 4 * 4 + 1), ("VideoMAE", 2 * 4), ("Vivit", 2 * 4 + 1)])
def test_transformers_from_a_local_config(tmp_path, kind, tokens):
    shape = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 64}
    getattr(transformers, f"{kind}Config")(**shape, attention_type="joint_space_time").save_pretrained(tmp_path)
    cost = count_case(case_of(f"hf:{tmp_path}", frames=4, size=32, classes=3))
    embedding = 3 * 4 * 32 * 32 * 32
    assert cost.macs == embedding + tokens * (4 * 32**2 + 2 * 32 * 64) + 2 * tokens**2 * 32 + 32 * 3


def test_a_missing_extra_gets_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(framecost.InputError, match=r'pip install "framecost\[zoo\]"'):
        framecost.create("timm:resnet34")


@pytest.mark.slow
def test_another_package_registers_through_an_entry_point(tmp_path):
    (tmp_path / "lab-1.0.dist-info").mkdir()
    (tmp_path / "lab-1.0.dist-info/METADATA").write_text("Name: lab\nVersion: 1.0\n")
    (tmp_path / "lab-1.0.dist-info/entry_points.txt").write_text("[framecost.models]\nlab = lab\nbad = absent\n")
    (tmp_path / "lab.py").write_text(
        "import framecost, torch\n@framecost.register('lab-net')\ndef net(): return torch.nn.Conv3d(3, 2, 1)\n"
    )
    command = [sys.executable, "-m", "framecost", "count", "lab-net", *SMALL, "--json"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True)
    assert json.loads(done.stdout)["macs"] == 6 * PIXELS
    assert "the models of absent are missing" in done.stderr
