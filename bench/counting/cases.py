"""Count a case's parameters, macs and bytes for its record, and withhold a count that would mislead.

A model is counted on shapes alone, with no arithmetic, if it can be. One that needs values is really run.

An entry's `origin` is "ours", "zoo" or "user". A user's "block" is a temporal layer that is inserted into a backbone of
ours. A workload's `own_inputs` are inputs that the user's factory returned with its module, and its `plain` call is
that of the unoptimised module. A "layout" is the order of a clip's axes, such as "BCTHW".

`as_input_error` turns an exception in its block into an error that says what failed, followed by a hint for the user.
With `as_unsupported`, that error marks the case as unsupported, and not as broken.
"""

import itertools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor

from framecost.bench.counting.counter import KEPT_TENSOR_WARNING, Cost, count_running, count_shapes, params_of
from framecost.bench.counting.equal_work import explain_growing_macs, find_unequal_call, work_of
from framecost.bench.counting.flex_attention import UnknownBlockMaskError
from framecost.bench.counting.fvcore_count import count_with_fvcore
from framecost.bench.counting.graph import count_graph
from framecost.bench.counting.rejected_inputs import describe_inputs, find_working_flags
from framecost.bench.host.user_code import as_input_error, describe, is_our_refusal, is_out_of_memory
from framecost.bench.records.case import Case
from framecost.bench.records.language import StageCost
from framecost.bench.records.measurements import FLEX_KERNEL, Counts, FvcoreCount
from framecost.bench.runtimes import runtime_of
from framecost.bench.workload.build import Workload, build, build_shapes, is_all_ours, seed_all
from framecost.bench.workload.call import Call, training_step
from framecost.bench.workload.expected_layout import require_expected_layout
from framecost.bench.workload.global_caches import SavedGlobals
from framecost.bench.workload.holdings import frozen_graphs, has_torchscript_kernels, is_on_meta
from framecost.bench.workload.layout_copies import leaves_out_copies, skip_copies
from framecost.bench.workload.reachable import digest_objects, other_array_bytes, reachable_values
from framecost.bench.workload.torch_patches import cuda_autocast_on_cpu
from framecost.errors import InputError, UnsupportedError
from framecost.home import expand_home
from framecost.models.modes import steps_with_state
from framecost.models.outside.quantised_config import why_size_is_unknown
from framecost.models.outside.video_language import VideoLanguage
from framecost.models.registry import lookup

# A stream is checked for steps of unequal work for this many steps, or for this many seconds if that ends sooner.
_CHECKED_STEPS = 64
_STEP_CHECK_S = 3
# A training step is counted under this many seeds, to see whether its macs depend on random numbers.
_SEEDS = 6

# The reasons that are shown for a withheld count.
RANDOM_LAYERS_DOUBT = "It draws the layers that it runs at random, so no one step stands for all. Set that chance to 0."
_FROZEN_DOUBT = (
    "Freezing has made its parameters constants, so their number is unknown. Count it before torch.jit.freeze."
)
_TORCHSCRIPT_KERNELS_DOUBT = "TorchScript has optimised it into kernels of its own, so its macs are unknown too."
_META_HINT = "If it reads a tensor's values, build it with real weights, and not on the meta device."


class Uncountable(UnsupportedError):
    """The model runs, but it fails while its operators are being counted. `workload` is the model as it was built."""

    def __init__(self, cause: str, workload: Workload) -> None:
        super().__init__(cause)
        self.workload = workload


def _input_shapes(call: Call) -> list[list[int]]:
    return [list(tensor.shape) for tensor in call.tensors()]


def _arranged_call(case: Case, workload: Workload) -> Call:
    """Make the workload's call, after `arrange` has changed the module as the case's optimization would.

    Such a change, like putting the weights in channels-last order, affects the bytes that are moved.
    """
    runtime_of(case).arrange(workload.module)
    skip_copies(workload.module, leaves_out_copies(case))
    return workload.call()


