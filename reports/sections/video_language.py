"""Where a video-language model's work goes: to seeing, to reading, or between the two."""

from collections.abc import Callable, Sequence
from functools import partial

from framecost.bench.records.record import Record
from framecost.reports.data.cells import exact, label, listed, number, share
from framecost.reports.data.figures import columns_of
from framecost.reports.formats.document import MISSING, Block, Heading, Table, table_of

_TITLES = {"macs": ("GMACs", 1e9), "latency_ms": ("ms", 1)}


def _part(stage: str, field: str, record: Record) -> str:
    cost = (record.stages or {}).get(stage)
    return number(getattr(cost, field), _TITLES[field][1]) if cost else MISSING


def stage_tables(records: Sequence[Record], name: Callable[[Record], str] = label) -> list[Table]:
    staged = [record for record in records if record.stages]
    if not staged:
        return []
    timed = any(record.latency_ms for record in staged)
    columns: dict[str, Callable[[Record], str]] = {
        "Model": name,
        "Frames": lambda r: str(r.frames),
        "Tokens": lambda r: exact(r.tokens),
        **columns_of("cache_bytes"),
    }
    for field, (unit, _) in list(_TITLES.items())[: 1 + timed]:
        columns |= {f"{stage.title()} ({unit})": partial(_part, stage, field) for stage in staged[0].stages or ()}
    prompts = " or ".join(dict.fromkeys(f'"{(r.default_options | r.options).get("prompt")}"' for r in staged))
    caption = (
        f"The frames and the prompt {prompts} go through the model's own processor, which sets the resolution. Tokens "
        "are those of the whole prompt, and the cache holds their keys and values. The connector is all that lies "
        "between the vision encoder and the language model. Causal attention is counted in full."
    )
    if timed:
        caption += " The three times add up to the latency: the time to the first token, without the processor's."
    return [table_of("stages", staged, columns, caption)]


def stage_findings(records: Sequence[Record], name: Callable[[Record], str] = label) -> list[str]:
    """About the longest clip."""
    staged = sorted((record for record in records if record.stages and record.macs), key=lambda record: record.frames)
    return [
        f"At T={r.frames}, {name(r)} reads {exact(r.tokens)} tokens. Its macs go to "
        + listed(f"{stage} ({share((cost.macs or 0) / (r.macs or 1))})" for stage, cost in (r.stages or {}).items())
        + "."
        for r in staged[-1:]
    ]


def stage_section(records: Sequence[Record], name: Callable[[Record], str] = label) -> list[Block]:
    return [block for table in stage_tables(records, name) for block in (Heading("Vision and language"), table)]
