"""Describe the public surface as plain data. Run it on a release to write that release's pin."""

import inspect
import json
import re

import typer

import framecost
from framecost import sampling
from framecost.cli import app
from framecost.models.backbones.catalog import image_network
from framecost.models.claims import Claim, order_is
from framecost.models.parts.framewise import Framewise
from framecost.models.registry import entries, register


def flags():
    def choices(parameter):
        """From the help, since typer's releases keep them in different places."""
        usage = parameter.get_help_record(typer.Context(root))[0]
        return [choice for listed in re.findall(r"[\w-]+(?:\|[\w-]+)+", usage) for choice in listed.split("|")]

    def described(parameter):
        return {
            "takes": "nothing" if getattr(parameter, "is_flag", False) else "a value",
            "repeats": parameter.multiple or parameter.nargs != 1,
            "required": parameter.required,
            "default": parameter.default,
            "choices": choices(parameter),
        }

    def named(command):
        arguments = [parameter for parameter in command.params if not parameter.opts[0].startswith("-")]
        options = {name: each for each in command.params if each not in arguments for name in each.opts}
        return {f"argument {position}": each for position, each in enumerate(arguments, 1)} | options

    root = typer.main.get_command(app)
    commands = {"framecost": root} | root.commands
    return {f"{name} {flag}": described(each) for name in commands for flag, each in named(commands[name]).items()}


def calls():
    """Each parameter as [name, kind, default]. An exception class has no signature."""
    public = {f"framecost.{name}": getattr(framecost, name) for name in framecost.__all__ if name != "InputError"}
    public |= {f"framecost.sampling.{name}": getattr(sampling, name) for name in sampling.__all__}
    public |= {
        f"{each.__module__}.{each.__name__}": each for each in (image_network, Claim, order_is, Framewise, register)
    }
    return {
        name: [
            [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
            for p in inspect.signature(call).parameters.values()
        ]
        for name, call in public.items()
    }


def models():
    shown = ("frames", "size", "classes", "backbone", "baseline")
    return {name: {key: getattr(entry, key) for key in shown} | entry.options for name, entry in entries().items()}


if __name__ == "__main__":
    surface = {"flags": flags(), "calls": calls(), "models": models()}
    lines = {part: ",\n".join(json.dumps({k: v})[1:-1] for k, v in items.items()) for part, items in surface.items()}
    print("{\n" + ",\n".join(f'"{part}": {{\n{text}\n}}' for part, text in lines.items()) + "\n}")
