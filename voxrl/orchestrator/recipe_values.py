"""Overrides and Python values, converted to the nested values that a YAML recipe has."""

import fnmatch
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from voxrl.utils.errors import VoxrlError
from voxrl.utils.object_reference import ObjectReference

type Recipe = str | os.PathLike[str] | Mapping[str, Any]  # a built-in name, a file or its contents
type Overrides = Sequence[str] | Mapping[str, Any]  # `key=value` strings, or values by dotted key

COMMAND_LINE, PYTHON_OVERRIDES = "the command line", "the overrides"
# Patterns of the paths at which a function or class is accepted. `/` separates their keys.
_PLUGIN_SECTIONS = ("rewards/*", "embedder", "tagger")
_PLUGIN_KEYS = ("rewards/*/use", "rewards/*/enhancer", "embedder/use", "tagger/use")


class Override(NamedTuple):
    """One overridden setting."""

    key: str  # dotted
    layer: dict[str, Any]  # the value, nested under the components of `key`
    origin: str  # for error messages


def parse_overrides(overrides: Overrides) -> list[Override]:
    """Parse `key=value` strings, or a mapping from dotted keys to Python values."""
    if isinstance(overrides, str):
        raise VoxrlError(f"overrides must be a list of strings. Write [{overrides!r}].")
    if isinstance(overrides, Mapping):
        return [
            Override(key, convert_value({key: value}), PYTHON_OVERRIDES)
            for key, value in overrides.items()
        ]
    return list(map(_parse_override, overrides))


def convert_value(value: Any, path: tuple[str, ...] = ()) -> Any:
    """Convert `value`, which is at `path` in a recipe, to YAML's types and `ObjectReference`s."""
    if isinstance(value, Mapping):
        converted: dict[str, Any] = {}
        for key, item in value.items():
            # Only a top-level key is dotted, since the name of a reward or option may have dots.
            *sections, name = [str(key)] if path else str(key).split(".")
            parent = converted
            for section in sections:
                if not isinstance(parent.get(section), dict):
                    parent[section] = {}
                parent = parent[section]
            item = convert_value(item, (*path, *sections, name))
            is_merged = isinstance(item, dict) and isinstance(parent.get(name), dict)
            parent[name] = parent[name] | item if is_merged else item
        return converted
    if callable(value) and _matches_any(path, _PLUGIN_SECTIONS):
        return {"use": ObjectReference.from_object(value)}
    if callable(value) and _matches_any(path, _PLUGIN_KEYS):
        return ObjectReference.from_object(value)
    if isinstance(value, list | tuple):
        return [convert_value(item, (*path, str(index))) for index, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, str) and _matches_any(path, _PLUGIN_SECTIONS):
        return {"use": value}
    if value is None or isinstance(value, str | int | float):
        return value
    fix = (
        "Bind it to the function with functools.partial."
        if path[0] == "rewards"
        else "Name a class as FILE.py:NAME or MODULE:NAME, and a saved policy by its directory."
    )
    raise VoxrlError(
        f"{'.'.join(path)}: a recipe cannot store a value of type {type(value).__name__}. {fix}"
    )


def _parse_override(text: str) -> Override:
    key, separator, _ = text.partition("=")
    if not separator:
        raise VoxrlError(f"write {text!r} as key=value, such as steps=10")
    try:
        layer: Any = OmegaConf.to_container(OmegaConf.from_dotlist([text]))
    except (OmegaConfBaseException, TypeError, yaml.YAMLError) as error:
        reason = str(error).splitlines()[0]
        raise VoxrlError(f"{COMMAND_LINE}: cannot apply {key}: {reason}") from None
    return Override(key, layer, COMMAND_LINE)


def _matches_any(path: Sequence[str], patterns: Sequence[str]) -> bool:
    return any(
        len(keys := pattern.split("/")) == len(path)
        and all(map(fnmatch.fnmatchcase, path, keys, strict=True))
        for pattern in patterns
    )
