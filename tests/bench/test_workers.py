"""How a parent reports a worker that stops answering."""

import pytest

from framecost.bench.workers import worker
from framecost.bench.workers.terms import CaseFailure, Limits

HANG_UP = """
import gc, time
from multiprocessing.connection import Connection
for connection in gc.get_objects():
    if type(connection) is Connection:
        connection.close()
time.sleep(60)
"""


def test_a_worker_that_hangs_up_and_lives_on_is_given_no_exit_status(monkeypatch):
    monkeypatch.setattr(worker, "_LONGEST_EXIT_S", 0.05)
    with worker.Worker(1, Limits()) as running, pytest.raises(CaseFailure) as raised:
        running.call(exec, HANG_UP, {})
    assert raised.value.status == "error" and running.closed
    assert not any(letter.isdigit() for letter in raised.value.cause)
