"""The frame of every report: its title, its findings and its terms."""

from collections.abc import Sequence
from dataclasses import replace

from framecost.bench.records.record import Record
from framecost.reports.data.naming import group, model_name, users_rows, varies
from framecost.reports.data.words import cases, listed, sentences, texts_that_apply
from framecost.reports.formats.document import Block, Bullets, Folded, Heading, Report, Table
from framecost.reports.sections import provenance
from framecost.reports.sections.explanations import Term
from framecost.reports.sections.findings import rare_costs


def _key(records: Sequence[Record], more: Sequence[Term]) -> str:
    """Explain the main terms that the records use, and any `more`."""
    has_lengths = any(varies(members, "frames") for members in group(records, model_name).values())
    terms = {
        Term.MACS: any(record.macs is not None for record in records),
        Term.BASELINE: any(record.baseline for record in records),
        Term.INTERVAL: any(record.interval_ms or record.evaluation for record in records),
        Term.T_AND_N: has_lengths or any(record.tokens for record in records),
        Term.PARETO_FRONT: sum(bool(record.evaluation) or record.accuracy is not None for record in records) > 1,
        Term.P99: any(record.p99_ms for record in records),
        Term.SLOW_KERNEL: any(record.slow_kernel for record in records),
        Term.LOWER_BOUND: any(record.uncounted for record in records),
    }
    return sentences(*(term for term, is_used in terms.items() if is_used or term in more))


def _other_terms(records: Sequence[Record]) -> list[Block]:
    """Define the other figures that the records hold."""
    fields = {
        Term.LATENCY: ["latency_ms"],
        Term.ORDER: ["order"],
        Term.CAUSAL: ["order", "receptive_field"],
        Term.FIELD: ["receptive_field"],
        Term.DATA_MOVEMENT: ["bytes_moved", "movement_ms", "profile"],
        Term.CEILING: ["ceiling_gmacs_per_s"],
        Term.VIEW: ["views", "accuracy"],
        Term.ROUND: ["round"],
        Term.ELEMENTWISE: ["elementwise_ops", "profile"],
    }
    used = texts_that_apply(
        {term: any(getattr(r, name) for r in records for name in names) for term, names in fields.items()}
    )
    return [Folded("Other terms", [Bullets(used)])] if used else []


def failures(records: Sequence[Record]) -> list[str]:
    failed = [record for record in records if record.status != "ok"]
    names = (f"{model_name(record)} ({record.status})" for record in failed)
    return [f"{len(failed):,} of {cases(len(records))} gave no result: {listed(names)}."] if failed else []


def page(
    title: str,
    records: Sequence[Record],
    findings: Sequence[str],
    body: Sequence[Block],
    main: Table,
    screen: Table | None = None,
    terms: Sequence[Term] = (),
) -> Report:
    """Put a report together. The first of the `findings` answers the command's question.

    `terms` are those that the page uses whatever its records hold.
    """
    # That the user's own model failed is the answer.
    at = int(all(record.status == "ok" for record in users_rows(records)))
    findings = list(dict.fromkeys([*findings[:at], *failures(records), *rare_costs(records), *findings[at:]]))
    document = [Heading(title, 1), Bullets(findings), _key(records, terms), *_other_terms(records), *body]
    screen = screen or main
    return Report(document, findings, main, replace(screen, setting=screen.setting or provenance.setting(records)))
