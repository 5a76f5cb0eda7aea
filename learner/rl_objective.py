"""The learner's objective in RL: runs an `Algorithm` on the inputs that the driver sends."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from clips.types import REWARD_BINS_PER_SECOND
from learner.algorithms.base import (
    Algorithm,
    BatchedAlgorithm,
    LossAndMetrics,
    LossTerm,
    PolicyModels,
    RolloutBatch,
)
from learner.algorithms.registry import AlgorithmSpec
from learner.types import OLD_POLICY_NAME, MicroBatch, MiniBatch
from policy.base import FlowPolicy
from policy.ema import compute_relative_distance, create_frozen_copy
from policy.policy import RolloutGroup
from policy.trajectory import Stratum
from voxrl.utils.errors import VoxrlError

_RESERVED_METRIC_NAMES = {
    *("step", "loss", "gradient_norm", "learning_rate", "skipped_updates", "diversity", "drift")
}


@dataclass(frozen=True)
class RolloutInputs:
    """A `RolloutBatch` as the driver builds it. The driver passes `group` by reference, and a
    learner fetches it and verifies its weight version."""

    group: RolloutGroup
    advantages: ArrayLike  # [clips] or [clips, time bins]
    max_advantage: float
    seed: int
    stratum: Stratum = Stratum(0, 1)  # noqa: RUF009 (immutable)
    clips: slice = slice(None)
    gradient_scale: float = 1

    def build_batch(self) -> RolloutBatch:
        """Return the batch, with the advantages of each frame."""
        fields: dict[str, Any] = vars(self) | {"advantages": self._resample_advantages()}
        return RolloutBatch(**fields)

    def _resample_advantages(self) -> Tensor:
        """Return [clips, frames] advantages. The last time bin extends to the end of the clip."""
        by_bin = torch.tensor(self.advantages, dtype=torch.float64)
        by_bin = by_bin.reshape(len(self.group.latents), -1)
        bin_indices = (self.group.encoded_prompt.get_frame_times() * REWARD_BINS_PER_SECOND).long()
        return by_bin[:, bin_indices.clamp(0, by_bin.shape[1] - 1)]


class _WeightedTerm(NamedTuple):
    term: LossTerm
    group: RolloutGroup
    loss_weight: float


class RLObjective:
    """Holds the old policy and the reference policy of an algorithm."""

    def __init__(self, algorithm: Algorithm, policy: FlowPolicy, model: nn.Module) -> None:
        self.algorithm = algorithm
        self.models = PolicyModels(
            policy, model, create_frozen_copy(model), reference=create_frozen_copy(model)
        )
        self.auxiliary_models = {OLD_POLICY_NAME: self.models.old_policy}

    @staticmethod
    def from_spec(spec: AlgorithmSpec, policy: FlowPolicy, model: nn.Module) -> RLObjective:
        """Load the algorithm in this process."""
        return RLObjective(spec.load(), policy, model)

    def merge_batches(self, batches: MiniBatch, frame_budget: int) -> MiniBatch:
        """Combine micro-batches of similar length into ones of up to `frame_budget` padded frames.

        Return them unchanged if the algorithm has its own `compute_loss`.
        """
        algorithm = self.algorithm
        is_batched = type(algorithm).compute_loss is BatchedAlgorithm.compute_loss
        if not (frame_budget and is_batched and isinstance(algorithm, BatchedAlgorithm)):
            return batches
        terms = [
            _WeightedTerm(
                algorithm.build_loss_term(self.models.policy, batch.inputs.build_batch()),
                batch.inputs.group,
                batch.loss_weight,
            )
            for batch in batches
        ]
        return [MicroBatch(bucket, 1) for bucket in _bucket_by_length(terms, frame_budget)]

    def compute_loss(
        self, _model: nn.Module, inputs: RolloutInputs | list[_WeightedTerm]
    ) -> LossAndMetrics:
        """Return the algorithm's loss and metrics, and the `diversity` of the group.

        For the inputs of a merged micro-batch, return their weighted sums.
        """
        if isinstance(inputs, RolloutInputs):
            result = self.algorithm.compute_loss(self.models, inputs.build_batch())
            return _add_diversity(result, inputs.group)
        assert isinstance(self.algorithm, BatchedAlgorithm)
        terms, groups, loss_weights = zip(*inputs, strict=True)
        results = self.algorithm.compute_losses(self.models, terms)
        losses, metrics = zip(*map(_add_diversity, results, groups, strict=True), strict=True)
        weights = losses[0].new_tensor(loss_weights)

        def compute_weighted_sum(values: Sequence[Tensor]) -> Tensor:
            return (torch.stack(list(values)) * weights).sum()

        return compute_weighted_sum(losses), {
            name: compute_weighted_sum([row[name] for row in metrics]) for name in metrics[0]
        }

    def on_step_end(self, model: nn.Module, step: int) -> dict[str, float]:
        """Let the algorithm update the old policy, and return `drift` from the reference policy."""
        self.algorithm.on_step_end(self.models, step)
        return {"drift": compute_relative_distance(model, self.models.reference)}

    def get_rollout_model(self) -> nn.Module:
        """Return the network whose weights sample the rollouts."""
        return self.algorithm.get_rollout_model(self.models)


def _bucket_by_length(
    terms: Sequence[_WeightedTerm], frame_budget: int
) -> list[list[_WeightedTerm]]:
    buckets: list[list[_WeightedTerm]] = []
    free_clip_count = 0
    for item in sorted(terms, key=lambda item: -item.term.states.latents.shape[1]):
        clip_count, frame_count, _ = item.term.states.latents.shape
        if clip_count > free_clip_count:
            buckets.append([])
            free_clip_count = frame_budget // frame_count
        buckets[-1].append(item)
        free_clip_count -= clip_count
    return buckets


def _add_diversity(result: Any, group: RolloutGroup) -> LossAndMetrics:
    loss, metrics = _validate_loss_and_metrics(result)
    diversity = group.select_trained_frames(group.latents).var(0).mean().sqrt()
    return loss, metrics | {"diversity": diversity.to(loss.device, non_blocking=True)}


def _validate_loss_and_metrics(result: Any) -> LossAndMetrics:
    """Check the return value of a user's `compute_loss`. Convert its metrics to tensors."""
    match result:
        case (Tensor(ndim=0, requires_grad=True) as loss, dict() as values):
            metrics = {
                name: torch.as_tensor(value, device=loss.device) for name, value in values.items()
            }
        case _:
            raise VoxrlError(
                "the algorithm's compute_loss must return (loss, metrics): a scalar tensor with a "
                "gradient for models.model, and a dict of scalars, which may be empty."
            )
    for name, value in metrics.items():
        if value.ndim or name in _RESERVED_METRIC_NAMES:
            fix = "Return its mean." if value.ndim else "Rename it, since voxrl logs that name."
            raise VoxrlError(f"the algorithm's metric {name!r} cannot be logged. {fix}")
    return loss, metrics
