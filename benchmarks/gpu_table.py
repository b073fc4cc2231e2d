"""Check the table on a GPU, and measure its reference runs, in pieces of under eight minutes.

python benchmarks/gpu_table.py              # every piece that has not passed yet
python benchmarks/gpu_table.py replay trace # only these
python benchmarks/gpu_table.py --list

Each piece keeps its results under results/gpu-table, so a later call carries on, also in the middle of a sweep.
"""

import argparse
import json
import subprocess
import sys
import time
from functools import partial

import pandas as pd
from reference import keep, machine_folder
from reference_pages import ROOT, command_of, write_pages

import framecost
from framecost.bench.host.devices import resolve_device

OUT = ROOT / "results/gpu-table"
PIECE_S = 450


def measured(name, *words):
    """The rows of a command, and the seconds that it took. A command that is stopped carries on the next time."""
    start = time.monotonic()
    command = [sys.executable, "-P", "-m", "framecost", *words, "--out", OUT / name]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL) as process:
        try:
            process.wait(PIECE_S)
        except subprocess.TimeoutExpired:
            process.terminate()
            sys.exit(f"{name} has used its {PIECE_S} s. Run this again to carry on.")
    return framecost.load(OUT / name).set_index("model"), time.monotonic() - start


def default_table():
    if not (OUT / "first/report.md").exists():
        sys.exit("This piece checks the rows of the piece named table. Run that first.")
    return framecost.load(OUT / "first").set_index("model")


def table():
    """At most 4 minutes, at most 3 launch-bound rows and no such baseline, and the shift within 10%."""
    rows, seconds = measured("first", "table", "--overwrite")
    bound = rows[rows.launch_bound.astype(bool)]
    shift = rows.latency_ratio["shift"]
    holds = seconds <= 240 and len(bound) <= 3 and not (bound.index == bound.baseline).any() and shift <= 1.1
    return (
        holds,
        f"{seconds:.0f} s, launch-bound {list(bound.index)}, shift {shift - 1:+.1%} at batch {rows.batch['shift']}",
    )


def repeat():
    """The ratios of device time in two runs are within 2 points. On a GPU, the run named paper is the default table."""
    gaps = (default_table().device_ratio - framecost.load(OUT / "paper").set_index("model").device_ratio).abs()
    return gaps.max() <= 0.02, f"{100 * gaps.max():.1f} points apart at most, for {gaps.idxmax()}"


def _graph_ms(row):
    import torch
    from triton.testing import do_bench_cudagraph

    from framecost.bench.records.case import Case
    from framecost.bench.timing.ready import ReadyWorkload

    fields = {name: value for name in Case.model_fields if pd.notna(value := row.get(name))}
    ready = ReadyWorkload.built(Case(**fields | {"model": row.name}))
    ready.prepare()
    ready.warm_up()
    with torch.cuda.stream(torch.cuda.Stream()):
        return do_bench_cudagraph(ready.call, rep=200, return_mode="median")


def replay():
    """Device time is within 5% of a CUDA graph's replay on 14 rows of 16."""
    rows, quotients = default_table(), {}
    for model, row in rows.iterrows():
        try:
            quotients[model] = round(row.device_ms / _graph_ms(row), 3)
        except RuntimeError as error:
            print(f"{model} could not be captured: {error}", file=sys.stderr)
    close = sum(abs(quotient - 1) <= 0.05 for quotient in quotients.values())
    return close >= 14, f"{close} of {len(rows)} within 5%: {quotients}"


def movement():
    """The time in movement is within a factor of 2 of the bytes over the measured copy rate."""
    from framecost.bench.timing import ceilings

    _, gb_per_s = ceilings.copy_rates(ceilings.cache_bytes("cuda"), "cuda")
    rows = default_table()
    quotients = (rows.movement_ms / (rows.bytes_moved / gb_per_s / 1e6)).round(2)
    return quotients.between(0.5, 2).all(), f"at {gb_per_s:.0f} GB/s: {quotients.to_dict()}"


def trace():
    """Store the kernels of one small call, to take the place of the excerpt that the tests read."""
    from framecost.bench.records.case import Case
    from framecost.bench.timing.kernels import events_of_a_call, kernel_times
    from framecost.bench.timing.ready import ReadyWorkload

    ready = ReadyWorkload.built(Case(model="shift", backbone="resnet18", frames=2, size=32, classes=2, device="cuda"))
    ready.prepare()
    ready.warm_up()
    events = [event for event in events_of_a_call(ready.sampler) if event.get("ph") == "X"]
    (OUT / "kernel-trace.json").write_text(json.dumps({"traceEvents": events}))
    times = kernel_times(events)
    return 0 < times.movement_ms < times.device_ms, str(times)


def reference(name):
    rows, _ = measured(name, *command_of(name, "cuda"))
    if (rows.status == "ok").all():
        keep(OUT / name, machine_folder("cuda") / name)
        write_pages()
    return (rows.status == "ok").all(), f"{(rows.status == 'ok').sum()} of {len(rows)} cases measured"


PIECES = {piece.__name__: piece for piece in (trace, table, replay, movement)}
PIECES |= {"paper": partial(reference, "paper"), "repeat": repeat}
PIECES |= {name: partial(reference, name) for name in ("lengths", "patches", "sparse", "modern", "published")}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pieces", nargs="*", metavar="PIECE", help=", ".join(PIECES))
    parser.add_argument("--list", action="store_true", help="show what each piece has found so far")
    asked = parser.parse_args()
    if unknown := set(asked.pieces) - PIECES.keys():
        parser.error(f"No piece is named {unknown.pop()}. Choose from {', '.join(PIECES)}.")
    verdicts = {name: OUT / f"{name}.txt" for name in PIECES}
    found = {name: file.read_text() if file.exists() else "not run" for name, file in verdicts.items()}
    if asked.list:
        return print("\n".join(f"{name}: {verdict}" for name, verdict in found.items()))
    if resolve_device(None) != "cuda":
        sys.exit("torch finds no NVIDIA GPU here. Run this on a machine that has one.")
    OUT.mkdir(parents=True, exist_ok=True)
    if len(asked.pieces) == 1:
        holds, figures = PIECES[asked.pieces[0]]()
        verdicts[asked.pieces[0]].write_text(verdict := f"{'passed' if holds else 'FAILED'}, {figures}")
        print(f"{asked.pieces[0]}: {verdict}")
        return int(not holds)
    # Each piece gets a process of its own, so that none holds the GPU's memory during the next.
    due = asked.pieces or [name for name, verdict in found.items() if not verdict.startswith("passed")]
    return max((subprocess.run([sys.executable, __file__, name]).returncode for name in due), default=0)


if __name__ == "__main__":
    sys.exit(main())
