"""The commands from Python."""

import functools
import json
import pickle
import subprocess
import sys
import threading
import time
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from helpers import FORMAT_1, ROOT, write
from nbclient import NotebookClient
from torch import nn

import framecost
from framecost.calls.arguments import Call
from framecost.calls.objects import unpack
from framecost.commands.run import run
from framecost.commands.table import table
from framecost.commands.values import model_options

NO_MAIN_GUARD = """
import functools, torch, framecost
print("started")
SCALE = 2

@functools.lru_cache
def scaled(width):
    return SCALE + scaled(width - 1) if width else 0

class Doubling(torch.nn.Module):
    def forward(self, x):
        return x + x

def build(width: int = 2, tag: str = ""):
    return torch.nn.Sequential(torch.nn.Conv3d(3, scaled(width), 1), Doubling())

@framecost.register("mine", frames=3)
def registered():
    return torch.nn.Conv3d(3, 1, 1)

framecost.register_formula(Doubling, lambda layer, x: 1000)
built = torch.nn.Conv3d(3, 7, 1).train()
found = framecost.run(build, {"Built": built}, "mine", size=4, set={"width": [2, 5], "tag": "a, b"}, counts_only=True)
assert built.training
print(found[["label", "width", "tag", "frames", "macs"]].to_json(orient="values"))
"""


def test_a_script_without_a_main_guard_measures_its_own_objects_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write({"script.py": NO_MAIN_GUARD})
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "Measuring" in done.stderr, done.stderr
    started, rows = done.stdout.splitlines()
    pixels = 4 * 4 * 3
    assert (started, json.loads(rows)) == (
        "started",
        [
            ["build", 2, "a, b", 8, 8 * pixels * 4 + 1000],
            ["build", 5, "a, b", 8, 8 * pixels * 10 + 1000],
            ["Built", None, None, 8, 8 * pixels * 7],
            ["mine", None, None, 3, 3 * pixels],
        ],
    )
    assert [path.name for path in tmp_path.iterdir()] == ["script.py"]


def test_an_object_that_the_worker_cannot_find_is_named(tmp_path):
    # This is how Python pickles an object by its name.
    by_name = b"c__main__\nonly_in_the_notebook\n."
    (tmp_path / "model.pickle").write_bytes(pickle.dumps((by_name, {})))
    with pytest.raises(framecost.InputError, match=r"only_in_the_notebook.*Define that object in a file"):
        unpack(str(tmp_path / "model.pickle"))


def test_options_become_a_suite_and_the_command_that_records_show():
    options = {"frames": np.array([4, 8]), "size": [(4, 6), 8], "counts_only": True, "dry_run": False, "batch": None}
    call = Call(run, ["A=shift", ["lstm", functools.partial(nn.Linear, 1)]], options)
    assert call.words == [
        *("framecost", "run", "A=shift", "lstm", "Linear=python:Linear"),
        *("--frames", "4,8", "--size", "4x6,8", "--counts-only"),
    ]
    suite = call.arguments()["suite"]
    assert (suite.frames, suite.size, suite.batch, suite.counts_only) == ([4, 8], [(4, 6), 8], None, True)
    assert (suite.models, suite.labels.of_model["shift"]) == (["shift", "lstm", "python:Linear"], "A")
    said = {"views": (10, 3), "accuracy": {"A": "79.10", "lstm": 70}}
    assert Call(table, [], said).words[2:] == ["--views", "10x3", "--accuracy", "A=79.10", "--accuracy", "lstm=70"]


@pytest.mark.parametrize("value", ["1.10", 'a, "b" [', "true", "é=\\", True, None, 0.5, [[1, 2], [3]]])
def test_an_options_value_arrives_as_it_was_given_and_so_would_the_recorded_one(value):
    for command, given, expected in ((run, [value, value], [value, value]), (table, value, [value])):
        call = Call(command, [], {"set": {"k": given}})
        for options in (call.arguments()["suite"].set, model_options(call.words[3:], several=command is run)):
            assert [getattr(each, "value", each) for each in options["k"]] == expected


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        (["shift"], {"frame": 4}, "Did you mean frames"),
        (["shift"], {"frames": 0}, "^frames cannot be '0'"),
        (["shift"], {"effort": "lazy"}, "effort cannot be 'lazy'. Choose from quick"),
        (["shift"], {"frames": [4, 8]}, "takes one value"),
        (["shift"], {"preset": "large"}, "preset cannot be 'large'"),
        (["shift"], {"figures": "pdf"}, "Give out="),
        (["shift"], {"set": {"act": nn.GELU}}, "choose anything else in a factory"),
        (["shift"], {"views": [10, 3]}, r"views=\(10, 3\)"),
        ([[]], {}, "is empty"),
        ([nn.Identity(), torch.ones(1, 3, 2, 4, 4)], {}, "^A tensor is no model"),
        (["shift"], {"width": [8]}, "set={'width'"),
        ([3], {}, "3 is no model"),
        ([functools.partial(print, threading.Lock())], {}, "cannot be sent"),
    ],
)
def test_bad_input_raises(tmp_path, monkeypatch, models, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(framecost.InputError, match=message):
        framecost.table(*models, **options)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: framecost.experiment("task"), "name cannot be 'task'"),
        (lambda: framecost.experiment("position", seed=-1), "at least 0"),
        (lambda: framecost.experiment("tasks", width=512), "at most 128"),
        (lambda: framecost.profile("shift", trace=True), "Give out="),
    ],
)
def test_bad_input_to_a_profile_or_an_experiment_raises(call, message):
    with pytest.raises(framecost.InputError, match=message):
        call()


