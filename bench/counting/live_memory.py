"""An estimate of a run's memory, from the tensors that are alive at once."""

import weakref
from typing import Any

import torch

from framecost.bench.structures import tensors_in


class LiveMemory:
    """Scratch space inside an operator is not seen."""

    def __init__(self) -> None:
        self.bytes = self.peak_bytes = 0

    def note(self, result: Any, inputs: Any) -> None:
        def storages(value: Any) -> dict[int, torch.UntypedStorage]:
            strided = (t.untyped_storage() for t in tensors_in(value) if t.layout == torch.strided)
            return {id(storage): storage for storage in strided}

        old = storages(inputs)
        for key, storage in storages(result).items():
            if key not in old:
                self.bytes += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self.bytes)

    def _release(self, size: int) -> None:
        self.bytes -= size
