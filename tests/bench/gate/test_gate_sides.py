"""The base's files and imports, and the gate's settings. None of this needs torch."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import commit, git, write

from framecost import InputError
from framecost.bench.gate.repository import Repository
from framecost.bench.gate.settings import SettingsFiles


@pytest.fixture
def root(tmp_path, monkeypatch):
    (tmp_path / "my repo").mkdir()
    monkeypatch.chdir(tmp_path / "my repo")
    return Path.cwd()


def export(root):
    repository = Repository.around(root)
    repository.write_out(repository.commit("HEAD"), root.parent / "base")
    return root.parent / "base"


@pytest.fixture
def submodule(root, monkeypatch):
    """The repository has a submodule at vendor/library, which is not committed yet."""
    (root.parent / "library").mkdir()
    monkeypatch.chdir(root.parent / "library")
    commit({"layer.py": "old"})
    monkeypatch.chdir(root)
    git("init")
    git("submodule", "add", root.parent / "library", "vendor/library")


def test_the_base_has_its_own_files_its_submodules_and_the_ignored_checkpoints(root, submodule):
    commit({"net.py": "old", ".gitignore": "*.pt", ".gitattributes": "net.py export-ignore"})
    write({"net.py": "new", "vendor/library/layer.py": "new", "weights.pt": "weights", "untracked.py": ""})
    base = export(root)
    assert (base / "net.py").read_text() == (base / "vendor/library/layer.py").read_text() == "old"
    assert (base / "weights.pt").read_text() == "weights"
    assert not (base / "untracked.py").exists()


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="needs Git LFS")
def test_large_files_come_from_this_clone_and_are_never_downloaded(root):
    git("init")
    git("lfs", "install", "--local")
    git("lfs", "track", "*.pt")
    commit({"stored.pt": "old", "same.pt": "same", "lost.pt": "gone for good"})
    for text in ("same", "gone for good"):
        next(f for f in root.glob(".git/lfs/objects/*/*/*") if f.read_text() == text).unlink()
    write({"stored.pt": "new", "lost.pt": "another model"})
    repository, base = Repository.around(root), root.parent / "base"
    assert repository.write_out(repository.commit("HEAD"), base).large_files == ["lost.pt"]
    assert [(base / name).read_text() for name in ("stored.pt", "same.pt")] == ["old", "same"]


def test_the_line_of_commits_starts_where_the_branch_left_the_base(root):
    def made(name):
        commit({name: ""})
        return git("rev-parse", "HEAD").strip()

    fork, main = made("fork"), made("main")
    git("checkout", "-b", "work", fork)
    own, repository = [made("first"), made("second")], Repository.around(root)
    assert repository.commit_path(main, "HEAD") == repository.commit_path(fork, "HEAD") == [fork, *own]
    assert repository.commit_path(own[1], "HEAD") == own[1:]
    git("merge", "main", "-m", "merge")
    assert repository.commit_path(main, "HEAD") == [main, repository.commit("HEAD")]
    git("checkout", "--orphan", "unrelated")
    made("other")
    with pytest.raises(InputError, match="No history leads"):
        repository.require_shared_history(main)


EDITABLE_FINDER = """
class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "pkg":
            return importlib.util.spec_from_file_location(name, root / "src/pkg/__init__.py")
