"""framecost probe"""

from typing import Annotated

import typer

from framecost.cli import options
from framecost.limits import DEFAULT_TIMEOUT_S


def probe(
    model: options.Model = None,
    frames: options.Frames = None,
    size: options.Size = None,
    patches: options.Patches = None,
    classes: options.Classes = None,
    backbone: options.Backbone = None,
    settings: options.Settings = None,
    layout: options.Layout = None,
    temporal: options.Temporal = None,
    insert: options.Insert = None,
    at: Annotated[
        str | None, typer.Option(metavar="LAYER", help="The layer to probe. [default: the last with a time axis]")
    ] = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT_S,
    as_json: options.Json = False,
) -> None:
    """Find order sensitivity, causality and the temporal receptive field."""
    from framecost.bench.workers.worker import Limits, start_server

    names = options.required([*filter(None, [model]), *options.inserted(temporal, insert)])
    start_server([*names, *options.split(backbone)])
    limits = Limits(timeout)

    from framecost.bench.counting.cases import count_fields
    from framecost.bench.describing import resolve
    from framecost.bench.planning import Request, plan
    from framecost.bench.probing.search import find_behaviour
    from framecost.cli.output import print_facts, print_json
    from framecost.cli.running import describe_case, in_worker
    from framecost.reports.cells import exact

    request = Request(
        frames=frames,
        size=size,
        patches=patches,
        classes=classes,
        backbones=options.split(backbone),
        device="cpu",
        options=options.model_options(settings),
        layout=layout,
    )
    results = []
    for case in plan(resolve(names, request, limits), request):
        # Counting first gives a model that rejects the clip its clear error.
        own_inputs = in_worker(count_fields, case, limits).get("own_inputs")
        found = in_worker(find_behaviour, case, limits, at, not (size or patches))
        results.append(case.model_dump() | found)
        if not as_json:
            print_facts(describe_case(case, own_inputs) | {name: exact(value) for name, value in found.items()})
    if as_json:
        print_json(results[0] if len(results) == 1 else results)
