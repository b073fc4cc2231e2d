"""Find the site of an operator in a replay: the lines of the model's code that were running when it was called."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch

from framecost.bench.host.source_files import LIBRARY_PREFIXES, short_path
from framecost.bench.host.user_code import is_users_file


class SourceLine(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{short_path(self.file)}:{self.number}"


class Site(NamedTuple):
    """An operator, with the model's lines that led to it, innermost first.

    The lines are the user's, if any of those are running. A model made of torch's own layers alone has no lines, and
    `layer` then names the running layer.
    """

    operator: str
    lines: tuple[SourceLine, ...]
    layer: str = ""

    def where(self) -> str:
        """The innermost line as FILE:LINE, or else the layer."""
        return str(self.lines[0]) if self.lines else f"layer {self.layer or '(top level)'}"


class SiteFinder:
    """Gives the site of whatever runs now. `caller` calls the model, so the model's lines all run inside it."""

    def __init__(self, caller: Callable[..., Any], current_layer: Callable[[], str]) -> None:
        self._caller_code = caller.__code__
        self._current_layer = current_layer
        # Autograd numbers its nodes. This holds the site in the forward pass that made each.
        self._site_of_node: dict[int, Site] = {}

    def _running_lines(self) -> tuple[SourceLine, ...]:
        lines = []
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code is not self._caller_code:
            if not f"{frame.f_globals.get('__name__')}.".startswith(LIBRARY_PREFIXES):
                lines.append(SourceLine(frame.f_code.co_filename, frame.f_lineno))
            frame = frame.f_back
        return tuple([line for line in lines if is_users_file(line.file)] or lines)

    def _note_node(self, number: int, site: Site) -> None:
        # An operator that changes a view gets further nodes after it has run, so skipped numbers belong to the last.
        if self._site_of_node:
            last_number, last_site = next(reversed(self._site_of_node.items()))
            self._site_of_node |= dict.fromkeys(range(last_number + 1, number), last_site)
        self._site_of_node.setdefault(number, site)

    def site_of(self, operator: str) -> Site:
        """The site of an operator that runs now. In the backward pass, it has the lines of the forward pass."""
        lines = self._running_lines()
        site = Site(operator.removeprefix("aten::"), lines, "" if lines else self._current_layer())
        node = torch._C._current_autograd_node()
        if node is None:
            # Autograd makes an operator's node just before the operator runs.
            newest_node = torch.autograd._get_sequence_nr() - 1
            self._note_node(newest_node, site)
        elif not lines:
            return self._site_of_node.get(node._sequence_nr(), site)._replace(operator=site.operator)
        return site
