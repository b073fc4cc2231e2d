"""What `count` and `probe` say about each model."""

from collections.abc import Mapping, Sequence

from framecost.bench.records.measurement import Measurement
from framecost.bench.records.measurements import FLEX_KERNEL, Probed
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

# The levels of nested modules that a report's table of modules shows.
_MODULE_DEPTH = 3
# The most models that get a finding about their order and receptive field.
_MOST_FINDINGS = 6


def _model_text(record: Record) -> str:
    """The model's name, with its backbone, classes and options."""
    details = {"backbone": record.backbone, "classes": record.classes, **record.options}
    # Only a video-language model has `tokens`.
    if record.tokens:
        details["prompt"] = f'"{cells.options(record).get("prompt")}"'
    settings = ", ".join(f"{name}={value}" for name, value in details.items() if value is not None)
    return f"{model_name(record)}  ({settings})" if settings else model_name(record)


def _input_text(record: Record) -> str:
    """The shapes of the inputs, with what their dimensions mean, their dtype and the device."""
    if record.own_inputs:
        shapes = record.own_inputs
        details = ["the model's own"]
        verb = "read"
    elif record.latent:
        shapes = [record.latent]
        details = ["the latent of {} frames of {} x {}".format(record.frames, *record.sides())]
        verb = "read"
    else:
        shapes = [list(record.clip_shape())]
        details = ["B x C x T x H x W"]
        verb = "fed"
    if record.layout:
        details.append(f"{verb} as {record.layout}")
    details += [record.dtype, record.device]
    if record.mode == "train":
        details.append(f"a training step with {record.optimizer}")
    shapes_text = " and ".join(" x ".join(map(str, shape)) for shape in shapes)
    return f"{shapes_text}  ({', '.join(details)})"


def _case_facts(record: Record) -> dict[str, str]:
    return {"model": _model_text(record), "input": _input_text(record)}


def _count_text(record: Record, field: str) -> str:
    """A count with all its digits, and its difference from the baseline's if the record has that."""
    amount = getattr(record, field)
    # The macs have an `absence` if the model does all of its work outside torch. A count of zero is then not true.
    if amount is None or (amount == 0 and MACS.figure(record).absence):
        return "unknown"
    text = exact(amount)
    if record.uncounted and field in ("macs", "flops"):
        text = f"at least {text}"
    extra = getattr(record, f"extra_{field}", None)
    if extra is not None:
        text += f"  ({exact(extra, signed=True)} over {cells.baseline(record)})"
    return text


def count_facts(record: Record) -> dict[str, str]:
    """The lines that `framecost count` prints for one model, each as a name and a text."""
    facts = _case_facts(record)
    facts["params"] = _count_text(record, "params")
    if record.trainable_params not in (None, record.params):
        facts["trainable_params"] = f"{exact(record.trainable_params)}  (a part of the params)"
    facts["macs"] = _count_text(record, "macs")
    facts["flops"] = f"{_count_text(record, 'flops')}  (2 x macs)"
    if record.elementwise_ops is not None:
        facts["elementwise_ops"] = _count_text(record, "elementwise_ops")
    facts["bytes_moved"] = _count_text(record, "bytes_moved")
    if record.layout_bytes:
        facts["layout_bytes"] = f"{exact(record.layout_bytes)}  (copies to and from the block's layout, on top)"
    # A video-language model has counts for its parts, its prompt's tokens, and its cache of keys and values.
    if record.stages is not None:
        for part, cost in record.stages.items():
            facts[f"{part}_macs"] = exact(cost.macs)
    if record.tokens:
        facts["tokens"] = exact(record.tokens)
        facts["cache_bytes"] = exact(record.cache_bytes)
    if record.new_tokens:
        per_token = exact(record.cache_bytes_per_token)
        facts["cache_bytes"] += f"  (after {record.new_tokens:,} new tokens of {per_token} each)"
    if record.backward_macs is not None:
        facts["backward_macs"] = f"{exact(record.backward_macs)}  (a part of the macs)"
    if record.stands_in_for == FLEX_KERNEL:
        facts["flex_attention"] = "counted as compiled  (uncompiled, as here, it computes and stores every score)"
    if record.uncounted:
        facts["uncounted"] = ", ".join(record.uncounted)
    # fvcore is a library that counts independently. "Stock" is its count without the operators that framecost adds.
    if record.fvcore_macs is not None:
        misses = ", ".join(record.stock_fvcore_misses) or "nothing"
        facts["fvcore_macs"] = exact(record.fvcore_macs)
        facts["fvcore_total"] = f"{exact(record.fvcore_total)}  (with normalisation and pooling)"
        facts["stock_fvcore_macs"] = f"{exact(record.stock_fvcore_macs)}  (misses {misses})"
    return facts


