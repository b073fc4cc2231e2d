"""Replace the secrets in options and commands with placeholders. docs/results-format.md states the rule.

A secret is a value under a name like api_key, a token of a well-known form, or the credentials in a URL.
"""

import hashlib
import json
import os
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

# What `placeholder_for` puts in a secret's place.
_PLACEHOLDER = re.compile(r"hidden-[0-9a-f]{4}")

# Names are matched in snake_case, so apiKey and API-KEY both read api_key. These words mean a secret by themselves.
_PASSWORDS = r"\w*passwords?|passwd|pwd|passphrase|\w*secrets?|credentials?|authorization|cookies?|bearer"
# These words, such as the names of services, mean a secret when "key" or "token" follows.
_ISSUERS = r"api|access|auth|refresh|session|secret|private|license|hf|huggingface|hub|github|gitlab|wandb|openai"
_CREDENTIAL_NAME = re.compile(rf"(.*_)?({_PASSWORDS}|({_ISSUERS})_?(key|token)s?)(_.*)?|(.*_)?auth")
# These names also belong to parts of models, as in cls_token and feature_key, so they mean a secret only if their
# value looks randomly generated.
_AMBIGUOUS_NAME = re.compile(r"(.*_)?(token|key|pw|pass)")
# At least 12 letters and digits in a row, with a digit among them, as in a random key.
_GENERATED_VALUE = re.compile(r"(?=[A-Za-z]*\d)[A-Za-z\d]{12,}")
# These values are never secrets, whatever their name.
_SWITCH_OR_SMALL_NUMBER = re.compile(r"true|false|none|null|\d{0,3}", re.IGNORECASE)

# The tokens of Hugging Face, GitHub, GitLab, OpenAI, Slack, Google and AWS, JSON web tokens, bearer tokens, and private
# keys.
_KNOWN_FORMS = re.compile(
    r"(?<![\w-])(?:hf_[A-Za-z0-9]{20,}|(?:gh[pousr]_|github_pat_|glpat-|sk-|xox[abprs]-|AIza)[\w-]{20,}|"
    r"A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{10,}\.[\w.-]+)|(?<=\bBearer )[\w.~+/=-]{8,}|"
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*"
)
# The "user:password@" or "user@" of a URL. A colon that is followed by digits and a slash starts a port instead.
_USER_OF_URL = re.compile(r"(?<=://)([^/\s:]+:(?!\d+/)\S+|[^/\s]+)@")
# A webhook's path is its secret. Group 1 is the URL up to that path, and group 3 is the path.
_PATH_OF_WEBHOOK = re.compile(r"""(\w://(hooks?\.[^/\s]+|[^\s?]*?/webhook\w*)/)([^\s'"`]*[^\s'"`.,:)])""")
# Group 1 is a URL up to its "?" or "#", and group 2 is the rest, without the punctuation of a sentence around it.
_QUERY_OF_URL = re.compile(r"""(\w://[^\s?#'"`]*[?#])([^\s'"`]*[^\s'"`.,:)])""")
# NAME=VALUE, "NAME": VALUE or --NAME VALUE. The value is matched by a lookahead, which consumes nothing, since it may
# itself contain the next name. The part (?(1) |(?!)) accepts a space before the value only if the name began with "--".
_NAME_AND_VALUE = re.compile(
    r"""(?<![\w-])(--)?(?P<name>[A-Za-z][\w-]*)(\s*=\s*|["']:\s*|(?(1) |(?!)))"""
    r"""(?=(?P<value>"[^"]*"|'[^']*'|[^\s,;'"`)\]}]*[^\s,;'"`)\]}.:]))"""
)


def placeholder_for(secret: str) -> str:
    """Return the text that stands for a secret. Four digits of a hash tell secrets apart, but reveal none."""
    if _PLACEHOLDER.fullmatch(secret):
        return secret
    return f"hidden-{hashlib.sha256(secret.encode(errors='replace')).hexdigest()[:4]}"


@lru_cache(maxsize=1024)
def _snake_case(name: str) -> str:
    return "_".join(re.findall(r"[A-Z]+(?![a-z])\d*|[A-Za-z][a-z\d]*", name)).lower()


