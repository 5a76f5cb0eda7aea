"""Validation with early stopping: selects the best policy, and detects a regression."""

import asyncio
import functools
import logging
from collections.abc import Sequence

from clips import Prompt
from evaluation.validation_history import ValidationHistory, ValidationResult
from policy.weights import NumpyStateDict
from voxrl.orchestrator.config import ValidationSettings
from voxrl.orchestrator.eval_sampling import create_sample_source, iterate_scored_groups
from voxrl.orchestrator.policy_exporter import PolicyExporter
from voxrl.orchestrator.rollout_pipeline import RolloutPipeline
from voxrl.orchestrator.run_header import BEST_POLICY_DIRECTORY, POLICY_DIRECTORY
from voxrl.orchestrator.training_run import TrainingRun
from voxrl.utils.errors import VoxrlError
from voxrl.utils.seeding import derive_seed

logger = logging.getLogger("voxrl")


def preserve_best_policy(exporter: PolicyExporter) -> None:
    """Copy policy/ to best-policy/, which runs of format version 1 may lack."""
    if (
        ValidationHistory.read(exporter.storage)
        and exporter.has_export(POLICY_DIRECTORY)
        and not exporter.has_export(BEST_POLICY_DIRECTORY)
    ):
        exporter.copy_export(POLICY_DIRECTORY, BEST_POLICY_DIRECTORY)


class Validator:
    """Scores the EMA weights on the validation prompts, and maintains guard.json and policy/."""

    def __init__(
        self,
        settings: ValidationSettings,
        prompts: Sequence[Prompt],
        run: TrainingRun,
        pipeline: RolloutPipeline,
    ) -> None:
        self.settings, self.prompts, self.run, self.pipeline = settings, prompts, run, pipeline
        self.exporter, self.storage = run.setup.exporter, run.setup.directory.storage
        self.reward_weights = pipeline.reward_manager.reward_weights
        scoring_settings = [
            f"{key}={value}"
            for key, value in sorted(run.setup.fingerprint.items())
            if key.startswith(("policy", "rewards", "sampler"))
        ]
        digest = derive_seed(*scoring_settings, *(prompt.get_cache_key() for prompt in prompts))
        self.history = ValidationHistory(identity=f"{digest:016x}")

    async def validate_if_due(self) -> bool:
        """Validate the EMA weights if it is due. Return False after a significant regression."""
        step = self.run.learners.state.step
        is_new_history = not self.history.checks and await self._start_history(step)
        is_due = is_new_history or step % self.settings.every == 0 or step == self.run.recipe.steps
        if is_due and step > self.history.checks[-1].step:
            weights = await self._save_and_open_ema()
            history = self._add_result(self.history, await self._evaluate_weights(step, weights))
            await self._save_history(history, weights if history.kept == step else None)
        return not self.history.collapse

    async def _start_history(self, step: int) -> bool:
        """Score the initial policy and, on resume, the best and the current one.

        A reward's code, model or service may have changed in ways that no setting shows, so the
        stored scores are reused only if these reproduce them. Return whether the history is new.
        """
        stored = ValidationHistory.read(self.storage) if step else None
        weights_by_step: dict[int, NumpyStateDict] = {0: {}}  # empty for the initial policy
        if stored and stored.kept and self.exporter.has_export(BEST_POLICY_DIRECTORY):
            weights_by_step[stored.kept] = self.exporter.read_weights(BEST_POLICY_DIRECTORY)
        if stored and stored.checks[-1].step == step and step not in weights_by_step:
            weights_by_step[step] = await self._save_and_open_ema()
        results = [await self._evaluate_weights(*item) for item in sorted(weights_by_step.items())]
        if not results[0].count_scored_prompts(self.reward_weights):
            raise VoxrlError(
                f"no reward with a weight scored any of the {len(self.prompts)} validation "
                "prompts. Check that the rewards apply to guard.prompts, or set guard=null."
            )
        is_same_setup = stored and stored.identity == self.history.identity
        if (
            stored
            and is_same_setup
            and stored.kept in weights_by_step
            and stored.is_reproduced_by(results)
        ):
            history = self._select_best(stored)
            if self.settings.log_only and stored.kept < stored.checks[-1].step:
                # An earlier session selected that policy, and the next validation replaces it.
                await asyncio.to_thread(self._archive_best_policy, weights_by_step[0])
            await self._save_history(history, weights_by_step[history.kept])
            return False
        history = functools.reduce(self._add_result, results, self.history)
        if stored:
            logger.warning("the validation scores have changed, so the earlier ones are discarded")
        best_weights = weights_by_step[history.kept]
        await asyncio.to_thread(self._archive_best_policy, weights_by_step[0], best_weights)
        await self._save_history(history, best_weights)
        return True

    async def _save_and_open_ema(self) -> NumpyStateDict:
        """Saving first also means that no exported policy is newer than the last checkpoint."""
        await self.run.save_checkpoint()
        return await self.run.open_saved_ema()

    async def _evaluate_weights(self, step: int, weights: NumpyStateDict) -> ValidationResult:
        with self.run.timer("guard"):
            source = create_sample_source(self.pipeline, weights, seed="guard")
            groups = iterate_scored_groups(source, self.prompts, f"validation at step {step}")
            rows = [group.rewards[0].to_metrics() if group else {} async for group in groups]
        return ValidationResult(step=step, prompts=rows)

    def _add_result(
        self, history: ValidationHistory, result: ValidationResult
    ) -> ValidationHistory:
        self.run.metric_logger.log_validation(result.step, result.compute_means())
        history = self._select_best(history, result)
        if not result.is_comparable(history.checks[0], self.reward_weights):
            logger.warning(
                "validation at step %d scored too few prompts, so it cannot be the best",
                result.step,
            )
        return history

    def _select_best(
        self, history: ValidationHistory, *new_results: ValidationResult
    ) -> ValidationHistory:
        tolerance = self.settings.tolerance
        history = history.add_and_select_best(self.reward_weights, tolerance, *new_results)
        if not self.settings.log_only:
            return history
        best_step = new_results[-1].step if new_results else history.kept
        return history.model_copy(update={"kept": best_step, "collapse": None})

    def _archive_best_policy(self, *preserved_weights: NumpyStateDict) -> None:
        """Copy best-policy/ before a new history replaces it, unless it is preserved anyway."""
        if not self.exporter.has_export(BEST_POLICY_DIRECTORY):
            return
        digest = self.exporter.compute_digest(self.exporter.read_weights(BEST_POLICY_DIRECTORY))
        if digest not in map(self.exporter.compute_digest, preserved_weights):
            name = self.storage.find_free_name(BEST_POLICY_DIRECTORY)
            self.exporter.copy_export(BEST_POLICY_DIRECTORY, name)
            logger.warning("the earlier best policy is now in %s/", name)

    async def _save_history(
        self, history: ValidationHistory, best_weights: NumpyStateDict | None
    ) -> None:
        if not history.kept:  # written first, because it shows that policy/ holds no result yet
            history.write(self.storage)
        if best_weights is not None:
            await asyncio.to_thread(
                self.exporter.export_policy, best_weights, BEST_POLICY_DIRECTORY, POLICY_DIRECTORY
            )
        history.write(self.storage)
        self.history = history
