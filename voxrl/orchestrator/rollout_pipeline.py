"""From prompts to scored groups: each rollout batch goes to the rewards as soon as it is done."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ray.exceptions import ObjectLostError

from clips import Clip, Prompt
from policy.policy import RolloutGroup
from policy.weights_ref import WeightsRef
from rewards.advantage import ClipRewards
from rewards.manager import ClipGroup, GroupRewards, RewardManager
from rollout.batching import RolloutRequest
from rollout.manager import RolloutManager, RolloutRefs
from voxrl.runtime.errors import DataLostError, WorkerDiedError
from voxrl.runtime.object_ref import ObjectRef
from voxrl.runtime.tasks import gather_or_cancel
from voxrl.utils.errors import VoxrlError

type ProgressCallback = Callable[[int], object]  # takes a number of newly scored groups
_MAX_ROLLOUT_ATTEMPTS = 8


@dataclass(frozen=True)
class ScoredClips:
    """The clips of one prompt, in the object store, and their rewards."""

    prompt: Prompt
    clips_ref: ObjectRef[list[Clip]]
    rewards: list[ClipRewards]  # one per clip

    async def fetch_clips(self) -> list[Clip]:
        """Return the clips. Raise `DataLostError` if their node has died."""
        try:
            return await self.clips_ref
        except ObjectLostError as error:
            raise DataLostError from error


@dataclass(frozen=True)
class ScoredGroup(ScoredClips):
    """Scored clips of a policy, with the latents that the learners train on."""

    group_ref: ObjectRef[RolloutGroup]
    seeds: tuple[int, ...] = ()  # one per clip


class RolloutPipeline:
    """Connects the rollout workers to the reward workers, and resamples lost rollouts."""

    def __init__(self, rollout_manager: RolloutManager, reward_manager: RewardManager) -> None:
        self.rollout_manager, self.reward_manager = rollout_manager, reward_manager

    async def wait_until_ready(self, prompt: Prompt) -> None:
        """Wait for all workers, and probe each reward in training mode with `prompt`."""
        await gather_or_cancel(
            [
                self.rollout_manager.wait_until_ready(),
                self.reward_manager.wait_until_ready(prompt, is_evaluation=False),
            ]
        )

    async def collect_groups(
        self,
        requests: Sequence[RolloutRequest],
        weights: WeightsRef,
        is_evaluation: bool,
        on_progress: ProgressCallback | None = None,
    ) -> list[ScoredGroup | None]:
        """Return a group for each request, in order, or None where reward errors dropped it."""

        async def collect_and_report(indices: list[int]) -> list[ScoredGroup | None]:
            batch = [requests[index] for index in indices]
            groups = await self._collect_batch(batch, weights, is_evaluation)
            if on_progress:
                on_progress(len(groups))
            return groups

        batches = await self.rollout_manager.batch_requests(requests)
        results = await gather_or_cancel(map(collect_and_report, batches))
        groups_by_index = {
            index: group
            for batch, groups in zip(batches, results, strict=True)
            for index, group in zip(batch, groups, strict=True)
        }
        return [groups_by_index[index] for index in range(len(requests))]

    async def _collect_batch(
        self, requests: list[RolloutRequest], weights: WeightsRef, is_evaluation: bool
    ) -> list[ScoredGroup | None]:
        for _ in range(_MAX_ROLLOUT_ATTEMPTS):
            # The worker may die or time out, and its node may die later with the results.
            with suppress(WorkerDiedError, TimeoutError, ObjectLostError):
                rollouts = await self.rollout_manager.generate_groups(requests, weights)
                groups = list(map(self._build_clip_group, requests, rollouts, strict=True))
                results = await self.reward_manager.score_groups(groups, is_evaluation)
                return await gather_or_cancel(
                    map(self._build_scored_group, requests, rollouts, results, strict=True)
                )
        raise VoxrlError(
            f"rollout workers died or exceeded rollout.timeout {_MAX_ROLLOUT_ATTEMPTS} times on "
            f"prompt {requests[0].prompt.id}. If they run out of memory, lower "
            "rollout.prompts_per_batch or rollout.group_size."
        )

    def _build_clip_group(self, request: RolloutRequest, rollout: RolloutRefs) -> ClipGroup:
        duration = self.rollout_manager.policy.resolve_duration(request.prompt)
        return ClipGroup(request.prompt, rollout.clips_ref, duration * len(request.seeds))

    async def _build_scored_group(
        self, request: RolloutRequest, rollout: RolloutRefs, result: GroupRewards | None
    ) -> ScoredGroup | None:
        if not result:
            return None
        group_ref = rollout.group_ref
        if result.gradient_refs:
            weights = [self.reward_manager.reward_weights[name] for name in result.gradient_refs]
            group_ref = await self.rollout_manager.compute_latent_gradients(
                request, rollout, weights, list(result.gradient_refs.values())
            )
        return ScoredGroup(
            request.prompt, rollout.clips_ref, result.rewards, group_ref, request.seeds
        )
