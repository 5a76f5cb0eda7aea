"""Each actor's visible device, on a real Ray cluster whose nodes declare GPUs that do not exist."""

import asyncio
import os
import time
from collections import Counter

import pytest
import ray
import torch
from ray.cluster_utils import Cluster
from ray.util.placement_group import PlacementGroup

from voxrl.runtime.actor import WorkerSpec
from voxrl.runtime.cluster import create_offline_home
from voxrl.runtime.nodes import read_free_resources
from voxrl.runtime.resources import WorkerSettings
from voxrl.runtime.scheduler import create_resource_pools
from voxrl.utils.errors import VoxrlError

DEFAULT_ROLES = {
    "learner": WorkerSettings(),
    "rollout": WorkerSettings(),
    "reward-vad": WorkerSettings(gpus=0),
}
NODE_OPTIONS = {"object_store_memory": 80 * 2**20}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(create_offline_home(tmp_path_factory.mktemp("home"))))
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        # By default, a node starts an idle Python process for each CPU that it declares.
        patch.setenv("RAY_enable_worker_prestart", "0")
        patch.setenv("RAY_prestart_worker_first_driver", "0")
        head_options = {"num_cpus": 0, "num_gpus": 0, "include_dashboard": False, **NODE_OPTIONS}
        cluster = Cluster(initialize_head=True, head_node_args=head_options)
        try:
            ray.init(cluster.address)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


@pytest.fixture
def add_node(cluster):
    """Yield a function that starts a node. Remove all of the test's nodes and reservations."""

    def start_node(gpus, cpus=None):
        cluster.add_node(num_cpus=cpus or 12 * gpus, num_gpus=gpus, **NODE_OPTIONS)
        while len(read_free_resources()) < len(cluster.worker_nodes):
            time.sleep(0.1)

    yield start_node
    for group_id in ray.util.placement_group_table():
        ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group_id)))
    for node in list(cluster.worker_nodes):
        cluster.remove_node(node)
    while ray.cluster_resources().get("CPU"):
        time.sleep(0.1)


async def start_job(roles=DEFAULT_ROLES, gpus=None, timeout_seconds=60):
    """Start all actors. Return each role's (node id, visible device) pairs."""

    def get_device(_actor):
        return ray.get_runtime_context().get_node_id(), os.environ.get("CUDA_VISIBLE_DEVICES")

    async def read_device(slot):
        return await (await slot.create_actor()).ray_actor.__ray_call__.remote(get_device)

    pools = await create_resource_pools(roles, timeout_seconds, gpus)
    slots = [(role, slot) for role, pool in pools.items() for slot in pool.slots]
    devices = await asyncio.wait_for(asyncio.gather(*(read_device(slot) for _, slot in slots)), 180)
    return {
        role: [device for (name, _), device in zip(slots, devices, strict=True) if name == role]
        for role in roles
    }


def assert_one_worker_per_gpu(devices, gpu_count):
    gpus = Counter(devices["learner"])
    assert list(gpus.values()) == [1] * gpu_count
    assert all(visible_device.isdecimal() for _, visible_device in gpus)
    assert Counter(devices["rollout"]) == gpus
    assert not any(visible_device for _, visible_device in devices["reward-vad"])


@pytest.mark.parametrize(
    "nodes",
    [[(1, 4)], [(4, 48), (4, 48)], [(6, 96), (2, 8)], [(0, 8), (8, 96)]],
    ids=["1", "4+4", "6+2", "8 beside a node with only CPUs"],
)
def test_each_gpu_has_one_learner_and_one_rollout_worker(add_node, nodes):
    for gpus, cpus in nodes:
        add_node(gpus, cpus)
    assert_one_worker_per_gpu(asyncio.run(start_job()), sum(gpus for gpus, _ in nodes))


def test_eight_gpus_are_shared_by_exclusive_learners_and_other_roles(add_node):
    add_node(gpus=8)
    roles = DEFAULT_ROLES | {
        "learner": WorkerSettings(workers=8, gpus=1),
        "reward-asr": WorkerSettings(workers=2),
        "reward-custom": WorkerSettings(workers=1),
    }
    devices = asyncio.run(start_job(roles))
    assert_one_worker_per_gpu(devices, 8)
    reward_gpus = {*devices["reward-asr"], *devices["reward-custom"]}
    assert len(reward_gpus) == 3 and reward_gpus < set(devices["learner"])


def test_second_job_takes_the_free_gpus_and_third_job_names_the_shortage(add_node):
    add_node(gpus=3)
    roles = DEFAULT_ROLES | {"learner": WorkerSettings(workers=2, gpus=0.5)}
    first_devices = asyncio.run(start_job(roles, gpus=2))
    second_devices = asyncio.run(start_job())
    assert_one_worker_per_gpu(first_devices, 2)
    assert_one_worker_per_gpu(second_devices, 1)
    assert not set(first_devices["learner"]) & set(second_devices["learner"])
    with pytest.raises(VoxrlError, match="needs 1 GPU, and 0 of the cluster's 3 are free"):
        asyncio.run(start_job(timeout_seconds=0))


@pytest.mark.parametrize("has_cpu_node", [False, True])
def test_job_waits_for_gpus_when_cluster_grows_from_zero(add_node, monkeypatch, has_cpu_node):
    if has_cpu_node:  # only the autoscaler's configuration shows that GPUs can be added
        add_node(gpus=0, cpus=8)
        method = "ray._private.state.state.get_max_resources_from_cluster_config"
        monkeypatch.setattr(method, lambda: {"CPU": 32, "GPU": 2})

    async def grow_cluster():
        job = asyncio.create_task(start_job())
        while "PENDING" not in [row["state"] for row in ray.util.placement_group_table().values()]:
            assert not job.done()
            await asyncio.sleep(0.1)
        add_node(gpus=2)  # as the autoscaler does for a pending placement group
        return await job

    assert_one_worker_per_gpu(asyncio.run(grow_cluster()), 2)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a declared GPU that does not work")
def test_worker_raises_when_pytorch_cannot_use_its_gpu(add_node):
    async def start_worker():
        (slot,) = (await create_resource_pools({"rollout": WorkerSettings()}, 60))["rollout"].slots
        await slot.start_actor(WorkerSpec(dict))

    add_node(gpus=1)
    with pytest.raises(VoxrlError, match=r"rollout-0 was given a GPU that PyTorch .* cannot use"):
        asyncio.run(start_worker())
