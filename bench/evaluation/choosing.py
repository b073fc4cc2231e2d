"""Choose among the possible matchings of labels to a model's outputs, by testing them against its predictions.

A matching gives each label the index of an output. A wrong one would give a plausible but wrong accuracy. So the
accuracy is withheld if the predictions cannot tell two matchings apart, or if they refute one that was only guessed.

An assignment is any table that gives each label an output, such as a matching's `outputs`. Its hits are the videos for
which the model's top output is the one that the table gives to the video's label. A matching also says `how` it was
made, such as "sorted order", and `is_by_number` if the labels are numbers that were taken for the outputs' indices.
It `is_guess` if neither the user nor the model has stated it.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.stats import binom

from framecost.bench.evaluation.classes import GIVE_A_MAP, Label, Matching, Unmatched

# For each label and output: the number of videos with that label for which that output ranked first.
Answers = Counter[tuple[Label, int]]
# The index of each label's output.
Assignment = Mapping[Label, int]

# This and GIVE_A_MAP are sentences that tell the user how to settle the matching.
_GIVE_NUMBERS = "Give --class-map FILE, with a line `NUMBER NAME` for each output, numbered as the labels are."
# The p-values below which the sign test and the permutation test are significant.
_SIGN_TEST_LEVEL = 0.01
_PERMUTATION_TEST_LEVEL = 0.02
# The permutation test shuffles the answers this many times.
_PERMUTATIONS = 200
# The permutation test is used for data sets of up to this many videos. They are too small for cross-validation, which
# fits an assignment to half of the videos and runs the sign test on the other half.
_SMALL_SET = 500
# A matching also beats another if it is right on every video where the two differ, and there are at least this many.
_FEWEST_UNANIMOUS_VIDEOS = 4
# An assignment is said to explain nearly all the predictions if this share of the videos are hits.
_EXPLAINING_SHARE = 0.8


def _hits(assignment: Assignment, answers: Answers) -> int:
    """Count the videos that are right under the assignment."""
    return sum(count for (label, output), count in answers.items() if assignment.get(label) == output)


def _where_they_differ(first: Assignment, second: Assignment, answers: Answers) -> Answers:
    """Keep the answers for those labels to which the two assignments give different outputs."""
    return Counter(
        {(label, output): count for (label, output), count in answers.items() if first.get(label) != second.get(label)}
    )


def _wins_sign_test(wins: int, losses: int) -> bool:
    """Whether a fair coin would rarely give this many wins or more."""
    return bool(binom.sf(wins - 1, wins + losses, 0.5) < _SIGN_TEST_LEVEL)


def _is_clearly_better(better: Assignment, worse: Assignment, answers: Answers) -> bool:
    """Whether one assignment beats another on the videos for which they differ."""
    differing = _where_they_differ(better, worse, answers)
    wins = _hits(better, differing)
    losses = _hits(worse, differing)
    is_unanimous = wins == differing.total() and wins >= _FEWEST_UNANIMOUS_VIDEOS
    return is_unanimous or _wins_sign_test(wins, losses)


def _best_assignment(answers: Answers) -> Assignment:
    """Find the one-to-one assignment with the most hits, by solving the assignment problem on the confusion matrix."""
    labels = list(dict.fromkeys(label for label, _ in answers))
    outputs = list(dict.fromkeys(output for _, output in answers))
    row_of = {label: row for row, label in enumerate(labels)}
    column_of = {output: column for column, output in enumerate(outputs)}
    confusion = np.zeros((len(labels), len(outputs)))
    for (label, output), count in answers.items():
        confusion[row_of[label], column_of[output]] = count
    rows, columns = linear_sum_assignment(-confusion)
    return {labels[row]: outputs[column] for row, column in zip(rows, columns, strict=True)}


def _beats_chance(answers: Answers, hits: int) -> bool:
    """Run a permutation test: whether the best assignment rarely gets so many hits once the answers are shuffled."""
    # `Counter.elements` repeats each key by its count, which gives one (label, output) pair for each video.
    labels, outputs = zip(*answers.elements(), strict=True)
    random = np.random.default_rng(0)
    as_good = 0
    for _ in range(_PERMUTATIONS):
        shuffled = Counter(zip(labels, random.permutation(outputs).tolist(), strict=True))
        as_good += _hits(_best_assignment(shuffled), shuffled) >= hits
    return as_good < _PERMUTATION_TEST_LEVEL * _PERMUTATIONS


def _loses_in_cross_validation(assignment: Assignment, halves: Sequence[Answers]) -> bool:
    """Whether the best assignment for each half of the videos beats this assignment on the other half."""
    if not all(halves):
        return False
    wins = 0
    losses = 0
    for fitting_half, testing_half in (halves, halves[::-1]):
        fitted = _best_assignment(fitting_half)
        differing = _where_they_differ(fitted, assignment, testing_half)
        wins += _hits(fitted, differing)
        losses += _hits(assignment, differing)
    return _wins_sign_test(wins, losses)


def _is_refuted(matching: Matching, halves: Sequence[Answers]) -> bool:
    """Whether the model consistently answers the labels with different outputs from those that the matching gives.

    The best assignment always has as many hits or more, because it is fitted to the answers. So to refute the
    matching, it must also explain nearly all of them, or pass a permutation test, or win in cross-validation.
    """
    answers = halves[0] + halves[1]
    video_count = answers.total()
    best = _best_assignment(answers)
    hits = _hits(matching.outputs, answers)
    best_hits = _hits(best, answers)
    doubles_the_hits = best_hits >= 2 * hits
    explains_nearly_all = best_hits == video_count or (
        doubles_the_hits and best_hits >= _EXPLAINING_SHARE * video_count
    )
    has_several_labels = len({label for label, _ in answers}) > 1
    # This rule has no test of significance, so it is not used against labels that give their outputs' numbers.
    if best_hits > hits and explains_nearly_all and has_several_labels and not matching.is_by_number:
        return True
    if doubles_the_hits and video_count <= _SMALL_SET and _beats_chance(answers, best_hits):
        return True
    # If a model gives one answer for all videos, moving the largest class to that output gains hits, although the
    # matching may be right. So a wrong matching must show in at least two labels.
    moved_labels = [label for label, output in best.items() if output != matching.outputs[label]]
    return len(moved_labels) > 1 and _loses_in_cross_validation(matching.outputs, halves)


def choose_matching(possible: Sequence[Matching], halves: Sequence[Answers]) -> Matching:
    """Return the one matching that the predictions support, or raise Unmatched, which withholds the accuracy.

    Every label's videos are split evenly between the two `halves`, for cross-validation.
    """
    answers = halves[0] + halves[1]
    labels = {label for label, _ in answers}
    best = max(possible, key=lambda matching: _hits(matching.outputs, answers))
    rivals = [other for other in possible if any(other.outputs[label] != best.outputs[label] for label in labels)]
    for rival in rivals:
        if not _is_clearly_better(best.outputs, rival.outputs, answers):
            advice = _GIVE_NUMBERS if best.is_by_number else GIVE_A_MAP
            raise Unmatched(
                f"Its accuracy is withheld, as the classes may go by {best.how} or by {rival.how}. {advice}"
            )
    if best.is_guess and _is_refuted(best, halves):
        raise Unmatched(
            f"Its accuracy is withheld, as its answers do not follow the classes by {best.how}. {GIVE_A_MAP}"
        )
    return best._replace(how=f"{best.how} (as its answers show)") if rivals else best
