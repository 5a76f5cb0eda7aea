"""The resources that roles request, that nodes have, and that actors are allocated."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, NonNegativeFloat, PositiveFloat, PositiveInt

from voxrl.utils.settings import Settings, validate_range

LEARNER_ROLE, ROLLOUT_ROLE = "learner", "rollout"


def _parse_worker_range(workers: Any) -> Any:
    if isinstance(workers, str) and "-" in workers:
        return workers.split("-")
    return workers if isinstance(workers, list | tuple) else (workers, workers)


def _validate_gpu_amount(gpus: float) -> float:
    if gpus > 1 and not gpus.is_integer():
        raise ValueError("above 1, it must be a whole number")
    return gpus


WorkerRange = Annotated[
    tuple[PositiveInt, PositiveInt],
    BeforeValidator(_parse_worker_range),
    AfterValidator(validate_range),
]


class WorkerSettings(Settings):
    """The workers of one role. docs/clusters.md gives the defaults."""

    # the number of workers or, except for learners, a range such as `2-16`; by default 1, or one
    # per GPU
    workers: WorkerRange | None = None
    cpus: PositiveFloat | None = None  # CPUs per worker, and its thread count
    # GPUs that each worker reserves; workers with a fraction share a GPU, and 0 runs on a CPU
    gpus: Annotated[NonNegativeFloat, AfterValidator(_validate_gpu_amount)] | None = None

    def get_worker_range(self) -> tuple[int, int]:
        """Return the minimum and the maximum of `workers`, which are 1 if it is unset."""
        return self.workers or (1, 1)


@dataclass(frozen=True)
class NodeResources:
    """The free resources of one node."""

    cpus: float
    gpus: int
    reserved_cpus: float = 0  # by other jobs


@dataclass(frozen=True)
class ResourceAllocation:
    """The resources of one actor."""

    cpus: float
    gpus: int  # the number of visible devices, which other actors may share
    thread_count: int
