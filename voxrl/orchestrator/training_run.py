"""What `train` and `pretrain` share on Ray: the learners, checkpointing, and fault recovery."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

import ray
from torch import nn

from learner.failures import LearnerDiedError, check_failures
from learner.types import LearnerSpec, Objective
from learner.worker_group import LearnerWorkerGroup
from policy.base import FlowPolicy
from policy.source import PolicySource
from policy.weights import NumpyStateDict
from voxrl.orchestrator.metric_logger import MetricLogger
from voxrl.orchestrator.run_header import POLICY_DIRECTORY
from voxrl.orchestrator.run_setup import RunSetup
from voxrl.orchestrator.signals import SignalHandler
from voxrl.runtime.cluster import get_resource_timeout
from voxrl.runtime.errors import DataLostError
from voxrl.runtime.memory import check_memory, get_memory_usage
from voxrl.runtime.object_ref import ObjectRef
from voxrl.runtime.resources import LEARNER_ROLE, ROLLOUT_ROLE, WorkerSettings
from voxrl.runtime.scheduler import ResourcePool, open_resource_pools
from voxrl.utils.heap import release_free_memory
from voxrl.utils.timer import StageTimer

logger = logging.getLogger("voxrl")


@asynccontextmanager
async def reserve_resources(
    setup: RunSetup, worker_settings: Mapping[str, WorkerSettings], is_overlapped: bool = False
) -> AsyncIterator[dict[str, ResourcePool]]:
    """Yield a resource pool for each role of `worker_settings`, which includes the learners."""
    recipe = setup.recipe
    timeout_seconds = get_resource_timeout(recipe.wait_for_resources)
    async with open_resource_pools(
        worker_settings, timeout_seconds, recipe.gpus, is_overlapped
    ) as pools:
        _check_worker_memory(setup, {role: pool.min_workers for role, pool in pools.items()})
        yield pools


class TrainingRun:
    """A run on a Ray cluster."""

    def __init__(
        self,
        setup: RunSetup,
        signal_handler: SignalHandler,
        resource_pools: Mapping[str, ResourcePool],
        objective_factory: Callable[[FlowPolicy, nn.Module], Objective[Any]],
        staleness: int = 0,
        export_directories: Sequence[str] = (POLICY_DIRECTORY,),
    ) -> None:
        """The EMA weights of each checkpoint are saved as a policy in `export_directories`."""
        recipe = setup.recipe
        self.setup, self.recipe, self.export_directories = setup, recipe, export_directories
        self.saved_step = setup.resume_step
        self.timer = StageTimer()
        self.metric_logger = MetricLogger(
            setup.directory.log_directory, recipe.steps, setup.external_logger
        )
        self.signal_handler = signal_handler
        signal_handler.stop_message = "stopping, after a checkpoint"
        self._has_checkpoint_base = False
        self.policy_ref: ObjectRef[PolicySource] = ray.put(setup.initial_policy)
        release_free_memory()  # a plugin's model was built to compute its digest
        learner_spec = LearnerSpec(
            objective_factory,
            optimizer=recipe.optimizer,
            schedule=setup.schedule,
            zero_stage=recipe.learner.zero_stage,
            gradient_checkpointing=recipe.learner.activation_checkpointing,
            lora=recipe.lora,
            staleness=staleness,
            frames_per_batch=recipe.learner.frames_per_batch,
        )
        learner_slots = resource_pools[LEARNER_ROLE].slots
        self.learners = LearnerWorkerGroup(learner_slots, learner_spec, self.policy_ref)

    def get_remaining_steps(self) -> range:
        """Return the steps that the learners have yet to take."""
        return range(self.learners.state.step + 1, self.recipe.steps + 1)

    async def run_with_recovery[Result](self, loop: Callable[[], Awaitable[Result]]) -> Result:
        """Start the learners and call `loop`. Retry after each failure of a learner or a node.

        Save a checkpoint if a signal or any other error stops the run.
        """
        try:
            return await self._run_with_restarts(loop)
        except asyncio.CancelledError, Exception:
            await self._save_before_exit()
            raise

    async def finish_step(self, step: int, metrics: Mapping[str, float]) -> None:
        """Log `metrics` with the step's timings and memory, and save a checkpoint if it is due."""
        if metrics["skipped_updates"]:
            logger.warning("step %d: skipped an update whose gradient was not finite", step)
        usage = self.timer.pop_timings() | get_memory_usage()
        self.metric_logger.log_step(step, {**metrics, **usage})
        if step % self.recipe.checkpoints.every == 0 or step == self.recipe.steps:
            with self.timer("checkpoint"):
                await self.save_checkpoint()

    async def save_checkpoint(self) -> None:
        """Write a checkpoint of the current step, unless there is one, and export its EMA."""
        setup, state = self.setup, self.learners.state
        if state.step <= self.saved_step:
            return
        # Storage calls run in threads, so that the event loop can serve the next step's rollouts.
        await asyncio.to_thread(setup.directory.sync_logs)
        state_dicts = await self.learners.stream_state_dicts()
        await setup.checkpoint_manager.save(state, setup.schedule, setup.fingerprint, state_dicts)
        self.saved_step = state.step
        await asyncio.to_thread(setup.checkpoint_manager.prune, state.step)
        await self._export_ema()

    async def open_saved_ema(self) -> NumpyStateDict:
        """Return the EMA weights in the checkpoint of `saved_step`, as lazy arrays."""
        open_state_dict = self.setup.checkpoint_manager.open_state_dict
        return await asyncio.to_thread(open_state_dict, self.saved_step, "ema")

    async def _run_with_restarts[Result](self, loop: Callable[[], Awaitable[Result]]) -> Result:
        failures: list[Exception] = []  # since the last progress
        max_step, should_start_learners = 0, True
        while True:
            try:
                if should_start_learners:
                    await self._start_learners()
                with self.metric_logger.open_after_step(self.learners.state.step):
                    return await loop()
            except (LearnerDiedError, DataLostError) as error:
                step = self.learners.state.step
                failures = [error] if step > max_step else [*failures, error]
                max_step = max(step, max_step)
                check_failures(failures)
                should_start_learners = isinstance(error, LearnerDiedError)
                if should_start_learners:
                    logger.warning(
                        "a learner died: restarting from the last checkpoint (%s)", error
                    )
                else:
                    logger.warning(
                        "a node died with rollouts in its object store: sampling them again"
                    )

    async def _start_learners(self) -> None:
        checkpoint = self.setup.load_checkpoint()
        await self.learners.start_workers(checkpoint)
        logger.info("the learners are ready")
        self.saved_step = self.learners.state.step
        if checkpoint:  # the process may have been killed between that checkpoint and its export
            await self._export_ema()

    async def _save_before_exit(self) -> None:
        step = self.learners.state.step
        try:
            if step > self.saved_step and await self.learners.is_consistent():
                await self.save_checkpoint()
        except Exception as error:  # the caller raises the error that stopped the run
            logger.warning("cannot save step %d: %s", step, str(error) or "a learner has died")
        if self.saved_step:
            logger.warning("step %d is saved. The same command resumes from it.", self.saved_step)

    async def _export_ema(self) -> None:
        weights = await self.open_saved_ema()
        exporter = self.setup.exporter
        await asyncio.to_thread(exporter.export_policy, weights, *self.export_directories)
        if not self._has_checkpoint_base:
            digest = str(self.setup.fingerprint["policy"])
            await asyncio.to_thread(exporter.export_checkpoint_base, digest)
            self._has_checkpoint_base = True


def _check_worker_memory(setup: RunSetup, min_counts: Mapping[str, int]) -> None:
    copies_per_learner = 1 if setup.recipe.lora else 3  # the policy, its EMA and its gradient
    copy_count = min_counts[LEARNER_ROLE] * copies_per_learner + min_counts.get(ROLLOUT_ROLE, 0)
    model_bytes = setup.initial_policy.count_weight_bytes()
    check_memory(sum(min_counts.values()), copy_count * model_bytes)
