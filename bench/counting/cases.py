"""Count a case."""

from framecost.bench.counting.counter import Cost, count_running, count_shapes
from framecost.bench.counting.fvcore_count import count_with_fvcore
from framecost.bench.host.user_errors import blaming
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Counts, FvcoreCount
from framecost.bench.runtimes import runtime_named
from framecost.bench.workload.build import Workload, build, build_shapes
from framecost.bench.workload.call import Call, tensors_in
from framecost.errors import InputError, UnsupportedError
from framecost.models.registry import lookup


def _shapes(call: Call) -> list[list[int]]:
    return [list(tensor.shape) for tensor in tensors_in((call.args, call.kwargs))]


def _count(case: Case) -> tuple[Cost, Workload]:
    users_code = lookup(case.model).origin == "user"
    train = case.mode == "train"

    runtime = runtime_named(case.optimize)
    if train and not runtime.trains:
        raise UnsupportedError(f"The {case.optimize} path is for inference. Use another --optimize with --mode train.")

    def call_of(workload: Workload) -> Call:
        runtime.arrange(workload.module)
        return workload.call()

    try:
        workload = build_shapes(case)
        return count_shapes(call_of(workload), case.device, train=train), workload
    except InputError:
        raise
    except (Exception, SystemExit):
        # The model needs values. If it is simply broken, the real run gives the clearer error.
        pass
    with blaming(f"{case.model} could not be built", as_unsupported=not users_code):
        workload = build(case)
    fed = " and ".join(" x ".join(map(str, shape)) for shape in _shapes(workload.plain))
    if workload.own_inputs:
        what, advice = f"its own inputs, {fed}", "Change them in the factory."
    else:
        what = f"a {fed} clip ({workload.layout})"
        advice = f"Change the clip with --frames, --size{' or --layout' if users_code else ' or --batch'}."
    with blaming(f"{case.model} rejected {what}", advice, as_unsupported=not users_code):
        return count_running(call_of(workload), train=train), workload


def count_case(case: Case) -> Cost:
    return _count(case)[0]


def counts_of(case: Case, by: str | None = None) -> Counts:
    """Count a case for its record. `by` adds the breakdown by "module" or by "operator"."""
    cost, workload = _count(case)
    estimate_flow = workload.flow_call() if case.flow == "raft" else None
    return Counts(
        params=cost.params,
        macs=cost.macs,
        backward_macs=cost._backward_macs if case.mode == "train" else None,
        attention_macs=cost.attention_macs,
        flow_macs=count_shapes(estimate_flow, case.device).macs if estimate_flow else None,
        bytes_moved=cost.bytes_moved if runtime_named(case.optimize).shows_bytes else None,
        uncounted=list(cost.uncounted),
        counted_by=cost.counted_by,
        estimated_memory_mb=(workload.held_bytes() + cost._activation_bytes) / 1e6,
        own_inputs=_shapes(workload.plain) if workload.own_inputs else None,
        by_module=cost.by_module if by == "module" else None,
        by_operator=cost.by_operator if by == "operator" else None,
    )


def trace_case(case: Case) -> FvcoreCount:
    return count_with_fvcore(build(case.but(flow=None, video=None)).call())
