"""Each algorithm moves a two-dimensional flow towards the rewarded mode, through the driver's
requests, advantages and mini-batches."""

from pathlib import Path

import pytest
import torch

from clips import Prompt
from learner.rl_objective import RLObjective
from rewards import Part, Score
from rewards.advantage import aggregate_rewards
from voxrl.orchestrator.batch_builder import StepBatch, build_rollout_requests
from voxrl.orchestrator.config import TrainRecipe
from voxrl.orchestrator.recipe_loader import load_recipe
from voxrl.orchestrator.rollout_pipeline import ScoredGroup

EXAMPLE_FILE = Path(__file__).parents[3] / "examples/custom_algorithm.py"
ALGORITHMS = ["nft", "art", "flow_grpo", f"{EXAMPLE_FILE}:AdvantageWeightedFlowMatching"]
PROMPT = Prompt("1", "Two points.")


def score_clip(is_right_mode):
    return Score(float(is_right_mode[0]))


def score_segments(is_right_mode):
    """Reward the right mode in the first frame, and the left mode in the second."""
    parts = Part(0, 1, float(is_right_mode[0])), Part(1, 2, float(not is_right_mode[1]))
    return Score(0, parts=parts)  # The clip-level score is constant, so it provides no signal.


def train_mixture(mixture, algorithm_name, compute_score):
    """Return each frame's fraction of samples in the right mode, after 25 steps."""
    overrides = [f"algorithm={algorithm_name}", "prompts=starter-short", "steps=25", "snapshots=2"]
    overrides += ["rewards.mode.use=unused:unused", "rollout={prompts_per_step: 2, group_size: 24}"]
    recipe, model = load_recipe(TrainRecipe, "train", None, overrides), mixture.model
    objective = RLObjective.from_spec(recipe.build_algorithm_spec(), mixture.policy, model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for step in range(1, recipe.steps + 1):
        groups = []
        for request in build_rollout_requests(step, recipe, objective.algorithm, [PROMPT]):
            group = mixture.sample_group(request.seeds, request.trajectory)
            scores = list(map(compute_score, group.latents[..., 0] > 0))
            rewards = aggregate_rewards({"mode": scores}, recipe.reward_weights)
            groups.append(ScoredGroup(PROMPT, None, rewards, group))
        for mini_batch in StepBatch(step, groups, recipe).build_mini_batches(objective.algorithm):
            optimizer.zero_grad()
            for batch in mini_batch:
                (batch.loss_weight * objective.compute_loss(model, batch.inputs)[0]).backward()
            optimizer.step()
        objective.on_step_end(model, step)
    return (mixture.sample_group(range(500)).latents[..., 0] > 0).float().mean(0).tolist()


def test_modes_are_equally_likely_before_training(mixture):
    fractions = (mixture.sample_group(range(500)).latents[..., 0] > 0).float().mean(0)
    assert fractions.tolist() == pytest.approx([0.5, 0.5], abs=0.06)


@pytest.mark.parametrize("algorithm_name", ALGORITHMS, ids=lambda name: name.rpartition(":")[2])
def test_training_moves_samples_to_rewarded_mode(mixture, algorithm_name):
    assert train_mixture(mixture, algorithm_name, score_clip)[0] > 0.8


@pytest.mark.parametrize("algorithm_name", ALGORITHMS[:3])
def test_segment_rewards_move_each_frame_to_its_own_mode(mixture, algorithm_name):
    first_fraction, second_fraction = train_mixture(mixture, algorithm_name, score_segments)
    assert first_fraction > 0.8 and second_fraction < 0.2
