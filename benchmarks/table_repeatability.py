"""Compare the latency ratios of two `framecost table` runs: python table_repeatability.py DIR DIR"""

import math
import sys

import framecost


def main() -> None:
    first, second = (framecost.load(folder).set_index("model") for folder in sys.argv[1:3])
    for model in first.index[first.index != first.baseline]:
        rows = first.loc[model], second.loc[model]
        gap = math.log(rows[1].latency_ratio / rows[0].latency_ratio)
        margin = math.hypot(*(math.log(row.ratio_interval[1] / row.latency_ratio) for row in rows))
        verdict = "covered" if abs(gap) <= margin else "NOT covered"
        print(f"{model:22} {math.expm1(gap):+6.1%}, {verdict} by the intervals (±{math.expm1(margin):.1%})")


if __name__ == "__main__":
    main()
