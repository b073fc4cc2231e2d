"""The stages that replay cases under CUDA's rules: to estimate them on GPUs that are not here, or to find syncs."""

from collections.abc import Sequence
from functools import partial

from framecost.bench.counting.cases import is_built_by_user
from framecost.bench.estimating.estimate import estimate_case
from framecost.bench.estimating.gpu_work import find_syncs
from framecost.bench.planning.digests import digest_of_parts
from framecost.bench.planning.gpus import Gpu
from framecost.bench.records.case import Case
from framecost.bench.records.measurement import Measurement
from framecost.bench.records.measurements import Estimated
from framecost.bench.records.record import Record
from framecost.bench.runs.stages import Untimed
from framecost.bench.runs.study import Pipeline


class _Replays(Untimed):
    """A stage whose job replays each case."""

    def run(self, pipeline: Pipeline, cases: list[Case]) -> None:
        # While it was counted, a user's model may have cached tensors in its globals. A replay would take those for the
        # host's, where a machine with a GPU would have made them on that GPU.
        if any(map(is_built_by_user, cases)):
            pipeline.pool.end_workers()
        super().run(pipeline, cases)


FIND_SYNCS = _Replays("syncs", "Finding syncs", find_syncs, failure_note="Its syncs could not be counted.")


class Estimates(_Replays):
    """Adds an estimate of a case's time and memory on each GPU, from that GPU's data sheet.

    As an `Untimed` stage, it runs a job for each case, in several workers at once. If the job fails, the row only gets
    a note that starts with `failure_note`.
    """

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        job = partial(estimate_case, gpus=gpus)
        super().__init__(
            # A draft lists the stage under its name, and the progress bar shows its title.
            name="estimate",
            title="Estimating",
            job=job,
            # The threads do not change an estimate, so cases that differ only in their threads share one job.
            case_to_run=lambda case: case.but(threads=1),
            failure_note="It has no estimate.",
        )
        # Each GPU's estimate is one measurement in a row's scope. Its settings are a digest of the data sheet, so that
        # an edited sheet gives a new estimate.
        self._scope = {f"{self.name} {gpu.name}": digest_of_parts([gpu.model_dump_json().encode()]) for gpu in gpus}

    def scope(self, case: Case) -> dict[str, str]:
        return self._scope

    def to_add(self, case: Case, row: Record, measurement: Measurement) -> list[Measurement]:
        """What the row gets from the job: the new estimates, and any that a stored row already has for other GPUs."""
        assert isinstance(measurement, Estimated)
        # `estimates` has one item for each GPU, whose `gpu` is that GPU's name.
        for_other_gpus = [each for each in row.estimates if f"{self.name} {each.gpu}" not in self._scope]
        return [measurement.but(estimates=[*measurement.estimates, *for_other_gpus])]
