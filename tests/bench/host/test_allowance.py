"""What a process was given, from control groups in a temporary folder."""

from types import SimpleNamespace

import pytest
from helpers import write

from framecost.bench.host import allowance, memory, system
from framecost.bench.host.load import CpuReading
from framecost.bench.host.machine import describe_machine, memory_limit_mb

GB = 10**9


@pytest.fixture
def host(tmp_path, monkeypatch):
    """64 cores and 256 GB, of which 200 are free."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(allowance, "_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(allowance, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(allowance, "allowed_cpus", lambda: set(range(64)))
    monkeypatch.setattr(allowance.psutil, "virtual_memory", lambda: SimpleNamespace(total=256 * GB, available=200 * GB))
    for name in ("CPUS_PER_TASK", "MEM_PER_NODE", "MEM_PER_CPU"):
        monkeypatch.delenv(f"SLURM_{name}", raising=False)


V2 = {"cpu.max": "250000 100000", "memory.max": str(8 * GB), "memory.stat": f"anon {3 * GB}\nfile {4 * GB}"}
V1 = {
    "cpu/{}cpu.cfs_quota_us": "250000",
    "cpu/{}cpu.cfs_period_us": "100000",
    "memory/{}memory.limit_in_bytes": str(8 * GB),
    "memory/{}memory.stat": f"rss 1\ntotal_rss {3 * GB}",
}
IN_V1 = "4:memory:/job/step\n3:cpu,cpuacct:/job/step\n1:name=systemd:/\n0::/"
LIMITED = {
    "a container": {"membership": "0::/", **V2},
    "a nested group": {
        "membership": "0::/job/step",
        **{f"job/{name}": text for name, text in V2.items()},
        "job/step/cpu.max": "max 100000",
        "job/step/memory.max": "max",
    },
    "version 1, nested": {
        "membership": IN_V1,
        **{name.format("job/"): text for name, text in V1.items()},
        "cpu/job/step/cpu.cfs_quota_us": "-1",
        "cpu/job/step/cpu.cfs_period_us": "100000",
        "memory/job/step/memory.limit_in_bytes": "9223372036854771712",
    },
    "version 1, mounted as the root": {"membership": IN_V1, **{name.format(""): text for name, text in V1.items()}},
}


@pytest.mark.parametrize("files", LIMITED.values(), ids=LIMITED)
def test_a_record_describes_the_limits_and_not_the_host(host, files):
    write(files)
    machine = describe_machine.__wrapped__("cpu")
    assert (machine.cores, machine.memory_gb, memory_limit_mb(None, "cpu")) == (2, 8, 0.8 * 5000)


def test_without_limits_it_is_the_host(host):
    assert (allowance.usable_cores(), allowance.memory_bytes()) == (64, (256 * GB, 200 * GB))


def test_half_a_core_is_one_thread(host):
    write({"membership": "0::/", "cpu.max": "50000 100000"})
    assert allowance.usable_cores() == 1


@pytest.mark.parametrize(("variable", "mebibytes"), [("SLURM_MEM_PER_NODE", 1000), ("SLURM_MEM_PER_CPU", 4000)])
def test_a_job_that_slurm_does_not_confine(host, monkeypatch, variable, mebibytes):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "4")
    monkeypatch.setenv(variable, "1000")
    assert (allowance.usable_cores(), allowance.memory_bytes()[0]) == (4, mebibytes * 2**20)


@pytest.mark.parametrize(
    ("cores", "own", "busy", "stolen", "throttled", "lost"),
    [
        (64, 2, 50, 0.15, 0, 0.003),  # 0.3% is stolen from every busy core
        (2, 1, 2, 0, 0, 0.5),
        (2, 1.5, 1.5, 0.5, 0, 0.25),
        (64, 2, 30, 0, 0, 0),
        (64, 1, 1, 0, 1, 0.5),
    ],
)
def test_the_share_that_two_threads_lost_in_a_second(cores, own, busy, stolen, throttled, lost):
    end = CpuReading(1, own, busy, stolen, throttled, cores)
    assert CpuReading(0, 0, 0, 0, 0, cores).lost_share(end, 2) == pytest.approx(lost, abs=1e-4)


def test_only_the_allowed_cores_are_read(monkeypatch):
    times = [SimpleNamespace(user=10**core, nice=0, system=0, steal=0) for core in range(4)]
    monkeypatch.setattr("psutil.cpu_times", lambda percpu: times)
    monkeypatch.setattr("framecost.bench.host.load.allowed_cpus", lambda: {1, 3})
    assert CpuReading.now().busy_s == 1010


def test_resident_memory_without_linuxs_files(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_PROCESSES_FOLDER", tmp_path / "missing")
    monkeypatch.setattr(memory.psutil.Process, "memory_info", lambda self: SimpleNamespace(rss=300_000_000))
    monkeypatch.setattr(system.resource, "getrusage", lambda who: SimpleNamespace(ru_maxrss=500_000))
    monkeypatch.setattr(system, "_IS_MACOS", False)
    assert memory.ResidentMeter(held_bytes=20_000_000).peak_mb() == 512 - 300 + 20
