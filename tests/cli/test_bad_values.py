"""Empty, unreadable and absurd values get an error, and unknown figures are null."""

import json
from pathlib import Path

import pytest
from helpers import record, write

import framecost
from framecost.bench.planning.gpus import gpus_named
from framecost.bench.records.store import read_records, write_records
from framecost.errors import InputError
from framecost.home import expand_home


@pytest.mark.parametrize(
    "words",
    [
        ("count", "lstm", "--gpu", ""),
        ("count", "lstm", "--gpu", " , "),
        ("count", "lstm", "--out="),
        ("count", "lstm", "--baseline", ""),
        ("run", "lstm", "--video", ""),
        ("run", "--suite", "suite.toml"),
        ("gate", "--base", ""),
        ("report", ""),
    ],
)
def test_an_empty_value_is_refused(cli, words):
    write({"suite.toml": 'models = ["lstm"]\ngpu = ""'})
    done = cli(*words)
    assert (done.status, "empty" in done.err) == (2, True)


@pytest.mark.parametrize("name", ["gpu", "out", "baseline"])
def test_an_empty_argument_is_refused_in_python(name):
    with pytest.raises(InputError, match=name):
        framecost.run("lstm", counts_only=True, **{name: ""})


@pytest.mark.parametrize(
    "words",
    [
        ("lstm", "--gpu", "~typo/g.toml"),
        ("lstm", "--weights", "~typo/w.pt"),
        ("lstm", "--out", "~typo/out"),
        ("~typo/my.py:build",),
        ("~typo/model.onnx",),
    ],
)
def test_an_unknown_home_folder_is_refused(cli, words):
    done = cli("count", *words)
    assert (done.status, "~typo" in done.err, "RuntimeError" in done.err) == (2, True, False)


def test_a_tilde_is_expanded_as_in_a_shell():
    assert expand_home("~/a.pt") == Path.home() / "a.pt"
    assert expand_home("~backup.pt") == Path("~backup.pt")


@pytest.mark.parametrize("key", ["float32_tflops", "tf32_tflops", "half_tflops", "gb_per_s", "watts", "time_factor"])
@pytest.mark.parametrize("value", ["1e-320", "nan", "inf"])
def test_an_absurd_data_sheet_is_refused(tmp_path, key, value):
    sheet = {"memory_mib": 8192, "gb_per_s": 300, "float32_tflops": 8, "half_tflops": 65, "watts": 70, key: value}
    write({tmp_path / "g.toml": "[mine]\n" + "\n".join(f"{name} = {each}" for name, each in sheet.items())})
    with pytest.raises(InputError, match=key):
        gpus_named([str(tmp_path / "g.toml")])


@pytest.mark.parametrize("text", ["NaN", "Infinity", "-Infinity", "1e999", '"nan"'])
@pytest.mark.parametrize("fields", [{"latency_ms": 1.25}, {"samples_ms": [1.0, 1.25]}])
def test_a_record_with_a_figure_that_is_not_finite_is_skipped(tmp_path, text, fields):
    write_records(tmp_path, [record("lstm", **fields), record("shift")])
    file = tmp_path / "results.jsonl"
    file.write_text(file.read_text().replace("1.25", text))
    warnings = []
    assert [each.model for each in read_records(tmp_path, warnings.append)] == ["shift"]
    assert len(warnings) == 1 and next(iter(fields)) in warnings[0]


def test_relabelling_keeps_the_mode_and_the_link_of_the_results(cli):
    write_records(Path("store"), [record("lstm", kind="count", params=1, macs=1)])
    target = Path("store/results.jsonl")
    target.chmod(0o600)
    Path("out").mkdir()
    Path("out/results.jsonl").symlink_to(target.resolve())
    assert cli("report", "out", "--label", "Ours=lstm").status == 0
    assert (json.loads(target.read_text())["label"], target.stat().st_mode & 0o777) == ("Ours", 0o600)


def test_json_has_the_same_keys_whatever_is_known(cli):
    write({"my.py": "import torch\ndef build(fails=False):\n    assert not fails\n    return torch.nn.ReLU()"})
    counted = json.loads(cli("count", "my.py:build", "--json").out)
    assert (counted["extra_macs"], counted["backward_macs"], counted["estimates"]) == (None, None, [])
    done = cli("run", "my.py:build", "--set", "fails=false,true", "--counts-only", "--dry-run", "--json")
    good, failed = json.loads(done.out)
    assert good.keys() == failed.keys() and (failed["macs"], failed["estimated_case_s"]) == (None, None)
