"""The stage that estimates cases on GPUs that are not here."""

from collections.abc import Sequence
from functools import partial

from framecost.bench.estimating.estimate import estimate_case
from framecost.bench.planning.digests import digest_of_parts
from framecost.bench.planning.gpus import Gpu
from framecost.bench.records.case import Case
from framecost.bench.records.measurement import Measurement
from framecost.bench.records.measurements import Estimated
from framecost.bench.records.record import Record
from framecost.bench.runs.stages import Untimed


class Estimates(Untimed):
    """Adds an estimate for each GPU. A stored row that is being completed keeps its estimates for other GPUs."""

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        job = partial(estimate_case, gpus=gpus)
        super().__init__(
            "estimate", "Estimating", job, lambda case: case.but(threads=1), failure_note="It has no estimate."
        )
        self._scope = {f"{self.name} {gpu.name}": digest_of_parts([gpu.model_dump_json().encode()]) for gpu in gpus}

    def scope(self, case: Case) -> dict[str, str]:
        return self._scope

    def to_add(self, case: Case, row: Record, measurement: Measurement) -> list[Measurement]:
        assert isinstance(measurement, Estimated)
        others = [each for each in row.estimates if f"{self.name} {each.gpu}" not in self._scope]
        return [measurement.but(estimates=[*measurement.estimates, *others])]
