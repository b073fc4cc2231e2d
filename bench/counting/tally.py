"""Add up macs, bytes and live memory, by layer and by operator, while a model runs.

A "formula" is a function that gives the cost of an operator or a layer from its arguments' shapes. Operators are named
as torch's dispatcher names them, such as "aten::mm". `LiveMemory` follows the tensors that are alive, and a `MemoryUse`
says what some of them are for.
"""

import random
import threading
import warnings
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from math import prod
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from framecost.bench.counting.dispatch import OperatorWatcher, has_true_values
from framecost.bench.counting.flex_attention import FLEX_ATTENTION, flex_attention_as_fused
from framecost.bench.counting.formulas import (
    ATTENTION_FORMULAS,
    BACKWARD_FORMULAS,
    FORWARD_FORMULAS,
    MOVEMENT_FORMULAS,
    USER_MODULE_FORMULAS,
    USER_OPERATOR_FORMULAS,
    apply_formula,
    elementwise_ops,
    is_dense,
    macs_of_parts,
    may_have_macs,
    touches_no_values,
)
from framecost.bench.counting.memory import LiveMemory, MemoryUse
from framecost.bench.counting.thread_patches import noticing_other_threads
from framecost.bench.records.measurements import OUTSIDE_TORCH
from framecost.bench.workload.call import MarkedTensors, tensors_in
from framecost.bench.workload.holdings import stored_tensors_of, uncompiled
from framecost.bench.workload.torch_patches import replacing_forwards
from framecost.models.outside.video_language import Cache
from framecost.models.parts.mamba import ELEMENTWISE_OPERATORS


def _einsum(args: Sequence[Any], factors: list[Tensor], result: Tensor) -> int:
    """Count an einsum of two factors that torch ran as an elementwise multiplication.

    It has one mac for each element of its result if it is an outer product, or sums over an index of length one.
    Otherwise it only scales one factor by the other, which has no macs.
    """
    equation = args[0].replace(" ", "")
    inputs, arrow, output = equation.partition("->")
    left, right = (set(term) - {"."} for term in inputs.split(","))
    # Without an arrow, the result keeps the indices that only one factor has.
    kept = set(output) if arrow else left ^ right
    sums_over_an_index = bool((left & right) - kept)
    is_outer_product = bool((left - right) & kept) and bool((right - left) & kept)
    return result.numel() if sums_over_an_index or is_outer_product else 0


def _dot_products(args: Sequence[Any], factors: list[Tensor], result: Tensor) -> int:
    """Count torch.linalg.vecdot: one mac for each element of its factors, once they are broadcast together."""
    return prod(torch.broadcast_shapes(*(factor.shape for factor in factors)))


# torch may run these products as elementwise multiplications, in which the dispatcher shows no macs. Each formula is
# given the function's positional arguments, the two tensors among its arguments, and its result.
_FUNCTION_FORMULAS: dict[Any, Callable[[Sequence[Any], list[Tensor], Tensor], int]] = {
    torch.einsum: _einsum,
    torch.linalg.vecdot: _dot_products,
    **dict.fromkeys(
        [torch.outer, torch.ger, Tensor.outer, Tensor.ger], lambda args, factors, result: int(result.numel())
    ),
}

# These methods hand a tensor's values to code outside torch, whose work cannot be counted.
_METHODS_LEAVING_TORCH = (Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.tolist, Tensor.data_ptr)
# A tensor that leaves torch with fewer values than this is taken for a setting or a result, not for more work's input.
_FEWEST_VALUES_FOR_WORK = 256