def _names_a_credential(name: str) -> bool:
    return bool(_CREDENTIAL_NAME.fullmatch(_snake_case(name)))


def is_secret(name: str, value: Any) -> bool:
    """Whether the value of an option or an environment variable with this name is a secret."""
    if not isinstance(value, str | int) or _SWITCH_OR_SMALL_NUMBER.fullmatch(str(value)):
        return False
    if _AMBIGUOUS_NAME.fullmatch(_snake_case(name)) and _GENERATED_VALUE.search(str(value)):
        return True
    return _names_a_credential(name)


def secrets_in_environment() -> set[str]:
    """Return the secrets among the environment's variables, which an option under any name may repeat."""
    # PWD is the shell's working folder, and no password.
    return {value for name, value in os.environ.items() if name != "PWD" and is_secret(name, value)}


def hide_secrets_in_text(text: str) -> str:
    """Return a text without well-known tokens, the credentials of URLs, and the values under names like api_key."""
    text = _USER_OF_URL.sub("", text)
    text = _QUERY_OF_URL.sub(lambda match: match[1] + placeholder_for(match[2]), text)
    text = _PATH_OF_WEBHOOK.sub(lambda match: match[1] + placeholder_for(match[3]), text)
    text = _KNOWN_FORMS.sub(lambda match: placeholder_for(match[0]), text)
    # Going backwards keeps the positions of the earlier matches valid while the text changes.
    for match in reversed(list(_NAME_AND_VALUE.finditer(text))):
        value = match["value"].strip("'\"")
        # framecost's own messages contain the advice "--set NAME=VALUE", where VALUE is no secret.
        if is_secret(match["name"], value) and value != "VALUE":
            text = text[: match.end()] + text[match.end() :].replace(value, placeholder_for(value), 1)
    return text


def hide_secrets_in_options(value: Any, known: set[str], name: str = "") -> Any:
    """Return options, however nested, without their secrets. Each secret is added to the `known` ones.

    `name` is the key under which `value` is nested.
    """
    if isinstance(value, dict):
        # Everything that is nested under a credential's name is a secret, whatever its own key is.
        outer_name = name if _names_a_credential(name) else ""
        return {key: hide_secrets_in_options(item, known, outer_name or str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [hide_secrets_in_options(item, known, name) for item in value]
    if is_secret(name, value) or (isinstance(value, str) and value in known):
        known.add(str(value))
        return placeholder_for(str(value))
    return hide_secrets_in_text(value) if isinstance(value, str) else value


def _hide_secrets_in_setting(setting: str) -> str:
    """Return the argument of --set without its secrets. It is an option with its values, as in NAME=A,B."""
    name, equals, text = setting.partition("=")
    unquoted = text.strip('"')
    if is_secret(name, unquoted):
        return f"{name}={placeholder_for(unquoted)}"
    # The values may be JSON, with secrets nested in them. Otherwise they are plain texts between commas.
    with suppress(ValueError):
        values = json.loads(f"[{text}]")
        hidden = hide_secrets_in_options(values, secrets_in_environment(), name)
        # The slice takes off the brackets that were added above.
        return setting if hidden == values else f"{name}={json.dumps(hidden, ensure_ascii=False)[1:-1]}"
    values = hide_secrets_in_options(hide_secrets_in_text(text).split(","), secrets_in_environment(), name)
    return name + equals + ",".join(values)


def hide_secrets_in_word(word: str, word_before: str) -> str:
    """Return one word of a command without its secrets."""
    if word_before == "--set":
        return _hide_secrets_in_setting(word)
    if word.startswith("--set="):
        return "--set=" + _hide_secrets_in_setting(word.removeprefix("--set="))
    # None of framecost's flags takes a secret, but framecost also runs as a plugin of pytest, and records the
    # pytest command. The flags of other plugins may take one.
    if re.fullmatch(r"--[\w-]+", word_before) and is_secret(word_before, word) and not word.startswith("--"):
        return placeholder_for(word)
    return hide_secrets_in_text(word)
