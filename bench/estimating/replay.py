"""Replay a case: run it on fake tensors, and keep its peak memory and the kernels that it would launch on CUDA.

Fake tensors have shapes but no values, so a replay computes nothing, and needs no GPU. A model that reads values can be
replayed on real tensors instead. A replay "by site" also counts the syncs, and notes the lines behind each cost.

A `Kernel` is one launch on the GPU, given as its kind, its macs and the bytes that it reads and writes. A `MemoryUse`
is a kind of memory, such as "weights", with a layer's name. A `Tally` sees every operator of a call, and keeps running
totals. `CudaRules` makes torch choose on the CPU the operators and dtypes that it would choose on CUDA.
"""

import math
from collections import Counter
from collections.abc import Hashable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from framecost.bench.counting.dispatch import LARGEST_CONSTANT_BYTES, ShapesOnly, shapes_only
from framecost.bench.counting.flex_attention import FLEX_ATTENTION
from framecost.bench.counting.formulas import bytes_read, bytes_written, may_have_macs, touches_no_values
from framecost.bench.counting.memory import LiveMemory, MemoryUse
from framecost.bench.counting.quantised import QUANTISED_PRODUCTS, cuda_scratch
from framecost.bench.counting.tally import MAC_FORMULAS, Tally, tallying
from framecost.bench.estimating.cuda_device import CudaDevice
from framecost.bench.estimating.cuda_globals import globals_recomputed
from framecost.bench.estimating.cuda_rules import CudaRules
from framecost.bench.estimating.latency import RECURRENT_STEP, Kernel, kernel_of
from framecost.bench.estimating.model_state import ModelState, NoEstimate
from framecost.bench.estimating.placement import MADE_ON_GPU, FactoryWatcher, Placement, Transfer
from framecost.bench.estimating.real_values import RealValues
from framecost.bench.estimating.repeated_layers import RepeatedLayers
from framecost.bench.estimating.sites import Site, SiteFinder
from framecost.bench.estimating.syncs import SyncCounter
from framecost.bench.records.case import Case
from framecost.bench.workload.build import Workload, build, build_shapes, drawing_weights_quickly
from framecost.bench.workload.call import Call, MarkedTensors, loss_of, storages_in, tensors_in
from framecost.bench.workload.global_caches import SavedGlobals
from framecost.bench.workload.holdings import restoring_state, tensors_of
from framecost.bench.workload.layout_copies import leaves_out_copies, skip_copies
from framecost.bench.workload.stored_weights import bitsandbytes_layers, stored_parts
from framecost.models.modes import set_training
from framecost.models.outside.quantised_config import why_size_is_unknown
from framecost.models.outside.video_language import VideoLanguage
from framecost.models.registry import lookup

# CUDA's caching allocator rounds each tensor up to a multiple of this size.
_CUDA_BLOCK_BYTES = 512
# The data sheets' rates do not hold for quantised kernels, so this stands among the work of unknown cost.
_QUANTISED_WORK = "products with quantised weights"
_UNKNOWN_BLOCKS = "a block mask that forward computes from its input or its buffers"
# The host's memory and its link to the GPU are about 40 times slower than the GPU's memory, and have no cost in the
# estimate of time. They are negligible below these bytes, which take a millisecond, or this share of the GPU's bytes.
_NEGLIGIBLE_HOST_BYTES = 25e6
_NEGLIGIBLE_HOST_SHARE = 0.005
_STATE = MemoryUse("state", "(state)")


class _OptimiserStep(NamedTuple):
    """The work of an optimiser's update: its passes over memory, and the number of kernels that make those passes.

    A pass reads or writes as many bytes as the trained parameters have.
    """

    passes: int
    kernels: int


_OPTIMISER_STEPS = {"sgd": _OptimiserStep(passes=8, kernels=3), "adamw": _OptimiserStep(passes=20, kernels=8)}


class ReplayOptions(NamedTuple):
    """How to replay."""

    # Whether the GPU has flash attention.
    has_flash: bool = True
    # The replay is stopped if it runs more operators than this.
    most_operators: float = math.inf
    # This notes the syncs and the sites.
    by_site: bool = False
    # This computes values, for a model that reads them.
    on_values: bool = False
    # Only memory is wanted, so the kernels are incomplete, and layers that cannot raise the peak may be skipped.
    peak_only: bool = False
    # This replays further calls of a model that counts its calls, even if its first call keeps nothing.
    may_start_late: bool = True
    # A constant of this size or more, such as a mask, is not computed.
    largest_constant_bytes: float = LARGEST_CONSTANT_BYTES