sys.meta_path.append(Finder)
"""
INSTALLS = {
    "path file": "sys.path.append(str(root / 'src'))",
    "editable finder": EDITABLE_FINDER,
    "copy": "sys.path.append(str(root.parent / 'site-packages'))",
}


def on_side(root, tree, install, code):
    script = (
        "import sys, importlib.util; from pathlib import Path\n"
        "from framecost.bench.gate.imports import SideImportHook\n"
        f"root = Path({str(root)!r})\n{install}\n"
        f"imports = SideImportHook(root, Path({str(tree)!r})); imports.install()\n"
    )
    done = subprocess.run([sys.executable, "-BP", "-c", script + code], cwd=tree, capture_output=True, text=True)
    return (done.stdout + done.stderr).strip().splitlines()[-1]


@pytest.mark.parametrize("install", INSTALLS)
def test_each_side_imports_its_own_revision_however_the_package_is_installed(root, install):
    commit({"src/pkg/__init__.py": "", "src/pkg/net.py": "SIDE = 'base'", "src/pkg/gone.py": ""})
    write({"src/pkg/net.py": "SIDE = 'now'", "src/pkg/added.py": ""})
    (root / "src/pkg/gone.py").unlink()
    installed = {"pkg/__init__.py": "", "pkg/net.py": "SIDE = 'stale'", "pkg-1.dist-info/RECORD": "pkg/__init__.py,,"}
    installed["pkg-1.dist-info/direct_url.json"] = json.dumps({"url": root.as_uri(), "dir_info": {}})
    write({root.parent / "site-packages" / name: text for name, text in installed.items()})
    code = "import pkg.net; print(pkg.net.SIDE, [m for m in ('gone', 'added') if importlib.util.find_spec('pkg.' + m)])"
    assert on_side(root, export(root), INSTALLS[install], code) == "base ['gone']"
    assert on_side(root, root, INSTALLS[install], code) == "now ['added']"


def test_a_folder_without_init_does_not_lend_the_base_a_new_module(root):
    commit({"src/nets/old.py": ""})
    write({"src/nets/added.py": ""})
    assert "No module named" in on_side(root, export(root), INSTALLS["path file"], "import nets.old, nets.added")


def test_data_in_a_folder_without_init_is_the_bases_own(root):
    commit({"src/configs/width.txt": "8"})
    write({"src/configs/width.txt": "16"})
    code = "from importlib.resources import files; print((files('configs') / 'width.txt').read_text())"
    assert on_side(root, export(root), INSTALLS["path file"], code) == "8"


def test_a_package_installed_from_another_checkout_is_refused(root):
    commit({"src/pkg/__init__.py": ""})
    git("clone", ".", "../other")
    install = "sys.path.append(str(root.parent / 'other/src'))"
    assert "another checkout of this repository" in on_side(root, root, install, "import pkg; imports.audit()")


def test_a_working_tree_file_that_slips_into_the_base_is_noticed(root):
    commit({"net.py": ""})
    code = """
spec = importlib.util.spec_from_file_location("net", root / "net.py")
sys.modules["net"] = importlib.util.module_from_spec(spec)
imports.audit()"""
    assert "The base loaded the working tree's net.py" in on_side(root, export(root), "", code)


def test_options_come_before_the_suite_and_the_suite_before_the_project(root):
    project = '[tool.framecost.gate]\nsuite = "gate.toml"\nbase = "main"\nthreshold = "5 %"\nframes = 2\nsize = 32'
    write(
        {
            "pyproject.toml": project,
            "gate.toml": 'models = ["shift"]\nframes = [4]\nbatch = 2',
            "sub/pyproject.toml": "",
        }
    )
    settings, folder = SettingsFiles({"batch": "3"}, root, root / "sub").read()
    assert (settings.models, settings.frames, settings.size, settings.batch) == (["shift"], [4], [32], [3])
    assert (settings.threshold, folder) == (5, root)
    settings, folder = SettingsFiles({"models": ["lstm"]}, root, root / "sub").read()
    assert (settings.models, settings.size, settings.base, folder) == (["lstm"], None, "main", root / "sub")


@pytest.mark.parametrize(
    ("line", "message"),
    [("threshold = 0.03", "could mean 3% or 0.03%"), ("treshold = 3", "Did you mean threshold"), ("max-time = 0", "0")],
)
def test_bad_settings_are_named(root, line, message):
    write({"pyproject.toml": f"[tool.framecost.gate]\n{line}"})
    with pytest.raises(InputError, match=f"pyproject.toml.*{message}"):
        SettingsFiles({}, root, root).read()


def test_git_mistakes_each_give_their_fix(cli, tmp_path, monkeypatch):
    def refusal(revision):
        done = cli("gate", "shift", "--base", revision)
        assert done.status == 2
        return done.err

    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert "git init" in refusal("main")
    commit({"a": "1"})
    commit({"a": "2"})
    assert "no commit, branch or tag 'mian'" in refusal("mian")
    git("clone", "--depth=1", tmp_path.as_uri(), "shallow")
    monkeypatch.chdir("shallow")
    assert "git fetch --unshallow" in refusal("HEAD~1")
    assert "did not start" in cli("gate", "shift", "--base", "HEAD", "--base-python", "no/such/python").err


@pytest.mark.parametrize("change", [("mv", "vendor/library", "moved"), ("rm", "vendor/library")])
def test_a_submodule_that_has_moved_or_gone_is_found(root, submodule, change):
    commit({})
    git(*change)
    assert (export(root) / "vendor/library/layer.py").read_text() == "old"
    if "rm" in change:
        shutil.rmtree(".git/modules")
        assert Repository(root).write_out("HEAD", root.parent / "again").submodules == ["vendor/library"]


def test_the_base_cannot_write_to_what_git_ignores(root):
    commit({".gitignore": "cache/\n*.pt"})
    write({"cache/table": "mine", "w.pt": "mine"})
    base = export(root)
    write(dict.fromkeys([base / "cache/table", base / "cache/new", base / "w.pt"], "the base's"))
    assert [file.read_text() for file in (*Path("cache").iterdir(), Path("w.pt"))] == ["mine", "mine"]
