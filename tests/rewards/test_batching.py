"""Rewards on batches of groups: the calls that the manager makes, and those of each model."""

import asyncio
import operator
from collections import Counter

import numpy as np
import pytest
import torch

from clips.audio import resample
from rewards.config import RewardWorkerSettings
from rewards.manager import ClipGroup, RewardManager, get_reward_worker_settings
from rewards.registry import RewardSettings, RewardSpec
from rewards.worker import RewardWorker
from rollout.batching import batch_by_duration
from tests.helpers.audio import load_speech, make_clip
from tests.helpers.batching import assert_batches_match_single_clips
from voxrl.models.waveforms import apply_polyphase_filter
from voxrl.runtime.cluster import connect_to_ray
from voxrl.runtime.scheduler import create_resource_pools
from voxrl.utils.errors import GpuOutOfMemoryError
from voxrl.utils.timer import StageTimer

CAPTION = "She says: 'Open the green window.'"
COUNTING_REWARD = """
def count_clips(clips):
    captions = {clip.prompt.caption for clip in clips}
    if "Invalid." in captions:
        raise ValueError("invalid prompt")
    if "Huge." in captions or ("Large." in captions and len(captions) > 1):
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB.")
    return [len(clips)] * len(clips)
"""


@pytest.mark.parametrize(
    ("name", "module_path"),
    [
        ("semantic", "embedder.encoder.model.audio_projection"),
        ("aesthetic", "predictor.model"),
        ("likelihood", "transcriber.model.decoder.ln"),
    ],
)
def test_batched_model_gives_scores_and_gradients_of_single_clips(monkeypatch, name, module_path):
    monkeypatch.setattr("voxrl.ops.kernels.HAS_BF16", False)
    worker = RewardWorker(RewardSpec.from_settings(f"rewards.{name}", RewardSettings()))
    module, speech = operator.attrgetter(module_path)(worker.reward), load_speech("window")
    clips = [make_clip(np.roll(speech, 2000 * index) / 3**index, CAPTION) for index in range(4)]
    gradients = []

    def compute_scores_and_gradients():
        ((scores, gradient),) = worker.differentiate_groups(clips)
        gradients.append(gradient)
        return scores

    assert_batches_match_single_clips(monkeypatch, module, lambda: worker.compute_scores(clips))
    assert_batches_match_single_clips(monkeypatch, module, compute_scores_and_gradients)
    errors = np.linalg.norm(gradients[1] - gradients[0], axis=1)
    assert (errors < 0.01 * np.linalg.norm(gradients[0], axis=1)).all()


@pytest.mark.parametrize(
    "rates", [(24_000, 48_000), (24_000, 16_000), (44_100, 48_000), (16_000, 44_100)]
)
@pytest.mark.parametrize("sample_count", [3, 9001, 12_000])
def test_polyphase_filter_matches_soxr(rates, sample_count):
    audio = np.random.default_rng(0).uniform(-1, 1, (2, sample_count)).astype(np.float32)
    expected = np.stack([resample(row, *rates) for row in audio])
    actual = apply_polyphase_filter(torch.tensor(audio), *rates)
    start = 16 if 44_100 in rates else 0  # see `apply_polyphase_filter`
    np.testing.assert_allclose(actual[:, start:], expected[:, start:], atol=1e-5)


def test_only_builtin_training_rewards_default_to_one_worker_per_gpu():
    rewards = {
        "semantic": RewardWorkerSettings(),
        "linguistic": RewardWorkerSettings(weight=0),
        "custom": RewardWorkerSettings(use="examples/loudness.py:loudness"),
        "temporal": RewardWorkerSettings(),
        "service": RewardWorkerSettings(use="http://127.0.0.1:1/score"),
    }
    specs = {name: RewardSpec.from_settings(f"rewards.{name}", rewards[name]) for name in rewards}
    roles = get_reward_worker_settings(rewards, specs).values()
    assert [(settings.workers, settings.gpus) for settings in roles] == [
        *[(None, None), ((1, 1), None), ((1, 1), None)],
        *[(None, 0), ((1, 1), 0)],
    ]


def test_manager_batches_a_paper_sized_step_and_isolates_failing_groups(tmp_path):
    (tmp_path / "counting.py").write_text(COUNTING_REWARD)
    use = f"{tmp_path}/counting.py:count_clips"
    rewards = {"count": RewardWorkerSettings(use=use, batch_seconds=960, retries=0)}
    specs = {"count": RewardSpec.from_settings("rewards.count", rewards["count"])}

    async def score_groups(manager, captions, durations):
        groups = [
            ClipGroup.from_clips([make_clip(np.zeros(8), caption)] * 6)._replace(
                seconds=6 * seconds
            )
            for caption, seconds in zip(captions, durations, strict=True)
        ]
        results = await manager.score_groups(groups, is_evaluation=False)
        return [result and result.rewards[0].total for result in results]

    async def main():
        pools = await create_resource_pools(get_reward_worker_settings(rewards, specs), 20)
        manager, clip_counts = RewardManager(rewards, specs, pools, StageTimer()), Counter()
        durations = np.random.default_rng(0).uniform(10, 30, 48)
        # The rollout batches of 8 GPUs with 80 GB each.
        for batch in batch_by_duration(durations, max_size=6, max_seconds=150, max_padding=0.25):
            clip_counts.update(
                await score_groups(manager, ["Rain."] * len(batch), durations[batch])
            )
        call_count = sum(6 * group_count / size for size, group_count in clip_counts.items())
        assert call_count <= 48 / 4
        assert await score_groups(manager, ["Rain."] * 3, [80, 80, 80]) == [12, 12, 6]
        assert await score_groups(manager, ["Rain.", "Invalid."], [1, 1]) == [6, None]
        assert await score_groups(manager, ["Rain.", "Large."], [1, 1]) == [6, 6]
        with pytest.raises(
            GpuOutOfMemoryError, match=r"reward-count-0 .* rewards\.count\.batch_sec"
        ):
            await score_groups(manager, ["Rain.", "Huge."], [1, 1])

    with connect_to_ray():
        asyncio.run(main())
