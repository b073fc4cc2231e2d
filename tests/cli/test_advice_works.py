"""Make the mistakes that new users make, do what the message says, and expect success."""

import ast
import re
import shlex
import sys
import tomllib

import pytest
from helpers import ROOT, commit, git, write
from manual import COMMANDS

import framecost
from framecost.bench.gate.repository import Repository
from framecost.errors import how_to_install, in_python

MODELS = """
from torch import nn

def build(hidden=4):
    return nn.Conv3d(3, hidden, 1)

def counted(num_classes=5):
    return nn.Conv3d(3, num_classes, 1)

def grey():
    return nn.Conv3d(1, 4, 1)

def fixed():
    return nn.Sequential(nn.Conv3d(3, 1, (16, 1, 1)), nn.Flatten(), nn.Linear(224 * 224, 1))

def with_inputs():
    return build(), (build().weight.new_zeros(1, 3, 4, 8, 8),)

def block(channels):
    return nn.Conv1d(channels, channels, 1)

class Net(nn.Conv3d):
    def __init__(self, width, kernel):
        super().__init__(3, width, kernel)
"""
FLAGS = r"--[a-z-]+(?: (?!or |and )[^\s,]*[^\s,.])?"


@pytest.fixture(autouse=True)
def files(cli):
    write({"my.py": MODELS})


def followed(line, wrong, message):
    """The command after the first advice in the message. `wrong` is the part that a suggestion stands in for."""
    if named := re.search(r"(?:Did you mean|Choose from|Name a factory in it:) (\S+?)[?,.]?\s", message):
        return line.replace(wrong, named[1])
    if dropped := re.search(r"Leave (?:it out|out (--[a-z-]+))", message):
        return re.sub(rf"{dropped[1] or wrong}( [^-]\S*)?", "", line)
    flags = re.search(rf"(?:Use|Use it with|Add|add|Give|It runs with) ((?:{FLAGS} ?)+)", message)[1]
    return f"{line.replace(wrong, '')} {flags.replace('VALUE', '2')}"


def slow(line):
    return pytest.param(line, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "line",
    [
        "count <my.py>",
        "count <my.build>",
        "count my.py:<biuld>",
        slow("count <mu.py>:build"),
        "count my.py:Net",
        "count my.py:grey",
        slow("count my.py:fixed"),
        slow("count my.py:build --layout BTCHW"),
        slow("count my.py:with_inputs --frames 8"),
        "count my.py:build --set <hiden>=3",
        "count my.py:build <--set frames=3>",
        slow("count my.py:counted <--classes 7>"),
        "count my.py:build <--gpus> t4",
        "count my.py:build <--runtime> onnxruntime",
        slow("count my.py:build --optimizer adamw"),
        slow("count conv3d <--set depth=99>"),
        "table Ours=my.py:build --counts-only --accuracy <ours>=75",
        slow("run my.py:build --counts-only --fps 30"),
        slow("run my.py:build --counts-only <--gpus> 1"),
        slow("count my.py:build --gpu <a100>"),
        slow("count --temporal my.py:block --frames 2 --size 32"),
        slow("count shift <--set blocks=99>"),
        slow("count shift <--set fraction=0.001>"),
        slow("count shift --backbone vit-s16"),
        slow("count attention-space --size 100"),
        slow("count two-stream --frames 1"),
        slow("probe my.py:grey"),
    ],
)
def test_following_the_advice_succeeds(cli, line):
    """<> marks what the advice replaces."""
    wrong, line = "".join(re.findall("<(.*)>", line)), re.sub("[<>]", "", line)
    refused = cli(*shlex.split(line))
    assert refused.status == 2 and refused.err.count("error:") == 1 and "Traceback" not in refused.err
    mended = followed(line, wrong, refused.err.replace("`", ""))
    assert (done := cli(*shlex.split(mended))).status == 0, f"{refused.err}{mended}\n{done.err}"


