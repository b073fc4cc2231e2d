"""Results that a release stored open whole. The samples are its own output, and are never edited."""

import json
from pathlib import Path

import pytest
from helpers import FORMAT_1, stored_rows

import framecost
from framecost.reports.sections.provenance import shared_layers_note

RELEASES = (FORMAT_1, FORMAT_1.with_name("51b1450"))
SAMPLES = sorted(path for release in RELEASES for path in release.iterdir() if path.is_dir())


def holds(loaded, stored):
    """Later releases may add fields, at any depth."""
    if isinstance(stored, dict):
        return all(key in loaded and holds(loaded[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(loaded) == len(stored) and all(map(holds, loaded, stored))
    return loaded == stored


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_folder_opens_whole(cli, sample):
    stored, done = stored_rows(sample), cli("report", sample, "--out", "out", "--json")
    assert holds(json.loads(done.out), stored)
    assert "Line " not in done.err and Path("out/report.md").exists()
    frame = framecost.load(sample)
    assert len(frame) == len(stored) and set(frame) >= set(stored[0])


def test_pytest_benchmarks_json_opens_whole(cli):
    (benchmark,) = json.loads((FORMAT_1 / "benchmark.json").read_text())["benchmarks"]
    (row,) = json.loads(cli("report", FORMAT_1 / "benchmark.json", "--out", "out", "--json").out)
    assert row["latency_ms"] == 1000 * benchmark["stats"]["median"]
    assert holds(row, {key: value for key, value in benchmark["extra_info"]["framecost"].items() if value != []})


@pytest.mark.parametrize("name", ["table", "gate"])
def test_a_ratio_by_shared_layers_gets_one_note_with_its_ratio_by_whole_calls(cli, name):
    sample = FORMAT_1.with_name("51b1450") / name
    row = stored_rows(sample)[0]
    whole = row["gate"]["whole_calls"] if name == "gate" else None
    figures = (whole["ratio"], whole["interval"]) if whole else (row["whole_call_ratio"], row["whole_call_interval"])
    assert cli("report", sample, "--out", "out").status == 0
    assert Path("out/report.md").read_text().count(shared_layers_note(*figures)) == 1
