import json

import pytest
from helpers import ROOT, record
from pydantic import ValidationError

import framecost
from framecost.bench.records.measurements import Counts, Outcome, Timing
from framecost.bench.records.record import Record


def test_every_field_is_documented():
    page = (ROOT / "docs/results-format.md").read_text()
    assert [name for name in Record.model_validate(record()).model_dump() if f"`{name}`" not in page] == []


def test_a_damaged_line_is_reported_and_the_rest_is_read(tmp_path):
    good = record().model_dump_json()
    (tmp_path / "results.jsonl").write_bytes(
        f'{good}\r\n{good[:50]}\n\n[1]\n{{"format": 1}}\n'.encode() + b"\xff\n" + good.encode()
    )
    with pytest.warns(UserWarning, match="damaged") as caught:
        assert len(framecost.load(tmp_path)) == 2
    assert [str(warning.message).split()[1] for warning in caught] == ["2", "4", "5", "6"]


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "results.jsonl").write_text('{"format": 2}\n')
    with pytest.raises(framecost.InputError, match="Upgrade"):
        framecost.load(tmp_path)


def test_a_misspelt_field_is_an_error():
    with pytest.raises(ValidationError, match="latency"):
        Timing(latency=1)
    with pytest.raises(ValidationError, match="mac"):
        record(mac=1)
    with pytest.raises(TypeError, match="frame"):
        record().case().but(frame=1)
    with pytest.raises(ValueError, match="noisey"):
        Timing().noisey = True


def test_a_measurement_adds_what_it_was_given_and_no_more():
    row = record(macs=5, notes=["a"]).adding(Counts(params=3), Outcome(notes=["b"]))
    assert (row.params, row.macs, row.notes) == (3, 5, ["a", "b"])


def test_an_unknown_stored_field_is_reported_and_the_record_is_read(tmp_path):
    stored = json.loads(record(macs=5).model_dump_json()) | {"latancy_ms": 1}
    stored["run"]["efort"] = "quick"
    (tmp_path / "results.jsonl").write_text(json.dumps(stored))
    with pytest.warns(UserWarning, match="run.efort, latancy_ms|latancy_ms, run.efort"):
        assert list(framecost.load(tmp_path).macs) == [5]
