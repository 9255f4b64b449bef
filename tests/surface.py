"""What programs can be written against: public names with their parameters, and the commands' flags.

`python tests/surface.py > tests/stored/release-X/surface.json` records it for a new release.
"""

import importlib
import inspect
import json
import pkgutil

from fastai.callback.core import event

import fasthugs
from fasthugs.cli.parser import COMMANDS, parser_for


def plain(default):
    "A default as JSON holds it; '...' for one that is no plain value."
    return default if default is None or isinstance(default, str | int | float) else "..."


def parameters(value):
    "`[name, kind]` for each required parameter and `[name, kind, default]` for the others; None if there are none."
    is_ours = str(getattr(value, "__module__", "")).startswith("fasthugs")
    if not (is_ours and (inspect.isroutine(value) or inspect.isclass(value))):
        return None
    if inspect.isclass(value) and inspect.isfunction(value.__init__):  # fastai's classes hand down their signature
        return parameters(value.__init__)
    try:
        found = inspect.signature(value).parameters.values()
    except ValueError:  # an exception with a built-in constructor
        return None
    return [[p.name, p.kind.name, *([] if p.default is p.empty else [plain(p.default)])] for p in found]


def _members(cls):
    "Less fastai's events, which only its loop calls."
    ours = [base for base in cls.__mro__ if base.__module__.startswith("fasthugs")]
    return sorted({name for base in ours for name in vars(base) if name[0] != "_" and not hasattr(event, name)})


def public_names():
    "Parameters by 'module:name' or 'module:Class.member'."
    found = {}
    for info in pkgutil.walk_packages(fasthugs.__path__, "fasthugs."):
        module = importlib.import_module(info.name)
        for name in getattr(module, "__all__", ()):
            found[f"{info.name}:{name}"] = parameters(value := getattr(module, name))
            if inspect.isclass(value) and value.__module__ == info.name:
                found |= {f"{info.name}:{name}.{m}": parameters(getattr(value, m)) for m in _members(value)}
    return found


def flags():
    "`[nargs, required, default]` by 'command --flag', or by 'command name' for a positional argument."
    return {
        f"{command} {flag}": [action.nargs, action.required, plain(action.default)]
        for command in COMMANDS
        for action in parser_for(command)._actions
        for flag in action.option_strings or [action.dest]
    }


if __name__ == "__main__":
    entries = sorted((public_names() | flags()).items())
    print("{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries) + "\n}")
