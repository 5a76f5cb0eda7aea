"""The `rewards` section of a recipe."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeFloat

from rewards.registry import DEFAULT_WEIGHTS, RewardSettings
from voxrl.runtime.resources import WorkerSettings
from voxrl.utils.settings import drop_null_entries


class RewardWorkerSettings(RewardSettings, WorkerSettings):
    """One reward, and the workers that compute it."""

    # the most seconds of audio in a call that scores several groups; 0 is one group per call. The
    # default is 960 for a built-in reward on a GPU, and otherwise 0
    batch_seconds: NonNegativeFloat | None = None


def _add_default_weights(rewards: Any) -> Any:
    if not isinstance(rewards, dict):
        return rewards
    return {
        name: {"weight": DEFAULT_WEIGHTS[use]} | reward
        if isinstance(reward, dict) and (use := str(reward.get("use") or name)) in DEFAULT_WEIGHTS
        else reward
        for name, reward in rewards.items()
    }


RewardsSection = Annotated[
    dict[str, RewardWorkerSettings],
    Field(min_length=1),
    BeforeValidator(_add_default_weights),
    BeforeValidator(drop_null_entries),
]


def get_reward_weights(rewards: Mapping[str, RewardSettings]) -> dict[str, float]:
    """Return each reward's weight, by name."""
    return {name: settings.weight for name, settings in rewards.items()}
