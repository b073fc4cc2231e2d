"""The stage that exports cases to ONNX for a runtime other than torch, and checks the exports.

The files go to the pipeline's temporary folder, `exports`. With --export they are also kept in a folder of the user's.
`OwnFiles` tracks the files that framecost wrote there, so that it overwrites none of the user's. The pipeline is what
takes a study through its stages, and its `rows` hold each case's record so far.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from framecost.bench.records.case import Case
from framecost.bench.records.files import OwnFiles, unnumbered
from framecost.bench.records.measurements import Exported
from framecost.bench.records.record import Record
from framecost.bench.runs.stages import Job, Untimed
from framecost.bench.runs.study import Pipeline, Stage
from framecost.bench.runtimes import runtime_of
from framecost.bench.runtimes.exported import ExportRuntime
from framecost.bench.streams.shipping import keep_stream, prepare_stream
from framecost.bench.workload.export import as_exported, export_case, keep_export
from framecost.bench.workload.footage import Footage

_INT8_NOT_KEPT_NOTE = "Its int8 file is not kept, as it was calibrated on synthetic clips. Give `--video FILE`."


def check_export(case: Case, folder: Path, footage: Footage) -> Exported:
    """Run the case's export in `folder` on its runtime, and compare the output with torch's."""
    runtime = runtime_of(case)
    assert isinstance(runtime, ExportRuntime)
    return runtime.check(case, folder, footage)


def _is_exported(case: Case) -> bool:
    return case.runtime != "torch"


def _as_checked(case: Case) -> Case:
    """The case with only the settings that can change its export's output."""
    # `as_exported` resets every setting that has no bearing on the ONNX file.
    return as_exported(case).but(runtime=case.runtime, dtype=case.dtype, threads=case.threads)


@dataclass
class Export(Stage):
    """Writes and checks the files that later stages load. A failure gives the case a failed row.

    `footage` holds the videos for calibrating and checking. If `keep` names a folder, the files are copied to it.
    """

    footage: Footage
    keep: Path | None = None
    # A draft lists the stage by its `name`, and the progress bar shows its `title`.
    name = "export"
    title = "Exporting"
    # Later stages need this one's temporary files. So it also runs for a baseline that gets no row, and runs again when
    # a stopped command carries on.
    prepares = True

    def run(self, pipeline: Pipeline, cases: list[Case]) -> None:
        # A row's `sources` are the user's files that its model depends on. The videos that calibration reads would be
        # added to them, so the sources are saved here and put back afterwards.
        sources = {case: pipeline.rows[case].sources for case in cases}
        # Each job comes with a function that resets the settings which do not matter to it, so that equal cases share
        # one run, and with a function that says which cases it applies to. The last job writes the first state and the
        # settings that a shipped stream needs.
        jobs: list[tuple[Job, Callable[[Case], Case], Callable[[Case], bool]]] = [
            (partial(export_case, folder=pipeline.exports), as_exported, _is_exported),
            (partial(check_export, folder=pipeline.exports, footage=self.footage), _as_checked, _is_exported),
            (partial(prepare_stream, folder=pipeline.exports, footage=self.footage), _as_checked, self._ships_stream),
        ]
        for job, case_to_run, applies in jobs:
            cases = [case for case in cases if pipeline.rows[case].status == "ok"]
            # An `Untimed` stage runs the job on cases side by side, and adds the results to the pipeline's rows.
            stage = Untimed(self.name, self.title, job, case_to_run, applies, ends_command=lambda *_: False)
            stage.run(pipeline, cases)
        for case in cases:
            row = pipeline.rows[case] = pipeline.rows[case].but(sources=sources[case])
            # An int8 model has `calibrated_on`, which names the clips that set its ranges. If those were synthetic, the
            # row has no `exported_file` to keep.
            if self.keep and row.status == "ok" and not row.exported_file and row.calibrated_on:
                pipeline.rows[case] = row.adding(Exported(notes=[_INT8_NOT_KEPT_NOTE]))
            if self.keep and row.status == "ok" and _has_an_export(row):
                destination = OwnFiles(self.keep)
                # `keep_export` and `keep_stream` copy files to the user's folder, and return their names there.
                name = keep_export(pipeline.exports / (row.exported_file or ""), destination)
                stream_files = (
                    keep_stream(case, pipeline.exports, name, destination) if self._ships_stream(case) else []
                )
                pipeline.rows[case] = row.but(
                    exported_file=name, export_folder=str(self.keep), stream_files=stream_files
                )

    def scope(self, case: Case) -> dict[str, str]:
        """What this stage adds to a row's scope: its name, or nothing for a case that torch runs."""
        return super().scope(case) if _is_exported(case) else {}

    def _ships_stream(self, case: Case) -> bool:
        return bool(self.keep) and _is_exported(case) and case.mode == "stream"

    def is_still_good(self, record: Record) -> bool:
        """Whether a stored row can be reused, which requires that the files kept for it are still there."""
        if not (self.keep and record.status == "ok" and _has_an_export(record)):
            return True
        # A stream is shipped with a script and its settings. The user may edit those, so they need only exist.
        if not all((self.keep / name).exists() for name in record.stream_files):
            return False
        # The export itself must be unchanged. Its name may have been given a number, to avoid a file of the user's.
        # `matching` lists framecost's unchanged files whose names, without that number, match a regular expression.
        return bool(OwnFiles(self.keep).matching(re.escape(unnumbered(record.exported_file or ""))))


def _has_an_export(record: Record) -> bool:
    """Whether the row has a file to keep. The user's own ONNX file needs no copy, unless it was quantised."""
    # A row is counted by "graph" if its model is the user's own ONNX file.
    return bool(record.exported_file and (record.calibrated_on or record.counted_by != "graph"))


def export_stages(cases: list[Case], footage: Footage | None = None, keep: Path | None = None) -> list[Stage]:
    """The export stage, or none if torch runs all the cases. Without `footage`, int8 is calibrated on any --video."""
    video = next((case.video for case in cases), None)
    footage = footage or Footage.of([Path(video)] if video else [], cases)
    return [Export(footage, keep)] if any(map(_is_exported, cases)) else []
