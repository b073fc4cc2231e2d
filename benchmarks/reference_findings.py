"""The findings on the front page of the reference results: some of each report's own, and a few for that run alone."""

from collections.abc import Callable, Sequence

from framecost.bench.records.record import Record
from framecost.reports.data.cells import (
    LATENCY,
    MACS,
    PEAK_MEMORY,
    RATIO,
    Metric,
    added_time,
    can_be_explained,
    is_baseline,
    ratio_can_be_explained,
)
from framecost.reports.data.comparing import compare, is_slower, macs_over_baseline, quotient_of
from framecost.reports.data.figures import Figure, fixed, number, ratio
from framecost.reports.data.naming import Axes, group, value
from framecost.reports.data.words import listed
from framecost.reports.pages.experiments import against_the_article
from framecost.reports.pages.movement import shift_findings
from framecost.reports.pages.published import printed_findings
from framecost.reports.pages.tasks import task_findings
from framecost.reports.sections import claims, crossovers, findings, runtimes
from framecost.reports.sections.sparse_attention import sparse_attention_findings
from framecost.reports.sections.speedups import speedup_findings, speedups_of

Records = Sequence[Record]


def claims_that_failed(records: Records) -> list[str]:
    return [
        f'{record.model}, "{claim.says}": {claims.verdict(claim)}. {claim.reason}'
        for record in records
        for claim in record.claims
        if claim.verdict == "differs"
    ]


def macs_and_time(records: Records) -> list[str]:
    def sentence(record: Record) -> str:
        macs, time = ratio(macs_over_baseline(record)), RATIO.with_marks(record)
        return f"Beside {record.baseline}, {record.model} has {macs} times the macs, and takes {time} times as long."

    # Only a difference beyond the interval is a finding.
    timed = filter(ratio_can_be_explained, records)
    apart = [r for r in timed if not r.ratio_interval[0] <= macs_over_baseline(r) <= r.ratio_interval[1]]
    apart.sort(key=lambda record: record.latency_ratio / macs_over_baseline(record))
    return [" ".join(dict.fromkeys(map(sentence, (apart[0], apart[-1]))))] if apart else []


def small_3d_kernel(records: Records) -> list[str]:
    conv3d = {record.size: record for record in records if record.model == "conv3d"}
    small, large = conv3d[160], conv3d[224]
    if small.device != "cpu" or not is_slower(small, large, any_input=True):
        return []
    return [
        f"conv3d takes {number(small.latency_ms)} ms at {small.size} pixels, and {number(large.latency_ms)} ms at "
        f"{large.size} with {fixed(quotient_of(large, small, MACS), 1)} times the macs. "
        "torch gives the smaller clip to its own kernel instead of oneDNN's."
    ]


def _wins(pairs: crossovers.Pairs, metric: Metric, quantity: str) -> str:
    found = crossovers.crossing(pairs, metric)
    if not found.is_compared:
        return f"is not compared in {quantity}"
    if not found.bracket():
        if found.costlier or not found.cheaper:
            return f"{'loses' if found.costlier else 'ties'} in {quantity}"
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
        if own[0].stands_in_for:
            found.append(f"{name} is left out, as its time is that of our stand-in for {own[0].stands_in_for}.")
            continue
        if not (can_be_explained(own[-1]) and can_be_explained(joint[-1])):
            continue
        pairs = list(zip(own, joint, strict=True))
        speedup = _speedup(joint[-1], own[-1])
        found.append(
            f"{name} {_wins(pairs, LATENCY, 'time')}, "
            f"{_wins(pairs, MACS, 'macs')}, "
            f"and {_wins(pairs, PEAK_MEMORY, 'memory')}. At T={own[-1].frames} it runs at "
            f"{speedup} times the speed, in {number(own[-1].peak_memory_mb)} MB."
        )
    return found


def sparse_against_dense(records: Records) -> list[str]:
    return sparse_attention_findings(records, Axes(records))


def at_each_length(records: Records) -> list[str]:
    """For each clip length, the approaches whose time is clearly within a tenth of their baseline's, or below it."""
    found = []
    for frames, rows in group(records, lambda record: record.frames).items():
        timed = [row for row in rows if row.ratio_interval and ratio_can_be_explained(row) and not is_baseline(row)]
        if not timed:
            continue
        cheap = [row.model for row in timed if row.ratio_interval[1] <= 1.1]
        dearest = max(timed, key=lambda row: row.latency_ratio)
        found.append(
            f"At T={frames}, {listed(cheap, len(cheap))} add at most a tenth to their baseline's time, or save time. "
            f"{dearest.model} adds the most: {added_time(dearest)}."
        )
    return found


def videomambas_claim(records: Records) -> list[str]:
    mamba, fused, unfused = sorted(records, key=lambda r: (r.model != "videomamba-ti", not value(r, "fused")))
    others = {"unfused": unfused, "fused": fused}
    measured = (
        f"{compare(mamba, other, PEAK_MEMORY)} times that of {name} attention" for name, other in others.items()
    )
    return [
        "VideoMamba's paper prints 0.025 times the memory of joint attention on DeiT-Ti at 64 frames, on an A100 at "
        f"batch 128. Here, at batch 1, videomamba-ti's memory is {' and '.join(measured)}. Its speed is not compared, "
        "as we time a stand-in for its CUDA scan."
    ]


def on_gpus(records: Records) -> list[str]:
    by_model = {record.model: record for record in records}

    def times(model: str) -> str:
        return listed(
            f"{Figure(on.latency_ms, 'estimated', on.latency_range, 2)} ms on {on.gpu}"
            for on in by_model[model].estimates
        )

    return [
        f"These are estimates. For {records[0].batch} clips under autocast, shift would take {times('shift')}.",
        f"conv3d would take {times('conv3d')}, and attention-divided {times('attention-divided')}.",
    ]


def experiment(records: Records) -> list[str]:
    name = records[0].run.kind.partition(" ")[2]
    return [f"In the {name} experiment, {line[0].lower()}{line[1:]}" for line in against_the_article(records)]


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
    return speedup_findings(speedups_of(records, Axes(records)))


# Under each heading, the runs and what is read from each.
SECTIONS: dict[str, list[tuple[str, Callable[[Records], list[str]]]]] = {
    "What each approach costs": [("paper", findings.against_baselines), ("modern", findings.against_baselines)],
    "What held": [
        ("paper", claims.claim_findings),
        ("modern", claims.claim_findings),
        ("published", printed_findings),
        ("reversal", experiment),
        ("position", experiment),
        ("sampling", experiment),
    ],
    "What did not hold": [("paper", claims_that_failed)],
    "Where operations mislead about time": [
        ("paper", macs_and_time),
        ("paper", findings.flow_findings),
        ("published", findings.macs_mislead),
        ("movement", shift_findings),
        ("patches", small_3d_kernel),
        ("frames", divided_against_joint),
    ],
    "Long clips": [("lengths", at_each_length), ("long", linear_against_joint), ("videomamba", videomambas_claim)],
    "Sparse attention": [("sparse", sparse_against_dense)],
    "Estimates for GPUs": [("gpus", on_gpus)],
    "Runtimes": [("runtimes", runtimes.runtime_findings)],
    "What the cost buys": [("tasks", task_findings), ("pans", pans)],
    "Threads": [("threads", second_thread)],
}
PICTURES = {
    "What each approach costs": ["modern/added-to-baseline", "paper/frames-seen"],
    "Where operations mislead about time": ["published/latency-against-macs"],
    "Long clips": ["long/against-T-1"],
    "Sparse attention": ["sparse/against-T-1"],
    "What the cost buys": ["tasks/tasks"],
}
