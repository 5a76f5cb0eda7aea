"""The `learner`, `optimizer` and `lora` sections of a recipe, and the learning rate schedule."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    model_validator,
)

from voxrl.runtime.resources import WorkerSettings
from voxrl.utils.settings import Probability, Settings

Momentum = Annotated[float, Field(ge=0, lt=1)]


class LearnerSettings(WorkerSettings):
    """The data-parallel learner ranks."""

    # DeepSpeed's ZeRO stage: 1 shards the optimizer state, and 2 also the reduced gradients
    zero_stage: Literal[1, 2] = 1
    activation_checkpointing: bool = False  # gradient checkpointing: less memory, more compute
    # in `train`, the latent frames of one forward pass, over all its groups and timesteps; by
    # default the policy's `get_frame_budget`. 0 runs one group at one timestep
    frames_per_batch: NonNegativeInt | None = None

    @model_validator(mode="after")
    def _validate_fixed_worker_count(self) -> Self:
        if self.workers and self.workers[0] != self.workers[1]:
            raise ValueError("learner.workers must be one number, not a range")
        return self


@dataclass(frozen=True)
class DecaySchedule:
    """The steps over which the learning rate decays: after `restart_step`, up to `steps`."""

    steps: int
    restart_step: int = 0

    def resume(self, step: int, steps: int) -> DecaySchedule:
        """Return the schedule from `step` on. Raising `steps` restarts the decay (a warm restart),
        because the remainder of a longer cosine can be close to zero."""
        return DecaySchedule(steps, step if steps > self.steps else self.restart_step)


class OptimizerSettings(Settings):
    """AdamW or Muon, the learning rate schedule, and the EMA of the weights."""

    # Muon for hidden weight matrices and AdamW for the rest, at one learning rate. `all` also uses
    # Muon for the AdaLN and output layers
    muon: bool | Literal["all"] = False
    learning_rate: PositiveFloat = 1e-5
    warmup_steps: NonNegativeInt = 0  # steps of linear learning rate warmup
    decay: Literal["none", "cosine"] = "none"  # learning rate decay, to zero at `steps`
    # AdamW's moment decay rates; the first is also Muon's momentum
    betas: tuple[Momentum, Momentum] = (0.9, 0.95)
    weight_decay: NonNegativeFloat = 0
    max_gradient_norm: PositiveFloat = 1  # the gradient clipping threshold
    # decay of the exponential moving average (EMA) of the weights, which is the run's result
    ema: Probability = 0.9

    def get_learning_rate(self, step: int, schedule: DecaySchedule) -> float:
        """Return the learning rate of `step`, which counts from 1."""
        if step <= self.warmup_steps:
            return self.learning_rate * step / self.warmup_steps
        decay_start = max(self.warmup_steps, schedule.restart_step)
        progress = max(step - 1 - decay_start, 0) / (schedule.steps - decay_start)
        return self.learning_rate * (
            (1 + math.cos(math.pi * progress)) / 2 if self.decay == "cosine" else 1
        )
