"""What a gate adds to a record. A gate compares each case in the working tree with that case in a base revision.

A gate measures a case in pairs of fresh processes, one process for each side, and starts those pairs in batches. It
also compares the case's counts, which are exact: its parameters, its macs and its bytes moved.

If a cost rose, `--find-commit` searches the commits since the base for the cause, as `git bisect` does.
"""

from collections.abc import Sequence
from enum import StrEnum
from typing import Literal

from framecost.bench.records.case import Strict
from framecost.bench.records.measurements import GpuEstimate

# The costs that can rise: the counts, the median time of a call ("time"), the mean time of a call ("mean"), the device
# time ("device"), the peak memory ("memory") and the resident peak ("resident").
Quantity = Literal["counts", "time", "mean", "device", "memory", "resident"]
# Where a search through commits found a rise: at one commit ("found"), spread over several ("crept"), in none of the
# commits since the base ("elsewhere"), or it could not tell ("undecided").
ConclusionKind = Literal["found", "crept", "elsewhere", "undecided"]
# A search uses this in place of a commit's hash for the working tree.
WORKING_TREE = "working tree"
# What `--gpu` compares: the syncs, the kernels, the peak memory under CUDA's rules, and whether the case fits the GPU.
GPU_METRICS = ("syncs", "kernels", "gpu_memory", "fits")
# The kernels may rise by this much.
KERNEL_THRESHOLD_PERCENT = 10
# The `kind` of a run in which pytest's benchmarks were compared. That of `framecost gate` is "gate".
GATE_UNDER_PYTEST = "gate pytest"


class Finding(Strict):
    """The ratio of the working tree's time or memory to the base's, with the verdict on it."""

    verdict: Literal["up", "down", "unchanged", "inconclusive"]
    ratio: float
    interval: tuple[float, float]
    # The smallest change that counts, as a share of the base's figure.
    threshold: float
    # The natural log of the ratio in each pair of processes, in a list for each batch of pairs.
    log_ratios: list[list[float]]
    # For a time, how the two sides alternated: in slices of a call, or in whole calls.
    method: str | None = None

    def may_be_up(self) -> bool:
        """Whether the ratio is past the threshold, while the interval is too wide for a verdict."""
        return self.verdict == "inconclusive" and self.ratio > 1 + self.threshold


class GrownPart(Strict):
    """A layer, an operator or a line whose cost grew from `base` to `now`. `quantity` is "ms" or a count's name."""

    part: str
    quantity: str
    base: float
    now: float


class GpuComparison(Strict):
    """A case's comparison for one GPU. The working tree's figures are in the record's `estimates`."""

    base: GpuEstimate
    # Those of GPU_METRICS that rose by more than is allowed, and the lines that caused that. Memory is in bytes there.
    increases: list[str]
    grown: list[GrownPart]
    # The smallest rise in memory that counts, as a share of the base's.
    memory_threshold: float
    # Why some figures could not be compared.
    doubt: str | None = None


class CommitChange(Strict):
    """The change in a case's cost at one commit, as a search through commits found it.

    The commit is compared with `parent`, the nearest earlier commit at which the case could be run.
    """

    commit: str
    parent: str
    # The commits between the two. The case could not be run at them, so any of them may be the cause instead.
    or_skipped: list[str] = []
    # The merge that brought the commit in, if the commit is on a merged branch.
    merged_by: str | None = None
    # A change in counts fills `changes` with each count's difference. A change in time or memory has a `finding`.
    changes: dict[str, int] = {}
    finding: Finding | None = None
    grown: list[GrownPart] = []

    def is_rise(self) -> bool:
        return self.finding.ratio > 1 if self.finding else any(change > 0 for change in self.changes.values())


class Conclusion(Strict):
    """Where one quantity rose: at one commit, over several, or `elsewhere` than in the commits since the base."""

    quantity: Quantity
    kind: ConclusionKind
    # The rise over all the commits that were searched. Counts have none.
    total: Finding | None = None
    # The changes that the search confirmed at single commits.
    steps: list[CommitChange] = []
    # False if the search left some commits unexamined or undecided.
    is_complete: bool = True


