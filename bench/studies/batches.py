"""Choose each case's batch size for --batch fill: the smallest at which doubling it gains hardly any speed.

A case and its baseline must have the same batch. So the batch is chosen by a leader, which is the baseline, or the case
itself if it has none. The cases that get a leader's batch are its followers.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from framecost.axes import LARGEST_BATCH
from framecost.bench.counting.cases import counts_of
from framecost.bench.host.devices import DEVICES
from framecost.bench.host.machine import memory_limit_mb
from framecost.bench.records.case import Case
from framecost.bench.records.journal import Journal
from framecost.bench.records.measurements import Counts
from framecost.bench.records.record import Record, Run
from framecost.bench.runs.pipeline import Progress, blank_record
from framecost.bench.timing.filling import filling_batch
from framecost.bench.workers.pool import Pool
from framecost.bench.workers.terms import CaseFailure, Limits
from framecost.bench.workers.worker import Worker
from framecost.errors import InputError


def _memory_mb(cases: Sequence[Case], limits: Limits) -> dict[Case, tuple[float, float]]:
    """For each case that can be counted: the estimated memory without any clip, and that of each clip."""
    to_count = [case.but(batch=batch) for case in cases for batch in (1, 2)]
    with Pool(limits, to_count) as pool:
        # The last argument says when to replace a worker: after a model that had to run on real values to be counted,
        # since it may have cached them.
        counts = dict(pool.map(counts_of, to_count, lambda case, found: found.counted_by == "running"))
    estimates = {case: found.estimated_memory_mb for case, found in counts.items() if isinstance(found, Counts)}
    memory = {}
    for case in cases:
        one_mb = estimates.get(case.but(batch=1))
        two_mb = estimates.get(case.but(batch=2))
        if one_mb is not None and two_mb is not None:
            # Memory grows linearly with the batch, so the estimates for one and two clips give both terms.
            memory[case] = (2 * one_mb - two_mb, two_mb - one_mb)
    return memory


def _largest_batch(leader: Case, memory: Sequence[tuple[float, float]], limits: Limits) -> int:
    """The largest batch at which each case fits in half of the memory, which leaves the other half for its baseline.

    `memory` holds each case's memory without any clip and for each clip. `leader` is the case that chooses the batch.
    """
    device = DEVICES[leader.device]
    # Real memory exceeds the estimate from shapes by about `scratch_factor`, for scratch space and gaps in the heap.
    # The limit is the user's, or else most of the device's free memory.
    room_mb = memory_limit_mb(limits.memory_mb, leader.device) / 2 / device.scratch_factor
    batches = [(room_mb - fixed_mb) / clip_mb for fixed_mb, clip_mb in memory if clip_mb > 0]
    return max(1, math.floor(min([LARGEST_BATCH, *batches])))


def _stored_batch(leader: Case, run: Run, stored: Sequence[Record]) -> int | None:
    """The batch that the same command chose before on this machine. Noise could make it choose another now."""
    # A stored row has lost its private details, such as paths. `shareable` puts a record of the leader, which has no
    # results yet, in that form to be compared with it.
    wanted = blank_record(leader, run).shareable()
    same_runs = (row for row in stored if (row.run.command, row.machine) == (run.command, wanted.machine))
    return next((row.batch for row in same_runs if row.case().but(batch=leader.batch) == wanted.case()), None)


def _measured_batch(leader: Case, largest: int, limits: Limits) -> int:
    # The search runs in plain torch, since another runtime or an optimization would have to export or compile the model
    # for each batch that is tried.
    plain = leader.but(runtime="torch", optimize="none", dtype=leader.dtype if leader.runtime == "torch" else "float32")
    try:
        with Worker(leader.threads, limits, leader.device) as worker:
            return worker.call(filling_batch, plain, largest)
    except CaseFailure as failure:
        raise InputError(
            f"No batch could be found for {leader.model}. {failure.cause} Give --batch a number."
        ) from None


def filled_cases(
    baselines: Mapping[Case, Case | None], run: Run, limits: Limits, journal: Journal, progress: Progress
) -> dict[Case, Case]:
    """Map each case to the same one at the batch that fills the device for its baseline, or else for itself.

    `baselines` maps each case to its baseline. `run` describes the current command, and `progress` is told a title and
    the share of the work that is done.
    """
    followers: dict[Case, list[Case]] = defaultdict(list)
    for case, baseline in baselines.items():
        followers[baseline or case].append(case)
    stored = [*journal.records, *journal.drafts.by_key.values()]
    batches: dict[Case, int] = {}
    for position, (leader, cases) in enumerate(followers.items()):
        batch = _stored_batch(leader, run, stored)
        if batch is None:
            progress("Finding the batch", position / len(followers))
            memory = _memory_mb(cases, limits)
            # A baseline that cannot even be counted keeps its batch, and its row then gives the cause.
            batch = leader.batch
            if leader in memory:
                batch = _measured_batch(leader, _largest_batch(leader, list(memory.values()), limits), limits)
        batches |= dict.fromkeys(cases, batch)
    return {case: case.but(batch=batch) for case, batch in batches.items()}
