"""The inputs of `train` that can be read and checked without the policy."""

from dataclasses import dataclass

from clips import Prompt
from learner.algorithms.registry import AlgorithmSpec
from rewards.manager import get_reward_worker_settings
from rewards.reference_checks import check_references
from rewards.registry import RewardSpec, check_languages
from voxrl.orchestrator.config import TrainRecipe
from voxrl.orchestrator.prompt_splits import PromptSplits
from voxrl.runtime.resources import LEARNER_ROLE, ROLLOUT_ROLE, WorkerSettings
from voxrl.utils.errors import VoxrlError


@dataclass(frozen=True)
class TrainInputs:
    """The prompts, rewards and algorithm of a recipe."""

    splits: PromptSplits
    reward_specs: dict[str, RewardSpec]
    algorithm_spec: AlgorithmSpec
    worker_settings: dict[str, WorkerSettings]  # by role

    @staticmethod
    def from_recipe(recipe: TrainRecipe) -> TrainInputs:
        """Read the inputs, and raise if they do not suit each other."""
        splits, reward_specs = PromptSplits.from_recipe(recipe), recipe.build_reward_specs()
        for spec in reward_specs.values():
            spec.check_serializable()
        worker_settings = {
            LEARNER_ROLE: recipe.learner,
            ROLLOUT_ROLE: recipe.rollout,
            **get_reward_worker_settings(recipe.rewards, reward_specs),
        }
        inputs = TrainInputs(splits, reward_specs, recipe.build_algorithm_spec(), worker_settings)
        algorithm = inputs.algorithm_spec.load()
        if recipe.gradient_reward_names and not algorithm.uses_reward_gradients:
            overrides = " ".join(
                f"rewards.{name}.gradients=false" for name in recipe.gradient_reward_names
            )
            raise VoxrlError(f"this algorithm does not use reward gradients. Add {overrides}")
        check_languages(reward_specs.values(), inputs.list_prompts())
        check_references(recipe.rewards, reward_specs, inputs.list_prompts())
        return inputs

    def list_prompts(self) -> list[Prompt]:
        """Return the prompts of all splits."""
        return [*self.splits.train, *self.splits.validation, *self.splits.test]
