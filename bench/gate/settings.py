"""A gate's settings. Flags override a suite file, which overrides [tool.framecost.gate] in pyproject.toml."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from framecost.bench.planning.gpus import names_a_file
from framecost.bench.planning.reading import from_file, from_options, read_toml, settings_in, validated
from framecost.bench.planning.suite import Amount, Several, Suite
from framecost.errors import InputError
from framecost.home import expand_home

# Without --max-time, timing may take this long for each case.
SECONDS_PER_CASE = 120


def _percent(value: Any) -> Any:
    """Strip the % from a percentage. A bare number below 1 is refused, since it could be meant as a share."""
    if isinstance(value, str) and value.strip().endswith("%"):
        return value.strip().removesuffix("%").strip()
    try:
        number = float(value)
    except (TypeError, ValueError):
        raise ValueError("Write a percentage, such as 3%") from None
    if 0 < number < 1:
        raise ValueError(f"That could mean {100 * number:g}% or {number:g}%. Write it with the sign")
    return value


# An `Amount` is a positive number. A `Several` is a list, which may also be written as a text with commas.
Percent = Annotated[Amount, Field(le=10_000), BeforeValidator(_percent)]


class Settings(Suite):
    """A suite with the gate's own options. Each field is the flag of that name, and the thresholds are in percent."""

    # The suite file.
    suite: Path | None = None
    # The git revision to compare with, and the Python that runs it if that is not this one.
    base: str | None = None
    base_python: Path | None = None
    # The smallest rises in time and in memory that count.
    threshold: Percent = 3
    memory_threshold: Percent = 10
    # The seconds that timing may take, over all cases.
    max_time: Amount | None = None
    # Whether to compare only the exact counts, such as macs, and time nothing.
    exact_only: bool = False
    # Whether to bisect the history for the commit that caused a rise.
    find_commit: bool = False
    # What to do if the timings are too noisy for a verdict.
    on_inconclusive: Literal["warn", "fail"] = "warn"
    # The cases whose changes are intended, and so pass.
    accept: Several[str] | None = None

    def cases_asked(self) -> dict[str, Any]:
        """The settings that say which cases to run, as plain data from which a `Suite` can be made."""
        # `set` holds the values of --set. It is passed as it is, since dumping would lose their typed spelling.
        return self.model_dump(include=set(Suite.model_fields)) | {"set": self.set}


def _gate_table(file: Path) -> dict[str, Any]:
    """The [tool.framecost.gate] table of a pyproject.toml, which is empty if the file has none."""
    table = read_toml(file)
    for key in ("tool", "framecost", "gate"):
        table = table.get(key, {})
        if not isinstance(table, dict):
            raise InputError(f"{file.name}: {key} is not a table. Put the settings under [tool.framecost.gate].")
    return table


@dataclass(frozen=True)
class SettingsFiles:
    """Reads a gate's settings from the flags that were `given`, a suite file and a pyproject.toml.

    The pyproject.toml is sought from `folder`, where the command runs, up to the repository's `root`. The base revision
    has its own copies of the files, which show the cases that have since been removed.
    """

    given: Mapping[str, Any]
    root: Path
    folder: Path

    def project_file(self) -> Path | None:
        """The nearest pyproject.toml that has settings for the gate."""
        for folder in (self.folder, *self.folder.parents):
            file = folder / "pyproject.toml"
            if file.is_relative_to(self.root) and file.is_file() and _gate_table(file):
                return file
        return None

    def read(self, tree: Path | None = None) -> tuple[Settings, Path]:
        """Return the settings, and the working tree's folder that their relative paths start from.

        With `tree`, the files are read from that copy of another revision.
        """

        def in_tree(path: Path) -> Path:
            return tree / path.relative_to(self.root) if tree and path.is_relative_to(self.root) else path

        # `flags`, `project` and `suite` each hold the settings from one source.
        flags = from_options(Settings, self.given)
        project = Settings()
        file = self.project_file()
        if file and in_tree(file).is_file():
            table = _gate_table(in_tree(file))
            # This is how an error names a key, with {} for that key.
            key_format = f"{file.name}, [tool.framecost.gate]: {{}}"
            # `settings_in` spells the table's keys as the fields are spelt, with _ for -.
            project = validated(Settings, settings_in(table, file), key_format)
        project_folder = file.parent if file else self.folder
        if project.gpu:
            # A GPU may be named by the file that holds its data sheet.
            project.gpu = [
                str(project_folder / expand_home(name)) if names_a_file(name) else name for name in project.gpu
            ]
        # --temporal names the user's own modules, each of which is put into a backbone to make a model.
        flags_name_cases = bool(flags.models or flags.temporal or flags.suite)
        if flags_name_cases:
            # The project's frames, sizes and so on were chosen for its own models, so they do not apply to others.
            # Only its thresholds, limits and other settings of the gate are kept.
            case_fields = {*Suite.model_fields, "suite"}
            kept = (project.model_fields_set - case_fields) | {"timeout", "max_memory", "gpu"}
            project = Settings.model_construct(**{name: getattr(project, name) for name in kept})
        folder = self.folder if flags_name_cases else project_folder
        settings = project
        path = flags.suite or project.suite
        if path is not None:
            # Unlike Path.resolve, which the linter prefers, abspath does not follow symbolic links.
            absolute = Path(os.path.abspath(folder / path))  # noqa: PTH100
            suite = from_file(in_tree(absolute), shown_as=path)
            settings = settings.overlaid_with(suite)
        settings = settings.overlaid_with(flags)
        python = flags.base_python
        if python is None and project.base_python is not None:
            python = project_folder / expand_home(project.base_python)
        # A suite's `counts_only` means the same as the gate's `exact_only`.
        changes = {"base_python": python, "exact_only": settings.exact_only or settings.counts_only}
        return settings.model_copy(update=changes), folder


def require_complete(settings: Settings) -> None:
    """Refuse settings that lack a model or a base, or that contradict each other."""
    # The gate would ignore the keys that only a sweep applies, such as a cluster's, and `effort` too.
    settings.refuse_keys_of_sweeps("gate", "effort", apart_from=["gpu"])
    if not (settings.models or settings.temporal):
        raise InputError("Name a MODEL, give --suite, or list models under [tool.framecost.gate] in pyproject.toml.")
    if not settings.base:
        raise InputError("Name the revision to compare with, as in --base main, or --base HEAD for uncommitted work.")
    if settings.find_commit and settings.base_python:
        raise InputError("--find-commit compares commits in one environment. Leave out --base-python.")
