import json

import pytest
from helpers import write

from framecost.bench.planning.digests import digest_of_files

NET = """
import pathlib, typing, torch
def build(
    tag: str = "", maybe: str | None = None, pick: typing.Literal["1.10", "2"] = "2", folder: pathlib.Path = None,
    rate: float = 0, either: int | str = 0, padding="same", dims=(1, 1), free=None,
):
    return torch.nn.Conv3d(3, 1, 1)
"""


@pytest.mark.parametrize(
    "values",
    [
        {"tag": ("1.10", "1.10"), "maybe": ("1e3", "1e3"), "pick": ("1.10", "1.10"), "folder": ("2024", "2024")},
        {"tag": ("true", "true"), "rate": ("1.10", 1.1), "either": ("3", 3), "padding": ("1.10", "1.10")},
        {"tag": ('"a b"', "a b"), "padding": ("1", 1), "dims": ("[2,3]", [2, 3]), "free": ("1.10", 1.1)},
    ],
)
@pytest.mark.parametrize("source", ["count", "run", "suite"])
def test_an_option_that_takes_text_gets_it_as_typed(cli, values, source):
    pairs = [f"{key}={typed}" for key, (typed, _) in values.items()]
    write({"net.py": NET, "suite.toml": "\n".join(["[set]", *pairs]).replace("[2,3]", "[[2,3]]")})
    words = ["--suite", "suite.toml"] if source == "suite" else [f"--set={pair}" for pair in pairs]
    done = cli(*(["count"] if source == "count" else ["run", "--counts-only"]), "net.py:build", *words, "--json")
    row = json.loads(done.out) if source == "count" else json.loads(done.out)[0]
    assert json.dumps(row["options"]) == json.dumps({key: expected for key, (_, expected) in values.items()})


def test_none_is_text_only_where_it_cannot_be_none(cli):
    write({"net.py": NET.replace("str | None = None", 'str | None = "x"')})
    done = cli("count", "net.py:build", "--set", "tag=none", "--set", "maybe=none", "--json")
    assert json.loads(done.out)["options"] == {"tag": "none", "maybe": None}


def test_a_digest_follows_names_and_contents_but_not_the_checkout(tmp_path):
    def digest(folder, files):
        write({tmp_path / folder / name: text for name, text in files.items()})
        return digest_of_files((tmp_path / folder).rglob("*.py"))

    first = digest("a", {"x/net.py": "1", "y/net.py": "2"})
    assert digest("moved", {"x/net.py": "1", "y/net.py": "2"}) == first
    assert digest("swapped", {"x/net.py": "2", "y/net.py": "1"}) != first
    assert digest("renamed", {"x/net.py": "1", "y/old.py": "2"}) != first
