"""Find the factory that the base has in place of one that was renamed or moved since."""

import ast
import os
from contextlib import suppress
from difflib import SequenceMatcher
from pathlib import Path

_SIMILAR = 0.6
Definition = ast.FunctionDef | ast.ClassDef


def _definitions(file: Path) -> dict[str, Definition]:
    with suppress(OSError, SyntaxError, ValueError):
        return {node.name: node for node in ast.parse(file.read_bytes()).body if isinstance(node, Definition)}
    return {}


def _changed_files(base: Path, now: Path) -> list[Path]:
    """The base's Python files that the working tree lacks or has changed, relative to either."""
    files = (Path(folder, name) for folder, _, names in os.walk(base) for name in names if name.endswith(".py"))
    own = (file.relative_to(base) for file in files if not file.is_symlink())
    return [f for f in own if not (now / f).is_file() or (now / f).read_bytes() != (base / f).read_bytes()]


def _file_of(source: str, folder: Path, root: Path) -> Path | None:
    as_module = source.replace(".", "/")
    names = [source] if source.endswith(".py") else [f"{as_module}.py", f"{as_module}/__init__.py"]
    files = ((home / name).resolve() for home in (folder, root, root / "src") for name in names)
    return next((file for file in files if file.is_file() and file.is_relative_to(root)), None)


def _similarity(first: ast.AST, second: ast.AST) -> float:
    return SequenceMatcher(None, ast.unparse(first).split(), ast.unparse(second).split()).ratio()


def candidates(model: str, folder: Path, root: Path, base: Path) -> list[tuple[str, bool]]:
    """The base's functions and classes that have gone and that `model` may replace, the likeliest first.

    Each is a MODEL relative to `folder`, with whether it is surely a factory: it has the same name or much the same
    text. Any other is one only if it runs.
    """
    place, _, name = model.rpartition(":")
    insert, colon, source = place.rpartition(":")
    file = _file_of(source, folder, root)
    own = _definitions(file).get(name) if file else None
    found = []
    for old in _changed_files(base, root):
        remaining = _definitions(root / old)
        for gone in (each for each in _definitions(base / old).values() if each.name not in remaining):
            similarity = _similarity(gone, own) if own else 0
            is_sure = gone.name == name or similarity > _SIMILAR
            # The file is the same one, or has gone too.
            is_near = root / old == file or (
                not (root / old).exists() and file and not (base / file.relative_to(root)).exists()
            )
            if is_sure or (is_near and (own is None or type(gone) is type(own))):
                reference = f"{insert}{colon}{os.path.relpath(root / old, folder)}:{gone.name}"
                found.append(((gone.name == name, similarity), reference, is_sure))
    return [(reference, is_sure) for _, reference, is_sure in sorted(found, reverse=True)]
