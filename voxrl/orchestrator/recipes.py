"""Loading the recipe of each function of the Python API."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from learner.algorithms.registry import BUILTIN_ALGORITHMS
from policy.config import SamplerSettings
from policy.loading import PolicyReference, load_policy_source
from policy.source import PolicySource
from voxrl.orchestrator.config import EvaluateRecipe, PretrainRecipe, ScoreRecipe, TrainRecipe
from voxrl.orchestrator.recipe_loader import load_recipe, read_recipe_keys
from voxrl.orchestrator.recipe_values import Overrides, Recipe, parse_overrides
from voxrl.utils.errors import VoxrlError
from voxrl.utils.settings import Settings

logger = logging.getLogger("voxrl")


class _InferenceSettings(Settings):
    policy: PolicyReference
    sampler: SamplerSettings = SamplerSettings()


def load_train_recipe(
    recipe: Recipe, overrides: Overrides, rewards: Mapping[str, Any] | None = None
) -> TrainRecipe:
    """Also raise if an override sets an option of an algorithm that is not selected."""
    settings = load_recipe(TrainRecipe, "train", recipe, overrides, rewards)
    for override in parse_overrides(overrides):
        section, key = override.key.partition(".")[0], override.key
        if section in BUILTIN_ALGORITHMS and section != settings.algorithm:
            raise VoxrlError(f"{key} needs algorithm={section}. Add that, or remove {key}.")
    return settings


def load_pretrain_recipe(recipe: Recipe, overrides: Overrides) -> PretrainRecipe:
    """Load a recipe of `pretrain`."""
    return load_recipe(PretrainRecipe, "pretrain", recipe, overrides)


def load_evaluate_recipe(
    recipe: Recipe | None, overrides: Overrides, rewards: Mapping[str, Any] | None = None
) -> EvaluateRecipe:
    """Load a recipe of `evaluate`, or the rewards of a recipe of `train`."""
    if recipe is None:
        recipe = {} if rewards else "default"
    # Both kinds have a recipe `paper`. One that extends the train recipe must set `policy`.
    if not {"steps", "policy"} & read_recipe_keys(recipe, ("evaluate", "train")):
        return load_recipe(EvaluateRecipe, "evaluate", recipe, overrides, rewards)
    settings = load_recipe(EvaluateRecipe, "train", recipe, overrides, rewards, only_rewards=True)
    logger.info("the recipe is one of `train`, so only its rewards apply")
    return settings


def load_score_recipe(
    recipe: Recipe | None, overrides: Overrides, rewards: Mapping[str, Any] | None = None
) -> ScoreRecipe:
    """Load the rewards of a recipe of `train`."""
    if recipe is None:
        recipe = {} if rewards else "brief"
    return load_recipe(ScoreRecipe, "train", recipe, overrides, rewards, only_rewards=True)


def load_inference_source(
    policy: str | os.PathLike[str] | Mapping[str, Any], overrides: Overrides
) -> PolicySource:
    """Resolve `policy`, and apply the `sampler` settings in `overrides`."""
    settings = load_recipe(_InferenceSettings, "generate", {"policy": policy}, overrides)
    return load_policy_source(settings.policy).with_sampler(settings.sampler)