def _count_by_running(case: Case, *, suggest_flags: bool) -> tuple[Cost, Workload]:
    """Build the model with real weights, and count a real call of it."""
    entry = lookup(case.model)
    is_users_model = entry.origin == "user"
    train = case.mode == "train"

    # A case with a `frame_width` passes its builder a (height, width) pair, where the builder may expect one number.
    build_hint = ""
    if case.frame_width and "size" in entry.parameters:
        build_hint = f"Its `size` is the pair {case.sides()}."
    with as_input_error(f"{case.model} could not be built", build_hint, as_unsupported=not is_users_model):
        workload = build(case)
    inputs, general_hint = describe_inputs(case, workload)

    def input_hint() -> str:
        """Advise on a rejected input. The search for flags takes seconds, so it runs only after a failure."""
        if suggest_flags and is_users_model and not workload.own_inputs:
            suggestion = find_working_flags(case)
            if suggestion is not None:
                return suggestion
        return general_hint

    with as_input_error(f"{case.model} rejected {inputs}", input_hint, as_unsupported=not is_users_model):
        call = _arranged_call(case, workload)
        try:
            return count_running(call, train=train), workload
        except (Exception, SystemExit) as error:
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            cause = describe(error)
        # The counter may have caused that failure. The model or its clip is at fault only if a plain call fails too.
        plain_call = training_step(call, case.optimizer) if train else call
        with torch.no_grad():
            plain_call()
    raise Uncountable(
        f"It runs, but the counter cannot follow it, so its macs and bytes are unknown. {cause}", workload
    )


@contextmanager
def _leaving_no_fake_tensors(module: nn.Module) -> Iterator[None]:
    """Take back any fake tensor that the model or a hook puts in a global, where a later job would find it."""
    saved = SavedGlobals(module)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", KEPT_TENSOR_WARNING)
            yield
    finally:
        if any(isinstance(value, FakeTensor) for value in reachable_values(module)):
            saved.restore()


def _count_on_shapes(case: Case, call: Call) -> Cost:
    """Count the call on shapes. A model may run only if its own `torch.autocast("cuda")` acts, as it does on a GPU."""
    is_users = is_built_by_user(case)

    def count() -> Cost:
        with _leaving_no_fake_tensors(call.module) if is_users else nullcontext():
            with_next_call = is_users and case.mode == "inference"
            return count_shapes(call, case.device, train=case.mode == "train", with_next_call=with_next_call)

    try:
        return count()
    except Exception:
        if case.device == "cpu" and not is_all_ours(case):
            with suppress(Exception), cuda_autocast_on_cpu():
                return count()
        raise


def _count(case: Case, *, suggest_flags: bool = False) -> tuple[Cost, Workload]:
    """Build and count the case. With `suggest_flags`, the error for a rejected clip names flags that would work."""
    # This raises UnsupportedError if the case's runtime cannot run it.
    runtime_of(case).require(case)
    workload = None
    try:
        workload = build_shapes(case)
        return _count_on_shapes(case, _arranged_call(case, workload)), workload
    except (Exception, SystemExit) as error:
        # An InputError that framecost itself has raised would only be raised again by a real run.
        if is_our_refusal(error):
            raise
        if workload is not None and is_built_by_user(case) and is_on_meta(workload.module):
            if isinstance(error, UnknownBlockMaskError):
                raise Uncountable(str(error), workload) from error
            inputs, general_hint = describe_inputs(case, workload)
            suggestion = find_working_flags(case) if suggest_flags and not workload.own_inputs else None
            with as_input_error(f"{case.model} rejected {inputs}", suggestion or f"{general_hint} {_META_HINT}"):
                raise
    # Either the model needs values, or it is broken. If it is broken, a real run gives the clearer error.
    return _count_by_running(case, suggest_flags=suggest_flags)


def _basic_counts(case: Case, workload: Workload, cost: Cost | None) -> Counts:
    """Return the parameters, the memory and the inputs' shapes, which are known even if the macs are withheld.

    `cost` is None if the counter could not follow the model. The memory then covers only the weights and the inputs.
    """
    require_expected_layout(case, workload)
    memory_bytes = workload.held_bytes() + other_array_bytes(workload.plain)
    if cost is None:
        params = params_of(workload.module)
    else:
        params = cost.params
        # This adds the peak of the tensors that the call allocates, with the optimiser's state if it trains.
        memory_bytes += cost._memory.peak(case.optimizer).total()
    size_doubt = why_size_is_unknown(workload.module)
    return Counts(
        params=params,
        trainable_params=sum(weight.numel() for weight in workload.module.parameters() if weight.requires_grad),
        estimated_memory_mb=None if size_doubt else memory_bytes / 1e6,
        doubts={"estimates": size_doubt} if size_doubt else {},
        built_on_meta=is_on_meta(workload.module) if is_built_by_user(case) else None,
        own_inputs=_input_shapes(workload.plain) if workload.own_inputs else None,
        latent=_input_shapes(workload.plain)[0] if lookup(case.model).is_generator else None,
    )


