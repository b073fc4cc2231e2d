"""Add up macs and bytes, by layer and by operator, while a model runs."""

import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from torch import nn

from framecost.bench.borrowing import uncompiled
from framecost.bench.counting import custom
from framecost.bench.counting.arithmetic import ATTENTION_FORMULAS, FORWARD_FORMULAS, may_multiply
from framecost.bench.counting.backward import BACKWARD_FORMULAS
from framecost.bench.counting.dispatch import OperatorWatcher
from framecost.bench.counting.live_memory import LiveMemory
from framecost.bench.counting.movement import MOVERS, is_dense
from framecost.bench.counting.spelled_products import SpelledProducts
from framecost.bench.structures import tensors_in

Kind = TypeVar("Kind", bound="Tally")
FORMULAS = FORWARD_FORMULAS | BACKWARD_FORMULAS
# These leave their fused path if they notice a function mode, and would then move other bytes.
_FUSED_FORWARDS = (nn.MultiheadAttention.forward, nn.TransformerEncoderLayer.forward)


class Tally(OperatorWatcher):
    # Whether a layer with a `plain_macs` method is counted by that, like the layer that it stands for.
    counts_as_plain = True

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.names = {id(layer): name for name, layer in module.named_modules()}
        self.running = [("", ExitStack())]
        self.in_formula = False
        self.thread = threading.get_ident()
        self.by_layer: dict[str, Counter[str]] = defaultdict(Counter)
        self.by_operator: dict[str, Counter[str]] = defaultdict(Counter)
        self.macs = self.attention_macs = self.backward_macs = 0
        self.uncounted: set[str] = set()
        self.memory = LiveMemory()

    def enter_layer(self, layer: nn.Module, args: Any) -> None:
        if threading.get_ident() != self.thread:
            # Dispatch modes belong to one thread.
            self.uncounted |= {"layers run in other threads"} if id(layer) in self.names else set()
            return
        on_leaving = ExitStack()
        self.running.append((self.names.get(id(layer), self.running[-1][0]), on_leaving))
        if getattr(type(layer), "forward", None) in _FUSED_FORWARDS:
            on_leaving.enter_context(torch._C.DisableTorchFunction())

    def leave_layer(self, layer: nn.Module, args: Any, result: Any) -> None:
        if threading.get_ident() == self.thread:
            self.running.pop()[1].close()

    def by_formula(self, kind: type[nn.Module], formula: Callable[..., int]) -> Callable[..., Any]:
        """A forward() for `kind` that counts its formula, and no macs inside it."""
        original = kind.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            if self.in_formula or threading.get_ident() != self.thread:
                return original(*args, **kwargs)
            self.add(kind.__name__, macs=custom.apply(formula, kind.__name__, *args, **kwargs))
            self.in_formula = True
            try:
                return original(*args, **kwargs)
            finally:
                self.in_formula = False

        return forward

    def watch(self, name: str, given: dict[str, Any], run: partial[Any]) -> Any:
        result = run()
        self.memory.note(result, given)
        dense = (name in FORMULAS or name in MOVERS) and all(map(is_dense, tensors_in(given)))
        if dense and name in MOVERS:
            self._record(name, bytes_moved=MOVERS[name](given, result))
        elif self.in_formula:
            pass
        elif name in custom.OPERATOR_FORMULAS:
            self.add(name, macs=custom.apply(custom.OPERATOR_FORMULAS[name], name, *run.args, **run.keywords))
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
        self.uncounted |= {f"backward of {name}" for name in self.by_operator if name not in FORMULAS | MOVERS}
        torch.autograd.grad(loss, [p for p in module.parameters() if p.requires_grad], allow_unused=True)
        self.backward_macs = self.macs - forward

    def add(self, operator: str, *, macs: int) -> None:
        if macs and not self.in_formula:
            self._record(operator, macs=macs)

    def _record(self, operator: str, **amounts: int) -> None:
        self.macs += amounts.get("macs", 0)
        self.by_layer[self.running[-1][0]].update(amounts)
        self.by_operator[operator].update(amounts, calls=1)


@contextmanager
def tallying(module: nn.Module, make: Callable[[nn.Module], Kind]) -> Iterator[Kind]:
    tally = make(module)
    kinds: set[Any] = {type(layer) for layer in module.modules()} if tally.counts_as_plain else set()
    formulas = {kind: kind.plain_macs for kind in kinds if hasattr(kind, "plain_macs")} | custom.MODULE_FORMULAS
    with ExitStack() as stack:
        # Global hooks, as hooks on the layers would switch off nn.TransformerEncoderLayer's fused path.
        stack.enter_context(nn.modules.module.register_module_forward_pre_hook(tally.enter_layer))
        stack.enter_context(nn.modules.module.register_module_forward_hook(tally.leave_layer, always_call=True))
        # On the class, so that a layer in a plain list or a direct call to forward() is caught too.
        for kind, formula in formulas.items():
            stack.enter_context(patch.object(kind, "forward", tally.by_formula(kind, formula)))
        with uncompiled(), warnings.catch_warnings(action="ignore"), SpelledProducts(tally), tally:
            yield tally
