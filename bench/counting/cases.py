"""Count a case."""

import itertools
import time
from contextlib import suppress
from typing import Any

import torch

from framecost.bench.counting.counter import Cost, count_running, count_shapes, params_of
from framecost.bench.counting.equal_work import find_unequal_call, work_of
from framecost.bench.counting.fvcore_count import count_with_fvcore
from framecost.bench.counting.graph import count_graph
from framecost.bench.host.user_code import blaming, describe, is_our_refusal, is_out_of_memory
from framecost.bench.records.case import Case
from framecost.bench.records.language import StageCost
from framecost.bench.records.measurements import Counts, FvcoreCount
from framecost.bench.runtimes import runtime_of
from framecost.bench.workload.build import Workload, build, build_shapes, expected_layout, seed_all
from framecost.bench.workload.call import Call, training_step
from framecost.bench.workload.holdings import frozen_graphs, has_own_kernels, identity_of
from framecost.errors import InputError, UnsupportedError
from framecost.home import expand_home
from framecost.models.layouts import FIVE_AXES, FOLDED
from framecost.models.modes import Stream, steps_with_state
from framecost.models.outside.video_language import VideoLanguage
from framecost.models.registry import lookup

_WATCHED_STEPS, _WATCHING_S = 64, 3
_FROZEN = "Freezing has made its parameters constants, so their number is unknown. Count it before torch.jit.freeze."
_DRAWS, _TRYING_S, _USUAL_SIZES = 6, 5, (None, 224, 256, 160, 128, 64, 32)
BY_CHANCE = "It draws the layers that it runs at random, so no one step stands for all. Set that chance to 0."
_OWN_KERNELS = "TorchScript has optimised it into kernels of its own, so its macs are unknown too."


class Uncountable(UnsupportedError):
    """The model runs, but not under the counter."""

    def __init__(self, cause: str, workload: Workload) -> None:
        super().__init__(cause)
        self.workload = workload


def _shapes(call: Call) -> list[list[int]]:
    return [list(tensor.shape) for tensor in call.tensors()]


def _clip_that_fits(case: Case) -> str | None:
    """Try the usual inputs on shapes alone, for a few seconds, and name the first that the model takes."""
    tries: list[dict[str, Any]] = [{"layout": layout} for layout in (*FIVE_AXES, FOLDED)]
    if lookup(case.model).has_our_backbone:
        tries += [{"insert": "features", "layout": layout} for layout in ("BCT", "BTC")]
    else:
        sizes = [{"size": size, "frames": frames} for size in _USUAL_SIZES for frames in (None, 16, 32)]
        tries = [*sizes[1:6], {"channels": 1}, {"channels": 2}, *(tries if case.layout else ()), *sizes[6:]]
    deadline = time.monotonic() + _TRYING_S
    for each in itertools.takewhile(lambda _: time.monotonic() < deadline, tries):
        flags = {name: value for name, value in each.items() if value}
        other = case.but(**{name: value for name, value in flags.items() if name not in ("size", "insert")})
        other = other.but(model=f"features:{case.model.partition(':')[2]}") if "insert" in flags else other
        with suppress(Exception, SystemExit):
            workload = build_shapes(other := other.resized(flags.get("size", case.given_size())))
            count_shapes(workload.call(), case.device, train=case.mode == "train")
            _require_its_layout(other, workload)
            return f"It runs with `{' '.join(f'--{name} {value}' for name, value in flags.items())}`."
    return None


def _count(case: Case, *, seeks_a_clip: bool = False) -> tuple[Cost, Workload]:
    users_code = lookup(case.model).origin == "user"
    train = case.mode == "train"

    runtime = runtime_of(case)
    runtime.require(case)

    def call_of(workload: Workload) -> Call:
        runtime.arrange(workload.module)
        return workload.call()

    try:
        workload = build_shapes(case)
        return count_shapes(call_of(workload), case.device, train=train), workload
    except (Exception, SystemExit) as error:
        # Otherwise the model needs values. If it is simply broken, the real run gives the clearer error.
        if is_our_refusal(error):
            raise
    advice = (
        f"Its `size` is the pair {case.sides()}."
        if case.frame_width and "size" in lookup(case.model).parameters
        else ""
    )
    with blaming(f"{case.model} could not be built", advice, as_unsupported=not users_code):
        workload = build(case)
    fed = " and ".join(" x ".join(map(str, shape)) for shape in _shapes(workload.plain))
    if workload.own_inputs:
        what, advice = f"its own inputs, {fed}", "Change them in the factory."
    else:
        what = f"a {fed} clip ({workload.layout})"
        advice = f"Change the clip with --frames{', --size, --channels or --layout' if users_code else ' or --size'}."
        if users_code and lookup(case.model).has_our_backbone:
            advice = "A block is told its width in an argument named `channels`, and --layout orders its axes."

    def fix() -> str:
        return (seeks_a_clip and users_code and not workload.own_inputs and _clip_that_fits(case)) or advice

    with blaming(f"{case.model} rejected {what}", fix, as_unsupported=not users_code):
        call = call_of(workload)
        try:
            return count_running(call, train=train), workload
        except (Exception, SystemExit) as error:
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            cause = describe(error)
        # Only a failure in plain torch is the model's or the clip's.
        with torch.no_grad():
            (training_step(call, case.optimizer) if train else call)()
    raise Uncountable(
        f"It runs, but the counter cannot follow it, so its macs and bytes are unknown. {cause}", workload
    )


