"""The findings on the front page of the reference results. Every figure and verdict is read from the records."""

from collections import Counter
from collections.abc import Callable, Sequence
from statistics import geometric_mean

from framecost.bench.records.measurements import APPROXIMATE_WITHIN
from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import number
from framecost.reports.data.comparing import compare
from framecost.reports.data.figures import LATENCY, MACS, PEAK_MEMORY, RATIO, Metric
from framecost.reports.data.grouping import Axes, caveats, group, value
from framecost.reports.pages import published
from framecost.reports.sections import claims, crossovers, findings, runtimes, speedups
from framecost.reports.sections.prediction import wrongly_ranked

Records = Sequence[Record]


def opening(records: Records) -> list[str]:
    return findings.against_baselines(records, findings.marked(cells.label))


def claims_that_held(records: Records) -> list[str]:
    tally = Counter(claim.verdict for record in records for claim in record.claims)
    return [
        f"Of {tally.total()} claims about {len(records)} models, {tally['exact']} hold exactly, "
        f"{tally['approximate']} hold to within {APPROXIMATE_WITHIN:.0%}, "
        f"and {tally['differs']} do{'es' * (tally['differs'] == 1)} not hold."
    ]


def claims_that_failed(records: Records) -> list[str]:
    return [
        f'{record.model}, "{claim.says}": {claims.verdict(claim)}. {claim.reason}'
        for record in records
        for claim in record.claims
        if claim.verdict == "differs"
    ]


def printed_counts(records: Records) -> list[str]:
    printed = [record for record in records if record.published.params_m or record.published.gmacs]
    gaps = [f"{record.model} ({', '.join(published.gaps(record))})" for record in printed if published.gaps(record)]
    matching = len(printed) - len(gaps)
    found = f"{matching} of {len(printed)} architectures with printed counts match them to the printed digits."
    return [found + (f" The others are {', '.join(gaps)}." if gaps else "")]


def printed_accuracies(records: Records) -> list[str]:
    worst = max((record.score for record in records), key=lambda s: abs(s.accuracy - s.printed_accuracy))
    name = records[0].run.kind.removeprefix("experiment ")
    if worst.accuracy == worst.printed_accuracy:
        return [f"The {name} experiment matches {len(records)} of {len(records)} printed accuracies."]
    return [
        f"The {name} experiment is within {abs(worst.accuracy - worst.printed_accuracy):.3f} of each printed accuracy. "
        f"The furthest is {worst.name}: {worst.accuracy:.3f} measured, {worst.printed_accuracy:.3f} printed."
    ]


def macs_and_time(records: Records) -> list[str]:
    def times_the_macs(record: Record) -> float:
        return record.macs / (record.macs - record.extra_macs)

    def sentence(record: Record) -> str:
        return (
            f"Beside {record.baseline}, {record.model} has {times_the_macs(record):.2f} times the macs, and takes "
            f"{RATIO.with_marks(record)} times as long."
        )

    # Only a difference beyond the interval is a finding.
    apart = [r for r in records if not r.ratio_interval[0] <= times_the_macs(r) <= r.ratio_interval[1]]
    apart.sort(key=lambda record: record.latency_ratio / times_the_macs(record))
    extremes = [" ".join(dict.fromkeys(map(sentence, (apart[0], apart[-1]))))] if apart else []
    return extremes + [
        f"Optical flow has no macs, and adds {number(r.flow_ms)} ms to the {number(r.latency_ms)} ms of {r.model}."
        for r in records
        if r.flow_ms
    ]