_DEFAULT_OPTIONS = ReplayOptions()


class ReplayTooLongError(Exception):
    """A replay was stopped, as it had run the most operators that it was allowed."""


@dataclass
class Replay:
    """What a call would allocate and launch on CUDA."""

    # The bytes that are allocated at the peak, by what they are for.
    peak: Counter[MemoryUse] = field(default_factory=Counter)
    # cuDNN may take this much beside the peak, to copy a convolution's tensors into its own layout.
    workspace_bytes: int = 0
    # The bytes of gradients that are allocated only after the peak. If gradients were accumulated over several steps,
    # these would be alive at the peak too.
    later_gradient_bytes: int = 0
    # The bytes that the call's own tensors take after each operator.
    live_bytes: list[int] = field(default_factory=list)
    # How often each kernel is launched.
    kernels: Counter[Kernel] = field(default_factory=Counter)
    # In a replay by site: the syncs and the kernels of each site. The uses in `peak` then have their sites too.
    syncs: Counter[Site] = field(default_factory=Counter)
    kernels_by_site: Counter[Site] = field(default_factory=Counter)
    # If the replay had to run on real values, this describes the error that it met on shapes.
    values_needed_at: str | None = None
    # The copies between the host and the GPU, and the bytes that operators write in the host's memory.
    transfers: list[Transfer] = field(default_factory=list)
    host_bytes: int = 0
    # By how much `Workload.held_bytes` overstates what the layers' plain attributes take on the GPU.
    excess_attribute_bytes: int = 0
    # The bytes that the call has left allocated, apart from gradients. They may be anywhere, as in a global cache.
    left_bytes: int = 0
    # Whether the model holds tensors besides its parameters and buffers, and whether any call has added to them.
    has_state: bool = False
    state_grew: bool = False
    # The names of any work whose time cannot be estimated.
    unknown: set[str] = field(default_factory=set)
    # Why the weights in the peak are not those of the model's checkpoint, if they are not.
    size_doubt: str | None = None
    # Whether a GPU without flash attention would run other operators than one with it.
    flash_mattered: bool = False
    # Whether the model's Python code read a random number, by which it may have chosen the layers to run.
    reads_random_numbers: bool = False
    # What the replay itself cost on this machine: the operators that it ran, and the bytes of inputs that were real.
    operators: int = 0
    real_bytes: int = 0
    # For a video-language model: the share of its context window that it uses, and the kernels of each new token.
    context_share: float = 0
    token_kernels: Counter[Kernel] = field(default_factory=Counter)

    def bytes_of(self, *kinds: str) -> int:
        """The bytes at the peak that are for these kinds of use, such as "weights"."""
        return sum(size for use, size in self.peak.items() if use.kind in kinds)


