"""What needs no Slurm. tests/slurm has the rest."""

import pytest
from helpers import ROOT, record, write
from hypothesis import given
from hypothesis import strategies as st

from framecost import InputError
from framecost.bench.cluster import slurm
from framecost.bench.cluster.arrays import Arrays, leave_full_messages
from framecost.bench.cluster.sweep import pack_into_jobs
from framecost.bench.planning.reading import make_suite
from framecost.bench.records.journal import Journal
from framecost.bench.records.store import write_records
from framecost.errors import quoted

EXAMPLE = ROOT / "examples/cluster.toml"


@given(st.lists(st.lists(st.integers(), max_size=20)), st.integers(1, 30))
def test_jobs_hold_every_group_whole_and_once(groups, size):
    assert [group for job in pack_into_jobs(groups, size) for group in job] == [group for group in groups if group]


def test_an_array_stays_under_slurms_limit():
    assert len(pack_into_jobs([[case] for case in range(100_000)], 8)) <= 1000


def test_each_kind_of_node_has_its_own_settings_over_the_shared_ones():
    cpu, gpu = make_suite(EXAMPLE, {"account": "lab", "executor": "slurm"}).kinds_of_node().values()
    assert (cpu.device, cpu.threads, cpu.exclusive, cpu.time_limit) == (["cpu"], [8], True, "30")
    assert (gpu.device, gpu.threads, gpu.exclusive, gpu.account) == (["cuda"], [4], False, "lab")


@pytest.mark.parametrize(
    ("text", "message"),
    [("[nodes.a]\ngpu = 1", r"nodes.a.gpu .* Did you mean gpus"), ('time-limit = "2h"', "Write minutes")],
)
def test_mistakes_in_a_suite_are_named(tmp_path, text, message):
    (tmp_path / "suite.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        make_suite(tmp_path / "suite.toml", {})


def test_without_slurm(cli, monkeypatch):
    assert "--executor slurm" in cli("run", "shift", "--partition", "gpu").err
    monkeypatch.setenv("PATH", "")
    done = cli("run", "shift", "--executor", "slurm")
    assert done.status == 2 and "no sbatch" in done.err


@pytest.mark.parametrize(("log", "appears"), [("", True), ("", False), ("*** JOB 7 CANCELLED ***", False)])
def test_a_file_that_shows_only_after_its_job_has_ended(tmp_path, monkeypatch, log, appears):
    monkeypatch.setattr(slurm, "in_queue", lambda names: set())
    now, journal = [0], Journal(tmp_path, print)
    arrays = Arrays(tmp_path, journal, lambda: now[0])
    array = arrays.new([["key"]])
    write({array / "logs/7_0_log.out": log})
    arrays.collect()
    assert (bool(arrays.running), bool(arrays.stopped)) == (not log, bool(log))
    if appears:
        write_records(array / "0", [record(kind="sweep", key="key")])
    now[0] = 60 if appears else 100
    arrays.collect()
    assert (len(journal.records), arrays.running, len(arrays.stopped)) == (appears, {}, not appears)


def test_a_jobs_full_messages_reach_the_command_and_stay_in_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(slurm, "in_queue", lambda names: {(name, 0) for name in names})
    arrays = Arrays(tmp_path, Journal(tmp_path, print))
    task = arrays.new([["key"]]) / "0"
    failed = record(kind="sweep", key="key", status="error", error=f"KeyError: {quoted('MADEUP')}.").shareable()
    write_records(task, [failed])
    leave_full_messages(task, [failed])
    arrays.collect()
    assert ["MADEUP" in message for message in arrays.full_messages] == [True]
    assert not any(b"MADEUP" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
