"""A finished row never changes, and is of one model, whatever is run in its folder and in whatever order."""

import itertools
import json
import os
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import pytest
from helpers import MACHINE, stored_rows, write
from hypothesis import given, settings
from hypothesis import strategies as st

from framecost import InputError
from framecost.bench.planning import fingerprint, sources
from framecost.bench.planning.plan import Plan
from framecost.bench.records.case import Case
from framecost.bench.records.journal import Journal
from framecost.bench.records.measurements import Counts, Estimated, GpuEstimate, Timing
from framecost.bench.records.record import Run
from framecost.bench.runs import pipeline, resume
from framecost.bench.runs.resume import Worklist
from framecost.bench.runs.stages import InRounds
from framecost.bench.runs.study import Stage, Study
from framecost.bench.timing.effort import EFFORTS, Effort
from framecost.bench.workers.terms import Limits
from framecost.models import registry
from framecost.models.entry import Entry

MODEL = "net.py:build"
RANKS = {None: 0, "quick": 1, "normal": 2, "careful": 3}
runs = st.builds(
    SimpleNamespace,
    frames=st.sets(st.integers(1, 3), min_size=1),
    effort=st.sampled_from(list(RANKS)),
    estimates=st.booleans(),
    busy=st.sampled_from([False, False, True]),
    # What happens just before the nth measurement of the command.
    event=st.sampled_from([None, None, "kill", "edit", "edit and undo"]),
    at=st.integers(0, 6),
)
steps = st.lists(st.one_of(runs, runs, st.sampled_from(["again", "edit", "undo", "move", "relabel"])), max_size=12)


class Killed(BaseException):
    pass


class Lab:
    """A folder, a model's file and a machine. Each stage reads the file, so a row shows the versions that it saw."""

    def __init__(self, home, patch):
        self.file, self.folder, self.version, self.torch = home / "net.py", home / "out", 1, 1
        self.serials = itertools.count(1)
        self.folder.mkdir()
        self.save(1)
        for module in (pipeline, fingerprint):
            patch.setattr(module, "describe_machine", lambda _: MACHINE.but(versions={"torch": str(self.torch)}))
        patch.setattr(resume, "current_digests", lambda cases, limits: dict.fromkeys(cases, "same"))
        patch.setattr(registry, "_outside", {})

    def save(self, version):
        self.version = version
        # The file's size changes too, since a file system's clock may not tell two saves apart.
        self.file.write_text("#" * version)

    def run(self, asked):
        """Run a sweep. Returns its rows, or None if it did not finish, and the number of times that it took."""
        lab, moments, timed = self, itertools.count(), []

        def version():
            if next(moments) == asked.at and asked.event:
                if asked.event == "kill":
                    raise Killed
                lab.save(lab.version + 1)
            seen = len(lab.file.read_text())
            if asked.event == "edit and undo" and seen != first_version:
                lab.save(first_version)
                # A save within one tick of the file system's clock would keep the old time.
                os.utime(lab.file, ns=(next(lab.serials),) * 2)
            return seen

        class Count(Stage):
            name = title = "count"

            def run(self, pipeline, cases):
                for case in cases:
                    pipeline.add({case: [Counts(macs=version(), estimated_memory_mb=1, model_digest="same")]})

        class Estimate(Stage):
            name = title = "estimate"

            def run(self, pipeline, cases):
                for case in cases:
                    pipeline.add({case: [Estimated(estimates=[GpuEstimate(gpu="t4", memory_mb=version())])]})

        class Time(InRounds):
            def run(self, pipeline, cases):
                for case in cases:
                    timing = Timing(latency_ms=next(lab.serials), p90_ms=version(), page_faults=lab.torch)
                    timed.append(case)
                    pipeline.add({case: [timing.but(busy=asked.busy, compile_s=RANKS[asked.effort])]})

        first_version = self.version
        registry.remember(sources.with_code_digest(Entry(MODEL, lambda: None, "", origin="user"), {self.file}))
        stages = [Count(), *[Estimate()] * asked.estimates, *([Time(EFFORTS[asked.effort])] if asked.effort else [])]
        plan = Plan.alone([Case(model=MODEL, frames=frames, size=1) for frames in asked.frames])
        study = Study(plan, stages, Run(kind="sweep", command="", date="", effort=asked.effort or "normal"), Limits())
        with suppress(Killed, InputError):
            journal = Journal(self.folder, lambda message: None)
            rows = pipeline.measure(Worklist(study, journal))
            journal.keep_drafts()
            return rows, len(timed)
        return None, len(timed)

    def rows(self, name="results.jsonl"):
        lines = (self.folder / name).read_text().splitlines() if (self.folder / name).exists() else []
        return [row | {"label": None} for row in map(json.loads, lines) if row["finished_stages"] is None]


