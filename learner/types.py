"""The data that the driver and the learners exchange, and the interface of a training objective."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from learner.config import DecaySchedule, OptimizerSettings
from policy.base import FlowPolicy
from policy.config import LoraSettings

OLD_POLICY_NAME = "anchor"  # its key in `auxiliary_models`, and its file name in checkpoints


class Objective[Inputs](Protocol):
    """A loss function, and any auxiliary models that it needs."""

    auxiliary_models: dict[str, nn.Module]  # those that training changes, for checkpoints

    def compute_loss(self, model: Any, inputs: Inputs, /) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the scalar loss of one micro-batch, and scalar metrics."""

    def on_step_end(self, model: Any, step: int) -> dict[str, float]:
        """Update the auxiliary models after a step's optimizer updates, and return metrics."""


@dataclass(frozen=True)
class LearnerSpec:
    """The configuration of every learner rank."""

    objective_factory: Callable[[FlowPolicy, nn.Module], Objective[Any]]
    optimizer: OptimizerSettings
    schedule: DecaySchedule
    zero_stage: int = 1
    gradient_checkpointing: bool = False
    lora: LoraSettings | None = None
    staleness: int = 0  # the maximum age of a rollout's weights, in steps
    frames_per_batch: int | None = None  # of a forward pass in RL; by default the policy's budget


@dataclass(frozen=True)
class MicroBatch[Inputs]:
    """The inputs of one forward and backward pass."""

    inputs: Inputs
    loss_weight: float  # the weights of one optimizer update sum to 1, over all ranks


type MiniBatch = list[MicroBatch[Any]]  # the micro-batches of one optimizer update


@dataclass(frozen=True)
class TrainerState:
    """The progress of training, which determines the data order and all noise."""

    step: int = 0
    updates: int = 0  # optimizer updates, without those skipped for a non-finite gradient


class StepResult(NamedTuple):
    """The outcome of one training step."""

    state: TrainerState
    metrics: dict[str, float]
