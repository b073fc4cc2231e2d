"""The cost of real videos: each file from its first byte to the last view's answer. A view is one crop of one clip."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from statistics import median

from framecost.bench.planning.plan import Plan
from framecost.bench.records.case import Case
from framecost.bench.records.files import OwnFiles, unnumbered
from framecost.bench.records.measurements import Setup, Supplied, VideoCost
from framecost.bench.records.record import Run
from framecost.bench.runs.stages import Count, Job, RunsAlone
from framecost.bench.runs.study import Pipeline, Study
from framecost.bench.studies.exporting import export_stages
from framecost.bench.studies.studies import LATER_CALLS
from framecost.bench.timing.effort import EFFORTS
from framecost.bench.timing.later_calls import require_equal_work
from framecost.bench.timing.ready import ReadyWorkload
from framecost.bench.video import reading
from framecost.bench.video.contact_sheet import contact_sheet
from framecost.bench.video.container import Picture
from framecost.bench.video.preparing import cropped, ready_to_crop, to_input
from framecost.bench.workers.terms import Limits
from framecost.bench.workload.build import require_reads_clips
from framecost.bench.workload.call import Call
from framecost.bench.workload.footage import Footage
from framecost.bench.workload.variations import Variations
from framecost.errors import UnsupportedError
from framecost.models.protocol import Protocol

# The steps in processing a video, which `stages_ms` stores. "flow" is the computing of optical flow.
_STEPS = ("decode", "resize", "flow", "transfer", "forward")
# A video is processed at most this many times.
_MOST_PASSES = 15
# The first few videos each get a contact sheet, which is one picture of all their sampled frames.
_CONTACT_SHEETS = [f"frames-{number}.jpg" for number in range(1, 7)]


@dataclass(frozen=True)
class Views:
    """How the views of a video are taken: the sampler of its clips, and the number of crops of each."""

    sampler: reading.FrameSampler
    crops: int


class _VideoRunner:
    """A warm model in a worker, with a clock around each step from a file to its answers."""

    def __init__(self, case: Case, exports: Path) -> None:
        require_reads_clips(case)
        # `ready` is the workload together with what it needs to be timed, such as its device.
        self.ready = ReadyWorkload.built(case)
        self.case = case
        self.workload = self.ready.workload
        self.synchronise = self.ready.synchronise
        # A user's factory may return inputs of its own. A video can replace only a clip among them.
        if self.workload.own_inputs and not self.workload.own_inputs.clip_shape():
            raise UnsupportedError(f"{case.model} brings inputs with no clip, so it cannot be fed a video.")
        # This refuses a model that takes optical flow, if the library that computes flow is missing.
        self.workload.require_flow()
        # This applies the case's optimization, or loads its ONNX file from the folder `exports`.
        self.ready.prepare(exports=exports)
        self.ready.warm_up()
        self._seeds = itertools.count()
        self.stages_ms: dict[str, float] = defaultdict(float)

    @contextmanager
    def _timed_step(self, name: str) -> Iterator[None]:
        """Add the time of the enclosed code to the step `name`."""
        start = time.perf_counter()
        yield
        self.synchronise()
        self.stages_ms[name] += 1000 * (time.perf_counter() - start)

    def run(self, path: Path, views: Views) -> tuple[reading.Sampled, dict[str, float]]:
        """Process a video once. Returns its sampled frames, and the time of each step."""
        self.stages_ms = defaultdict(float)

        def shrink(picture: Picture) -> Picture:
            """Resize a decoded frame to the size from which the crops are cut."""
            with self._timed_step("resize"):
                return ready_to_crop(picture, self.case, views.crops)

        with self._timed_step("decode"):
            sampled = reading.sample(path, views.sampler, shrink, self.case.threads)
        # Frames are resized while the file is being decoded, and that time must not count twice.
        self.stages_ms["decode"] -= self.stages_ms["resize"]
        # Each clip is a list of the frames' indices.
        for clip in sampled.indices:
            with self._timed_step("resize"):
                crops = list(cropped([sampled.pictures[index] for index in clip], self.case, views.crops))
            for view in crops:
                self._run_view(view)
        return sampled, {name: self.stages_ms[name] for name in _STEPS if name in self.stages_ms}

    def _run_view(self, view: Picture) -> None:
        with self._timed_step("transfer"):
            # `to_input` moves the frames to the device and normalises them. `feed` makes the model's call on them.
            call = self.workload.feed(to_input(view[None], self.case.device, self.case.tensor_type()))
        if self.ready.is_users:
            # The same video is processed several times, and a cache in the user's model must not answer in the model's
            # place. So each call gets a copy of the clip with different faint noise.
            call = Variations(call, seed=next(self._seeds))()
        flow = {}
        # A model that takes optical flow has an estimator, which computes the flow from the clip.
        if self.workload.estimator:
            with self._timed_step("flow"):
                flow = {"flow": self.workload.estimator(*call.args)}
        with self._timed_step("forward"):
            Call(self.ready.call.module, call.args, call.kwargs | flow)()


# A worker builds each model once, and uses it for all its videos.
_video_runner = cache(_VideoRunner)


def _without_video(case: Case) -> Case:
    return case.but(video=None)


def _build_and_warm_up(case: Case, exports: Path) -> Setup:
    """Build the case's model in this worker, before any video. Returns a description of how it is run."""
    return _video_runner(_without_video(case), exports).ready.setup()


