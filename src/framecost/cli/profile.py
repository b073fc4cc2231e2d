"""framecost profile"""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from framecost.cli import options
from framecost.cli.axes import Selection
from framecost.cli.options import spread
from framecost.cli.output import say
from framecost.cli.presenting import Destination, describe_run
from framecost.errors import InputError

TRACE = "trace.json"


@spread("destination")
@spread("selection", without=("runtime", "video", "flow"))
def profile(
    *,
    models: options.Models = None,
    selection: Selection,
    mode: Annotated[Literal["inference", "stream"], Option(help="A whole clip, or one new frame.")] = "inference",
    trace: Annotated[bool, Option("--trace", help=f"Also write {TRACE} beside the report, for Perfetto.")] = False,
    effort: options.Effort = "normal",
    destination: Destination,
) -> None:
    """Show where one model's time and bytes go."""
    selection, models, _, labels = selection.without_labels(models)
    names, run = options.required(selection.names(models)), describe_run("profile", effort)
    with destination.journal("profile", run) as journal:
        case = selection.of_one_model(names)[0].but(mode=mode)

        from framecost.bench.records.files import OwnFiles
        from framecost.bench.runs.stages import profile_study
        from framecost.bench.runtimes import runtime_named

        if case.runtime != "torch":
            raise InputError("A profile times torch's layers, and an ONNX file has none. Use `framecost table`.")
        if not runtime_named(case.optimize).shows_operators:
            raise InputError(
                f"--optimize {case.optimize} hides the layers, so they cannot be timed apart. Use another."
            )
        if case.device == "mps":
            raise InputError("torch's profiler does not time MPS kernels. Use --device cpu.")
        file = (journal.folder / TRACE).absolute() if trace and journal.folder else None
        records = list(destination.measure(profile_study(case, run, selection.limits, file), journal).values())
        own = OwnFiles(journal.folder) if journal.folder else None
        if own and not trace:
            own.remove(own.matching(TRACE))
        destination.deliver(records, journal, labels)
    for name in own.matching(TRACE) if own else ():
        say(f"Trace, for ui.perfetto.dev: {Path(journal.folder or '', name)}")
