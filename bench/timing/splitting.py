"""Split cases into rounds, so that each round's workers fit in memory together."""

import math
from collections.abc import Mapping

from framecost.bench.host.devices import DEVICES
from framecost.bench.host.machine import memory_limit_mb
from framecost.bench.records.case import Case


def rounds_of(
    baselines: Mapping[Case, Case | None],
    estimates_mb: Mapping[Case, float],
    most_cases: int,
    limit_mb: float | None = None,
) -> list[list[Case]]:
    """Split cases into rounds of at most `most_cases`, whose memory fits `limit_mb`, the device and the host.

    `baselines` maps each case to its baseline, and `estimates_mb` to its expected memory. A baseline is timed in every
    round that needs it, so it counts there.
    """
    # When no limit is asked for, the limit is most of the memory that is free on the device.
    device_names = {"cpu", *(case.device for case in baselines)}
    free_mb = {name: memory_limit_mb(asked_mb=None, device=name) for name in device_names}

    def fits(cases: list[Case]) -> bool:
        members = {*cases, *filter(None, map(baselines.get, cases))}
        device_name, *other_devices = {case.device for case in members}
        if other_devices or len(cases) > most_cases:
            return False
        device = DEVICES[device_name]
        # An exclusive GPU may be held by only one process, so its cases share a worker.
        workers = 1 if device.is_exclusive() else len(members)
        # This is the memory that a worker takes before it has a model.
        worker_host_mb, worker_device_mb = device.worker_mb
        models_mb = sum(estimates_mb.get(case, 0) for case in members)
        # A running model takes more than its estimate, for scratch space and gaps in the heap.
        running_mb = models_mb * device.scratch_factor
        # A model that runs on an accelerator is built on the host first.
        host_mb = workers * worker_host_mb + (models_mb if device.is_accelerator else running_mb)
        device_mb = workers * worker_device_mb + running_mb
        return host_mb <= free_mb["cpu"] and device_mb <= min(free_mb[device_name], limit_mb or math.inf)

    rounds: list[list[Case]] = []
    for case in baselines:
        if rounds and fits([*rounds[-1], case]):
            rounds[-1].append(case)
        else:
            rounds.append([case])
    return rounds
