"""Run the functions that flex_attention is given, out of sight of whatever counts the model's operators.

A `mask_mod` takes the indices of a clip, a head, a query and a key, and says whether that query attends to that key. A
`score_mod` takes their score first, and returns a changed one. torch calls both kinds "mods".
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from framecost.bench.workload.call import map_tensors, tensors_in
from framecost.bench.workload.reachable import digest_objects

Mod = Callable[..., Tensor]


@contextmanager
def unobserved() -> Iterator[None]:
    """Really run the operators in a `with` block, where no dispatch mode sees them and autograd records nothing."""
    with _disable_current_modes(), torch.no_grad():
        yield


class ModTrace(TorchFunctionMode):
    """The torch functions that a mod calls for one pair of tokens. A mod cannot branch, so they hold for all pairs."""

    def __init__(self, mod: Mod, device: Any, *, takes_score: bool = False) -> None:
        # This import takes seconds, so it waits for a model that needs it.
        from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

        # The tensors that the mod reads beside its arguments, such as a learnt bias or each token's frame.
        self.captured: list[Tensor] = []
        # Each step is a function with its arguments, in which a tensor is named by its place in `_tensors`.
        self._steps: list[Any] = []
        with unobserved():
            score = [torch.zeros((), device=device)] if takes_score else []
            self._tensors = [*score, *(torch.zeros((), dtype=torch.int64, device=device) for _ in range(4))]
            # torch's mode lets a mod index a tensor by a token's position without reading that position's value.
            with TransformGetItemToIndex(), self:
                result = mod(*self._tensors)
        self._steps.append(map_tensors(self._name_of, result))

    def _name_of(self, tensor: Tensor) -> str:
        for place, known in enumerate(self._tensors):
            if known is tensor:
                return f"tensor {place}"
        self.captured.append(tensor)
        self._tensors.append(tensor)
        return self._name_of(tensor)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if kwargs is None:
            kwargs = {}
        self._steps.append((repr(func), map_tensors(self._name_of, (args, kwargs))))
        result = func(*args, **kwargs)
        self._tensors += tensors_in(result)
        return result

    def digest(self) -> str:
        """A digest that two mods share only if they call the same functions on the same values."""
        with unobserved(), torch._C.DisableTorchFunction():
            # The text holds values that a digest leaves out, such as the ends of a slice.
            return digest_objects(repr(self._steps), *self._steps, *self.captured)
