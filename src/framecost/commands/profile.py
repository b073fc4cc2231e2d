"""The command `framecost profile`: where one model's time goes."""

from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from framecost.commands.destination import (
    DestinationFlags,
    describe_run,
)
from framecost.commands.flags import SuiteFlags
from framecost.commands.planning import cases_of_one_model, start_workers, with_filled_batches
from framecost.commands.terminal import say, warn
from framecost.errors import InputError

if TYPE_CHECKING:
    from framecost.bench.planning.suite import Suite

TRACE_FILE = "trace.json"


def _with_cpu_for_mps(suite: "Suite") -> "Suite":
    """Put the suite on the CPU if its device would default to MPS, as on a Mac, where torch cannot profile."""
    suite.require_models()
    start_workers(suite)

    from framecost.bench.host.devices import resolve_device

    if suite.has_any("device") or resolve_device(None) != "mps":
        return suite
    warn("torch's profiler does not time MPS kernels, so this profile is of the CPU.")
    return suite.but(device="cpu")


def profile(
    *,
    suite: Annotated["Suite", SuiteFlags("effort", without=("runtime", "video", "flow"), fills_batch=True)],
    mode: Annotated[Literal["inference", "stream"], Option(help="A whole clip, or one new frame.")] = "inference",
    trace: Annotated[bool, Option("--trace", help=f"Also write {TRACE_FILE} beside the report, for Perfetto.")] = False,
    no_advice: Annotated[bool, Option("--no-advice", help="Try no fixes.")] = False,
    destination: DestinationFlags,
) -> None:
    """Show where one model's time goes, and which edits would save some."""
    run = describe_run("profile", suite.effort)
    with destination.journal("profile", run) as journal:
        case = cases_of_one_model(_with_cpu_for_mps(suite))[0].but(mode=mode)

        from framecost.bench.optimizations import optimization_named
        from framecost.bench.records.files import OwnFiles
        from framecost.bench.studies.studies import profile_study

        if case.runtime != "torch":
            raise InputError("A profile times torch's layers, and an ONNX file has none. Use `framecost table`.")
        if not optimization_named(case.optimize).shows_operators:
            raise InputError(
                f"--optimize {case.optimize} hides the layers, so they cannot be timed apart. Leave it out."
            )
        if case.device == "mps":
            raise InputError("torch's profiler does not time MPS kernels. Use --device cpu.")
        if suite.fills_batch():
            case = with_filled_batches({case: None}, suite, run, journal)[case]
        folder = journal.folder
        trace_file = (folder / TRACE_FILE).absolute() if trace and folder else None
        study = profile_study(case, run, suite.limits(), trace_file, tries_fixes=not no_advice)
        records = list(destination.measure(study, journal).values())
        # OwnFiles knows which files in the folder framecost wrote, so a file of the user's is never removed.
        our_files = OwnFiles(folder) if folder else None
        if our_files and not trace:
            # A trace that an earlier profile left here would not belong to the new report.
            our_files.remove(our_files.matching(TRACE_FILE))
        destination.deliver(records, journal, suite.labels)
    if folder and our_files:
        for name in our_files.matching(TRACE_FILE):
            say(f"Trace, for ui.perfetto.dev: {folder / name}")
