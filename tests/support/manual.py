"""The pages of the manual, and the code in them."""

import re
import shlex
from string import Template

import typer
from helpers import ROOT
from markdown_it import MarkdownIt

from framecost.cli import app

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "reports/reference/README.md"]
EXAMPLES = sorted(path for path in ROOT.glob("examples/**/*.*") if path.suffix != ".pyc")
COMMANDS = typer.main.get_command(app).commands

# The lines that are no plain framecost command. Each has a test of its own, or is a line of .ci/run.
INSTALL_COMMAND = 'python3 -m venv .venv && .venv/bin/pip install ".[opencv]" && .venv/bin/framecost table'
TEST_COMMAND = "python3 -m venv .venv && .venv/bin/pip install tox && .venv/bin/tox"
PYTEST_COMMAND = "pytest --benchmark"
PYTEST_BASE_COMMAND = "pytest --benchmark --framecost-base main"
VALIDATE_COMMAND = "python benchmarks/validate.py"
REFERENCE_COMMAND = "python benchmarks/reference.py"


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page, language):
    return [token.content for token in tokens(page) if token.type == "fence" and token.info == language]


def shell_lines():
    """Every line of a page's `sh` blocks, and every framecost command in an example, without its comment."""
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    for example in EXAMPLES:
        text = example.read_text(encoding="utf-8")
        # A workflow's commands use the variables that its `env` sets.
        variables = dict(re.findall(r"^  ([A-Z_]+): (\S+)$", text, re.MULTILINE))
        found = re.findall(r"^[# ]*(framecost .*)", text, re.MULTILINE)
        lines += [Template(line).safe_substitute(variables) for line in found]
    return list(dict.fromkeys(re.sub(r"\s+# .*", "", line) for line in lines if line.strip()))


def commands():
    """The words after `framecost`."""
    return [shlex.split(line)[1:] for line in shell_lines() if line.startswith("framecost ")]
