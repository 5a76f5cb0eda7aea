"""The interface of an RL algorithm: its models, its inputs and its loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple, Self

import torch
from pydantic import Field
from torch import Tensor, nn

from policy.base import Condition, FlowPolicy, VelocityInputs
from policy.ema import update_ema
from policy.policy import RolloutGroup
from policy.trajectory import Stratum, TrajectorySettings, Transition, sample_solver_steps
from voxrl.utils.errors import VoxrlError

Horizon = Annotated[float, Field(gt=0, le=1)]
type LossAndMetrics = tuple[Tensor, dict[str, Tensor]]  # all are scalars


@dataclass(frozen=True)
class PolicyModels:
    """The networks on a learner. Checkpoints hold `model` and `old_policy`."""

    policy: FlowPolicy
    model: nn.Module  # the only one with gradients
    old_policy: nn.Module  # constant during a step
    reference: nn.Module  # the initial policy

    def predict_velocities(
        self, networks: Iterable[nn.Module], states: SolverStates, guidance_scale: float = 1
    ) -> list[Tensor]:
        """Return the [clips, frames, channels] velocity of each of `networks` at `states`."""
        inputs = (states.latents, states.timesteps, states.condition, guidance_scale)
        return [self.policy.compute_velocity(network, *inputs) for network in networks]


@dataclass(frozen=True)
class SolverStates:
    """The inputs of the network for one solver step of each clip, on the learner's device.

    For a causal policy, the frames after the last one that a step updates are omitted.
    """

    latents: Tensor  # [clips, frames, channels]
    timesteps: Tensor  # [clips, frames]
    next_timesteps: Tensor  # [clips, frames]
    loss_mask: Tensor  # [clips, frames]: true for the trained frames that the step updates
    condition: Condition

    @classmethod
    def from_steps(
        cls, policy: FlowPolicy, group: RolloutGroup, latents: Tensor, steps: Tensor
    ) -> Self:
        """Pair [clips, frames, channels] `latents` with [clips] rows of the group's schedule."""
        encoded = group.encoded_prompt
        schedule = policy.get_schedule(encoded)
        timesteps, next_timesteps = schedule[steps], schedule[steps + 1]
        is_updated = next_timesteps > timesteps
        frame_count = int(is_updated.any(0).nonzero().max()) + 1 if policy.is_causal else None
        loss_mask = is_updated if encoded.loss_mask is None else is_updated & encoded.loss_mask
        latents, timesteps, next_timesteps, loss_mask = (
            tensor[:, :frame_count].to(policy.device)
            for tensor in (latents, timesteps, next_timesteps, loss_mask)
        )
        condition = encoded.expand_condition(len(latents), policy.device)
        return cls(latents, timesteps, next_timesteps, loss_mask, condition)

    def truncate(self, tensor: Tensor) -> Tensor:
        """Return the frames of [clips, frames, ...] `tensor` that `latents` has, on its device."""
        return tensor[:, : self.latents.shape[1]].to(
            self.latents.device, non_blocking=tensor.is_cpu
        )

    def select_clips(self, clips: slice) -> Self:
        """Return the states of `clips` alone."""
        condition = {
            name: value[clips] if isinstance(value, Tensor) else value
            for name, value in self.condition.items()
        }
        return replace(
            self,
            latents=self.latents[clips],
            timesteps=self.timesteps[clips],
            next_timesteps=self.next_timesteps[clips],
            loss_mask=self.loss_mask[clips],
            condition=condition,
        )

    def compute_clip_means(self, values: Tensor) -> Tensor:
        """Average [clips, frames, channels] `values` under `loss_mask`, giving [clips]."""
        return (values.mean(-1) * self.loss_mask).sum(1) / self.loss_mask.sum(1).clamp(min=1)

    def compute_mean(self, values: Tensor) -> Tensor:
        """Average [clips, frames, channels] `values` under `loss_mask`, then over the clips."""
        return self.compute_clip_means(values).mean()