@pytest.mark.parametrize("depth", [[], ["--depth", "1"]], ids=["one branch", "shallow"])
def test_the_advice_for_a_base_that_the_clone_lacks_brings_it(tmp_path, monkeypatch, depth):
    commit({})
    git("clone", "--single-branch", *depth, tmp_path.as_uri(), "clone")
    git("branch", "release")
    monkeypatch.chdir("clone")
    clone = Repository.around(tmp_path / "clone")
    with pytest.raises(framecost.InputError) as refused:
        clone.commit("release")
    fetch, base = re.search(r"run `git (.*?)` and use --base (\w+)", str(refused.value)).groups()
    git(*fetch.split())
    assert clone.commit(base)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("my.py:Net", {}), ("conv3d", {"depth": 99}), ("attention-space", {"size": 100, "backbone": "vit-ti16"})],
)
def test_create_advises_in_python(name, settings, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(framecost.InputError) as refused:
        framecost.create(name, **settings)
    arguments = re.search(r"(?:Use|Add) (.*?)(?:\.$|, or)", str(refused.value))[1]
    framecost.create(name, **settings | eval(f"dict({arguments})", {"VALUE": 2}))
    sys.modules.pop("my", None)


@pytest.mark.parametrize(
    ("call", "options", "advice"),
    [
        ("table", {"gpus": "t4"}, "Did you mean gpu?"),
        ("run", {"gpus": "t4"}, "use gpu in its place."),
        ("run", {"views": "10x3"}, "framecost.table has it."),
        ("table", {"frames": [4, 8]}, "framecost.run takes several."),
        ("run", {"partition": "a"}, 'add executor="slurm".'),
    ],
)
def test_calls_advise_in_python(call, options, advice):
    with pytest.raises(framecost.InputError, match=f"{re.escape(advice)}$"):
        getattr(framecost, call)("shift", **options)


def test_flags_become_arguments_and_other_text_stays():
    said = "Add `--size 96 --mode any --set a=VALUE --set b=c`, or lower --size 2 times. See --help or `git --size`."
    expected = (
        'Add size=96, mode="any", set={"a": VALUE, "b": "c"}, or lower `size` 2 times. See --help or `git --size`.'
    )
    assert in_python(said, ["set", "size", "mode"]) == expected


def test_an_extra_is_installed_by_this_environments_pip_even_if_it_is_not_active(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert shlex.split(how_to_install("zoo")) == ["Run:", sys.executable, "-m", "pip", "install", "framecost[zoo]"]


def test_every_flag_command_call_and_extra_that_a_message_names_exists():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    flags = {name: {word for each in command.params for word in each.opts} for name, command in COMMANDS.items()}
    known = set().union(
        *flags.values(),
        [
            "--benchmark",
            "--benchmark-json",
            "--framecost-out",
            "--framecost-base",
            "--framecost-accept",
            "--name",
            "--help",
            "--benchmark-save",
        ],
    )
    folders = ("src/framecost/calls", "src/framecost/commands", "bench", "models", "reports")
    files = [*ROOT.glob("src/framecost/*.py"), *(f for folder in folders for f in (ROOT / folder).rglob("*.py"))]
    for file in files:
        source = file.read_text()
        assert set(re.findall(r"""(?:how_to_install\(|missing_extra\(.*, )["'](\w+)["']\)""", source)) <= set(extras)
        texts = (node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant))
        for text in (re.sub("`git .*?`", "", text) for text in texts if isinstance(text, str) and " " in text):
            assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]*(?![\w=-])", text)) <= known, (file, text)
            assert set(re.findall(r"(?<![\w.])framecost\.([a-z_]+)\b(?![.\]])", text)) <= {
                *framecost.__all__,
                "pytest_plugin",
                "sampling",
            }, (file, text)
            for name, rest in re.findall(r"`framecost (\w+)([^`]*)", text):
                assert set(re.findall(r"--[a-z-]+", rest)) <= flags[name], (file, text)
