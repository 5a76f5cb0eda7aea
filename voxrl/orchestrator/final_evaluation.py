"""The comparison of a run's result with its initial policy, on the test prompts."""

import logging

from evaluation.pages import REPORT_FILENAME
from evaluation.result import EVALUATION_FILENAME, EvaluationResult
from evaluation.samples import SampleStore
from policy.loading import describe_policy
from voxrl.orchestrator.config import TrainRecipe
from voxrl.orchestrator.eval_sampling import create_sample_source, score_and_save_samples
from voxrl.orchestrator.policy_exporter import PolicyExporter
from voxrl.orchestrator.prompt_splits import PromptSplits
from voxrl.orchestrator.rollout_pipeline import RolloutPipeline
from voxrl.orchestrator.run_header import POLICY_DIRECTORY
from voxrl.utils.redaction import redact_settings
from voxrl.utils.storage import Storage

logger = logging.getLogger("voxrl")


def archive_evaluation(storage: Storage) -> None:
    """Rename evaluation.json and delete the report, because their policy is being replaced."""
    if storage.exists(EVALUATION_FILENAME):
        archive_name = storage.find_free_name("evaluation", ".json")
        storage.write(archive_name, storage.read(EVALUATION_FILENAME))
        storage.remove(EVALUATION_FILENAME)
        storage.remove(REPORT_FILENAME)


async def evaluate_on_test_prompts(
    exporter: PolicyExporter,
    recipe: TrainRecipe,
    splits: PromptSplits,
    pipeline: RolloutPipeline,
    best_step: int,
) -> EvaluationResult | None:
    """Compare policy/, which holds `best_step`, with the initial policy, using the same noise.

    Write and return the result. Return None if there are no test prompts.
    """
    storage = exporter.storage
    systems = {
        "before": redact_settings(describe_policy(recipe.policy)),
        "after": f"step {best_step}",
    }
    if (
        storage.exists(EVALUATION_FILENAME)
        and EvaluationResult.read(storage).systems["after"] != systems["after"]
    ):
        archive_evaluation(storage)
    if not splits.test:
        return None
    logger.info("comparing before and after on %d held-out prompts", len(splits.test))
    weights_by_system = {"before": {}, "after": exporter.read_weights(POLICY_DIRECTORY)}
    baseline_clips, candidate_clips = [
        await score_and_save_samples(
            create_sample_source(pipeline, weights, seed="held out"),
            splits.test,
            SampleStore(storage, system),
        )
        for system, weights in weights_by_system.items()
    ]
    metadata = {
        "systems": systems,
        "judges": recipe.describe_rewards(),
        "trained_on": splits.count_train_test_overlap(),
    }
    result = EvaluationResult.from_clips(
        baseline_clips, candidate_clips, recipe.reward_weights, is_training=True
    ).model_copy(update=metadata)
    result.write(storage)
    return result