class _FunctionWatcher(TorchFunctionMode):
    """Watches torch's Python functions, before they are split into operators, for what operators do not show.

    Those are products that run as elementwise multiplications, and values that leave torch.
    """

    def __init__(self, tally: "Tally") -> None:
        self.tally = tally

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if kwargs is None:
            kwargs = {}
        macs_before = self.tally.macs
        elementwise_before = self.tally.elementwise_ops
        result = func(*args, **kwargs)
        if func in _METHODS_LEAVING_TORCH and args[0].numel() >= _FEWEST_VALUES_FOR_WORK:
            # OUTSIDE_TORCH is the name under which such work is listed among the uncounted operators.
            self.tally.note_uncounted(OUTSIDE_TORCH)
        # The function's own formula is needed only if its operators have added no macs.
        if func in _FUNCTION_FORMULAS and self.tally.macs == macs_before:
            keyword_inputs = [value for keyword, value in kwargs.items() if keyword != "out"]
            factors = tensors_in((args, keyword_inputs))
            name = f"aten::{func.__name__.removeprefix('linalg_')}"
            # Under torch.vmap a tensor's shape hides the mapped axis, so a formula would count too little.
            if len(factors) == 2 and not torch._C._functorch.is_batchedtensor(result):
                if macs := _FUNCTION_FORMULAS[func](args, factors, result):
                    self.tally.add(name, macs=macs)
                    # The same work was just counted as elementwise, and must not count twice.
                    self.tally.elementwise_ops = elementwise_before
            elif len(factors) > 1:
                self.tally.note_uncounted(name)
        return result


TallyType = TypeVar("TallyType", bound="Tally")
# These are framecost's own formulas for an operator's macs, by the operator's name.
MAC_FORMULAS = FORWARD_FORMULAS | BACKWARD_FORMULAS
# This name stands among the uncounted operators when the model works in another thread.
_OTHER_THREADS = "layers run in other threads"
# These layers have a fused fast path, which they do not take under a TorchFunctionMode such as _FunctionWatcher. The
# unfused path would move a different number of bytes than a real call, so such modes are off while these layers run.
_FUSED_FORWARDS = (nn.MultiheadAttention.forward, nn.TransformerEncoderLayer.forward)


def _random_state() -> tuple[Any, ...]:
    """The state of Python's and NumPy's random generators, in a form that can be compared."""
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position


def _draws_random_numbers(operator: Any, arguments: dict[str, Any]) -> bool:
    """Whether this call of an operator draws random numbers."""
    if torch.Tag.nondeterministic_seeded not in getattr(operator, "tags", ()):
        return False
    # Fused attention has that tag for its dropout alone. torch leaves out a last argument that has its default, here 0.
    has_dropout = any(argument.name == "dropout_p" for argument in operator._schema.arguments)
    return not has_dropout or arguments.get("dropout_p", 0) > 0


@cache
def _returns_an_input(operator: Any) -> bool:
    """Whether an operator's result shares the memory of an argument, as a view's or an in-place operator's does."""
    return hasattr(operator, "_schema") and any(returned.alias_info for returned in operator._schema.returns)


