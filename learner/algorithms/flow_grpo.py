"""Flow-GRPO: a clipped policy gradient on the Gaussian transitions of a few SDE steps."""

from functools import partial
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat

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


class FlowGRPOSettings(Settings):
    """The Flow-GRPO loss, and the SDE steps of its rollouts."""

    kl: NonNegativeFloat = 0  # the weight of the KL penalty against the reference policy
    horizon: Horizon = 0.3  # as `nft.horizon`; the `snapshots` SDE steps are within it
    noise_level: Annotated[float, Field(gt=0, le=1)] = 0.7  # scales the noise of an SDE step
    # ε of the clipped objective. The log-probabilities are means over a frame's channels
    clip_range: PositiveFloat = 0.2
    # start all clips of a group from one noise sample, so that only the SDE noise differs
    shared_noise: bool = True


class FlowGRPO(BatchedAlgorithm):
    """The PPO objective with a ratio for each frame, on the guided velocity."""

    is_guided = True

    def __init__(self, **options: object) -> None:
        self.settings = settings = FlowGRPOSettings.model_validate(options)
        self.trajectory = TrajectorySettings(
            settings.horizon, settings.noise_level, settings.shared_noise
        )

    def build_loss_term(self, policy: FlowPolicy, batch: RolloutBatch) -> LossTerm:
        """Return the term of one SDE step. Its metrics are `kl`, the mean `ratio`, and the
        fraction of clipped frames."""
        states = batch.get_visited_states(policy)
        return LossTerm(states, partial(self._compute_term_loss, batch, states))

    def _compute_term_loss(
        self, batch: RolloutBatch, states: SolverStates, velocities: Velocities
    ) -> LossAndMetrics:
        settings, (velocity, old_velocity, reference_velocity) = self.settings, velocities
        sde_step = SDEStep.from_timesteps(
            states.timesteps, states.next_timesteps, settings.noise_level
        )
        next_latents = states.truncate(batch.get_transition().next_latents)
        noise, old_noise = (
            sde_step.standardize(next_latents - sde_step.compute_mean(states.latents, value))
            for value in (velocity, old_velocity)
        )
        # The old log-probabilities are recomputed, so that the ratio is exactly 1 on the first
        # update, whatever the rounding errors of the sampler.
        ratio = ((old_noise.square() - noise.square()) / 2).mean(-1, keepdim=True).exp()
        advantages = states.truncate(batch.advantages.float())[..., None]
        unclipped = advantages * ratio
        clipped = advantages * ratio.clamp(1 - settings.clip_range, 1 + settings.clip_range)
        kl = states.compute_mean(sde_step.compute_kl(velocity, reference_velocity))
        loss = settings.kl * kl - states.compute_mean(torch.minimum(unclipped, clipped))
        return loss, {
            "kl": kl,
            "ratio": 1 + states.compute_mean(ratio - 1),
            "clip_fraction": states.compute_mean((clipped < unclipped).float()),
        }
