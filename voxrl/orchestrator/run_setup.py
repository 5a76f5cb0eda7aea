"""Checking a run directory against a recipe, and choosing where to resume, before Ray starts."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Self

import yaml

from evaluation.result import EVALUATION_FILENAME, EvaluationResult
from evaluation.run_config import CONFIG_FILENAME
from evaluation.step_log import read_step_rows
from evaluation.validation_history import ValidationHistory
from learner.checkpoint import Checkpoint, CheckpointManager, CheckpointManifest
from learner.config import DecaySchedule
from policy.source import PolicySource
from voxrl.orchestrator.config import RunRecipe
from voxrl.orchestrator.fingerprint import (
    compute_fingerprint,
    fill_missing_defaults,
    omit_evaluation_rewards,
)
from voxrl.orchestrator.policy_exporter import PolicyExporter
from voxrl.orchestrator.run_directory import RunDirectory
from voxrl.orchestrator.run_header import LAST_POLICY_DIRECTORY, POLICY_DIRECTORY
from voxrl.orchestrator.wandb_logger import open_wandb_run
from voxrl.results import RunResult
from voxrl.utils.errors import VoxrlError
from voxrl.utils.redaction import redact_settings
from voxrl.utils.settings import format_config_diff

logger = logging.getLogger("voxrl")


class RunSetup:
    """The state of a `train` or `pretrain` run that does not depend on Ray.

    Exiting it as a context manager finishes the W&B run.
    """

    def __init__(
        self,
        directory: RunDirectory,
        recipe: RunRecipe,
        initial_policy: PolicySource,
        input_digests: Mapping[str, str],
    ) -> None:
        """Raise if `recipe` cannot start or resume in `directory`. Otherwise write config.yaml."""
        storage, run_id = directory.storage, directory.header.run_id
        self.directory, self.recipe, self.initial_policy = directory, recipe, initial_policy
        self.exporter = PolicyExporter(storage, initial_policy, recipe.lora)
        self.checkpoint_manager = CheckpointManager(storage, recipe.checkpoints.keep, run_id)
        self.fingerprint = compute_fingerprint(recipe, input_digests)
        self._cached_checkpoint = self.checkpoint_manager.load_latest()
        if self._cached_checkpoint:
            manifest = self._cached_checkpoint.manifest
            self._check_resume(manifest)
            self.resume_step = manifest.progress.step
            self.schedule = self._resume_schedule(manifest)
        else:
            self._check_has_no_results()
            self.resume_step, self.schedule = 0, DecaySchedule(recipe.steps)
        resolved_recipe = redact_settings(recipe.model_dump(mode="json"))
        storage.write(CONFIG_FILENAME, yaml.safe_dump(resolved_recipe, sort_keys=False).encode())
        self._exit_stack = ExitStack()
        self.external_logger = None
        if recipe.wandb:
            wandb_run = open_wandb_run(recipe.wandb, directory, self.fingerprint)
            self.external_logger = self._exit_stack.enter_context(wandb_run)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: Any) -> None:
        self._exit_stack.__exit__(*exception_info)

    def load_checkpoint(self) -> Checkpoint | None:
        """Return the newest valid checkpoint. The first call reuses the constructor's result."""
        checkpoint, self._cached_checkpoint = self._cached_checkpoint, None
        return checkpoint or self.checkpoint_manager.load_latest()

    def write_report(self) -> str:
        """Write report.html from the current logs, and return its location."""
        from evaluation.report import write_report  # slow to import, so not before the first step

        self.directory.sync_logs()
        logger.info("open %s", location := write_report(self.directory.storage))
        return location

    def build_result(
        self, report_path: str, policy_step: int, evaluation: EvaluationResult | None = None
    ) -> RunResult:
        """Describe the finished run."""
        storage = self.directory.storage
        return RunResult(
            output_directory=storage.location,
            policy_directory=storage.get_uri(POLICY_DIRECTORY),
            policy_step=policy_step,
            report_path=report_path,
            metrics=read_step_rows(storage),
            evaluation=evaluation,
        )

    def _check_has_no_results(self) -> None:
        """Without a checkpoint, the run would start from step 0 and overwrite the results."""
        storage = self.directory.storage
        history = ValidationHistory.read(storage)
        result_names = [LAST_POLICY_DIRECTORY, EVALUATION_FILENAME]
        if not history or history.kept > 0:  # otherwise policy/ holds the initial weights
            result_names.append(POLICY_DIRECTORY)
        for name in filter(storage.exists, result_names):
            raise VoxrlError(
                f"{storage.location} has results ({name}) but no checkpoint to resume from. "
                f"Restore checkpoints/, or continue with policy={storage.location} in a new --out."
            )

    def _resume_schedule(self, manifest: CheckpointManifest) -> DecaySchedule:
        original_steps = self.directory.header.original_steps or self.recipe.steps
        previous = manifest.schedule or DecaySchedule(original_steps)
        if self.recipe.steps > previous.steps and self.recipe.optimizer.decay == "cosine":
            logger.info(
                "steps rose from %d to %d: the cosine decay restarts from a learning rate of %g",
                *(previous.steps, self.recipe.steps, self.recipe.optimizer.learning_rate),
            )
        return previous.resume(manifest.progress.step, self.recipe.steps)

    def _check_resume(self, manifest: CheckpointManifest) -> None:
        location, step = self.directory.storage.location, manifest.progress.step
        if step > self.recipe.steps:
            raise VoxrlError(
                f"{location} is already at step {step}. Raise steps, or use a new --out."
            )
        stored_fingerprint = fill_missing_defaults(manifest.recipe, self.recipe)
        changes = format_config_diff(
            omit_evaluation_rewards(stored_fingerprint), omit_evaluation_rewards(self.fingerprint)
        )
        if changes and not self.recipe.accept_changes:
            raise VoxrlError(
                f"cannot resume {location}: the recipe differs from its checkpoint's: {changes}. "
                "Restore those settings, use a new --out, or add accept_changes=true."
            )
        logger.info("resuming from step %d%s", step, changes and f", with changes: {changes}")
