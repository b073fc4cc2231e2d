"""framecost probe"""

from dataclasses import replace
from typing import Annotated

from typer import Option

from framecost.cli import options
from framecost.cli.options import spread
from framecost.cli.selection import Selection


@spread("selection", without=("batch", "device", "threads", "dtype", "optimize", "video", "flow"))
def probe(
    *,
    models: options.Models = None,
    selection: Selection,
    at: Annotated[
        str | None, Option(metavar="LAYER", help="The layer to probe. [default: the last with a time axis]")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Find order sensitivity, causality and the receptive field."""
    cases = replace(selection, device="cpu").cases(options.required(selection.names(models)))

    from framecost.bench.counting.cases import count_fields
    from framecost.bench.probing.search import find_behaviour
    from framecost.cli.output import print_facts, print_json
    from framecost.cli.running import describe_case, in_worker
    from framecost.reports.data.cells import exact

    results = []
    for case in cases:
        # Counting first gives a model that rejects the clip its clear error.
        own_inputs = in_worker(count_fields, case, selection.limits).get("own_inputs")
        found = in_worker(find_behaviour, case, selection.limits, at, not (selection.size or selection.patches))
        results.append(case.model_dump() | found)
        if not as_json:
            print_facts(describe_case(case, own_inputs) | {name: exact(value) for name, value in found.items()})
    if as_json:
        print_json(results[0] if len(results) == 1 else results)
