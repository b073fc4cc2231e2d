"""Every command locks its folder, keeps what it has finished, and carries on."""

import errno
import json
import os
import runpy
import shutil
import signal
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import FORMAT_1, git, stored_rows, write
from videos import make_video

from framecost.bench.planning.digests import digest_of_files
from framecost.bench.records import journal
from framecost.bench.records.journal import Journal, locked
from framecost.bench.runs.stages import InRounds
from framecost.bench.timing.effort import EFFORTS, Effort
from framecost.bench.workload.reachable import digest_objects

NETS = """
import torch
class Net(torch.nn.Conv3d):
    def forward(self, x):
        fake = type(x) is not torch.Tensor
        stage = "count" if fake else "trace" if torch.jit.is_tracing() else "probe" if x.dtype == torch.double else ""
        if stage:
            with open("calls", "a") as log:
                print(stage, self.out_channels, file=log)
        return super().forward(x)
def a(): return Net(3, 2, 1)
def b(): return Net(3, 5, 1)
def broken(): return 1 / 0
"""
SMALL = "--frames 2 --size 8"
COMMANDS = {
    "table": f"table nets.py:a {SMALL} --effort quick",
    "run": f"run nets.py:a {SMALL} --counts-only",
    "count": f"count nets.py:a {SMALL}",
    "probe": f"probe nets.py:a {SMALL}",
    "profile": f"profile nets.py:a {SMALL} --effort quick",
    "video": f"video clips --model nets.py:a {SMALL} --effort quick",
    "experiment": "experiment reversal",
    "gate": "gate nets.py:a --base HEAD",
}


@pytest.fixture
def run(cli, monkeypatch):
    monkeypatch.setitem(EFFORTS, "quick", Effort(2, 0, 10, 0.01))
    write({"nets.py": NETS, "calls": ""})
    Path("clips").mkdir()
    for name in "abc":
        make_video(f"clips/{name}.mp4", frames=4)
    return lambda line: cli(*line.split())


def calls():
    """The stages that have run a model since the last look."""
    found = set(Path("calls").read_text().splitlines())
    write({"calls": ""})
    return found


