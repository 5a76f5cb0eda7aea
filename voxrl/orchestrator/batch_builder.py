"""The data of one RL step: its rollout requests, and the mini-batches for the learners."""

import asyncio
import itertools
import logging
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from clips import Prompt
from learner.algorithms.base import Algorithm
from learner.rl_objective import RolloutInputs
from learner.types import MicroBatch, MiniBatch
from policy.trajectory import Stratum, TrajectoryRequest
from policy.weights_ref import WeightsRef
from rewards.advantage import AdvantageEstimator
from rollout.batching import RolloutRequest
from voxrl.orchestrator.config import TrainRecipe
from voxrl.orchestrator.rollout_pipeline import RolloutPipeline, ScoredGroup
from voxrl.runtime.object_ref import pass_by_reference
from voxrl.runtime.tasks import consume_exception
from voxrl.utils.errors import VoxrlError
from voxrl.utils.seeding import derive_seed
from voxrl.utils.shuffling import get_shuffled_indices

logger = logging.getLogger("voxrl")


def build_rollout_requests(
    step: int, recipe: TrainRecipe, algorithm: Algorithm, prompts: Sequence[Prompt]
) -> list[RolloutRequest]:
    """Return the requests of `step`, which counts from 1. They depend only on the arguments."""
    seed, prompt_count = recipe.seed, recipe.rollout.prompts_per_step
    start = (step - 1) * prompt_count
    indices = get_shuffled_indices(len(prompts), derive_seed(seed), start, start + prompt_count)
    settings, requests = algorithm.trajectory, []
    trajectory = TrajectoryRequest(settings, recipe.snapshots) if settings else None
    for group_index, prompt in enumerate(prompts[index] for index in indices):
        # `group_index` gives different seeds to a prompt that occurs twice in one step.
        seeds = tuple(
            derive_seed(seed, step, group_index, prompt.id, clip_index)
            for clip_index in range(recipe.rollout.group_size)
        )
        requests.append(
            RolloutRequest(prompt, seeds, trajectory, bool(recipe.gradient_reward_names))
        )
    return requests


class StepBatch:
    """The scored groups of one step, and their advantages."""

    def __init__(self, step: int, groups: Sequence[ScoredGroup], recipe: TrainRecipe) -> None:
        self.step, self.groups, self.recipe = step, groups, recipe
        rewards = [group.rewards for group in groups]
        self.estimator = AdvantageEstimator(rewards, recipe.reward_weights, recipe.advantage)
        self.advantages = self.estimator.compute_advantages(recipe.gradient_reward_names)

    def build_mini_batches(self, algorithm: Algorithm) -> list[MiniBatch]:
        """Return a mini-batch per optimizer update, with a micro-batch per group and timestep.

        Each group's timesteps cover the schedule, and each mini-batch mixes early and late ones.
        Return none if all advantages are 0, because Muon and Adam would scale the remaining
        gradient, that of the KL penalty, to a full update.
        """
        recipe, inputs = self.recipe, list[RolloutInputs]()
        if not (recipe.gradient_reward_names or any(item.values.any() for item in self.advantages)):
            logger.warning("step %d: no update, since every group's scores are equal", self.step)
            return []
        for timestep_index in range(recipe.snapshots):
            for group_index, advantages in enumerate(self.advantages):
                position = (timestep_index + group_index) % recipe.snapshots
                inputs.append(
                    RolloutInputs(
                        group=pass_by_reference(self.groups[group_index].group_ref),
                        advantages=advantages.values,
                        max_advantage=recipe.advantage.clip,
                        seed=derive_seed(recipe.seed, "replay", self.step, len(inputs)),
                        stratum=Stratum(position, recipe.snapshots),
                        gradient_scale=advantages.gradient_scale,
                    )
                )
        update_count = recipe.updates_per_step or algorithm.updates_per_step
        if algorithm.splits_groups:
            clip_slices = _split_evenly(recipe.rollout.group_size, update_count)
            parts = [[replace(item, clips=clips) for item in inputs] for clips in clip_slices]
        else:
            parts = [inputs[items] for items in _split_evenly(len(inputs), update_count)]
        return [[MicroBatch(item, loss_weight=1 / len(part)) for item in part] for part in parts]

    def compute_metrics(self) -> dict[str, float]:
        """Return the reward statistics of the step."""
        totals = [
            rewards.total
            for group in self.groups
            for rewards in group.rewards
            if rewards.total is not None
        ]
        return {
            **({"reward/total": fmean(totals)} if totals else {}),
            **self.estimator.compute_metrics(),
            "dropped_groups": self.recipe.rollout.prompts_per_step - len(self.groups),
        }


def _split_evenly(item_count: int, part_count: int) -> list[slice]:
    """Divide `item_count` items into `part_count` consecutive slices, none of which is empty."""
    part_count = min(part_count, item_count)
    boundaries = [item_count * index // part_count for index in range(part_count + 1)]
    return list(itertools.starmap(slice, itertools.pairwise(boundaries)))


class RolloutPrefetcher:
    """Collects each step's groups in the background, up to `rollout.staleness` steps ahead."""

    def __init__(
        self,
        recipe: TrainRecipe,
        algorithm: Algorithm,
        prompts: Sequence[Prompt],
        pipeline: RolloutPipeline,
    ) -> None:
        self.recipe, self.algorithm = recipe, algorithm
        self.prompts, self.pipeline = prompts, pipeline
        self._tasks_by_step: dict[int, asyncio.Task[list[ScoredGroup | None]]] = {}

    def start_rollout(self, step: int, weights: WeightsRef) -> None:
        """Start collecting the groups of `step`, unless it is past the last step."""
        if step <= self.recipe.steps:
            requests = build_rollout_requests(step, self.recipe, self.algorithm, self.prompts)
            collection = self.pipeline.collect_groups(requests, weights, is_evaluation=False)
            self._tasks_by_step[step] = asyncio.create_task(collection)
            self._tasks_by_step[step].add_done_callback(consume_exception)

    async def wait_for_batch(self, step: int) -> StepBatch:
        """Return the batch of `step`. Raise if all of its groups were dropped."""
        groups = [group for group in await self._tasks_by_step.pop(step) if group]
        if not groups:
            raise VoxrlError(f"every group of step {step} was dropped. Fix the reward error above.")
        return StepBatch(step, groups, self.recipe)

    def close(self) -> None:
        """Cancel the rollouts that are in progress."""
        for task in self._tasks_by_step.values():
            task.cancel()
