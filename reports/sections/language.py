"""The cost of a video-language model, in its three parts: the vision encoder, the connector and the language model.

Only such a model's record has `stages`, which holds the macs and the time of each part.
"""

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
from framecost.reports.formats.document import MISSING, Block, Columns, section, table_of


def _part_cell(part: str, field: str, unit: float, record: Record) -> str:
    """One part's "macs" or "latency_ms", as `field` says, divided by `unit`."""
    if record.stages is None or part not in record.stages:
        return MISSING
    return number(getattr(record.stages[part], field), unit)


def parts_section(records: Sequence[Record]) -> list[Block]:
    """The table of tokens, of the key-value cache, and of each part's cost. It is empty without such a model."""
    rows = [record for record in records if record.stages]
    if not rows:
        return []
    parts = rows[0].stages
    assert parts is not None
    generates_tokens = any(row.new_tokens for row in rows)
    columns: Columns[Record] = {
        "Model": row_name,
        "Frames": lambda row: str(row.frames),
        "Tokens": lambda row: exact(row.tokens),
        **columns_of("cache_bytes"),
    }
    if generates_tokens:
        columns |= columns_of("cache_bytes_per_token")
    for part in parts:
        columns[f"{part.title()} (GMACs)"] = partial(_part_cell, part, "macs", 1e9)
    prompts = distinct(f'"{cells.options(row).get("prompt")}"' for row in rows)
    caption = (
        f"The frames and the prompt {prompts} go through the model's own processor, which sets the resolution. Tokens "
        "are those of the whole prompt, and the cache holds their keys and values. The connector is all that lies "
        "between the vision encoder and the language model. Causal attention is counted in full."
    )
    if any(row.latency_ms for row in rows):
        for part in parts:
            columns[f"{part.title()} (ms)"] = partial(_part_cell, part, "latency_ms", 1)
        caption += " The three times add up to the latency: the time to the first token, without the processor's."
    if generates_tokens:
        caption += " The cache is that after the last new token."
    if any(row.token_ms for row in rows):
        token_time = METRICS["token_ms"]
        columns[token_time.title] = lambda row: token_time.figure(row).with_margin()
        columns |= columns_of("token_memory_mb")
    return section("Vision and language", table_of("stages", rows, columns, caption))


def parts_findings(records: Sequence[Record]) -> list[str]:
    """Say which parts the macs of the longest clip go to, and what each new token costs."""
    rows = [record for record in records if record.stages and record.macs]
    if not rows:
        return []
    # Of several rows with the most frames, this takes the last.
    longest = max(reversed(rows), key=lambda record: record.frames)
    assert longest.stages is not None and longest.macs is not None
    shares = []
    for part, cost in longest.stages.items():
        part_share = None if cost.macs is None else cost.macs / longest.macs
        shares.append(f"{part} ({share(part_share)})")
    findings = [
        f"At T={longest.frames}, {row_name(longest)} reads {exact(longest.tokens)} tokens. "
        f"Its macs go to {listed(shares)}."
    ]
    if longest.token_ms:
        time = METRICS["token_ms"].figure(longest).with_margin("ms")
        cache_kb = METRICS["cache_bytes_per_token"](longest)
        findings.append(f"Each new token then takes {time}, and adds {cache_kb} kB to the cache.")
    return findings
