"""Find the name that the gate's base revision has for a model that was since renamed or moved.

Suppose that the base lacks a model. If the change removed one function, class or ONNX file of the same name, the model
replaces that one. If it removed none of that name, but exactly one from the model's own file, the model replaces that
one. The model counts as new only if the change removed nothing at all.
"""

import ast
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

Definition = ast.FunctionDef | ast.ClassDef


@dataclass(frozen=True)
class Predecessors:
    """Everything that a change removes, and the one item that the model replaces, if that is known.

    Each is written like the command's MODEL argument, as in my.py:build.
    """

    # The functions, classes or ONNX files that the base has and the working tree lacks.
    removed: list[str]
    former_name: str | None


def _definitions(file: Path) -> dict[str, Definition]:
    """The top-level functions and classes of a file. A file that is missing or is not valid Python has none."""
    try:
        statements = ast.parse(file.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return {}
    return {statement.name: statement for statement in statements if isinstance(statement, Definition)}


def _returns_a_call_of(name: str, definition: Definition) -> bool:
    """Whether a definition ends with `return name(...)` or `return something.name(...)`."""
    match definition.body[-1]:
        case ast.Return(value=ast.Call(func=ast.Name(id=called) | ast.Attribute(attr=called))):
            return called == name
    return False


def _removed_names(before: Path, after: Path, successor: str) -> Iterator[str]:
    """The functions and classes that a file has lost. One that now hands its work to `successor` counts as lost."""
    if after.is_file() and after.read_bytes() == before.read_bytes():
        return
    remaining = _definitions(after)
    for name, former in _definitions(before).items():
        current = remaining.get(name)
        if current is None or (_returns_a_call_of(successor, current) and not _returns_a_call_of(successor, former)):
            yield name


def _files(tree: Path, suffix: str) -> list[Path]:
    """The tree's files with this suffix, relative to it. Links are left out, as they lead to the working tree."""
    files = (Path(folder, name) for folder, _, names in os.walk(tree) for name in names if name.endswith(suffix))
    return sorted(file.relative_to(tree) for file in files if not file.is_symlink())


def _file_of(source: str, folder: Path, root: Path) -> Path | None:
    """The working tree's file for the FILE.py or the module that a MODEL names."""
    as_path = source.replace(".", "/")
    names = [source] if source.endswith(".py") else [f"{as_path}.py", f"{as_path}/__init__.py"]
    files = ((start / name).resolve() for start in (folder, root, root / "src") for name in names)
    return next((file for file in files if file.is_file() and file.is_relative_to(root)), None)


def _only_one(models: list[str]) -> str | None:
    return models[0] if len(models) == 1 else None


def predecessors(model: str, folder: Path, root: Path, base: Path) -> Predecessors:
    """What `model` may replace. `root` is the working tree, `base` the base's tree, and `folder` the current folder."""
    if model.endswith(".onnx"):
        removed_files = [
            os.path.relpath(root / file, folder) for file in _files(base, ".onnx") if not (root / file).exists()
        ]
        return Predecessors(
            removed_files, _only_one([file for file in removed_files if Path(file).name == Path(model).name])
        )

    # A MODEL is SOURCE:NAME. A temporal layer that is to be inserted into an image network has its place there in
    # front, as in residual:my.py:Block.
    before_name, _, name = model.rpartition(":")
    place, colon, source = before_name.rpartition(":")
    own_file = _file_of(source, folder, root)
    removed = []
    with_its_name = []
    from_its_file = []
    for file in _files(base, ".py"):
        for former in _removed_names(base / file, root / file, name):
            as_model = f"{place}{colon}{os.path.relpath(root / file, folder)}:{former}"
            removed.append(as_model)
            if former == name:
                with_its_name.append(as_model)
            if root / file == own_file:
                from_its_file.append(as_model)
    return Predecessors(removed, _only_one(with_its_name or from_its_file))