class Tally(OperatorWatcher):
    """The running totals of one call. Use it through `tallying`, which also installs the hooks that it needs."""

    # An optimised layer of ours may have a method `plain_macs`, which gives the macs of the plain layer that it
    # replaces. If this is true, such a layer is counted by that method, and not by the operators that it runs.
    counts_as_plain = True

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.macs = 0
        # These two are parts of `macs`: those of attention operators, and those of the backward pass.
        self.attention_macs = 0
        self.backward_macs = 0
        # This counts the arithmetic that is not macs, such as that of activations and normalisation.
        self.elementwise_ops = 0
        # These bytes are read and written by operators that only move data, such as copies.
        self._moved_bytes = 0
        # These map the name of a layer or an operator to its "macs" and "bytes_moved". An operator also has "calls",
        # the number of times that it added to those.
        self.by_layer: dict[str, Counter[str]] = defaultdict(Counter)
        self.by_operator: dict[str, Counter[str]] = defaultdict(Counter)
        # The names of any work that may hold macs, and that has no formula.
        self.uncounted: set[str] = set()
        # Whether the model calls flex_attention without torch.compile, so that a real call computes every score.
        self.has_unfused_flex = False
        self.memory = LiveMemory()
        # The size of a video-language model's key-value cache, which the caller sets after the call.
        self.cache: Cache | None = None

        # A tensor is "fixed" if it depends on no input, as the weights and a table of positions do. A model may cache
        # such tensors, so the work of computing them is also added up apart. `fixed_macs` is that part of `macs`, and
        # `fixed_operations` is that part of the property `operations`. `_fixed` is the set of such tensors, which
        # starts with those that the module holds.
        self._fixed = MarkedTensors(stored_tensors_of(module))
        self.fixed_macs = 0
        self.fixed_operations = 0

        # Whether the model's Python code has read a random number, by which it may have chosen the layers to run.
        self.reads_random_numbers = False
        self._ran_random_operator = False

        self._thread = threading.get_ident()
        self.layer_names = {id(layer): name for name, layer in module.named_modules()}
        # The layers that are running, outermost first. Each has its name, and what to undo when it returns.
        self._layer_stack = [("", ExitStack())]
        # Autograd numbers its nodes in the order in which the forward pass makes them. Whenever the running layer
        # changes, this list gets a pair: the number that the next node will have, and that layer's name.
        self._layer_changes = [(0, "")]
        # Whether a layer is running whose macs a formula has given already.
        self._inside_formula = False
        # For each of torch's fused layers that is running, the macs that it had before this call.
        self._macs_on_entering: dict[str, int] = {}

    @property
    def current_layer(self) -> str:
        """The name of the innermost layer that is running. The whole model's name is ""."""
        return self._layer_stack[-1][0]

    def note_memory(self, name: str, arguments: dict[str, Any], run: partial[Any], result: Any) -> None:
        """Add what an operator has allocated to the live memory."""
        # When shapes alone are counted, a view of a real weight is a fake tensor with a new storage. A real run would
        # allocate nothing there, so views are told by the operator's schema, and not by their storage.
        if not _returns_an_input(run.func):
            self.memory.note(name, arguments, result, self._current_use())

    def note_randomness(self, name: str, arguments: dict[str, Any], run: partial[Any]) -> None:
        """Set `reads_random_numbers` if Python reads a tensor's value, as `.item()` does, after any random operator."""
        self._ran_random_operator |= _draws_random_numbers(run.func, arguments)
        # "_local_scalar_dense" is the operator behind `Tensor.item()`.
        self.reads_random_numbers |= self._ran_random_operator and name == "aten::_local_scalar_dense"

    def _current_use(self) -> MemoryUse:
        """Say what memory that is allocated now is for, and which layer it belongs to."""
        node = torch._C._current_autograd_node()
        # `node` is None in the forward pass. If a layer is running in the backward pass, activation checkpointing is
        # recomputing that layer's activations.
        if node is None or len(self._layer_stack) > 1:
            return MemoryUse("activations", self.current_layer)
        # In the backward pass, memory belongs to the layer whose forward pass made the running autograd node.
        change = bisect_right(self._layer_changes, node._sequence_nr(), key=itemgetter(0)) - 1
        _, layer = self._layer_changes[change]
        return MemoryUse("backward pass", layer)

    def _note_layer_change(self) -> None:
        if torch.is_grad_enabled():
            next_node = torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]
            self._layer_changes.append((next_node, self.current_layer))

    def note_uncounted(self, work: str) -> None:
        """Note work that cannot be counted, unless a layer's formula has covered it."""
        if not self._inside_formula:
            self.uncounted.add(work)

    def enter_layer(self, layer: nn.Module, args: Any) -> None:
        """Note that a layer starts. This is a forward pre-hook for every module in the process."""
        if threading.get_ident() != self._thread:
            # A dispatch mode sees only the thread that entered it, so this layer's operators will not be counted.
            if id(layer) in self.layer_names:
                self.uncounted.add(_OTHER_THREADS)
            return
        on_leaving = ExitStack()
        # A layer that is not registered in the model, as one in a plain list, counts as part of its caller.
        name = self.layer_names.get(id(layer), self.current_layer)
        self._layer_stack.append((name, on_leaving))
        self._note_layer_change()
        if getattr(type(layer), "forward", None) in _FUSED_FORWARDS:
            on_leaving.enter_context(torch._C.DisableTorchFunction())
            self._macs_on_entering[name] = self.by_layer[name]["macs"]

    def leave_layer(self, layer: nn.Module, args: Any, result: Any) -> None:
        """Note that a layer has ended. This is a forward hook for every module in the process."""
        if threading.get_ident() == self._thread:
            name, on_leaving = self._layer_stack.pop()
            if name in self._macs_on_entering:
                self._share_macs(name, layer, result)
            on_leaving.close()
            self._note_layer_change()

    def _share_macs(self, name: str, layer: nn.Module, result: Any) -> None:
        """Give the parts of a fused layer their macs. It uses their weights without calling them."""
        own_macs = self.by_layer[name]["macs"] - self._macs_on_entering.pop(name)
        # The result is None if the layer has raised an error.
        if own_macs and result is not None:
            for part, macs in macs_of_parts(layer, result, own_macs).items():
                self.by_layer[name]["macs"] -= macs
                self.by_layer[self.layer_names.get(id(part), name)]["macs"] += macs

    def forward_with_formula(self, layer_type: type[nn.Module], formula: Callable[..., int]) -> Callable[..., Any]:
        """Make a forward() for a class of layers, which counts the formula's macs in place of its operators'."""
        original = layer_type.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            if self._inside_formula or threading.get_ident() != self._thread:
                return original(*args, **kwargs)
            self.add(layer_type.__name__, macs=apply_formula(formula, layer_type.__name__, *args, **kwargs))
            self._inside_formula = True
            try:
                return original(*args, **kwargs)
            finally:
                self._inside_formula = False

        return forward

    def watch(self, name: str, arguments: dict[str, Any], run: partial[Any], /) -> Any:
        """Run and count one operator. If all its tensors are fixed, so are its result and its work.

        The base class calls this for each operator, with a `name` such as "aten::mm". `arguments` are keyed by
        their names. `run` is the operator (`run.func`) with its arguments bound, and calling it gives the result.
        """
        macs_before = self.macs
        operations_before = self.operations
        result = self._run_and_count(name, arguments, run)
        if self._fixed.contains_all(arguments):
            self._fixed.add(result)
            self.fixed_macs += self.macs - macs_before
            self.fixed_operations += self.operations - operations_before
        else:
            # An in-place operator may have written a value from the input into a tensor that was fixed until now.
            self._fixed.remove(result)
        return result

    @property
    def operations(self) -> int:
        """All the work so far as one number: macs, elementwise operations, and one for each 4-byte float moved."""
        return self.macs + self.elementwise_ops + self._moved_bytes // 4

    def _run_and_count(self, name: str, arguments: dict[str, Any], run: partial[Any]) -> Any:
        """Run an operator, and add it to the elementwise operations, the bytes moved or the macs."""
        result = run()
        self.note_memory(name, arguments, run, result)
        self.note_randomness(name, arguments, run)
        # A backward pass may repeat a compiled call outside its wrapper, so only the forward pass tells.
        if name == FLEX_ATTENTION and torch._C._current_autograd_node() is None:
            self.has_unfused_flex |= not arguments["is_compiled"]
        # Our Mamba layers have custom operators, which have no macs. ELEMENTWISE_OPERATORS holds a formula for each
        # one's elementwise operations.
        if name in ELEMENTWISE_OPERATORS:
            self.elementwise_ops += ELEMENTWISE_OPERATORS[name](arguments)
            return result
        # MOVEMENT_FORMULAS gives the bytes of the operators that only fill, copy or rearrange data.
        has_formula = name in MAC_FORMULAS or name in MOVEMENT_FORMULAS
        # Any operator that has no macs and does more than move data counts as elementwise, if it touches values.
        if not (has_formula or may_have_macs(name) or touches_no_values(name, run.func)):
            self.elementwise_ops += elementwise_ops(arguments, result)
        # The formulas do not hold for sparse or nested tensors.
        formula_applies = has_formula and all(map(is_dense, tensors_in(arguments)))
        if formula_applies and name in MOVEMENT_FORMULAS:
            self._record(name, bytes_moved=MOVEMENT_FORMULAS[name](arguments, result))
        elif not self._inside_formula:
            self._count_macs(name, arguments, run, result, formula_applies)
        return result

    def _count_macs(
        self, name: str, arguments: dict[str, Any], run: partial[Any], result: Any, formula_applies: bool
    ) -> None:
        """Add an operator's macs by the user's formula, or else by ours. With neither, note it if it may have macs."""
        if name in USER_OPERATOR_FORMULAS:
            self.add(name, macs=apply_formula(USER_OPERATOR_FORMULAS[name], name, *run.args, **run.keywords))
            return
        macs = MAC_FORMULAS[name](arguments, result) if formula_applies else None
        if macs is not None:
            self.add(name, macs=macs)
            # These formulas give the part of an operator's macs that is in attention's scores and weighted sums.
            if name in ATTENTION_FORMULAS:
                attention_macs = ATTENTION_FORMULAS[name](arguments, result)
                assert attention_macs is not None, "The formulas for attention cover all arguments."
                self.attention_macs += attention_macs
        elif may_have_macs(name):
            self.uncounted.add(name)

    def backward(self, loss: torch.Tensor, module: nn.Module) -> None:
        """Run and count the backward pass, and leave the parameters' gradients as they were."""
        forward_macs = self.macs
        # A formula for a layer, for a torch function or for a user's operator covers only the forward pass.
        for name in self.by_operator:
            if name not in MAC_FORMULAS and name not in MOVEMENT_FORMULAS:
                self.uncounted.add(f"backward of {name}")
        # torch.autograd.grad would leave the parameters alone, but reentrant checkpoints work only with backward().
        # So a hook takes each gradient away from the node that would store it in its parameter.
        hooks = {}
        for name, weight in module.named_parameters():
            if weight.requires_grad:
                layer, _, _ = name.rpartition(".")
                hooks[get_gradient_edge(weight).node] = partial(self.memory.note_gradient, layer, weight)
        with ExitStack() as registered:
            for node, hook in hooks.items():
                registered.enter_context(node.register_prehook(hook))
            loss.backward()
        self.backward_macs = self.macs - forward_macs

    def add(self, operator: str, *, macs: int) -> None:
        """Add macs for an operator in the current layer, unless a layer's formula has covered them."""
        if macs and not self._inside_formula:
            self._record(operator, macs=macs)

    def _record(self, operator: str, **amounts: int) -> None:
        self.macs += amounts.get("macs", 0)
        self._moved_bytes += amounts.get("bytes_moved", 0)
        self.by_layer[self.current_layer].update(amounts)
        self.by_operator[operator].update(amounts, calls=1)


