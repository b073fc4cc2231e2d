import shutil
import subprocess
import sys
import zipfile

from helpers import ROOT

FOLDERS = {"src/framecost": "framecost", **{name: f"framecost/{name}" for name in ("bench", "models", "reports")}}


def test_the_wheel_holds_every_source_file_under_one_name(tmp_path):
    copy = tmp_path / "copy"
    skipped = shutil.ignore_patterns(".*", "build", "dist", "results", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, copy, symlinks=True, ignore=skipped)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=copy, check=True)
    (wheel,) = (copy / "dist").glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == {"framecost/py.typed", "framecost/reports/sections/method.md"} | {
        f"{package}/{path.relative_to(copy / folder)}"
        for folder, package in FOLDERS.items()
        for path in (copy / folder).rglob("*.py")
    }
