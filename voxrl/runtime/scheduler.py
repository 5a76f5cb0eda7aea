"""Scheduling of actor slots. Optional slots are preempted when a required slot lacks resources."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass

import ray

from voxrl.runtime.actor_slot import ActorSlot
from voxrl.runtime.cluster import is_local_cluster
from voxrl.runtime.nodes import wait_for_nodes
from voxrl.runtime.placement import Placement, plan_placement
from voxrl.runtime.reservation import Reservation
from voxrl.runtime.resources import LEARNER_ROLE, WorkerSettings
from voxrl.utils.errors import VoxrlError

logger = logging.getLogger("voxrl")
# Both count from the time at which a required slot became pending.
_PREEMPTION_DELAY_SECONDS = 5
_WARNING_DELAY_SECONDS = 10
_RELEASE_TIMEOUT_SECONDS = 10


@dataclass
class ResourcePool:
    """The slots of one role, of which the run requires `min_workers`."""

    slots: list[ActorSlot]
    min_workers: int

    def has_gpus(self) -> bool:
        """Return whether the workers run on GPUs."""
        return self.slots[0].allocation.gpus > 0


async def create_resource_pools(
    worker_settings: Mapping[str, WorkerSettings],
    timeout_seconds: float,
    gpus: int | None = None,
    is_overlapped: bool = False,
) -> dict[str, ResourcePool]:
    """Wait for nodes, and reserve resources for each role. See `plan_placement`."""
    nodes = await wait_for_nodes(worker_settings, gpus, timeout_seconds)
    placement = plan_placement(worker_settings, nodes, gpus, is_overlapped)
    if not is_local_cluster() or any(node.gpus for node in nodes):
        for line in placement.describe_roles():
            logger.info("%s", line)
    return SlotScheduler(placement, timeout_seconds).resource_pools


@asynccontextmanager
async def open_resource_pools(
    worker_settings: Mapping[str, WorkerSettings],
    timeout_seconds: float,
    gpus: int | None = None,
    is_overlapped: bool = False,
) -> AsyncIterator[dict[str, ResourcePool]]:
    """Yield `create_resource_pools`. On exit, kill the workers and release their resources."""
    pools = await create_resource_pools(worker_settings, timeout_seconds, gpus, is_overlapped)
    logger.info("starting the workers, which load the models")
    try:
        yield pools
    finally:
        await _release_resource_pools(pools)


async def _release_resource_pools(pools: Mapping[str, ResourcePool]) -> None:
    """Wait until the nodes report the resources as free, since the next run plans with those."""
    reservations = {slot.reservation for pool in pools.values() for slot in pool.slots}
    group_ids = tuple(filter(None, (reservation.close() for reservation in reservations)))
    deadline = time.monotonic() + _RELEASE_TIMEOUT_SECONDS
    # A node has a resource whose name ends with the ID of each placement group on it.
    while any(name.endswith(group_ids) for name in ray.cluster_resources()):
        if time.monotonic() >= deadline:
            return
        await asyncio.sleep(0.1)


class SlotScheduler:
    """Creates a `ResourcePool` for each role, and keeps its required slots scheduled."""

    def __init__(self, placement: Placement, timeout_seconds: float) -> None:
        """Starting an actor fails once a required slot has been pending for `timeout_seconds`."""
        self.reservations = list(map(Reservation, placement.groups))
        self.resource_pools = {
            role: ResourcePool([], placement.get_worker_range(role)[0])
            for role in placement.allocations
        }
        workers = [
            (worker, reservation, bundle_index)
            for reservation in self.reservations
            for bundle_index, bundle in enumerate(reservation.bundles)
            for worker in bundle.workers
        ]
        for (role, _), reservation, bundle_index in sorted(
            workers, key=lambda item: not item[0].is_required
        ):
            slots, allocation = self.resource_pools[role].slots, placement.allocations[role]
            name = f"{role}-{len(slots)}"
            slots.append(
                ActorSlot(name, allocation, reservation, bundle_index, self._check_pending_slot)
            )
        self.timeout_seconds = max(timeout_seconds, _WARNING_DELAY_SECONDS)
        self.pending_slots: list[ActorSlot] = []  # required, and not scheduled
        self.last_reconcile_time = self.shortage_start_time = 0.0
        self.has_warned = False
        # Schedule the largest bundles first, to avoid resource fragmentation.
        for slot in sorted(
            self._get_required_slots(),
            key=lambda slot: (
                -slot.allocation.gpus,
                -len(slot.reservation.bundles),
                -slot.allocation.cpus,
            ),
        ):
            slot.reservation.create_placement_group(wait_seconds=0.5)
        self._reconcile_slots()

    def _check_pending_slot(self, slot: ActorSlot) -> None:
        if time.monotonic() - self.last_reconcile_time >= 1:
            self._reconcile_slots()
        if slot not in self.pending_slots:
            return
        shortage_seconds = self.last_reconcile_time - self.shortage_start_time
        if shortage_seconds >= self.timeout_seconds:
            raise VoxrlError(
                f"{slot.name} {slot.reservation.format_shortage()}. Add a node, or lower workers, "
                "cpus or gpus."
            )
        if shortage_seconds >= _WARNING_DELAY_SECONDS and not self.has_warned:
            logger.warning(
                "%s %s. Waiting up to %g s for resources.",
                *(slot.name, slot.reservation.format_shortage(), self.timeout_seconds),
            )
            self.has_warned = True

    def _reconcile_slots(self) -> None:
        self.last_reconcile_time = time.monotonic()
        if not self.pending_slots:
            self.shortage_start_time, self.has_warned = self.last_reconcile_time, False
        for reservation in self.reservations:
            reservation.refresh_state()
        required_slots = self._get_required_slots()
        self.pending_slots = [slot for slot in required_slots if not slot.reservation.is_scheduled]
        required_reservations = {slot.reservation for slot in required_slots}
        for reservation in self.reservations:
            if reservation in required_reservations or not self.pending_slots:
                reservation.create_placement_group()
            elif self.last_reconcile_time - self.shortage_start_time >= _PREEMPTION_DELAY_SECONDS:
                reservation.remove_placement_group()

    def _get_required_slots(self) -> list[ActorSlot]:
        """Return `min_workers` slots of each role. Prefer reservations that another role requires,
        and then those that are scheduled."""
        required_slots: list[ActorSlot] = []
        for role in sorted(self.resource_pools, key=lambda role: role != LEARNER_ROLE):
            pool, shared = self.resource_pools[role], {slot.reservation for slot in required_slots}
            required_slots += sorted(
                pool.slots,
                key=lambda slot, shared=shared: (  # type: ignore[misc]
                    slot.reservation not in shared,
                    not slot.reservation.is_scheduled,
                ),
            )[: pool.min_workers]
        return required_slots
