"""An elastic pool of identical workers. Each task runs on the first worker that is idle."""

import asyncio
import logging
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from statistics import median
from typing import Any

from voxrl.runtime.actor import ActorHandle, WorkerSpec
from voxrl.runtime.actor_slot import ActorSlot
from voxrl.runtime.errors import ACTOR_FAILURE_ERRORS, WorkerDiedError, describe_failure
from voxrl.runtime.scheduler import ResourcePool
from voxrl.runtime.tasks import consume_exception
from voxrl.utils.errors import VoxrlError

logger = logging.getLogger("voxrl")
type ActorTask[Worker, Result] = Callable[[ActorHandle[Worker]], Awaitable[Result]]
_MAX_START_ATTEMPTS = 5
_RESTART_DELAY_SECONDS = 60
_STRAGGLER_FACTOR = 3  # a task is a straggler after this multiple of its kind's median duration


class _IdleWorkerDiedError(Exception):
    """A worker died outside a task that owned its slot, so the task is retried."""


class ActorPool[Worker]:
    """Runs tasks on the workers of a `ResourcePool`, and replaces workers that die or time out."""

    def __init__(
        self,
        resource_pool: ResourcePool,
        worker_spec: WorkerSpec[Worker],
        timeout: float,
        load_timeout: float | None = None,
    ) -> None:
        """A task may take `timeout` seconds, and a worker's constructor `load_timeout` seconds."""
        self.resource_pool, self.worker_spec = resource_pool, worker_spec
        self.timeout, self.load_timeout = timeout, load_timeout
        self.alive_actors: dict[ActorSlot, ActorHandle[Worker]] = {}
        # An exception in this queue means that no worker can start.
        self._idle_slots: asyncio.Queue[ActorSlot | Exception] = asyncio.Queue()
        self._durations: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=64))
        self._startup: asyncio.Future[None] = asyncio.Future()
        self._startup.add_done_callback(consume_exception)
        self._background_tasks: set[asyncio.Task[Any]] = set()
        for slot in resource_pool.slots:
            self._create_background_task(self._restart_worker(slot))

    async def wait_until_ready(self) -> None:
        """Wait until `min_workers` have started, or raise the error of one that could not."""
        await asyncio.shield(self._startup)

    async def run_task[Result](
        self,
        task: ActorTask[Worker, Result],
        kind: str = "",
        preferred_actor: ActorHandle[Worker] | None = None,
    ) -> Result:
        """Run `task` on an idle worker. Tasks of one `kind` are expected to take similar times.

        If the worker dies or times out, replace it, and raise `WorkerDiedError` or `TimeoutError`.
        The task is first queued on `preferred_actor`, even if that is busy.
        """
        while True:
            with suppress(_IdleWorkerDiedError):
                return await self._run_with_backup_task(
                    task, self._durations[kind], preferred_actor
                )
            preferred_actor = None

    async def _run_with_backup_task[Result](
        self,
        task: ActorTask[Worker, Result],
        durations: deque[float],
        preferred_actor: ActorHandle[Worker] | None,
    ) -> Result:
        """Run a straggler on a second worker too, if one is idle, and return the first result."""

        async def run_timed(actor: ActorHandle[Worker]) -> Result:
            start_time = time.monotonic()
            result = await task(actor)
            durations.append(time.monotonic() - start_time)
            return result

        if preferred_actor and preferred_actor in self.alive_actors.values():
            attempts = [self._create_background_task(self._queue_task(preferred_actor, run_timed))]
        else:
            attempts = [await self._dispatch_task(run_timed)]
        dispatch_time = time.monotonic()
        while True:
            done, _ = await asyncio.wait(attempts, timeout=0.5, return_when="FIRST_COMPLETED")
            if done:
                return done.pop().result()
            elapsed_seconds = time.monotonic() - dispatch_time
            is_straggler = durations and elapsed_seconds > _STRAGGLER_FACTOR * median(durations)
            if is_straggler and len(attempts) == 1 and not self._idle_slots.empty():
                attempts.append(await self._dispatch_task(run_timed))

    async def _dispatch_task[Result](self, task: ActorTask[Worker, Result]) -> asyncio.Task[Result]:
        slot = await self._idle_slots.get()
        if isinstance(slot, Exception):
            self._idle_slots.put_nowait(slot)  # so that the other waiting tasks fail too
            raise slot
        # A running actor method cannot be interrupted, so it must outlive a cancelled caller.
        return self._create_background_task(self._execute_task(slot, task))

    async def _queue_task[Result](
        self, actor: ActorHandle[Worker], task: ActorTask[Worker, Result]
    ) -> Result:
        """This does not own the actor's slot, whose next task replaces a dead actor."""
        try:
            return await asyncio.wait_for(task(actor), self.timeout)
        except (*ACTOR_FAILURE_ERRORS, TimeoutError) as error:
            raise _IdleWorkerDiedError from error

    async def _execute_task[Result](
        self, slot: ActorSlot, task: ActorTask[Worker, Result]
    ) -> Result:
        actor, has_started = self.alive_actors[slot], False
        try:
            async with asyncio.timeout(self.timeout):
                await actor.check_health()
                has_started = True
                return await task(actor)
        except (*ACTOR_FAILURE_ERRORS, TimeoutError) as error:
            is_timeout = isinstance(error, TimeoutError)
            failure = "timed out" if is_timeout else "died"
            cause = "" if is_timeout else f" ({describe_failure(error)})"
            logger.warning("%s %s, and is being replaced%s", slot.name, failure, cause)
            del self.alive_actors[slot]
            self._create_background_task(self._restart_worker(slot))
            if not has_started:
                raise _IdleWorkerDiedError from error
            raise (TimeoutError if is_timeout else WorkerDiedError)(
                describe_failure(error)
            ) from error
        finally:
            if slot in self.alive_actors:
                self._idle_slots.put_nowait(slot)

    async def _restart_worker(self, slot: ActorSlot) -> None:
        """Retry until a worker starts. A failure is fatal at start-up, or if no worker is alive."""
        while True:
            try:
                return await self._start_worker(slot)
            except Exception as error:
                if not self._startup.done():
                    self._startup.set_exception(error)
                if self._startup.exception() or not self.alive_actors:
                    return self._idle_slots.put_nowait(error)
                cause = getattr(error, "cause", error)
                logger.warning("%s failed to start, and the others continue: %s", slot.name, cause)
                slot.kill_actor()
                await asyncio.sleep(_RESTART_DELAY_SECONDS)

    async def _start_worker(self, slot: ActorSlot) -> None:
        for _ in range(_MAX_START_ATTEMPTS):
            try:
                actor = await slot.start_actor(self.worker_spec, self.load_timeout)
                return self._register_worker(slot, actor)
            except ACTOR_FAILURE_ERRORS as error:
                cause = describe_failure(error)
        raise VoxrlError(
            f"{slot.name} died during start-up {_MAX_START_ATTEMPTS} times ({cause}). Check that "
            "its node has enough memory."
        )

    def _register_worker(self, slot: ActorSlot, actor: ActorHandle[Worker]) -> None:
        self.alive_actors[slot] = actor
        self._idle_slots.put_nowait(slot)
        if len(self.alive_actors) >= self.resource_pool.min_workers and not self._startup.done():
            self._startup.set_result(None)
            self.resource_pool.min_workers = 1  # after start-up, fewer workers only cost throughput

    def _create_background_task[Result](
        self, coroutine: Coroutine[Any, Any, Result]
    ) -> asyncio.Task[Result]:
        task = asyncio.create_task(coroutine)
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)
        task.add_done_callback(consume_exception)
        return task