@pytest.mark.slow
def test_an_experiment_gives_whole_records_with_a_column_for_each_score(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = framecost.experiment("sampling")
    assert list(results["score.accuracy"]) == pytest.approx(list(results["score.printed_accuracy"]), abs=0.05)
    assert results.run[0]["command"] == "framecost experiment sampling"
    assert results["score.name"][0] in repr(framecost.report(results))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_profile_of_a_module_is_one_row(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = framecost.profile(nn.Conv3d(3, 5, 1), frames=2, size=8, threads=1, effort="quick", no_advice=True)
    (profile,) = results.profile
    assert sum(part["macs"] for part in profile["parts"]) == results.macs[0] == 2 * 8 * 8 * 3 * 5
    assert list(tmp_path.iterdir()) == []


def test_the_registry_as_a_dataframe():
    assert list(framecost.list_models("fusion").model) == ["fusion-early", "fusion-late", "fusion-slow"]


@pytest.mark.parametrize("sample", [path for path in FORMAT_1.iterdir() if path.is_dir()], ids=lambda path: path.name)
def test_a_dataframe_has_the_report_of_its_folder(sample):
    assert repr(framecost.report(framecost.load(sample))) == repr(framecost.report(sample))


def test_a_report_of_some_rows_holds_its_plots_and_keeps_text_as_text(tmp_path):
    frame = framecost.load(FORMAT_1 / "efficiency").iloc[:2]
    label = {"<b>Ours</b>": frame.model[0]}
    page = framecost.report(frame, label=label, accuracy={"<b>Ours</b>": "79.10"})._repr_html_()
    assert "&lt;b&gt;Ours&lt;/b&gt;" in page and "<b>" not in page and "79.10" in page
    assert page.count("<img") == page.count('<img src="data:image/png;base64,') > 0
    framecost.report(frame, out=tmp_path / "paper", format="latex")
    assert Path(tmp_path, "paper/tables/efficiency.tex").exists()
    with pytest.raises(framecost.InputError, match="cannot tell which row"):
        framecost.report(frame, accuracy={nn.Identity(): 70})
    assert "66.5" in repr(framecost.report(frame.assign(accuracy=66.5, accuracy_text="12.50")))
    with pytest.raises(framecost.InputError, match="keep all the columns"):
        framecost.report(pd.DataFrame({"model": ["a"]}))


@pytest.mark.slow
def test_the_example_notebook(tmp_path):
    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    pages = [out.data["text/html"] for cell in notebook.cells for out in cell.get("outputs", ()) if "data" in out]
    assert any("data:image/png" in page and "Ours" in page for page in pages)
    assert list(tmp_path.iterdir()) == []


def test_progress_stays_plain_and_errors_are_read_where_jupyter_forces_colour(monkeypatch, capfd):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with pytest.raises(framecost.InputError, match="rejected a 1 x 3"):
        framecost.table(nn.Conv3d(5, 8, 3), counts_only=True)
    assert capfd.readouterr().err == "Counting...\n"


def test_the_main_figures_are_among_the_columns_that_pandas_prints():
    assert {"params", "macs", "latency_ms"} < set(framecost.load(FORMAT_1 / "efficiency").columns[:10])


SETTINGS = """
import torch, config
WIDTH = 1
class Net(torch.nn.Conv3d):
    kernel = 1
def build(): return Net(3, WIDTH * config.SIZES["times"], Net.kernel, bias=False)
"""
CHANGING = """
import pathlib, framecost, my, config
my.WIDTH, my.Net.kernel, config.SIZES["times"] = 5, 2, 7
print(framecost.table(my.build, counts_only=True).params[0])
file = pathlib.Path("my.py")
file.write_text(file.read_text().replace("bias=False", "bias=True, padding=1"))
framecost.table(my.build, counts_only=True)
"""


@pytest.mark.slow
def test_the_factory_that_is_measured_is_the_one_that_was_handed_over(tmp_path):
    write({tmp_path / "my.py": SETTINGS, tmp_path / "config.py": "SIZES = {'times': 1}"})
    done = subprocess.run([sys.executable, "-c", CHANGING], cwd=tmp_path, capture_output=True, text=True)
    assert int(done.stdout) == 3 * 5 * 7 * 2**3 and "my has been edited since" in done.stderr


@pytest.mark.slow
def test_the_workers_end_with_the_script(tmp_path):
    write({tmp_path / "my.py": "import time\ndef build():\n    open('started', 'w')\n    time.sleep(99)"})
    script = psutil.Popen([sys.executable, "-c", "import framecost; framecost.run('my.py:build')"], cwd=tmp_path)
    while not (tmp_path / "started").exists():
        assert script.poll() is None
        time.sleep(0.1)
    processes = script.children(recursive=True)
    script.kill()
    alive = psutil.wait_procs(processes, timeout=10)[1]
    assert len(processes) > 2 and all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_what_a_model_prints_is_not_taken_for_an_error(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("my.py").write_text("import torch\ndef build():\n    print('Error: none')\n    return torch.nn.ReLU()")
    assert list(framecost.run("my.py:build", size=8, counts_only=True).status) == ["ok"]
    assert "Error: none" in capsys.readouterr().err
