"""Count a forward pass at the dispatcher, from shapes alone where the model allows it."""

import logging
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from framecost.bench.borrowing import borrowed, uncompiled
from framecost.bench.call import Call
from framecost.bench.counting.arithmetic import ATTENTION_FORMULAS, FORMULAS, may_multiply
from framecost.bench.counting.dispatch import OperatorWatcher
from framecost.bench.counting.movement import MOVERS, is_dense
from framecost.bench.structures import map_tensors, tensors_in


@dataclass(frozen=True)
class Cost:
    """The cost of one call, for the whole batch. `by_module` totals include each layer's children."""

    params: int
    macs: int
    bytes_moved: int
    uncounted: tuple[str, ...]
    attention_macs: int = field(repr=False)
    counted_by: Literal["shapes", "running"] = field(repr=False)
    by_module: dict[str, dict[str, int]] = field(repr=False)
    by_operator: dict[str, dict[str, int]] = field(repr=False)

    @property
    def flops(self) -> int:
        return 2 * self.macs


class _Tally(OperatorWatcher):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.names = {id(layer): name for name, layer in module.named_modules()}
        self.running = [""]
        self.by_layer: dict[str, Counter[str]] = defaultdict(Counter)
        self.by_operator: dict[str, Counter[str]] = defaultdict(Counter)
        self.attention_macs = 0
        self.uncounted: set[str] = set()

    def enter_layer(self, layer: nn.Module, args: Any) -> None:
        self.running.append(self.names.get(id(layer), self.running[-1]))

    def leave_layer(self, layer: nn.Module, args: Any, result: Any) -> None:
        self.running.pop()

    def watch(self, name: str, given: dict[str, Any], run: Callable[[], Any]) -> Any:
        result = run()
        dense = (name in FORMULAS or name in MOVERS) and all(map(is_dense, tensors_in(given)))
        if dense and name in FORMULAS:
            try:
                self.add(name, macs=FORMULAS[name](given, result))
            except NotImplementedError:
                self.uncounted.add(name)
            if name in ATTENTION_FORMULAS:
                self.attention_macs += ATTENTION_FORMULAS[name](given, result)
        elif dense:
            self.add(name, bytes_moved=MOVERS[name](given, result))
        elif may_multiply(name):
            self.uncounted.add(name)
        return result

    def add(self, operator: str, **amounts: int) -> None:
        self.by_layer[self.running[-1]].update(amounts)
        self.by_operator[operator].update(amounts, calls=1)


@contextmanager
def _tallying(module: nn.Module) -> Iterator[_Tally]:
    tally = _Tally(module)
    # Hooks on the layers themselves would switch off nn.TransformerEncoderLayer's fused path.
    hooks = nn.modules.module
    with (
        hooks.register_module_forward_pre_hook(tally.enter_layer),
        hooks.register_module_forward_hook(tally.leave_layer, always_call=True),
        uncompiled(),
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),
        tally,
    ):
        yield tally


def _cost(module: nn.Module, tally: _Tally, counted_by: Literal["shapes", "running"]) -> Cost:
    by_module = {
        name: {"params": sum(p.numel() for p in layer.parameters()), "macs": 0, "bytes_moved": 0}
        for name, layer in module.named_modules()
    }
    for name, amounts in tally.by_layer.items():
        path = name.split(".") if name else []
        for depth in range(len(path) + 1):
            for quantity, amount in amounts.items():
                by_module[".".join(path[:depth])][quantity] += amount
    total = by_module[""]
    return Cost(
        params=total["params"],
        macs=total["macs"],
        bytes_moved=total["bytes_moved"],
        uncounted=tuple(sorted(tally.uncounted)),
        attention_macs=tally.attention_macs,
        counted_by=counted_by,
        by_module=by_module,
        by_operator={
            name: {quantity: amounts[quantity] for quantity in ("calls", "macs", "bytes_moved")}
            for name, amounts in tally.by_operator.items()
        },
    )


@contextmanager
def _quiet_fake_tensors() -> Iterator[FakeTensorMode]:
    # The mode logs a traceback for every shape error before raising it.
    logger = logging.getLogger(FakeTensorMode.__module__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False) as mode:
            yield mode
    finally:
        logger.disabled = was_disabled


def count_shapes(call: Call, device: str = "cpu") -> Cost:
    """Count without computing. Tensors on the meta device are taken to be on `device`.

    Fake tensors keep their device, so torch picks the kernels and memory formats of a real run.
    """
    with borrowed(call.module, restore_values=False), _quiet_fake_tensors() as mode:

        def fake(tensor: Tensor) -> Tensor:
            if tensor.is_meta:
                empty = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
                # Even without gradients, matmul looks at this flag to choose between a copy and a batch.
                return empty.requires_grad_(tensor.requires_grad)
            return mode.from_tensor(tensor)

        for layer in call.module.modules():
            for store in (layer._parameters, layer._buffers, vars(layer)):
                for name, tensor in list(store.items()):
                    if isinstance(tensor, Tensor) and tensor.is_meta:
                        store[name] = fake(tensor)  # type: ignore[assignment]
        args, kwargs = map_tensors(fake, (call.args, call.kwargs))
        with _tallying(call.module) as tally:
            call.module(*args, **kwargs)
    return _cost(call.module, tally, "shapes")


def count_running(call: Call) -> Cost:
    args, kwargs = map_tensors(lambda tensor: tensor.detach().clone(), (call.args, call.kwargs))
    with borrowed(call.module, restore_values=True), _tallying(call.module) as tally:
        call.module(*args, **kwargs)
    return _cost(call.module, tally, "running")


def count(module: nn.Module, /, *args: Any, **kwargs: Any) -> Cost:
    """Parameters, macs and bytes moved of `module(*args, **kwargs)` in eval mode."""
    call = Call(module, args, kwargs)
    try:
        return count_shapes(call)
    except Exception:
        # The model needs values. If it is simply broken, the real run raises its own error.
        pass
    return count_running(call)
