"""The reserved resources of one actor, and of its replacements."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from voxrl.runtime.actor import ActorHandle, WorkerActor, WorkerSpec
from voxrl.runtime.reservation import Reservation
from voxrl.runtime.resources import ResourceAllocation
from voxrl.utils.errors import VoxrlError

logger = logging.getLogger("voxrl")
_POLL_INTERVAL_SECONDS = 0.2
_PROGRESS_INTERVAL_MINUTES = 2
# The bundle holds the whole GPU. Any fraction makes Ray set the actor's CUDA_VISIBLE_DEVICES.
_SHARED_GPU_FRACTION = 0.001


class ActorSlot:
    """Owns at most one actor, in one bundle of a `Reservation`."""

    def __init__(
        self,
        name: str,
        allocation: ResourceAllocation,
        reservation: Reservation,
        bundle_index: int,
        on_pending: Callable[[ActorSlot], None],
    ) -> None:
        """`on_pending` is called repeatedly while `create_actor` waits for Ray. It may raise."""
        self.name, self.allocation, self.on_pending = name, allocation, on_pending
        self.reservation, self.bundle_index = reservation, bundle_index
        self.actor: ActorHandle[Any] | None = None

    async def start_actor[Worker](
        self, spec: WorkerSpec[Worker], load_timeout: float | None = None
    ) -> ActorHandle[Worker]:
        """Replace the slot's actor. The worker's constructor may take `load_timeout` seconds."""
        actor = await self.create_actor()
        await self._wait_for_constructor(actor.create_worker(spec), load_timeout)
        return actor

    async def create_actor(self) -> ActorHandle[Any]:
        """Replace the slot's actor with one that has no worker yet."""
        self.kill_actor()
        while not self.reservation.is_scheduled:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            self.on_pending(self)
        gpus = self.allocation.gpus
        # Ray uses the class name as the process title, as in "ray::rollout-0".
        actor_class = ray.remote(type(self.name, (WorkerActor,), {})).options(
            num_cpus=self.allocation.cpus,
            num_gpus=_SHARED_GPU_FRACTION if gpus == 1 else gpus,
            scheduling_strategy=PlacementGroupSchedulingStrategy(
                self.reservation.placement_group, self.bundle_index
            ),
        )
        actor = ActorHandle[Any](self.name, actor_class.remote(self.name, self.allocation))
        self.actor = actor
        # The node may have died since the last `refresh_state`.
        health_check = asyncio.ensure_future(actor.check_health())
        while not health_check.done():
            self.on_pending(self)
            await asyncio.wait([health_check], timeout=_POLL_INTERVAL_SECONDS)
        health_check.result()
        return actor

    def kill_actor(self) -> None:
        """Kill the slot's actor, if it has one, and keep the placement group."""
        if self.actor is not None:
            self.actor.kill()
            self.actor = None

    async def _wait_for_constructor(self, call: Awaitable[None], timeout: float | None) -> None:
        async def log_progress() -> None:
            interval = _PROGRESS_INTERVAL_MINUTES
            for minute_count in itertools.count(interval, interval):
                await asyncio.sleep(60 * interval)
                logger.info("%s is still loading after %d minutes", self.name, minute_count)

        progress_task = asyncio.create_task(log_progress())
        try:
            async with asyncio.timeout(timeout):
                await call
        except TimeoutError:
            self.kill_actor()
            raise VoxrlError(
                f"{self.name} did not finish loading within {timeout:g} s. Check its constructor "
                "and its downloads, or raise its load_timeout."
            ) from None
        finally:
            progress_task.cancel()
