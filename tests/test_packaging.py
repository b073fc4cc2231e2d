import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
from helpers import ROOT

FOLDERS = {"src/framecost": "framecost", **{name: f"framecost/{name}" for name in ("bench", "models", "reports")}}


def test_the_wheel_holds_every_source_file_under_one_name(tmp_path):
    copy = tmp_path / "copy"
    skipped = shutil.ignore_patterns(".*", "build", "dist", "results", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, copy, symlinks=True, ignore=skipped)
    # Git on Windows writes a symbolic link as a file that holds its target's name.
    for link in [path for path in copy.rglob("*") if path.is_symlink()]:
        target = link.readlink()
        link.unlink()
        link.write_text(str(target))
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=copy, check=True)
    (wheel,) = (copy / "dist").glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == {
        "framecost/py.typed",
        "framecost/bench/planning/gpus.toml",
    } | {
        f"{package}/{path.relative_to(copy / folder)}"
        for folder, package in FOLDERS.items()
        for path in (copy / folder).rglob("*.py")
    }


WITHOUT_OPENCV = """
import sys
sys.modules["cv2"] = None
import framecost.bench.studies.preload
from framecost.bench.records.case import Case
from framecost.bench.timing.ready import ReadyWorkload
for case in (Case(model="two-stream", frames=2, size=16), Case(model="lstm", frames=2, size=16, mode="stream")):
    timeable = ReadyWorkload.built(case)
    timeable.prepare()
    timeable.warm_up()
    print(timeable.time_flow(), timeable.setup().doubts)
"""


@pytest.mark.slow
def test_no_opencv_is_required_and_only_the_time_of_flow_needs_one():
    assert "opencv" not in str(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    flow, stream = subprocess.check_output([sys.executable, "-c", WITHOUT_OPENCV], text=True).splitlines()
    assert flow.startswith("None") and "framecost[opencv]" in flow and stream == "None {}"