def worst_ranking(records: Records) -> list[str]:
    least, *_, most = sorted(records, key=lambda record: record.gmacs_per_s)
    found = (
        f"The published architectures run at {number(least.gmacs_per_s)} to {number(most.gmacs_per_s)} GMAC/s: "
        f"{least.model} takes {number(least.latency_ms)} ms for {number(least.macs, 1e9)} GMACs, and {most.model} "
        f"{number(most.latency_ms)} ms for {number(most.macs, 1e9)}."
    )
    if pairs := wrongly_ranked(records):
        slow, fast = max(pairs, key=lambda pair: pair[1].macs / pair[0].macs)
        found += (
            f" {fast.model} has {fast.macs / slow.macs:.1f} times the macs of {slow.model}, and is faster: "
            f"{number(fast.latency_ms)} against {number(slow.latency_ms)} ms."
        )
    return [found]


def cost_of_shifting(records: Records) -> list[str]:
    usual = [record for record in records if record.model == "shift" and value(record, "fraction") == 0.25]
    each = (
        f"{RATIO.with_marks(record)} for {value(record, 'shift')} "
        f"({number(record.extra_bytes_moved, 1e6)} MB more moved)"
        for record in usual
    )
    return [f"The shift adds no macs. At {usual[0].size} pixels, its time over no shift is {'; '.join(each)}."]


def small_3d_kernel(records: Records) -> list[str]:
    conv3d = {record.size: record for record in records if record.model == "conv3d"}
    small, large = conv3d[160], conv3d[224]
    if small.device != "cpu" or small.interval_ms[0] <= large.interval_ms[1]:
        return []
    return [
        f"conv3d takes {number(small.latency_ms)} ms at {small.size} pixels, and {number(large.latency_ms)} ms at "
        f"{large.size} with {large.macs / small.macs:.1f} times the macs. "
        "torch gives the smaller clip to its own kernel instead of oneDNN's."
    ]


def _wins(pairs: crossovers.Pairs, metric: Metric, quantity: str) -> str:
    found = crossovers.crossing(pairs, metric)
    if not found.bracket():
        if found.dearer or not found.cheaper:
            return f"{'loses' if found.dearer else 'ties'} in {quantity}"
        return f"wins in {quantity} from T={found.cheaper[0]}"
    if found.is_interpolated():
        return f"wins in {quantity} from about T={found.first}"
    return f"wins in {quantity} {'' if found.first else 'from somewhere '}{found.where()}"


def _speedup(before: Record, after: Record) -> str:
    found = compare(before, after)
    return str(found) if found.interval else f"{found} (across rounds, with no interval)"


def divided_against_joint(records: Records) -> list[str]:
    by_model = group(sorted(records, key=lambda record: record.frames), lambda record: record.model)
    pairs = list(zip(by_model["attention-divided"], by_model["attention-joint"], strict=True))
    return [
        f"Against joint attention at N={records[0].patches}, divided attention "
        f"{_wins(pairs, MACS, 'macs')}, and {_wins(pairs, LATENCY, 'time')}."
    ]


def linear_against_joint(records: Records) -> list[str]:
    by_model = group(sorted(records, key=lambda record: record.frames), lambda record: record.model)
    joint = by_model.pop("attention-joint")
    found = [
        f"From what clip length is each linear-time method cheaper than fused joint attention? This is "
        f"{joint[0].backbone} at N={joint[0].patches}, from T={joint[0].frames} to {joint[-1].frames}. The fused "
        "kernel stores no scores, so joint attention's memory is linear in T too: "
        f"{number(joint[-1].peak_memory_mb)} MB at T={joint[-1].frames}."
    ]
    for name, own in by_model.items():
        pairs = list(zip(own, joint, strict=True))
        speedup = _speedup(joint[-1], own[-1])
        found.append(
            f"{name} {_wins(pairs, LATENCY, 'time')}, "
            f"{_wins(pairs, MACS, 'macs')}, "
            f"and {_wins(pairs, PEAK_MEMORY, 'memory')}. At T={own[-1].frames} it runs at "
            f"{speedup} times the speed, in {number(own[-1].peak_memory_mb)} MB."
        )
    return found


