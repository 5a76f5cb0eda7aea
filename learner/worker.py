"""One learner rank."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from statistics import fmean
from typing import Any

import numpy as np
import ray
import torch
from torch import nn

from learner.deepspeed_engine import ADAM_STATE_KEYS, DeepSpeedEngine, PeerFailedError
from learner.distributed import create_init_method, init_process_group
from learner.rl_objective import RLObjective, RolloutInputs
from learner.types import (
    OLD_POLICY_NAME,
    LearnerSpec,
    MicroBatch,
    MiniBatch,
    StepResult,
    TrainerState,
)
from policy.ema import create_frozen_copy, get_ema_decay, update_ema
from policy.source import PolicySource
from policy.tensor_files import Layout, TensorInfo
from policy.weights import (
    NumpyStateDict,
    WeightVersion,
    compute_checksum,
    load_parameters,
    to_numpy_views,
)
from voxrl.utils.errors import VoxrlError


class LearnerWorker:
    """Holds the policy, its EMA and the objective's models. Only rank 0 returns weights: the other
    ranks return an empty state dict."""

    def __init__(self, rank: int, world_size: int, spec: LearnerSpec, source: PolicySource) -> None:
        self.rank, self.world_size, self.spec = rank, world_size, spec
        self.policy, self.model = source.create_policy(), source.build_model()
        if spec.lora:
            self.policy.add_lora_adapters(self.model, spec.lora)
        # In eval mode, since with dropout the policy would differ from its own frozen copies.
        self.model.to(self.policy.device).eval()
        self.trainable_names = [
            name for name, parameter in self.model.named_parameters() if parameter.requires_grad
        ]
        if not self.trainable_names:
            raise VoxrlError("the policy's build_model returned no parameter with requires_grad.")
        self.objective = spec.objective_factory(self.policy, self.model)
        budget = spec.frames_per_batch
        self.frame_budget = self.policy.get_frame_budget() if budget is None else budget
        self.ema = create_frozen_copy(self.model)
        if spec.gradient_checkpointing:
            _enable_gradient_checkpointing(self.model)
        self.models = {"policy": self.model, "ema": self.ema, **self.objective.auxiliary_models}
        # Rollouts that run ahead are sampled with earlier weights, which a resume needs too.
        self.stale_models = [create_frozen_copy(self.model) for _ in range(spec.staleness)]
        for age, stale_model in enumerate(self.stale_models, 1):
            self.models[f"{OLD_POLICY_NAME}-{age}"] = stale_model
        self.state = TrainerState()
        self.published_versions: set[WeightVersion] = set()
        self.pending_batches: list[MiniBatch] = []
        self.optimizer_call_count = 0  # the engine's count at the end of the last complete step
        self._engine: DeepSpeedEngine | None = None

    @property
    def memory_hint(self) -> str:
        """The settings that lower this worker's use of GPU memory."""
        setting = "micro_batch_size"
        if isinstance(self.objective, RLObjective):
            setting = "rollout.group_size"
            if self.frame_budget:
                setting = f"learner.frames_per_batch from {self.frame_budget}"
        return f"Lower {setting}, or set learner.activation_checkpointing=true."

    @property
    def engine(self) -> DeepSpeedEngine:
        """The engine, which exists once `init_engine` has returned."""
        assert self._engine
        return self._engine

    def get_init_method(self) -> str:
        """Return the URL at which all ranks form their process group, if this is rank 0."""
        return create_init_method()

    def init_engine(self, init_method: str, state: TrainerState) -> None:
        """Join the process group, and create the optimizer for training from `state` on."""
        init_process_group(self.rank, self.world_size, init_method)
        self._engine = DeepSpeedEngine(self.policy, self.model, self.objective, self.spec)
        self.engine.set_update_count(state.updates)
        self.state = state

    def load_state_chunk(self, state_name: str, chunk: NumpyStateDict) -> None:
        """Restore a result of `get_state_chunk`.

        Load the models before `init_engine`, which copies the policy to ZeRO's master weights, and
        the optimizer states after it.
        """
        if state_name in ADAM_STATE_KEYS:
            self.engine.load_optimizer_state(state_name, chunk)
        else:
            load_parameters(self.models[state_name], chunk)

    def prefetch_batches(self, mini_batches: Sequence[MiniBatch]) -> None:
        """Fetch the next step's inputs, so that a lost object fails before any rank trains."""
        fetch_group = partial(self._fetch_group, cache(ray.get))  # each group has several terms
        self.pending_batches = [list(map(fetch_group, batches)) for batches in mini_batches]

    def train_step(self) -> StepResult:
        """Apply an optimizer update for each prefetched mini-batch. Metrics are their means."""
        step, update_count = self.state.step + 1, self.state.updates
        learning_rate = self.spec.optimizer.get_learning_rate(step, self.spec.schedule)
        rollout_models, update_metrics = self._list_rollout_models(), []
        if self.stale_models and rollout_models[0] is self.model:
            rollout_models[0] = create_frozen_copy(self.model)
        for batches in self.pending_batches:
            try:
                metrics = self.engine.run_optimizer_step(
                    self._merge_batches(batches), learning_rate
                )
            except PeerFailedError:  # the driver receives that rank's exception
                return StepResult(self.state, {})
            if metrics:
                update_count += 1
                decay = get_ema_decay(update_count, self.spec.optimizer.ema)
                update_ema(self.ema, self.model, decay)
                update_metrics.append(metrics)
        for older_model, newer_model in itertools.pairwise(reversed(rollout_models)):
            update_ema(older_model, newer_model, decay=0)  # a copy
        names = update_metrics[0] if update_metrics else ()
        step_metrics = {
            **{name: fmean(metrics[name] for metrics in update_metrics) for name in names},
            **self.objective.on_step_end(self.model, step),
            "learning_rate": learning_rate,
            "skipped_updates": len(self.pending_batches) - len(update_metrics),
        }
        self.state, self.pending_batches = TrainerState(step, update_count), []
        self.optimizer_call_count = self.engine.optimizer_call_count
        min_step = step - self.spec.staleness
        self.published_versions = {
            version for version in self.published_versions if version.step >= min_step
        }
        return StepResult(self.state, step_metrics)

    def get_consistent_state(self) -> TrainerState | None:
        """Return the state, or None if a step failed after it began to change the weights."""
        is_consistent = self.optimizer_call_count == self.engine.optimizer_call_count
        return self.state if is_consistent else None

    @torch.no_grad()
    def validate_batches(self, batches: MiniBatch) -> dict[str, float]:
        """Return this rank's weighted sum of the EMA model's loss and metrics."""
        totals: dict[str, float] = defaultdict(float)
        for batch in batches:
            loss, metrics = self.objective.compute_loss(self.ema, batch.inputs)
            for name, value in {"loss": loss, **metrics}.items():
                totals[name] += batch.loss_weight * value.item()
        return totals

    def publish_weights(self, staleness: int) -> tuple[WeightVersion, NumpyStateDict]:
        """Return the rollout model of `staleness` steps ago, and accept rollouts of its version."""
        weights = _get_weights(self._list_rollout_models()[staleness], self.trainable_names)
        version = WeightVersion(max(0, self.state.step - staleness), compute_checksum(weights))
        self.published_versions.add(version)
        return version, {} if self.rank else weights

    def list_state_names(self) -> list[str]:
        """Return the names of the state dicts that form a checkpoint."""
        return [*self.models, *ADAM_STATE_KEYS]

    def get_state_layout(self) -> Layout:
        """Describe the trainable parameters (with LoRA, the adapters) of every state dict."""
        return {
            name: TensorInfo(np.dtype(np.float32), tuple(self.model.get_parameter(name).shape))
            for name in sorted(self.trainable_names)
        }

    def get_state_chunk(self, state_name: str, names: Sequence[str]) -> NumpyStateDict:
        """Return the parameters `names` of a model, or their optimizer state, which all ranks
        gather."""
        if state_name in ADAM_STATE_KEYS:
            optimizer_state = self.engine.gather_optimizer_state(state_name, names)
            return {} if self.rank else optimizer_state
        return {} if self.rank else _get_weights(self.models[state_name], names)

    def _merge_batches(self, batches: MiniBatch) -> Iterator[MicroBatch[Any]]:
        """A generator, so that an exception occurs where the engine reports it to all ranks."""
        if isinstance(self.objective, RLObjective):
            batches = self.objective.merge_batches(batches, self.frame_budget)
        yield from batches

    def _list_rollout_models(self) -> list[nn.Module]:
        """Return the networks that sample rollouts, indexed by staleness. Pretraining has none."""
        if not isinstance(self.objective, RLObjective):
            return []
        return [self.objective.get_rollout_model(), *self.stale_models]

    def _fetch_group(
        self, fetch_object: Callable[[Any], Any], batch: MicroBatch[Any]
    ) -> MicroBatch[Any]:
        if not isinstance(batch.inputs, RolloutInputs):
            return batch
        group = fetch_object(batch.inputs.group)
        if group.version not in self.published_versions:
            raise VoxrlError(
                f"learner {self.rank} rejected rollouts from {group.version}, which is not a "
                "current version of the old policy. Run the same command again to resume."
            )
        return replace(batch, inputs=replace(batch.inputs, group=group))


def _get_weights(model: nn.Module, names: Sequence[str]) -> NumpyStateDict:
    return to_numpy_views({name: model.get_parameter(name) for name in names})


def _enable_gradient_checkpointing(model: Any) -> None:
    if not hasattr(model, "enable_gradient_checkpointing"):
        raise VoxrlError(
            f"{type(model).__name__} has no method enable_gradient_checkpointing. Add one, or set "
            "learner.activation_checkpointing=false."
        )
    model.enable_gradient_checkpointing()