def _language_counts(case: Case, workload: Workload, cost: Cost) -> Counts:
    """Return a video-language model's macs by part, its tokens and its key-value cache.

    The result is empty for any other kind of model.
    """
    module = workload.module
    # This describes the key-value cache after the call: its `bytes`, and their growth with further tokens.
    cache = cost._cache
    if not isinstance(module, VideoLanguage) or cache is None:
        return Counts()
    macs_by_part = module.by_part({name: layer["macs"] for name, layer in cost.by_module.items()})
    cache_bytes = cache.bytes
    if case.new_tokens is not None:
        cache_bytes += cache.growth_bytes(case.new_tokens)
    # A size of 0 is stored as None. The cache has no size if the model keeps none. It has no growth if attention reads
    # only a sliding window of tokens, and that window is full.
    return Counts(
        stages={part: StageCost(macs=int(macs)) for part, macs in macs_by_part.items()},
        tokens=workload.plain.kwargs["input_ids"].shape[1],
        cache_bytes=cache_bytes or None,
        cache_bytes_per_token=cache.growth_bytes(1) or None,
    )


def count_case(case: Case) -> Cost:
    """Build the case, and return the cost of one call of it."""
    cost, _ = _count(case)
    return cost


def _digest(workload: Workload, cost: Cost | None) -> str:
    """Digest the built model, any inputs that its factory supplies, and its cost.

    A call may read files or settings that the built model does not hold. A change in them may show in the cost.
    """
    inputs = (workload.plain.args, workload.plain.kwargs) if workload.own_inputs else None
    cost_text = None if cost is None else repr((cost, cost.by_module, cost.by_operator))
    return digest_objects(workload.module, inputs, cost_text)


def model_digest(case: Case) -> str | None:
    """Digest the user's model as it is built now, or return None if it fails.

    The model is built on the CPU, so that a machine without a GPU can check the digest.
    """
    with suppress(Exception, SystemExit):
        # `tensor_type` is the type of the case's tensors, which is float32 for a dtype such as tf32.
        on_cpu = case if case.device == "cpu" else case.but(device="cpu", dtype=case.tensor_type())
        try:
            cost, workload = _count(on_cpu)
        except Uncountable as failure:
            return _digest(failure.workload, None)
        return _digest(workload, cost)
    return None


def is_built_by_user(case: Case) -> bool:
    """Whether the case's model is a torch module of the user's, and not ours, a zoo's or an ONNX graph."""
    entry = lookup(case.model)
    return entry.origin == "user" and not entry.is_graph


def has_random_macs(case: Case, workload: Workload) -> bool:
    """Whether a call's macs depend on the random seed, as they do when training skips layers at random."""
    distinct_macs = set()
    for seed in range(_SEEDS):
        seed_all(seed)
        with suppress(Exception):
            distinct_macs.add(count_shapes(workload.call(), case.device, train=case.mode == "train").macs)
    return len(distinct_macs) > 1


def _explain_unequal_steps(workload: Workload) -> str | None:
    """Say why one step of a stream does not stand for the others, or return None if it does.

    Steps differ if the state grows, or if the model does its full work only on some key frames.
    """
    stream = workload.module
    frame, state = workload.plain.args
    step_numbers = itertools.count(1)

    def step() -> None:
        nonlocal state
        # A model may skip work on a frame that repeats, so each frame is shifted and brightened a little more.
        number = next(step_numbers)
        _, state = stream(frame.roll(number, -1) + number / 100, state)

    first_work = work_of(stream, step)
    return find_unequal_call(
        first_work, stream, next_call=lambda: step, most_calls=_CHECKED_STEPS, seconds=_STEP_CHECK_S
    )


