"""Name the lines that caused a rise in a cost which each side of a gate has divided among sites.

A site is an operator with the lines of the model's code that led to it. Edits move lines, rename variables and turn
code into functions, and none of that is a cause. So sites are matched by their text, and never by a line's number. What
the working tree has at a site is cancelled against what the base has at the most similar one, and the rest has grown.
"""

import keyword
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from difflib import SequenceMatcher
from typing import NamedTuple

# A name that is neither an attribute nor a function's, and so is taken for a variable.
_VARIABLE = re.compile(r"(?<![\w.])[^\W\d]\w*\b(?!\()")
# Sites are compared by their similarity only if they make at most this many pairs, since that takes long.
_MOST_PAIRS = 20_000


class CodeLine(NamedTuple):
    """A line of the model's code: its FILE:LINE, its text, and the text of the line above it."""

    where: str
    text: str
    text_above: str


class CodeSite(NamedTuple):
    """An operator with the lines that led to it, innermost first. `where` names the site even if it has no lines."""

    operator: str
    where: str
    lines: tuple[CodeLine, ...] = ()

    def innermost_text(self) -> str:
        return self.lines[0].text if self.lines else self.where


class Cause(NamedTuple):
    """A line, usually as FILE:LINE, with the amount that is put down to it, and the part of that which is new."""

    where: str
    amount: int
    growth: int


def _without_variables(text: str) -> str:
    """A line's text without what a renaming or a reformatting would change."""
    code, _, _ = text.partition("  #")
    anonymous = _VARIABLE.sub(lambda name: name[0] if keyword.iskeyword(name[0]) else "_", code)
    return "".join(anonymous.split())


# Two sites of one operator match if one of these gives the same for both. The strictest is tried first.
_KEYS: list[Callable[[CodeSite], Hashable]] = [
    lambda site: (site.innermost_text(), *((line.text, line.text_above) for line in site.lines)),
    lambda site: (site.innermost_text(), *(line.text for line in site.lines)),
    lambda site: site.innermost_text(),
    lambda site: _without_variables(site.innermost_text()) if site.lines else site.where,
]


def _cancel(base: Counter[CodeSite], now: Counter[CodeSite], old: CodeSite, new: CodeSite) -> None:
    shared = min(base[old], now[new])
    base[old] -= shared
    now[new] -= shared


def _matching_pairs(
    base: Counter[CodeSite], now: Counter[CodeSite], key: Callable[[CodeSite], Hashable]
) -> list[tuple[CodeSite, CodeSite]]:
    """Pair the sites that have any amount left, if they have the same operator and the same key."""
    base_by_key = defaultdict(list)
    for old in +base:
        base_by_key[old.operator, key(old)].append(old)
    return [(old, new) for new in +now for old in base_by_key[new.operator, key(new)]]


def _similarity(pair: tuple[CodeSite, CodeSite]) -> float:
    old, new = pair
    return SequenceMatcher(None, old.innermost_text(), new.innermost_text()).ratio()


def _growth_by_site(base_amounts: Mapping[CodeSite, int], now_amounts: Mapping[CodeSite, int]) -> Counter[CodeSite]:
    base = Counter(base_amounts)
    now = Counter(now_amounts)
    for key in _KEYS:
        for old, new in _matching_pairs(base, now, key):
            _cancel(base, now, old, new)
    # What is left of the base has been rewritten or removed. It is set against the same operator in the likest line.
    pairs = _matching_pairs(base, now, key=lambda site: None)
    if len(pairs) <= _MOST_PAIRS:
        pairs.sort(key=_similarity, reverse=True)
    for old, new in pairs:
        _cancel(base, now, old, new)
    return +now


def causes_of_rise(base: Mapping[CodeSite, int], now: Mapping[CodeSite, int]) -> list[Cause]:
    """List the working tree's lines whose amounts grew, with the largest growth first."""
    base_texts = {line.text for site in base for line in site.lines}
    base_code = set(map(_without_variables, base_texts))

    def blamed_line(site: CodeSite) -> str:
        """The innermost line that the change has written, such as a new loop around an old layer."""
        edited = [line for line in site.lines if line.text not in base_texts]
        rewritten = [line for line in edited if _without_variables(line.text) not in base_code]
        return next((line.where for line in [*rewritten, *edited]), site.where)

    growth: Counter[str] = Counter()
    for site, amount in _growth_by_site(base, now).items():
        growth[blamed_line(site)] += amount
    amounts: Counter[str] = Counter()
    for site, amount in now.items():
        amounts[blamed_line(site)] += amount
    return [Cause(where, amounts[where], grown) for where, grown in growth.most_common()]
