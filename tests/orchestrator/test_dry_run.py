"""`--dry-run`."""

import pytest
import yaml

from tests.helpers.audio import DATA_DIRECTORY
from tests.helpers.process import run_voxrl
from voxrl.orchestrator.config import TrainRecipe
from voxrl.orchestrator.dry_run import describe_pretraining, describe_training
from voxrl.orchestrator.recipes import load_pretrain_recipe, load_train_recipe
from voxrl.utils.errors import VoxrlError

PROMPTS = """He says: 'Go.' (from 1s to 2s)
She says: 'Stop.'
She says: '...'
The sound of rain.
"""


def test_dry_run_prints_recipe_and_counts_without_writing_or_loading(tmp_path):
    (tmp_path / "prompts.txt").write_text(PROMPTS)
    (tmp_path / "reward.py").write_text("raise SystemExit('imported')")
    overrides = [
        *("prompts=prompts.txt", "held_out=null", "policy=nobody/missing-model"),
        *("rewards.mine.use=reward.py:score", "rewards.mine.options.api_key=hunter2222"),
    ]
    stdout = run_voxrl("train", "brief", *overrides, "--dry-run", "--out=run", cwd=tmp_path).stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["prompts.txt", "reward.py"]
    recipe = TrainRecipe.model_validate(yaml.safe_load(stdout))
    assert recipe.optimizer.learning_rate == 1.5e-4 and not recipe.sampler.model_fields_set
    assert "hunter2222" not in stdout
    for expected in (
        "rollouts: 216 = 6 steps x 6 prompts x 6 clips",
        "semantic (weight 1.5): applies to 4 of 4",
        "linguistic (weight 1): applies to 2 of 4",
        "temporal (weight 0.3): applies to 1 of 4",
        "mine (weight 1): custom",
        "learner: 1 worker on CPUs",
    ):
        assert expected in stdout


def test_dry_run_plans_for_gpus_that_this_machine_lacks():
    text = describe_training(load_train_recipe("brief", ["gpus=64"]), None)
    assert "does not fit on this machine" in text and "learner: 64 workers on 64 GPUs" in text


def test_dry_run_rejects_missing_policy(tmp_path):
    with pytest.raises(VoxrlError, match="no policy at"):
        describe_training(load_train_recipe("brief", [f"policy={tmp_path}/missing"]), None)


def test_pretraining_dry_run_counts_clips_and_finds_checkpoint():
    directory = DATA_DIRECTORY / "stored/1/pretrained"
    text = describe_pretraining(load_pretrain_recipe(directory / "config.yaml", ()), str(directory))
    assert "2 training and 1 validation clips" in text and "checkpoint of step 3" in text
