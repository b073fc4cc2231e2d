"""framecost probe"""

from typing import Annotated

import typer

from framecost.cli import options


def probe(
    model: options.Model,
    frames: options.Frames = None,
    size: options.Size = None,
    patches: options.Patches = None,
    classes: options.Classes = None,
    backbone: options.Backbone = None,
    settings: options.Settings = None,
    at: Annotated[
        str | None, typer.Option(metavar="LAYER", help="The layer to probe. [default: the last with a time axis]")
    ] = None,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT_S,
    as_json: options.Json = False,
) -> None:
    """Find order sensitivity, causality and the temporal receptive field."""
    from framecost.bench.workers.worker import start_server

    start_server()

    from framecost.bench.planning import Request, plan
    from framecost.bench.probing.search import find_behaviour, probe_case
    from framecost.cli.output import print_facts, print_json
    from framecost.cli.running import describe_case, in_worker
    from framecost.models.registry import select
    from framecost.reports.cells import exact

    request = Request(
        frames=frames,
        size=size,
        patches=patches,
        classes=classes,
        backbones=options.split(backbone),
        device="cpu",
        options=options.model_options(settings),
    )
    results = []
    for planned in plan(select([model]), request):
        case = planned if size or patches else probe_case(planned)
        found = in_worker(find_behaviour, case, timeout, at)
        results.append(case.model_dump() | found)
        if not as_json:
            print_facts(describe_case(case) | {name: exact(value) for name, value in found.items()})
    if as_json:
        print_json(results[0] if len(results) == 1 else results)
