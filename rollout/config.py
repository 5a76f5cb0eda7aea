"""The `rollout` section of a recipe."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from voxrl.runtime.resources import WorkerSettings


class RolloutWorkerSettings(WorkerSettings):
    """The rollout workers, in training and in evaluation."""

    # the most prompts of similar duration that are sampled in one batch. null is 1 on a CPU, and
    # on a GPU as many as the policy's `get_frame_budget` allows
    prompts_per_batch: PositiveInt | None = None
    timeout: PositiveFloat = 3600  # timeout in seconds for one batch


class RolloutSettings(RolloutWorkerSettings):
    """The rollouts of training."""

    prompts_per_step: PositiveInt = 8  # groups per step
    group_size: Annotated[int, Field(ge=2)] = 6  # K, the clips per prompt
    # steps by which rollouts may run ahead of the learners (off-policy lag); 0 is synchronous
    staleness: Annotated[int, Field(ge=0, le=8)] = 0
