"""The division of a step's groups into mini-batches."""

from clips import Prompt
from learner.algorithms.art import ART
from learner.algorithms.nft import NFT
from policy.trajectory import Stratum
from rewards import Score
from rewards.advantage import aggregate_rewards
from voxrl.orchestrator.batch_builder import StepBatch
from voxrl.orchestrator.config import TrainRecipe
from voxrl.orchestrator.recipe_loader import load_recipe
from voxrl.orchestrator.rollout_pipeline import ScoredGroup


def build_mini_batches(algorithm, *overrides, scores=(0, 1)):
    recipe = load_recipe(TrainRecipe, "train", "brief", ["snapshots=3", *overrides])
    rewards = aggregate_rewards({"semantic": list(map(Score, scores))}, recipe.reward_weights)
    groups = [
        ScoredGroup(Prompt("1", "Rain"), clips_ref=None, rewards=rewards, group_ref=name)
        for name in "abc"
    ]
    return StepBatch(1, groups, recipe).build_mini_batches(algorithm)


def test_step_has_no_update_when_every_group_has_zero_variance(caplog):
    assert build_mini_batches(NFT(), scores=(1, 1)) == []
    assert "step 1: no update" in caplog.text
    assert build_mini_batches(NFT(), "rewards.semantic.gradients=true", scores=(1, 1))


def test_each_update_gets_other_clips_of_every_group_when_algorithm_splits_groups():
    mini_batches = build_mini_batches(ART(), "updates_per_step=null", "rollout.group_size=5")
    for mini_batch, clips in zip(mini_batches, [slice(0, 2), slice(2, 5)], strict=True):
        assert [batch.inputs.clips for batch in mini_batch] == [clips] * 9
        assert len({(batch.inputs.group, batch.inputs.stratum) for batch in mini_batch}) == 9


def test_mini_batches_cover_every_timestep_stratum_per_group_and_per_update():
    mini_batches = build_mini_batches(NFT(), "updates_per_step=3")
    strata = [Stratum(index, 3) for index in range(3)]
    all_inputs = [micro_batch.inputs for mini_batch in mini_batches for micro_batch in mini_batch]
    expected_pairs = [(name, stratum) for name in "abc" for stratum in strata]
    assert sorted((inputs.group, inputs.stratum) for inputs in all_inputs) == expected_pairs
    assert len({inputs.seed for inputs in all_inputs}) == 9
    for mini_batch in mini_batches:
        assert sorted(micro_batch.inputs.stratum for micro_batch in mini_batch) == strata