@contextmanager
def tallying(module: nn.Module, make_tally: Callable[[nn.Module], TallyType]) -> Iterator[TallyType]:
    """Make a tally for the module, and count into it all that this thread runs in the `with` block."""
    tally = make_tally(module)
    formulas: dict[type[nn.Module], Callable[..., int]] = {}
    if tally.counts_as_plain:
        layer_types: set[Any] = {type(layer) for layer in module.modules()}
        for layer_type in layer_types:
            if hasattr(layer_type, "plain_macs"):
                formulas[layer_type] = layer_type.plain_macs
    # The formulas that the user has registered for classes of layers take precedence.
    formulas |= USER_MODULE_FORMULAS
    with ExitStack() as stack:
        # The hooks are global, because nn.TransformerEncoderLayer leaves its fused path if its layers have hooks.
        stack.enter_context(nn.modules.module.register_module_forward_pre_hook(tally.enter_layer))
        stack.enter_context(nn.modules.module.register_module_forward_hook(tally.leave_layer, always_call=True))
        # forward() is replaced on the class, which also catches a layer in a plain list and a direct call to forward().
        forwards = {
            layer_type: tally.forward_with_formula(layer_type, formula) for layer_type, formula in formulas.items()
        }
        stack.enter_context(replacing_forwards(forwards))
        stack.enter_context(noticing_other_threads(lambda: tally.note_uncounted(_OTHER_THREADS)))
        stack.enter_context(flex_attention_as_fused(has_true_values))
        # Compiled modules are run eagerly, because their fused kernels would not be seen.
        with uncompiled(), warnings.catch_warnings(action="ignore"), _FunctionWatcher(tally), tally:
            random_state_before = _random_state()
            yield tally
            tally.reads_random_numbers |= _random_state() != random_state_before
