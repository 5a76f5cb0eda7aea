"""One-line messages for recipes that fail validation."""

import difflib
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from voxrl.orchestrator.recipe_values import COMMAND_LINE, PYTHON_OVERRIDES

# The names that transformers, TRL, verl and diffusers use, by the end of voxrl's key.
_SYNONYMS = {
    "optimizer.learning_rate": "lr",
    "optimizer.max_gradient_norm": "max_grad_norm grad_clip",
    "optimizer.decay": "lr_scheduler lr_scheduler_type",
    "sampler.guidance": "cfg cfg_scale cfg_strength guidance_scale",
    "sampler.steps": "num_inference_steps nfe nfe_step",
    "checkpoints.every": "save_steps save_freq save_every save_interval",
    "checkpoints.keep": "save_total_limit max_ckpt_to_keep",
    "guard.every": "eval_steps test_freq",
    "validate_every": "eval_steps test_freq",
    "rollout.group_size": "num_generations n_samples_per_prompt",
    "rollout.prompts_per_step": "batch_size train_batch_size",
    "learner.activation_checkpointing": "gradient_checkpointing",
    "lora.rank": "r lora_r lora_rank",
    "nft.kl": "kl_coef kl_loss_coef",
}


def format_validation_error(
    error: ValidationError, schema: type[BaseModel], data: Any, origins: Mapping[str, str]
) -> str:
    """Return the location, key and fix of one error. `origins` has each dotted key's location."""
    # A mistyped key also causes a missing key, so unknown keys are reported first.
    details = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
    key = ".".join(map(str, details["loc"]))
    location = _find_location(key, origins)
    if details["type"] == "missing":
        return f"{key} is not set. Add it to the recipe, or {key}=... to the command."
    if details["type"] != "extra_forbidden":
        message = details["msg"].removeprefix("Value error, ")
        actual = "" if isinstance(details["input"], dict) else f" (got {details['input']!r})"
        return f"{location}{key or 'the recipe'}: {message}{actual}"
    valid_keys = list(_iterate_schema_keys(schema, data))
    suggestion = _suggest_key(key, valid_keys)
    hint = f"Did you mean {suggestion}?" if suggestion else "Remove it."
    return f"{location}unknown key {key}. {hint}"


def _find_location(key: str, origins: Mapping[str, str]) -> str:
    """An error in a section is attributed to an override in it, if there is one."""
    child_origins = [origin for name, origin in origins.items() if name.startswith(f"{key}.")]
    parent_keys = [name for name in origins if f"{key}.".startswith(f"{name}.")]
    candidates = [
        *(origin for origin in child_origins if origin in (COMMAND_LINE, PYTHON_OVERRIDES)),
        *([origins[key]] if key in origins else []),
        *child_origins,
        *(origins[name] for name in sorted(parent_keys, key=len, reverse=True)),
    ]
    return f"{candidates[0]}: " if candidates else ""


def _suggest_key(key: str, valid_keys: Sequence[str]) -> str | None:
    """Prefer a synonym, then a key of the same name in another section, then a similar key."""
    name = key.rpartition(".")[2]
    synonyms = [target for target, names in _SYNONYMS.items() if name.lower() in names.split()]
    for suffix in (*synonyms, name):
        if matches := [valid for valid in valid_keys if f".{valid}".endswith(f".{suffix}")]:
            return difflib.get_close_matches(key, matches, n=1, cutoff=0)[0]
    return next(iter(difflib.get_close_matches(key, valid_keys, n=1)), None)


def _iterate_schema_keys(annotation: Any, data: Any, prefix: str = "") -> Iterator[str]:
    data = data if isinstance(data, dict) else {}
    if typing.get_origin(annotation) is dict:
        value_type = typing.get_args(annotation)[1]
        for name, value in data.items():
            yield from _iterate_schema_keys(value_type, value, f"{prefix}{name}.")
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield prefix + name
            yield from _iterate_schema_keys(field.annotation, data.get(name), f"{prefix}{name}.")
    else:
        for member in typing.get_args(annotation):
            yield from _iterate_schema_keys(member, data, prefix)
