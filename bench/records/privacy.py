"""Keep absolute paths out of records, which people commit and share."""

import re
import zlib
from pathlib import Path
from typing import Any

_ABSOLUTE = re.compile(r"""(?<![\w.~/)\]])(/(?:[^\s/'"`,:]+/)+)([^\s/'"`,:]+)""")


def without_paths(value: Any) -> Any:
    """Paths become relative to the working folder or to home, or else a short hash takes the place of their folders."""
    if isinstance(value, dict):
        return {key: without_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_paths(item) for item in value]
    if not isinstance(value, str):
        return value
    for folder, short in ((Path.cwd(), ""), (Path.home(), "~/")):
        if folder != folder.parent:
            value = re.sub(rf"(?<![\w.~/]){re.escape(str(folder))}/", short, value)
    return _ABSOLUTE.sub(lambda path: f"{zlib.crc32(path[1].encode()) % 0x10000:04x}.../{path[2]}", value)
