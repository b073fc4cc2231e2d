"""Keep what is private out of records, which people commit and share.

Four things are private. Local paths are shortened (paths.py), and secrets are replaced by placeholders (secrets.py).
Lines of the user's source are dropped, and so are messages that code other than framecost's wrote. These last two are
called quotations here. framecost puts such a message between « and », which is what the pattern QUOTED matches.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from framecost.bench.records.paths import short_paths_in_message, short_paths_in_value
from framecost.bench.records.secrets import (
    hide_secrets_in_options,
    hide_secrets_in_text,
    hide_secrets_in_word,
    placeholder_for,
    secrets_in_environment,
)
from framecost.errors import QUOTED

# The fields that hold a model's options. An option's name, such as api_key, can show that its value is a secret.
_OPTION_FIELDS = ("options", "default_options")
# The fields that hold a value that the user typed. A path in such a value runs to the value's end, even past spaces.
_USER_VALUE_FIELDS = ("model", "baseline", "backbone", "video", "weights", "export_folder", *_OPTION_FIELDS)
# The fields with the user's own words. Text in them stays even if it looks like a quotation or a line of source.
_VERBATIM_FIELDS = (*_USER_VALUE_FIELDS, "label", "run")
# The fields whose text may repeat an option's value. "gate" is a comparison with the base, "run" describes the command,
# "summary" describes the model, "evaluation" is an accuracy, and "tried" tells of speed-ups that were not recommended.
_MESSAGE_FIELDS = ("error", "notes", "doubts", "gate", "run", "summary", "evaluation", "tried")
# A place in the user's code with its line of source, as in: my.py, line 3, `x = f(y)`: KeyError
_SOURCE_LINE = re.compile(r"([^\s/]+, line \d+), `[^`]*`(?=: )")
# Known secrets are also searched for in messages. One with fewer characters would match words by chance.
_SHORTEST_SEARCHED_SECRET = 6


def _map_texts(convert: Callable[[str], str], value: Any) -> Any:
    """Apply `convert` to every string in nested dictionaries and lists."""
    if isinstance(value, dict):
        return {key: _map_texts(convert, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_texts(convert, item) for item in value]
    return convert(value) if isinstance(value, str) else value


def _texts_in(value: Any) -> list[str]:
    """Every string in nested dictionaries and lists."""
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [text for item in items for text in _texts_in(item)]
    return [value] if isinstance(value, str) else []


def _as_utf8(text: str) -> str:
    """Replace what UTF-8 cannot encode. A file's name may contain such bytes, and JSON may not."""
    return text.encode(errors="replace").decode()


def short_value(value: str) -> str:
    """Return a value that the user typed as records store it: without secrets, and with its paths shortened."""
    return short_paths_in_value(hide_secrets_in_text(_as_utf8(value)))


def short_command(words: Sequence[str]) -> list[str]:
    """Return a command's words without paths and secrets."""
    # The word before a value is its flag, which can show that the value is a secret.
    hidden = (hide_secrets_in_word(_as_utf8(word), before) for before, word in pairwise(["", *words]))
    return list(map(short_paths_in_value, hidden))


def without_quotations(message: str) -> str:
    """Return a message without what it quotes: a line of the user's source, or a message from others' code."""
    return _SOURCE_LINE.sub(r"\1", QUOTED.sub(" (message not stored)", message))


def messages_with_quotations(fields: Mapping[str, Any]) -> list[str]:
    """Return those of a record's messages that lose a quotation when they are stored."""
    messages = _texts_in([value for name, value in fields.items() if name not in _VERBATIM_FIELDS])
    return [message for message in messages if without_quotations(message) != message]


def without_private(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return a record's fields as they are stored."""
    secrets = secrets_in_environment()
    fields = dict(fields)
    for name in fields:
        if name in _OPTION_FIELDS:
            # This also adds the secrets among the options to `secrets`.
            fields[name] = hide_secrets_in_options(fields[name], secrets)
    # Longer texts are replaced first, since a shorter one may be a part of them.
    searched = [secret for secret in secrets if len(secret) >= _SHORTEST_SEARCHED_SECRET]
    searched.sort(key=len, reverse=True)
    # A message may repeat a path that the user typed. It gets the same short form there as in its own field.
    user_values = _texts_in([fields.get(name) for name in _USER_VALUE_FIELDS])
    short_forms = {value: short_value(value) for value in user_values}
    values_to_shorten = [value for value, short in short_forms.items() if value != short]
    values_to_shorten.sort(key=len, reverse=True)

    def without_known_secrets(text: str) -> str:
        for secret in searched:
            text = text.replace(secret, placeholder_for(secret))
        return text

    def shortened(text: str) -> str:
        for path in values_to_shorten:
            # The path is replaced only where it stands alone, and not inside a longer path or word.
            text = re.sub(rf"(?<![\w.~/]){re.escape(path)}(?![\w-])", lambda match: short_forms[match[0]], text)
        return short_paths_in_message(hide_secrets_in_text(_as_utf8(text)))

    stored = {}
    for name, value in fields.items():
        if name not in _VERBATIM_FIELDS:
            value = _map_texts(without_quotations, value)
        if name in _MESSAGE_FIELDS or name in _OPTION_FIELDS:
            value = _map_texts(without_known_secrets, value)
        stored[name] = _map_texts(shortened, value)
    return stored
