"""Loading a recipe: a YAML file or a mapping, merged over those that it extends, then overrides."""

import fnmatch
import functools
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ValidationError

from voxrl.orchestrator.recipe_errors import format_validation_error
from voxrl.orchestrator.recipe_values import Overrides, Recipe, convert_value, parse_overrides
from voxrl.utils.builtin_files import CONFIGS_DIRECTORY
from voxrl.utils.errors import VoxrlError
from voxrl.utils.redaction import find_redacted_keys, register_secrets
from voxrl.utils.settings import flatten_dict

_PLUGIN_KEYS = (".use", ".enhancer", "algorithm")
# In a recipe file, these are resolved relative to the file's directory if such a path exists.
_PATH_KEYS = (
    *("policy", "algorithm", "*prompts", "corpora.*.path"),
    *("*.model", "*.encoder", "*.use", "*.enhancer"),
)
_DICT_ORIGIN = "the recipe"


def load_recipe[Schema: BaseModel](
    schema: type[Schema],
    kind: str,
    recipe: Recipe | None,
    overrides: Overrides = (),
    rewards: Mapping[str, Any] | None = None,
    only_rewards: bool = False,
) -> Schema:
    """Load and validate `recipe`: a file, a built-in recipe in configs/`kind`, or a mapping.

    `rewards` are merged into that section before `overrides`. If `only_rewards` is true, the
    other sections of `recipe` are ignored.
    """
    origins: dict[str, str] = {}  # the file and line of each dotted key, for error messages
    layers = list(_load_recipe_chain((kind,), recipe or {}, Path(), origins, ()))
    if only_rewards:
        layers = [{"rewards": layer["rewards"]} for layer in layers if "rewards" in layer]
    config: Any = OmegaConf.create({}, flags={"allow_objects": True})
    name = "" if isinstance(recipe, Mapping) else f" {recipe}"
    for layer in layers:
        config = _merge_layer(config, layer, f"cannot merge the recipe{name} with its parent")
    for key, layer, origin in [
        *parse_overrides({"rewards": rewards} if rewards else {}),
        *parse_overrides(overrides),
    ]:
        config = _merge_layer(config, layer, f"{origin}: cannot apply {key}")
        origins |= dict.fromkeys(flatten_dict(layer) or [key], origin)
    data = OmegaConf.to_container(config)
    register_secrets(data)
    for key in find_redacted_keys(flatten_dict(data)):
        raise VoxrlError(
            f"{origins.get(key, _DICT_ORIGIN + name)}: {key} contained a secret, which voxrl does "
            f"not store. Add {key}=... to the command."
        )
    for key, value in flatten_dict(data).items():
        if value == "???":
            raise VoxrlError(f"the recipe{name} requires {key}. Add {key}=... to the command.")
    _drop_builtin_holdout_prompts(data, origins)
    _drop_builtin_model_settings(data, origins)
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        raise VoxrlError(format_validation_error(error, schema, data, origins)) from error


def read_recipe_keys(recipe: Recipe, kinds: Sequence[str]) -> set[str]:
    """Return the top-level keys of `recipe` and its parents. A name is looked up in `kinds`."""
    return {key for layer in _load_recipe_chain(kinds, recipe, Path(), {}, ()) for key in layer}


def _merge_layer(config: Any, layer: dict[str, Any], error_prefix: str) -> Any:
    try:
        return OmegaConf.merge(config, OmegaConf.create(layer, flags={"allow_objects": True}))
    except (OmegaConfBaseException, TypeError) as error:
        raise VoxrlError(f"{error_prefix}: {str(error).splitlines()[0]}") from None


def _drop_builtin_holdout_prompts(data: Any, origins: dict[str, str]) -> None:
    """A built-in recipe's held-out prompts do not represent a user's training prompts."""
    configs_prefix, settings = str(CONFIGS_DIRECTORY.resolve()), flatten_dict(data)

    def is_builtin(key: str) -> bool:
        return all(str(table.get(key)).startswith(configs_prefix) for table in (origins, settings))

    for section in ("guard", "held_out"):
        if is_builtin(f"{section}.prompts") and not is_builtin("prompts"):
            del data[section]["prompts"]


