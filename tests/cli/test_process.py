"""The command as a process: odd streams, signals and temporary folders."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import FORMAT_1, write

COMMAND = [sys.executable, "-m", "framecost"]
REPORT = [*COMMAND, "report", FORMAT_1 / "gate", "--out", "out"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def heed_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_output_is_utf_8_in_any_locale():
    done = subprocess.run(REPORT, env=os.environ | {"PYTHONIOENCODING": "latin-1"}, capture_output=True)
    assert (done.returncode, "→" in done.stdout.decode()) == (0, True)


@pytest.mark.parametrize("how", ["closed", "unread"])
def test_every_file_is_written_whatever_becomes_of_the_output(how):
    reading, writing = os.pipe()
    os.close(reading)
    close = (lambda: os.close(1)) if how == "closed" else None
    done = subprocess.run([*REPORT, "--format", "csv"], stdout=writing, stderr=subprocess.PIPE, preexec_fn=close)
    os.close(writing)
    assert (done.returncode, b"Error" in done.stderr, Path("out/tables/gate.csv").exists()) == (0, False, True)


INTERRUPTED = """
import os, signal, sys, time
class Interrupt:
    def find_spec(self, name, *rest):
        if name == "MODULE":
            try:
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(0.01)
            except BaseException as error:
                raise ImportError("as an extension module would report it") from error
sys.meta_path.insert(0, Interrupt())
from framecost.__main__ import main
main()
"""


@pytest.mark.parametrize("module", ["typer", "pydantic"])
def test_ctrl_c_during_an_import_is_quiet(module):
    script = INTERRUPTED.replace("MODULE", module)
    done = subprocess.run([sys.executable, "-c", script, *REPORT[3:]], capture_output=True, preexec_fn=heed_ctrl_c)
    assert (done.returncode in (130, -signal.SIGINT), done.stderr) == (True, b"")


@pytest.mark.slow
def test_a_long_tmpdir_works_and_sigterm_leaves_nothing_in_it(tmp_path):
    temporary = tmp_path / ("t" * 110)
    temporary.mkdir()
    write(
        {
            "net.py": "import multiprocessing, os, signal, sys, time\n"
            "print(multiprocessing.current_process()._config['tempdir'], flush=True)\n"
            "os.kill(multiprocessing.parent_process().pid, signal.SIGTERM)\ntime.sleep(60)"
        }
    )
    environment = os.environ | {"TMPDIR": str(temporary)}
    done = subprocess.run([*COMMAND, "table", "net.py:build"], env=environment, capture_output=True, text=True)
    (sockets,) = done.stderr.splitlines()
    assert (done.returncode, "pymp-" in sockets, Path(sockets).exists()) == (128 + signal.SIGTERM, True, False)
    assert not [*temporary.glob("pymp-*"), *temporary.glob("framecost-*"), *Path().glob("results")]
