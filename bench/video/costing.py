"""Cost several videos with one worker, which is replaced if a file brings it down."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from framecost.bench.case import Case
from framecost.bench.timing.effort import Effort
from framecost.bench.video.pipeline import Views, get_ready, video_fields
from framecost.bench.workers.worker import CaseFailure, Limits, Worker
from framecost.errors import InputError

_CONTACT_SHEETS = 6


def cost_of_videos(
    case: Case, files: Sequence[Path], views: Views, effort: Effort, limits: Limits, out: Path, *, alone: bool
) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Record fields for each file. A bad file among several is a row, and one that was named `alone` is an error."""
    worker, sheets = None, 0
    with ExitStack() as stack:
        for path in files:
            if worker is None or worker.closed:
                worker = stack.enter_context(Worker(case.threads, limits, case.device))
                try:
                    ready = worker.call(get_ready, case)
                except CaseFailure as failure:
                    raise InputError(f"{case.model}: {failure.cause}") from None
            sheet = out / f"frames-{sheets + 1}.jpg" if sheets < _CONTACT_SHEETS else None
            try:
                fields = ready | worker.call(
                    video_fields, case, path, views, effort.seconds_per_case / len(files), sheet
                )
                sheets += 1
            except CaseFailure as failure:
                if alone and failure.bad_input:
                    raise InputError(failure.cause) from None
                fields = failure.fields()
            yield path, fields
