"""Division of the nodes' CPUs among the workers."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from voxrl.runtime.gpu_assignment import GpuBundle
from voxrl.runtime.resources import LEARNER_ROLE, NodeResources, WorkerSettings

_MIN_CPUS = 0.01


class CpuAllocation(NamedTuple):
    """The CPUs that each worker of a role reserves, and the threads that it starts."""

    cpus: float
    thread_count: int


def allocate_cpus(
    worker_settings: Mapping[str, WorkerSettings],
    nodes: Sequence[NodeResources],
    is_overlapped: bool,
) -> dict[str, CpuAllocation]:
    """Return each role's allocation in a run without GPUs, such that all minimum counts fit.

    Unless `is_overlapped`, learners alternate with the other roles, so each of the two sets may
    start threads on all cores.
    """
    ranges = {role: settings.get_worker_range() for role, settings in worker_settings.items()}
    min_counts = {role: min_count for role, (min_count, _) in ranges.items()}
    max_counts = {role: max_count for role, (_, max_count) in ranges.items()}
    node_cpus = [node.cpus for node in nodes]
    requested_cpus = {role: settings.cpus for role, settings in worker_settings.items()}
    cpus_at_min = _divide_remainder(node_cpus, min_counts, requested_cpus)
    cpus_at_max = _divide_remainder(node_cpus, max_counts, requested_cpus)
    # Leave CPUs free for an elastic role to scale up, provided that each worker keeps one core.
    cpus = {role: min(cpus_at_min[role], max(1, cpus_at_max[role])) for role in worker_settings}

    def count_threads(role: str) -> int:
        if requested_cpus[role] or not sum(node_cpus):
            return max(1, int(cpus[role]))
        concurrent_worker_count = sum(
            worker_count
            for other_role, worker_count in max_counts.items()
            if is_overlapped or (other_role == LEARNER_ROLE) == (role == LEARNER_ROLE)
        )
        # The thread count changes rounding, so it does not depend on what other jobs reserve.
        total_cpus = [round(node.cpus + node.reserved_cpus, 4) for node in nodes]
        return max(1, int(_compute_max_allocation(total_cpus, concurrent_worker_count)))

    return {role: CpuAllocation(cpus[role], count_threads(role)) for role in worker_settings}


def allocate_cpus_per_gpu(
    worker_settings: Mapping[str, WorkerSettings],
    nodes: Sequence[NodeResources],
    bundles: Sequence[GpuBundle],
) -> dict[str, CpuAllocation]:
    """Return each role's allocation in a run on the GPUs of `bundles`.

    A bundle takes at most its GPUs' fraction of a node's CPUs, so it fits on any GPU node and
    leaves other jobs theirs. That fraction includes an equal part of the workers without a GPU.
    """
    cpus_per_gpu = min((node.cpus / node.gpus for node in nodes if node.gpus), default=1)
    gpu_count = sum(bundle.gpu_count for bundle in bundles if bundle.is_required())
    cpu_only_requests = [
        settings.cpus
        for settings in worker_settings.values()
        if settings.gpus == 0
        for _ in range(settings.get_worker_range()[0])
    ]
    cpus_per_gpu -= sum(filter(None, cpu_only_requests)) / gpu_count
    cpu_only_count = math.ceil(cpu_only_requests.count(None) / gpu_count)
    amounts = []
    for bundle in bundles:
        requests = [worker_settings[worker.role].cpus for worker in bundle.workers]
        free_cpus = cpus_per_gpu * bundle.gpu_count - sum(filter(None, requests))
        amounts.append(free_cpus / max(1, requests.count(None) + cpu_only_count))
    default_cpus = max(_round_down(min(amounts)), _MIN_CPUS)
    cpus = {role: settings.cpus or default_cpus for role, settings in worker_settings.items()}
    return {role: CpuAllocation(amount, max(1, int(amount))) for role, amount in cpus.items()}


def _divide_remainder(
    capacities: Sequence[float],
    worker_counts: Mapping[str, int],
    requests: Mapping[str, float | None],
) -> dict[str, float]:
    """Grant the explicit `requests`, and divide the remainder equally among the other workers."""
    remaining = list(capacities) or [0.0]
    explicit_amounts = [
        amount for role, amount in requests.items() if amount for _ in range(worker_counts[role])
    ]
    for amount in sorted(explicit_amounts, reverse=True):
        largest_index = remaining.index(max(remaining))
        remaining[largest_index] = max(remaining[largest_index] - amount, 0)
    unset_count = sum(worker_counts[role] for role, amount in requests.items() if amount is None)
    equal_amount = _compute_max_allocation(remaining, unset_count) if unset_count else 0
    return {role: amount or _round_down(equal_amount) or 1 for role, amount in requests.items()}


def _round_down(cpus: float) -> float:
    """Round down to a whole number or, below 1, to a multiple of 0.01."""
    return math.floor(cpus) if cpus >= 1 else math.floor(cpus * 100 + 1e-6) / 100


def _compute_max_allocation(capacities: Sequence[float], worker_count: int) -> float:
    """Return the largest amount that `worker_count` workers can each take from one capacity."""
    candidates = [
        capacity / divisor for capacity in capacities for divisor in range(1, worker_count + 1)
    ]
    return sorted(candidates, reverse=True)[worker_count - 1]
