"""Which of a study's cases a folder already holds, and whether the study may write to it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from framecost.bench.counting.cases import is_built_by_user, model_digest
from framecost.bench.host.machine import describe_machine
from framecost.bench.planning.fingerprint import Sources, key_of, video_digest
from framecost.bench.planning.plan import Plan
from framecost.bench.records.case import Case
from framecost.bench.records.journal import REPLACED, Journal
from framecost.bench.records.measurements import Supplied
from framecost.bench.records.privacy import without_private
from framecost.bench.records.record import Record, Run
from framecost.bench.workers.pool import Pool
from framecost.bench.workers.terms import Limits


@dataclass(frozen=True)
class NodeKind:
    """A kind of cluster node: its name, and a text that changes whenever its hardware might."""

    name: str
    identity: str


def _built_differently(stored: Mapping[Case, Record], plan: Plan, limits: Limits) -> set[Case]:
    """The cases whose model or baseline is the user's, and is not built now as it was. No list of files can show
    that, since a factory may read anything, by any library."""
    digests: dict[Case, dict[Case, str | None]] = {}
    for case, record in stored.items():
        digests[case] = {case: record.model_digest} if record.estimated_memory_mb is not None else {}
        if record.baseline and (baseline := plan.baselines[case]):
            digests[case][baseline] = record.baseline_digest
    users = list(dict.fromkeys(each for pairs in digests.values() for each in pairs if is_built_by_user(each)))
    with Pool(limits, [case.but(device="cpu") for case in users]) as pool:
        now = dict(
            pool.map(model_digest, users, lambda case, _: case not in stored or stored[case].counted_by == "running")
        )
    return {
        case
        for case, pairs in digests.items()
        if any(each in now and (digest is None or now[each] != digest) for each, digest in pairs.items())
    }


class Worklist:
    """The key of each case, and the cases that are still to do. Without `node`, they are this machine's.

    A sweep adds to a folder of sweeps. Any other command has its folder to itself, and is refused by one that holds
    anything but its own records, unless it is to `overwrite` them or is carrying on after a stop.
    """

    def __init__(
        self,
        plan: Plan,
        run: Run,
        manners: Sequence[str],
        supplied: Mapping[Case, Supplied],
        journal: Journal,
        node: NodeKind | None,
        limits: Limits,
        is_complete: Callable[[Record], bool],
        *,
        overwrite: bool = False,
    ) -> None:
        self.plan, self.journal, self.node, self.is_sweep = plan, journal, node, run.kind == "sweep"
        self.sources = Sources(case.model for case in plan.baselines)
        carries_on = any((d.run.kind, d.run.command) == (run.kind, run.command) for d in journal.drafts.values())
        self.starts_afresh = overwrite and not carries_on
        usable = [] if self.starts_afresh else [r for r in journal.records if r.run.kind == run.kind]
        finished = {r.key: r for r in usable if not r.has_failed() and self.sources.unchanged(r.sources)}
        digest_of_video = cache(video_digest)

        def key(case: Case, manner: str) -> str:
            how = [run.kind, manner, supplied.get(case), case.video and digest_of_video(case.video)]
            return key_of(case, plan.baselines[case], how, node.identity if node else None)

        def best_key(case: Case) -> str:
            keys = (key(case, manner) for manner in manners if finished)
            return next((each for each in keys if each in finished), None) or key(case, manners[0])

        self.keys = {case: best_key(case) for case in plan.cases}
        drafts = {} if self.starts_afresh else journal.drafts
        stored = {case: found for case, key in self.keys.items() if (found := finished.get(key) or drafts.get(key))}
        self._rebuilt = _built_differently(stored, plan, limits)
        self.todo = {case for case, key in self.keys.items() if key not in finished or case in self._rebuilt}
        # The keys of the stored records that this study could have made.
        self._own = {key for case, key in self.keys.items() if case not in self.todo}
        self.todo |= {case for case, key in self.keys.items() if key in self._own and not is_complete(finished[key])}
        self.keys |= {case: key(case, manners[0]) for case in self.todo}
        for case in self.keys.keys() - self.todo:
            baseline, done = plan.baselines[case], finished[self.keys[case]]
            # Its baseline failed last time, so the comparison is still owed.
            owed = done.baseline is None or (done.latency_ms and not done.latency_ratio)
            if done.status == "ok" and owed and (baseline in self.todo or (baseline and baseline not in self.keys)):
                self.todo.add(case)
                self.keys[case] = key(case, manners[0])
        if not (overwrite or carries_on) or self.is_sweep:
            self._require_own_folder(run)

    def _require_own_folder(self, run: Run) -> None:
        others = [record for record in self.journal.records if record.run.kind != run.kind]
        if not self.is_sweep:
            others += [
                record for record in self.journal.records if record.key not in self._own and not record.has_failed()
            ]
        if others:
            raise self.journal.refuse(overwritable=not self.is_sweep)

    def remaining(self) -> list[list[Case]]:
        return [[case for case in group if case in self.todo] for group in self.plan.groups]

    def saved(self) -> dict[Case, Record]:
        """The records so far, in the plan's order."""
        saved = {record.key: record for record in self.journal.records}
        return {case: saved[key] for case, key in self.keys.items() if key in saved}

    def clear_the_way(self) -> None:
        """Set aside the records that are about to be measured again, and the drafts that cannot be carried on."""
        journal, done = self.journal, {key for case, key in self.keys.items() if case not in self.todo}
        again = {type(case)(**without_private(dict(case))) for case in self.todo} if journal.records else set()

        def is_outdated(record: Record) -> bool:
            if record.key in done or not self.is_sweep:
                return record.key not in done
            if self.node or record.node:
                return self.node is not None and record.node == self.node.name and record.case() in again
            here = describe_machine(record.device)
            # Older records do not hold the processor's model.
            machines = (here, here.model_copy(update={"cpu_model": None}))
            return record.machine in machines and record.case() in again

        drafts = {} if self.starts_afresh else journal.drafts
        keys = [self.keys[case] for case in self.todo - self._rebuilt if self.keys[case] in drafts]
        journal.keep_drafts([key for key in keys if self.sources.unchanged(drafts[key].sources)])
        if (moved := journal.set_aside(is_outdated)) and not self.starts_afresh:
            journal.warn(
                f"{moved} earlier records failed, or were made by other code or from other files, on another "
                f"or a busy machine, or at a lower effort. They are measured again, and kept in {REPLACED}."
            )
