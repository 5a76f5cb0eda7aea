"""Reading the nodes' free resources, and waiting for the resources that a run needs to start."""

import asyncio
import logging
import time
from collections.abc import Mapping

import ray
from ray._private import state as ray_state
from ray._private.utils import get_num_cpus

from voxrl.runtime.placement import Bundle, count_min_gpus
from voxrl.runtime.reservation import Reservation
from voxrl.runtime.resources import NodeResources, WorkerSettings
from voxrl.utils.errors import VoxrlError

logger = logging.getLogger("voxrl")
_POLL_INTERVAL_SECONDS = 0.2
_PROBE_CPUS = 0.01


def read_free_resources() -> list[NodeResources]:
    """Return the resources that no job has reserved, for each node that has a free CPU."""
    totals = ray_state.total_resources_per_node()
    return [
        NodeResources(free["CPU"], int(free.get("GPU", 0)), totals[node_id]["CPU"] - free["CPU"])
        for node_id, free in ray_state.available_resources_per_node().items()
        if free.get("CPU") and node_id in totals
    ]


def read_local_resources() -> NodeResources:
    """Return the resources that a local cluster would have, without starting one."""
    import torch

    return NodeResources(get_num_cpus(), torch.cuda.device_count())


async def wait_for_nodes(
    worker_settings: Mapping[str, WorkerSettings], gpus: int | None, timeout_seconds: float
) -> list[NodeResources]:
    """Return the free resources, once they include a CPU and the GPUs that the run needs."""
    start_time, has_warned = time.monotonic(), False
    while True:
        gpu_count = count_min_gpus(worker_settings, gpus, _can_provide_gpus())
        if _is_sufficient(nodes := read_free_resources(), gpu_count):
            return nodes
        shortage = _format_shortage(nodes, gpu_count)
        if time.monotonic() - start_time >= timeout_seconds:
            raise VoxrlError(
                f"{shortage}. Add a node, stop another job, or lower learner.workers, gpus or a "
                "role's gpus. gpus=0 runs on CPUs."
            )
        if not has_warned:
            logger.warning("%s. Waiting up to %g s for resources.", shortage, timeout_seconds)
            has_warned = True
        await _wait_for_autoscaler(gpu_count, start_time + timeout_seconds)


async def _wait_for_autoscaler(gpu_count: int, deadline: float) -> None:
    """Hold a pending placement group, which makes the autoscaler add nodes, until it fits."""
    probe = Reservation([Bundle(_PROBE_CPUS, min(gpu_count, 1), [])] * max(gpu_count, 1))
    probe.create_placement_group()
    try:
        while not probe.is_scheduled and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            probe.refresh_state()
    finally:
        probe.remove_placement_group()
    await asyncio.sleep(1)  # nodes report their free resources every 0.1 s


def _can_provide_gpus() -> bool:
    """Return whether a node has a GPU, or the autoscaler can add one that has."""
    max_resources = ray_state.state.get_max_resources_from_cluster_config() or {}
    return bool(ray.cluster_resources().get("GPU") or max_resources.get("GPU"))


def _is_sufficient(nodes: list[NodeResources], gpu_count: int) -> bool:
    return bool(nodes) and sum(node.gpus for node in nodes) >= gpu_count


def _format_shortage(nodes: list[NodeResources], gpu_count: int) -> str:
    total = ray.cluster_resources()
    if not gpu_count:
        return f"none of the cluster's {total.get('CPU', 0):g} CPUs is free"
    return (
        f"the run needs {gpu_count} GPU{'s' * (gpu_count > 1)}, and "
        f"{sum(node.gpus for node in nodes)} of the cluster's {total.get('GPU', 0):g} are free on "
        "nodes with a free CPU"
    )
