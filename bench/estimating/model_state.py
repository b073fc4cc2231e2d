"""A replayed model's "state": the tensors that it holds besides its parameters and buffers, such as a memory bank.

The factory may have made them, or a call may leave them behind for the next.

Every replayed tensor is really on the CPU. `Placement` guesses which would stay in the host's memory if there were a
GPU. Each guess has a "reason", which can be any hashable value, and is dropped if an operator mixes its tensor with one
on the GPU. `was_used_on_host(reason)` says that the guess stands, and that the model's own copies bear it out.
"""

import itertools
from collections import Counter, deque
from dataclasses import dataclass

import torch
from torch import Tensor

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
# A model that counts its calls may add to its state only in some of them. It is watched for _USUAL_PAUSE calls more, or
# for as many as it has ever paused. Its first addition is awaited for up to _LONGEST_WAIT, within _MOST_OPERATORS.
_USUAL_PAUSE = 12
_LONGEST_WAIT = 32


class NoEstimate(Exception):
    """The replay ran, but its figures would be wrong. The message names the cause and the remedy."""


class GrowingState(NoEstimate):
    """The model keeps more memory with every call, so that no GPU holds it for long."""


@dataclass(frozen=True)
class _Snapshot:
    """What a model holds between two calls: the bytes of its state on the GPU, and its counters and flags."""

    bytes: int
    # If any of these changes from call to call, the model is taken to count its calls. If it has state, the sizes of
    # that and the lengths of its containers are among them, since a model may act when one of those is full.
    counters: list[int | str]


