"""Time the tokens that a video-language model generates after its first."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from framecost.bench.records.case import Case
from framecost.bench.records.language import TokenCosts
from framecost.bench.records.statistics import latency
from framecost.bench.records.superseding import scope_at_effort
from framecost.bench.runs.study import Pipeline, Stage
from framecost.bench.timing.effort import Effort
from framecost.bench.timing.first_calls import inspect_first_calls
from framecost.bench.timing.ready import ReadyWorkload
from framecost.bench.timing.stopwatch import Sampler
from framecost.bench.workers.terms import CaseFailure, Limits
from framecost.bench.workers.worker import Worker
from framecost.models.outside.video_language import Cache, VideoLanguage


def time_tokens(case: Case) -> TokenCosts:
    """Generate the case's tokens in this worker. Returns their mean time, and the peak memory at the last of them."""
    ready = ReadyWorkload.built(case)
    module = ready.workload.module
    # `plain` is the unoptimised model's call, whose keyword arguments hold the video and the prompt.
    inputs = ready.workload.plain.kwargs
    device = ready.device
    assert isinstance(module, VideoLanguage)
    # Libraries such as cuBLAS are made to allocate their scratch space now, so that it can be left out of the peak.
    workspace_bytes = device.take_workspaces()

    def generate(steps: Iterator[Cache], count: int) -> None:
        """Generate `count` tokens. `steps` computes one token at each `next`, and yields the key-value cache."""
        for _ in range(count):
            next(steps)

    # A few tokens warm the model up. Then it starts anew, and reads the prompt up to the first token untimed.
    generate(module.generating(**inputs), count=3)
    steps = module.generating(**inputs)
    generate(steps, count=1)
    device.reset_peak()
    sampler = Sampler(partial(generate, steps, count=1), ready.synchronise)
    assert case.new_tokens is not None
    # A sample is the mean time of a `block` of calls, each of which makes one token. Sampling for 0 s gives one sample.
    sampler.block = case.new_tokens
    found = TokenCosts(token_ms=sampler.samples_ms(seconds=0)[0])
    if device.is_accelerator:
        return found.but(token_memory_mb=(device.peak_bytes() - workspace_bytes) / 1e6)
    # On a CPU the peak comes from torch's profiler, which sees only new allocations. Each token allocates the
    # key-value cache anew, so two tokens show all of it.
    # `held_bytes` is the size of the weights and inputs, which were allocated before and are added to the peak.
    two_tokens = partial(generate, steps, count=2)
    profiled = inspect_first_calls(two_tokens, module, ready.workload.held_bytes(), most_calls=1)
    return found.but(token_memory_mb=profiled.peak_memory_mb)


@dataclass
class Generate(Stage):
    """Times the tokens after a video-language model's first, in several fresh workers, one at a time."""

    effort: Effort
    # Records list the stage by `name`, and the progress bar shows `title`.
    name = "generate"
    title = "Timing new tokens"
    # `TokenCosts` declares the record's fields that this stage sets. They are cleared before the stage runs again.
    fills = TokenCosts

    def scope(self, case: Case) -> dict[str, str]:
        # `new_tokens` is the number of tokens that the user has asked to time after the first.
        return scope_at_effort(self.name, self.effort.name) if case.new_tokens else {}

    def run(self, pipeline: Pipeline, cases: list[Case]) -> None:
        # The pipeline needs a list of measurements for every case. A case without new tokens gets an empty one.
        pipeline.add({case: [] for case in cases if not case.new_tokens})
        generating = [case for case in cases if case.new_tokens]
        for done, case in enumerate(generating, 1):
            # This frees the memory of the earlier stages' workers.
            pipeline.pool.end_workers()
            try:
                pipeline.add({case: [self._timed(case, pipeline.study.limits)]})
            except CaseFailure as failure:
                pipeline.add({case: [failure.outcome()]})
            pipeline.progress(done / len(generating))

    def _timed(self, case: Case, limits: Limits) -> TokenCosts:
        answers = []
        for _ in range(self.effort.min_processes):
            with Worker(case.threads, limits, case.device) as worker:
                answers.append(worker.call(time_tokens, case))
        # This gives the median of the workers' times, with its confidence interval.
        token_ms, interval = latency([[answer.token_ms] for answer in answers if answer.token_ms is not None])
        return answers[0].but(token_ms=token_ms, token_interval_ms=interval)
