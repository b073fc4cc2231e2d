"""Quick checks of the manual. tests/docs runs its commands and its Python."""

import re
import tomllib

import pytest
from helpers import ROOT
from manual import (
    COMMANDS,
    INSTALL_COMMAND,
    PAGES,
    PYTEST_BASE_COMMAND,
    PYTEST_COMMAND,
    REFERENCE_COMMAND,
    TEST_COMMAND,
    VALIDATE_COMMAND,
    blocks,
    commands,
    shell_lines,
    tokens,
)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def inline(page, kind):
    return [child for token in tokens(page) for child in token.children or () if child.type == kind]


def anchors(page):
    parts = tokens(page)
    titles = (parts[n + 1].content for n, token in enumerate(parts) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_some_test_runs_every_shell_line():
    others = {line for line in shell_lines() if not line.startswith("framecost ")}
    assert others == {
        INSTALL_COMMAND,
        TEST_COMMAND,
        PYTEST_COMMAND,
        PYTEST_BASE_COMMAND,
        REFERENCE_COMMAND,
        VALIDATE_COMMAND,
    }
    assert TEST_COMMAND in (ROOT / ".ci/run").read_text().splitlines()


def test_the_manual_shows_every_command_and_no_other():
    assert {words[0] for words in commands()} == set(COMMANDS)


@each_page
def test_links_lead_somewhere(page):
    targets = [
        token.attrs.get("href") or token.attrs["src"] for kind in ("link_open", "image") for token in inline(page, kind)
    ]
    for path, _, anchor in (target.partition("#") for target in targets if "://" not in target):
        file = page.parent / path if path else page
        assert file.exists(), path
        assert not anchor or anchor in anchors(file), anchor


@each_page
def test_options_in_the_text_exist(page):
    ours = {name for command in COMMANDS.values() for parameter in command.params for name in parameter.opts}
    elsewhere = {
        "--help",
        "--version",
        "--framecost-out",
        "--framecost-base",
        "--framecost-accept",
        "--render-only",
        "--quick",
        "--in-turn",
        "--force-reinstall",
        "--no-deps",
        "--wheel",
    }
    named = {name for code in inline(page, "code_inline") for name in re.findall(r"(?<!\S)--[a-z-]+", code.content)}
    assert {name for name in named - ours - elsewhere if not name.startswith("--benchmark")} == set()


def test_toml_blocks_parse():
    assert {key for page in PAGES for block in blocks(page, "toml") for key in tomllib.loads(block)} == {
        "project",
        "tool",
    }


def test_the_readme_links_every_page():
    linked = {ROOT / token.attrs["href"].partition("#")[0] for token in inline(PAGES[0], "link_open")}
    assert linked >= set(PAGES[1:])


def test_an_option_has_one_description():
    """Apart from where the command gives it another default or fewer values."""
    exceptions = {
        ("gate", "--threads"),
        *((command, "--out") for command in ("gate", "count", "probe")),
        ("experiment", "--size"),
        ("profile", "--mode"),
        ("run", "--effort"),
        ("evaluate", "--effort"),
        ("evaluate", "--sampler"),
        ("video", "--views"),
        ("evaluate", "--views"),
    }
    helps = {}
    for name, command in COMMANDS.items():
        for parameter in command.params:
            if parameter.opts[0].startswith("--") and (name, parameter.opts[0]) not in exceptions:
                helps.setdefault(parameter.opts[0], set()).add(parameter.help)
    assert {option: texts for option, texts in helps.items() if len(texts) > 1 or None in texts} == {}
