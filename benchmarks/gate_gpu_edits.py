"""Try `gate --gpu` on regressions that change no macs, and on harmless refactorings.

python benchmarks/gate_gpu_edits.py               # all edits, each as a whole command in a new repository
python benchmarks/gate_gpu_edits.py item loop     # those whose names hold one of these words
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from gpu_edits import BASE, CASE, REFACTORINGS, REGRESSIONS, edited, line_to_blame

TARGET_SECONDS = 15
SUMMARY_LINES = 12


def run_gate(source):
    """Returns the exit status, the record's comparison, the lines of the summary above its details, and the seconds."""
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "my.py")
        model.write_text(BASE)
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for words in (["init", "-b", "main"], ["add", "my.py"], ["commit", "-m", "base"]):
            subprocess.run([*git, *words], cwd=folder, check=True, capture_output=True)
        model.write_text(source)
        flags = [word for key, value in CASE.items() for word in (f"--{key}", str(value))]
        command = ["gate", "my.py:build", "--base", "main", "--gpu", "h100", "--exact-only", "--out", "out", *flags]
        start = time.monotonic()
        done = subprocess.run([sys.executable, "-m", "framecost", *command], cwd=folder, capture_output=True, text=True)
        seconds = time.monotonic() - start
        if done.returncode not in (0, 1):
            sys.exit(done.stderr)
        gate = json.loads(Path(folder, "out/results.jsonl").read_text())["gate"]
    return done.returncode, gate, done.stdout.partition("<details")[0].strip().splitlines(), seconds


def main():
    def is_asked(name):
        return len(sys.argv) == 1 or any(word in name for word in sys.argv[1:])

    times = []
    caught = []
    for name in filter(is_asked, REGRESSIONS):
        quantity, *edits = REGRESSIONS[name]
        status, gate, summary, seconds = run_gate(edited(edits))
        blamed = [grown["part"] for grown in gate["gpus"][0]["grown"] if grown["quantity"] == quantity]
        line = f"my.py:{line_to_blame(edits)}"
        is_shown = line in " ".join(summary) and len(summary) <= SUMMARY_LINES
        caught.append(status == 1 and "macs" not in gate["increases"] and blamed[:1] == [line] and is_shown)
        times.append(seconds)
        print(f"{'caught' if caught[-1] else 'MISSED'} {name} ({seconds:.1f} s): {gate['increases']} at {blamed}")
    failed = []
    for name in filter(is_asked, REFACTORINGS):
        status, gate, _, seconds = run_gate(edited(REFACTORINGS[name]))
        failed.append(status != 0 or gate["verdict"] != "unchanged")
        times.append(seconds)
        print(f"{'FAILED' if failed[-1] else 'passed'} {name} ({seconds:.1f} s): {gate['increases']}")
    if not times:
        sys.exit("No edit has such a name.")
    print(f"{sum(caught)} of {len(caught)} regressions were caught with the right line. The target is 9 in 10.")
    print(f"{sum(failed)} of {len(failed)} refactorings failed. The target is none.")
    print(f"A gate took {median(times):.1f} s, and at most {max(times):.1f} s. The target is {TARGET_SECONDS} s.")
    return int(sum(caught) < 0.9 * len(caught) or any(failed) or max(times) > TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
