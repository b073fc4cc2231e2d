"""The opening of every report: its title, its findings, and the definitions of the terms that it uses."""

from collections.abc import Sequence
from dataclasses import replace

from framecost.bench.records.record import Record
from framecost.reports.data.naming import group, is_users_model, model_name, users_rows, varies
from framecost.reports.data.words import cases, listed, sentences
from framecost.reports.formats.document import Block, Bullets, Folded, Heading, Report, Table
from framecost.reports.sections import provenance
from framecost.reports.sections.explanations import Term
from framecost.reports.sections.findings import launch_bound, rare_costs


def _main_terms(records: Sequence[Record], page_terms: Sequence[Term]) -> str:
    """A paragraph that defines the main terms that the records call for, and any that the page asks for."""
    frames_vary = any(varies(members, "frames") for members in group(records, model_name).values())
    rows_with_accuracy = sum(record.evaluation is not None or record.accuracy is not None for record in records)
    terms = {
        Term.MACS: any(record.macs is not None for record in records),
        Term.BASELINE: any(record.baseline for record in records),
        Term.INTERVAL: any(record.interval_ms or record.evaluation for record in records),
        Term.T_AND_N: frames_vary or any(record.tokens for record in records),
        Term.PARETO_FRONT: rows_with_accuracy > 1,
        Term.P99: any(record.p99_ms for record in records),
        Term.SLOW_KERNEL: any(record.slow_kernel for record in records),
        Term.LOWER_BOUND: any(record.uncounted for record in records),
    }
    return sentences(*(term for term, is_used in terms.items() if is_used or term in page_terms))


def _other_terms(records: Sequence[Record]) -> list[Block]:
    """A folded list that defines more terms. A term is listed if any record has one of its fields."""
    fields_by_term = {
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
    used = []
    for term, fields in fields_by_term.items():
        if any(getattr(record, field) for record in records for field in fields):
            used.append(term)
    return [Folded("Other terms", [Bullets(used)])] if used else []


def failures(records: Sequence[Record]) -> list[str]:
    """A finding that names the cases which gave no result, if there are any."""
    failed = [record for record in records if record.status != "ok"]
    if not failed:
        return []
    names = listed(f"{model_name(record)} ({record.status})" for record in failed)
    return [f"{len(failed):,} of {cases(len(records))} gave no result: {names}."]


def untrained_exports(records: Sequence[Record]) -> list[str]:
    """A finding that names the models which --export has kept without trained weights, if there are any."""
    # A row is counted by "graph" if its model is the user's own ONNX file, which holds its weights.
    untrained = [
        record
        for record in records
        if record.export_folder is not None and record.weights is None and record.counted_by != "graph"
    ]
    if not untrained:
        return []
    unless = ", unless your own code loads weights" if any(map(is_users_model, untrained)) else ""
    return [f"Exported untrained{unless}: {listed(map(model_name, untrained))}. Give --weights FILE to deploy."]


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

    `main` is the table that --format prints. The terminal otherwise shows `screen`, or `main` if there is none.
    `terms` are those that the page uses whatever its records hold.
    """
    # Failures and other warnings follow the answer. But if the user's own model failed, they come first.
    warnings = [*failures(records), *untrained_exports(records), *rare_costs(records), *launch_bound(records)]
    if any(record.status != "ok" for record in users_rows(records)):
        findings = [*warnings, *findings]
    else:
        findings = [*findings[:1], *warnings, *findings[1:]]
    findings = list(dict.fromkeys(findings))
    document = [Heading(title, level=1), Bullets(findings), _main_terms(records, terms), *_other_terms(records), *body]
    if screen is None:
        screen = main
    if not screen.setting:
        screen = replace(screen, setting=provenance.setting(records))
    return Report(document, findings, main, screen)
