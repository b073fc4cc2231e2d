"""What the kernel says of a thread's waits for a core."""

import os
import subprocess
import sys
import threading
import time

import pytest

from framecost.bench.host.load import queued_s


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux reports a thread's waits.")
def test_a_thread_that_computes_waits_for_the_time_that_it_does_not_run():
    cores = os.sched_getaffinity(0)
    threads = [threading.get_native_id()]
    os.sched_setaffinity(0, {min(cores)})
    # The rival inherits the one core.
    rival = subprocess.Popen(["sh", "-c", "while :; do :; done"])
    try:
        queued, began, ran = queued_s(threads), time.perf_counter(), time.thread_time()
        while time.thread_time() - ran < 0.1:
            pass
        waited_s = queued_s(threads) - queued
        not_running_s = time.perf_counter() - began - (time.thread_time() - ran)
    finally:
        rival.kill()
        rival.wait()
        os.sched_setaffinity(0, cores)
    # A virtual machine's host may take some of that time too.
    assert 0.25 * not_running_s < waited_s < 1.5 * not_running_s
