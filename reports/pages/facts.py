"""What `count` and `probe` say about each model."""

from collections.abc import Mapping, Sequence

from framecost.bench.records.measurement import Measurement
from framecost.bench.records.measurements import Probed
from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import MACS
from framecost.reports.data.figures import exact, share
from framecost.reports.data.naming import model_name, row_name
from framecost.reports.formats.document import MISSING, Block, Heading, Report, Table
from framecost.reports.sections import findings, provenance
from framecost.reports.sections.estimates import with_estimates
from framecost.reports.sections.explanations import Method
from framecost.reports.sections.frames_seen import dependence_section
from framecost.reports.sections.page import page
from framecost.reports.sections.tables import on_screen

_DEPTH, _MOST_FINDINGS = 3, 6


def _case_facts(record: Record) -> dict[str, str]:
    details = {"backbone": record.backbone, "classes": record.classes, **record.options}
    details |= {"prompt": f'"{cells.options(record).get("prompt")}"'} if record.tokens else {}
    given = ", ".join(f"{key}={value}" for key, value in details.items() if value is not None)
    shapes = " and ".join(" x ".join(map(str, shape)) for shape in record.own_inputs or [list(record.clip_shape())])
    axes = "the model's own" if record.own_inputs else "B x C x T x H x W"
    axes += f", {'read' if record.own_inputs else 'fed'} as {record.layout}" if record.layout else ""
    step = f", a training step with {record.optimizer}" if record.mode == "train" else ""
    return {
        "model": model_name(record) + (f"  ({given})" if given else ""),
        "input": f"{shapes}  ({axes}, {record.dtype}, {record.device}{step})",
    }


def count_facts(record: Record) -> dict[str, str]:
    def with_extra(name: str) -> str:
        amount, extra = getattr(record, name), getattr(record, f"extra_{name}", None)
        if amount is None or (amount == 0 and MACS.figure(record).absence):
            return "unknown"
        bound = "at least " if record.uncounted and name in ("macs", "flops") else ""
        over = "" if extra is None else f"  ({exact(extra, signed=True)} over {cells.baseline(record)})"
        return bound + exact(amount) + over

    facts = _case_facts(record) | {
        "params": with_extra("params"),
        "macs": with_extra("macs"),
        "flops": f"{with_extra('flops')}  (2 x macs)",
        **({} if record.elementwise_ops is None else {"elementwise_ops": with_extra("elementwise_ops")}),
        "bytes_moved": with_extra("bytes_moved"),
    }
    facts |= {f"{part}_macs": exact(cost.macs) for part, cost in (record.stages or {}).items()}
    if record.tokens:
        facts |= {"tokens": exact(record.tokens), "cache_bytes": exact(record.cache_bytes)}
    if record.new_tokens:
        facts["cache_bytes"] += (
            f"  (after {record.new_tokens:,} new tokens of {exact(record.cache_bytes_per_token)} each)"
        )
    if record.backward_macs is not None:
        facts["backward_macs"] = f"{exact(record.backward_macs)}  (a part of the macs)"
    if record.uncounted:
        facts["uncounted"] = ", ".join(record.uncounted)
    if record.fvcore_macs is not None:
        misses = ", ".join(record.stock_fvcore_misses) or "nothing"
        facts["fvcore_macs"] = exact(record.fvcore_macs)
        facts["fvcore_total"] = f"{exact(record.fvcore_total)}  (with normalisation and pooling)"
        facts["stock_fvcore_macs"] = f"{exact(record.stock_fvcore_macs)}  (misses {misses})"
    return facts


def probe_facts(record: Record) -> dict[str, str]:
    hidden = {*Measurement.model_fields, "dependence"}
    facts = {name: exact(getattr(record, name)) for name in Probed.model_fields if name not in hidden}
    return _case_facts(record) | facts


def _breakdown(prefix: str, parts: Mapping[str, Mapping[str, int]], by: str, macs: int, depth: int) -> Table:
    if by == "module":
        first, caption = "params", "A module's figures include its children's. --depth shows more levels."
        names = [name for name, part in parts.items() if name.count(".") < depth and any(part.values())]
    else:
        first, caption = "calls", ""
        names = sorted(parts, key=lambda name: (-parts[name]["macs"], -parts[name]["bytes_moved"]))
    rows = [
        [
            name or "(all)",
            exact(parts[name][first]),
            exact(parts[name]["macs"]),
            share(parts[name]["macs"] / (macs or 1), 1),
            exact(parts[name]["bytes_moved"]),
        ]
        for name in names
    ]
    return Table(f"{prefix}by-{by}", [by.title(), first.title(), "Macs", "Share of macs", "Bytes moved"], rows, caption)


def breakdown_tables(record: Record, depth: int, prefix: str = "") -> list[Table]:
    found = {"module": record.by_module, "operator": record.by_operator}
    return [_breakdown(prefix, parts, by, record.macs or 0, depth) for by, parts in found.items() if parts is not None]


def _table(records: Sequence[Record]) -> Table:
    """A row for each model."""
    facts_of = count_facts if records[0].run.kind == "count" else probe_facts
    rows = [facts_of(r) if r.status == "ok" else _case_facts(r) | {"status": r.status} for r in records]
    names = list(dict.fromkeys(name for row in rows for name in row))
    texts = [[row.get(name, MISSING) for name in names] for row in rows]
    return Table(records[0].run.kind, names, texts, sources=records)


def _seen(records: Sequence[Record]) -> list[str]:
    return [
        f"{row_name(r)} is {cells.order(r)} as to order, and its receptive field is {cells.field(r)}."
        if r.order
        else f"The receptive field of {row_name(r)} is {cells.field(r)}."
        for r in records
        if r.receptive_field
    ][:_MOST_FINDINGS]


def facts_report(records: Sequence[Record]) -> Report:
    counted, table = records[0].run.kind == "count", _table(records)
    body: list[Block] = [table, *dependence_section(records)]
    for position, record in enumerate(records, 1):
        for breakdown in breakdown_tables(record, _DEPTH, f"{position}-"):
            body += [Heading(row_name(record)), breakdown]
    steps = (
        [provenance.counting_method(records), Method.DATA_MOVEMENT] if counted else provenance.probing_method(records)
    )
    found = [*findings.users_model(records), *findings.fewest_macs(records)] if counted else _seen(records)
    title = "Counts" if counted else "Order and receptive field"
    report = page(
        title, records, found, [*body, *provenance.closing_sections(records, steps)], table, on_screen(records)
    )
    return with_estimates(report, records)
