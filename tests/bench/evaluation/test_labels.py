"""Data sets' lists as they are published and as people save them."""

import json

import pytest
from helpers import write
from hypothesis import given
from hypothesis import strategies as st
from videos import make_video

from framecost import InputError
from framecost.bench.evaluation.class_map import read_class_map
from framecost.bench.evaluation.dataset import Video, read_dataset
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


CLEAN = "v1.avi,0\nv2.avi,1\nv3.avi,2\n"
THREE = ["v1.avi", "v2.avi", "v3.avi"]


@pytest.mark.parametrize(
    "text",
    [
        "Validation set,\nvideo,label\n" + CLEAN,
        "sep=,\nvideo,label\n" + CLEAN,
        "video,label\nname of the file,its class\n" + CLEAN,
        f"```csv\n{CLEAN}```",
        f"video,label\n{CLEAN}Total,3\n",
        "clip_name,target\n" + CLEAN,
        "video,label_id\n" + CLEAN,
        "filename,action\n" + CLEAN,
        "id,video_path,label\n1,v1.avi,0\n2,v2.avi,1\n3,v3.avi,2",
        ",video,label\n0,v1.avi,0\n1,v2.avi,1\n2,v3.avi,2",
        "label\tvideo\n0\tv1.avi\n1\tv2.avi\n2\tv3.avi",
        CLEAN.replace("\n", ".0\n"),
        CLEAN.replace("\n", ",val\n"),
        CLEAN.replace("\n", ".000000000000000000e+00\n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("v", "C:\\data\\v").replace("aC:\\data\\v", "av"),
        "video,label,split\nother.avi,0,train\n" + CLEAN.replace("\n", ",test\n"),
        "youtube_id,time_start,time_end,label\nv1,0,inf,0\nv2,0,10,1\nv3,,,2",
        "video,label,split\nother.avi,0,\n" + CLEAN.replace("\n", ",eval\n"),
        json.dumps({f"v{k + 1}": {"subset": "test", "annotations": {"label": k}} for k in range(3)}),
        "\n".join(json.dumps({"video": name, "label": k}) for k, name in enumerate(THREE)),
        '{"v1.avi": 0, "v2.avi": 1, "v3.avi": 2}',
    ],
)
def test_a_list_as_a_spreadsheet_saves_it_is_the_clean_one(tmp_path, text):
    (tmp_path / "list").write_text(text)
    found = read_dataset(folder_of(tmp_path, [*THREE, "other.avi"]), tmp_path / "list")
    assert list(found.videos) == [Video(name, label) for label, name in enumerate(THREE)]
    assert "other.avi" in found.notes[-1]


@pytest.mark.parametrize("given", ["splits", "splits/*_test_split1.txt"])
def test_hmdb51s_number_is_a_part_of_the_split_and_its_class_is_in_the_lists_name(tmp_path, given):
    lists = {"hit_test_split1.txt": "a.avi 2 \nb.avi 1 \n", "run_test_split1.txt": "a.avi 0 \nc.avi 2 \n"}
    write({tmp_path / "splits" / name: text for name, text in (lists | {"hit_test_split2.txt": "b.avi 2"}).items()})
    found = read_dataset(folder_of(tmp_path, ["hit/a.avi", "hit/b.avi", "run/a.avi", "run/c.avi"]), tmp_path / given)
    assert list(found.videos) == [Video("hit/a.avi", "hit"), Video("run/c.avi", "run")]


@pytest.mark.parametrize(
    ("text", "labels"),
    [("v1.avi -1\nv2.avi +1", [0, 1]), ("v1.avi -1\nv2.avi -1", [None, None]), ("a/v1.avi\nb/v2.avi", ["a", "b"])],
)
def test_labels_that_are_signs_or_only_the_lists_folders(tmp_path, text, labels):
    (tmp_path / "list").write_text(text)
    assert [video.label for video in read_dataset(folder_of(tmp_path, THREE), tmp_path / "list").videos] == labels


def test_a_quoted_line_break_stays_in_its_cell_of_a_list(tmp_path):
    (tmp_path / "list").write_text('video,label\nv1.avi,"high\njump"\nv2.avi,run')
    found = read_dataset(folder_of(tmp_path, THREE), tmp_path / "list")
    assert [video.label for video in found.videos] == ["high jump", "run"]


def test_splits_are_no_classes(tmp_path):
    with pytest.raises(InputError, match=r"as in .*videos/val"):
        read_dataset(folder_of(tmp_path, ["train/a/1.mp4", "val/a/2.mp4"]), None)


@pytest.mark.parametrize("names", [["no_action", "walk"], ["no", "yes"], ["level 1", "level 2"]])
def test_names_are_not_taken_for_headers_or_numbers(tmp_path, names):
    (tmp_path / "map").write_text("\n".join(names))
    assert read_class_map(tmp_path / "map").names == names


def test_two_numbers_are_several_classes_unless_the_first_counts_the_frames(tmp_path):
    (tmp_path / "videos").mkdir()
    make_video(tmp_path / "videos/a.mp4", frames=20)
    write({tmp_path / "counted": "a.mp4 20 2", tmp_path / "several": "a.mp4 1 2"})
    assert read_dataset(tmp_path / "videos", tmp_path / "counted").videos == [Video("a.mp4", 2)]
    with pytest.raises(InputError, match="several classes"):
        read_dataset(tmp_path / "videos", tmp_path / "several")


def test_a_video_is_known_by_its_contents_and_any_other_file_is_named(tmp_path):
    folder = folder_of(tmp_path, ["a/1.3gp", "a/2.zip"])
    make_video(folder / "a/3.mp4", frames=5)
    (folder / "a/3.mp4").rename(folder / "a/3.camera")
    found = read_dataset(folder, None)
    assert [video.name for video in found.videos] == ["a/1.3gp", "a/3.camera"] and "a/2.zip" in found.notes[0]


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("Swiping Left\nNo gesture\n3 fingers\n", None),
        ("Gestures\nname\nSwiping Left\nNo gesture\n3 fingers", None),
        ("1 Swiping Left\n2 No gesture\n3 3 fingers\n", 1),
        ("id,name\n2,3 fingers\n0,Swiping Left\n1,No gesture", 0),
        ('"Swiping Left";0\n"No gesture";1\n"3 fingers";2', 0),
        ("name,videos,class_id\nNo gesture,7,1\nSwiping Left,9,0\n3 fingers,8,2", 0),
        ('id,name\n0,"Swiping\nLeft"\n1,"No gesture\n"\n2,3 fingers', 0),
        ('id;name;note\n0;Swiping Left;"a ""hand""\n\n# 2;x"\n1;No gesture;"stray\n2;3 fingers;"b\nc"', 0),
        ('0,"Swiping\nLeft"\n1,"No gesture\n2,3 fingers', 0),
        ('"Swiping\nLeft"\nNo gesture\n"3\nfingers"', None),
        ('["Swiping Left", "No gesture", "3 fingers"]', None),
        ('{"No gesture": "1", "Swiping Left": "0", "3 fingers": "2"}', 0),
        ('{"id2label": {"2": "3 fingers", "0": "Swiping Left", "1": "No gesture"}}', 0),
    ],
)
def test_a_class_map(tmp_path, text, first):
    (tmp_path / "map").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_class_map(tmp_path / "map") == (["Swiping Left", "No gesture", "3 fingers"], "map", first)


