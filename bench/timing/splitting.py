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

    `estimates_mb` is each case's expected memory. A baseline is timed in every round that needs it, so it counts there.
    """
    free_mb = {name: memory_limit_mb(None, name) for name in {"cpu", *(case.device for case in baselines)}}

    def fits(cases: list[Case]) -> bool:
        members = {*cases, *filter(None, map(baselines.get, cases))}
        device_name, *other_devices = {case.device for case in members}
        if other_devices or len(cases) > most_cases:
            return False
        device = DEVICES[device_name]
        workers = 1 if device.is_exclusive() else len(members)
        worker_host_mb, worker_device_mb = device.worker_mb
        models_mb = sum(estimates_mb.get(case, 0) for case in members)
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
