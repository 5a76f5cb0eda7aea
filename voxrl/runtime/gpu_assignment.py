"""Assignment of workers to whole GPUs.

Ray gives a fractional request the fullest GPU that fits, so fractions cannot spread workers over
GPUs. Instead a run reserves whole GPUs, and this module decides which workers share each one.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from voxrl.runtime.resources import LEARNER_ROLE, WorkerSettings

_DEFAULT_LEARNER_GPUS = 0.51  # so that a worker that reserves half a GPU gets another one
_TOLERANCE = 1e-9


class PlannedWorker(NamedTuple):
    """One worker of a role. It is required unless it is above the minimum of an elastic range."""

    role: str
    is_required: bool = True


@dataclass
class GpuBundle:
    """One GPU and the workers that share it, or the GPUs of one worker that needs several."""

    gpu_count: int = 1
    reserved_gpus: float = 0  # the sum of its workers' `gpus`
    workers: list[PlannedWorker] = field(default_factory=list)

    def count_workers(self, role: str) -> int:
        """Return the number of its workers that have `role`."""
        return sum(worker.role == role for worker in self.workers)

    def is_required(self) -> bool:
        """Return whether the run cannot start without this bundle."""
        return any(worker.is_required for worker in self.workers)

    def can_fit(self, gpus: float) -> bool:
        """Return whether `gpus` can be reserved in it."""
        return self.reserved_gpus + gpus <= self.gpu_count + _TOLERANCE


def assign_gpus(worker_settings: Mapping[str, WorkerSettings], gpu_count: int) -> list[GpuBundle]:
    """Return the bundles of all workers whose `gpus` is not 0, with the learners' first.

    The required bundles have more than `gpu_count` GPUs only if the settings need more.
    """
    roles = {role: settings for role, settings in worker_settings.items() if settings.gpus != 0}
    learner = roles.pop(LEARNER_ROLE, None)
    bundles = []
    if learner:  # NCCL rejects two ranks on one GPU
        gpus = learner.gpus or _DEFAULT_LEARNER_GPUS
        bundles = [
            GpuBundle(math.ceil(gpus), gpus, [worker])
            for worker in _list_workers(LEARNER_ROLE, learner.get_worker_range())
        ]
    _pack_reservations(bundles, roles)
    free_count = gpu_count - sum(bundle.gpu_count for bundle in bundles)
    is_learner_replicated = learner and not (learner.workers or learner.gpus)
    for _ in range(free_count):
        bundles.append(
            GpuBundle(workers=[PlannedWorker(LEARNER_ROLE)] if is_learner_replicated else [])
        )
    shared_bundles = _select_shared_bundles(bundles)
    for role, settings in roles.items():
        if settings.gpus is None:
            _spread_workers(bundles, shared_bundles, role, settings)
    used_bundles = [bundle for bundle in bundles if bundle.workers]
    return sorted(used_bundles, key=lambda bundle: not bundle.count_workers(LEARNER_ROLE))


def count_required_gpus(worker_settings: Mapping[str, WorkerSettings]) -> int:
    """Return the fewest GPUs with which a run on GPUs can start."""
    bundles = assign_gpus(worker_settings, gpu_count=0)
    return sum(bundle.gpu_count for bundle in bundles if bundle.is_required())


def limit_optional_bundles(bundles: list[GpuBundle], max_gpu_count: int) -> list[GpuBundle]:
    """Return the required bundles, and the optional ones that fit within `max_gpu_count` GPUs."""
    selected: list[GpuBundle] = []
    for bundle in sorted(bundles, key=lambda bundle: not bundle.is_required()):
        gpu_count = sum(item.gpu_count for item in [*selected, bundle])
        if bundle.is_required() or gpu_count <= max_gpu_count:
            selected.append(bundle)
    return selected


def _list_workers(role: str, worker_range: tuple[int, int]) -> list[PlannedWorker]:
    min_count, max_count = worker_range
    return [PlannedWorker(role, is_required=index < min_count) for index in range(max_count)]


def _pack_reservations(bundles: list[GpuBundle], roles: Mapping[str, WorkerSettings]) -> None:
    """Add the workers that set `gpus` to `bundles`, by first-fit decreasing bin packing."""
    requests = [
        (worker, settings.gpus)
        for role, settings in roles.items()
        if settings.gpus
        for worker in _list_workers(role, settings.get_worker_range())
    ]
    for worker, gpus in sorted(requests, key=lambda item: (not item[0].is_required, -item[1])):
        bundle = next((bundle for bundle in bundles if bundle.can_fit(gpus)), None)
        if bundle is None:
            bundles.append(bundle := GpuBundle(math.ceil(gpus)))
        bundle.reserved_gpus += gpus
        bundle.workers.append(worker)


def _select_shared_bundles(bundles: list[GpuBundle]) -> list[GpuBundle]:
    """Return the bundles for workers that do not set `gpus`. Append one if there is none.

    A fully reserved GPU is shared only if it is a learner's and no other GPU is left.
    """
    candidates = [
        bundle
        for bundle in bundles
        if bundle.gpu_count == 1 and (bundle.is_required() or not bundle.workers)
    ]
    shared_bundles = [bundle for bundle in candidates if bundle.reserved_gpus < 1 - _TOLERANCE] or [
        bundle for bundle in candidates if bundle.count_workers(LEARNER_ROLE)
    ]
    if not shared_bundles:
        shared_bundles = [GpuBundle()]
        bundles += shared_bundles
    return shared_bundles


def _spread_workers(
    bundles: list[GpuBundle], shared_bundles: list[GpuBundle], role: str, settings: WorkerSettings
) -> None:
    """Add each worker of `role` to the least loaded of `shared_bundles`.

    An optional worker would add no throughput beside one of its role, so it gets a new bundle.
    """
    for worker in _list_workers(role, settings.workers or (len(shared_bundles),) * 2):
        bundle = min(shared_bundles, key=lambda item: (item.count_workers(role), len(item.workers)))
        if bundle.count_workers(role) and not worker.is_required:
            bundles.append(bundle := GpuBundle())
        bundle.workers.append(worker)
