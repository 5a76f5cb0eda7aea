"""Negative-aware fine-tuning (NFT; VoxAudio Eq. 4) at the sampler's timesteps (Eq. 5)."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from learner.algorithms.base import (
    BatchedAlgorithm,
    Horizon,
    LossAndMetrics,
    LossTerm,
    PolicyModels,
    RolloutBatch,
    SolverStates,
    Velocities,
)
from policy.base import FlowPolicy
from policy.ema import update_ema
from voxrl.utils.settings import Probability, Settings


class NFTSettings(Settings):
    """The NFT loss, and the update of the old policy (`anchor`)."""

    beta: PositiveFloat = 0.5  # β of Eq. 4, which mixes the trained and the old policy
    kl: NonNegativeFloat = 0.01  # the weight of the KL penalty against the reference policy
    anchor_ramp: NonNegativeFloat = 0.001  # the old policy's EMA decay is this times the step
    anchor_ceiling: Probability = 0.5  # the maximum EMA decay of the old policy
    shared_noise: bool = True  # use one timestep and one noise sample for all clips of a group
    # regress the velocity, as VoxAudio does, or the clean data, as DiffusionNFT does
    error: Literal["velocity", "data"] = "velocity"
    # train only until the last frame has taken this fraction of its solver steps, since the early
    # steps determine the words
    horizon: Horizon = 1


def compute_nft_loss(
    velocity: Tensor,
    old_velocity: Tensor,
    target: Tensor,
    optimality: Tensor,
    beta: float,
    loss_function: Callable[[Tensor], Tensor] = torch.square,
) -> Tensor:
    """Return Eq. 4 elementwise. All tensors broadcast to [clips, frames, dimensions]."""
    delta = beta * (velocity - old_velocity)
    positive_loss = loss_function(old_velocity + delta - target)
    negative_loss = loss_function(old_velocity - delta - target)
    return (optimality * positive_loss + (1 - optimality) * negative_loss) / beta


def compute_x0_loss(states: SolverStates, residual: Tensor) -> Tensor:
    """Return DiffusionNFT's loss for a [clips, frames, dimensions] velocity residual: the squared
    error of the implied clean data, divided by its mean absolute value."""
    residual = residual * (1 - states.timesteps)[..., None]
    scale = states.compute_clip_means(residual.detach().abs()).clamp(min=1e-5)
    return 5 * residual.square() / scale[:, None, None]


class NFT(BatchedAlgorithm):
    """The NFT loss with a KL penalty. The old policy is a moving average of the trained model."""

    uses_reward_gradients = True

    def __init__(self, **options: object) -> None:
        self.settings = NFTSettings.model_validate(options)

    def build_loss_term(self, policy: FlowPolicy, batch: RolloutBatch) -> LossTerm:
        """Return the term at the noised final latents. Its metric is `kl`."""
        settings = self.settings
        states, target = batch.noise_latents(policy, settings.horizon, settings.shared_noise)
        return LossTerm(states, partial(self._compute_term_loss, batch, states, target))

    def _compute_term_loss(
        self, batch: RolloutBatch, states: SolverStates, target: Tensor, velocities: Velocities
    ) -> LossAndMetrics:
        settings, (velocity, old_velocity, reference_velocity) = self.settings, velocities
        optimality = 0.5 + 0.5 * batch.advantages / batch.max_advantage  # r of Eq. 4
        losses = compute_nft_loss(
            velocity,
            old_velocity,
            target,
            states.truncate(optimality.float())[..., None],
            settings.beta,
            partial(compute_x0_loss, states) if settings.error == "data" else torch.square,
        )
        if batch.group.reward_gradients is not None:
            # The expected effect of r, without the variance of an estimate from a few clips.
            gradients = batch.gradient_scale * states.truncate(batch.group.reward_gradients)
            losses = losses - 2 * gradients * (velocity - old_velocity)
        kl = states.compute_mean((velocity - reference_velocity).square())
        return states.compute_mean(losses) + settings.kl * kl, {"kl": kl}

    def on_step_end(self, models: PolicyModels, step: int) -> None:
        """Move the old policy towards the trained model."""
        decay = min(self.settings.anchor_ramp * step, self.settings.anchor_ceiling)
        update_ema(models.old_policy, models.model, decay)
