"""A worker for tests of rounds on scripted devices, which exist only in the test's own process."""

import torch

from framecost.bench.timing import timed_case


class InThisProcess:
    """Runs a round's jobs without starting a process. Like a fresh worker, it begins with no cases."""

    def __init__(self, case, environment):
        self.closed = False
        timed_case._shared_cases.clear()

    def call(self, job, *args):
        with torch.no_grad():
            return job(*args)

    def cpu_s(self):
        return 0

    def close(self):
        self.closed = True
