"""Add up macs, bytes and live memory, by layer and by operator, while a model runs."""

import random
import threading
import warnings
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from math import prod
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from framecost.bench.counting.dispatch import OperatorWatcher
from framecost.bench.counting.formulas import (
    ATTENTION_FORMULAS,
    BACKWARD_FORMULAS,
    FORWARD_FORMULAS,
    MODULE_FORMULAS,
    MOVEMENT_FORMULAS,
    OPERATOR_FORMULAS,
    apply_formula,
    elementwise_ops,
    is_dense,
    may_multiply,
    touches_nothing,
)
from framecost.bench.counting.memory import LiveMemory, Use
from framecost.bench.counting.thread_patches import noticing_other_threads
from framecost.bench.records.measurements import OUTSIDE_TORCH
from framecost.bench.workload.call import Marks, tensors_in
from framecost.bench.workload.holdings import tensors_of, uncompiled
from framecost.bench.workload.torch_patches import replacing_forwards
from framecost.models.outside.video_language import Cache
from framecost.models.parts.mamba import ELEMENTWISE_OPERATORS


def _einsum(args: Sequence[Any], factors: list[Tensor], result: Tensor) -> int:
    """Count an einsum that is an outer product, or sums over an index of length one. Mere scaling has no macs."""
    inputs, arrow, output = args[0].replace(" ", "").partition("->")
    left, right = (set(term) - {"."} for term in inputs.split(","))
    kept = set(output) if arrow else left ^ right
    return result.numel() if (left & right) - kept or ((left - right) & kept and (right - left) & kept) else 0


def _dot_products(args: Sequence[Any], factors: list[Tensor], result: Tensor) -> int:
    return prod(torch.broadcast_shapes(*(factor.shape for factor in factors)))


_SPELLED_FORMULAS: dict[Any, Callable[[Sequence[Any], list[Tensor], Tensor], int]] = {
    torch.einsum: _einsum,
    torch.linalg.vecdot: _dot_products,
    **dict.fromkeys(
        [torch.outer, torch.ger, Tensor.outer, Tensor.ger], lambda args, factors, result: int(result.numel())
    ),
}

_WAYS_OUT = (Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.tolist, Tensor.data_ptr)
# Fewer values than this are settings or results, and no input to real work.
_FEWEST_VALUES_OUT = 256


class BeforeDispatch(TorchFunctionMode):
    """Sees what the dispatcher cannot: products that run as elementwise multiplication, and data that leaves torch."""

    def __init__(self, tally: "Tally") -> None:
        self.tally = tally

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        before, elementwise = self.tally.macs, self.tally.elementwise_ops
        result = func(*args, **(kwargs or {}))
        if func in _WAYS_OUT and args[0].numel() >= _FEWEST_VALUES_OUT:
            self.tally.lose_sight_of(OUTSIDE_TORCH)
        if func in _SPELLED_FORMULAS and self.tally.macs == before:
            factors = tensors_in((args, {k: v for k, v in (kwargs or {}).items() if k != "out"}))
            name = f"aten::{func.__name__.removeprefix('linalg_')}"
            if len(factors) == 2 and not torch._C._functorch.is_batchedtensor(result):
                if macs := _SPELLED_FORMULAS[func](args, factors, result):
                    self.tally.add(name, macs=macs)
                    self.tally.elementwise_ops = elementwise
            elif len(factors) > 1:
                self.tally.lose_sight_of(name)
        return result


Kind = TypeVar("Kind", bound="Tally")
FORMULAS = FORWARD_FORMULAS | BACKWARD_FORMULAS
_OTHER_THREADS = "layers run in other threads"
# These leave their fused path if they notice a function mode, and would then move other bytes.
_FUSED_FORWARDS = (nn.MultiheadAttention.forward, nn.TransformerEncoderLayer.forward)


def _random_state() -> tuple[Any, ...]:
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position


@cache
def _returns_an_input(operator: Any) -> bool:
    return hasattr(operator, "_schema") and any(each.alias_info for each in operator._schema.returns)