def probe_facts(record: Record) -> dict[str, str]:
    """The lines that `framecost probe` prints for one model, each as a name and a text."""
    # The fields that every measurement has are not the probe's, and `dependence` is a matrix that is shown apart.
    hidden = {*Measurement.model_fields, "dependence"}
    facts = {name: exact(getattr(record, name)) for name in Probed.model_fields if name not in hidden}
    return _case_facts(record) | facts


def _macs_cells(counts: Mapping[str, int], total_macs: int | None) -> list[str]:
    """The cells of one module or operator: its macs, their share of the model's, and the bytes that it moves."""
    if total_macs is None:
        fraction = None
    elif total_macs == 0:
        fraction = 0.0
    else:
        fraction = counts["macs"] / total_macs
    return [exact(counts["macs"]), share(fraction, 1), exact(counts["bytes_moved"])]


def breakdown_tables(record: Record, depth: int, prefix: str = "") -> list[Table]:
    """The counts by module, to `depth` levels, and by operator, if the record has them.

    `prefix` starts the names of the files that the tables export to.
    """
    macs_headers = ["Macs", "Share of macs", "Bytes moved"]
    tables = []
    if record.by_module is not None:
        rows = []
        for name, counts in record.by_module.items():
            if name.count(".") < depth and any(counts.values()):
                # torch names the whole model with an empty string.
                rows.append([name or "(all)", exact(counts["params"]), *_macs_cells(counts, record.macs)])
        caption = "A module's figures include its children's. --depth shows more levels."
        tables.append(Table(f"{prefix}by-module", ["Module", "Params", *macs_headers], rows, caption))
    if record.by_operator is not None:
        operators = record.by_operator
        largest_first = sorted(operators, key=lambda name: (-operators[name]["macs"], -operators[name]["bytes_moved"]))
        rows = []
        for name in largest_first:
            rows.append([name, exact(operators[name]["calls"]), *_macs_cells(operators[name], record.macs)])
        tables.append(Table(f"{prefix}by-operator", ["Operator", "Calls", *macs_headers], rows))
    return tables


def _facts_table(records: Sequence[Record]) -> Table:
    """A row for each model, and a column for each fact that any of them has."""
    kind = records[0].run.kind
    facts_of = count_facts if kind == "count" else probe_facts
    all_facts = []
    for record in records:
        if record.status == "ok":
            all_facts.append(facts_of(record))
        else:
            all_facts.append(_case_facts(record) | {"status": record.status})
    names = list(dict.fromkeys(name for facts in all_facts for name in facts))
    rows = [[facts.get(name, MISSING) for name in names] for facts in all_facts]
    return Table(kind, names, rows, sources=records)


def _probe_finding(record: Record) -> str:
    name = row_name(record)
    if record.order:
        return f"{name} is {cells.order(record)} as to order, and its receptive field is {cells.field(record)}."
    return f"The receptive field of {name} is {cells.field(record)}."


def facts_report(records: Sequence[Record]) -> Report:
    table = _facts_table(records)
    body: list[Block] = [table, *dependence_section(records)]
    for position, record in enumerate(records, 1):
        for breakdown in breakdown_tables(record, _MODULE_DEPTH, f"{position}-"):
            body += [Heading(row_name(record)), breakdown]
    if records[0].run.kind == "count":
        title = "Counts"
        lines = [*findings.users_model(records), *findings.fewest_macs(records)]
        body += provenance.closing_sections(records, [provenance.counting_method(records), Method.DATA_MOVEMENT])
    else:
        title = "Order and receptive field"
        probed = [record for record in records if record.receptive_field]
        lines = [_probe_finding(record) for record in probed[:_MOST_FINDINGS]]
        body += provenance.closing_sections(records, provenance.probing_method(records))
    report = page(title, records, lines, body, table, on_screen(records))
    return with_estimates(report, records)
