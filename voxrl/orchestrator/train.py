"""`voxrl train`: RL post-training."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from clips import Prompt
from evaluation.rollout_log import RolloutLog
from evaluation.validation_history import HISTORY_FILENAME
from learner.algorithms.base import Algorithm
from learner.rl_objective import RLObjective
from policy.loading import PolicySettings, describe_policy, load_policy_source
from policy.source import PolicySource
from rewards.manager import RewardManager
from rollout.manager import RolloutManager
from rollout.worker import validate_gradient_durations
from voxrl.orchestrator.batch_builder import RolloutPrefetcher
from voxrl.orchestrator.config import TrainRecipe
from voxrl.orchestrator.final_evaluation import archive_evaluation, evaluate_on_test_prompts
from voxrl.orchestrator.prompt_splits import PromptSplits
from voxrl.orchestrator.reward_applicability import check_rewards_apply
from voxrl.orchestrator.rollout_logger import log_rollouts
from voxrl.orchestrator.rollout_pipeline import RolloutPipeline, ScoredClips
from voxrl.orchestrator.run_directory import check_output_directory, open_run_directory
from voxrl.orchestrator.run_header import LAST_POLICY_DIRECTORY, POLICY_DIRECTORY
from voxrl.orchestrator.run_setup import RunSetup
from voxrl.orchestrator.signals import SignalHandler, run_event_loop
from voxrl.orchestrator.train_inputs import TrainInputs
from voxrl.orchestrator.training_run import TrainingRun, reserve_resources
from voxrl.orchestrator.validator import Validator, preserve_best_policy
from voxrl.results import RunResult
from voxrl.runtime.cluster import check_package_shadowing, connect_to_ray
from voxrl.runtime.resources import ROLLOUT_ROLE
from voxrl.runtime.tasks import gather_or_cancel
from voxrl.utils.errors import VoxrlError
from voxrl.utils.plugins import PluginSpec
from voxrl.utils.seeding import derive_seed

logger = logging.getLogger("voxrl")


async def _run_training_loop(
    run: TrainingRun,
    recipe: TrainRecipe,
    algorithm: Algorithm,
    splits: PromptSplits,
    pipeline: RolloutPipeline,
    validator: Validator | None,
) -> None:
    """The driver loop: collect scored groups, train on them, and publish the new old policy."""
    learners, timer, max_staleness = run.learners, run.timer, recipe.rollout.staleness
    prompts, storage = splits.train, run.setup.directory.storage
    initial_weights, _ = await asyncio.gather(
        gather_or_cancel(map(learners.publish_weights, range(max_staleness, -1, -1))),
        pipeline.wait_until_ready(prompts[0]),
    )
    await _record_reward_precision(run, pipeline.reward_manager)
    first_step, rollout_log = run.get_remaining_steps().start, RolloutLog(storage)
    rollout_log.discard_after(first_step - 1)
    timer.pop_timings()  # exclude start-up from the first step's timings
    with closing(RolloutPrefetcher(recipe, algorithm, prompts, pipeline)) as prefetcher:
        for step, weights in enumerate(initial_weights, first_step):
            prefetcher.start_rollout(step, weights)
        while (not validator or await validator.validate_if_due()) and run.get_remaining_steps():
            step = run.get_remaining_steps().start
            with timer("collect"):
                batch = await prefetcher.wait_for_batch(step)
            if step == first_step:
                await check_rewards_apply(pipeline.reward_manager, batch.groups, prompts)
                archive_evaluation(storage)
            if recipe.rollout_logs:  # before the update, which may be what fails
                policy = pipeline.rollout_manager.policy
                await log_rollouts(rollout_log, recipe.rollout_logs, batch, policy)
            if (step - 1) % recipe.audio_every == 0:
                await _log_first_clip(run, step, batch.groups[0])
            with run.signal_handler.defer_signals():
                with timer("learn"):
                    metrics = await learners.train_step(batch.build_mini_batches(algorithm))
                with timer("publish"):
                    weights = await learners.publish_weights()
                # Before `finish_step`, so that these rollouts overlap with any checkpoint.
                prefetcher.start_rollout(step + 1 + max_staleness, weights)
                metrics["rollout_workers"] = pipeline.rollout_manager.worker_count
                await run.finish_step(step, batch.compute_metrics() | metrics)
            if splits.test:
                pipeline.reward_manager.start_deferred_rewards(prompts[0])


def run_training(recipe: TrainRecipe, output_directory: str) -> RunResult:
    """Start or resume a run, after checking all inputs."""
    check_output_directory(output_directory, "train")
    check_package_shadowing()
    inputs = TrainInputs.from_recipe(recipe)
    reward_specs, algorithm = inputs.reward_specs.values(), inputs.algorithm_spec.load()
    policy = load_policy_source(recipe.policy, for_training=True).with_sampler(recipe.sampler)
    flow_policy = policy.create_policy()
    flow_policy.validate_for_training()
    if flow_policy.uses_reference or any(spec.uses_reference for spec in reward_specs):
        inputs = replace(inputs, splits=inputs.splits.load_references())
    flow_policy.validate_prompts(inputs.list_prompts())
    for name in recipe.gradient_reward_names:
        validate_gradient_durations(inputs.splits.train, flow_policy, name)
    _check_exact_velocity(algorithm, policy)
    update_count = recipe.updates_per_step or algorithm.updates_per_step
    recipe = recipe.model_copy(update={"sampler": policy.sampler, "updates_per_step": update_count})
    input_digests = _compute_input_digests(
        policy, inputs.splits.train, [*reward_specs, inputs.algorithm_spec]
    )
    if isinstance(recipe.policy, PolicySettings):  # Its file and its weights may move.
        input_digests["policy.use"] = describe_policy(recipe.policy)
        input_digests["policy.options.model"] = input_digests["policy"]
    with (
        open_run_directory(output_directory, "train") as directory,
        RunSetup(directory, recipe, policy, input_digests) as setup,
    ):
        preserve_best_policy(setup.exporter)
        with connect_to_ray():
            return run_event_loop(partial(_run_on_ray, setup, recipe, inputs))


async def _run_on_ray(
    setup: RunSetup, recipe: TrainRecipe, inputs: TrainInputs, signal_handler: SignalHandler
) -> RunResult:
    # With validation, policy/ holds the best weights. Without it, policy/ holds the latest.
    has_best_policy = bool(recipe.guard) or setup.directory.storage.exists(HISTORY_FILENAME)
    export_directories = [LAST_POLICY_DIRECTORY] if has_best_policy else []
    export_directories += [] if recipe.guard else [POLICY_DIRECTORY]
    objective_factory = partial(RLObjective.from_spec, inputs.algorithm_spec)
    staleness = recipe.rollout.staleness
    async with reserve_resources(setup, inputs.worker_settings, staleness > 0) as pools:
        run = TrainingRun(
            setup, signal_handler, pools, objective_factory, staleness, export_directories
        )
        reward_manager = RewardManager(
            recipe.rewards, inputs.reward_specs, pools, run.timer, defer_unweighted=not recipe.guard
        )
        rollout_manager = RolloutManager(
            recipe.rollout,
            pools[ROLLOUT_ROLE],
            run.policy_ref,
            setup.initial_policy.create_policy(),
            run.timer,
            recipe.lora,
        )
        pipeline = RolloutPipeline(rollout_manager, reward_manager)
        prompts = inputs.splits.validation
        validator = Validator(recipe.guard, prompts, run, pipeline) if recipe.guard else None
        return await run.run_with_recovery(
            partial(_train_and_report, run, recipe, inputs, pipeline, validator)
        )


async def _train_and_report(
    run: TrainingRun,
    recipe: TrainRecipe,
    inputs: TrainInputs,
    pipeline: RolloutPipeline,
    validator: Validator | None,
) -> RunResult:
    setup, splits, algorithm = run.setup, inputs.splits, inputs.algorithm_spec.load()
    await _run_training_loop(run, recipe, algorithm, splits, pipeline, validator)
    best_step = validator.history.kept if validator else recipe.steps
    if best_step < recipe.steps:
        logger.warning(
            "%s/ holds step %d, the best in validation. %s/ holds step %d.",
            *(POLICY_DIRECTORY, best_step, LAST_POLICY_DIRECTORY, run.saved_step),
        )
    await asyncio.to_thread(setup.exporter.export_pretrained, POLICY_DIRECTORY)
    if splits.test:
        await pipeline.reward_manager.start_deferred_rewards(splits.train[0])
    evaluation = await evaluate_on_test_prompts(setup.exporter, recipe, splits, pipeline, best_step)
    report_path = setup.write_report()
    if validator and validator.history.collapse:
        raise VoxrlError(
            f"stopped early, since {validator.history.collapse}. Start a new run with a lower "
            "optimizer.learning_rate, a higher KL weight or other reward weights, or raise "
            "guard.tolerance to continue this one."
        )
    return setup.build_result(report_path, best_step, evaluation)


def _check_exact_velocity(algorithm: Algorithm, policy: PolicySource) -> None:
    is_stochastic = algorithm.trajectory and algorithm.trajectory.noise_level
    if is_stochastic and (policy.sampler.guide_every > 1 or policy.sampler.int8):
        raise VoxrlError(
            "the SDE steps of this algorithm need the exact guided velocity. Set "
            "sampler.guide_every=1 sampler.int8=false."
        )


def _compute_input_digests(
    policy: PolicySource, prompts: Sequence[Prompt], plugin_specs: Sequence[PluginSpec]
) -> dict[str, str]:
    """Return the values that replace paths in the fingerprint, by settings key."""
    prompt_digest = derive_seed(*(prompt.get_cache_key() for prompt in prompts))
    return {
        "policy": policy.compute_digest(),
        "prompts": f"{len(prompts)} prompts {prompt_digest:016x}",
        **{spec.get_subkey("use"): Path(spec.target).name for spec in plugin_specs if spec.source},
    }


async def _log_first_clip(run: TrainingRun, step: int, group: ScoredClips) -> None:
    """Fetched clips pin their object store memory, so no reference may outlive this call."""
    clips = await group.fetch_clips()
    run.metric_logger.log_audio(step, "rollout", clips[0])


async def _record_reward_precision(run: TrainingRun, reward_manager: RewardManager) -> None:
    """Precision depends on each worker's processor, and can change the ranking within a group."""
    precisions = await reward_manager.describe_precision()
    summary = ", ".join(f"{name} ({precision})" for name, precision in precisions.items())
    logger.info("reward precision: %s", summary)
    directory = run.setup.directory
    directory.header.model_copy(update={"reward_precision": precisions}).write(directory.storage)
