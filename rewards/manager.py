"""The driver's handle on the reward workers, which score groups in parallel."""

import asyncio
import itertools
import logging
import time
from collections import deque
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import ray

from clips import Clip, Prompt
from rewards.advantage import ClipRewards, aggregate_rewards
from rewards.base import RewardError, Score
from rewards.config import RewardWorkerSettings, get_reward_weights
from rewards.registry import RewardSpec
from rewards.remote import ServiceUnavailableError
from rewards.worker import RewardWorker, create_probe_clips
from voxrl.runtime.actor import ActorHandle, WorkerSpec
from voxrl.runtime.actor_pool import ActorPool, ActorTask
from voxrl.runtime.errors import ACTOR_FAILURE_ERRORS, WorkerDiedError
from voxrl.runtime.object_ref import ObjectRef, pass_by_reference
from voxrl.runtime.scheduler import ResourcePool
from voxrl.runtime.tasks import consume_exception, gather_or_cancel
from voxrl.utils.errors import GpuOutOfMemoryError, VoxrlError
from voxrl.utils.timer import StageTimer

logger = logging.getLogger("voxrl")
_DROP_WINDOW_SIZE = 32  # groups
_MAX_DROPPED_GROUPS = 8  # within that window
_MAX_BACKOFF_SECONDS = 30
_PROMPTS_PER_APPLICABILITY_CALL = 64
_GPU_BATCH_SECONDS = 960


class ClipGroup(NamedTuple):
    """The clips of one prompt, in the object store."""

    prompt: Prompt
    clips_ref: ObjectRef[list[Clip]]
    seconds: float  # their total duration

    @staticmethod
    def from_clips(clips: list[Clip]) -> ClipGroup:
        """Put `clips` in the object store."""
        return ClipGroup(clips[0].prompt, ray.put(clips), sum(clip.duration for clip in clips))


class GroupRewards(NamedTuple):
    """The results of all rewards for one group."""

    rewards: list[ClipRewards]  # one per clip
    gradient_refs: dict[str, ObjectRef[np.ndarray]]  # [clips, samples], by reward name


class _RewardOutput(NamedTuple):
    scores: list[Score | None]
    gradient_ref: ObjectRef[np.ndarray] | None = None


type _RewardResult = _RewardOutput | RewardError


def get_reward_worker_settings(
    rewards: Mapping[str, RewardWorkerSettings],
    specs: Mapping[str, RewardSpec],
    is_evaluation: bool = False,
) -> dict[str, RewardWorkerSettings]:
    """Return `rewards` by the role names under which `RewardManager` expects resource pools.

    Only a built-in reward that scores every clip defaults to one worker per GPU.
    """
    worker_settings = {}
    for name, settings in rewards.items():
        defaults: dict[str, Any] = {}
        if settings.gpus is None and not specs[name].can_use_gpu:
            defaults["gpus"] = 0
        if not (specs[name].is_builtin and (is_evaluation or settings.weight)):
            defaults["workers"] = settings.get_worker_range()
        worker_settings[_format_role(name)] = settings.model_copy(update=defaults)
    return worker_settings


