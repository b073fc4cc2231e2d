"""Give a worker the garbage collector of a plain process that has imported torch.

This is the fork server's first import. A full collection visits every object of every imported library, and our own
imports would triple its time. So the server freezes all objects, and a worker that times other people's code thaws
those that a plain process would have.
"""

import ctypes
import gc

# Collecting garbage would take a third of the time that torch needs to load.
gc.disable()

_plain_objects: list[object] = []


def note_plain_objects() -> None:
    """Remember the objects that exist now. The server calls this after it has imported torch, and nothing of ours."""
    _plain_objects[:] = gc.get_objects()


def thaw_plain_objects() -> None:
    """Have collections visit the remembered objects again."""
    # gc.unfreeze() would thaw all objects. Tracking an object anew takes that one out of the frozen generation.
    signature = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
    untrack = signature(("PyObject_GC_UnTrack", ctypes.pythonapi))
    track = signature(("PyObject_GC_Track", ctypes.pythonapi))
    for each in filter(gc.is_tracked, _plain_objects):
        untrack(id(each))
        track(id(each))
    _plain_objects.clear()