def _explain_varying_cost(case: Case, workload: Workload, cost: Cost) -> str | None:
    """Say why the counted call does not stand for the model's other calls, or return None if it does."""
    if cost._reads_random_numbers and case.mode == "train" and has_random_macs(case, workload):
        return RANDOM_LAYERS_DOUBT
    if steps_with_state(workload.module) and is_built_by_user(case):
        return _explain_unequal_steps(workload)
    return None if cost._next_macs is None else explain_growing_macs(cost.macs, cost._next_macs)


def _onnx_counts(case: Case) -> Counts:
    """Count a case whose model is an ONNX file. Its memory is taken to be the file's size plus its inputs'."""
    runtime_of(case).require(case)
    workload = build_shapes(case)
    file = expand_home(case.model)
    counts = count_graph(file, _input_shapes(workload.plain))
    held_mb = (file.stat().st_size + workload.held_bytes()) / 1e6
    require_expected_layout(case, workload)
    return counts.but(estimated_memory_mb=held_mb)


def _stands_in_for(case: Case, workload: Workload, cost: Cost) -> str | None:
    """Name the kernel, such as Mamba's fused scan, that the model only imitates in plain torch, if there is one.

    A layer of ours holds that name in its attribute `stands_in_for`.
    """
    if cost._has_unfused_flex and case.optimize != "compile":
        return FLEX_KERNEL
    return next(filter(None, (getattr(layer, "stands_in_for", None) for layer in workload.module.modules())), None)


def _layout_bytes(case: Case, workload: Workload, cost: Cost) -> int | None:
    """Count the bytes that the copies to and from a block's layout would add to `cost`, if it leaves them out."""
    if not (leaves_out_copies(case) and runtime_of(case).shows_bytes):
        return None
    skip_copies(workload.module, False)
    train = case.mode == "train"
    if cost.counted_by == "shapes":
        with_copies = _count_on_shapes(case, workload.call())
    else:
        with_copies = count_running(workload.call(), train=train)
    return with_copies.bytes_moved - cost.bytes_moved


def counts_of(case: Case, by: str | None = None, *, identify: bool = False) -> Counts:
    """Count a case for its record.

    `by` adds the breakdown by "module" or by "operator". `identify` adds the digest of a user's model.
    """
    # A "graph" is a model that was given as an ONNX file.
    if lookup(case.model).is_graph:
        return _onnx_counts(case)
    why_uncountable = None
    try:
        cost, workload = _count(case, suggest_flags=True)
    except Uncountable as failure:
        cost = None
        workload = failure.workload
        why_uncountable = str(failure)
    digest = None
    if identify and is_built_by_user(case):
        digest = _digest(workload, cost) if case.device == "cpu" else model_digest(case)
    counts = _basic_counts(case, workload, cost).but(model_digest=digest)

    if cost is None:
        return counts.but(doubts={"counts": why_uncountable})
    if doubt := _explain_varying_cost(case, workload, cost):
        return counts.but(doubts={"counts": doubt})
    # These are the parts of the model that torch.jit.freeze has made.
    if frozen_graphs(workload.module):
        counts = counts.but(params=None, trainable_params=None, doubts={"counts": _FROZEN_DOUBT})
        if has_torchscript_kernels(workload.module):
            return counts.but(doubts={"counts": f"{_FROZEN_DOUBT} {_TORCHSCRIPT_KERNELS_DOUBT}"})

    # RAFT is the network that computes optical flow. Its macs are reported apart from the model's.
    flow_call = workload.flow_call() if case.flow == "raft" else None
    return counts.adding(_language_counts(case, workload, cost)).but(
        elementwise_ops=cost.elementwise_ops,
        macs=cost.macs,
        backward_macs=cost._backward_macs if case.mode == "train" else None,
        attention_macs=cost.attention_macs,
        flow_macs=count_shapes(flow_call, case.device).macs if flow_call else None,
        bytes_moved=cost.bytes_moved if runtime_of(case).shows_bytes else None,
        layout_bytes=_layout_bytes(case, workload, cost),
        uncounted=list(cost.uncounted),
        # This is "shapes" or "running".
        counted_by=cost.counted_by,
        stands_in_for=_stands_in_for(case, workload, cost),
        by_module=cost.by_module if by == "module" else None,
        by_operator=cost.by_operator if by == "operator" else None,
    )


def trace_case(case: Case) -> FvcoreCount:
    """Count the case's model a second time, with fvcore's tracer, as an independent check of our count."""
    return count_with_fvcore(build(case.but(flow=None, video=None)).call())
