"""Count a replay's syncs: the times that the host would wait for the GPU to finish the work queued so far.

They are those that `torch.cuda.set_sync_debug_mode` reports, and the model's own calls of `synchronize`. The numbers
here follow torch's CUDA kernels. `Placement` notices the copies between the devices, each of which is a sync unless it
is `non_blocking`. A tensor on the host never causes one by being read, and no tensor's shape does.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot
from torch.overrides import TorchFunctionMode

from framecost.bench.estimating.sites import Site
from framecost.bench.workload.call import MarkedTensors, tensors_in
from framecost.bench.workload.torch_patches import running_autograd_code_under

# The syncs of operators on the GPU that always have the same number.
_SYNCS = {
    # These return a value to Python. The first is behind `item`, `bool`, `int`, `float` and a tensor used as a size.
    "aten::_local_scalar_dense": 1,
    "aten::equal": 1,
    "aten::allclose": 1,
    # The host must know the size of these results before it can allocate them.
    "aten::nonzero": 1,
    "aten::masked_select": 1,
    "aten::_unique": 1,
    "aten::_unique2": 1,
    "aten::unique_dim": 1,
    "aten::unique_consecutive": 1,
    "aten::unique_dim_consecutive": 1,
    "aten::_to_sparse": 1,
    "aten::bincount": 2,
    "torchvision::nms": 1,
    # These read whether a factorisation has failed. `inv`, `solve` and `cholesky` call the first, but not their `_ex`.
    "aten::_linalg_check_errors": 1,
    "aten::_linalg_eigh": 1,
    "aten::_linalg_svd": 1,
    "aten::linalg_eig": 1,
    "aten::linalg_lstsq": 1,
    "aten::linalg_pinv": 1,
    "aten::linalg_matrix_exp": 1,
}
# These operators read the value of the named argument on the host, if it is a tensor.
_READ_ON_HOST = {
    "aten::masked_fill": "value",
    "aten::masked_fill_": "value",
    "aten::index_fill": "value",
    "aten::index_fill_": "value",
    "aten::normal": "std",
}
# These nodes of the backward pass read whether their input has a zero. They skip that whenever operators are watched.
_NODES_THAT_READ = ("ProdBackward0", "ProdBackward1", "CumprodBackward0")
_INDEXING = ("aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_")
_MASK_TYPES = (torch.bool, torch.uint8)

# These methods read all of a tensor's values, without an operator that shows it.
_READING_METHODS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__, Tensor.__format__)
# These functions read each tensor in a list that they are given.
_FROM_LISTS = (torch.tensor, torch.as_tensor, Tensor.new_tensor)
_QUANTILES = (torch.quantile, torch.nanquantile, Tensor.quantile, Tensor.nanquantile)


class SyncCounter(TorchFunctionMode):
    """Adds to `syncs`, by site. Enter `applied`, and show every operator on the GPU to `note_operator`."""

    def __init__(
        self, syncs: Counter[Site], site_of: Callable[[str], Site], is_on_host: Callable[[Tensor], bool]
    ) -> None:
        self.syncs = syncs
        self._site_of = site_of
        self._is_on_host = is_on_host
        # This is set while a function runs whose syncs have been counted as a whole.
        self._is_paused = False
        # The indices at which the forward pass has assigned a number from the host.
        self._assigned_a_number = MarkedTensors()
        # The sequence numbers of those _NODES_THAT_READ that have been counted.
        self._counted_nodes: set[int] = set()

    def note(self, operator: str, syncs: int = 1) -> None:
        if syncs and not self._is_paused:
            self.syncs[self._site_of(operator)] += syncs

    def _count_on_gpu(self, value: Any) -> int:
        return sum(not self._is_on_host(tensor) for tensor in tensors_in(value))

    def _assigns_from_host(self, values: Tensor, indices: list[Tensor]) -> bool:
        if self._is_on_host(values):
            self._assigned_a_number.add(indices)
            return True
        # The backward pass assigns a zero at the same indices, and makes it on the device where the number was.
        is_backward = torch._C._current_autograd_node() is not None
        return is_backward and values.dim() == 0 and self._assigned_a_number.contains_all(indices)

    def _indexing_syncs(self, arguments: dict[str, Any]) -> int:
        indices = tensors_in(arguments["indices"])
        # A mask on the GPU is turned into positions, whose number the host must know. One on the host is no sync.
        gpu_masks = self._count_on_gpu([index for index in indices if index.dtype in _MASK_TYPES])
        # Positions on the host, as from a list, are copied to the GPU.
        copies = sum(self._is_on_host(index) for index in indices if index.dtype not in _MASK_TYPES)
        if "values" in arguments and self._assigns_from_host(arguments["values"], indices):
            # torch runs `x[mask] = number` as masked_fill. In any other assignment, it copies the number to the GPU.
            is_masked_fill = gpu_masks == len(indices) == 1 and not arguments.get("accumulate")
            return 0 if is_masked_fill else gpu_masks + copies + 1
        return gpu_masks + copies

    def _operator_syncs(self, name: str, arguments: dict[str, Any]) -> int:
        if name in _INDEXING:
            return self._indexing_syncs(arguments)
        if name in _READ_ON_HOST:
            return self._count_on_gpu(arguments.get(_READ_ON_HOST[name]))
        if name == "aten::repeat_interleave":
            # It reads the total of the repeats, and whether any is negative.
            return 2 if arguments.get("output_size") is None else 0
        if name == "aten::histc":
            # Without a range, it reads the smallest and the largest value.
            return 2 if arguments.get("min", 0) == arguments.get("max", 0) else 0
        return _SYNCS.get(name, 0)

    def note_operator(self, name: str, arguments: dict[str, Any]) -> None:
        """Count the syncs of an operator that runs on the GPU."""
        self.note("item" if name == "aten::_local_scalar_dense" else name, self._operator_syncs(name, arguments))
        node = torch._C._current_autograd_node()
        if node is not None and node.name() in _NODES_THAT_READ and node._sequence_nr() not in self._counted_nodes:
            self._counted_nodes.add(node._sequence_nr())
            self.note(node.name())

    def _function_syncs(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> int | None:
        """The syncs of a whole function whose operators on the CPU would give a wrong number. Any other has None."""
        if func in _READING_METHODS:
            return self._count_on_gpu(args[0])
        # The next two check their arguments' values on the CPU, but not on CUDA.
        if func is one_hot:
            classes = args[1] if len(args) > 1 else kwargs.get("num_classes", -1)
            return self._count_on_gpu((args, kwargs)) if isinstance(classes, Tensor) or classes == -1 else 0
        return 0 if func in _QUANTILES else None

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if kwargs is None:
            kwargs = {}
        if func in _FROM_LISTS:
            self.note(func.__name__, self._count_on_gpu([arg for arg in args if isinstance(arg, list | tuple)]))
        syncs = self._function_syncs(func, args, kwargs)
        if syncs is None:
            return func(*args, **kwargs)
        self.note(func.__name__.strip("_"), syncs)
        self._is_paused = True
        try:
            return func(*args, **kwargs)
        finally:
            self._is_paused = False

    @contextmanager
    def applied(self) -> Iterator[None]:
        with self, running_autograd_code_under(self):
            yield
