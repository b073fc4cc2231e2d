"""The checks of formulas against measurements: as a cell, as a finding, and in full."""

from collections import Counter
from collections.abc import Sequence

from framecost.bench.records.measurements import APPROXIMATE_WITHIN, ClaimCheck, ClaimPoint
from framecost.bench.records.record import Record
from framecost.reports.data.figures import exact, percent
from framecost.reports.data.naming import row_name
from framecost.reports.data.words import distinct, settings
from framecost.reports.formats.document import MISSING, Block, Columns, Folded, Heading, Table, table_of

_WORDS = {"exact": "exact", "approximate": "approx.", "differs": "differs", "unchecked": "unchecked"}


def tally(record: Record) -> str:
    counts: Counter[str] = Counter(claim.verdict for claim in record.claims)
    parts = [f"{counts[verdict]} {word}" for verdict, word in _WORDS.items() if counts[verdict]]
    return ", ".join(parts) or MISSING


def claim_findings(records: Sequence[Record]) -> list[str]:
    once = {(record.model, claim.says): claim for record in records for claim in record.claims}
    counts = Counter(claim.verdict for claim in once.values() if claim.verdict != "unchecked")
    if not counts:
        return []
    if counts["exact"] == counts.total():
        return [f"All {counts.total()} formulas that were checked hold exactly."]
    return [
        f"Of {counts.total()} formulas checked, {counts['exact']} hold exactly, {counts['approximate']} within "
        f"{APPROXIMATE_WITHIN:.0%}, and {counts['differs']} do{'es' if counts['differs'] == 1 else ''} not."
    ]


def whose(record: Record) -> str:
    return f"{record.formulas_by}'s" if record.formulas_by else "the article's"


def _misses(claim: ClaimCheck) -> list[ClaimPoint]:
    return [point for point in claim.points if not point.holds]


def verdict(claim: ClaimCheck) -> str:
    misses = _misses(claim)
    if claim.verdict == "exact":
        return "holds exactly" if claim.relation == "=" else "holds"
    if claim.verdict == "unchecked":
        return f"not checked. {claim.reason}"
    worst = max(misses, key=lambda point: abs(point.deviation or 0))
    amount = "" if worst.deviation is None else f", by up to {percent(worst.deviation)}"
    if claim.verdict == "approximate":
        return f"holds approximately{amount}"
    return f"differs at {len(misses)} of {len(claim.points)}{amount}"


def _grid(claim: ClaimCheck) -> str:
    keys = claim.points[0].at if claim.points else {}
    values = {key: distinct((point.at[key] for point in claim.points), "/") for key in keys}
    return settings(values) or "the table's settings"


def _detail(record: Record, claim: ClaimCheck, name: str) -> list[Block]:
    columns: Columns[ClaimPoint] = {
        "At": lambda point: settings(point.at) or MISSING,
        "Measured": lambda point: exact(point.measured),
        {"=": "Formula", "<": "To be below", ">": "To be above"}[claim.relation]: lambda point: exact(point.expected),
        "Difference": lambda point: MISSING if point.deviation is None else percent(point.deviation),
        "Equal" if claim.relation == "=" else "Holds": lambda point: exact(point.holds),
    }
    reason = claim.reason or "No known cause accounts for the difference."
    return [Heading(f"{row_name(record)}: {claim.says}", 4), reason, table_of(name, claim.points, columns)]


def claim_section(records: Sequence[Record]) -> list[Block]:
    claims = [(record, claim) for record in records for claim in record.claims]
    if not claims:
        return []
    rows = [[row_name(record), claim.says, _grid(claim), verdict(claim)] for record, claim in claims]
    headers, ours = ["Model", "Claim", "Checked at", "Verdict"], ""
    if any(record.formulas_by for record, _ in claims):
        headers.append("Whose formula")
        rows = [[*row, whose(record)] for row, (record, _) in zip(rows, claims, strict=True)]
        ours = " Approaches that came after the article have framecost's own formulas."
    gaps = [(record, claim) for record, claim in claims if _misses(claim)]
    blocks: list[Block] = [
        "Each claim is a formula, derived and not measured, that is compared with a measurement of the plain model at "
        f"every combination of the values shown. Approximately means within {APPROXIMATE_WITHIN:.0%} at all of them. "
        "T is frames, N patches per frame, c the image network's macs on one frame, d and D feature widths, "
        "h the LSTM's width, k and t temporal kernels, and L layers. Formulas in c leave out the classifier." + ours,
        Table("claims", headers, rows, sources=claims),
    ]
    if gaps:
        blocks.append(Heading("Where measurement and formula part", 3))
    for index, (record, claim) in enumerate(gaps, 1):
        blocks += _detail(record, claim, f"claim-gap-{index}")
    return [Heading("Claims"), Folded(f"All {len(claims)} claims, and where they miss", blocks)]
