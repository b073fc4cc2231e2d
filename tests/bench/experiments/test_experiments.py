"""Expected accuracies are the article's."""

import json
import math
import re
from pathlib import Path

import pytest
import torch
from helpers import write

from framecost.bench.experiments.reversal import reversal
from framecost.bench.experiments.squares import growing_squares


def run(cli, *words):
    done = cli("experiment", *words, "--json", "--out", "out")
    assert done.status == 0 and "Traceback" not in done.err
    rows, report = json.loads(done.out), Path("out/report.md").read_text()
    assert "no evidence of accuracy on real data" in report and "## Repeat it" in report
    assert list(Path("out").glob("*.png"))
    return rows


def test_a_square_grows_from_4_to_16_pixels():
    areas = growing_squares(50, 4).sum((3, 4))[:, 0]
    assert torch.equal(areas, torch.tensor([16.0, 64, 144, 256]).expand(50, -1))


def test_reversal(cli):
    rows = run(cli, "reversal")
    assert [row["accuracy"] for row in rows] == [0.5, 0.5, 0.5, 1, 0.5, 1]
    assert [row["reversal_gap"] < 1e-12 for row in rows] == [True, True, True, False, True, False]


def test_a_seed_repeats_exactly():
    assert reversal(3) == reversal(3)


@pytest.mark.slow
def test_sampling(cli):
    rows = run(cli, "sampling")
    assert [row["accuracy"] for row in rows] == pytest.approx([0.578, 0.5, 0.667, 0.857, 1], abs=0.05)
    assert [row["frames_read"] for row in rows] == [8, 8, 8, 16, 80]


@pytest.mark.slow
def test_position(cli):
    blind, seeing = run(cli, "position")
    assert (blind["accuracy"], seeing["accuracy"]) == (0.5, 1)
    assert blind["loss"] == pytest.approx(math.log(2), abs=1e-3)


NETS = """
import torch
class Net(torch.nn.Conv3d):
    def forward(self, clip):
        return super().forward(clip).mean((2, 3, 4))
def framewise(): return Net(3, 4, 1)
def zeroed():
    net = Net(3, 4, (2, 1, 1))
    torch.nn.init.zeros_(net.weight)
    return net
"""


@pytest.mark.slow
def test_whole_networks_are_judged_by_their_structure_and_not_their_initial_weights(cli):
    write({"nets.py": NETS})
    blind, seeing = run(cli, "reversal", "nets.py:framewise", "nets.py:zeroed", "--size", 24, "--effort", "quick")
    assert blind["accuracy"] == 0.5 and seeing["accuracy"] > 0.9 and seeing["latency_ms"] > 0
    # The sentence gives no time if torch ran the convolution on its slow kernel.
    assert re.search("(reaches 0.9 is|0.9 is reached by) nets.py:zeroed", Path("out/report.md").read_text())
