"""The cost of a video-language model's parts."""

from collections.abc import Sequence
from functools import partial

from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import (
    METRICS,
    columns_of,
)
from framecost.reports.data.figures import exact, number, share
from framecost.reports.data.naming import row_name
from framecost.reports.data.words import distinct, listed
from framecost.reports.formats.document import Block, Columns, section, table_of


def _cost(part: str, field: str, unit: float, record: Record) -> str:
    return number(getattr((record.stages or {}).get(part), field, None), unit)


def parts_section(records: Sequence[Record]) -> list[Block]:
    if not (rows := [record for record in records if record.stages]):
        return []
    parts = list(rows[0].stages or ())
    columns: Columns[Record] = {
        "Model": row_name,
        "Frames": lambda r: str(r.frames),
        "Tokens": lambda r: exact(r.tokens),
        **columns_of("cache_bytes", *(["cache_bytes_per_token"] if any(r.new_tokens for r in rows) else [])),
        **{f"{part.title()} (GMACs)": partial(_cost, part, "macs", 1e9) for part in parts},
    }
    prompts = distinct(f'"{cells.options(record).get("prompt")}"' for record in rows)
    caption = (
        f"The frames and the prompt {prompts} go through the model's own processor, which sets the resolution. Tokens "
        "are those of the whole prompt, and the cache holds their keys and values. The connector is all that lies "
        "between the vision encoder and the language model. Causal attention is counted in full."
    )
    if any(record.latency_ms for record in rows):
        columns |= {f"{part.title()} (ms)": partial(_cost, part, "latency_ms", 1) for part in parts}
        caption += " The three times add up to the latency: the time to the first token, without the processor's."
    if any(record.new_tokens for record in rows):
        caption += " The cache is that after the last new token."
    if any(record.token_ms for record in rows):
        columns[METRICS["token_ms"].title] = lambda r: METRICS["token_ms"].figure(r).with_margin()
        columns |= columns_of("token_memory_mb")
    return section("Vision and language", table_of("stages", rows, columns, caption))


def parts_findings(records: Sequence[Record]) -> list[str]:
    """Say where the macs of the longest clip go."""
    if not (rows := [record for record in records if record.stages and record.macs]):
        return []
    r = max(reversed(rows), key=lambda record: record.frames)
    shares = listed(f"{part} ({share((cost.macs or 0) / (r.macs or 1))})" for part, cost in (r.stages or {}).items())
    found = [f"At T={r.frames}, {row_name(r)} reads {exact(r.tokens)} tokens. Its macs go to {shares}."]
    if r.token_ms:
        time, growth = METRICS["token_ms"].figure(r).with_margin("ms"), METRICS["cache_bytes_per_token"](r)
        found.append(f"Each new token then takes {time}, and adds {growth} kB to the cache.")
    return found
