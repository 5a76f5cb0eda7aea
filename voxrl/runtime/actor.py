"""A Ray actor that hosts a plain worker class, and a handle for typed calls to its methods."""

from collections.abc import Callable, Sequence
from typing import Any, Concatenate

import ray

from voxrl.runtime.cluster import configure_worker_process
from voxrl.runtime.gpu_health import check_cuda_available, translate_gpu_errors
from voxrl.runtime.object_ref import ObjectRef
from voxrl.runtime.resources import ResourceAllocation
from voxrl.utils.process import set_thread_count

_LOAD_MEMORY_HINT = "Lower the number of workers per GPU, or reserve GPUs with its `gpus`."


class WorkerSpec[Worker]:
    """A worker's constructor and arguments, from which any number of actors can be started."""

    def __init__[**Params](
        self, constructor: Callable[Params, Worker], *args: Params.args, **kwargs: Params.kwargs
    ) -> None:
        self.constructor: Callable[..., Worker] = constructor
        self.args, self.kwargs = args, kwargs


class WorkerActor:
    """The remote side of an `ActorHandle`.

    A worker's optional attribute `memory_hint` says how to lower its use of GPU memory.
    """

    def __init__(self, name: str, allocation: ResourceAllocation) -> None:
        self.name, self.allocation = name, allocation
        self.worker: Any = None

    def configure_process(self) -> None:
        """Call this before `create_worker`, whose arguments import the worker's modules."""
        configure_worker_process(self.allocation.thread_count, bool(self.allocation.gpus))
        if self.allocation.gpus:
            check_cuda_available(self.name)

    def create_worker(self, constructor: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        """Construct the worker. Ray would convert an exception in `__init__` to text."""
        with translate_gpu_errors(self.name, _LOAD_MEMORY_HINT):
            self.worker = constructor(*args, **kwargs)
        # By now a worker has imported PyTorch, whose default is limited to the physical cores.
        set_thread_count(self.allocation.thread_count)

    def call(self, method_name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Return the result of the worker's method."""
        with translate_gpu_errors(
            self.name, getattr(self.worker, "memory_hint", _LOAD_MEMORY_HINT)
        ):
            return getattr(self.worker, method_name)(*args, **kwargs)

    def call_with_marker(self, method_name: str, /, *args: Any, **kwargs: Any) -> tuple[None, Any]:
        """Return None, which the caller can await without fetching the result, and the result."""
        return None, self.call(method_name, *args, **kwargs)

    def call_flattened(self, method_name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Return None, then each member of each pair that the method returns."""
        return [None, *(item for pair in self.call(method_name, *args, **kwargs) for item in pair)]


class ActorHandle[Worker]:
    """Calls methods of a remote `Worker`, such as `handle.call(Worker.method, argument)`.

    The `call_for_*` and `call_split` methods leave large results in the object store, so that they
    go from actor to actor without passing through the driver.
    """

    def __init__(self, name: str, ray_actor: Any) -> None:
        self.name, self.ray_actor = name, ray_actor

    async def create_worker(self, spec: WorkerSpec[Worker]) -> None:
        """Construct the worker in the actor's process."""
        await self.ray_actor.configure_process.remote()
        await self.ray_actor.create_worker.remote(spec.constructor, *spec.args, **spec.kwargs)

    async def call[**Params, Result](
        self,
        method: Callable[Concatenate[Worker, Params], Result],
        *args: Params.args,
        **kwargs: Params.kwargs,
    ) -> Result:
        """Call `method` and fetch its result."""
        return await self.ray_actor.call.remote(method.__name__, *args, **kwargs)

    async def call_for_ref[**Params, Result](
        self,
        method: Callable[Concatenate[Worker, Params], Result],
        *args: Params.args,
        **kwargs: Params.kwargs,
    ) -> ObjectRef[Result]:
        """Call `method`, wait until it returns, and return a reference to its result."""
        remote_method = self.ray_actor.call_with_marker.options(num_returns=2)
        marker_ref, result_ref = remote_method.remote(method.__name__, *args, **kwargs)
        await marker_ref
        return result_ref

    async def call_split[**Params, First, Second](
        self,
        method: Callable[Concatenate[Worker, Params], tuple[First, Second]],
        *args: Params.args,
        **kwargs: Params.kwargs,
    ) -> tuple[First, ObjectRef[Second]]:
        """Call `method`, which returns a pair. Fetch the first member only."""
        remote_method = self.ray_actor.call.options(num_returns=2)
        first_ref, second_ref = remote_method.remote(method.__name__, *args, **kwargs)
        return await first_ref, second_ref

    async def call_for_ref_pairs[**Params, First, Second](
        self,
        pair_count: int,
        method: Callable[Concatenate[Worker, Params], Sequence[tuple[First, Second]]],
        *args: Params.args,
        **kwargs: Params.kwargs,
    ) -> list[tuple[ObjectRef[First], ObjectRef[Second]]]:
        """Call `method`, which returns `pair_count` pairs. Return a reference to each member."""
        remote_method = self.ray_actor.call_flattened.options(num_returns=1 + 2 * pair_count)
        marker_ref, *refs = remote_method.remote(method.__name__, *args, **kwargs)
        await marker_ref
        return list(zip(refs[::2], refs[1::2], strict=True))

    async def check_health(self) -> None:
        """Wait until the actor responds. Raise one of `ACTOR_FAILURE_ERRORS` if it has died."""
        await self.ray_actor.__ray_ready__.remote()

    def kill(self) -> None:
        """Kill the actor's process."""
        ray.kill(self.ray_actor)
