"""DiffusionART: regression on one reward-improving direction per group, at the visited states."""

from functools import partial

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from learner.algorithms.base import (
    BatchedAlgorithm,
    Horizon,
    LossAndMetrics,
    LossTerm,
    RolloutBatch,
    SolverStates,
    Velocities,
)
from policy.base import FlowPolicy
from policy.trajectory import SDEStep, TrajectorySettings
from voxrl.utils.settings import Settings

_TRUST_REGION_NOISE_LEVEL = 0.8  # of the SDE whose KL divergence measures the drift (Appendix C.2)


class ARTSettings(Settings):
    """The DiffusionART loss."""

    kl: NonNegativeFloat = 0  # the weight of the KL penalty against the reference policy
    horizon: Horizon = 1  # as `nft.horizon`
    # δ of DiffusionART's Eq. 8: a state whose KL divergence from the old policy exceeds this is
    # masked, unless the update reduces it. Raise it if `clip_fraction` is near 0.5
    trust_region: PositiveFloat = 1e-5


def compute_reward_direction(batch: RolloutBatch) -> Tensor:
    """Return G of Eq. 5, as [1, frames, channels]: the covariance of the advantages and the final
    latents, with an RMS of 1 over the trained frames. It is 0 for a zero-variance group."""
    group, latents = batch.group, batch.group.latents
    advantages = (batch.advantages / batch.max_advantage).to(latents)[..., None]
    terms = advantages * (latents - latents.mean(0))
    if group.reward_gradients is not None:  # the covariance, for unit Gaussian latents
        terms = terms + batch.gradient_scale * group.reward_gradients
    covariance = terms.mean(0, keepdim=True)
    rms = group.select_trained_frames(covariance).square().mean().sqrt()
    return covariance / rms if rms > 0 else covariance


class ART(BatchedAlgorithm):
    """Eq. 6 with the weights of Eq. 8, on the velocity without guidance."""

    splits_groups, updates_per_step, uses_reward_gradients = True, 2, True

    def __init__(self, **options: object) -> None:
        self.settings = ARTSettings.model_validate(options)
        self.trajectory = TrajectorySettings(self.settings.horizon)

    def build_loss_term(self, policy: FlowPolicy, batch: RolloutBatch) -> LossTerm:
        """Return the term at the visited states. Its metrics are `kl`, and the fraction of the
        states that the trust region masks."""
        states = batch.get_visited_states(policy).select_clips(batch.clips)
        return LossTerm(states, partial(self._compute_term_loss, batch, states))

    def _compute_term_loss(
        self, batch: RolloutBatch, states: SolverStates, velocities: Velocities
    ) -> LossAndMetrics:
        velocity, old_velocity, reference_velocity = velocities
        direction = states.truncate(compute_reward_direction(batch))
        displacement = velocity - old_velocity
        with torch.no_grad():
            sde_step = SDEStep.from_timesteps(
                states.timesteps, states.next_timesteps, _TRUST_REGION_NOISE_LEVEL
            )
            drift = states.compute_clip_means(sde_step.compute_kl(velocity, old_velocity))
            is_outward = states.compute_clip_means(displacement * (direction - displacement)) > 0
            is_masked = (drift >= self.settings.trust_region) & is_outward
        weights = (1 - states.timesteps[..., None]) * ~is_masked[:, None, None]
        kl = states.compute_mean((velocity - reference_velocity).square())
        loss = states.compute_mean(weights * (displacement - direction).square())
        return loss + self.settings.kl * kl, {"kl": kl, "clip_fraction": is_masked.float().mean()}
