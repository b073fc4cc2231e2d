"""Measure the device time of a call that pytest has benchmarked.

torch's profiler slows every later kernel launch in its process, and so would slow the benchmarks that follow. The call
is therefore copied to a worker, and traced there.
"""

import cloudpickle

from framecost.bench.host.devices import DEVICES
from framecost.bench.host.user_code import describe
from framecost.bench.records.case import Case
from framecost.bench.records.device import is_launch_bound
from framecost.bench.records.measurements import Timing
from framecost.bench.timing.kernels import KernelTimes, read_kernel_times
from framecost.bench.timing.ready import ready_in_this_process
from framecost.bench.workers.terms import CaseFailure, Limits
from framecost.bench.workers.worker import Worker
from framecost.bench.workload.call import Call


def _trace(pickled_call: bytes, settings: dict[str, bool]) -> KernelTimes:
    """Trace the call's kernels in a worker. `settings` are the test process's settings for the device, such as TF32."""
    call: Call = cloudpickle.loads(pickled_call)
    # `ready` is the call prepared for timing, with its device and a sampler that makes and times its calls.
    with ready_in_this_process(call) as ready:
        ready.device.apply_settings(settings)
        ready.warm_up()
        return read_kernel_times(ready.sampler)


def device_time(call: Call, case: Case, latency_ms: float) -> Timing:
    """Trace the call's kernels, and return its device time and the part of that which only moves data.

    `latency_ms` is the time of a whole call, which shows whether it is launch-bound. On a device whose kernels cannot
    be traced, the result is empty.
    """
    device = DEVICES.get(case.device)
    if device is None or not device.traces_kernels:
        return Timing()
    try:
        pickled_call = cloudpickle.dumps(call)
        with Worker(case.threads, Limits(), case.device) as worker:
            times = worker.call(_trace, pickled_call, device.settings())
    except Exception as error:
        cause = error.cause if isinstance(error, CaseFailure) else describe(error)
        # A doubt's key is the kind of figure that it withholds.
        return Timing(doubts={"device": f"Its device time is withheld. {cause}"})
    launch_bound = is_launch_bound(times.device_ms, latency_ms)
    return Timing(device_ms=times.device_ms, movement_ms=times.movement_ms, launch_bound=launch_bound)
