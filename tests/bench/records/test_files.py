"""framecost replaces or removes only what it wrote and nobody has changed."""

import errno
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given
from hypothesis import strategies as st

from framecost.bench.records.files import LEDGER, OwnFiles, replace_file

STEPS = st.lists(st.tuples(st.sampled_from(["write", "remove", "edit"]), st.sampled_from(["a.md", "a.2.md", "t/b.md"])))


@given(STEPS)
def test_no_sequence_of_steps_loses_what_the_user_wrote(steps):
    with TemporaryDirectory() as scratch:
        folder, users = Path(scratch), {}
        (folder / "t").mkdir()
        for number, (step, name) in enumerate(steps):
            if step == "edit":
                users[name] = b"user %d" % number
                (folder / name).write_bytes(users[name])
            elif step == "write":
                assert (folder / OwnFiles(folder).write(name, b"%d" % number)).read_bytes() == b"%d" % number
            else:
                OwnFiles(folder).remove([name])
                assert (folder / name).exists() == (name in users)
            assert {name: (folder / name).read_bytes() for name in users} == users


def test_its_own_file_is_replaced_whole_or_not_at_all(tmp_path, monkeypatch):
    def full(source, file):
        file.write(source.read(1))
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    assert [OwnFiles(tmp_path).write("a.md", data) for data in (b"first", b"second")] == ["a.md", "a.md"]
    monkeypatch.setattr("shutil.copyfileobj", full)
    for name in ("a.md", "b.md"):
        with pytest.raises(OSError, match=name):
            OwnFiles(tmp_path).write(name, b"third")
    assert {file.name for file in tmp_path.iterdir()} == {"a.md", LEDGER} and (
        tmp_path / "a.md"
    ).read_text() == "second"


def test_a_ledger_cannot_reach_outside_its_folder_nor_a_link_be_followed(tmp_path):
    OwnFiles(tmp_path).write("a.md", b"outside")
    (inside := tmp_path / "inside").mkdir()
    (inside / LEDGER).write_text((tmp_path / LEDGER).read_text().replace("a.md", "../a.md"))
    (inside / "a.md").symlink_to(tmp_path / "a.md")
    OwnFiles(inside).remove(["../a.md"])
    assert (OwnFiles(inside).write("a.md", b"new"), (tmp_path / "a.md").read_text()) == ("a.2.md", "outside")


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
def test_a_replaced_file_keeps_its_mode_and_its_link(tmp_path, mode):
    target = tmp_path / "elsewhere/results.jsonl"
    target.parent.mkdir()
    target.write_bytes(b"old")
    target.chmod(mode)
    link = tmp_path / "results.jsonl"
    link.symlink_to("elsewhere/results.jsonl")
    replace_file(link, b"new")
    assert (link.is_symlink(), target.read_bytes(), target.stat().st_mode & 0o777) == (True, b"new", mode)
    assert list(target.parent.iterdir()) == [target]


@pytest.mark.parametrize("name", ["report.md", LEDGER])
def test_its_own_files_are_never_written_through_a_link(tmp_path, name):
    notes = tmp_path / "notes.txt"
    notes.write_bytes(b"mine")
    (tmp_path / name).symlink_to(notes)
    written = OwnFiles(tmp_path).write("report.md", b"new")
    assert (notes.read_bytes(), OwnFiles(tmp_path).matching("report.md")) == (b"mine", [written])
