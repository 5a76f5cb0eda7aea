"""The placement plan of a run: its placement groups, their bundles, and each bundle's actors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from voxrl.runtime.cpu_allocation import allocate_cpus, allocate_cpus_per_gpu
from voxrl.runtime.gpu_assignment import (
    PlannedWorker,
    assign_gpus,
    count_required_gpus,
    limit_optional_bundles,
)
from voxrl.runtime.resources import LEARNER_ROLE, NodeResources, ResourceAllocation, WorkerSettings
from voxrl.utils.errors import VoxrlError


class Bundle(NamedTuple):
    """Resources on one node, and the workers that run in them."""

    cpus: float
    gpus: int
    workers: Sequence[PlannedWorker]


@dataclass(frozen=True)
class Placement:
    """The learners' GPU bundles form one group. Every other bundle is a group of its own."""

    allocations: dict[str, ResourceAllocation]  # by role
    groups: list[list[Bundle]]

    def get_worker_range(self, role: str) -> tuple[int, int]:
        """Return the number of required workers of `role`, and the number of all of them."""
        workers = [
            worker
            for group in self.groups
            for bundle in group
            for worker in bundle.workers
            if worker.role == role
        ]
        return sum(worker.is_required for worker in workers), len(workers)

    def describe_roles(self) -> list[str]:
        """Return a line for each role, such as `rollout: 8 workers on 8 GPUs, 2 CPUs each`."""
        lines = []
        for role, allocation in self.allocations.items():
            min_count, max_count = self.get_worker_range(role)
            gpu_count = sum(
                bundle.gpus
                for group in self.groups
                for bundle in group
                if any(worker.role == role for worker in bundle.workers)
            )
            counts = f"{min_count} to " * (min_count < max_count)
            device = _format_count(gpu_count, "GPU") if gpu_count else "CPUs"
            lines.append(
                f"{role}: {counts}{_format_count(max_count, 'worker')} on {device}, "
                f"{_format_count(allocation.cpus, 'CPU')} each"
            )
        return lines


def count_min_gpus(
    worker_settings: Mapping[str, WorkerSettings], gpus: int | None, has_gpus: bool
) -> int:
    """Return the GPUs that must be free for a run to start. `gpus` is the setting of that name.

    If the cluster `has_gpus`, the run uses them even if no setting asks for any.
    """
    has_reservations = any(settings.gpus for settings in worker_settings.values())
    if not (has_reservations or (has_gpus if gpus is None else gpus)):
        return 0
    required_count = count_required_gpus(worker_settings)
    if gpus is not None and required_count > gpus:
        raise VoxrlError(
            f"gpus is {gpus}, and the workers need {required_count}. Each learner needs a GPU of "
            "its own. Raise gpus, or lower learner.workers or a role's workers or gpus."
        )
    return required_count and (gpus or required_count)


def plan_placement(
    worker_settings: Mapping[str, WorkerSettings],
    nodes: Sequence[NodeResources],
    gpus: int | None = None,
    is_overlapped: bool = False,
) -> Placement:
    """Place the workers on `gpus` GPUs, or by default on all free GPUs of `nodes`.

    `is_overlapped` is true if the learners train while the other roles work.
    """
    free_gpu_count = sum(node.gpus for node in nodes)
    gpu_bundles = []
    if count_min_gpus(worker_settings, gpus, has_gpus=free_gpu_count > 0):
        gpu_bundles = assign_gpus(worker_settings, gpus or free_gpu_count)
        if gpus:
            gpu_bundles = limit_optional_bundles(gpu_bundles, gpus)
        cpu_allocations = allocate_cpus_per_gpu(worker_settings, nodes, gpu_bundles)
    else:
        cpu_allocations = allocate_cpus(worker_settings, nodes, is_overlapped)
    learner_group, groups, gpus_by_role = [], [], dict[str, int]()
    for gpu_bundle in gpu_bundles:
        roles = [worker.role for worker in gpu_bundle.workers]
        cpus = round(sum(cpu_allocations[role].cpus for role in roles), 4)
        bundle = Bundle(cpus, gpu_bundle.gpu_count, gpu_bundle.workers)
        gpus_by_role |= dict.fromkeys(roles, bundle.gpus)
        if LEARNER_ROLE in roles:
            learner_group.append(bundle)
        else:
            groups.append([bundle])
    for role in worker_settings:
        if role not in gpus_by_role:
            min_count, max_count = worker_settings[role].get_worker_range()
            groups += [
                [Bundle(cpu_allocations[role].cpus, 0, [PlannedWorker(role, index < min_count)])]
                for index in range(max_count)
            ]
    allocations = {
        role: ResourceAllocation(cpus, gpus_by_role.get(role, 0), thread_count)
        for role, (cpus, thread_count) in cpu_allocations.items()
    }
    return Placement(allocations, [learner_group, *groups] if learner_group else groups)


def _format_count(count: float, noun: str) -> str:
    return f"{count:g} {noun}{'' if count == 1 else 's'}"
