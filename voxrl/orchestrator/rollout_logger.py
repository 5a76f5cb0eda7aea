"""Writing each step's clips, scores and advantages to the rollout log."""

import asyncio
import math
from typing import Any

import numpy as np

from clips import Clip
from clips.audio import encode_audio
from clips.types import REWARD_BINS_PER_SECOND
from evaluation.rollout_log import RolloutLog, RolloutLogSettings, format_audio_path
from evaluation.samples import serialize_scores
from policy.base import FlowPolicy
from voxrl.orchestrator.batch_builder import StepBatch
from voxrl.orchestrator.rollout_pipeline import ScoredClips


async def log_rollouts(
    log: RolloutLog, settings: RolloutLogSettings, batch: StepBatch, policy: FlowPolicy
) -> None:
    """Write a row for each clip of `batch`, if its step is due."""
    if (batch.step - 1) % settings.every:
        return
    rows = []
    for group_index, group in enumerate(batch.groups):
        prompt, advantages = group.prompt, batch.advantages[group_index].values
        duration = policy.resolve_duration(prompt)
        paths = [format_audio_path(batch.step, group_index, i) for i in range(len(group.seeds))]
        if settings.audio:
            await _write_audio(log, group, paths)
        for seed, rewards, values, path in zip(
            group.seeds, group.rewards, advantages, paths, strict=True
        ):
            rows.append(
                {"step": batch.step, "group": group_index, "id": prompt.id}
                | {"caption": prompt.caption, "duration": duration, "seed": seed}
                | serialize_scores(rewards)
                | serialize_advantages(values, duration)
                | ({"audio": path} if settings.audio else {})
            )
    await asyncio.to_thread(log.write_rows, batch.step, rows)


def serialize_advantages(values: np.ndarray, duration: float) -> dict[str, Any]:
    """Return the mean of one clip's [bins] `values` over `duration`, and any changes over time."""
    bin_count = math.ceil(duration * REWARD_BINS_PER_SECOND)
    values = values[np.minimum(np.arange(bin_count), len(values) - 1)]  # the last bin extends
    starts = np.flatnonzero(np.diff(values, prepend=np.nan))
    if len(starts) == 1:
        return {"advantage": float(values[0])}
    segments = [(start / REWARD_BINS_PER_SECOND, round(values[start], 4)) for start in starts]
    return {"advantage": float(values.mean()), "segment_advantages": segments}


async def _write_audio(log: RolloutLog, group: ScoredClips, paths: list[str]) -> None:
    """Fetched clips pin their object store memory, so no reference may outlive this call."""

    def write_clips(clips: list[Clip]) -> None:
        for clip, path in zip(clips, paths, strict=True):
            log.write_audio(
                path, encode_audio(np.clip(clip.audio, -1, 1), clip.sample_rate, "FLAC")
            )

    await asyncio.to_thread(write_clips, await group.fetch_clips())
