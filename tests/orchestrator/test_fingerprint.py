"""Which changes of a recipe a resume detects."""

from tests.helpers.process import SMOKE_RECIPE
from voxrl.orchestrator.config import TrainRecipe
from voxrl.orchestrator.fingerprint import (
    compute_fingerprint,
    fill_missing_defaults,
    omit_evaluation_rewards,
)
from voxrl.orchestrator.recipe_loader import load_recipe
from voxrl.utils.settings import format_config_diff


def test_fingerprint_includes_only_settings_that_affect_weights():
    def compute_smoke_fingerprint(*overrides):
        recipe = load_recipe(TrainRecipe, "train", str(SMOKE_RECIPE), overrides)
        return compute_fingerprint(recipe, {})

    def format_diff(*overrides):
        return format_config_diff(
            compute_smoke_fingerprint(), compute_smoke_fingerprint(*overrides)
        )

    assert not format_diff(
        "steps=99", "rollout.workers=2-4", "learner.workers=2", "rollout.timeout=5"
    )
    assert not format_diff(
        "rewards.quiet.workers=3", "rewards.quiet.retries=0", "checkpoints.keep=9"
    )
    assert format_diff("rewards.quiet.options.workers=3").startswith(
        "rewards.quiet.options.workers"
    )
    assert format_diff("rollout.group_size=5") == "rollout.group_size was 4, now 5"
    assert "rewards.temporal.weight was unset" in format_diff("rewards.temporal={}")


def test_setting_missing_from_checkpoint_differs_only_when_not_default():
    def load_brief_recipe(*overrides):
        return load_recipe(TrainRecipe, "train", "brief", ["optimizer.muon=false", *overrides])

    stored_fingerprint = compute_fingerprint(load_brief_recipe(), {})
    del stored_fingerprint["rewards.semantic.exact"]

    def format_diff(*overrides):
        recipe = load_brief_recipe(*overrides)
        return format_config_diff(
            fill_missing_defaults(stored_fingerprint, recipe), compute_fingerprint(recipe, {})
        )

    assert not format_diff()
    assert "rewards.semantic.exact" in format_diff("rewards.semantic.exact=true")
    assert "lora" in format_diff("lora={}")
    assert "rewards.pe_av" in format_diff("rewards.pe_av={}")


def test_resume_comparison_omits_only_rewards_of_weight_zero():
    def compute_compared_settings(*overrides):
        recipe = load_recipe(TrainRecipe, "train", "starter", overrides)
        return omit_evaluation_rewards(compute_fingerprint(recipe, {}))

    original = compute_compared_settings()
    assert compute_compared_settings("rewards.linguistic.options.model=other") == original
    assert compute_compared_settings("rewards.linguistic.weight=1") != original
    assert compute_compared_settings("rewards.temporal.weight=0") != original
