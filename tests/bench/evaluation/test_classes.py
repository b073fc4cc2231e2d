"""Which output a label means, and when the accuracy is withheld."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from helpers import write

from framecost import InputError
from framecost.bench.evaluation.choosing import choose_matching
from framecost.bench.evaluation.class_map import ClassMap, Origin, index_files
from framecost.bench.evaluation.classes import Unmatched, WrongClassCount, possible_matchings
from framecost.bench.evaluation.dataset import Dataset, Video

UCF = ["Hammering", "HammerThrow", "JumpingJack", "JumpRope"]
JESTER = ["Swiping Left", "Swiping Right", "Swiping Down"]


def labelled(labels, name="{}.mp4"):
    classes = sorted({label for label in labels if isinstance(label, str)})
    return Dataset(None, [Video(name.format(at), label) for at, label in enumerate(labels)], classes)


def matched(dataset, answers, outputs, class_map=None, own=()):
    """The output of each label, or None if the accuracy is withheld. `answers` has one output for each video."""
    pairs = sorted(zip((video.label for video in dataset.videos), answers, strict=True), key=lambda pair: pair[0])
    try:
        possible = possible_matchings(dataset, outputs, class_map, own)
        return choose_matching(possible, [Counter(pairs[::2]), Counter(pairs[1::2])]).outputs
    except Unmatched as cause:
        assert "--class-map" in str(cause)
        return None


def in_order(names):
    return {name: at for at, name in enumerate(names)}


@pytest.mark.parametrize(
    "names", [list("abc"), UCF, sorted(UCF), [f"class_{k}" for k in range(12)], ["[Something] falling", "Wiping [it]"]]
)
def test_the_answers_choose_among_the_ways_to_sort(names):
    assert matched(labelled(names), range(len(names)), len(names)) == in_order(names)


def test_answers_that_cannot_choose_give_no_accuracy():
    assert matched(labelled(UCF), [0, 0, 2, 2], 4) is None


def test_classes_that_go_steadily_elsewhere_need_a_map():
    assert matched(labelled(JESTER), range(3), 3) is None
    assert matched(labelled(JESTER), [0, 0, 0], 3, ClassMap(JESTER, "map")) == in_order(JESTER)


@pytest.mark.parametrize("skill", [0, 0.1, 0.4, 0.9])
@pytest.mark.parametrize("is_sorted", [True, False])
def test_a_weak_model_keeps_its_figure_and_a_wrong_order_loses_it(skill, is_sorted):
    random, names = np.random.default_rng(0), list("abcdefghij")
    withheld = 0
    for _ in range(20):
        order, truths = np.arange(10) if is_sorted else random.permutation(10), np.repeat(np.arange(10), 100)
        answers = np.where(random.random(1000) < skill, order[truths], random.integers(0, 10, 1000))
        withheld += matched(labelled([names[truth] for truth in truths]), answers.tolist(), 10) is None
    # Without skill every order gives the same figure.
    assert withheld <= 1 if is_sorted or not skill else withheld >= 19


def test_a_wrong_order_shows_on_a_small_set_too():
    truths = np.repeat(np.arange(5), 5)
    answers = (truths + np.tile([1, 1, 1, 0, 2], 5)) % 5
    assert matched(labelled(["abcde"[truth] for truth in truths]), answers.tolist(), 5) is None
    # With a map, the same answers are only a poor model's.
    assert matched(labelled(truths.tolist()), answers.tolist(), 5, ClassMap(list("abcde"), "map", 0))


def test_the_folders_names_come_before_the_lists_numbers():
    dataset = Dataset(None, [Video("jump/1.mp4", 0), Video("walk/2.mp4", 1)], [])
    assert matched(dataset, [0, 0], 2, own=[ClassMap(["walk", "jump"], Origin.MODEL)]) == {0: 1, 1: 0}


def test_names_match_however_they_are_spelled():
    own = [ClassMap(["Pushing [something]", "air drumming", "Yo Yo"], Origin.MODEL)]
    found = matched(labelled(["YoYo", "air_drumming", "pushing something"]), [0, 0, 0], 3, own=own)
    assert found == {"YoYo": 2, "air_drumming": 1, "pushing something": 0}
    with pytest.raises(InputError, match="Did you mean air drumming"):
        matched(labelled(["air druming"]), [0], 3, own=own)


@pytest.mark.parametrize(
    ("dataset", "class_map", "outputs"),
    [
        (labelled([0, 2]), None, {0: 0, 2: 2}),
        (labelled([1, 4]), None, {1: 0, 4: 3}),
        (labelled([1, 2]), None, None),
        (labelled([1, 2]), ClassMap(UCF, "map", 1), {1: 0, 2: 1}),
        (labelled([1, 2]), ClassMap(UCF, "map", 0), {1: 1, 2: 2}),
        (labelled([1, 2], name="A/v_A_g01_c0{}.avi"), None, {1: 0, 2: 1}),
        (labelled(["b", "a"]), None, None),
    ],
)
def test_which_of_four_outputs_a_label_means(dataset, class_map, outputs):
    assert matched(dataset, [3, 3], 4, class_map) == outputs


def test_a_data_sets_own_index_gives_the_order(tmp_path):
    write({tmp_path / "ucfTrainTestlist/classInd.txt": "".join(f"{k} {name}\n" for k, name in enumerate(UCF, 1))})
    dataset = replace(labelled(UCF[1:3]), index_files=index_files([tmp_path]))
    assert matched(dataset, [0, 0], 4) == {"HammerThrow": 1, "JumpingJack": 2}


@pytest.mark.parametrize("labels", [[0, 2], ["a", "b", "c"]])
def test_more_classes_than_outputs(labels):
    with pytest.raises(WrongClassCount, match="has 2 outputs"):
        possible_matchings(labelled(labels), 2, None)


@pytest.mark.parametrize(
    ("source", "how"),
    [(Origin.MODEL, "name"), (Origin.CHECKPOINT, "name, from the checkpoint"), ("The model", "name, from The model")],
)
def test_records_say_where_the_names_are_from_and_a_file_is_no_model(source, how):
    assert [each.how for each in possible_matchings(labelled(UCF), 4, None, [ClassMap(UCF, source)])] == [how]
