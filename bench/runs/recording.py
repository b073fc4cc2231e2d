"""From a case and what was measured to a record."""

from dataclasses import asdict
from typing import Any

from framecost.bench.host.machine import describe_machine
from framecost.bench.records.case import PATCH_SIDE, Case
from framecost.bench.records.privacy import without_paths
from framecost.bench.records.record import Record, Run
from framecost.models.article import ARTICLE_ROWS
from framecost.models.registry import lookup


def make_record(case: Case, measured: dict[str, Any], run: Run) -> Record:
    entry = lookup(case.model)
    about: dict[str, Any] = {
        "summary": entry.summary,
        "default_options": {
            key: value
            for key, value in entry.options.items()
            if key not in case.options and isinstance(value, int | float | str | None)
        },
        "machine": describe_machine(case.device),
        "run": run.model_dump(),
    }
    if case.model in ARTICLE_ROWS:
        about["article_row"] = (list(ARTICLE_ROWS).index(case.model), ARTICLE_ROWS[case.model])
    if entry.growth:
        amount = entry.growth.amount(case.frames, (case.size / PATCH_SIDE) ** 2)
        about["growth"] = {"says": entry.growth.says, "amount": amount}
    if entry.publication:
        about["published"] = asdict(entry.publication) | {"input": (entry.frames, entry.size, entry.classes)}
    return Record.model_validate(without_paths(dict(case) | about | measured))
