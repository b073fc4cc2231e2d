"""A replayed model's "state": the tensors that it holds besides its parameters and buffers, such as a memory bank.

The factory may have made them, or a call may leave them behind for the next.

Every replayed tensor is really on the CPU. `Placement` guesses which would stay in the host's memory if there were a
GPU. Each guess has a "reason", which can be any hashable value, and is dropped if an operator mixes its tensor with one
on the GPU. `was_fetched(reason)` says that the guess stands, and that the model has copied such a tensor to the GPU.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from framecost.bench.counting.formulas import bytes_written
from framecost.bench.estimating.placement import MADE_ON_GPU, Placement
from framecost.bench.workload.call import Call, storages_in
from framecost.bench.workload.holdings import stored_tensors_of
from framecost.bench.workload.reachable import reachable_values
from framecost.bench.workload.stored_weights import is_wrapper, stored_parts

# A state that still grows after _MOST_CALLS is taken to grow for ever. So is one that still grows after _MOST_OPERATORS
# in all, provided that the model has had _FEWEST_CALLS.
_MOST_CALLS = 130
_MOST_OPERATORS = 20_000
_FEWEST_CALLS = 20
# A model that counts its calls may add to its state only in some of them. It is watched for this many calls more.
_LONGEST_PAUSE = 12


class NoEstimate(Exception):
    """The replay ran, but its figures would be wrong. The message names the cause and the remedy."""


class GrowingState(NoEstimate):
    """The model keeps more memory with every call, so that no GPU holds it for long."""


@dataclass(frozen=True)
class _Snapshot:
    """What a model holds between two calls: the bytes of its state on the GPU, and its whole numbers."""

    bytes: int
    # If any of the model's ints changes from call to call, the model is taken to count its calls.
    numbers: list[int]


class ModelState:
    """Follows the state from one call to the next, and says when it has reached its full size."""

    def __init__(self, call: Call, placement: Placement, meta_weights: list[Tensor]) -> None:
        """`meta_weights` are the weights as they were built, on the meta device, before the replay swapped them.

        A list in a layer may still hold them, as nn.LSTM's does, and they must not be mistaken for state.
        """
        self._module = call.module
        self.placement = placement
        registered = stored_parts([*call.module.parameters(), *call.module.buffers()])
        inputs = call.tensors()
        self._not_state = set(storages_in([registered, meta_weights, inputs]))
        # This has the size of each parameter, buffer and tensor that is a layer's plain attribute. The caller counts
        # all of them among the weights, so `built_bytes` leaves them out.
        self._attribute_bytes = {
            storage: bytes_written(tensor)
            for tensor in stored_tensors_of(call.module)
            for storage in storages_in(tensor)
        }
        tensors, numbers = self._find()
        # `Module.to` does not move the state, so it is on the host unless the factory has put it on the GPU. `_built`
        # numbers the storages of the state that the factory built, and each number is the reason for one such guess.
        self._built = {storage: number for number, storage in enumerate(tensors)}
        for storage, number in self._built.items():
            if not any(marked.contains_any(tensors[storage]) for marked in (placement.built_on_gpu, MADE_ON_GPU)):
                placement.assume_on_host(tensors[storage], frozenset([number]))
        self._snapshots = [_Snapshot(self._size_of(tensors), numbers)]
        # The part of the factory's state that the model still holds.
        self._built_and_held = set(self._built)
        # The state on the GPU that calls have added.
        self._kept: list[torch.UntypedStorage] = []
        # The operators of all calls so far.
        self._operators = 0

    def _find(self) -> tuple[dict[torch.UntypedStorage, Tensor], list[int]]:
        """Walk through the model. Return a tensor for each storage of its state, and the whole numbers in it."""
        tensors: dict[torch.UntypedStorage, Tensor] = {}
        numbers = []
        for value in reachable_values(self._module):
            if type(value) is int:
                numbers.append(value)
            elif isinstance(value, Tensor) and not is_wrapper(value):
                tensors |= {storage: value for storage in storages_in(value) if storage not in self._not_state}
        return tensors, numbers

    def _size_of(self, tensors: dict[torch.UntypedStorage, Tensor]) -> int:
        """Add up the state that may be on the GPU. Single numbers, as in a log of losses, never fill one."""
        return sum(
            storage.nbytes()
            for storage, tensor in tensors.items()
            if storage.nbytes() > tensor.element_size()
            and (storage in self._built or not self.placement.is_on_host(tensor))
        )

    def hand_over_kept(self) -> list[torch.UntypedStorage]:
        """List what earlier calls have left on the GPU, and let go of it, so that the next call can free it."""
        kept = self._kept
        self._kept = []
        return kept

    def built_bytes(self) -> int:
        """The state from the factory that was on the GPU during the last call, apart from the layers' attributes."""
        return sum(
            storage.nbytes()
            for storage in self._built_and_held - self._attribute_bytes.keys()
            if not self.placement.was_fetched(self._built[storage])
        )

    def host_attribute_bytes(self) -> int:
        """The layers' attributes that the model only copies to the GPU, and so keeps on the host."""
        return sum(
            self._attribute_bytes.get(storage, 0)
            for storage, number in self._built.items()
            if self.placement.was_fetched(number)
        )

    def needs_another_call(self, operators: int) -> bool:
        """After a call of so many operators, say whether the next may need more memory. Raise if that never ends."""
        tensors, numbers = self._find()
        self._built_and_held = tensors.keys() & self._built.keys()
        on_gpu = [storage for storage, tensor in tensors.items() if not self.placement.is_on_host(tensor)]
        self._kept = [storage for storage in on_gpu if storage not in self._built]
        self._operators += operators
        self._snapshots.append(_Snapshot(self._size_of(tensors), numbers))

        sizes = [snapshot.bytes for snapshot in self._snapshots]
        calls = len(sizes) - 1
        # This is 0 if the state never grew, since the first snapshot is from before any call.
        last_growing_call = sizes.index(max(sizes))
        counts_calls = numbers != self._snapshots[-2].numbers
        pause = _LONGEST_PAUSE if counts_calls else 0
        if last_growing_call == 0 or calls > last_growing_call + pause:
            return False
        if calls >= _MOST_CALLS or (calls >= _FEWEST_CALLS and self._operators > _MOST_OPERATORS):
            raise GrowingState(
                f"It fits no GPU, as it keeps {(max(sizes) - sizes[0]) / calls / 1e6:.2g} MB more with each call, and "
                f"still grows after {calls} calls. Clear its state in forward, or fill a bounded one in the factory."
            )
        return True