class RewardManager:
    """Scores groups with a pool of workers for each reward, and retries failed calls."""

    def __init__(
        self,
        settings: Mapping[str, RewardWorkerSettings],
        specs: Mapping[str, RewardSpec],
        resource_pools: Mapping[str, ResourcePool],
        timer: StageTimer,
        defer_unweighted: bool = False,
    ) -> None:
        """With `defer_unweighted`, rewards of weight 0 on CPUs load in `start_deferred_rewards`.

        Those on GPUs load now, while the other workers have not yet cached the free memory.
        """
        self.settings, self.specs, self.timer = settings, specs, timer
        self.reward_weights = get_reward_weights(settings)
        self.resource_pools = {name: resource_pools[_format_role(name)] for name in settings}
        self.worker_pools = {
            name: self._create_worker_pool(name)
            for name, pool in self.resource_pools.items()
            if self.reward_weights[name] or pool.has_gpus() or not defer_unweighted
        }
        self.batch_seconds = {
            name: _resolve_batch_seconds(settings[name], specs[name], pool)
            for name, pool in self.resource_pools.items()
        }
        self._deferred_startup: asyncio.Task[Any] | None = None
        self._responsive_rewards: set[str] = set()  # those that have returned scores at least once
        self._drop_history: deque[bool] = deque(maxlen=_DROP_WINDOW_SIZE)

    async def wait_until_ready(self, prompt: Prompt, is_evaluation: bool) -> None:
        """Wait for the workers, and call each reward once on noise, in the mode it will run in."""
        await self._probe_rewards(list(self.worker_pools), prompt, is_evaluation)

    def start_deferred_rewards(self, prompt: Prompt) -> Awaitable[None]:
        """Load and probe the deferred rewards in the background. Raise if that has failed."""
        if not self._deferred_startup:
            names = [name for name in self.settings if name not in self.worker_pools]
            self.worker_pools |= {name: self._create_worker_pool(name) for name in names}
            self._deferred_startup = asyncio.create_task(self._probe_rewards(names, prompt, True))
            self._deferred_startup.add_done_callback(consume_exception)
        elif self._deferred_startup.done():
            self._deferred_startup.result()
        return self._deferred_startup

    async def describe_precision(self) -> dict[str, str]:
        """Return the precision of each reward with a nonzero weight, over its current workers."""

        async def describe_reward(name: str) -> str:
            settings, descriptions = self.settings[name], set()
            for actor in list(self.worker_pools[name].alive_actors.values()):
                with suppress(*ACTOR_FAILURE_ERRORS, TimeoutError):  # the pool replaces the worker
                    call = actor.call(
                        RewardWorker.describe_precision, settings.exact, settings.gradients
                    )
                    descriptions.add(await asyncio.wait_for(call, settings.timeout))
            return " or ".join(sorted(descriptions))

        names = [name for name, weight in self.reward_weights.items() if weight]
        return dict(zip(names, await gather_or_cancel(map(describe_reward, names)), strict=True))

    async def score_groups(
        self, groups: Sequence[ClipGroup], is_evaluation: bool
    ) -> list[GroupRewards | None]:
        """Score each group, or return None for it if a reward fails more than `retries` times.

        If `is_evaluation` is true, include rewards of weight 0, and use full precision.
        """
        names = [name for name, weight in self.reward_weights.items() if is_evaluation or weight]
        results = await gather_or_cancel(
            self._score_in_batches(name, groups, is_evaluation) for name in names
        )
        return [
            self._aggregate_outputs(dict(zip(names, outputs, strict=True)))
            for outputs in zip(*results, strict=True)
        ]

    async def is_applicable(
        self, name: str, clips_ref: ObjectRef[list[Clip]], prompts: Sequence[Prompt]
    ) -> bool:
        """Return whether the reward `name` scores the clips' audio under any of `prompts`."""

        async def check_batch(batch: Sequence[Prompt], actor: ActorHandle[RewardWorker]) -> bool:
            clips = pass_by_reference(clips_ref)
            return await actor.call(RewardWorker.is_applicable, clips, batch)

        worker_pool = self.worker_pools[name]
        try:
            for batch in itertools.batched(prompts, _PROMPTS_PER_APPLICABILITY_CALL, strict=False):
                if await worker_pool.run_task(partial(check_batch, batch), kind="applicability"):
                    return True
        except TimeoutError, WorkerDiedError:
            return True  # it failed while scoring, so it applies to that prompt
        return False

    def _create_worker_pool(self, name: str) -> ActorPool[RewardWorker]:
        settings, worker_spec = self.settings[name], WorkerSpec(RewardWorker, self.specs[name])
        timeouts = settings.get_call_timeout(), settings.get_load_timeout()
        return ActorPool(self.resource_pools[name], worker_spec, *timeouts)

    async def _probe_rewards(
        self, names: Sequence[str], prompt: Prompt, is_evaluation: bool
    ) -> None:
        async def probe_reward(name: str) -> None:
            await self.worker_pools[name].wait_until_ready()
            is_evaluation_only = is_evaluation or not self.reward_weights[name]
            group = ClipGroup.from_clips(create_probe_clips(prompt))
            await self._score_with_retries(name, group, is_evaluation_only)

        await gather_or_cancel(map(probe_reward, names))

    def _aggregate_outputs(self, results: Mapping[str, _RewardResult]) -> GroupRewards | None:
        scores, gradient_refs = {}, {}
        for name, result in results.items():
            if isinstance(result, RewardError):
                self._record_dropped_group(getattr(result, "cause", result))
                return None
            scores[name] = result.scores
            if result.gradient_ref is not None:
                gradient_refs[name] = result.gradient_ref
        self._drop_history.append(False)
        return GroupRewards(aggregate_rewards(scores, self.reward_weights), gradient_refs)

    async def _score_in_batches(
        self, name: str, groups: Sequence[ClipGroup], is_evaluation: bool
    ) -> list[_RewardResult]:
        batches = _batch_groups(groups, self.batch_seconds[name])
        results = await gather_or_cancel(
            self._score_batch(name, batch, is_evaluation) for batch in batches
        )
        return [result for batch_results in results for result in batch_results]

    async def _score_batch(
        self, name: str, groups: Sequence[ClipGroup], is_evaluation: bool
    ) -> Sequence[_RewardResult]:
        """If a call with several groups fails, score them separately, to drop only the cause."""
        if len(groups) > 1:
            with suppress(RewardError, GpuOutOfMemoryError, TimeoutError, WorkerDiedError):
                task = partial(self._call_worker, name, groups, is_evaluation)
                return await self._run_with_outage_retries(name, task)

        async def score_group(group: ClipGroup) -> _RewardResult:
            try:
                return await self._score_with_retries(name, group, is_evaluation)
            except RewardError as error:
                return error

        return await gather_or_cancel(map(score_group, groups))

    async def _call_worker(
        self,
        name: str,
        groups: Sequence[ClipGroup],
        is_evaluation: bool,
        actor: ActorHandle[RewardWorker],
    ) -> list[_RewardOutput]:
        settings = self.settings[name]
        clips = [pass_by_reference(group.clips_ref) for group in groups]
        with self.timer(f"reward/{name}"):
            if settings.gradients and not is_evaluation:
                method = RewardWorker.differentiate_groups
                pairs = await actor.call_for_ref_pairs(len(groups), method, *clips)
                return [_RewardOutput(await scores, gradients) for scores, gradients in pairs]
            is_exact = is_evaluation or settings.exact
            scores_by_group = await actor.call(RewardWorker.score_groups, is_exact, *clips)
            return list(map(_RewardOutput, scores_by_group))

    async def _score_with_retries(
        self, name: str, group: ClipGroup, is_evaluation: bool
    ) -> _RewardOutput:
        settings, prompt = self.settings[name], group.prompt
        task = partial(self._call_worker, name, [group], is_evaluation)
        for attempt in range(1 + settings.retries):
            if attempt:
                await asyncio.sleep(min(2 ** (attempt - 1), _MAX_BACKOFF_SECONDS))
            try:
                return (await self._run_with_outage_retries(name, task))[0]
            except RewardError as error:
                last_error = error
            except TimeoutError:
                reason = f"it exceeded its timeout of {self.worker_pools[name].timeout:g} s"
                last_error = RewardError.from_prompts(name, [prompt.id], reason)
            except WorkerDiedError as error:
                last_error = RewardError.from_prompts(name, [prompt.id], str(error))
        raise last_error

    async def _run_with_outage_retries(
        self, name: str, task: ActorTask[RewardWorker, list[_RewardOutput]]
    ) -> list[_RewardOutput]:
        """A worker that has never reached its service fails early, in case the URL is wrong. If
        any worker has reached it, the URL is right, so retry until `outage_timeout`."""
        deadline = time.monotonic() + self.settings[name].outage_timeout
        while True:
            try:
                output = await self.worker_pools[name].run_task(task)
            except ServiceUnavailableError:
                if name not in self._responsive_rewards or time.monotonic() >= deadline:
                    raise
            else:
                self._responsive_rewards.add(name)
                return output

    def _record_dropped_group(self, error: Exception) -> None:
        self._drop_history.append(True)
        if sum(self._drop_history) >= _MAX_DROPPED_GROUPS:
            raise VoxrlError(
                f"{_MAX_DROPPED_GROUPS} of the last {len(self._drop_history)} groups were dropped "
                f"because of reward errors, which is the limit. Last error: {error}"
            )
        logger.warning("dropped a group: %s", error)


def _resolve_batch_seconds(
    settings: RewardWorkerSettings, spec: RewardSpec, resource_pool: ResourcePool
) -> float:
    if settings.batch_seconds is not None:
        return settings.batch_seconds
    return _GPU_BATCH_SECONDS if spec.is_builtin and resource_pool.has_gpus() else 0


def _batch_groups(groups: Sequence[ClipGroup], max_seconds: float) -> list[list[ClipGroup]]:
    """Divide `groups` into consecutive batches of up to `max_seconds`, or of one group."""
    batches: list[list[ClipGroup]] = []
    for group in groups:
        if not batches or sum(item.seconds for item in [*batches[-1], group]) > max_seconds:
            batches.append([])
        batches[-1].append(group)
    return batches


def _format_role(reward_name: str) -> str:
    return f"reward-{reward_name}"
