"""`voxrl evaluate`: metrics of a policy or a directory of clips, alone or against a baseline."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import ray

from clips import Prompt
from clips.audio import AudioSource
from clips.reference_loading import load_references
from evaluation.clip_directory import find_audio_sources, is_clip_directory
from evaluation.listeners import FeatureExtractorWorker
from evaluation.result import EVALUATION_FILENAME, EvaluationResult
from evaluation.samples import SampleStore
from policy.loading import load_policy_source
from policy.source import PolicySource
from rewards.manager import RewardManager, get_reward_worker_settings
from rewards.reference_checks import check_references
from rewards.registry import RewardSpec, check_languages
from rollout.manager import RolloutManager
from voxrl.orchestrator.config import EvaluateRecipe
from voxrl.orchestrator.eval_sampling import (
    create_file_source,
    create_sample_source,
    score_and_save_samples,
)
from voxrl.orchestrator.prompt_splits import read_evaluation_prompts
from voxrl.orchestrator.reference_metrics import compute_reference_metrics
from voxrl.orchestrator.rollout_pipeline import RolloutPipeline
from voxrl.orchestrator.run_directory import open_run_directory
from voxrl.orchestrator.signals import run_event_loop
from voxrl.runtime.actor import WorkerSpec
from voxrl.runtime.actor_pool import ActorPool
from voxrl.runtime.cluster import connect_to_ray, get_resource_timeout
from voxrl.runtime.errors import DataLostError, WorkerDiedError
from voxrl.runtime.resources import WorkerSettings
from voxrl.runtime.scheduler import ResourcePool, open_resource_pools
from voxrl.utils.errors import VoxrlError
from voxrl.utils.redaction import redact_settings
from voxrl.utils.storage import Storage
from voxrl.utils.timer import StageTimer

logger = logging.getLogger("voxrl")
_EXTRACTOR_ROLE = "listener"


def run_evaluation(
    recipe: EvaluateRecipe,
    systems: Mapping[str, str],
    prompt_file: Path,
    reference_directory: Path | None,
    output_directory: str,
) -> EvaluationResult:
    """Evaluate `systems`, and write the samples, evaluation.json and the report.

    `systems` maps "after" (the candidate), and optionally "before" (the baseline), to a policy or
    a directory of clips.
    """
    prompts = read_evaluation_prompts(prompt_file)[: recipe.count]
    job = EvaluationJob(recipe, systems, prompts, reference_directory)
    with open_run_directory(output_directory, "evaluate") as directory:
        if directory.storage.exists(EVALUATION_FILENAME):
            raise VoxrlError(f"{output_directory} already holds results. Choose a new --out.")
        with connect_to_ray():
            try:
                result = run_event_loop(lambda _: job.evaluate_systems(directory.storage))
            except (DataLostError, WorkerDiedError, TimeoutError) as error:
                raise VoxrlError(
                    "a worker died or timed out. Run the same command again."
                ) from error
        result.write(directory.storage)
        from evaluation.report import write_report  # slow to import

        logger.info("open %s", write_report(directory.storage))
    return result


class EvaluationJob:
    """The inputs of an evaluation, which the constructor checks before Ray or any model starts."""

    def __init__(
        self,
        recipe: EvaluateRecipe,
        systems: Mapping[str, str],
        prompts: Sequence[Prompt],
        reference_directory: Path | None,
    ) -> None:
        self.reward_specs, rewards = recipe.build_reward_specs(), dict(recipe.rewards)
        for name in check_references(rewards, self.reward_specs, prompts):
            del rewards[name], self.reward_specs[name]  # so that its model is not loaded
        self.recipe = recipe.model_copy(update={"rewards": rewards})
        self.systems, self.prompts = systems, prompts
        check_languages(self.reward_specs.values(), prompts)
        self.extractors = [
            (RewardSpec.from_settings(key, settings), settings)
            for key, settings in {"embedder": recipe.embedder, "tagger": recipe.tagger}.items()
        ]
        for spec in (*self.reward_specs.values(), *(spec for spec, _ in self.extractors)):
            spec.check_serializable()
        self.reference_audio = self._find_audio(reference_directory) if reference_directory else {}
        if reference_directory and len(set(self.reference_audio.values())) < 2:
            raise VoxrlError("--reference needs two recordings or more. Add prompts.")
        self.audio_by_system: dict[str, dict[str, AudioSource]] = {}
        self.policies: dict[str, PolicySource] = {}
        for system, location in systems.items():
            if is_clip_directory(location):
                self.audio_by_system[system] = self._find_audio(Path(location).expanduser())
            else:
                sampler = recipe.sampler if system == "after" else recipe.against_sampler
                self.policies[system] = load_policy_source(location).with_sampler(sampler)
        flow_policies = [policy.create_policy() for policy in self.policies.values()]
        if any(policy.uses_reference for policy in flow_policies) or any(
            spec.uses_reference for spec in self.reward_specs.values()
        ):
            self.prompts = load_references(prompts)
        for flow_policy in flow_policies:
            flow_policy.validate_prompts(self.prompts)

    async def evaluate_systems(self, storage: Storage) -> EvaluationResult:
        """Score every system on Ray, and write its samples to `storage`."""
        timeout_seconds = get_resource_timeout(self.recipe.wait_for_resources)
        async with open_resource_pools(
            self._get_worker_settings(), timeout_seconds, self.recipe.gpus
        ) as resource_pools:
            return await self._score_systems(storage, resource_pools)

    async def _score_systems(
        self, storage: Storage, resource_pools: Mapping[str, ResourcePool]
    ) -> EvaluationResult:
        recipe, timer = self.recipe, StageTimer()
        reward_manager = RewardManager(recipe.rewards, self.reward_specs, resource_pools, timer)
        sources = {
            system: create_file_source(reward_manager, audio_by_prompt_id)
            for system, audio_by_prompt_id in self.audio_by_system.items()
        }
        rollout_managers = {}
        for system, policy in self.policies.items():
            resource_pool = resource_pools[f"rollout-{system}"]
            rollout_managers[system] = RolloutManager(
                recipe.rollout, resource_pool, ray.put(policy), policy.create_policy(), timer
            )
            pipeline = RolloutPipeline(rollout_managers[system], reward_manager)
            sources[system] = create_sample_source(pipeline, {}, recipe.seed)
        await reward_manager.wait_until_ready(self.prompts[0], is_evaluation=True)
        logger.info("scoring %d prompts", len(self.prompts))

        stores = {system: SampleStore(storage, system) for system in self.systems}
        scored_clips = {
            system: await score_and_save_samples(sources[system], self.prompts, store)
            for system, store in stores.items()
        }
        set_metrics: dict[str, dict[str, float]] = {system: {} for system in self.systems}
        # Latency is measured here, while all other workers are idle.
        if timed_prompts := self.prompts[: recipe.timed_prompts]:
            for system, manager in rollout_managers.items():
                logger.info("measuring the streaming latency of %s", self.systems[system])
                set_metrics[system] |= await manager.measure_streaming_latency(timed_prompts)
        if self.reference_audio:
            logger.info("computing the distances to the reference recordings")
            extractor_pool = self._create_extractor_pool(resource_pools[_EXTRACTOR_ROLE])
            for system, clips in scored_clips.items():
                set_metrics[system] |= await compute_reference_metrics(
                    extractor_pool, self.reference_audio, list(filter(None, clips)), stores[system]
                )
        metadata = {
            "systems": redact_settings(dict(self.systems)),
            "judges": recipe.describe_rewards(),
            "of_the_set": set_metrics,
        }
        return EvaluationResult.from_clips(
            scored_clips.get("before"), scored_clips["after"], recipe.reward_weights
        ).model_copy(update=metadata)

    def _get_worker_settings(self) -> dict[str, WorkerSettings]:
        worker_settings: dict[str, WorkerSettings] = {
            **get_reward_worker_settings(
                self.recipe.rewards, self.reward_specs, is_evaluation=True
            ),
            **{f"rollout-{system}": self.recipe.rollout for system in self.policies},
        }
        if self.reference_audio:
            listener = self.recipe.listener
            update = {"workers": listener.get_worker_range()}
            worker_settings[_EXTRACTOR_ROLE] = listener.model_copy(update=update)
        return worker_settings

    def _create_extractor_pool(
        self, resource_pool: ResourcePool
    ) -> ActorPool[FeatureExtractorWorker]:
        # The worker enforces each plugin's timeouts. This one detects an unresponsive process.
        timeout = 2 * sum(settings.get_call_timeout() for _, settings in self.extractors) + 60
        worker_spec = WorkerSpec(FeatureExtractorWorker, self.extractors)
        return ActorPool(resource_pool, worker_spec, timeout)

    def _find_audio(self, directory: Path) -> dict[str, AudioSource]:
        """Return the audio in `directory` for each prompt, by prompt id."""
        sources = find_audio_sources(directory, self.prompts)
        return {prompt.id: source for prompt, source in zip(self.prompts, sources, strict=True)}
