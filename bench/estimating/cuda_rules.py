"""Make torch choose, for fake tensors on the CPU, the operators and the types that it would choose on CUDA.

Fake tensors cannot simply claim to be on CUDA: attention then asks the GPU what it supports, and autograd asks for
CUDA streams. So the few operators that allocate differently on CUDA are replaced in torch's dispatcher.

A fake tensor has a shape and a dtype, but no values. An operator is written as "name" or as "name.overload".
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.library import _scoped_library
from torch.nn.attention import SDPBackend
from torch.nn.functional import linear

from framecost.bench.estimating.cuda_attention import Attention
from framecost.bench.estimating.cuda_autocast import autocast_kernels
from framecost.bench.estimating.cuda_device import CudaDevice
from framecost.bench.estimating.cuda_fast_path import FastPath
from framecost.bench.estimating.real_values import run_recurrent, with_true_values
from framecost.bench.workload.torch_patches import cuda_autocast_on_cpu, replacing_fast_path

aten = torch.ops.aten
# An operator's replacement is registered under each of these. The last holds the code that splits an operator into
# simpler ones, which our counting of operators runs directly under inference_mode.
_DISPATCH_KEYS = ("CPU", "AutogradCPU", "CompositeImplicitAutograd")


def _softmax(tensor: Tensor, axis: int, dtype: torch.dtype | None = None) -> Any:
    """Run softmax as CUDA does. Its kernel can read float16 and write float32, with no copy between."""
    widens = (tensor.dtype, dtype) == (torch.float16, torch.float32)
    return aten._softmax(tensor if widens or dtype is None else tensor.to(dtype), axis, widens)


def _dropout(tensor: Tensor, probability: float, train: bool) -> Tensor:
    """Run dropout as CUDA does. For the backward pass, CUDA keeps a mask of bytes, and the CPU one of floats."""
    dropped: Tensor = aten.native_dropout(tensor, probability, train=True)[0] if train and probability else tensor
    return dropped


class CudaRules:
    """CUDA's choice of operators and dtypes, on a GPU that has flash attention or on an older one that has not."""

    def __init__(self, *, has_flash: bool = True) -> None:
        self.has_flash = has_flash
        # This answers the model's questions about its GPU, and notes whether it asked for the compute capability.
        self.device = CudaDevice(is_ampere_or_later=has_flash)
        self._attention_differs_before_ampere = False
        # This maps the bytes of a recurrent layer's hidden-to-hidden weight to the number of time steps that read such
        # a weight. The caller estimates the time of those steps from it.
        self.recurrent_steps: Counter[int] = Counter()

    @property
    def flash_mattered(self) -> bool:
        """Whether the model would run differently on GPUs with and without flash attention, which came with Ampere."""
        return self._attention_differs_before_ampere or self.device.capability_was_read

    def _recurrent(self, sequence: Tensor, state: Any, weights: list[Tensor], *settings: Any) -> tuple[Tensor, ...]:
        """Stand in for cuDNN's recurrent layers, which take a whole sequence at once.

        torch's CPU code may instead loop over the sequence's steps. Only the tensors' shapes, their allocations and the
        macs are right here, and not the values.
        """
        has_biases, layers, _dropout_probability, _train, is_bidirectional, batch_first = settings
        # An LSTM has a hidden state and a cell state. The other layers have only a hidden state.
        states = state if isinstance(state, list | tuple) else [state]
        hidden_size = states[-1].shape[-1]
        # This is less than the hidden size if an LSTM projects its output.
        output_size = states[0].shape[-1]
        directions = 2 if is_bidirectional else 1
        weights_per_direction = len(weights) // (layers * directions)
        for layer in range(layers):
            outputs = []
            for direction in range(directions):
                start = (layer * directions + direction) * weights_per_direction
                # The rest are the two biases, if there are any, and then the weight of any projection.
                input_weight, state_weight, *rest = weights[start : start + weights_per_direction]
                gates = linear(sequence, input_weight, rest[0] if has_biases else None)
                # A slice of the gates stands in for the hidden states of all steps, since it has their shape.
                gates = gates + linear(gates[..., :output_size], state_weight, rest[1] if has_biases else None)
                output = gates.sigmoid_()[..., :hidden_size].tanh()
                outputs.append(output if output_size == hidden_size else linear(output, rest[-1]))
                steps = sequence.shape[1 if batch_first else 0]
                self.recurrent_steps[state_weight.numel() * gates.element_size()] += steps
            sequence = torch.cat(outputs, -1) if is_bidirectional else outputs[0]
        # The final states have the shapes of the initial ones. Adding the output's mean makes them depend on every
        # layer, so that a backward pass from a final state reaches every layer.
        final_states = [initial.to(sequence.dtype) + sequence.mean() for initial in states]
        return sequence, *final_states

    def _choose_kernel(self, attention: Attention) -> SDPBackend:
        """Choose the GPU's kernel for one attention call's arguments, and note if an older GPU would differ."""
        self._attention_differs_before_ampere |= attention.differs_before_ampere()
        return attention.kernel(is_ampere_or_later=self.has_flash)

    def _attention(self, *args: Any, **kwargs: Any) -> Tensor:
        """Run scaled_dot_product_attention as CUDA does."""
        given = Attention(*args, **kwargs)
        batched = given.with_batch_axis()
        output = batched.run(self._choose_kernel(batched))
        return output if batched is given else output.squeeze(0)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Apply the rules in a `with` block. They affect every thread, so use them only in a worker process."""
        replacements: dict[str, Callable[..., Any]] = {
            "dropout": _dropout,
            "softmax.int": _softmax,
            "scaled_dot_product_attention": self._attention,
        }
        for layer in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
            replacements[f"{layer}.input"] = with_true_values(self._recurrent, partial(run_recurrent, layer))
        # Warnings are ignored because torch gives one for each kernel that is replaced.
        with (
            warnings.catch_warnings(action="ignore"),
            _scoped_library("aten", "IMPL") as library,
            # This makes a model's own `torch.autocast("cuda")` act on the CPU.
            cuda_autocast_on_cpu(),
            # On their "fast path", torch's transformer layers run as one operator, which hides the tensors inside it.
            replacing_fast_path(FastPath(self._choose_kernel, self.device.wait).functions()),
        ):
            # These make the CPU's autocast convert the operators that CUDA's converts, to the same types.
            for name, kernel in autocast_kernels().items():
                library.impl(name, kernel, "AutocastCPU")
            for name, kernel in replacements.items():
                for dispatch_key in _DISPATCH_KEYS:
                    library.impl(name, kernel, dispatch_key)
            # The model's code is told that its tensors are on a GPU.
            with self.device.pretended():
                yield