def holds_as_much(new, old):
    same_case = (new["frames"], new["machine"]) == (old["frames"], old["machine"])
    effort = (new["compile_s"] or 0) >= (old["compile_s"] or 0)
    return same_case and effort and len(new["estimates"]) >= len(old["estimates"])


@settings(max_examples=120)
@given(steps)
def test_rows_never_change_and_each_is_of_one_model(steps):
    with TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        lab, last, last_rows = Lab(Path(home), patch), None, None
        for step in steps:
            before = lab.rows()
            if step == "again" and last:
                rows, times_taken = lab.run(SimpleNamespace(**vars(last) | {"event": None}))
                if last_rows and not last.event and not any(row.busy for row in last_rows.values()):
                    assert (times_taken, lab.rows()) == (0, before)
                last_rows = rows
            elif step in ("edit", "undo", "move"):
                lab.save({"edit": lab.version + 1, "undo": max(1, lab.version - 1), "move": lab.version}[step])
                lab.torch, last_rows = 3 - lab.torch if step == "move" else lab.torch, None
            elif step == "relabel":
                journal = Journal(lab.folder, print)
                journal.relabel([(row, {"label": "Ours"}) for row in journal.records])
            elif step != "again":
                last, (last_rows, _) = step, lab.run(step)

            now, retired = lab.rows(), lab.rows("replaced.jsonl")
            for old in (row for row in before if row not in now):
                assert old in retired and any(holds_as_much(new, old) for new in now)
            for row in now:
                versions = {row["macs"], row["p90_ms"], *(each["memory_mb"] for each in row["estimates"])}
                assert len(versions - {None}) == 1
                assert row["page_faults"] in (None, int(row["machine"]["versions"]["torch"]))
            for row in (last_rows or {}).values():
                assert (row.macs, row.machine.versions["torch"]) == (lab.version, str(lab.torch))
                assert (row.compile_s or 0) >= RANKS[last.effort] and len(row.estimates) >= last.estimates
                assert last.busy or not (last.effort and row.busy)


NET = """
import pathlib, torch
class Net(torch.nn.Conv3d):
    def forward(self, x):
        if torch.jit.is_tracing() and pathlib.Path("edit").exists():
            pathlib.Path("edit").rename(__file__)
        return super().forward(x)
def build(): return Net(3, {width}, 1)
"""
SWEEP = ["run", MODEL, "--frames", 2, "--size", 8, "--device", "cpu", "--effort", "quick", "--out", "out"]


@pytest.fixture
def sweep(cli, monkeypatch):
    monkeypatch.setitem(EFFORTS, "quick", Effort(2, 0, 10, 0.01))
    write({"net.py": NET.format(width=2)})
    return lambda *words: cli(*SWEEP, *words)


def test_estimates_are_added_to_a_timed_row(sweep):
    sweep()
    (timed,) = stored_rows("out")
    for gpu in ("t4", "h100"):
        assert sweep("--counts-only", "--gpu", gpu).status == 0
    (row,) = stored_rows("out")
    assert [estimate["gpu"] for estimate in row["estimates"]] == ["h100", "t4"]
    assert row | {"estimates": [], "scope": {}} == timed | {"scope": {}}


def test_a_file_that_is_saved_between_two_stages_is_named_and_gives_no_row(sweep):
    write({"edit": NET.format(width=10)})
    done = sweep()
    assert (done.status, "net.py was saved" in done.err, stored_rows("out")) == (2, True, [])
