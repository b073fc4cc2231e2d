"""framecost count"""

from typing import Annotated, Any

import typer

from framecost.cli import options


def count(
    model: options.Model,
    frames: options.Frames = None,
    size: options.Size = None,
    patches: options.Patches = None,
    batch: options.Batch = 1,
    classes: options.Classes = None,
    backbone: options.Backbone = None,
    device: options.Device = None,
    settings: options.Settings = None,
    fvcore: Annotated[bool, typer.Option("--fvcore", help="Also run the model under fvcore's trace.")] = False,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT_S,
    as_json: options.Json = False,
) -> None:
    """Count parameters, operations and bytes, without timing."""
    from framecost.bench.workers.worker import start_server

    start_server()

    from framecost.bench.counting.cases import count_fields, extra_fields, fvcore_fields
    from framecost.bench.planning import Request, baseline_of, plan
    from framecost.cli.output import print_facts, print_json
    from framecost.cli.running import describe_case, in_worker
    from framecost.models.registry import select

    request = Request(
        frames=frames,
        size=size,
        patches=patches,
        batch=batch,
        classes=classes,
        backbones=options.split(backbone),
        device=device,
        options=options.model_options(settings),
    )
    results = []
    for case in plan(select([model]), request):
        found = in_worker(count_fields, case, timeout)
        found["flops"] = 2 * found["macs"]
        if baseline := baseline_of(case):
            found |= extra_fields(found, baseline, in_worker(count_fields, baseline, timeout))
        if fvcore:
            found |= in_worker(fvcore_fields, case, timeout)
        results.append(case.model_dump() | found)
        if not as_json:
            print_facts(describe_case(case) | _facts(found))
    if as_json:
        print_json(results[0] if len(results) == 1 else results)


def _facts(found: dict[str, Any]) -> dict[str, str]:
    def with_extra(name: str) -> str:
        extra = f"  ({found[f'extra_{name}']:+,} over {found['baseline']})" if "baseline" in found else ""
        return f"{found[name]:,}{extra}"

    bound = "at least " if found["uncounted"] else ""
    facts = {
        "params": with_extra("params"),
        "macs": bound + with_extra("macs"),
        "flops": f"{bound}{found['flops']:,}  (2 x macs)",
        "bytes_moved": with_extra("bytes_moved"),
    }
    if found["uncounted"]:
        facts["uncounted"] = ", ".join(found["uncounted"])
    if "fvcore_macs" in found:
        misses = ", ".join(found["stock_fvcore_misses"]) or "nothing"
        facts["fvcore_macs"] = f"{found['fvcore_macs']:,}"
        facts["fvcore_total"] = f"{found['fvcore_total']:,}  (with normalisation and pooling)"
        facts["stock_fvcore_macs"] = f"{found['stock_fvcore_macs']:,}  (misses {misses})"
    return facts
