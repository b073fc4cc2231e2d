"""One line makes an axis."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

AXIS = '    tiles: Annotated[int, Axis("way", "Tiles of a frame.", most=9, in_captions=True)] = 1\n'


@pytest.mark.slow
def test_a_new_axis_is_a_flag_a_key_an_argument_a_part_of_the_resume_key_and_in_the_caption(tmp_path):
    shutil.copytree(ROOT / "src", tmp_path / "src", ignore=shutil.ignore_patterns("reference", "__pycache__"))
    table = tmp_path / "src/framecost/axes.py"
    table.write_text(table.read_text().replace("    video: ", f"{AXIS}    video: "))
    (tmp_path / "suite.toml").write_text('models = ["pool-avg"]\ntiles = [2, 3]\nsize = 16\ncounts-only = true')

    def python(*words):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "src")}
        return subprocess.run([sys.executable, *words], cwd=tmp_path, env=environment, capture_output=True, text=True)

    done = python("-m", "framecost", "run", "--suite", "suite.toml", "--out", "out", "--json")
    assert [row["tiles"] for row in json.loads(done.stdout)] == [2, 3]
    assert "tiles 2 or 3" in (tmp_path / "out/report.md").read_text()
    assert len({json.loads(line)["key"] for line in (tmp_path / "out/results.jsonl").read_text().splitlines()}) == 2
    script = "import framecost; print(*framecost.table('pool-avg', size=16, tiles=4, counts_only=True).tiles)"
    assert python("-c", script).stdout == "4\n"
    assert "--tiles cannot be '10'" in python("-m", "framecost", "count", "pool-avg", "--tiles", "10").stderr