class _KernelTally(Tally):
    """A tally that also notes each operator's kernel, and that allocates as CUDA does."""

    # By default, a tally gives an optimised layer of ours the macs of the plain layer that it replaces. A replay needs
    # the operators that really run, so that default is switched off.
    counts_as_plain = False

    def __init__(
        self, module: nn.Module, replay: Replay, *, tf32: bool, placement: Placement, options: ReplayOptions
    ) -> None:
        super().__init__(module)
        # Scratch space is memory that an operator needs only while it runs. The default formula for it describes the
        # CPU, so it is replaced. cuDNN's scratch space goes into `workspace_bytes`, apart from the peak.
        self.memory = LiveMemory(scratch=cuda_scratch, block_bytes=_CUDA_BLOCK_BYTES)
        self._replay = replay
        self._tf32 = tf32
        self._placement = placement
        # Kernels are counted here. When text is generated, this is pointed at `replay.token_kernels` after the prompt.
        self.kernels = replay.kernels
        self._options = options
        self._sites = SiteFinder(_replay_once, lambda: self.current_layer)
        # In a replay by site, this is the site of the operator that has just run.
        self._site: Site | None = None
        self.kernels_by_site = replay.kernels_by_site
        self.sync_counter = SyncCounter(replay.syncs, self._sites.site_of, placement.is_on_host)

    def _current_use(self) -> MemoryUse:
        use = super()._current_use()
        return use if self._site is None else use._replace(site=self._site)

    def watch(self, name: str, arguments: dict[str, Any], run: partial[Any], /) -> Any:
        """Run one operator, and note its memory and the kernel that it would launch. This is called for each one."""
        result = run()
        self._replay.operators += 1
        if self._replay.operators > self._options.most_operators:
            raise ReplayTooLongError
        self.note_randomness(name, arguments, run)
        is_on_host = self._placement.place(name, arguments, result)
        if self._options.by_site and not is_on_host:
            self._site = self._sites.site_of(name)
            self.sync_counter.note_operator(name, arguments)
        if not is_on_host:
            MADE_ON_GPU.add([tensor for tensor in tensors_in(result) if type(tensor) is torch.Tensor])
            self.note_memory(name, arguments, run, result)
        self._replay.live_bytes.append(self.memory.live_bytes)
        # Only convolutions have an argument named "groups". Their kernels decide cuDNN's workspace.
        is_convolution = "groups" in arguments
        needs_kernel = is_convolution or not self._options.peak_only
        if not needs_kernel or touches_no_values(name, run.func) or not tensors_in(result):
            return result
        if name in QUANTISED_PRODUCTS:
            self._replay.unknown.add(_QUANTISED_WORK)
        if is_on_host:
            self._replay.host_bytes += bytes_written(result)
            return result
        if name in MAC_FORMULAS:
            macs = MAC_FORMULAS[name](arguments, result)
        elif may_have_macs(name):
            macs = None
        else:
            macs = 0
        if macs is None:
            # A call with any unknown work gets no estimate of its time, so this kernel's macs are never used.
            self._replay.unknown.add(_UNKNOWN_BLOCKS if name.startswith(FLEX_ATTENTION) else name)
            macs = 0
        kernel = kernel_of(name, arguments, result, macs, tf32=self._tf32)
        self.kernels[kernel] += 1
        if self._site is not None:
            self.kernels_by_site[self._site] += 1
        if is_convolution and "depthwise" not in kernel.kind:
            # cuDNN's workspace is taken to be one copy of the largest convolution's tensors. The copy of an expanded
            # input has its full size, though the kernel's bytes count each of its values once.
            expanded_bytes = bytes_written(arguments.get("input")) - bytes_read(arguments.get("input"))
            self._replay.workspace_bytes = max(self._replay.workspace_bytes, kernel.bytes + expanded_bytes)
        return result


def _weight_bytes(workload: Workload) -> Counter[MemoryUse]:
    """The bytes that the model holds, by layer."""
    by_layer: Counter[MemoryUse] = Counter()
    seen_ids: set[int] = set()
    for name, layer in workload.module.named_modules():
        # A weight that two layers share counts only for the first.
        weights = [weight for weight in layer.parameters(recurse=False) if id(weight) not in seen_ids]
        seen_ids.update(map(id, weights))
        by_layer[MemoryUse("weights", name)] = bytes_written(stored_parts(weights))
    # A tensor that is not a parameter, such as a buffer, is counted for the model as a whole, with no layer's name.
    by_layer[MemoryUse("weights")] += workload.held_bytes(inputs=False) - by_layer.total()
    return by_layer


