"""framecost count"""

from typing import Annotated, Any, Literal

from typer import Option

from framecost.cli import options
from framecost.cli.options import spread
from framecost.cli.selection import Selection


@spread("selection", without=("threads", "optimize", "video", "flow"))
def count(
    *,
    models: options.Models = None,
    selection: Selection,
    baseline: options.Baseline = None,
    by: Annotated[Literal["module", "operator"] | None, Option(help="Break the total down.")] = None,
    depth: Annotated[int, Option(min=1, metavar="NUMBER", help="Levels of modules that --by module prints.")] = 3,
    fvcore: Annotated[bool, Option("--fvcore", help="Also run the model under fvcore's trace.")] = False,
    as_json: options.Json = False,
) -> None:
    """Count parameters, operations and bytes, without timing."""
    cases, limits = selection.cases(options.required(selection.names(models))), selection.limits

    from framecost.bench.counting.cases import breakdown, count_fields, extra_fields, fvcore_fields
    from framecost.bench.planning.cases import baseline_of
    from framecost.bench.planning.resolve import resolve_baseline
    from framecost.cli.output import print_facts, print_json, print_table
    from framecost.cli.running import describe_case, in_worker
    from framecost.reports.pages.count import breakdown_table

    results, chosen = [], resolve_baseline(baseline, selection.request(), limits)
    for case in cases:
        found = in_worker(count_fields, case, limits)
        found["flops"] = 2 * found["macs"]
        if other := baseline_of(case, chosen):
            found |= extra_fields(found, other, found if other == case else in_worker(count_fields, other, limits))
        if by:
            found |= in_worker(breakdown, case, limits, by)
        if fvcore:
            found |= in_worker(fvcore_fields, case, limits)
        results.append(case.model_dump() | found)
        if not as_json:
            print_facts(describe_case(case, found.get("own_inputs")) | _facts(found))
            if by:
                print_table(breakdown_table(found[f"by_{by}"], by, found["macs"], depth))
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
