"""Does a profile name the right line first, and does making its edit by hand give the gain that it states?

python benchmarks/advice_quality.py           # every model in planted.py
python benchmarks/advice_quality.py STYLE...  # only these
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import planted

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


if __name__ == "__main__":
    main(sys.argv[1:] or list(planted.STYLES))
