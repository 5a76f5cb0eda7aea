"""One clip per evaluation prompt, from a policy or from files, scored in full precision."""

import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence

from clips import Clip, Prompt
from clips.audio import AudioSource, read_audio
from evaluation.samples import SampleStore, ScoredClip
from policy.weights import NumpyStateDict, WeightVersion, compute_checksum
from policy.weights_ref import WeightsRef
from rewards.manager import ClipGroup, RewardManager
from rollout.batching import RolloutRequest
from voxrl.orchestrator.rollout_pipeline import ProgressCallback, RolloutPipeline, ScoredClips
from voxrl.runtime.state_dicts import put_state_dict
from voxrl.runtime.tasks import gather_or_cancel
from voxrl.utils.progress import ProgressReporter
from voxrl.utils.seeding import derive_seed

# Returns a group of one clip for each prompt, or None where reward errors dropped it.
type SampleSource = Callable[
    [Sequence[Prompt], ProgressCallback], Awaitable[Sequence[ScoredClips | None]]
]
_EVAL_BATCH_SIZE = 128  # bounds the number of clips in memory
_FILE_BATCH_SIZE = 8  # the most files in one call of a reward


def create_sample_source(
    pipeline: RolloutPipeline, state_dict: NumpyStateDict, seed: int | str
) -> SampleSource:
    """Return a source that samples with the trained parameters `state_dict`, or with the workers'
    initial policy if it is empty. Sources with one `seed` share their noise."""
    weights = WeightsRef(WeightVersion(0, compute_checksum(state_dict)), put_state_dict(state_dict))

    async def sample_clips(
        prompts: Sequence[Prompt], on_progress: ProgressCallback
    ) -> Sequence[ScoredClips | None]:
        requests = [RolloutRequest(prompt, (derive_seed(seed, prompt.id),)) for prompt in prompts]
        return await pipeline.collect_groups(
            requests, weights, is_evaluation=True, on_progress=on_progress
        )

    return sample_clips


def create_file_source(
    reward_manager: RewardManager, audio_by_prompt_id: Mapping[str, AudioSource]
) -> SampleSource:
    """Return a source that reads each prompt's clip from a file."""

    async def score_batch(
        on_progress: ProgressCallback, prompts: Sequence[Prompt]
    ) -> list[ScoredClips | None]:
        groups = [
            ClipGroup.from_clips([Clip(*read_audio(audio_by_prompt_id[prompt.id]), prompt)])
            for prompt in prompts
        ]
        results = await reward_manager.score_groups(groups, is_evaluation=True)
        on_progress(len(results))
        return [
            ScoredClips(group.prompt, group.clips_ref, result.rewards) if result else None
            for group, result in zip(groups, results, strict=True)
        ]

    async def score_files(
        prompts: Sequence[Prompt], on_progress: ProgressCallback
    ) -> list[ScoredClips | None]:
        batches = itertools.batched(prompts, _FILE_BATCH_SIZE, strict=False)
        results = await gather_or_cancel(score_batch(on_progress, batch) for batch in batches)
        return list(itertools.chain(*results))

    return score_files


async def iterate_scored_groups(
    source: SampleSource, prompts: Sequence[Prompt], label: str
) -> AsyncIterator[ScoredClips | None]:
    """Yield the result of `source` for each prompt, in order. Report progress under `label`."""
    with ProgressReporter(label, len(prompts), "clip") as progress:
        for batch in itertools.batched(prompts, _EVAL_BATCH_SIZE, strict=False):
            for group in await source(batch, progress.advance):
                yield group


async def score_and_save_samples(
    source: SampleSource, prompts: Sequence[Prompt], store: SampleStore
) -> list[ScoredClip | None]:
    """Write each prompt's clip and scores to `store`, and return the scores."""
    scored_clips: list[ScoredClip | None] = []
    async for group in iterate_scored_groups(source, prompts, store.directory):
        scored_clip = None
        if group:
            (clip,) = await group.fetch_clips()
            store.write_clip(len(scored_clips), clip)
            scored_clip = ScoredClip(group.prompt, clip.duration, group.rewards[0])
        scored_clips.append(scored_clip)
    store.write_table(scored_clips)
    return scored_clips
