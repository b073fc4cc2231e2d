"""A real one-node Slurm on loopback, run by the current user from a temporary folder."""

import getpass
import os
import secrets
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

CONFIGURATION = """
ClusterName=framecost
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=5
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=4000 Features=small State=UNKNOWN
PartitionName=first Nodes=node Default=YES State=UP
PartitionName=second Nodes=node State=UP
PartitionName=cpu Nodes=node State=UP
"""


def free_ports():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


def says(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@pytest.fixture(scope="session", autouse=True)
def cluster():
    with ExitStack() as stack:
        # Not pytest's folder: a socket's path must be short.
        home = Path(stack.enter_context(TemporaryDirectory(prefix="slurm-")))
        log = stack.enter_context((home / "log").open("w"))

        def start(program, *options):
            found = shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin")
            assert found, f"{program} is missing. Install slurm-wlm and munge."
            daemon = stack.enter_context(subprocess.Popen([found, *options], stdout=log, stderr=log))
            stack.callback(daemon.terminate)

        def until(condition):
            deadline = time.monotonic() + 60
            while not condition():
                assert time.monotonic() < deadline, (home / "log").read_text()
                time.sleep(0.2)

        facts = {"host": socket.gethostname().partition(".")[0], "user": getpass.getuser(), "ports": free_ports()}
        (home / "slurm.conf").write_text(CONFIGURATION.format(home=home, **facts))
        (home / "key").write_bytes(secrets.token_bytes(128))
        (home / "key").chmod(0o600)
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", str(home / "slurm.conf"))
        files = {"socket": "munge.socket", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
        start("munged", "--foreground", "--force", *(f"--{option}={home / name}" for option, name in files.items()))
        until((home / "munge.socket").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "node")
        until(lambda: says("sinfo", "--noheader", "--partition=first", "--format=%T") == "idle")
        yield
        says("scancel", f"--user={facts['user']}")
        until(lambda: not says("squeue", "--noheader"))
