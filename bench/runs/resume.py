"""Which of a study's cases a folder already holds, and whether the study may write to it.

A row's `key` is a digest of its case, code and machine. Its `finished_stages` is None once it is finished, and a list
while it is a draft. Its `sources` hold digests of the user's files that its model read as it ran.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from framecost.bench.counting.cases import is_built_by_user, model_digest
from framecost.bench.planning.fingerprint import key_of, video_digest
from framecost.bench.planning.sources import Sources
from framecost.bench.records.case import Case
from framecost.bench.records.journal import REPLACED, Journal
from framecost.bench.records.record import Record
from framecost.bench.records.superseding import supersedes
from framecost.bench.runs.study import Study
from framecost.bench.workers.pool import Pool
from framecost.bench.workers.terms import Limits


@dataclass(frozen=True)
class NodeKind:
    """A kind of cluster node: its name, and a text that changes whenever its hardware might."""

    name: str
    identity: str


def is_reused(study: Study, case: Case, row: Record, *, baseline_is_due: bool) -> bool:
    """Whether a finished row of this case, model and machine answers the study, so that nothing is measured.

    `baseline_is_due` means that the case's baseline has no row to reuse, and will be measured.
    """
    if row.status != "ok":
        # An unsupported case would be unsupported again. Any other failure is tried anew.
        return row.status == "unsupported"
    if baseline_is_due and _lacks_comparison(study, case, row):
        return False
    return all(stage.is_done(case, row) for stage in study.stages)


def _lacks_comparison(study: Study, case: Case, row: Record) -> bool:
    """Whether the row lacks figures because its baseline failed."""
    # The scope of a timed case has names such as "time normal", one for each effort.
    is_timed = any(name.startswith("time ") for name in study.scope(case))
    return row.baseline is None or (is_timed and row.latency_ms is not None and row.latency_ratio is None)


def current_digests(cases: Sequence[Case], limits: Limits) -> dict[Case, object]:
    """Build the user's models again, and digest them.

    The function that builds a model may read anything, so no list of files could show that the model is unchanged.
    """
    with Pool(limits, [case.but(device="cpu") for case in cases]) as pool:
        # A model may cache its clip in a global, so each gets a fresh worker.
        return dict(pool.map(model_digest, cases, needs_new_worker=lambda case, digest: True))


class Worklist:
    """The cases of a study that are still to do, and the stored rows that the others have.

    The rows are this machine's, or on a cluster those of the kind of node given as `node`. With `overwrite`, no
    stored row is used, unless the same command was stopped and now carries on.
    """

    def __init__(
        self, study: Study, journal: Journal, node: NodeKind | None = None, *, overwrite: bool = False
    ) -> None:
        self.study = study
        self.journal = journal
        self.node = node
        # This tracks the files of the models' code, to notice when they are edited.
        self.sources = Sources(study.plan.baselines)
        self.keys = self._keys()
        # A draft from this same command shows that the command was interrupted before.
        was_stopped = any(draft.run.command == study.run.command for draft in journal.drafts.by_key.values())
        # Whether everything is measured again, whatever the folder holds.
        self.starts_afresh = overwrite and not was_stopped
        # For each case, the finished rows and the draft that are of the same model and machine.
        self._stored = {} if self.starts_afresh else self._stored_rows()
        self._reused = self._reused_rows()
        self.todo = self.keys.keys() - self._reused.keys()
        self._earlier_rows = list(journal.records)
        if study.is_sweep:
            # Sweeps may share a folder with each other, but with no other kind of run.
            journal.require_only(study.run.kind)
        elif not (overwrite or was_stopped) and not all(row.has_failed() for row in self._unusable_rows()):
            # Any other study has its folder to itself, and would displace these results.
            raise journal.refusal(overwritable=True)

    def _keys(self) -> dict[Case, str]:
        """For each case, the digest that a stored row must have as its `key` to be used."""
        study = self.study
        digest_of_video = cache(video_digest)
        keys = {}
        for case in study.plan.cases:
            video = case.video and digest_of_video(case.video)
            # `supplied` is what the user said about the case, such as its label. `settings` is anything else that
            # changes what a row means, such as a seed.
            study_settings = [study.run.kind, study.settings, study.supplied.get(case), video]
            keys[case] = key_of(
                case, study.plan.baselines[case], study_settings, self.node.identity if self.node else None
            )
        return keys

    def _stored_rows(self) -> dict[Case, list[Record]]:
        """The rows that have a case's key, and whose model is still as it was."""
        cases = {key: case for case, key in self.keys.items()}
        candidates = [
            (cases[row.key], row)
            for row in (*self.journal.records, *self.journal.drafts.by_key.values())
            if row.key in cases and not row.has_failed() and self.sources.are_unchanged(row.sources)
        ]
        to_rebuild = (each for case, row in candidates for each in self._stored_digests(case, row))
        digests_now = current_digests(list(dict.fromkeys(to_rebuild)), self.study.limits)
        stored = defaultdict(list)
        for case, row in candidates:
            if all(digest and digest == digests_now[each] for each, digest in self._stored_digests(case, row).items()):
                stored[case].append(row)
        return dict(stored)

    def _stored_digests(self, case: Case, row: Record) -> dict[Case, str | None]:
        """The digest of each of the user's models that went into a row: its own, and its baseline."""
        digests = {}
        # Counting sets both the estimate and the digest, so a row without the estimate has no digest to check.
        if row.estimated_memory_mb is not None:
            digests[case] = row.model_digest
        if row.baseline and (baseline := self.study.plan.baselines[case]):
            digests[baseline] = row.baseline_digest
        return {each: digest for each, digest in digests.items() if is_built_by_user(each)}

    def _reused_rows(self) -> dict[Case, Record]:
        reused: dict[Case, Record] = {}
        # Each baseline comes before the cases that are compared with it.
        for case, baseline in self.study.plan.cases_and_baselines(self.keys).items():
            baseline_is_due = baseline not in (None, case) and baseline not in reused
            for row in self._stored.get(case, ()):
                if row.finished_stages is None and is_reused(self.study, case, row, baseline_is_due=baseline_is_due):
                    reused[case] = row
        return reused

    def _unusable_rows(self) -> list[Record]:
        """The folder's rows that this study cannot use."""
        usable = {id(row) for rows in self._stored.values() for row in rows}
        return [row for row in self.journal.records if id(row) not in usable]

    def row_to_carry_on(self, case: Case) -> Record | None:
        """The stored row or draft that has the most of what the case needs. A copy of it gets the missing stages."""

        def can_be_completed(row: Record) -> bool:
            is_compared = self.study.plan.baselines[case] is None or not _lacks_comparison(self.study, case, row)
            return row.status == "ok" and (is_compared or row.finished_stages is not None)

        def completeness(row: Record) -> tuple[int, int]:
            return sum(stage.is_done(case, row) for stage in self.study.stages), len(row.scope)

        return max(filter(can_be_completed, self._stored.get(case, ())), key=completeness, default=None)

    def remaining(self) -> list[list[Case]]:
        """The cases that are still to do, in the plan's groups. A group's cases should be timed together."""
        return [[case for case in group if case in self.todo] for group in self.study.plan.groups]

    def saved(self) -> dict[Case, Record]:
        """The study's rows so far, in the plan's order."""
        earlier = set(map(id, self._earlier_rows))
        added = {row.key: row for row in self.journal.records if id(row) not in earlier}
        rows = {case: self._reused.get(case) or added.get(key) for case, key in self.keys.items()}
        return {case: row for case, row in rows.items() if row}

    def start(self) -> None:
        """Drop the drafts that cannot be carried on, and retire the rows that must make way for new ones.

        In a sweep those are the failed rows of the cases to do. In other studies they are all rows that go unused.
        """
        drafts = (row for case in self.todo for row in self._stored.get(case, ()) if row.finished_stages is not None)
        self.journal.keep_drafts(list(drafts))
        if self.study.is_sweep:
            due = {self.keys[case] for case in self.todo}
            self.journal.retire(row for row in self.journal.records if row.has_failed() and row.key in due)
        else:
            self.journal.retire(self._unusable_rows())

    def finish(self) -> None:
        """Retire each earlier row that a row of this study supersedes.

        A row supersedes another if it is of the same case on the same hardware, and holds every kind of figure that the
        other does.
        """
        new_rows = defaultdict(list)
        for row in self.saved().values():
            new_rows[row.case()].append(row)
        saved = {id(row) for rows in new_rows.values() for row in rows}
        others = (row for row in self.journal.records if id(row) not in saved)
        superseded = [old for old in others if any(supersedes(new, old) for new in new_rows.get(old.case(), ()))]
        if superseded:
            self.journal.retire(superseded)
            self.journal.warn(f"Rows that newer ones supersede have moved to {REPLACED}: {len(superseded):,}.")
        if not self.study.is_sweep:
            self.journal.sort(list(self.keys.values()))
