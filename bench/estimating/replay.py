"""Run a case on fake tensors under CUDA's rules, and keep its peak memory and the kernels that it would launch."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from framecost.bench.counting.dispatch import shapes_only
from framecost.bench.counting.formulas import bytes_written, may_multiply, touches_nothing
from framecost.bench.counting.memory import LiveMemory, Use
from framecost.bench.counting.tally import FORMULAS, Tally, tallying
from framecost.bench.estimating.cuda_rules import CudaRules
from framecost.bench.estimating.latency import RECURRENT_STEP, Kernel, kernel_of
from framecost.bench.records.case import Case
from framecost.bench.workload.build import Workload, build_shapes
from framecost.bench.workload.call import Call, loss_of, tensors_in
from framecost.bench.workload.holdings import restoring_state
from framecost.models.modes import set_training
from framecost.models.outside.video_language import VideoLanguage

_CUDA_BLOCK_BYTES = 512
# How often an optimiser's step reads or writes a tensor of each parameter's size, and its kernels.
_OPTIMISER_PASSES = {"sgd": (8, 3), "adamw": (20, 8)}


@dataclass
class Replay:
    """What a call would allocate and launch on CUDA."""

    peak: Counter[Use] = field(default_factory=Counter)
    # cuDNN may take this much beside the peak, to copy a convolution's tensors into its own layout.
    workspace_bytes: int = 0
    # Gradients that are not there yet at the peak. They would be if they were accumulated over steps.
    later_gradient_bytes: int = 0
    kernels: Counter[Kernel] = field(default_factory=Counter)
    # Work whose time cannot be estimated.
    unknown: set[str] = field(default_factory=set)
    flash_mattered: bool = False
    draws_numbers: bool = False
    # What a replay costs here: its operators, and the inputs that had to be real.
    operators: int = 0
    real_bytes: int = 0
    # For a video-language model: the share of its context that is taken, and the kernels of each new token.
    context_share: float = 0
    token_kernels: Counter[Kernel] = field(default_factory=Counter)

    def bytes_of(self, *kinds: str) -> int:
        return sum(size for use, size in self.peak.items() if use.kind in kinds)


class _Launches(Tally):
    """A tally that also notes each operator's kernel, and that allocates as CUDA does."""

    counts_as_plain = False

    def __init__(self, module: nn.Module, replay: Replay, *, tf32: bool) -> None:
        super().__init__(module)
        self.memory = LiveMemory(lambda *_: 0, _CUDA_BLOCK_BYTES)
        self._replay, self._tf32, self.kernels = replay, tf32, replay.kernels

    def watch(self, name: str, given: dict[str, Any], run: partial[Any]) -> Any:
        result, replay = run(), self._replay
        replay.operators += 1
        self.note_memory(name, given, run, result)
        self.note_randomness(name, run)
        if touches_nothing(name, run.func) or not tensors_in(result):
            return result
        macs = FORMULAS[name](given, result) if name in FORMULAS else None if may_multiply(name) else 0
        if macs is None:
            replay.unknown.add(name)
        kernel = kernel_of(name, given, result, macs or 0, tf32=self._tf32)
        self.kernels[kernel] += 1
        if "groups" in given and "depthwise" not in kernel.kind:
            replay.workspace_bytes = max(replay.workspace_bytes, kernel.bytes)
        return result


def _held(workload: Workload) -> Counter[Use]:
    held, seen = Counter[Use](), set[int]()
    for name, layer in workload.module.named_modules():
        # A weight that two layers share is there once.
        own = [weight for weight in layer.parameters(recurse=False) if id(weight) not in seen]
        seen.update(map(id, own))
        held[Use("weights", name)] = bytes_written(own)
    held[Use("weights")] += workload.held_bytes(inputs=False) - held.total()
    return held


def _generate(module: VideoLanguage, call: Call, tokens: int, tally: _Launches, replay: Replay) -> None:
    """Replay the prompt and one step. The other steps differ only in the length of the cache that they read."""
    steps = module.generating(**call.kwargs)
    growth = next(steps).growth_bytes(tokens)
    prompt_peak = tally.memory.peak()
    tally.memory.forget_peak()
    tally.kernels = replay.token_kernels
    next(steps)
    replay.peak = max(prompt_peak, tally.memory.peak() + Counter({Use("activations"): growth}), key=Counter.total)
    # A step copies the cache to extend it, and attention reads it. On average it has half of its growth.
    replay.token_kernels[Kernel("elementwise", 0, 3 * growth // 2)] += 1


def replay_call(call: Call, case: Case, *, has_flash: bool = True) -> Replay:
    """Replay a call in the case's mode. Its peak leaves out the weights."""
    module, train = call.module, case.mode == "train"
    rules, replay = CudaRules(has_flash=has_flash), Replay()
    launches = partial(_Launches, replay=replay, tf32=case.dtype == "tf32")
    with rules.applied(), restoring_state(module, restore_values=False), shapes_only(module, "cpu") as mode:
        # A prompt's values say where the video's tokens go.
        faked = call if isinstance(module, VideoLanguage) else call.mapped(mode.fake)
        set_training(module, train)
        with mode, torch.set_grad_enabled(train), tallying(module, launches) as tally:
            if isinstance(module, VideoLanguage) and case.new_tokens:
                _generate(module, call, case.new_tokens, tally, replay)
            elif train:
                tally.backward(loss_of(faked()), module)
            else:
                faked()
    replay.peak = replay.peak or tally.memory.peak(case.optimizer, updates_all_at_once=True)
    replay.peak[Use("inputs", "(inputs)")] = bytes_written(call.tensors())
    if train:
        replay.later_gradient_bytes = tally.memory.trained_bytes - replay.bytes_of("gradients")
        passes, kernels = _OPTIMISER_PASSES[case.optimizer]
        replay.kernels[Kernel("elementwise", 0, passes * tally.memory.trained_bytes // kernels)] += kernels
    if isinstance(module, VideoLanguage):
        replay.context_share = module.context_share(call.kwargs, case.new_tokens or 0)
    else:
        replay.unknown |= {work for work in tally.uncounted if "::" not in work}
    for size, steps in rules.recurrent_steps.items():
        # A product and its gates, and in training their gradients.
        replay.kernels[Kernel(RECURRENT_STEP, 0, size // 2)] += steps * (4 if train else 2)
    replay.draws_numbers, replay.flash_mattered = tally.draws_numbers, rules.flash_mattered
    replay.real_bytes = bytes_written([tensor for tensor in call.tensors() if not tensor.is_meta])
    return replay


def on_the_cpu(case: Case) -> Case:
    """The case that is built for a replay. TF32 changes no tensor, and the CPU would refuse it."""
    return case.but(device="cpu", dtype="float32" if case.dtype == "tf32" else case.dtype, video=None, new_tokens=None)


def replay_case(case: Case, *, has_flash: bool = True) -> Replay:
    workload = build_shapes(on_the_cpu(case))
    replay = replay_call(workload.call(), case, has_flash=has_flash)
    replay.peak += _held(workload)
    return replay
