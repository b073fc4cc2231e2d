"""Run two searches at once, the second in a forked process, which inherits the shapes that torch has worked out."""

import multiprocessing
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import torch

from framecost.bench.counting.dispatch import start_autograd
from framecost.bench.host import system
from framecost.bench.host.machine import on_one_thread

Result = TypeVar("Result")


def has_spare_core() -> bool:
    """Whether this process is a worker that was given several cores, and that may safely fork."""
    is_worker = multiprocessing.parent_process() is not None
    # With an accelerator, autograd starts threads, and then refuses to run in a forked process.
    return system.IS_LINUX and is_worker and torch.get_num_threads() > 1 and not torch.accelerator.is_available()


def side_by_side(first: Callable[[], Result], second: Callable[[], Result]) -> tuple[Result, Result]:
    """Return the results of both functions. If the forked process fails, `second` is run again in this one."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def send_second() -> None:
        # OpenMP's threads do not survive a fork, and waiting for them would hang.
        torch.set_num_threads(1)
        # After any error here, the parent runs the function itself.
        with suppress(Exception):
            # If the parent's autograd has started threads, this raises. A search would blame that error on the model.
            start_autograd()
            sender.send(second())

    # The child stays in the worker's process group, and so is killed with the worker.
    child = context.Process(target=send_second)
    child.start()
    sender.close()
    try:
        # A second thread here would spin on the child's core.
        with on_one_thread():
            first_result = first()
        try:
            return first_result, receiver.recv()
        except EOFError:
            return first_result, second()
    finally:
        receiver.close()
        child.kill()
        child.join()
