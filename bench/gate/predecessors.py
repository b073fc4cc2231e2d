"""Find the factory that the base has in place of one that was renamed or moved since."""

import ast
import builtins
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


def _called(definition: Definition) -> set[str]:
    """The plain names that it calls, such as the class that a factory builds."""
    calls = (node.func for node in ast.walk(definition) if isinstance(node, ast.Call))
    return {each.id for each in calls if isinstance(each, ast.Name) and not hasattr(builtins, each.id)}


def _only_calls(definition: Definition, name: str, before: Definition) -> bool:
    last = definition.body[-1]
    is_a_call = isinstance(last, ast.Return) and isinstance(last.value, ast.Call)
    return is_a_call and ast.unparse(last).startswith(f"return {name}(") and name not in _called(before)


def candidates(model: str, folder: Path, root: Path, base: Path) -> list[tuple[str, bool]]:
    """The base's functions and classes that have gone and that `model` may replace, the likeliest first.

    Each is a MODEL relative to `folder`, with whether it is surely a factory: it has the same name or much the same
    text. Any other is one only if it runs.
    """
    place, _, name = model.rpartition(":")
    insert, colon, source = place.rpartition(":")
    file = _file_of(source, folder, root)
    own = _definitions(file).get(name) if file else None
    is_new_file = file is not None and not (base / file.relative_to(root)).exists()
    found = []
    for old in _changed_files(base, root):
        remaining = _definitions(root / old)
        for former in _definitions(base / old).values():
            # One that stays only to call its successor has gone too.
            if former.name in remaining and not _only_calls(remaining[former.name], name, former):
                continue
            similarity = _similarity(former, own) if own else 0
            is_sure = former.name == name or similarity > _SIMILAR
            is_near = root / old == file or (is_new_file and not (root / old).exists())
            if is_sure or is_near or (own and _called(former) & _called(own)):
                reference = f"{insert}{colon}{os.path.relpath(root / old, folder)}:{former.name}"
                found.append(((former.name == name, similarity), reference, is_sure))
    return [(reference, is_sure) for _, reference, is_sure in sorted(found, reverse=True)]
