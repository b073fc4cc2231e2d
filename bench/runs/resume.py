"""Which of a sweep's cases are still to be measured."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from framecost.bench.host.machine import describe_machine
from framecost.bench.planning.fingerprint import key_of
from framecost.bench.records.case import Case
from framecost.bench.records.journal import REPLACED, Journal
from framecost.bench.records.privacy import without_paths
from framecost.bench.records.record import Record
from framecost.bench.timing.rounds import EFFORTS


@dataclass(frozen=True)
class Place:
    """A kind of cluster node: its name, and a text that changes whenever its hardware might."""

    name: str
    identity: str


class Worklist:
    """`manner` is an effort, or "counts". Without `place`, the cases are this machine's."""

    def __init__(
        self, baselines: Mapping[Case, Case | None], records: Sequence[Record], manner: str, place: Place | None = None
    ) -> None:
        self.baselines, self.manner, self.place = baselines, manner, place
        # A record from a more thorough run is as good as done.
        manners = ["counts", *EFFORTS]
        finished = {record.key: record for record in records if record.status in ("ok", "unsupported")}
        manners = manners[manners.index(manner) :] if finished else [manner]
        self.keys: dict[Case, str] = {}
        for case in baselines:
            keys = (self._key(case, each) for each in manners)
            self.keys[case] = next((key for key in keys if key in finished), None) or self._key(case, manner)
        self.todo = {case for case, key in self.keys.items() if key not in finished}
        for case, baseline in baselines.items():
            # Its baseline failed last time, so the comparison is still owed.
            if case not in self.todo and baseline in self.todo:
                done = finished[self.keys[case]]
                if done.status == "ok" and (done.baseline is None or (done.latency_ms and not done.latency_ratio)):
                    self.todo.add(case)
                    self.keys[case] = self._key(case, manner)

    def _key(self, case: Case, manner: str) -> str:
        return key_of(case, self.baselines[case], manner, self.place.identity if self.place else None)

    def remaining(self, groups: Sequence[Sequence[Case]]) -> list[list[Case]]:
        return [[case for case in group if case in self.todo] for group in groups]

    def with_baselines(self, cases: Iterable[Case]) -> dict[Case, Case | None]:
        """Each case after its baseline, and each once."""
        return {each: self.baselines[each] for case in cases for each in (self.baselines[case], case) if each}

    def saved(self, journal: Journal) -> list[Record]:
        """In the sweep's order."""
        saved = {record.key: record for record in journal.records}
        return [saved[key] for key in self.keys.values() if key in saved]

    def set_aside_outdated(self, journal: Journal, warn: Callable[[str], None]) -> None:
        def is_from_here(record: Record) -> bool:
            if self.place or record.node:
                return self.place is not None and record.node == self.place.name
            return record.machine == describe_machine(record.device)

        again = {Case.model_validate(without_paths(dict(case))) for case in self.todo} if journal.records else ()
        if moved := journal.set_aside(lambda record: record.case() in again and is_from_here(record)):
            warn(
                f"{moved} earlier records failed, or were made by other code, on another machine or at a lower "
                f"effort. They are measured again, and kept in {REPLACED}."
            )
