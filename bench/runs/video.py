"""A worker's side of `framecost video`: a file from its first byte to the last view's answer, stage by stage."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import torch

from framecost.bench.host.machine import synchroniser
from framecost.bench.host.memory import settle_allocator
from framecost.bench.records.case import Case
from framecost.bench.runtimes.tuned import optimised
from framecost.bench.timing.rounds import Effort
from framecost.bench.timing.sampler import Sampler
from framecost.bench.video import reading
from framecost.bench.video.contact_sheet import write_contact_sheet
from framecost.bench.video.pictures import Picture
from framecost.bench.video.preparing import cropped, ready_to_crop, to_input
from framecost.bench.workers.worker import CaseFailure, Limits, Worker
from framecost.bench.workload.build import build
from framecost.bench.workload.call import Call
from framecost.errors import InputError, UnsupportedError

_STAGES = ("decode", "resize", "flow", "transfer", "forward")
_MOST_PASSES = 15


@dataclass(frozen=True)
class Views:
    sampler: reading.FrameSampler
    crops: int


class Pipeline:
    def __init__(self, case: Case) -> None:
        torch.set_grad_enabled(False)
        settle_allocator()
        self.case, self.workload = case, build(case)
        if self.workload.own_inputs and not self.workload.own_inputs.clip_shape():
            raise UnsupportedError(f"{case.model} brings inputs with no clip, so it cannot be fed a video.")
        self.synchronise = synchroniser([torch.device(case.device)])
        call, self.optimizations, _ = optimised(self.workload.call(), case, self.synchronise)
        self.network = call.module
        Sampler(call, self.synchronise).warm_up()
        self.stages_ms: dict[str, float] = defaultdict(float)

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.synchronise()
        self.stages_ms[name] += 1000 * (time.perf_counter() - start)

    def run(self, path: Path, views: Views) -> tuple[reading.Sampled, dict[str, float]]:
        self.stages_ms = defaultdict(float)

        def shrink(picture: Picture) -> Picture:
            with self._stage("resize"):
                return ready_to_crop(picture, self.case.size, views.crops)

        with self._stage("decode"):
            sampled = reading.sample(path, views.sampler, shrink, self.case.threads)
        self.stages_ms["decode"] -= self.stages_ms["resize"]
        for clip in sampled.indices:
            with self._stage("resize"):
                squares = list(cropped([sampled.pictures[index] for index in clip], self.case.size, views.crops))
            for view in squares:
                self._answer(view)
        return sampled, {name: self.stages_ms[name] for name in _STAGES if name in self.stages_ms}

    def _answer(self, view: Picture) -> None:
        with self._stage("transfer"):
            fed = self.workload.feed(to_input(view[None], self.case.device, self.case.dtype))
        flow = {}
        if self.workload.estimator:
            with self._stage("flow"):
                flow = {"flow": self.workload.estimator(*fed.args)}
        with self._stage("forward"):
            Call(self.network, fed.args, fed.kwargs | flow)()


@cache
def _pipeline(case: Case) -> Pipeline:
    return Pipeline(case)


def get_ready(case: Case) -> dict[str, Any]:
    return {"optimizations": _pipeline(case).optimizations}


def video_fields(case: Case, path: Path, views: Views, seconds: float, sheet: Path | None) -> dict[str, Any]:
    """The whole video is processed again and again for `seconds`, and at least once."""
    pipeline, passes, start = _pipeline(case), list[dict[str, float]](), time.monotonic()
    while not passes or (time.monotonic() - start < seconds and len(passes) < _MOST_PASSES):
        sampled, stages_ms = pipeline.run(path, views)
        passes.append(stages_ms)
    if sheet:
        write_contact_sheet(sampled, sheet)
    source = sampled.source
    return {
        "frame_count": source.frame_count,
        "width": sampled.width,
        "height": sampled.height,
        "duration_s": source.duration_s,
        "codec": source.codec,
        "decoded_by": source.decoded_by,
        "indices": sampled.indices,
        "stages_ms": {name: median(each[name] for each in passes) for name in stages_ms},
        "passes_ms": [sum(each.values()) for each in passes],
        "contact_sheet": sheet and sheet.name,
        "notes": sampled.warnings,
    }


_CONTACT_SHEETS = 6


def cost_of_videos(
    case: Case, files: Sequence[Path], views: Views, effort: Effort, limits: Limits, out: Path, *, alone: bool
) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Record fields for each file. A bad file among several is a row, and one that was named `alone` is an error."""
    worker, sheets = None, 0
    with ExitStack() as stack:
        for path in files:
            if worker is None or worker.closed:
                worker = stack.enter_context(Worker(case.threads, limits, case.device))
                try:
                    ready = worker.call(get_ready, case)
                except CaseFailure as failure:
                    raise InputError(f"{case.model}: {failure.cause}") from None
            sheet = out / f"frames-{sheets + 1}.jpg" if sheets < _CONTACT_SHEETS else None
            try:
                fields = ready | worker.call(
                    video_fields, case, path, views, effort.seconds_per_case / len(files), sheet
                )
                sheets += 1
            except CaseFailure as failure:
                if alone and failure.bad_input:
                    raise InputError(failure.cause) from None
                fields = failure.fields()
            yield path, fields
