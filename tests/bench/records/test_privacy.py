import re
from pathlib import Path

import pytest
from helpers import record
from hypothesis import given
from hypothesis import strategies as st

from framecost.bench.records.privacy import short_value
from framecost.cli.presenting import describe_run


def plainly(text):
    return re.sub(r"[0-9a-f]{4}\.\.\.", "HASH", text)


@pytest.mark.parametrize(
    ("value", "short"),
    [
        ("hf:{cwd}/config", "hf:config"),
        ("root={cwd}", "root=."),
        ("{home}/a.py:f", "~/a.py:f"),
        ("{home}", "~"),
        ("/data/Jane Doe/clips/a.mp4", "HASH/a.mp4"),
        ("/data/Doe, Jane M./my clip.mp4", "HASH/my clip.mp4"),
        ("/data/Jane Doe", "HASH"),
        ("/data/a.mp4", "HASH/a.mp4"),
        ("tag=/home/alice", "tag=HASH"),
        ("/nfs/lab/home/alice.smith/", "HASH"),
        ("~alice/w.pt", "HASH/w.pt"),
        ("file:///home/alice/w.pt", "file:HASH/w.pt"),
        ("file://alices-laptop/home/alice/w.pt", "file:HASH/w.pt"),
        ("--set=w=/home/alice/a.pt,/home/bob", "--set=w=HASH/a.pt,HASH"),
        ('w=["/home/alice/a.pt", "/home/bob"]', 'w=["HASH/a.pt", "HASH"]'),
        ("/srv/Jane Doe/my.py:build=75.2", "HASH/my.py:build=75.2"),
        ("https://alice:secret@example.org/a/b", "https://example.org/a/b"),
        ("a/b/c", "a/b/c"),
        ("fraction=1/8", "fraction=1/8"),
    ],
)
def test_a_typed_path_is_shortened(monkeypatch, tmp_path, value, short):
    monkeypatch.chdir(tmp_path)
    assert plainly(short_value(value.format(cwd=tmp_path, home=Path.home()))) == short


@pytest.mark.parametrize(
    ("message", "short"),
    [
        ("cannot open '/data/ann/w.pt'", "cannot open 'HASH/w.pt'"),
        ("cannot open '/data/Ann O'Hara/w.pt': it's gone", "cannot open 'HASH/w.pt': it's gone"),
        ("No /data/Jane Doe/clips/a.mp4 here, nor in /home/bob.", "No HASH/a.mp4 here, nor in HASH"),
        ("/data/x/a.mp4 has 1/8 of it", "HASH/a.mp4 has 1/8 of it"),
        ("a/b/c, 1 / 8 https://x.org/a/b", "a/b/c, 1 / 8 https://x.org/a/b"),
    ],
)
def test_a_path_in_a_message_is_shortened(message, short):
    assert plainly(record(error=message).shareable().error) == short


def test_other_folders_get_other_names():
    assert short_value("/data/run1/w.pt") != short_value("/data/run2/w.pt")


@given(st.text("ab ,.'é-()&", max_size=8), st.sampled_from(["", "/clips", "/clips/a.mp4"]))
def test_no_folder_name_reaches_a_record(middle, rest):
    path = f"/data/Jane{middle}Doe{rest}"
    run = describe_run("video", "", ["framecost", "video", path, "--set", f"tag={path}"])
    stored = record(video=path, options={"tag": [path]}, notes=[f"{path} is damaged."], run=run).shareable()
    assert not re.search("Jane|Doe", stored.model_dump_json())
    assert stored.shareable() == stored