@pytest.mark.parametrize("text", ["", "0 a\n2 b\n", '{"a": 0, "b": 0}', '{"a": '])
def test_a_class_map_that_gives_no_order(tmp_path, text):
    (tmp_path / "map").write_text(text)
    with pytest.raises(InputError, match="no list of classes"):
        read_class_map(tmp_path / "map")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "lists none"),
        (b"1 Archery\n2 YoYo\n", "No video of"),
        (b"a.mp4 1\nb.mp4 cat\n", "all names, or all numbers"),
        (b"a.mp4 1\na.mp4 2\n", "two labels"),
        (b'{"Lifting": "0"}', "No video of"),
        (b"a.mp4 -1\nb.mp4 2", "may be a class or none"),
        (b"[1, 2]", "no list of videos"),
        (b"a.mp4 0 1 2\nb.mp4 1", "several classes"),
        (b"video,who,what\na.mp4,Ann,runs\nb.mp4,Bo,sits", "who, what"),
        ("a.mp4 1".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_list_that_cannot_be_used(tmp_path, content, message):
    (tmp_path / "list").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_dataset(folder_of(tmp_path, ["a.mp4", "b.mp4"]), tmp_path / "list")


def test_an_empty_class_keeps_its_place_and_a_loose_video_is_named(tmp_path):
    found = read_dataset(folder_of(tmp_path, ["a/notes.txt", "b/1.mp4", "loose.mp4", ".cache/2.mp4"]), None)
    assert (found.videos, found.classes) == ([Video("b/1.mp4", "b")], ["a", "b"]) and "loose.mp4" in found.notes[0]


@given(st.integers(0, 500), st.integers(0, 500))
def test_the_interval_is_wilsons(hits, misses):
    trials = max(1, hits + misses)
    z = 1.959963985
    centre = hits + z**2 / 2
    spread = z * (hits * (trials - hits) / trials + z**2 / 4) ** 0.5
    expected = [(centre + sign * spread) / (trials + z**2) for sign in (-1, 1)]
    assert share_interval(hits, trials) == pytest.approx(expected)


@given(st.text(), st.integers(3, 12))
def test_a_shuffle_keeps_the_frames_and_is_neither_order(name, frames):
    order = shuffle_for(name, frames).tolist()
    assert sorted(order) == list(range(frames)) not in (order, order[::-1])


@pytest.mark.parametrize(
    ("files", "labels", "read"),
    [
        (["a", "b", "c", "d"], ["JUMP", "jump", "jump", "sit"], ["jump", "jump", "jump", "sit"]),
        (["a", "b", "c"], ["high jump", "High_Jump", "high jump"], ["high jump"] * 3),
        (["Jump/a", "Jump/b", "Jump/c"], ["jump", "jump", "Jump"], ["Jump"] * 3),
        (["a", "b", "c"], ["plié", "plie\u0301", "plié"], ["plié"] * 3),
        (["a", "b"], ["दिल", "दाल"], ["दिल", "दाल"]),
        (["a", "b"], ["<", ">"], ["<", ">"]),
        (["C/a", "C+/b"], ["C", "C+"], ["C", "C+"]),
    ],
)
def test_the_spellings_of_a_label_are_one_class(tmp_path, files, labels, read):
    files = [f"{name}.mp4" for name in files]
    write({tmp_path / "list.csv": "\n".join(map(",".join, zip(files, labels, strict=True)))})
    dataset = read_dataset(folder_of(tmp_path, files), tmp_path / "list.csv")
    assert ([video.label for video in dataset.videos], dataset.classes) == (read, sorted(set(read)))
