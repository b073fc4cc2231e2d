"""Measure the reference results on this machine's best device, and write their reports.

python benchmarks/reference.py                # every run in reports/reference/suites/runs.toml
python benchmarks/reference.py paper threads  # only these
python benchmarks/reference.py --render-only  # the reports of all machines, from the stored records
"""

import argparse
import re
import shutil
import subprocess
import sys
from pathlib import Path

from reference_pages import HOME, ROOT, RUNS, command_of, write_pages

from framecost.bench.evaluation.accuracy import PREDICTIONS
from framecost.bench.host.devices import resolve_device
from framecost.bench.host.machine import describe_machine
from framecost.bench.records.store import RESULTS
from framecost.errors import suggest


def machine_folder(device: str) -> Path:
    machine = describe_machine(device)
    name = machine.accelerator or f"{machine.cpu} {machine.cores} cores"
    return HOME / "-".join(re.findall(r"[a-z0-9]+", re.sub(r"\(\w+\)", "", name.lower())))


def measure(name: str, folder: Path, device: str, *more: str) -> None:
    """The stored run is replaced only by one that finished."""
    draft = ROOT / "results/reference" / folder.name / name
    shutil.rmtree(draft, ignore_errors=True)
    if before := RUNS[name].get("before"):
        subprocess.run([sys.executable, *before.split()], cwd=ROOT, check=True)
    command = [sys.executable, "-P", "-m", "framecost", *command_of(name, device), *more, "--out", str(draft)]
    # A second try takes only the cases that failed, and one that ran out of memory in its round may fit alone.
    if all(subprocess.run(command, cwd=ROOT).returncode for _ in range(2)):
        sys.exit(f"The run {name} failed, and its stored results are unchanged. What it measured is in {draft}.")
    keep(draft, folder / name)


def keep(draft: Path, stored: Path) -> None:
    """Copy a finished run's records among the reference results."""
    stored.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(draft / RESULTS, stored / RESULTS)
    if (draft / PREDICTIONS).exists():
        shutil.rmtree(stored / PREDICTIONS, ignore_errors=True)
        shutil.copytree(draft / PREDICTIONS, stored / PREDICTIONS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=", ".join(RUNS))
    parser.add_argument("--render-only", action="store_true", help="measure nothing")
    asked = parser.parse_args()
    for name in asked.runs:
        if name not in RUNS:
            parser.error(f"No run is named {name!r}. {suggest(name, RUNS)}")
    device = resolve_device(None)
    for name in () if asked.render_only else asked.runs or RUNS:
        if device != "cpu" and RUNS[name].get("cpu_only"):
            print(f"{name} is for the CPU, and was left out. Hide the GPU to measure it.", file=sys.stderr)
        else:
            measure(name, machine_folder(device), device)
            write_pages()
    if asked.render_only:
        write_pages()


if __name__ == "__main__":
    main()