class ModelState:
    """Follows the state from one call to the next, and says when it has reached its full size."""

    def __init__(self, call: Call, placement: Placement, meta_weights: list[Tensor], *, may_start_late: bool) -> None:
        """`meta_weights` are the weights as they were built, on the meta device, before the replay swapped them.

        A list in a layer may still hold them, as nn.LSTM's does, and they must not be mistaken for state.
        `may_start_late` says that a state which the first call has not added to may still grow in a later one.
        """
        self._may_start_late = may_start_late
        self._module = call.module
        self.placement = placement
        registered = stored_parts([*call.module.parameters(), *call.module.buffers()])
        inputs = call.tensors()
        self._not_state = set(storages_in([registered, meta_weights, inputs]))
        # This has the size of each parameter, buffer and tensor that is a layer's plain attribute. The caller counts
        # all of them among the weights, so `built_bytes` leaves them out.
        self._attribute_bytes: Counter[torch.UntypedStorage] = Counter()
        for tensor in stored_tensors_of(call.module):
            for storage in storages_in(tensor):
                self._attribute_bytes[storage] += tensor.numel() * tensor.element_size()
        tensors, counters = self._find()
        # `Module.to` does not move the state, so it is on the host unless the factory has put it on the GPU. `_built`
        # numbers the storages of the state that the factory built, and each number is the reason for one such guess.
        self._built = {storage: number for number, storage in enumerate(tensors)}
        for storage, number in self._built.items():
            if not any(marked.contains_any(tensors[storage]) for marked in (placement.built_on_gpu, MADE_ON_GPU)):
                placement.assume_on_host(tensors[storage], frozenset([number]))
        self._snapshots = [_Snapshot(self._size_of(tensors), counters)]
        # Whether the model has had any state so far, on the GPU or on the host.
        self.was_found = bool(tensors)
        # The part of the factory's state that the model still holds.
        self._built_and_held = set(self._built)
        # The state on the GPU that calls have added.
        self._kept: list[torch.UntypedStorage] = []
        # The operators of all calls so far.
        self._operators = 0

    def _find(self) -> tuple[dict[torch.UntypedStorage, Tensor], list[int | str]]:
        """Walk through the model. Return a tensor for each storage of its state, and its counters and flags."""
        tensors: dict[torch.UntypedStorage, Tensor] = {}
        counters: list[int | str] = []
        lengths = []
        for value in reachable_values(self._module):
            if isinstance(value, int):
                counters.append(value)
            elif isinstance(value, itertools.count):
                # Only its repr shows such a counter's value without advancing it.
                counters.append(repr(value))
            elif isinstance(value, list | dict | deque):
                lengths.append(len(value))
            elif isinstance(value, Tensor) and not is_wrapper(value):
                tensors |= {storage: value for storage in storages_in(value) if storage not in self._not_state}
        if tensors:
            counters += [*lengths, *(storage.nbytes() for storage in tensors)]
        return tensors, counters

    def _unfilled_bound(self) -> int | None:
        """The `maxlen` of a deque of tensors that the model holds and has not filled yet, if there is one."""
        for value in reachable_values(self._module):
            if isinstance(value, deque) and value.maxlen and len(value) < value.maxlen and storages_in(list(value)):
                return value.maxlen
        return None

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
            if not self.placement.was_used_on_host(self._built[storage])
        )

    def excess_attribute_bytes(self) -> int:
        """By how much the sizes of the layers' plain attributes exceed what those take on the GPU. It may be negative.

        An attribute that the model uses on the host stays there. Any other takes its whole storage, which
        is larger than a slice, smaller than an expanded tensor, and shared by its views.
        """
        return sum(
            self._attribute_bytes[storage] - (0 if self.placement.was_used_on_host(number) else storage.nbytes())
            for storage, number in self._built.items()
            if storage in self._attribute_bytes
        )

    def growing_calls(self) -> list[int]:
        """The calls so far, numbered from 1, after which the state was larger than ever before."""
        largest = itertools.accumulate((snapshot.bytes for snapshot in self._snapshots), max)
        return [call for call, (before, after) in enumerate(itertools.pairwise(largest), 1) if after > before]

    def counts_calls(self) -> bool:
        """Whether the last call has changed any counter or flag of the model's."""
        return len(self._snapshots) > 1 and self._snapshots[-1].counters != self._snapshots[-2].counters

    def needs_another_call(self, operators: int) -> bool:
        """After a call of so many operators, say whether the next may need more memory. Raise if that never ends."""
        tensors, counters = self._find()
        self.was_found |= bool(tensors)
        self._built_and_held = tensors.keys() & self._built.keys()
        on_gpu = [storage for storage, tensor in tensors.items() if not self.placement.is_on_host(tensor)]
        self._kept = [storage for storage in on_gpu if storage not in self._built]
        self._operators += operators
        self._snapshots.append(_Snapshot(self._size_of(tensors), counters))

        # The first snapshot is from before any call.
        calls = len(self._snapshots) - 1
        counts_calls = self.counts_calls()
        is_costly = self._operators > _MOST_OPERATORS
        growing_calls = self.growing_calls()
        if not growing_calls:
            return self._may_start_late and counts_calls and calls <= (_USUAL_PAUSE if is_costly else _LONGEST_WAIT)
        if growing_calls[-1] < calls:
            pauses = [later - earlier for earlier, later in itertools.pairwise([0, *growing_calls])]
            # A short-term memory that is emptied into a long-term one takes about as long to fill again as at first.
            sizes_since = [snapshot.bytes for snapshot in self._snapshots[growing_calls[-1] :]]
            refill = growing_calls[-1] + 1 if min(sizes_since) < sizes_since[0] else 0
            return counts_calls and calls <= growing_calls[-1] + max(_USUAL_PAUSE, refill, *pauses)
        if calls >= _MOST_CALLS or (calls >= _FEWEST_CALLS and is_costly and len(growing_calls) > 1):
            if bound := self._unfilled_bound():
                raise NoEstimate(
                    f"It has no estimate, as its deque of {bound:,} is not full after {calls} calls. "
                    "Fill it in the factory."
                )
            added_bytes = self._snapshots[-1].bytes - self._snapshots[0].bytes
            raise GrowingState(
                f"It fits no GPU, as it keeps {added_bytes / calls / 1e6:.2g} MB more with each call, and still grows "
                f"after {calls} calls. Clear its state in forward. If it has a later bound, fill it in the factory."
            )
        return True
