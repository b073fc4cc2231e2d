"""Does a profile name the right line first, and does making its edit by hand give the gain that it states?

python benchmarks/advice_quality.py           # every model in planted.py
python benchmarks/advice_quality.py STYLE...  # only these
python benchmarks/advice_quality.py --in-turn # time the edit by hand in turn with the fix, so that no drift parts them
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import planted
import torch

from framecost.bench.advice.adviser import Adviser
from framecost.bench.advice.paired_timing import PairedTimer
from framecost.bench.host.memory import keep_pages
from framecost.bench.records.case import Case
from framecost.bench.timing.effort import EFFORTS
from framecost.bench.workload.call import Call

FILE = Path(planted.__file__)


def framecost(command, *words):
    line = [sys.executable, "-m", "framecost", command, *words, "--layout", "BCTHW"]
    done = subprocess.run([*line, "--out", "/dev/null", "--json"], cwd=FILE.parent, capture_output=True, check=True)
    return json.loads(done.stdout)


def main(styles):
    lines, first, close, vain = FILE.read_text().splitlines(), [], [], 0
    for style in styles:
        start = time.monotonic()
        (row,) = framecost("profile", "planted.py:build", "--set", f"style={style}")
        seconds, edits = time.monotonic() - start, [advice for advice in row["advice"] if advice["where"]]
        is_first = bool(edits) and lines[int(edits[0]["where"].rpartition(":")[2]) - 1].endswith("# slow")
        stated = next((advice["ratio"] for advice in edits if advice["fix"] == planted.STYLES[style].fix), None)
        rows = framecost("run", "planted.py:by_hand", "--baseline", "planted.py:build", "--set", f"style={style}")
        by_hand = next(each["latency_ratio"] for each in rows if each["model"].endswith("by_hand"))
        # On some processors a habit costs nothing, and then it should not be named.
        first += [is_first] if by_hand < 0.95 else []
        vain += by_hand > 0.99 and stated is not None
        close += [abs(stated - by_hand) <= 0.05] if stated else []
        offered = ", ".join(f"{advice['fix']} {advice['ratio']:.2f}" for advice in edits)
        print(
            f"{style:26} {row['latency_ms']:4.0f} ms, profiled in {seconds:.0f} s. {'right' if is_first else 'WRONG'} "
            f"line first. By hand {by_hand:.2f}. Offered: {offered}",
            flush=True,
        )
    print(f"Of {len(first)} habits that cost 5% or more, the right line came first for {sum(first)}.")
    print(f"{sum(close)} of {len(close)} gains were within 5 points of the edit by hand, and {vain} were in vain.")


class TimerWithTheEditByHand(PairedTimer):
    def __init__(self, call, cured):
        super().__init__(call, lambda: None, EFFORTS["normal"])
        self.by_hand = self.new_comparison(lambda clip: cured(*clip.args), lambda clip: clip())

    def run(self, comparisons, deadline):
        super().run([*comparisons, self.by_hand], deadline)


@torch.no_grad()
def in_turn(styles):
    keep_pages()
    gaps = []
    for style in styles:
        call = Call(planted.build(style).eval(), (torch.randn(1, 3, 8, 112, 112),), {})
        call()
        timer = TimerWithTheEditByHand(call, planted.by_hand(style).eval())
        adviser = Adviser(call, Case(model=style, frames=8, size=112), timer)
        by_fix = {advice.fix: advice.ratio for advice in adviser.advise(8)[0]}
        if stated := by_fix.get(planted.STYLES[style].fix):
            gaps.append(abs(stated - (by_hand := timer.by_hand.ratio()[0])))
            print(f"{style:26} stated {stated:.2f}, by hand {by_hand:.2f}", flush=True)
    close = sum(gap <= 0.05 for gap in gaps)
    print(f"{close} of {len(gaps)} gains were within 5 points, and the worst was {100 * max(gaps):.0f} off.")


if __name__ == "__main__":
    check = in_turn if "--in-turn" in sys.argv else main
    check([word for word in sys.argv[1:] if word != "--in-turn"] or list(planted.STYLES))
