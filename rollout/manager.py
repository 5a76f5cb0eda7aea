"""The driver's handle on the pool of rollout workers."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import ray
from ray.exceptions import ObjectLostError

from clips import Clip, Prompt
from policy.base import FlowPolicy
from policy.config import LoraSettings
from policy.policy import RolloutGroup
from policy.source import PolicySource
from policy.weights_ref import WeightsRef
from rollout.batching import RolloutRequest, batch_by_duration
from rollout.config import RolloutWorkerSettings
from rollout.worker import RolloutWorker
from voxrl.runtime.actor import ActorHandle, WorkerSpec
from voxrl.runtime.actor_pool import ActorPool
from voxrl.runtime.errors import DataLostError, WorkerDiedError
from voxrl.runtime.object_ref import ObjectRef, pass_by_reference
from voxrl.runtime.scheduler import ResourcePool
from voxrl.utils.timer import StageTimer


class RolloutRefs(NamedTuple):
    """A `Rollout` in the object store."""

    group_ref: ObjectRef[RolloutGroup]
    clips_ref: ObjectRef[list[Clip]]
    actor: ActorHandle[RolloutWorker]  # the one that sampled it


class RolloutManager:
    """Runs each call on an idle rollout worker, and raises as `ActorPool.run_task` does."""

    def __init__(
        self,
        settings: RolloutWorkerSettings,
        resource_pool: ResourcePool,
        policy_ref: ObjectRef[PolicySource],
        policy: FlowPolicy,
        timer: StageTimer,
        lora: LoraSettings | None = None,
    ) -> None:
        self.settings, self.policy, self.timer = settings, policy, timer
        worker_spec = WorkerSpec(RolloutWorker, pass_by_reference(policy_ref), lora)
        self.worker_pool = ActorPool(resource_pool, worker_spec, settings.timeout)
        self._batch_seconds: float | None = None

    @property
    def worker_count(self) -> int:
        """The number of workers that are alive."""
        return len(self.worker_pool.alive_actors)

    async def wait_until_ready(self) -> None:
        """Wait until the minimum number of workers has loaded the policy."""
        await self.worker_pool.wait_until_ready()

    async def batch_requests(self, requests: Sequence[RolloutRequest]) -> list[list[int]]:
        """Return batches of indices into `requests`, one for each call of `generate_groups`.

        On CPUs they are independent of the number of workers, because batching changes rounding.
        """
        durations = [self.policy.resolve_duration(request.prompt) for request in requests]
        max_size, max_seconds = self.settings.prompts_per_batch or 1, math.inf
        if self.worker_pool.resource_pool.has_gpus() and not self.settings.prompts_per_batch:
            max_seconds = await self._get_batch_seconds(requests[0].prompt) / len(requests[0].seeds)
            max_size = math.ceil(len(requests) / max(self.worker_count, 1))
        return batch_by_duration(durations, max_size, max_seconds, self.policy.max_duration_padding)

    async def generate_groups(
        self, requests: Sequence[RolloutRequest], weights: WeightsRef
    ) -> list[RolloutRefs]:
        """Sample and decode one batch. Raise `DataLostError` if `weights` are lost."""
        fetch_weights = partial(ray.get, weights.state_dict_ref)

        async def generate(actor: ActorHandle[RolloutWorker]) -> list[RolloutRefs]:
            with self.timer("rollout"):
                try:
                    pairs = await actor.call_for_ref_pairs(
                        len(requests),
                        RolloutWorker.generate_groups,
                        requests,
                        weights.version,
                        fetch_weights,
                    )
                except ObjectLostError as error:  # only a learner can publish the weights again
                    raise DataLostError from error
            return [RolloutRefs(*pair, actor) for pair in pairs]

        return await self.worker_pool.run_task(generate)

    async def compute_latent_gradients(
        self,
        request: RolloutRequest,
        rollout: RolloutRefs,
        reward_weights: Sequence[float],
        audio_gradient_refs: Sequence[ObjectRef[np.ndarray]],
    ) -> ObjectRef[RolloutGroup]:
        """Return the group with its `reward_gradients`, from each reward's audio gradients.

        The worker that sampled it has the decoder's graph, so it runs the call if it is alive.
        """

        async def backpropagate(actor: ActorHandle[RolloutWorker]) -> ObjectRef[RolloutGroup]:
            with self.timer("pull_back"):
                return await actor.call_for_ref(
                    RolloutWorker.compute_latent_gradients,
                    pass_by_reference(rollout.group_ref),
                    request.seeds,
                    reward_weights,
                    *map(pass_by_reference, audio_gradient_refs),
                )

        return await self.worker_pool.run_task(backpropagate, "latent_gradients", rollout.actor)

    async def measure_streaming_latency(self, prompts: Sequence[Prompt]) -> dict[str, float]:
        """Return one worker's streaming metrics for `prompts`."""
        return await self.worker_pool.run_task(
            lambda actor: actor.call(RolloutWorker.measure_streaming_latency, prompts)
        )

    async def _get_batch_seconds(self, prompt: Prompt) -> float:
        if self._batch_seconds is None:
            try:
                self._batch_seconds = await self.worker_pool.run_task(
                    lambda actor: actor.call(RolloutWorker.get_batch_seconds, prompt), "budget"
                )
            except WorkerDiedError, TimeoutError:
                return 0  # one prompt per batch, until the next call
        return self._batch_seconds