def _replay_generation(module: VideoLanguage, call: Call, tokens: int, tally: _KernelTally, replay: Replay) -> None:
    """Replay the prompt and one step of generating `tokens` new tokens.

    The other steps differ only in the length of the key-value cache that they read, so they are derived from that one.
    """
    # This generator runs the prompt, and then one token at a time. It yields the size of the cache after each.
    steps = module.generating(**call.kwargs)
    # The first step runs the prompt. `cache_growth` is the bytes that `tokens` more tokens would add to the cache.
    cache_growth = next(steps).growth_bytes(tokens)
    prompt_peak = tally.memory.peak()

    tally.memory.forget_peak()
    tally.kernels = replay.token_kernels
    # The syncs and the sites are those of the prompt alone.
    tally.kernels_by_site = Counter()
    tally.sync_counter.syncs = Counter()
    next(steps)
    last_step_peak = tally.memory.peak() + Counter({MemoryUse("activations"): cache_growth})
    replay.peak = max(prompt_peak, last_step_peak, key=Counter.total)
    # A step passes over the cache three times: it reads and writes the cache to extend it, and attention reads it.
    # At the average step, the cache is larger than at the first by half of its growth.
    replay.token_kernels[Kernel("elementwise", 0, 3 * cache_growth // 2)] += 1


def _note_work_on_host(replay: Replay) -> None:
    """Name the work on the host among that of unknown time, unless it is negligible."""
    slow_bytes = replay.host_bytes + sum(transfer.bytes for transfer in replay.transfers)
    gpu_bytes = sum(kernel.bytes * launches for kernel, launches in replay.kernels.items())
    if slow_bytes > max(_NEGLIGIBLE_HOST_BYTES, _NEGLIGIBLE_HOST_SHARE * gpu_bytes):
        replay.unknown.add("the tensors that it keeps on the host")


def _replay_once(
    call: Call, case: Case, rules: CudaRules, mode: ShapesOnly | RealValues, state: ModelState, options: ReplayOptions
) -> Replay:
    """Replay the next call of a module that is ready to run in `mode`. The peak includes what earlier calls kept."""
    module = call.module
    train = case.mode == "train"
    replay = Replay()
    placement = state.placement
    placement.transfers = replay.transfers
    rules.recurrent_steps.clear()
    make_tally = partial(_KernelTally, replay=replay, tf32=case.dtype == "tf32", placement=placement, options=options)
    if isinstance(mode, RealValues):
        next_call = call.on_copies()
    else:
        # A video-language model reads its prompt to find where the video's tokens go, so its inputs stay real.
        next_call = call if isinstance(module, VideoLanguage) else call.mapped(mode.fake)
    # A video-language model is replayed for one call only, so its layers are not wrapped twice.
    skips_repeats = isinstance(module, VideoLanguage) and options.peak_only
    with (
        mode,
        torch.set_grad_enabled(train),
        placement.applied(),
        tallying(module, make_tally) as tally,
        tally.sync_counter.applied() if options.by_site else nullcontext(),
        RepeatedLayers(tally.memory).skipping_in(module) if skips_repeats else nullcontext(),
    ):
        if options.by_site:
            placement.note_sync = tally.sync_counter.note
            rules.device.note_sync = tally.sync_counter.note
        tally.memory.hold(state.hand_over_kept(), _STATE)
        if isinstance(module, VideoLanguage) and case.new_tokens:
            _replay_generation(module, call, case.new_tokens, tally, replay)
        elif train:
            tally.backward(loss_of(next_call()), module)
        else:
            next_call()
    replay.left_bytes = tally.memory.live_bytes - tally.memory.trained_bytes
    # A replay of generation has set its own peak.
    if not replay.peak:
        replay.peak = tally.memory.peak(case.optimizer, updates_all_at_once=True)
    replay.peak[MemoryUse("inputs", "(inputs)")] = bytes_written(call.tensors())
    if train:
        replay.later_gradient_bytes = tally.memory.trained_bytes - replay.bytes_of("gradients")
        update = _OPTIMISER_STEPS[case.optimizer]
        bytes_per_kernel = update.passes * tally.memory.trained_bytes // update.kernels
        replay.kernels[Kernel("elementwise", 0, bytes_per_kernel)] += update.kernels
    if isinstance(module, VideoLanguage):
        new_tokens = 0 if case.new_tokens is None else case.new_tokens
        replay.context_share = module.context_share(call.kwargs, new_tokens)
    else:
        # `uncounted` names the work whose macs are unknown. The operators in it, whose names hold "::", are dealt with
        # by `_KernelTally.watch`. What is left to add is work outside torch or in other threads.
        replay.unknown |= {work for work in tally.uncounted if "::" not in work}
    # On the CPU, some of bitsandbytes' layers run plain products in the place of their kernels.
    if bitsandbytes_layers(module):
        replay.unknown.add(_QUANTISED_WORK)
    for weight_bytes, steps in rules.recurrent_steps.items():
        # A recurrent layer's step launches one kernel for its product and one for its gates. It reads the weight once,
        # so each kernel is given half of those bytes. Training launches two more kernels, for their gradients.
        replay.kernels[Kernel(RECURRENT_STEP, 0, weight_bytes // 2)] += steps * (4 if train else 2)
    replay.reads_random_numbers = tally.reads_random_numbers
    replay.flash_mattered = rules.flash_mattered
    replay.real_bytes = sum(
        storage.nbytes() for storage in storages_in(call.tensors()) if storage.device.type != "meta"
    )
    replay.peak += Counter({_STATE: state.built_bytes()})
    replay.excess_attribute_bytes = state.excess_attribute_bytes()
    _note_work_on_host(replay)
    return replay


def _replay_until_steady(
    call: Call, case: Case, rules: CudaRules, placement: Placement, options: ReplayOptions
) -> Replay:
    """Replay calls until the model's state has its full size. Give the last call's kernels, and the highest peak."""
    module = call.module
    meta_weights = [tensor for tensor in tensors_of(module) if tensor.is_meta]
    with (
        restoring_state(module, restore_values=options.on_values),
        nullcontext(RealValues())
        if options.on_values
        else shapes_only(module, "cpu", options.largest_constant_bytes) as mode,
    ):
        set_training(module, case.mode == "train")
        state = ModelState(call, placement, meta_weights, may_start_late=options.may_start_late)
        replay_next_call = partial(_replay_once, call, case, rules, mode, state, options)
        replays = [replay_next_call()]
        # A video-language model returns its cache, and keeps none.
        may_keep_state = not isinstance(module, VideoLanguage)
        while may_keep_state and not placement.guessed_wrong and state.needs_another_call(replays[-1].operators):
            replays.append(replay_next_call())
        last = replays[-1]
        # A first call may also do work that leaves no new state, as when it moves a table to the GPU for good.
        # Unless the model may change late, as a user's may, a call that has left no trace will be repeated exactly.
        left_a_trace = last.left_bytes or last.syncs or last.transfers or state.counts_calls()
        next_call_may_differ = may_keep_state and (options.may_start_late or left_a_trace)
        if options.by_site and next_call_may_differ and not placement.guessed_wrong and len(replays) == 1:
            second = replay_next_call()
            last = replace(last, kernels=second.kernels, syncs=second.syncs, kernels_by_site=second.kernels_by_site)
        elif len(replays) > 1:
            # A model that counts its calls may read a value only in some of them, as for a log.
            last = replace(last, syncs=max((replay.syncs for replay in replays[1:]), key=Counter.total))
    state_grew = bool(state.growing_calls())
    # A search does not wait for late state that never came, so those calls must not count towards a replay's cost.
    needed_replays = replays if state_grew else replays[:1]
    highest = max(replays, key=lambda replay: replay.peak.total())
    return replace(
        last,
        peak=highest.peak,
        has_state=state.was_found,
        state_grew=state_grew,
        later_gradient_bytes=highest.later_gradient_bytes,
        operators=sum(replay.operators for replay in needed_replays),
    )


def replay_call(
    call: Call, case: Case, options: ReplayOptions = _DEFAULT_OPTIONS, built_on_gpu: MarkedTensors | None = None
) -> Replay:
    """Replay a call in the case's mode. Its peak leaves out the weights.

    `built_on_gpu` are the tensors that the factory put on the GPU.
    """
    rules = CudaRules(has_flash=options.has_flash)
    refuted: set[Hashable] = set()
    with rules.applied():
        while True:
            placement = Placement(refuted, built_on_gpu)
            rules.device.is_on_host = placement.is_on_host
            replay = _replay_until_steady(call, case, rules, placement, options)
            if not placement.guessed_wrong:
                break
    if placement.moves_layers:
        raise NoEstimate("It has no estimate, as it moves layers between devices in its call. Measure it on the GPU.")
    return replay


def on_the_cpu(case: Case) -> Case:
    """The case as it is built for a replay. TF32 becomes float32: the tensors are the same, and the CPU has no TF32."""
    return case.but(device="cpu", dtype="float32" if case.dtype == "tf32" else case.dtype, video=None, new_tokens=None)


def replay_case(case: Case, options: ReplayOptions = _DEFAULT_OPTIONS) -> Replay:
    """Build the case, without values unless the options ask for them, and replay it. Its peak includes the weights."""
    device = CudaDevice(is_ampere_or_later=options.has_flash)
    factory = FactoryWatcher()
    is_users = lookup(case.model).origin == "user"
    replay: Replay | None = None

    def restore(saved: SavedGlobals) -> None:
        # The globals of a model without state are left alone, as one may record a step that must not be repeated.
        if replay is None or replay.has_state:
            saved.restore()

    with ExitStack() as stack:
        if is_users:
            stack.callback(restore, SavedGlobals(lookup(case.model).builder))
        # A user's code may also look for a GPU while its file is imported, and while it builds the model.
        with device.pretended() if is_users else nullcontext():
            if is_users:
                stack.enter_context(globals_recomputed())
            # A search builds a user's model again for each size, with real weights.
            drawing = drawing_weights_quickly() if options.peak_only else nullcontext()
            with drawing, factory if is_users else nullcontext():
                workload = (build if options.on_values else build_shapes)(on_the_cpu(case))
        skip_copies(workload.module, leaves_out_copies(case))
        if is_users:
            # The factory may have imported more of the user's files.
            stack.callback(restore, SavedGlobals(workload.module))
        else:
            options = options._replace(may_start_late=False)
        replay = replay_call(workload.call(), case, options, built_on_gpu=factory.on_gpu)
    replay.flash_mattered |= device.capability_was_read
    replay.size_doubt = why_size_is_unknown(workload.module)
    replay.peak += _weight_bytes(workload) - Counter({MemoryUse("weights"): replay.excess_attribute_bytes})
    return replay
