"""Executes the stages of a corpus job on Ray Data."""

import logging
import pickle
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from corpus.jobs import Stage, StageExecutor, process_partition
from voxrl.runtime.cluster import configure_worker_process, connect_to_ray
from voxrl.runtime.gpu_health import check_cuda_available
from voxrl.utils.errors import VoxrlError
from voxrl.utils.progress import ProgressReporter

logger = logging.getLogger("voxrl")
_MAX_ATTEMPTS_WITHOUT_PROGRESS = 3
_MODEL_WORKER_MEMORY_BYTES = 3 * 2**30  # the budget of a worker that loads models


@contextmanager
def open_ray_data_executor(worker_count: int | None) -> Iterator[StageExecutor]:
    """Yield an executor. Ray starts at its first call, so invalid input is rejected before that."""
    with ExitStack() as stack:
        connect_once = cache(lambda: stack.enter_context(connect_to_ray()))

        def execute_stage(stage: Stage) -> None:
            connect_once()
            _run_stage(stage, worker_count)

        yield execute_stage


class _PartitionActor:
    def __init__(self, pickled_factory: bytes, thread_count: int | None, has_gpu: bool) -> None:
        configure_worker_process(thread_count, has_gpu)  # before unpickling imports any module
        self.worker_factory, self.has_gpu = pickle.loads(pickled_factory), has_gpu

    @cached_property
    def worker(self) -> Any:
        if self.has_gpu:
            check_cuda_available("a worker", 'Starting Ray with CUDA_VISIBLE_DEVICES=""')
        return self.worker_factory()

    def __call__(self, row: dict[str, Any]) -> dict[str, str]:
        try:
            process_partition(self.worker, *pickle.loads(row["partition"]))
        except (VoxrlError, OSError) as error:  # returned, since Ray would print its traceback
            return {"error": str(error)}
        return {"error": ""}


def _run_stage(stage: Stage, worker_count: int | None) -> None:
    from ray.exceptions import OutOfMemoryError, RayActorError

    remaining_files, consecutive_failures = list(stage.partitions), 0
    if stage.completed_count:
        logger.info(
            "%s: resuming, with %d partitions complete and %d remaining",
            *(stage.name, stage.completed_count, len(remaining_files)),
        )
    total = stage.completed_count + len(remaining_files)
    with ProgressReporter(stage.name, total, "partition", stage.completed_count) as progress:
        while remaining_files:
            try:
                for _ in _map_partitions(stage, remaining_files, worker_count):
                    progress.advance()
                return
            except RayActorError, OutOfMemoryError:
                previous_count = len(remaining_files)
                remaining_files = [file for file in remaining_files if not file.exists()]
                has_progressed = len(remaining_files) < previous_count
                consecutive_failures = 0 if has_progressed else consecutive_failures + 1
                if consecutive_failures == _MAX_ATTEMPTS_WITHOUT_PROGRESS:
                    raise VoxrlError(
                        f"{stage.name}: workers died {consecutive_failures} times without "
                        "progress. If they run out of memory, lower `workers`, and run the same "
                        "command to resume."
                    ) from None
                logger.warning("%s: a worker died; retrying the remaining partitions", stage.name)


def _map_partitions(
    stage: Stage, files: Sequence[Path], requested_worker_count: int | None
) -> Iterator[None]:
    """Process the partitions whose results are `files`, and yield once as each completes."""
    import ray.data

    _disable_ray_data_logging(ray.data.DataContext.get_current())
    resources = ray.cluster_resources()
    cpu_count = max(1, int(resources.get("CPU", 0)))
    gpu_count = int(resources.get("GPU", 0)) if stage.has_models else 0
    max_cpu_workers = cpu_count
    if stage.has_models:
        memory_slot_count = int(resources.get("memory", 0) // _MODEL_WORKER_MEMORY_BYTES)
        max_cpu_workers = min(cpu_count, max(1, memory_slot_count))
    worker_count = min(requested_worker_count or gpu_count or max_cpu_workers, len(files))
    thread_count = max(1, cpu_count // worker_count) if stage.has_models else None
    rows = [{"partition": pickle.dumps((file, stage.partitions[file]))} for file in files]
    results = ray.data.from_items(rows, override_num_blocks=len(rows)).map(
        _PartitionActor,
        fn_constructor_args=(pickle.dumps(stage.worker_factory), thread_count, bool(gpu_count)),
        compute=ray.data.ActorPoolStrategy(size=worker_count, max_tasks_in_flight_per_actor=2),
        num_cpus=min(1, cpu_count * 100 // worker_count / 100),
        num_gpus=min(1, gpu_count * 100 // worker_count / 100),
        max_restarts=0,  # Ray would retry without limit, even a partition that kills every worker
    )
    for result in results.iter_batches(batch_size=None, prefetch_batches=0):
        for error in result["error"]:
            if error:
                raise VoxrlError(error)
            yield


def _disable_ray_data_logging(context: Any) -> None:
    context.enable_progress_bars = context.print_on_execution_start = False
    # `max_restarts` can be passed only through the deprecated `ray_remote_args`.
    warnings.filterwarnings("ignore", "`ray_remote_args`")
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
