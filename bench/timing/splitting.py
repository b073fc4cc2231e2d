"""Split cases into rounds, so that each round's workers fit in memory together."""

import math
from collections.abc import Mapping

from framecost.bench.host.devices import DEVICES
from framecost.bench.host.machine import memory_limit_mb
from framecost.bench.records.case import Case
from framecost.bench.timing.empty_blocks import Insertion, insertion_of


class Splitter:
    """Chooses rounds whose memory fits `limit_mb`, the device and the host.

    `baselines` maps each case to its baseline, and `estimates_mb` to its expected memory. A baseline is timed in every
    round that needs it, so it counts there. So do the cases that measure the insertion of a user's block.
    """

    def __init__(
        self, baselines: Mapping[Case, Case | None], estimates_mb: Mapping[Case, float], limit_mb: float | None = None
    ) -> None:
        self._baselines = baselines
        self._estimates_mb = estimates_mb
        self._limit_mb = math.inf if limit_mb is None else limit_mb
        # When no limit is asked for, the limit is most of the memory that is free on the device.
        device_names = {"cpu", *(case.device for case in baselines)}
        self._free_mb = {name: memory_limit_mb(asked_mb=None, device=name) for name in device_names}
        pairs = [(case, baseline) for case, baseline in baselines.items() if baseline and baseline != case]
        self.insertions: dict[Case, Insertion] = {
            case: insertion for pair in pairs for case in pair if (insertion := insertion_of(case))
        }
        # A block that leaves no room for more cases goes without them. Beside so large a call, inserting it is nothing.
        for case, baseline in pairs:
            if not self._fits([case]):
                self.insertions.pop(case, None)
                self.insertions.pop(baseline, None)

    def _fits(self, cases: list[Case]) -> bool:
        members = {*cases, *filter(None, map(self._baselines.get, cases))}
        sizes_mb = {case: self._estimates_mb.get(case, 0) for case in members}
        for block in members & self.insertions.keys():
            # Neither of these cases is larger than the block's.
            sizes_mb = dict.fromkeys(self.insertions[block], sizes_mb[block]) | sizes_mb
        device_name, *other_devices = {case.device for case in members}
        if other_devices:
            return False
        device = DEVICES[device_name]
        # An exclusive GPU may be held by only one process, so its cases share a worker.
        workers = 1 if device.is_exclusive() else len(sizes_mb)
        # This is the memory that a worker takes before it has a model.
        worker_host_mb, worker_device_mb = device.worker_mb
        models_mb = sum(sizes_mb.values())
        # A running model takes more than its estimate, for scratch space and gaps in the heap.
        running_mb = models_mb * device.scratch_factor
        # A model that runs on an accelerator is built on the host first.
        host_mb = workers * worker_host_mb + (models_mb if device.is_accelerator else running_mb)
        device_mb = workers * worker_device_mb + running_mb
        return host_mb <= self._free_mb["cpu"] and device_mb <= min(self._free_mb[device_name], self._limit_mb)

    def rounds(self, most_cases: int) -> list[list[Case]]:
        """Split the cases, in their order, into rounds of at most `most_cases`."""
        rounds: list[list[Case]] = []
        for case in self._baselines:
            if rounds and len(rounds[-1]) < most_cases and self._fits([*rounds[-1], case]):
                rounds[-1].append(case)
            else:
                rounds.append([case])
        return rounds