@dataclass(frozen=True)
class RolloutBatch:
    """The input of one loss term: a scored group, at one of its training timesteps.

    Its tensors are on the CPU. `SolverStates.truncate` moves one to the learner's device.
    """

    group: RolloutGroup  # the encoded prompt, final latents, trajectory and weight version
    # [clips, frames], float64, in standard deviations. They vary over the frames only with
    # segment-level rewards.
    advantages: Tensor
    max_advantage: float  # the threshold at which `advantages` are clipped
    seed: int  # for all random numbers of this loss term
    stratum: Stratum = Stratum(0, 1)  # noqa: RUF009 (immutable)
    clips: slice = slice(None)
    # converts `group.reward_gradients` to gradients of `advantages / max_advantage`
    gradient_scale: float = 1

    def get_transition(self) -> Transition:
        """Return the recorded solver step of `stratum`."""
        if not self.group.trajectory:
            raise VoxrlError(
                "the algorithm reads a solver step, but the rollouts recorded none. Set its "
                "attribute `trajectory` to a policy.trajectory.TrajectorySettings."
            )
        return self.group.trajectory[self.stratum.position]

    def get_visited_states(self, policy: FlowPolicy) -> SolverStates:
        """Return the states of all clips before `get_transition`."""
        transition = self.get_transition()
        steps = torch.full((len(transition.latents),), transition.step)
        return SolverStates.from_steps(policy, self.group, transition.latents, steps)

    def noise_latents(
        self, policy: FlowPolicy, horizon: float = 1, shares_noise: bool = True
    ) -> tuple[SolverStates, Tensor]:
        """Noise the final latents to a random step of `stratum`, which is at most at `horizon`.

        Return the states, and the [clips, frames, channels] flow-matching target. If
        `shares_noise`, all clips get the same step and the same noise.
        """
        rng, data = torch.Generator().manual_seed(self.seed), self.group.latents
        schedule = policy.get_schedule(self.group.encoded_prompt)
        sample_count = 1 if shares_noise else len(data)
        steps = sample_solver_steps(schedule, horizon, self.stratum, sample_count, rng)
        states = SolverStates.from_steps(policy, self.group, data, steps.expand(len(data)))
        noise = torch.randn(sample_count, *data.shape[1:], generator=rng)
        noise = states.truncate(noise.expand_as(data))
        latents = torch.lerp(noise, states.latents, states.timesteps[..., None])
        return replace(states, latents=latents), states.latents - noise


class Algorithm(ABC):
    """An RL algorithm. A subclass implements `compute_loss`.

    The driver and each learner construct their own instance. An instance must keep no state that
    changes in training, because checkpoints do not include it.
    """

    # If set, rollouts record one solver step for each training timestep, in `group.trajectory`.
    trajectory: TrajectorySettings | None = None
    # Whether every optimizer update of a step gets all groups, and trains on `batch.clips` of each.
    # Otherwise the updates get different loss terms, with all of their clips.
    splits_groups: bool = False
    updates_per_step: int = 1  # the default of the setting with this name
    uses_reward_gradients: bool = False  # whether the loss reads `group.reward_gradients`

    @abstractmethod
    def compute_loss(self, models: PolicyModels, batch: RolloutBatch) -> LossAndMetrics:
        """Return the loss, and metrics for `metrics.jsonl` that have the same keys in each call."""

    def on_step_end(self, models: PolicyModels, step: int) -> None:
        """Update the old policy after the updates of `step`. By default, copy the trained model."""
        update_ema(models.old_policy, models.model, decay=0)

    def get_rollout_model(self, models: PolicyModels) -> nn.Module:
        """Return the one of `models` whose weights sample the rollouts."""
        return models.old_policy


class Velocities(NamedTuple):
    """The [clips, frames, channels] predictions of the three networks of `PolicyModels`."""

    model: Tensor
    old_policy: Tensor
    reference: Tensor


class LossTerm(NamedTuple):
    """The inputs of the networks, and the function from their predictions to the loss."""

    states: SolverStates
    compute_loss: Callable[[Velocities], LossAndMetrics]


class BatchedAlgorithm(Algorithm):
    """An algorithm whose loss needs one prediction of each network, so that the learner can
    compute several loss terms in one forward pass. A subclass implements `build_loss_term`."""

    is_guided: bool = False  # whether the velocities include classifier-free guidance

    @abstractmethod
    def build_loss_term(self, policy: FlowPolicy, batch: RolloutBatch) -> LossTerm:
        """Return the loss term of `batch`, without running a network."""

    def compute_loss(self, models: PolicyModels, batch: RolloutBatch) -> LossAndMetrics:
        """Return the loss and metrics of one term."""
        return self.compute_losses(models, [self.build_loss_term(models.policy, batch)])[0]

    def compute_losses(
        self, models: PolicyModels, terms: Sequence[LossTerm]
    ) -> list[LossAndMetrics]:
        """Return the loss and metrics of each of `terms`."""
        inputs = [
            VelocityInputs(states.latents, states.timesteps, states.condition)
            for states, _ in terms
        ]
        guidance_scale = models.policy.guidance_scale if self.is_guided else 1
        predictions = (
            models.policy.predict_velocities(network, inputs, guidance_scale)
            for network in (models.model, models.old_policy, models.reference)
        )
        return [
            term.compute_loss(Velocities(*velocities))
            for term, *velocities in zip(terms, *predictions, strict=True)
        ]