class Tally(OperatorWatcher):
    # Whether a layer with a `plain_macs` method is counted by that, like the layer that it stands for.
    counts_as_plain = True

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.names = {id(layer): name for name, layer in module.named_modules()}
        self.running = [("", ExitStack())]
        # The number of the first autograd node of each stretch that one layer makes.
        self._layer_starts = [(0, "")]
        # Whether Python has seen a random number, by which it may have chosen its path.
        self.draws_numbers = False
        self.in_formula = self._has_drawn = False
        self.thread = threading.get_ident()
        self.by_layer: dict[str, Counter[str]] = defaultdict(Counter)
        self.by_operator: dict[str, Counter[str]] = defaultdict(Counter)
        self.macs = self.attention_macs = self.backward_macs = self.elementwise_ops = self._moved_bytes = 0
        self.cache: Cache | None = None
        self.uncounted: set[str] = set()
        self.memory = LiveMemory()
        # What depends on no input, such as a table of positions, and the macs and elements that go into it.
        self._fixed = Marks(tensors_of(module))
        self.fixed_macs = self.fixed_elements = 0

    def note_memory(self, name: str, given: dict[str, Any], run: partial[Any], result: Any) -> None:
        # A view of a real weight is a fake tensor with a storage of its own, which a real run would not allocate.
        if not _returns_an_input(run.func):
            self.memory.note(name, given, result, self._use())

    def note_chance(self, name: str, run: partial[Any]) -> None:
        self._has_drawn |= torch.Tag.nondeterministic_seeded in getattr(run.func, "tags", ())
        self.draws_numbers |= self._has_drawn and name == "aten::_local_scalar_dense"

    def _use(self) -> Use:
        """What new memory is for. In the backward pass it belongs to the layer that made the running node."""
        node = torch._C._current_autograd_node()
        if node is None or len(self.running) > 1:
            return Use("activations", self.running[-1][0])
        made_at = bisect_right(self._layer_starts, node._sequence_nr(), key=lambda start: start[0]) - 1
        return Use("backward pass", self._layer_starts[made_at][1])

    def _note_layer(self) -> None:
        if torch.is_grad_enabled():
            self._layer_starts.append((torch.autograd._get_sequence_nr(), self.running[-1][0]))  # type: ignore[attr-defined]

    def lose_sight_of(self, work: str) -> None:
        if not self.in_formula:
            self.uncounted.add(work)

    def enter_layer(self, layer: nn.Module, args: Any) -> None:
        if threading.get_ident() != self.thread:
            # Dispatch modes belong to one thread.
            if id(layer) in self.names:
                self.uncounted.add(_OTHER_THREADS)
            return
        on_leaving = ExitStack()
        self.running.append((self.names.get(id(layer), self.running[-1][0]), on_leaving))
        self._note_layer()
        if getattr(type(layer), "forward", None) in _FUSED_FORWARDS:
            on_leaving.enter_context(torch._C.DisableTorchFunction())

    def leave_layer(self, layer: nn.Module, args: Any, result: Any) -> None:
        if threading.get_ident() == self.thread:
            self.running.pop()[1].close()
            self._note_layer()

    def by_formula(self, kind: type[nn.Module], formula: Callable[..., int]) -> Callable[..., Any]:
        """A forward() for `kind` that counts its formula, and no macs inside it."""
        original = kind.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            if self.in_formula or threading.get_ident() != self.thread:
                return original(*args, **kwargs)
            self.add(kind.__name__, macs=apply_formula(formula, kind.__name__, *args, **kwargs))
            self.in_formula = True
            try:
                return original(*args, **kwargs)
            finally:
                self.in_formula = False

        return forward

    def watch(self, name: str, given: dict[str, Any], run: partial[Any]) -> Any:
        macs, elements = self.macs, self.elements
        result = self._counted(name, given, run)
        if self._fixed.on_all(given):
            self._fixed.add(result)
            self.fixed_macs += self.macs - macs
            self.fixed_elements += self.elements - elements
        else:
            self._fixed.remove(result)
        return result

    @property
    def elements(self) -> int:
        """All the work so far, in which a moved float counts as one operation."""
        return self.macs + self.elementwise_ops + self._moved_bytes // 4

    def _counted(self, name: str, given: dict[str, Any], run: partial[Any]) -> Any:
        result = run()
        self.note_memory(name, given, run, result)
        self.note_chance(name, run)
        if name in ELEMENTWISE_OPERATORS:
            self.elementwise_ops += ELEMENTWISE_OPERATORS[name](given)
            return result
        if not (name in FORMULAS or name in MOVEMENT_FORMULAS or may_multiply(name) or touches_nothing(name, run.func)):
            self.elementwise_ops += elementwise_ops(given, result)
        dense = (name in FORMULAS or name in MOVEMENT_FORMULAS) and all(map(is_dense, tensors_in(given)))
        if dense and name in MOVEMENT_FORMULAS:
            self._record(name, bytes_moved=MOVEMENT_FORMULAS[name](given, result))
        elif self.in_formula:
            pass
        elif name in OPERATOR_FORMULAS:
            self.add(name, macs=apply_formula(OPERATOR_FORMULAS[name], name, *run.args, **run.keywords))
        elif dense and (macs := FORMULAS[name](given, result)) is not None:
            self.add(name, macs=macs)
            if name in ATTENTION_FORMULAS:
                self.attention_macs += ATTENTION_FORMULAS[name](given, result) or 0
        elif may_multiply(name):
            self.uncounted.add(name)
        return result

    def backward(self, loss: torch.Tensor, module: nn.Module) -> None:
        forward = self.macs
        # Products that only a special formula could count have gradients that nothing counts.
        self.uncounted |= {
            f"backward of {name}" for name in self.by_operator if name not in FORMULAS | MOVEMENT_FORMULAS
        }
        # Reentrant checkpoints allow only backward(), and the parameters must not keep what it gives them.
        with ExitStack() as hooks:
            stores = {
                get_gradient_edge(weight).node: partial(self.memory.keep_gradient, name.rpartition(".")[0], weight)
                for name, weight in module.named_parameters()
                if weight.requires_grad
            }
            for store, hook in stores.items():
                hooks.enter_context(store.register_prehook(hook))
            loss.backward()
        self.backward_macs = self.macs - forward

    def add(self, operator: str, *, macs: int) -> None:
        if macs and not self.in_formula:
            self._record(operator, macs=macs)

    def _record(self, operator: str, **amounts: int) -> None:
        self.macs += amounts.get("macs", 0)
        self._moved_bytes += amounts.get("bytes_moved", 0)
        self.by_layer[self.running[-1][0]].update(amounts)
        self.by_operator[operator].update(amounts, calls=1)


@contextmanager
def tallying(module: nn.Module, make: Callable[[nn.Module], Kind]) -> Iterator[Kind]:
    tally = make(module)
    kinds: set[Any] = {type(layer) for layer in module.modules()} if tally.counts_as_plain else set()
    formulas = {kind: kind.plain_macs for kind in kinds if hasattr(kind, "plain_macs")} | MODULE_FORMULAS
    with ExitStack() as stack:
        # Global hooks, as hooks on the layers would switch off nn.TransformerEncoderLayer's fused path.
        stack.enter_context(nn.modules.module.register_module_forward_pre_hook(tally.enter_layer))
        stack.enter_context(nn.modules.module.register_module_forward_hook(tally.leave_layer, always_call=True))
        # On the class, so that a layer in a plain list or a direct call to forward() is caught too.
        forwards = {kind: tally.by_formula(kind, formula) for kind, formula in formulas.items()}
        stack.enter_context(replacing_forwards(forwards))
        stack.enter_context(noticing_other_threads(lambda: tally.lose_sight_of(_OTHER_THREADS)))
        with uncompiled(), warnings.catch_warnings(action="ignore"), BeforeDispatch(tally), tally:
            before = _random_state()
            yield tally
            tally.draws_numbers |= _random_state() != before
