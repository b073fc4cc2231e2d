"""Make garbage collection in a worker cost what it does in a plain process, one that has imported only torch.

A full collection visits every object of every imported library, and framecost's own imports would triple its time. So
the fork server, the process that workers are forked from, freezes all objects, which hides them from the collector. A
worker that times other people's code then unfreezes ("thaws") just those that a plain process would have. This module
is the server's first import.
"""

import ctypes
import gc

# Collections would take a third of the time of importing torch. Each worker enables the collector again.
gc.disable()

_plain_objects: list[object] = []


def note_plain_objects() -> None:
    """Remember the objects that exist now. The server calls this after it has imported torch, and nothing of ours."""
    _plain_objects[:] = gc.get_objects()


def thaw_plain_objects() -> None:
    """Have collections visit the remembered objects again."""
    # gc.unfreeze() would thaw all objects. Untracking one object and tracking it again thaws only that one.
    signature = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
    untrack = signature(("PyObject_GC_UnTrack", ctypes.pythonapi))
    track = signature(("PyObject_GC_Track", ctypes.pythonapi))
    for plain_object in filter(gc.is_tracked, _plain_objects):
        untrack(id(plain_object))
        track(id(plain_object))
    _plain_objects.clear()
