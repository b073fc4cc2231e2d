"""The reference results' Markdown, from their records. Needs no torch."""

import shlex
import tomllib
from collections import Counter
from pathlib import Path

from reference_findings import PICTURES, SECTIONS

from framecost.bench.records.files import LEDGER
from framecost.bench.records.record import Record
from framecost.bench.records.store import RESULTS, read_records
from framecost.reports.data.cells import can_be_explained
from framecost.reports.data.joining import join, with_baseline_details
from framecost.reports.data.words import listed
from framecost.reports.formats.document import Block
from framecost.reports.formats.exports import write_report
from framecost.reports.formats.markdown import escape
from framecost.reports.pages.kinds import report_of
from framecost.reports.pages.sweep import View

ROOT = Path(__file__).resolve().parent.parent
HOME = ROOT / "reports/reference"
RUNS = tomllib.loads((HOME / "suites/runs.toml").read_text(encoding="utf-8"))

INTRODUCTION = """# Reference results

Real runs, with a folder for each machine. Each finding links to its report, which states the input and the method.
A virtual machine's processor can be of another generation from one run to the next, so compare times within a report.
Counts are exact, and times are measured unless a ~ marks them as estimates.
Brackets hold 95% intervals. Printed figures are the article's or a paper's.
Macs are multiply-accumulates, T is frames, and N is patches in a frame.
The manual has [the other terms](../../docs/method.md#terms).
"""
REPEATING = """## Measuring them again

```sh
python benchmarks/reference.py
```

Run it in a clone where framecost is installed, on a quiet machine. It takes about two hours on two cores, needs
the `zoo`, `onnxruntime` and `openvino` extras, and downloads one model.
It measures [these runs](suites/runs.toml) on the best device present, and writes that machine's folder and this page.
Naming runs measures only those, and `--render-only` writes the pages from the stored records.

Tests check that the pages are what the records render to, and that the records' exact counts are what the code counts.
"""


def command_of(name: str, device: str) -> list[str]:
    run = RUNS[name]
    return shlex.split(run["command"] if device == "cpu" else run.get("gpu_command", run["command"]))


def stored_runs() -> list[Path]:
    machines = sorted({file.parent.parent for file in HOME.glob(f"*/*/{RESULTS}")})
    return [machine / name for machine in machines for name in RUNS if (machine / name / RESULTS).exists()]


def records_in(run: Path) -> list[Record]:
    def refuse(problem: str) -> None:
        raise ValueError(problem)

    return join({"": read_records(run, refuse)})


def report_in(run: Path) -> list[Block]:
    return report_of(records_in(run), View()).document


def _can_be_shown(records: list[Record] | None) -> bool:
    """Whether a run was made, and has some row that a finding may rest on. If not, its pictures are left out."""
    return records is not None and any(map(can_be_explained, records))


def _why_not_compared(record: Record) -> str:
    if record.slow_kernel:
        return "on torch's slow kernel"
    if record.stands_in_for:
        return "with a stand-in for a custom kernel"
    return f"in which the GPU {'waited' if record.launch_bound else 'may have waited'} for Python"


def _machine_page(folder: Path, said: set[str]) -> list[str]:
    """The findings of one machine, without those that are `said` already, as the exact ones are on any machine."""
    runs = {run.name: list(with_baseline_details(records_in(run))) for run in stored_runs() if run.parent == folder}
    first = next(iter(runs.values()))[0]
    timed = [record for records in runs.values() for record in records if record.latency_ms]

    def link(text: str, name: str) -> str:
        return f"[{escape(text)}]({folder.name}/{name}/report.md)"

    page = [
        f"## {escape(first.column)}",
        f"With torch {escape(first.machine.versions['torch'])}. Of {len(timed)} timed cases, "
        f"{sum(bool(r.noisy) for r in timed)} have a wider interval than their effort aims for, and "
        f"{sum(r.busy for r in timed)} were timed while the machine was busy.",
    ]
    causes = Counter(_why_not_compared(record) for record in timed if not can_be_explained(record))
    if causes:
        left_out = listed(f"{count} {cause}" for cause, count in causes.items())
        page.append(f"No finding compares the times of these cases: {left_out}.")
    for heading, findings in SECTIONS.items():
        found = {line: name for name, find in findings if name in runs for line in find(runs[name])}
        lines = [f"- {escape(line)} ({link(name, name)})" for line, name in found.items() if line not in said]
        page += [f"### {heading}", "\n".join(lines)] if lines else []
        pictures = [each for each in PICTURES.get(heading, ()) if _can_be_shown(runs.get(each.partition("/")[0]))]
        pictures = [each for each in pictures if not (each.endswith("frames-seen") and each in said)]
        said.update(found, pictures)
        page += [f"![{RUNS[each.partition('/')[0]]['title']}]({folder.name}/{each}.png)" for each in pictures]
    rows = [
        f"| {link(RUNS[name]['title'], name)} | {len(records)} | {records[0].run.date} |"
        for name, records in runs.items()
    ]
    return [*page, "### Reports", "\n".join(["| Report | Records | Measured on |", "|---|--:|---|", *rows])]


def front_page() -> str:
    # The machine with the main table comes first.
    machines = dict.fromkeys(run.parent for name in RUNS for run in stored_runs() if run.name == name)
    said: set[str] = set()
    parts = [part for each in machines for part in _machine_page(each, said)]
    return "\n\n".join([INTRODUCTION.strip(), *parts, REPEATING])


def write_pages() -> None:
    for run in stored_runs():
        for file in (*run.glob("*.png"), *run.glob("report.md")):
            file.unlink()
        write_report(report_in(run), run)
        (run / LEDGER).unlink()
    (HOME / "README.md").write_text(front_page(), encoding="utf-8")