def _cost_of_video(case: Case, views: Views, seconds: float, sheet: Path | None, exports: Path) -> VideoCost:
    """Process the whole video again and again for `seconds`, and at least once.

    `sheet` is the file for the contact sheet, if this video gets one.
    """
    runner = _video_runner(_without_video(case), exports)
    passes = list[dict[str, float]]()
    start = time.monotonic()
    while not passes or (time.monotonic() - start < seconds and len(passes) < _MOST_PASSES):
        sampled, stages_ms = runner.run(Path(case.video or ""), views)
        passes.append(stages_ms)
    # This raises if the model's calls stopped doing the same work, as when it caches its results.
    require_equal_work(runner.ready.setup())
    source = sampled.source
    return VideoCost(
        frame_count=source.frame_count,
        width=sampled.width,
        height=sampled.height,
        duration_s=source.duration_s,
        codec=source.codec,
        # This says whether the frames were read by seeking, in sequence, or from image files.
        decoded_by=source.decoded_by,
        indices=sampled.indices,
        stages_ms={name: median(each[name] for each in passes) for name in stages_ms},
        passes_ms=[sum(each.values()) for each in passes],
        # `OwnFiles` writes in a folder without overwriting a file of the user's, and returns the name that it used.
        contact_sheet=OwnFiles(sheet.parent).write(sheet.name, contact_sheet(sampled)) if sheet else None,
        notes=sampled.warnings,
    )


def video_study(
    variants: Sequence[Case],
    files: Sequence[Path],
    views: Views,
    run: Run,
    limits: Limits,
    *,
    alone: bool,
    export: Path | None = None,
) -> Study:
    """A study with a case for each file and each of `variants`, which are cases that differ in how the model runs.

    A bad file gets a failed row. With `alone`, which means that the user named just that file, it ends the command.
    `run` describes the command, and `export` is a folder in which to keep any exports.
    """
    cases = [case.but(video=str(file)) for case in variants for file in files]
    sampler = views.sampler
    # A dense sampler takes frames that are `stride` apart. The other kind spreads its frames over the whole video.
    stride = sampler.stride if sampler.kind == "dense" else None
    # The rows store these settings as the user gave them.
    supplied = Supplied(views=(sampler.clips, views.crops), sampler=sampler.kind, stride=stride)

    def job_for(pipeline: Pipeline, case: Case) -> Job:
        """Make the job that times one case. The pipeline, which runs the study, has the journal and the exports."""
        folder = pipeline.journal.folder
        # A stored name may have been given a further number, to avoid a file of the user's. That number is ignored.
        names_in_use = {unnumbered(r.contact_sheet or "") for r in pipeline.journal.records}
        name = next((name for name in _CONTACT_SHEETS if name not in names_in_use), None)
        # A sheet shows only the video's frames, so the cases on the first runtime write it for all.
        sheet = folder.absolute() / name if folder and name and case.runtime == variants[0].runtime else None
        return partial(
            _cost_of_video,
            views=views,
            seconds=EFFORTS[run.effort].seconds_per_case / len(files),
            sheet=sheet,
            exports=pipeline.exports,
        )

    # An int8 export is calibrated on clips from these same videos, cut by the same sampler.
    footage = Footage.of(list(files), cases, asked=Protocol(sampler=sampler.kind, stride=stride))
    exporting = export_stages(cases, footage, keep=export)
    stages = [
        # The counts do not depend on the video, so the files share one count.
        Count(case_to_run=_without_video),
        # This stage checks that a user's model does the same work in its later calls as in its first.
        LATER_CALLS,
        *exporting,
        # This stage runs one case at a time. It calls `setup` first in each new worker.
        RunsAlone(
            name="video", title="Timing", job_for=job_for, setup=_build_and_warm_up, bad_input_ends_command=alone
        ),
    ]
    # `Plan.alone` gives the cases no baselines. A stored row is reused only if it has the same `settings`.
    return Study(Plan.alone(cases), stages, run, limits, settings=run.effort, supplied=dict.fromkeys(cases, supplied))
