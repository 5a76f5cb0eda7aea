"""The fingerprint of a run: the settings that affect its weights, which a resume compares."""

import re
from collections.abc import Mapping
from typing import Any

from learner.algorithms.registry import BUILTIN_ALGORITHMS
from voxrl.orchestrator.config import RunRecipe
from voxrl.utils.plugins import OPERATIONAL_KEYS
from voxrl.utils.redaction import omit_secrets
from voxrl.utils.settings import flatten_dict

_WORKER_KEYS = {"workers", "cpus", "gpus", "timeout", "retries"}
# These control the resources, length and monitoring of a run, and change updates only by rounding.
_EXCLUDED_KEYS: dict[str, Any] = {
    **dict.fromkeys(("steps", "accept_changes", "gpus", "wait_for_resources", "checkpoints"), True),
    **dict.fromkeys(("learner", "micro_batch_size", "held_out", "guard", "audio_every"), True),
    **dict.fromkeys(("validate_every", "validation_clips", "wandb", "rollout_logs"), True),
    "rollout": _WORKER_KEYS | {"prompts_per_batch"},
    "rewards": {
        "__all__": _WORKER_KEYS | OPERATIONAL_KEYS | {"optional", "uses_reference", "batch_seconds"}
    },
}


def compute_fingerprint(recipe: RunRecipe, input_digests: Mapping[str, str]) -> dict[str, Any]:
    """Return the settings that affect the weights, by dotted key, without secrets.

    `input_digests` replace the settings that are paths, so that inputs may move but not change.
    """
    settings = flatten_dict(recipe.model_dump(mode="json", exclude=_EXCLUDED_KEYS))
    unused_sections = BUILTIN_ALGORITHMS.keys() - {settings.get("algorithm")}
    settings = {
        key: value
        for key, value in settings.items()
        if key.partition(".")[0] not in unused_sections
    }
    return omit_secrets(settings | dict(input_digests))


def omit_evaluation_rewards(fingerprint: Mapping[str, Any]) -> dict[str, Any]:
    """Return `fingerprint` without the rewards of weight 0, which change only validation."""
    prefixes = tuple(
        key.removesuffix("weight")
        for key, value in fingerprint.items()
        if re.fullmatch(r"rewards\.[^.]+\.weight", key) and not value
    )
    return {key: value for key, value in fingerprint.items() if not key.startswith(prefixes)}


def fill_missing_defaults(stored: Mapping[str, Any], recipe: RunRecipe) -> dict[str, Any]:
    """Return a checkpoint's fingerprint, plus the newer settings that `recipe` leaves at their
    defaults."""
    non_default_keys = flatten_dict(recipe.model_dump(mode="json", exclude_defaults=True))

    def is_implicit_default(key: str) -> bool:
        section, _, subkey = key.partition(".")
        # An entry that the user has added to `rewards` or `corpora` is a change.
        is_new_entry = (
            section in ("rewards", "corpora")
            and f"{section}.{subkey.split('.')[0]}.weight" not in stored
        )
        was_null_section = section in stored
        return not (key in non_default_keys or was_null_section or is_new_entry)

    fingerprint = compute_fingerprint(recipe, {})
    defaults = {key: value for key, value in fingerprint.items() if is_implicit_default(key)}
    settings = defaults | omit_secrets(stored)
    settings.pop("rollout.prompts_per_batch", None)  # format version 1 stored it
    return settings
