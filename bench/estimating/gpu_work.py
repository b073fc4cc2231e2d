"""Count a case's syncs and kernels on a GPU, each by its site. A model that needs values is really run."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from framecost.bench.counting.cases import RANDOM_LAYERS_DOUBT, has_random_macs
from framecost.bench.estimating.model_state import NoEstimate
from framecost.bench.estimating.replay import Replay, ReplayOptions, on_the_cpu, replay_case
from framecost.bench.estimating.sites import Site
from framecost.bench.host.user_code import describe, is_our_refusal
from framecost.bench.planning.gpus import Gpu
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Synced
from framecost.bench.workload.build import build_shapes
from framecost.models.registry import lookup


def why_no_replay(case: Case) -> str | None:
    """Say why the case's settings allow no replay, or return None if they allow one."""
    # A "graph" is a model that was given as an ONNX file.
    if lookup(case.model).is_graph or (case.runtime, case.optimize) != ("torch", "none"):
        return "Estimates are for a torch module in plain torch. Leave out --runtime and --optimize."
    if case.mode == "stream":
        return "A stream has no estimate. Use `--mode inference` for one window."
    return None


def why_replay_failed(error: BaseException) -> str:
    if isinstance(error, NoEstimate):
        return str(error)
    if is_our_refusal(error):
        return f"It has no estimate. {error}"
    return f"It has no estimate, as it does not run on shapes alone. Measure it on the GPU. {describe(error)}"


def _replay_on_shapes_or_values(case: Case, has_flash: bool) -> Replay:
    try:
        return replay_case(case, ReplayOptions(has_flash=has_flash, by_site=True))
    except (Exception, SystemExit) as error:
        if isinstance(error, NoEstimate) or is_our_refusal(error):
            raise
        with suppress(Exception, SystemExit):
            replay = replay_case(case, ReplayOptions(has_flash=has_flash, by_site=True, on_values=True))
            replay.values_needed_at = describe(error)
            return replay
        raise


def replay_by_site(case: Case, *, has_flash: bool = True) -> Replay:
    """Replay the case with its syncs and its sites: on shapes, or else on values. Raises if no replay stands for it."""
    replay = _replay_on_shapes_or_values(case, has_flash)
    # A model that reads random numbers may choose its layers by them, and one replay then does not stand for all calls.
    if replay.reads_random_numbers:
        cpu_case = on_the_cpu(case)
        if has_random_macs(cpu_case, build_shapes(cpu_case)):
            raise NoEstimate(f"It has no estimate. {RANDOM_LAYERS_DOUBT}")
    return replay


class ReplayedGroup(NamedTuple):
    """GPUs that would all run the same operators, with their replay by site or the error that it raised."""

    gpus: list[Gpu]
    has_flash: bool
    outcome: Replay | BaseException


def replays_for(case: Case, gpus: Sequence[Gpu]) -> list[ReplayedGroup]:
    """Replay the case once for each group of the GPUs that needs a replay of its own."""

    def outcome_of(has_flash: bool) -> Replay | BaseException:
        try:
            return replay_by_site(case, has_flash=has_flash)
        except (Exception, SystemExit) as error:
            return error

    with_flash = outcome_of(has_flash=True)
    # GPUs from before Ampere have no flash attention, which matters only to some models.
    flash_mattered = isinstance(with_flash, Replay) and with_flash.flash_mattered
    older_gpus = [gpu for gpu in gpus if flash_mattered and not gpu.is_ampere_or_later]
    groups = []
    if other_gpus := [gpu for gpu in gpus if gpu not in older_gpus]:
        groups.append(ReplayedGroup(other_gpus, True, with_flash))
    if older_gpus:
        groups.append(ReplayedGroup(older_gpus, False, outcome_of(has_flash=False)))
    return groups


def by_line(amounts: Counter[Site]) -> dict[str, int]:
    """Add up amounts by their FILE:LINE, and put the largest first."""
    totals: Counter[str] = Counter()
    for site, amount in amounts.items():
        totals[site.where()] += amount
    return dict(totals.most_common())


def find_syncs(case: Case) -> Synced:
    """Find the lines at which the host would wait for a GPU. They are unknown if the case cannot be replayed."""
    plain_case = case.but(optimize="none")
    if why_no_replay(plain_case) is None:
        with suppress(Exception, SystemExit):
            return Synced(syncs_by_line=by_line(replay_by_site(plain_case).syncs))
    return Synced()
