"""Each page's Python blocks, in order, as one script."""

import re
import subprocess
import sys

import pytest
from helpers import write
from manual import PAGES, blocks

# That page has a pytest project, which test_commands.py runs.
WITH_PYTHON = [page for page in PAGES if blocks(page, "python") and page.name != "gate.md"]


@pytest.mark.slow
@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("page", WITH_PYTHON, ids=lambda page: page.name)
def test_page(page):
    write({"page.py": "\n".join(blocks(page, "python"))})
    done = subprocess.run([sys.executable, "page.py"], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and not re.search("(?i)warning|error", done.stderr), done.stderr
    if page.name == "python.md":
        assert done.stdout.startswith(blocks(page, "text")[0])
