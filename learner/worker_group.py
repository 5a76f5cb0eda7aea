"""The driver's handle on all learner ranks."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Concatenate

import ray
from ray.exceptions import ObjectLostError, RayTaskError

from learner.checkpoint import Checkpoint, StateDictStream
from learner.deepspeed_engine import ADAM_STATE_KEYS
from learner.failures import CommunicationError, LearnerDiedError, is_communication_error
from learner.types import OLD_POLICY_NAME, LearnerSpec, MiniBatch, TrainerState
from learner.worker import LearnerWorker
from policy.source import PolicySource
from policy.tensor_files import Layout, split_into_chunks
from policy.weights import NumpyStateDict, load_arrays
from policy.weights_ref import WeightsRef
from voxrl.runtime.actor import ActorHandle, WorkerSpec
from voxrl.runtime.actor_slot import ActorSlot
from voxrl.runtime.errors import ACTOR_FAILURE_ERRORS, DataLostError, describe_failure
from voxrl.runtime.object_ref import ObjectRef, pass_by_reference
from voxrl.utils.errors import VoxrlError

_RESPONSE_TIMEOUT_SECONDS = 60
_HEALTH_TIMEOUT_SECONDS = 5


class LearnerWorkerGroup:
    """Data-parallel learners, one per slot. Methods raise `LearnerDiedError` if a rank fails."""

    def __init__(
        self, slots: Sequence[ActorSlot], spec: LearnerSpec, policy_ref: ObjectRef[PolicySource]
    ) -> None:
        self.slots, self.spec, self.policy_ref = slots, spec, policy_ref
        self.actors: list[ActorHandle[LearnerWorker]] = []  # by rank
        self.state = TrainerState()

    async def start_workers(self, checkpoint: Checkpoint | None = None) -> None:
        """Replace every rank, and restore `checkpoint` if there is one."""
        for slot in self.slots:
            slot.kill_actor()
        world_size, policy = len(self.slots), pass_by_reference(self.policy_ref)
        async with self._translate_actor_errors():
            self.actors = await asyncio.gather(
                *(
                    slot.start_actor(WorkerSpec(LearnerWorker, rank, world_size, self.spec, policy))
                    for rank, slot in enumerate(self.slots)
                )
            )
        state = checkpoint.manifest.progress if checkpoint else TrainerState()
        if checkpoint:
            state_names = (await self._call_all_ranks(LearnerWorker.list_state_names))[0]
            model_names = [name for name in state_names if name not in ADAM_STATE_KEYS]
            await self._restore_state_dicts(checkpoint, model_names)
        async with self._translate_actor_errors():
            init_method = await self.actors[0].call(LearnerWorker.get_init_method)
        await self._call_all_ranks(LearnerWorker.init_engine, init_method, state)
        if checkpoint:
            await self._restore_state_dicts(checkpoint, ADAM_STATE_KEYS)
        self.state = state

    async def train_step(self, mini_batches: Sequence[MiniBatch]) -> dict[str, float]:
        """Apply an optimizer update for each mini-batch, and return the step's metrics.

        Raise `DataLostError`, before any weight changes, if an input is lost.
        """
        all_shards = list(map(self._shard_batches, mini_batches))
        async with self._translate_actor_errors():
            try:
                await asyncio.gather(
                    *(
                        actor.call(
                            LearnerWorker.prefetch_batches, [row[rank] for row in all_shards]
                        )
                        for rank, actor in enumerate(self.actors)
                    )
                )
            except ObjectLostError as error:
                raise DataLostError from error
        result = (await self._call_all_ranks(LearnerWorker.train_step))[0]
        self.state = result.state
        return result.metrics

    async def is_consistent(self) -> bool:
        """Return whether every rank holds exactly `state`, so that it can be saved.

        After one rank has raised, the others may be blocked in a collective operation.
        """
        try:
            async with asyncio.timeout(_RESPONSE_TIMEOUT_SECONDS):
                states = await self._call_all_ranks(LearnerWorker.get_consistent_state)
        except TimeoutError:
            return False
        return all(state == self.state for state in states)

    async def validate_batches(self, batches: MiniBatch) -> dict[str, float]:
        """Return the EMA model's loss and metrics on `batches`."""
        async with self._translate_actor_errors():
            totals = await asyncio.gather(
                *(
                    actor.call(LearnerWorker.validate_batches, shard)
                    for actor, shard in zip(self.actors, self._shard_batches(batches), strict=True)
                )
            )
        return {name: sum(rank_totals[name] for rank_totals in totals) for name in totals[0]}

    async def publish_weights(self, staleness: int = 0) -> WeightsRef:
        """Put the old policy of `staleness` steps ago in the object store, for rollout workers."""
        async with self._translate_actor_errors():
            results = await asyncio.gather(
                *(
                    actor.call_split(LearnerWorker.publish_weights, staleness)
                    for actor in self.actors
                )
            )
        return WeightsRef(*results[0])

    async def stream_state_dicts(self) -> list[StateDictStream]:
        """Return the state dicts of a checkpoint. Consume them before the next `train_step`."""
        state_names = (await self._call_all_ranks(LearnerWorker.list_state_names))[0]
        layout = await self._get_state_layout()

        async def fetch_chunks(state_name: str) -> AsyncIterator[NumpyStateDict]:
            for names in split_into_chunks(layout):
                yield (
                    await self._call_all_ranks(LearnerWorker.get_state_chunk, state_name, names)
                )[0]

        return [StateDictStream(name, layout, fetch_chunks(name)) for name in state_names]

    async def _get_state_layout(self) -> Layout:
        return (await self._call_all_ranks(LearnerWorker.get_state_layout))[0]

    async def _restore_state_dicts(
        self, checkpoint: Checkpoint, state_names: Sequence[str]
    ) -> None:
        """Send one chunk at a time, so that no process holds a second copy of a state dict."""
        layout = await self._get_state_layout()
        for state_name in state_names:
            # The checkpoint lacks the earlier old policies if `staleness` has been raised.
            is_stored = state_name in checkpoint.manifest.sha256
            stored_name = state_name if is_stored else OLD_POLICY_NAME
            arrays = await asyncio.to_thread(checkpoint.open_state_dict, stored_name)
            for name, info in layout.items():
                if name not in arrays or arrays[name].shape != info.shape:
                    raise VoxrlError(
                        f"the checkpoint's {stored_name}.safetensors has no parameter {name} of "
                        f"shape {info.shape}. Restore `policy` and `lora`, or use a new --out."
                    )
            for names in split_into_chunks(arrays):
                chunk_ref = await asyncio.to_thread(_put_chunk, arrays, names)
                await self._call_all_ranks(
                    LearnerWorker.load_state_chunk, state_name, pass_by_reference(chunk_ref)
                )

    def _shard_batches(self, batches: MiniBatch) -> list[MiniBatch]:
        """Every rank must reduce a gradient, so one without a micro-batch gets one of weight 0."""
        world_size, padding = len(self.slots), [replace(batches[0], loss_weight=0)]
        return [batches[rank::world_size] or padding for rank in range(world_size)]

    async def _call_all_ranks[**Params, Result](
        self,
        method: Callable[Concatenate[LearnerWorker, Params], Result],
        *args: Params.args,
        **kwargs: Params.kwargs,
    ) -> list[Result]:
        async with self._translate_actor_errors():
            return await asyncio.gather(
                *(actor.call(method, *args, **kwargs) for actor in self.actors)
            )

    @asynccontextmanager
    async def _translate_actor_errors(self) -> AsyncIterator[None]:
        try:
            yield
        except (*ACTOR_FAILURE_ERRORS, ObjectLostError) as error:
            raise LearnerDiedError(describe_failure(error)) from error
        except RayTaskError as error:
            if not is_communication_error(error):
                raise
            # A rank may detect a dead peer before Ray does.
            error_class = LearnerDiedError if await self._has_dead_rank() else CommunicationError
            raise error_class(describe_failure(error)) from error

    async def _has_dead_rank(self) -> bool:
        """A rank that does not respond is blocked in a collective operation, and so is alive."""
        try:
            async with asyncio.timeout(_HEALTH_TIMEOUT_SECONDS):
                await asyncio.gather(*(actor.check_health() for actor in self.actors))
        except (*ACTOR_FAILURE_ERRORS, TimeoutError) as error:
            return not isinstance(error, TimeoutError)
        return False


def _put_chunk(arrays: NumpyStateDict, names: Sequence[str]) -> ObjectRef[NumpyStateDict]:
    return ray.put(load_arrays({name: arrays[name] for name in names}))