class Visit(Strict):
    """A search's look at one commit.

    The commit was compared with the earlier commit `against`, and `changes` or `finding` holds the result, as in
    `CommitChange`. If the commit could not be measured, `skipped` gives the reason instead.
    """

    commit: str
    against: str | None = None
    quantity: Quantity | None = None
    changes: dict[str, int] = {}
    finding: Finding | None = None
    # Whether this visit checked one suspected commit. Other visits only choose which half of a range to search next.
    confirms: bool = False
    skipped: str | None = None


class Commit(Strict):
    """A commit that a search names. `subject` is the first line of its message.

    `number` is its distance from the base: how many commits of its history the base lacks.
    """

    subject: str
    number: int


class CommitSearch(Strict):
    """What `--find-commit` did: a conclusion for each quantity that rose, every comparison, and the commits by hash."""

    conclusions: list[Conclusion]
    visits: list[Visit]
    commits: dict[str, Commit]


class Gate(Strict):
    """One case's comparison with the base. The working tree's own figures are in the record that holds this."""

    # The case's name in the gate's summary, which is also the name that `--accept` takes.
    name: str
    # "slower" means that a time rose, and "larger" that only a count or the memory rose.
    # "new" means that only the working tree ran the case. With "vanished" only the base has it, with "broke" it fails
    # in the working tree, and with "unsupported" neither version can run it.
    verdict: Literal[
        "slower", "larger", "faster", "unchanged", "inconclusive", "new", "vanished", "broke", "unsupported"
    ]
    # The names of the counts that rose, and any of "time", "mean", "device" and "memory". Here "memory" stands for
    # the peak memory or the resident peak. With `--gpu`, any of GPU_METRICS may follow.
    increases: list[str]
    # Whether the user let this verdict pass, with `--accept`.
    accepted: bool
    # These describe the base: the revision as the user named it, its commit's hash, its figures by name, and the
    # versions of its libraries.
    revision: str
    commit: str
    base: dict[str, int | float | None]
    base_versions: dict[str, str]
    # The finding on the median call.
    time: Finding | None = None
    # The finding on the mean call. There is one only if a side has occasional slow calls, which the median would hide,
    # in every one of its processes.
    mean: Finding | None = None
    # The findings on the device time, the peak memory and the resident peak.
    device: Finding | None = None
    memory: Finding | None = None
    resident: Finding | None = None
    # Only results of earlier releases have this field. It is the finding on time with the sides alternating in whole
    # calls. Those releases stored it even when the finding in `time` came from another method.
    whole_calls: Finding | None = None
    grown: list[GrownPart] = []
    # One for each GPU that `--gpu` names, in the order of the record's `estimates`.
    gpus: list[GpuComparison] = []
    # Whether the model appears for the first time, so that the base lacks it. This is false if the base has the model
    # and fails to run it.
    is_first: bool = False
    # Whether the base should have been able to run the case, and could not.
    base_failed: bool = False
    # The search for the commits that caused the increases, if `--find-commit` asked for one.
    search: CommitSearch | None = None

    def lacks_required_comparison(self) -> bool:
        """Whether the base failed to run the case, and the user has not accepted that."""
        return self.base_failed and not self.accepted

    def fails(self) -> bool:
        return self.verdict in ("slower", "larger", "vanished", "broke") and not self.accepted

    def compared(self) -> bool:
        """Whether both sides ran the case."""
        return self.verdict not in ("new", "vanished", "broke", "unsupported")


class Overall(StrEnum):
    """The result of a whole gate. Each value is what the summary's heading shows."""

    FAILED = "failed"
    ALL_NEW = "nothing to compare yet"
    NONE_COMPARED = "nothing was compared"
    SOME_UNCOMPARED = "not all was compared"
    INCONCLUSIVE = "inconclusive"
    PASSED = "passed"


def overall(gates: Sequence[Gate]) -> Overall:
    """The result of a whole gate, from the comparisons of its cases."""
    if any(gate.fails() for gate in gates):
        return Overall.FAILED
    if not any(gate.compared() for gate in gates):
        new_cases = [gate for gate in gates if gate.verdict == "new"]
        if new_cases and all(gate.is_first or gate.accepted for gate in new_cases):
            return Overall.ALL_NEW
        return Overall.NONE_COMPARED
    if any(gate.lacks_required_comparison() for gate in gates):
        return Overall.SOME_UNCOMPARED
    if any(gate.verdict == "inconclusive" and not gate.accepted for gate in gates):
        return Overall.INCONCLUSIVE
    return Overall.PASSED