def contents(folder="out"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def stop_once(monkeypatch, owner, method, after=False):
    """SIGTERM to this process, the first time that a method is given something."""
    original = getattr(owner, method)

    def stopping(self, *args):
        if not args[-1]:
            return original(self, *args)
        monkeypatch.setattr(owner, method, original)
        if after:
            original(self, *args)
        return signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(owner, method, stopping)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_folder_in_use_or_of_another_command_is_refused(run, name):
    git("init")
    with locked(Path("busy")):
        done = run(f"{COMMANDS[name]} --out busy")
    assert (done.status, "Another framecost" in done.err) == (2, True)

    shutil.copytree(FORMAT_1 / ("profile" if name == "run" else "sweep"), "out")
    before, done = contents(), run(f"{COMMANDS[name]} --out out")
    assert (done.status, "already holds other results" in done.err, contents()) == (2, True, before)


@pytest.mark.parametrize("name", ["results", "unfinished", "replaced"])
def test_a_file_that_only_shares_the_name_is_not_touched(run, name):
    write({f"out/{name}.jsonl": '{"model":"mine","loss":1}\n', "out/.lock": "mine"})
    before = contents()
    assert run(f"{COMMANDS['run']} --out out").status == 2 and before.items() <= contents().items()
    assert Path("out/.lock").read_text() == "mine"


@pytest.mark.parametrize("where", ["", "--out out", "--out out --overwrite"])
def test_a_stopped_table_keeps_its_counts_and_probes(run, monkeypatch, where):
    command = f"{COMMANDS['table']} {where}"
    stop_once(monkeypatch, InRounds, "run")
    stopped = run(command)
    assert (stopped.status, "The same command carries on" in stopped.err) == (128 + signal.SIGTERM, True)
    assert calls() == {"count 2", "trace 2", "probe 2"}
    (drafts,) = Path().rglob("unfinished.jsonl")
    assert "has not finished 1 of its cases" in run(f"report {drafts.parent}").err
    assert json.loads(run(f"report {drafts} --json").out)[0]["order"] == "sensitive"

    assert (run(command).status, calls(), drafts.exists()) == (0, {"count 2"}, False)
    (row,) = stored_rows(drafts.parent)
    assert (row["macs"], row["fvcore_macs"], row["order"], row["latency_ms"] > 0) == (768, 768, "sensitive", True)


def test_a_draft_of_changed_code_is_measured_again(run, monkeypatch):
    stop_once(monkeypatch, InRounds, "run")
    run(f"{COMMANDS['table']} --out out")
    write({"nets.py": NETS.replace("Net(3, 2, 1)", "Net(3, 10, 1)")})
    assert run(f"{COMMANDS['table']} --out out").status == 0
    assert stored_rows("out")[0]["macs"] == 5 * 768


@pytest.mark.parametrize("name", ["count", "probe"])
def test_a_stopped_count_or_probe_carries_on(run, monkeypatch, name):
    command = f"{name} nets.py:a nets.py:b {SMALL} --json"
    whole = run(command).out
    stop_once(monkeypatch, Journal, "add", after=True)
    assert run(f"{command} --out out").status == 128 + signal.SIGTERM
    (kept,) = stored_rows("out")
    calls()
    assert run(f"{command} --out out").out == whole
    # The one that was kept is only counted, to see that it is the same model.
    probed = {f"probe {5 if kept['model'] == 'nets.py:a' else 2}"} if name == "probe" else set()
    assert calls() == {"count 2", "count 5"} | probed and kept in stored_rows("out")
    assert [row["model"] for row in stored_rows("out")] == ["nets.py:a", "nets.py:b"]
    assert Path("out/report.md").read_text().count("| nets.py:") == 2


def test_stopped_videos_carry_on(run, monkeypatch):
    stop_once(monkeypatch, Journal, "add", after=True)
    run(f"{COMMANDS['video']} --out out")
    before = stored_rows("out")
    assert run(f"{COMMANDS['video']} --out out").status == 0
    rows = stored_rows("out")
    assert (len(before), rows[:1]) == (1, before)
    assert [(row["video"], row["contact_sheet"]) for row in rows] == [
        (f"clips/{name}.mp4", f"frames-{number}.jpg") for number, name in enumerate("abc", 1)
    ]


def test_finished_results_are_replaced_only_with_overwrite_and_are_kept_even_then(run):
    first, second = f"{COMMANDS['table']} --out out", f"table nets.py:b {SMALL} --effort quick --out out"
    run(f"{first} --format latex")
    write({"out/tables/mine.tex": "mine"})
    before = contents()
    assert "1 already in out" in run(first).err
    assert run(second).status == run("table nets.py:broken --out out --overwrite").status == 2
    assert contents() == before

    assert run(f"{second} --overwrite").status == 0
    assert Path("out/replaced.jsonl").read_bytes() == before[Path("out/results.jsonl")]
    exported = Path("out/tables/efficiency.tex").read_text()
    assert "nets.py:b" in exported and "nets.py:a" not in exported

    assert run(f"{COMMANDS['count']} --out out --overwrite").status == 0
    left = {str(path.relative_to("out")) for path in contents()}
    assert left == {"results.jsonl", "replaced.jsonl", "report.md", ".framecost-files"} | {
        f"tables/{name}" for name in ("count.tex", "mine.tex")
    }


@pytest.mark.parametrize("full", ["journal", "report"])
def test_a_full_disk_still_prints_the_table(run, monkeypatch, full):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as disk:
        if full == "journal":
            disk.setattr(journal, "append_to_file", no_space)
        else:
            disk.setattr("framecost.bench.records.files.replace_file", no_space)
        done = run(f"{COMMANDS['table']} --out out")
    assert (done.status, "No space left" in done.err, "nets.py:a" in done.out) == (2, True, True)
    assert run(f"{COMMANDS['table']} --out out").status == 0 and Path("out/report.md").exists()


LATE = """
import torch
class Net(torch.nn.Conv3d):
    def forward(self, x):
        if x.shape[2] == 1:
            return super().forward(x)
        {late}
        return [torch.nn.Conv3d.forward(self, x) for _ in range(times)]
def build(): return Net(3, 1, 1)
"""


@pytest.mark.parametrize(
    ("late", "file", "text"),
    [
        ("from late import times", "late.py", "times = {}"),
        ("times = int(__import__('pathlib').Path(__file__).with_name('late.txt').read_text())", "late.txt", "{}"),
    ],
)
def test_a_file_that_only_forward_uses_is_part_of_the_code(run, tmp_path_factory, late, file, text):
    home = tmp_path_factory.mktemp("elsewhere")
    write({home / "net.py": LATE.format(late=late)})

    def macs(times):
        write({home / file: text.format(times)})
        done = run(f"run {home}/net.py:build --frames 1,2 --size 1 --counts-only --out out --json")
        return "2 already" in done.err, [row["macs"] for row in json.loads(done.out)]

    assert [macs(1), macs(1), macs(10)] == [(False, [3, 6]), (True, [3, 6]), (False, [3, 60])]
    assert str(home) not in Path("out/results.jsonl").read_text()


def test_a_name_with_an_equals_sign_gets_its_accuracy_and_views(run):
    write({"lr=0.1.py": NETS})
    supplied = "--accuracy lr=0.1.py:a=70 --views lr=0.1.py:a=2x3"
    (row,) = json.loads(run(f"table lr=0.1.py:a {SMALL} --effort quick {supplied} --json").out)
    assert (row["accuracy"], row["views"]) == (70, [2, 3])


def test_the_users_files_and_edits_stay(run):
    command = "run nets.py:a --frames 2,4 --size 8 --counts-only --format latex --out out"
    write({"out/against-T-1.png": "mine", "out/tables/cases.tex": "mine", "out/ours.png": "mine"})
    assert run(command).status == 0
    write({"out/report.md": Path("out/report.md").read_text() + "![Ours](ours.png)\n"})
    before, again = contents(), run("report out --label Net=nets.py:a")
    for name in ("report.md", "against-T-1.png", "tables/cases.tex", "ours.png"):
        assert Path("out", name).read_bytes() == before[Path("out", name)]
    assert "Report: out/report.2.md" in again.err and "(against-T-1.2.png)" in Path("out/report.2.md").read_text()
    assert "Net" in Path("out/tables/cases.2.tex").read_text()


def test_a_trace_spares_the_users_and_is_written_again_if_it_is_gone(run):
    write({"out/trace.json": "mine"})
    for _ in range(2):
        assert "out/trace.2.json" in run(f"{COMMANDS['profile']} --trace --out out").err
        Path("out/trace.2.json").unlink()
    assert Path("out/trace.json").read_text() == "mine"


READING = """
import os, time, cv2, torch
PAUSE = os.environ.get("PAUSE")
class Net(torch.nn.Conv3d):
    def forward(self, x):
        return [torch.nn.Conv3d.forward(self, x) for _ in cv2.imread("calls.png")]
def build():
    net = Net(3, len(cv2.imread("width.png")), 1)
    net.bias.data[0] = float(cv2.imread("width.png")[0, 0, 0])
    return net
def other(): return torch.nn.Conv3d(3, 9, 1)
"""


def test_a_record_is_reused_only_if_its_model_and_its_baseline_are_built_the_same(run, monkeypatch):
    def again(file="calls.png", height=1, level=0):
        cv2.imwrite(file, np.full((height, 1), level, np.uint8))
        done = run("run my.py:other --baseline my.py:build --frames 1 --size 1 --counts-only --out out --json")
        return "2 already" in done.err, {row["model"]: row["extra_macs"] for row in json.loads(done.out)}["my.py:other"]

    write({"my.py": READING})
    cv2.imwrite("width.png", np.zeros((1, 1), np.uint8))
    assert [again(), again()] == [(False, 27 - 3), (True, 27 - 3)]
    assert [again("width.png", 2), again("width.png", 2, level=7)] == [(False, 27 - 6), (False, 27 - 6)]
    assert again(height=3) == (False, 27 - 18)
    monkeypatch.setenv("PAUSE", "1")
    assert again(height=3) == (False, 27 - 18)


def test_large_weights_go_by_their_contents(tmp_path):
    def digest(filling):
        (file := tmp_path / "w.pt").write_bytes(filling * 11_000_000)
        os.utime(file, (1, 1))
        return digest_of_files([file])

    assert digest(b"a") == digest(b"a") != digest(b"b")


def test_a_global_that_the_users_model_reads_is_a_part_of_its_identity(tmp_path):
    source = "import torch\nclass Net(torch.nn.Module):\n    def forward(self, x): return x * SETTINGS['blur']"
    write({tmp_path / "net.py": f"SETTINGS = {{'blur': 1}}\n{source}"})
    module = runpy.run_path(str(tmp_path / "net.py"))["Net"]()
    type(module).forward.__globals__["SETTINGS"] = settings = {"blur": 1}
    first, again = digest_objects(module), digest_objects(module)
    settings["blur"] = 2
    assert first == again != digest_objects(module)
