"""Selecting an algorithm in a recipe, and whole runs of each one on Ray and DeepSpeed."""

import json
import shutil

import pytest

from tests.helpers.process import (
    REPOSITORY_ROOT,
    SMOKE_RECIPE,
    read_metrics,
    read_policy_bytes,
    run_voxrl,
)
from voxrl.orchestrator.config import TrainRecipe
from voxrl.orchestrator.fingerprint import compute_fingerprint
from voxrl.orchestrator.recipe_loader import load_recipe
from voxrl.orchestrator.train import run_training
from voxrl.utils.errors import VoxrlError

EXAMPLE_FILE = REPOSITORY_ROOT / "examples/custom_algorithm.py"
EXAMPLE_CLASS = "AdvantageWeightedFlowMatching"
# A plugin whose rollouts come from the trained model, while its old policy stays the initial one.
ON_POLICY_SOURCE = """
from learner.algorithms.nft import NFT

class OnPolicy(NFT):
    def on_step_end(self, models, step):
        pass

    def get_rollout_model(self, models):
        return models.model
"""


def load_smoke_recipe(*overrides):
    return load_recipe(TrainRecipe, "train", str(SMOKE_RECIPE), overrides)


def test_builtin_algorithm_gets_its_own_section():
    recipe = load_smoke_recipe("algorithm=art", "art.horizon=0.25", "nft.horizon=0.75")
    assert recipe.build_algorithm_spec().load().trajectory.horizon == 0.25


@pytest.mark.parametrize(
    ("setting", "expected_weight"),
    [
        (f"loss.py:{EXAMPLE_CLASS}", 0.01),
        (f"{{use: 'loss.py:{EXAMPLE_CLASS}', options: {{kl: 2}}}}", 2),
    ],
)
def test_plugin_path_is_relative_to_recipe_file(tmp_path, setting, expected_weight):
    shutil.copy(EXAMPLE_FILE, tmp_path / "loss.py")
    (tmp_path / "recipe.yaml").write_text(f"extends: brief\nalgorithm: {setting}\n")
    spec = load_recipe(TrainRecipe, "train", str(tmp_path / "recipe.yaml")).build_algorithm_spec()
    (tmp_path / "loss.py").unlink()  # The workers need only the spec.
    assert spec.load().kl_weight == expected_weight


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["algorithm=flow-grpo"], "Did you mean flow_grpo?"),
        (["algorithm=missing.py:Loss"], "algorithm: there is no file"),
        (["algorithm=collections:Counter"], "must be a subclass of learner.algorithms.base"),
        (
            [f"algorithm.use={EXAMPLE_FILE}:{EXAMPLE_CLASS}", "algorithm.options.beta=1"],
            "algorithm.options: .*'beta'",
        ),
        (["algorithm=flow_grpo", "rewards.quiet.gradients=true"], "quiet.gradients=false"),
        (["algorithm=flow_grpo", "sampler.guide_every=2"], "sampler.guide_every=1"),
    ],
)
def test_invalid_algorithm_is_rejected_before_writing_files(tmp_path, overrides, message):
    with pytest.raises(VoxrlError, match=message):
        run_training(load_smoke_recipe(*overrides), str(tmp_path / "run"))
    assert not (tmp_path / "run").exists()


def test_builtin_name_is_rejected_as_plugin():
    with pytest.raises(VoxrlError, match="with algorithm=art"):
        load_smoke_recipe("algorithm.use=art")


def test_override_of_unselected_algorithm_is_rejected(tmp_path):
    arguments = ("train", SMOKE_RECIPE, "algorithm=art", "nft.kl=1", "--out", tmp_path)
    assert "nft.kl needs algorithm=nft" in run_voxrl(*arguments, expect_success=False).stderr


def test_fingerprint_has_only_selected_algorithm():
    fingerprint = compute_fingerprint(load_smoke_recipe("algorithm=art"), {})
    assert fingerprint["algorithm"] == "art" and "art.horizon" in fingerprint
    assert not [key for key in fingerprint if key.startswith(("nft.", "flow_grpo."))]


def test_custom_reward_recipe_trains_only_on_added_reward():
    with pytest.raises(VoxrlError, match=r"Add one with rewards\.NAME\.use="):
        load_recipe(TrainRecipe, "train", "custom-reward")
    recipe = load_recipe(TrainRecipe, "train", "custom-reward", ["rewards.mine.use=mine.py:score"])
    assert recipe.reward_weights == {"semantic": 0, "linguistic": 0, "mine": 1}


# test_train.py checks the same for `nft`.
@pytest.mark.drill
@pytest.mark.parametrize("algorithm", ["flow_grpo", "art", "plugin.py:OnPolicy"])
def test_weights_do_not_depend_on_resume_or_rollout_worker_count(tmp_path, algorithm):
    (tmp_path / "plugin.py").write_text(ON_POLICY_SOURCE)
    command = ("train", SMOKE_RECIPE, f"algorithm={algorithm}", "steps=5", "snapshots=2")
    command += ("guard=null",)
    baseline, resumed = tmp_path / "baseline", tmp_path / "resumed"
    run_voxrl(*command, "rollout.workers=2", "checkpoints.keep=6", "--out", baseline, cwd=tmp_path)
    # Continue from the first checkpoint, with one worker.
    shutil.copytree(baseline, resumed)
    for checkpoint in sorted(resumed.glob("checkpoints/step-*"))[1:]:
        shutil.rmtree(checkpoint)
    assert "resuming from step 2" in run_voxrl(*command, "--out", resumed, cwd=tmp_path).stderr
    assert read_policy_bytes(resumed) == read_policy_bytes(baseline)
    # Flow-GRPO's loss is 0 up to rounding in a step's first update, so it may repeat.
    baseline_metrics, resumed_metrics = (
        [(row["loss"], row["gradient_norm"]) for row in read_metrics(directory)]
        for directory in (baseline, resumed)
    )
    assert resumed_metrics == baseline_metrics and len(set(resumed_metrics)) == 5
    metrics = json.loads((baseline / "evaluation.json").read_text())["metrics"]
    assert metrics["reward"]["gain"] > 0
