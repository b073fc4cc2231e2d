"""Labels, which the user gives as NAME=MODEL. A label is shown in the model's place, and changes no measurement.

MODEL is a command's argument that names a model, such as `shift`, my.py:build, or a Hugging Face model after the prefix
hf:.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from framecost.errors import InputError

# A MODEL may be a module of the user's that mixes frames, put into one of our backbones. It then starts with one of
# these prefixes, which say where in the backbone the module goes.
_INSERTION_PREFIXES = ("residual:", "features:", "blocks:")


def _is_on_disk(model: str) -> bool:
    """Whether a MODEL names a file or a folder that exists."""
    for prefix in ("hf:", *_INSERTION_PREFIXES):
        model = model.removeprefix(prefix)
    try:
        # A MODEL is either a path itself, or a path followed by a colon and a name, as in my.py:build.
        return any(Path(file).expanduser().exists() for file in (model, model.rpartition(":")[0]) if file)
    except (OSError, RuntimeError):  # A label may be too long for a path, or start with ~.
        return False


def split_label(word: str) -> tuple[str | None, str]:
    """Split a word into its label or None, and its MODEL.

    Either may hold a =, as in `T=8=shift` or `lr=0.1/net.py:build`.
    """
    equals_signs = [at for at, letter in enumerate(word) if letter == "="]
    # A = in brackets is a part of the label, as in `TSM (T=8)`.
    equals_signs = [at for at in equals_signs if word.count("(", 0, at) <= word.count(")", 0, at)] or equals_signs
    if not equals_signs or _is_on_disk(word):
        return None, word
    # The word is split at the first = that an existing file follows, or else at the last.
    split_at = next((at for at in equals_signs if _is_on_disk(word[at + 1 :].strip())), equals_signs[-1])
    label = " ".join(word[:split_at].split())
    model = word[split_at + 1 :].strip()
    if not (label and model):
        raise InputError(f"{word} lacks a name or a model. Write NAME=MODEL, as in Ours=my.py:build.")
    return label, model


@dataclass
class Labels:
    """The label of each model that has one."""

    of_model: dict[str, str] = field(default_factory=dict)

    def take(self, words: Iterable[str]) -> list[str]:
        """Note the labels in MODEL arguments, and return the models without them."""
        pairs = [split_label(word) for word in words]
        for label, model in pairs:
            if label is None:
                continue
            # These characters are wildcards, unless the model is a file with such a name.
            if set(model) & set("*?[") and not _is_on_disk(model):
                raise InputError(f"{label}={model} would give several models one name. Label each of them.")
            if self.of_model.setdefault(model, label) != label:
                raise InputError(
                    f"{model} is labelled both {self.of_model[model]} and {label}. Keep one. To compare two forms "
                    "of a model, give each its own factory, or sweep its options with `framecost run`."
                )
        self.require_distinct(dict.fromkeys(model for _, model in pairs) | self.of_model)
        return [model for _, model in pairs]

    @staticmethod
    def require_distinct(labels: Mapping[str, str | None]) -> None:
        """Refuse labels under which two models would have the same name."""
        owners: dict[str, str] = {}
        for model, label in labels.items():
            if (other := owners.setdefault(label or model, model)) != model:
                raise InputError(f"{other} and {model} would both be called {label or model}. Choose another label.")

    def model_named(self, name: str) -> str:
        """The model that has this label, or else the name itself."""
        return next((model for model, label in self.of_model.items() if label == name), name)

    def take_baseline(self, word: str | None) -> str | None:
        """The model that --baseline names. It takes a MODEL with or without a label, or another row's label."""
        return word and self.take([self.model_named(word)])[0]

    def by_model(self, assignments: Iterable[str] | None) -> list[str] | None:
        """Rewrite each LABEL=VALUE argument as MODEL=VALUE. Other arguments stay as they are."""

        def renamed(text: str) -> str:
            matching = [label for label in self.of_model.values() if text.startswith(f"{label}=")]
            label = max(matching, key=len, default="")
            return self.model_named(label) + text.removeprefix(label) if label else text

        return [renamed(text) for text in assignments or ()] or None
