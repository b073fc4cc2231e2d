"""What a command wants measured: its cases, and the stages that they go through."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Protocol

from framecost.bench.planning.plan import Plan
from framecost.bench.planning.sources import Sources
from framecost.bench.records.case import Case
from framecost.bench.records.journal import Journal
from framecost.bench.records.measurement import Measurement
from framecost.bench.records.measurements import Supplied
from framecost.bench.records.record import Record, Run
from framecost.bench.workers.pool import Pool
from framecost.bench.workers.terms import Limits

# A plan's cases, in groups that should be timed together.
Groups = Sequence[Sequence[Case]]


class Pipeline(Protocol):
    """What a stage sees of the pipeline that runs it."""

    study: "Study"
    journal: Journal
    # The current batch's records, as far as they have been measured.
    rows: dict[Case, Record]
    # The workers that run untimed jobs side by side.
    pool: Pool
    # The temporary folder of the ONNX files that runtimes other than torch load.
    exports: Path
    # This tracks the files of the models' code, to notice when they are edited.
    sources: Sources
    # Whether the user has asked for everything to be measured again.
    starts_afresh: bool

    def add(self, measured: Mapping[Case, Sequence[Measurement]]) -> None:
        """Take the current stage's results for some cases."""

    def progress(self, share: float, position: int = 1, rounds: int = 1) -> None:
        """Report how far the current stage is in round number `position` out of `rounds`."""


class Stage(ABC):
    """One kind of measurement."""

    # The stage's name in a draft's list of finished stages, and in a row's scope.
    name: str
    # What the progress bar shows.
    title: str
    # Whether the stage leaves temporary files for later stages. If so, it also runs for a baseline that gets no row,
    # and runs again when a stopped command carries on.
    prepares = False
    # Whether the stage takes about as long as the study's final one, so that a sweep's progress bar moves during it.
    is_long = False
    # The type of measurement that the stage adds to a row, such as a timing. It is set if a row must lose that type's
    # fields before the stage runs on it again.
    fills: type[Measurement] | None = None

    @abstractmethod
    def run(self, pipeline: Pipeline, cases: list[Case]) -> None:
        """Measure the cases, and give every one to `pipeline.add` as soon as it is measured or has failed."""

    def scope(self, case: Case) -> dict[str, str]:
        """What the stage adds to a row's scope: the names of its measurements, each with its settings.

        Each name is the stage's own, or starts with that and a space.
        """
        return {self.name: ""}

    def is_still_good(self, record: Record) -> bool:
        """Whether what the stage measured for a stored row can be used, as when its files are still there."""
        return True

    def is_done(self, case: Case, record: Record) -> bool:
        """Whether a stored row already holds usable results for all that the stage would measure."""
        return self.scope(case).items() <= record.scope.items() and self.is_still_good(record)

    def without_results(self, record: Record) -> Record:
        """The row as it was before this stage, so that the stage can run again."""
        if self.fills is None:
            return record
        others = {name: settings for name, settings in record.scope.items() if name.split()[0] != self.name}
        return record.without(self.fills).but(scope=others)


def all_together(groups: Groups) -> Iterator[list[Case]]:
    """Put all the cases in one batch, which goes through the stages together."""
    yield list(chain(*groups))


@dataclass(frozen=True)
class Study:
    """A command's cases and stages.

    The first stage does the counting. A baseline that gets no row goes only through that stage and those that set
    `prepares`, although a timing stage also calls it for comparison.
    """

    plan: Plan
    stages: Sequence[Stage]
    # The command that is running, with its kind, such as "sweep". Every row stores it.
    run: Run
    # The workers' limits of time and memory.
    limits: Limits
    # Anything else that changes what a row means, such as a seed. Rows with other settings are never reused.
    settings: str = ""
    # What the user said about each case, such as its label or its accuracy. A row stores this without measuring it.
    supplied: Mapping[Case, Supplied] = field(default_factory=dict)
    # This splits the cases into batches, each of which goes through all the stages before the next starts. These are
    # batches of cases, and unrelated to --batch.
    batches: Callable[[Groups], Iterator[list[Case]]] = all_together

    @property
    def is_sweep(self) -> bool:
        """Whether it shares its folder with other sweeps. Any other study has its folder to itself."""
        return self.run.kind == "sweep"

    def scope(self, case: Case) -> dict[str, str]:
        return {name: settings for stage in self.stages for name, settings in stage.scope(case).items()}
