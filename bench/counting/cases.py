"""Count a case."""

from dataclasses import asdict
from typing import Any

from framecost.bench.counting.counter import Cost, count_running, count_shapes
from framecost.bench.counting.fvcore_count import count_with_fvcore
from framecost.bench.host.user_errors import blaming
from framecost.bench.records.case import Case
from framecost.bench.workload.build import Workload, build, build_shapes
from framecost.bench.workload.call import Call, tensors_in
from framecost.errors import InputError, UnsupportedError
from framecost.models.registry import lookup
from framecost.models.tuning.tune import to_channels_last


def _shapes(call: Call) -> list[list[int]]:
    return [list(tensor.shape) for tensor in tensors_in((call.args, call.kwargs))]


def _count(case: Case) -> tuple[Cost, Workload]:
    users_code = lookup(case.model).origin == "user"
    train = case.mode == "train"

    if train and case.optimize == "tuned":
        raise UnsupportedError("The tuned path is for inference. Use another --optimize with --mode train.")

    def call_of(workload: Workload) -> Call:
        if case.optimize == "channels-last":
            to_channels_last(workload.module)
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


def count_fields(case: Case) -> dict[str, Any]:
    cost, workload = _count(case)
    names = ("params", "macs", "attention_macs", "bytes_moved", "uncounted", "counted_by")
    fields = {name: getattr(cost, name) for name in names}
    fields["estimated_memory_mb"] = (workload.held_bytes() + cost._activation_bytes) / 1e6
    if case.flow == "raft" and (estimate := workload.flow_call()):
        fields["flow_macs"] = count_shapes(estimate, case.device).macs
    if case.mode == "train":
        fields["backward_macs"] = cost._backward_macs
    if case.optimize in ("compile", "tuned"):
        # These exist only once they have run, and shapes would give the plain model's bytes.
        fields["bytes_moved"] = None
    if workload.own_inputs:
        fields["own_inputs"] = _shapes(workload.plain)
    return fields


def breakdown(case: Case, by: str) -> dict[str, Any]:
    return {f"by_{by}": getattr(count_case(case), f"by_{by}")}


def fvcore_fields(case: Case) -> dict[str, Any]:
    return asdict(count_with_fvcore(build(case.but(flow=None, video=None)).call()))


def extra_fields(own: dict[str, Any], baseline: Case, theirs: dict[str, Any]) -> dict[str, Any]:
    shared = [name for name in ("params", "macs", "bytes_moved") if None not in (own.get(name), theirs.get(name))]
    return {"baseline": baseline.model} | {f"extra_{name}": own[name] - theirs[name] for name in shared}