def _drop_builtin_model_settings(data: Any, origins: dict[str, str]) -> None:
    """A built-in recipe's `model` describes a new policy, so it does not apply with `policy`."""
    if not (data.get("policy") and isinstance(data.get("model"), dict)):
        return
    for key in flatten_dict(data["model"], "model."):
        *sections, name = path = key.split(".")
        is_builtin = origins.get(key, "").startswith(str(CONFIGS_DIRECTORY.resolve()))
        if is_builtin and "realization" not in path:
            del functools.reduce(operator.getitem, sections, data)[name]


def _resolve_recipe_path(kinds: Sequence[str], name: str, base_directory: Path) -> Path:
    directories = [CONFIGS_DIRECTORY / kind for kind in kinds]
    builtin_files = [directory / f"{name}.yaml" for directory in directories]
    for file in (base_directory / Path(name).expanduser(), *builtin_files):
        if file.is_file():
            return file.resolve()
    names = ", ".join(sorted({file.stem for path in directories for file in path.glob("*.yaml")}))
    raise VoxrlError(
        f"there is no recipe {name}. Name a YAML file{names and f', or one of: {names}'}"
    )


def _load_recipe_chain(
    kinds: Sequence[str],
    recipe: Recipe,
    base_directory: Path,
    origins: dict[str, str],
    children: tuple[Path, ...],
) -> Iterator[dict[str, Any]]:
    """Yield the recipes that `recipe` extends, then `recipe` itself, and record their `origins`."""
    if isinstance(recipe, Mapping):
        layer: Any = convert_value(recipe)
        if parent := layer.pop("extends", None):
            yield from _load_recipe_chain(kinds, str(parent), base_directory, origins, children)
        origins |= dict.fromkeys(flatten_dict(layer), _DICT_ORIGIN)
        yield layer
        return
    file = _resolve_recipe_path(kinds, os.fspath(recipe), base_directory)
    if file in children:
        raise VoxrlError(f"{file}: extends itself. Remove one `extends`.")
    try:
        document = yaml.compose(file.read_bytes())
        if not isinstance(document, yaml.MappingNode):
            raise VoxrlError(f"{file}: write a recipe as `key: value` lines")
        layer = OmegaConf.to_container(OmegaConf.load(file))
    except (yaml.YAMLError, UnicodeDecodeError, OmegaConfBaseException) as error:
        mark = getattr(error, "problem_mark", None)
        location = f"{file}, line {mark.line + 1}" if mark else file
        reason = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise VoxrlError(f"{location}: invalid YAML: {reason}") from error
    if parent := layer.pop("extends", None):
        yield from _load_recipe_chain(kinds, str(parent), file.parent, origins, (*children, file))
    origins.update({key: f"{file}, line {line}" for key, line in _iterate_key_lines(document)})
    yield _resolve_relative_paths(layer, file.parent)


def _iterate_key_lines(node: yaml.Node, prefix: str = "") -> Iterator[tuple[str, int]]:
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        yield prefix + key.value, key.start_mark.line + 1
        yield from _iterate_key_lines(value, f"{prefix}{key.value}.")


def _resolve_relative_paths(value: Any, directory: Path, key: str = "") -> Any:
    if isinstance(value, dict):
        return {
            name: _resolve_relative_paths(child, directory, f"{key}.{name}".lstrip("."))
            for name, child in value.items()
        }
    if isinstance(value, str) and any(fnmatch.fnmatch(key, pattern) for pattern in _PATH_KEYS):
        path, colon, attribute = value.partition(":")
        is_name = "://" in value or (key.endswith(_PLUGIN_KEYS) and not path.endswith(".py"))
        if not is_name and (directory / path).exists():
            return f"{(directory / path).resolve()}{colon}{attribute}"
    return value
