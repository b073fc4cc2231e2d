"""The checks of claims: as a cell of a table, as a finding, and as a section.

A claim is a formula for a quantity of a model, such as its macs. It is compared with a measurement at several points,
each a combination of settings. Most formulas come from the article "Temporal Modeling".
"""

from collections import Counter
from collections.abc import Sequence

from framecost.bench.records.measurements import APPROXIMATE_WITHIN, ClaimCheck, ClaimPoint
from framecost.bench.records.record import Record
from framecost.reports.data.figures import exact, percent
from framecost.reports.data.naming import row_name
from framecost.reports.data.words import distinct, settings
from framecost.reports.formats.document import MISSING, Block, Columns, Folded, Heading, Table, table_of

# How a cell writes each verdict.
_VERDICT_WORDS = {"exact": "exact", "approximate": "approx.", "differs": "differs", "unchecked": "unchecked"}
# The header over the formula's values, for each relation that a claim can state.
_FORMULA_HEADERS = {"=": "Formula", "<": "To be below", ">": "To be above"}


def tally(record: Record) -> str:
    """Count a record's claims by their verdicts, as in "2 exact, 1 differs"."""
    counts: Counter[str] = Counter(claim.verdict for claim in record.claims)
    parts = [f"{counts[verdict]} {word}" for verdict, word in _VERDICT_WORDS.items() if counts[verdict]]
    return ", ".join(parts) or MISSING


def claim_findings(records: Sequence[Record]) -> list[str]:
    """Say how many formulas hold. A claim that several rows of one model share counts once."""
    claims = {(record.model, claim.says): claim for record in records for claim in record.claims}
    counts = Counter(claim.verdict for claim in claims.values() if claim.verdict != "unchecked")
    if not counts:
        return []
    if counts["exact"] == counts.total():
        return [f"All {counts.total()} formulas that were checked hold exactly."]
    verb = "does" if counts["differs"] == 1 else "do"
    return [
        f"Of {counts.total()} formulas checked, {counts['exact']} hold exactly, {counts['approximate']} within "
        f"{APPROXIMATE_WITHIN:.0%}, and {counts['differs']} {verb} not."
    ]


def formula_author(record: Record) -> str:
    """The author of the record's formulas, as a possessive."""
    return f"{record.formulas_by}'s" if record.formulas_by else "the article's"


def _failed_points(claim: ClaimCheck) -> list[ClaimPoint]:
    return [point for point in claim.points if not point.holds]


def _deviation_size(point: ClaimPoint) -> float:
    """A key for finding the worst point. A point has no deviation if its formula gives 0, or gives no number."""
    return 0 if point.deviation is None else abs(point.deviation)


def verdict(claim: ClaimCheck) -> str:
    """Say whether the claim holds, and otherwise by how much it is off."""
    if claim.verdict == "exact":
        return "holds exactly" if claim.relation == "=" else "holds"
    if claim.verdict == "unchecked":
        return f"not checked. {claim.reason}"
    failed = _failed_points(claim)
    worst = max(failed, key=_deviation_size)
    amount = "" if worst.deviation is None else f", by up to {percent(worst.deviation)}"
    if claim.verdict == "approximate":
        return f"holds approximately{amount}"
    return f"differs at {len(failed)} of {len(claim.points)}{amount}"


def _checked_at(claim: ClaimCheck) -> str:
    """The settings at which the claim was checked, as in "T=4/8/16"."""
    names = claim.points[0].at if claim.points else {}
    values = {name: distinct((point.at[name] for point in claim.points), "/") for name in names}
    return settings(values) or "the table's settings"


def _failed_claim_blocks(record: Record, claim: ClaimCheck, table_name: str) -> list[Block]:
    """A claim that does not hold exactly, with the reason and a table of all its points."""
    columns: Columns[ClaimPoint] = {
        "At": lambda point: settings(point.at) or MISSING,
        "Measured": lambda point: exact(point.measured),
        _FORMULA_HEADERS[claim.relation]: lambda point: exact(point.expected),
        "Difference": lambda point: MISSING if point.deviation is None else percent(point.deviation),
        "Equal" if claim.relation == "=" else "Holds": lambda point: exact(point.holds),
    }
    reason = claim.reason or "No known cause accounts for the difference."
    return [Heading(f"{row_name(record)}: {claim.says}", level=4), reason, table_of(table_name, claim.points, columns)]


def claim_section(records: Sequence[Record]) -> list[Block]:
    """A folded table of every claim, followed by the details of those that do not hold exactly."""
    claims = [(record, claim) for record in records for claim in record.claims]
    if not claims:
        return []
    introduction = (
        "Each claim is a formula, derived and not measured, that is compared with a measurement of the plain model at "
        f"every combination of the values shown. Approximately means within {APPROXIMATE_WITHIN:.0%} at all of them. "
        "T is frames, N patches per frame, c the image network's macs on one frame, d and D feature widths, "
        "h the LSTM's width, k and t temporal kernels, and L layers. Formulas in c leave out the classifier."
    )
    headers = ["Model", "Claim", "Checked at", "Verdict"]
    rows = [[row_name(record), claim.says, _checked_at(claim), verdict(claim)] for record, claim in claims]
    if any(record.formulas_by for record, _ in claims):
        introduction += " Approaches that came after the article have framecost's own formulas."
        headers.append("Whose formula")
        for row, (record, _) in zip(rows, claims, strict=True):
            row.append(formula_author(record))
    blocks: list[Block] = [introduction, Table("claims", headers, rows, sources=claims)]

    failed = [(record, claim) for record, claim in claims if _failed_points(claim)]
    if failed:
        blocks.append(Heading("Where measurement and formula part", level=3))
    for index, (record, claim) in enumerate(failed, 1):
        blocks += _failed_claim_blocks(record, claim, f"claim-gap-{index}")
    return [Heading("Claims"), Folded(f"All {len(claims)} claims, and where they miss", blocks)]
