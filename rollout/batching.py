"""Rollout requests, and their division into batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from clips import Prompt
from policy.trajectory import TrajectoryRequest


@dataclass(frozen=True)
class RolloutRequest:
    """A request for one group of clips."""

    prompt: Prompt
    seeds: tuple[int, ...]  # one per clip
    trajectory: TrajectoryRequest | None = None  # the same for all requests of a batch
    needs_gradients: bool = False  # whether reward gradients will be backpropagated to its latents


def batch_by_duration(
    durations: Sequence[float], max_size: int, max_seconds: float = math.inf, max_padding: float = 0
) -> list[list[int]]:
    """Return batches of indices into `durations`, in descending duration.

    A batch is padded to its first duration, and then lasts at most `max_seconds` in total, unless
    it has one item. At most the fraction `max_padding` of any item is padding.
    """
    batches: list[list[int]] = []
    for index in sorted(range(len(durations)), key=lambda index: -durations[index]):
        if batches:
            size, max_duration = len(batches[-1]) + 1, durations[batches[-1][0]]
            is_similar = durations[index] >= (1 - max_padding) * max_duration
            if is_similar and size <= max_size and size * max_duration <= max_seconds:
                batches[-1].append(index)
                continue
        batches.append([index])
    return batches