def videomambas_claim(records: Records) -> list[str]:
    mamba, fused, unfused = sorted(records, key=lambda r: (r.model != "videomamba-ti", not value(r, "fused")))
    measured = (
        f"against {name} attention, {_speedup(other, mamba)} times the speed and "
        f"{mamba.peak_memory_mb / other.peak_memory_mb:.2f} times the memory"
        for name, other in (("unfused", unfused), ("fused", fused))
    )
    return [
        "VideoMamba's paper prints 6 times the speed and 0.025 times the memory of joint attention on DeiT-Ti at 64 "
        "frames. That is on other hardware: an A100 at batch 128, with its own CUDA scan. Here, at batch 1, with "
        f"our scan, and with page faults for large tensors, videomamba-ti has: {'; '.join(measured)}."
    ]


def across_runtimes(records: Records) -> list[str]:
    by_runtime = group(records, lambda record: record.runtime)
    plain, shifts = by_runtime["torch"], [record for record in records if record.model == "shift"]
    times = (
        f"{geometric_mean(r.latency_ms / p.latency_ms for r, p in zip(own, plain, strict=True)):.2f} on {runtime}"
        for runtime, own in by_runtime.items()
        if own is not plain
    )
    return [
        f"In geometric mean over {len(plain)} models, the time over plain torch's is {' and '.join(times)}. "
        + "".join(runtimes.export_findings(records)),
        f"The shift's time over no shift is {'; '.join(f'{RATIO.with_marks(r)} on {r.runtime}' for r in shifts)}.",
        *(
            [f"The ranking changes: {swap}" for swap in runtimes.ranking_changes(records)[:4]]
            or ["No two models change places."]
        ),
    ]


def pans(records: Records) -> list[str]:
    def right(record: Record, field: str) -> int:
        return round(getattr(record.evaluation, field) * record.evaluation.clips)

    return [
        f"These are {records[0].evaluation.clips} synthetic pans across one photograph, and no benchmark: they show "
        "that the evaluation works on a trained model. A reversed pan is one in the opposite direction.",
        *(
            f"From {r.frames} frames, for {number(r.macs, 1e9)} GMACs, V-JEPA 2 gets {right(r, 'top1')} right. "
            f"Reversed it gets {right(r, 'top1_reversed')}, shuffled {right(r, 'top1_shuffled')}, and from one frame "
            f"{right(r, 'top1_one_frame')}."
            for r in records
        ),
    ]


def second_thread(records: Records) -> list[str]:
    least, *_, most = 2 * sorted(speedups.speedups_along(records, Axes(records), "threads"), key=lambda s: s.gain.ratio)
    ends = (f"{each} for {each.name}{caveats([each.after])}" for each in (least, most))
    return [f"A second thread gives a speed-up of {' to '.join(ends)}."]


# Under each heading, the runs and what is read from each.
SECTIONS: dict[str, list[tuple[str, Callable[[Records], list[str]]]]] = {
    "What each approach costs": [("paper", opening), ("modern", opening)],
    "What held": [
        ("paper", claims_that_held),
        ("modern", claims_that_held),
        ("published", printed_counts),
        ("reversal", printed_accuracies),
        ("position", printed_accuracies),
        ("sampling", printed_accuracies),
    ],
    "What did not hold": [("paper", claims_that_failed)],
    "Where operations mislead about time": [
        ("paper", macs_and_time),
        ("published", worst_ranking),
        ("movement", cost_of_shifting),
        ("patches", small_3d_kernel),
        ("frames", divided_against_joint),
    ],
    "Long clips": [("long", linear_against_joint), ("videomamba", videomambas_claim)],
    "Runtimes": [("runtimes", across_runtimes)],
    "What the cost buys": [("pans", pans)],
    "Threads": [("threads", second_thread)],
}
PICTURES = {
    "What each approach costs": ["modern/added-to-baseline", "paper/frames-seen"],
    "Where operations mislead about time": ["published/latency-against-macs"],
    "Long clips": ["long/against-T-1"],
}
