"""Records of several runs are all shown, or clearly refused."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
from helpers import FORMAT_1, MACHINE, record, stored_rows

from framecost import InputError
from framecost.bench.records.annotations import Annotations
from framecost.bench.records.store import read_records
from framecost.reports.data.joining import join, with_one_label_each
from framecost.reports.formats.document import Table, unfolded
from framecost.reports.pages.kinds import report_of
from framecost.reports.pages.sweep import View

KINDS = ["comparison", "experiment", "gate", "position", "profile", "pytest", "sweep", "video"]


@pytest.mark.parametrize(("first", "second"), list(itertools.product(KINDS, repeat=2)))
def test_two_files_joined_with_cat(first, second):
    records = [*read_records(FORMAT_1 / first, print), *read_records(FORMAT_1 / second, print)]
    joined, kinds = join({"": records}), {first, second}
    if kinds & {"experiment", "position"} or (kinds & {"gate", "video"} and first != second):
        with pytest.raises(InputError, match="folder alone"):
            report_of(joined)
    else:
        tables = {block.name: block for block in unfolded(report_of(joined).document) if isinstance(block, Table)}
        assert len(tables["videos" if first == "video" else "cases"].rows) == len(records)


def test_a_gate_does_not_join_a_sweep(cli):
    done = cli("report", FORMAT_1 / "gate", FORMAT_1 / "sweep")
    assert (done.status, "times in its own way" in done.err) == (2, True)


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ({"classes": 5}, [["m", "–", "1"], ["m", "5", "2"]]),
        ({"options": {"k": 3}}, [["m", "3", "1", "1"], ["m", "3", "2", "2"]]),
        ({}, [["m", "1", "2"]]),
    ],
)
def test_a_pivot_keeps_both_of_two_similar_records(other, expected):
    alike = {"model": "m", "kind": "sweep", "default_options": {"k": 3}}
    records = [record(macs=10**9, **alike), record(macs=2 * 10**9, **alike, **other)]
    assert report_of(join({"": records}), View(metric="macs")).main.plain.rows == expected


def test_two_runs_in_one_file_do_not_share_a_round():
    def ran(model, command, number):
        return record(model, round=number, run=record().run.but(command=command))

    rounds = [row.round for row in join({"": [ran("a", "x", 1), ran("b", "y", 2), ran("c", "z", 1)]})]
    assert rounds == [1, 2, 3]


def test_another_file_in_a_folder_does_not_take_its_report(cli):
    shutil.copytree(FORMAT_1 / "profile", "out")
    shutil.copy(FORMAT_1 / "pytest/results.jsonl", "out/replaced.jsonl")
    Path("out/report.md").write_text("its own")
    assert json.loads(cli("report", "out/replaced.jsonl", "--json").out)[0]["run"]["kind"] == "pytest"
    assert cli("report", "out/replaced.jsonl", "--out", "out").status == 2
    assert (Path("out/report.md").read_text(), len(stored_rows("out"))) == ("its own", 1)


@pytest.mark.parametrize(
    ("models", "expected"),
    [
        (["old", "new"], ["Test CPU (old), 2 cores", "Test CPU (new), 2 cores"]),
        (["new", "new"], ["Test CPU, 2 cores"] * 2),
        ([None, "new"], ["Test CPU, 2 cores"] * 2),
        ([None, "a", "b"], [f"Test CPU ({model}), 2 cores" for model in ("model not recorded", "a", "b")]),
    ],
)
def test_processors_of_one_name_share_a_column_unless_they_are_known_to_differ(models, expected):
    machines = [MACHINE.model_copy(update={"cpu_model": model}) for model in models]
    folders = {str(at): [record(frames=at + 1, machine=machine)] for at, machine in enumerate(machines)}
    assert [joined.column for joined in join(folders)] == expected


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({}, {"params": 40}, ["n.py:f [version 1]", "n.py:f [version 2]"]),
        ({"label": "Ours"}, {"label": "Ours", "macs": 9}, ["Ours [version 1]", "Ours [version 2]"]),
        ({"label": "Before"}, {"label": "After"}, ["Before", "After"]),
        ({}, {"frames": 4, "params": 40}, ["n.py:f [version 1]", "n.py:f [version 2]"]),
        # Other code with the same counts, or one code whose parameters follow T, is one network.
        ({}, {"label": "Ours"}, ["Ours", "Ours"]),
        ({}, {"frames": 4, "macs": 2}, ["n.py:f", "n.py:f"]),
        ({}, {"frames": 4, "params": 40, "code": "old"}, ["n.py:f", "n.py:f"]),
        ({"label": "A"}, {"label": "B", "machine": MACHINE.but(cores=64)}, ["B", "B"]),
    ],
)
def test_a_model_that_changed_between_runs_gets_a_row_for_each_version(first, second, expected):
    counted = {"model": "n.py:f", "kind": "sweep", "params": 10, "macs": 5}
    records = [record(**counted | {"code": "old"} | first), record(**counted | {"code": "new"} | second)]
    tables = {block.name: block for block in report_of(join({"": records})).document if isinstance(block, Table)}
    assert [row[0] for row in tables["cases"].rows] == expected


def test_a_users_block_is_called_by_its_class_unless_it_has_a_label_or_shares_the_name():
    models = ["residual:a.py:Mix", "residual:a.py:Gate", "features:a.py:Gate", "a.py:build"]
    records = [*map(record, models), record("blocks:a.py:Adapter", label="Ours")]
    records.append(record("blocks:a.py:Conv", options={"kernel": 5}))
    accuracies = Annotations(accuracies={"Mix": "71"}).changes(records, [()] * len(records))
    assert [each.get("accuracy") for each in accuracies] == [71, None, None, None, None, None]
    assert [each.label for each in with_one_label_each(records)] == [
        "Mix",
        "Gate (residual:a.py:Gate)",
        "Gate (features:a.py:Gate)",
        None,
        "Ours",
        "Conv (kernel=5)",
    ]
