"""Labels, accuracies and views: given to a command, and changed afterwards."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import FORMAT_1, commit, stored_rows, write

from framecost.bench.planning.labels import Labels, split_label
from framecost.errors import InputError

NET = "import torch\ndef a(width=4): return torch.nn.Conv3d(3, width, 1)\ndef b(): return torch.nn.Conv3d(3, 2, 1)\n"
TINY = ["--frames", "2", "--size", "8"]


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("shift", (None, "shift")),
        ("TSM (T=8) = shift", ("TSM (T=8)", "shift")),
        ("lr=0.1/net.py:a", (None, "lr=0.1/net.py:a")),
        ("k=3=lr=0.1/net.py:a", ("k=3", "lr=0.1/net.py:a")),
        ("Hub: small=hf:lr=0.1", ("Hub: small", "hf:lr=0.1")),
        ("~" + "long" * 99 + "=shift", ("~" + "long" * 99, "shift")),
    ],
)
def test_either_side_of_a_label_may_hold_an_equals_sign(tmp_path, monkeypatch, word, expected):
    monkeypatch.chdir(tmp_path)
    write({"lr=0.1/net.py": NET})
    assert split_label(word) == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("=shift", "lacks a name"),
        ("A=fusion-*", "several models"),
        ("A=shift B=shift", "labelled both"),
        ("A=shift A=lstm", "both be called A"),
        ("lstm=shift lstm", "both be called lstm"),
    ],
)
def test_a_label_that_would_confuse_rows_is_refused(words, message):
    with pytest.raises(InputError, match=message):
        Labels().take(words.split())


def test_a_papers_table_by_labels_and_its_changes_without_measuring(cli):
    write({"net.py": NET})
    models = ["Ours_1=net.py:a", "Theirs=net.py:b", *TINY, "--baseline", "Theirs", "--layout", "Theirs=BCTHW"]
    words = ["table", *models, "--counts-only", "--out", "out", "--format", "latex"]
    done = cli(*words, "--accuracy", "Ours_1=79.10", "--accuracy", "net.py:b=70%", "--views", "Theirs=10x3")
    assert r"Ours\_1 & 2 & 8" in done.out and r"& 79.10 \\" in done.out and r"& 70 \\" in done.out
    assert "Latency" not in done.out and "net.py" not in done.out + Path("out/tables/differences.tex").read_text()
    assert Path("out/accuracy-against-cost.png").exists()
    before = stored_rows("out")
    assert [(row["macs"], row["latency_ms"]) for row in before] == [(2 * 64 * 3 * 4, None), (2 * 64 * 3 * 2, None)]

    assert cli("report", "out", "New=Ours_1", "--label", "Old=net.py:b", "--accuracy", "New=80.00").status == 0
    changes = [{"label": "New", "accuracy": 80, "accuracy_text": "80.00"}, {"label": "Old"}]
    assert stored_rows("out") == [row | change for row, change in zip(before, changes, strict=True)]
    assert "New & 2 & 8" in Path("out/tables/efficiency.tex").read_text()

    again = cli(*words, "--accuracy", "Theirs=none")
    assert "2 already in out" in again.err and "80.00" in again.out and "& 70" not in again.out
    assert "views" not in cli("report", "out", "--views", "none", "--format", "latex").out


def test_a_report_elsewhere_leaves_the_results_alone_and_one_in_place_loses_nothing(cli):
    shutil.copytree(FORMAT_1 / "comparison", "old")
    before, stored = stored_rows("old"), Path("old/results.jsonl").read_bytes()
    said = ["--label", f"X={before[0]['model']}", "--accuracy", "X=1.50", "--views", "2x3", "--format", "markdown"]
    assert "1.50" in cli("report", "old", *said, "--out", "new").out
    assert cli("report", "old", "--accuracy", "nobody=1").status == 2
    assert Path("old/results.jsonl").read_bytes() == stored
    cli("report", "old", *said)
    assert stored_rows("old")[1] == before[1] | {"views": [2, 3]}


def test_one_accuracy_is_refused_for_rows_that_are_different_networks(cli):
    model = stored_rows(FORMAT_1 / "sweep")[0]["model"]
    done = cli("report", FORMAT_1 / "sweep", "--accuracy", f"{model}=70", "--out", "out")
    assert done.status == 2 and "several rows" in done.err
    done = cli("report", FORMAT_1 / "sweep", "--accuracy", done.err.split("'")[1], "--out", "out", "--json")
    assert [row["accuracy"] for row in json.loads(done.out)].count(70) == 1


def test_a_report_can_be_printed_without_being_kept(cli):
    model = stored_rows(FORMAT_1 / "sweep")[0]["model"]
    done = cli("report", FORMAT_1 / "sweep", "--label", f"Ours={model}", "--out", "/dev/null")
    assert done.status == 0 and "Ours" in done.out and not list(Path().iterdir())


def test_a_label_names_the_rows_of_a_sweep_a_count_and_a_gate(cli):
    commit({"net.py": NET, "suite.toml": 'models = ["Ours=net.py:a"]\nset = { width = [2, 4] }\n'})
    swept = cli("run", "--suite", "suite.toml", *TINY, "--counts-only", "--out", "/dev/null", "--format", "csv").out
    assert [line.split(",")[0] for line in swept.splitlines()[1:]] == ["Ours (width=2)", "Ours (width=4)"]
    assert not Path("results").exists()
    counted = cli("count", "Ours=net.py:a", *TINY, "--baseline", "Theirs=net.py:b").out
    assert "over Theirs" in counted and "net.py" not in counted
    write({"net.py": NET.replace("width=4", "width=5")})
    gated = cli("gate", "Ours=net.py:a", *TINY, "--base", "HEAD", "--exact-only", "--accept", "Ours")
    assert gated.status == 0 and "| Ours | larger, accepted" in gated.out


def test_a_baseline_with_a_second_row_is_announced_and_each_row_is_named_as_printed(cli):
    factory = "def {}(classes={}): return torch.nn.Conv3d(3, classes, 1)\n"
    write({"net.py": "import torch\n" + factory.format("a", 7) + factory.format("b", 9)})
    done = cli("table", "Ours=net.py:a", "B=net.py:b", "--baseline", "B", *TINY, "--counts-only", "--out", "out")
    assert "--classes 7" in done.err
    assert "B (classes=9)" in done.out and cli("report", "out", "--accuracy", "B (classes=9)=70.5").status == 0
    assert [(row["classes"], row["accuracy"]) for row in stored_rows("out")] == [(7, None), (9, 70.5), (7, None)]
    assert "is one row" in cli("report", "out", "--label", "C=B (classes=9)").err
