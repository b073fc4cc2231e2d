"""Data sets' lists as they are published and as people save them, and how their classes meet a model's."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from framecost import InputError
from framecost.bench.evaluation.classes import match_classes
from framecost.bench.evaluation.dataset import Dataset, Video, read_dataset
from framecost.bench.evaluation.predicting import shuffle_for
from framecost.bench.records.statistics import share_interval

UCF = ["Archery/v_Archery_g01_c01.avi", "YoYo/v_YoYo_g01_c02.avi"]
KINETICS = 'label,youtube_id,time_start,time_end,split\nair drumming,-x_Y,7,17,val\n"a, b",Zz,0,10,val\n'
SOMETHING = [{"id": "7", "label": "pushing a cup", "template": "Pushing [something]"}, {"id": 8, "template": "Lifting"}]
LISTS = {
    "kinetics": (["-x_Y_000007_000017.mp4", "a, b/Zz.mp4"], KINETICS, ["air drumming", "a, b"]),
    "slowfast": (["air drumming/a.mp4", "b 2.mp4"], "/data/k400/air drumming/a.mp4 1\nb 2.mp4 0\n", [1, 0]),
    "comma": (["a.mp4", "b.mp4"], 'a.mp4,jumping up\n"b.mp4", "sitting"\n', ["jumping up", "sitting"]),
    "header": (["a.mp4", "b.mp4"], "Video;Label\na.mp4;1\nb.mp4;0\n;\n", [1, 0]),
    "own header": (["a.mp4", "b.mp4"], "video_name,tag\na.mp4,up\nb.mp4,down\n", ["up", "down"]),
    "ucf test": (UCF, "\n".join(UCF), ["Archery", "YoYo"]),
    "ucf train": (UCF, f"{UCF[0]} 3\n{UCF[1]} 101\n", [3, 101]),
    "backslashes": (UCF, "\n".join(UCF).replace("/", "\\"), ["Archery", "YoYo"]),
    "something v2": (["7.webm", "8.mp4"], json.dumps(SOMETHING, indent=1), ["Pushing [something]", "Lifting"]),
    "something v1": (
        ["7/00001.jpg", "8/00001.jpg"],
        "7;Pushing something, twice\n8;Lifting\n",
        ["Pushing something, twice", "Lifting"],
    ),
    "tsn": (["7/00001.jpg", "8/00001.jpg"], "7 48 12\n8 31 0\n", [12, 0]),
}


def folder_of(tmp_path, files):
    for name in files:
        (tmp_path / "videos" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "videos" / name).touch()
    return tmp_path / "videos"


@pytest.mark.parametrize("form", LISTS)
@pytest.mark.parametrize("on_windows", [False, True])
def test_a_list(tmp_path, form, on_windows):
    files, text, labels = LISTS[form]
    saved = {"encoding": "utf-8-sig", "newline": "\r\n"} if on_windows else {}
    (tmp_path / "list").write_text(text + "\n" * on_windows, **saved)
    names = [file.removesuffix("/00001.jpg") for file in files]
    found = read_dataset(folder_of(tmp_path, files), tmp_path / "list").videos
    assert list(found) == [Video(*pair) for pair in zip(names, labels, strict=True)]


def test_a_missing_video_is_listed_and_keeps_its_class(tmp_path):
    (tmp_path / "list").write_text("gone away.mp4 apple\nb.mp4 pear\n")
    found = read_dataset(folder_of(tmp_path, ["b.mp4"]), tmp_path / "list")
    assert (found.videos[0], found.classes) == (
        ("gone away.mp4", "apple", "It is not in the folder."),
        ["apple", "pear"],
    )


def test_a_missing_video_is_not_taken_from_another_classs_folder(tmp_path):
    (tmp_path / "list").write_text("cat/1.mp4 0\ndog/1.mp4 1\n")
    found = read_dataset(folder_of(tmp_path, ["dog/1.mp4"]), tmp_path / "list")
    assert list(found.videos) == [("cat/1.mp4", 0, "It is not in the folder."), ("dog/1.mp4", 1, None)]


def test_brackets_do_not_move_a_class_and_capitals_that_do_are_a_doubt():
    found = match_classes(labelled("Wiping [something]", "[Something] falling"), 2, None, "net")
    assert found == ({"[Something] falling": 0, "Wiping [something]": 1}, "sorted order", None)
    assert "HammerThrow" in match_classes(labelled("Hammering", "HammerThrow"), 2, None, "net").doubt


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "lists none"),
        (b"1 Archery\n2 YoYo\n", "No video of"),
        (b"a.mp4 1\nb.mp4 cat\n", "all names, or all numbers"),
        (b"a.mp4 1\na.mp4 2\n", "two labels"),
        (b'{"Lifting": "0"}', "no list of videos"),
        ("a.mp4 1".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_list_that_cannot_be_used(tmp_path, content, message):
    (tmp_path / "list").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_dataset(folder_of(tmp_path, ["a.mp4", "b.mp4"]), tmp_path / "list")


def test_an_empty_class_keeps_its_place_and_a_loose_video_is_skipped(tmp_path):
    found = read_dataset(folder_of(tmp_path, ["a/notes.txt", "b/1.mp4", "loose.mp4", ".cache/2.mp4"]), None)
    assert [(video.name, bool(video.problem)) for video in found.videos] == [("b/1.mp4", False), ("loose.mp4", True)]
    assert match_classes(found, 2, None, "net") == ({"a": 0, "b": 1}, "sorted order", None)


def labelled(*labels, name="{}.mp4"):
    classes = sorted(label for label in labels if isinstance(label, str))
    return Dataset(None, [Video(name.format(at), label) for at, label in enumerate(labels)], classes)


def test_names_match_however_they_are_spelled():
    names = ["Pushing [something]", "air drumming", "Yo Yo"]
    found = match_classes(labelled("YoYo", "air_drumming", "pushing something"), 3, names, "net")
    assert found == ({"YoYo": 2, "air_drumming": 1, "pushing something": 0}, "name", None)
    with pytest.raises(InputError, match="Did you mean air drumming"):
        match_classes(labelled("air druming"), 3, names, "net")


@pytest.mark.parametrize(
    ("dataset", "outputs", "in_doubt"),
    [
        (labelled(0, 2), {0: 0, 2: 2}, False),
        (labelled(1, 4), {1: 0, 4: 3}, False),
        (labelled(1, 2), {1: 1, 2: 2}, True),
        (labelled(1, 2, name="A/v_A_g01_c0{}.avi"), {1: 0, 2: 1}, True),
        (labelled("b", "a"), {"a": 0, "b": 1}, True),
    ],
)
def test_which_of_four_outputs_a_label_means(dataset, outputs, in_doubt):
    found = match_classes(dataset, 4, None, "net")
    assert (found.outputs, bool(found.doubt)) == (outputs, in_doubt)


@pytest.mark.parametrize("dataset", [labelled(0, 2), labelled("a", "b", "c")])
def test_more_classes_than_outputs(dataset):
    with pytest.raises(InputError, match="has 2 outputs"):
        match_classes(dataset, 2, None, "net")


@given(st.integers(0, 500), st.integers(0, 500))
def test_the_interval_is_wilsons(hits, misses):
    trials = max(1, hits + misses)
    assert share_interval(hits, trials) == pytest.approx(binomtest(hits, trials).proportion_ci(method="wilson"))


@given(st.text(), st.integers(3, 12))
def test_a_shuffle_keeps_the_frames_and_is_neither_order(name, frames):
    order = shuffle_for(name, frames).tolist()
    assert sorted(order) == list(range(frames)) not in (order, order[::-1])
