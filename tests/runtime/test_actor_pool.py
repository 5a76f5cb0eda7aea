"""`ActorPool` and `SlotScheduler` on a real Ray cluster, with workers that only sleep."""

import asyncio
import time
from contextlib import suppress

import pytest
import ray

from voxrl.runtime.actor import WorkerSpec
from voxrl.runtime.actor_pool import ActorPool
from voxrl.runtime.cluster import connect_to_ray
from voxrl.runtime.errors import WorkerDiedError
from voxrl.runtime.placement import plan_placement
from voxrl.runtime.resources import NodeResources, WorkerSettings
from voxrl.runtime.scheduler import SlotScheduler
from voxrl.utils.errors import VoxrlError

TEST_TIMEOUT_SECONDS = 90


@pytest.fixture(scope="module")
def worker_cpus():
    """Start Ray, and yield half of the cluster's CPUs, so that two workers fit."""
    with connect_to_ray():
        yield ray.cluster_resources()["CPU"] // 2 or 0.5


@pytest.fixture
def create_resource_pools(worker_cpus):
    """Yield a function that takes each role's `workers`. Release the resources after the test."""
    resource_pools = {}

    def create_pools(**workers_by_role):
        worker_settings = {
            role: WorkerSettings(workers=workers, cpus=worker_cpus)
            for role, workers in workers_by_role.items()
        }
        placement = plan_placement(worker_settings, [NodeResources(2 * worker_cpus, 0)])
        resource_pools.update(SlotScheduler(placement, timeout_seconds=20).resource_pools)
        return resource_pools

    yield create_pools
    for resource_pool in resource_pools.values():
        for slot in resource_pool.slots:
            slot.reservation.remove_placement_group()


def define_worker_class():
    """Return a local class, which Ray serializes by value, since actors cannot import a test."""

    class SleepWorker:
        def __init__(self, failure_marker=None):
            if failure_marker and failure_marker.exists():
                raise VoxrlError("constructor failed")

        def sleep(self, seconds):
            time.sleep(seconds)

    return SleepWorker


SleepWorker = define_worker_class()


def make_sleep_task(seconds_by_actor=None):
    """Return a task that sleeps, by default for 10 ms, and returns the name of its actor."""

    async def run_task(actor):
        await actor.call(SleepWorker.sleep, (seconds_by_actor or {}).get(actor.name, 0.01))
        return actor.name

    return run_task


def test_pool_reruns_straggler_and_replaces_worker_at_timeout(create_resource_pools, caplog):
    async def main():
        resource_pool = create_resource_pools(worker=2)["worker"]
        pool = ActorPool(resource_pool, WorkerSpec(SleepWorker), timeout=8)
        await pool.wait_until_ready()
        task = make_sleep_task({"worker-0": 600})
        actor_names = await asyncio.gather(*(pool.run_task(task) for _ in range(6)))
        assert actor_names == ["worker-1"] * 6
        hung_actor, healthy_actor = (slot.actor for slot in resource_pool.slots)
        for actor in (healthy_actor, hung_actor):
            assert await pool.run_task(make_sleep_task(), preferred_actor=actor) == "worker-1"
        assert "timed out" not in caplog.text
        while await pool.run_task(make_sleep_task()) != "worker-0":
            pass
        assert "worker-0 timed out" in caplog.text

    asyncio.run(asyncio.wait_for(main(), TEST_TIMEOUT_SECONDS))


def test_scheduler_preempts_optional_slot_when_required_slot_is_pending(create_resource_pools):
    async def main():
        resource_pools = create_resource_pools(elastic="1-2", learner=1)
        elastic_slots = resource_pools["elastic"].slots
        (learner_slot,) = resource_pools["learner"].slots
        pool = ActorPool(resource_pools["elastic"], WorkerSpec(SleepWorker), timeout=60)
        await pool.wait_until_ready()
        learner_slot.reservation.remove_placement_group()  # simulates the failure of its node
        # An await in this loop would let the scheduler give the free CPUs back to the learner.
        for slot in elastic_slots:
            slot.reservation.create_placement_group()
            assert slot.reservation.placement_group.wait(60)
            slot.reservation.refresh_state()
        await learner_slot.start_actor(WorkerSpec(SleepWorker))
        assert sum(slot.reservation.is_scheduled for slot in elastic_slots) == 1
        assert len({await pool.run_task(make_sleep_task()) for _ in range(4)}) == 1

    asyncio.run(asyncio.wait_for(main(), TEST_TIMEOUT_SECONDS))


def test_pool_raises_when_constructor_exceeds_load_timeout(create_resource_pools):
    async def main():
        resource_pool = create_resource_pools(worker=1)["worker"]
        pool = ActorPool(resource_pool, WorkerSpec(time.sleep, 600), timeout=60, load_timeout=1)
        await pool.wait_until_ready()

    with pytest.raises(VoxrlError, match="worker-0 did not finish loading within 1 s"):
        asyncio.run(asyncio.wait_for(main(), TEST_TIMEOUT_SECONDS))


def test_pool_raises_restart_error_only_when_no_worker_is_alive(
    create_resource_pools, tmp_path, caplog
):
    async def main():
        resource_pool = create_resource_pools(worker=2)["worker"]
        failure_marker = tmp_path / "failure-marker"
        pool = ActorPool(resource_pool, WorkerSpec(SleepWorker, failure_marker), timeout=60)
        await pool.wait_until_ready()
        failure_marker.touch()
        resource_pool.slots[0].actor.kill()
        while "worker-0 failed to start, and the others continue" not in caplog.text:
            with suppress(WorkerDiedError):
                await pool.run_task(make_sleep_task())
        resource_pool.slots[1].actor.kill()
        with pytest.raises(VoxrlError, match="constructor failed"):
            while True:
                with suppress(WorkerDiedError):
                    await pool.run_task(make_sleep_task())

    asyncio.run(asyncio.wait_for(main(), TEST_TIMEOUT_SECONDS))