def _require_its_layout(case: Case, workload: Workload) -> None:
    """Refuse a model that expects another layout. Planning checks only a factory's first case."""
    module = workload.module
    if steps_with_state(module):
        return
    if layout := expected_layout(case, module.model if isinstance(module, Stream) else module, workload.own_inputs):
        raise UnsupportedError(f"{case.model} expects its clip's axes in another order. Give `--layout {layout}`.")


def _without_counting(case: Case, workload: Workload, cost: Cost | None) -> Counts:
    """Return the counts that are known even of a model that the counter cannot follow."""
    _require_its_layout(case, workload)
    return Counts(
        params=cost.params if cost else params_of(workload.module),
        estimated_memory_mb=(workload.held_bytes() + (cost._memory.peak(case.optimizer).total() if cost else 0)) / 1e6,
        own_inputs=_shapes(workload.plain) if workload.own_inputs else None,
    )


def _by_part(case: Case, workload: Workload, cost: Cost) -> Counts:
    if not isinstance(module := workload.module, VideoLanguage) or (cache := cost._cache) is None:
        return Counts()
    macs = module.by_part({name: layer["macs"] for name, layer in cost.by_module.items()})
    return Counts(
        stages={part: StageCost(macs=int(amount)) for part, amount in macs.items()},
        tokens=workload.plain.kwargs["input_ids"].shape[1],
        cache_bytes=cache.bytes + cache.growth_bytes(case.new_tokens or 0) or None,
        cache_bytes_per_token=cache.growth_bytes(1) or None,
    )


def count_case(case: Case) -> Cost:
    return _count(case)[0]


def _identity(workload: Workload, cost: Cost | None) -> str:
    """Digest the built model and the cost of its call, since a call may read files or settings too."""
    inputs = workload.own_inputs and (workload.plain.args, workload.plain.kwargs)
    return identity_of(workload.module, inputs, cost and repr((cost, cost.by_module, cost.by_operator)))


def model_digest(case: Case) -> str | None:
    """A digest of the user's model as it is built now, on the CPU, so that a machine without a GPU can check it."""
    with suppress(Exception, SystemExit):
        try:
            cost, workload = _count(case.but(device="cpu", dtype=case.tensor_type()) if case.device != "cpu" else case)
        except Uncountable as failure:
            return _identity(failure.workload, None)
        return _identity(workload, cost)
    return None


def is_built_by_user(case: Case) -> bool:
    return lookup(case.model).origin == "user" and not lookup(case.model).is_graph


def depends_on_chance(case: Case, workload: Workload) -> bool:
    """Whether calls differ in their macs by the numbers that they draw, as when layers are dropped in training."""
    found = set()
    for number in range(_DRAWS):
        seed_all(number)
        with suppress(Exception):
            found.add(count_shapes(workload.call(), case.device, train=case.mode == "train").macs)
    return len(found) > 1


def _unequal_steps(workload: Workload) -> str | None:
    """Say why one step of a stream does not stand for the others, if its state grows or it has key frames."""
    live, (frame, state) = workload.module, workload.plain.args
    numbers = itertools.count(1)

    def step() -> None:
        nonlocal state
        _, state = live(frame.roll(number := next(numbers), -1) + number / 100, state)

    return find_unequal_call(work_of(live, step), live, lambda: step, _WATCHED_STEPS, _WATCHING_S)


def counts_of(case: Case, by: str | None = None, *, identify: bool = False) -> Counts:
    """Count a case for its record. `by` adds the breakdown by "module" or by "operator"."""
    if lookup(case.model).is_graph:
        runtime_of(case).require(case)
        workload, file = build_shapes(case), expand_home(case.model)
        counts = count_graph(file, _shapes(workload.plain))
        held_mb = (file.stat().st_size + workload.held_bytes()) / 1e6
        _require_its_layout(case, workload)
        return counts.but(estimated_memory_mb=held_mb)
    uncountable, cost = None, None
    try:
        cost, workload = _count(case, seeks_a_clip=True)
    except Uncountable as failure:
        uncountable, workload = str(failure), failure.workload
    digest = None
    if identify and is_built_by_user(case):
        digest = _identity(workload, cost) if case.device == "cpu" else model_digest(case)
    counts = _without_counting(case, workload, cost).but(model_digest=digest)
    if cost is None:
        return counts.but(doubts={"counts": uncountable})
    if cost._draws_numbers and case.mode == "train" and depends_on_chance(case, workload):
        return counts.but(doubts={"counts": BY_CHANCE})
    if steps_with_state(workload.module) and is_built_by_user(case) and (cause := _unequal_steps(workload)):
        return counts.but(doubts={"counts": cause})
    if frozen_graphs(workload.module):
        counts = counts.but(params=None, doubts={"counts": _FROZEN})
        if has_own_kernels(workload.module):
            return counts.but(doubts={"counts": f"{_FROZEN} {_OWN_KERNELS}"})
    estimate_flow = workload.flow_call() if case.flow == "raft" else None
    return counts.adding(_by_part(case, workload, cost)).but(
        elementwise_ops=cost.elementwise_ops,
        macs=cost.macs,
        backward_macs=cost._backward_macs if case.mode == "train" else None,
        attention_macs=cost.attention_macs,
        flow_macs=count_shapes(estimate_flow, case.device).macs if estimate_flow else None,
        bytes_moved=cost.bytes_moved if runtime_of(case).shows_bytes else None,
        uncounted=list(cost.uncounted),
        counted_by=cost.counted_by,
        by_module=cost.by_module if by == "module" else None,
        by_operator=cost.by_operator if by == "operator" else None,
    )


def trace_case(case: Case) -> FvcoreCount:
    return count_with_fvcore(build(case.but(flow=None, video=None)).call())
