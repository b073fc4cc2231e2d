"""What a gate asks for: options first, then a suite file, then [tool.framecost.gate] in pyproject.toml."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from framecost.bench.planning.reading import from_file, from_options, read_toml, settings_in, validated
from framecost.bench.planning.suite import Amount, Several, Suite
from framecost.errors import InputError
from framecost.home import expand_home

SECONDS_PER_CASE = 120


def _percent(value: Any) -> Any:
    if isinstance(value, str) and value.strip().endswith("%"):
        return value.strip().removesuffix("%").strip()
    try:
        number = float(value)
    except (TypeError, ValueError):
        raise ValueError("Write a percentage, such as 3%") from None
    if 0 < number < 1:
        raise ValueError(f"That could mean {100 * number:g}% or {number:g}%. Write it with the sign")
    return value


Percent = Annotated[Amount, Field(le=10_000), BeforeValidator(_percent)]


class Settings(Suite):
    suite: Path | None = None
    base: str | None = None
    base_python: Path | None = None
    threshold: Percent = 3
    memory_threshold: Percent = 10
    max_time: Amount | None = None
    exact_only: bool = False
    find_commit: bool = False
    on_inconclusive: Literal["warn", "fail"] = "warn"
    accept: Several[str] | None = None

    def cases_asked(self) -> dict[str, Any]:
        return self.model_dump(include=set(Suite.model_fields)) | {"set": self.set}


def _gate_table(file: Path) -> dict[str, Any]:
    table = read_toml(file)
    for key in ("tool", "framecost", "gate"):
        table = table.get(key, {})
        if not isinstance(table, dict):
            raise InputError(f"{file.name}: {key} is not a table. Put the settings under [tool.framecost.gate].")
    return table


@dataclass(frozen=True)
class SettingsFiles:
    """Where settings come from. The base has files of its own, which show the cases that have gone since."""

    given: Mapping[str, Any]
    root: Path
    folder: Path

    def project_file(self) -> Path | None:
        """The nearest pyproject.toml that has settings for the gate."""
        files = (folder / "pyproject.toml" for folder in (self.folder, *self.folder.parents))
        return next((f for f in files if f.is_relative_to(self.root) and f.is_file() and _gate_table(f)), None)

    def read(self, tree: Path | None = None) -> tuple[Settings, Path]:
        """The settings, and the working tree's folder that their paths start from. `tree` stands in for the root."""

        def within(path: Path) -> Path:
            return tree / path.relative_to(self.root) if tree and path.is_relative_to(self.root) else path

        options = from_options(Settings, self.given)
        project, file = Settings(), self.project_file()
        if file and within(file).is_file():
            table = _gate_table(within(file))
            project = validated(Settings, settings_in(table, file), f"{file.name}, [tool.framecost.gate]: {{}}")
        home = file.parent if file else self.folder
        names_its_own = bool(options.models or options.temporal or options.suite)
        if names_its_own:
            # The project's cases are for the project's models.
            own = project.model_fields_set - {*Suite.model_fields, "suite"} | {"timeout", "max_memory"}
            project = Settings.model_construct(**{name: getattr(project, name) for name in own})
        folder = self.folder if names_its_own else home
        settings = project
        if path := options.suite or project.suite:
            suite = from_file(within(Path(os.path.abspath(folder / path))), path)  # noqa: PTH100
            settings = settings.overlaid_with(suite)
        settings = settings.overlaid_with(options)
        python = options.base_python or (project.base_python and home / expand_home(project.base_python))
        changes = {"base_python": python, "exact_only": settings.exact_only or settings.counts_only}
        return settings.model_copy(update=changes), folder


def require_complete(settings: Settings) -> None:
    settings.refuse_keys_of_sweeps("gate", "effort")
    if not (settings.models or settings.temporal):
        raise InputError("Name a MODEL, give --suite, or list models under [tool.framecost.gate] in pyproject.toml.")
    if not settings.base:
        raise InputError("Name the revision to compare with, as in --base main, or --base HEAD for uncommitted work.")
    if settings.find_commit and settings.base_python:
        raise InputError("--find-commit compares commits in one environment. Leave out --base-python.")
