"""Give the globals of the user's files the values that they would have got on a machine with a GPU.

A file may hold `FUSED = torch.cuda.is_available()`, which ran when it was imported. Importing it again would undo what
the calling program has changed in it. So only the statements that depend on that answer are run again.
"""

import __future__

import ast
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import NamedTuple
from unittest.mock import patch

from framecost.bench.host.user_code import is_users_module

# A statement asks for a GPU if it names one of these functions of `torch.cuda`.
_GPU_QUERIES = frozenset({"is_available", "device_count"})
_FUNCTION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef)


class _Statement(NamedTuple):
    """A statement at the top level of a file, with the names that it uses while the file is imported."""

    code: CodeType
    # The globals of its own file that it reads, and those that it assigns or defines.
    reads: set[str]
    binds: set[str]
    # The names that it may take from other modules, by importing them or as attributes.
    borrows: set[str]


def _nodes_run_on_import(node: ast.AST) -> Iterator[ast.AST]:
    """Walk a syntax tree, but not the bodies of its functions."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not (isinstance(node, _FUNCTION_NODES) and child in node.body):
            yield from _nodes_run_on_import(child)


def _statement(node: ast.stmt, file: str) -> _Statement:
    reads: set[str] = set()
    binds: set[str] = set()
    borrows: set[str] = set()
    for part in _nodes_run_on_import(node):
        if isinstance(part, ast.Name):
            (binds if isinstance(part.ctx, ast.Store) else reads).add(part.id)
        elif isinstance(part, ast.Attribute):
            borrows.add(part.attr)
        elif isinstance(part, ast.alias):
            borrows.add(part.name)
            binds.add(part.asname or part.name)
        elif isinstance(part, (*_FUNCTION_NODES, ast.ClassDef)):
            binds.add(part.name)
    # What a class binds in its body are its attributes, and not globals.
    if isinstance(node, ast.ClassDef):
        binds = {node.name}
    # The file may rely on `from __future__ import annotations`, which a statement on its own would lose.
    code = compile(ast.Module([node], []), file, "exec", __future__.annotations.compiler_flag)
    return _Statement(code, reads, binds, borrows)


@cache
def _statements_in(file: str) -> list[_Statement]:
    """List the statements that bind a name in a file. A compiled extension has none."""
    if file.endswith(".py"):
        # The file may have been removed or broken since it was imported.
        with suppress(OSError, SyntaxError):
            statements = [_statement(node, file) for node in ast.parse(Path(file).read_bytes()).body]
            return [statement for statement in statements if statement.binds]
    return []


def _dependent_statements() -> list[tuple[ModuleType, _Statement]]:
    """List the statements that ask for a GPU or use such an answer, each after those that it depends on."""
    modules = filter(is_users_module, list(sys.modules.values()))
    waiting = [(module, statement) for module in modules for statement in _statements_in(module.__file__)]
    dependent_globals: dict[ModuleType, set[str]] = defaultdict(set)
    found: list[tuple[ModuleType, _Statement]] = []
    # Each pass may find more statements that depend on another file, until one finds none.
    while True:
        independent = []
        for module, statement in waiting:
            # A borrowed name is matched by its spelling alone, whichever module it comes from.
            dependent_names = _GPU_QUERIES.union(*dependent_globals.values())
            if statement.reads & dependent_globals[module] or statement.borrows & dependent_names:
                found.append((module, statement))
                dependent_globals[module] |= statement.binds
            else:
                independent.append((module, statement))
        if len(independent) == len(waiting):
            return found
        waiting = independent


@contextmanager
def globals_recomputed() -> Iterator[None]:
    """Run the statements that depend on a GPU again, and undo them after the `with` block.

    The caller must already have made `torch.cuda` report a GPU.
    """
    statements = _dependent_statements()
    with ExitStack() as undo:
        for module in {module for module, _ in statements}:
            undo.enter_context(patch.dict(vars(module)))
        for module, statement in statements:
            exec(statement.code, vars(module))
        yield
