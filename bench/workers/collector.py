"""Make garbage collection in a worker cost what it does in a plain process, one that has imported only torch.

A full collection visits every object of every imported library, and framecost's own imports would triple its time. So
the fork server, the process that workers are forked from, calls `gc.freeze` after its last import. That hides all of
its objects from the collector. A foreign model's time should still include the collections that it would cause in its
user's own script. So a worker that times one unfreezes ("thaws") just the objects that a plain process would have.

This module is the server's first import.
"""

import ctypes
import gc

# Collections would take a third of the time of importing torch. Each worker enables the collector again.
gc.disable()

_plain_objects: list[object] = []


def note_plain_objects() -> None:
    """Remember the objects that exist now. The server calls this between importing torch and the harness."""
    _plain_objects[:] = gc.get_objects()


def thaw_plain_objects() -> None:
    """Have collections visit the remembered objects again."""
    # gc.unfreeze() would thaw all objects. Untracking one object and tracking it again thaws only that one.
    # Only Python's C API can do that. Its functions take an object's address, which is what `id` gives.
    signature = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
    untrack = signature(("PyObject_GC_UnTrack", ctypes.pythonapi))
    track = signature(("PyObject_GC_Track", ctypes.pythonapi))
    for plain_object in filter(gc.is_tracked, _plain_objects):
        untrack(id(plain_object))
        track(id(plain_object))
    _plain_objects.clear()
