"""`voxrl score`: a recipe's rewards for a table of clips, in the calling process, without Ray."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from clips import Clip, Prompt
from clips.audio import AudioSource, read_audio
from clips.prompt_files import read_clips
from clips.reference_loading import load_references
from evaluation.samples import serialize_scores
from rewards.advantage import aggregate_rewards
from rewards.reference_checks import check_references
from rewards.registry import check_languages
from rewards.worker import RewardWorker
from voxrl.orchestrator.config import ScoreRecipe
from voxrl.results import ClipScores
from voxrl.utils.errors import VoxrlError
from voxrl.utils.plugin_thread import PluginThread
from voxrl.utils.progress import ProgressReporter

_MAX_GROUP_SIZE = 32


def score_table(table: Path, recipe: ScoreRecipe) -> Iterator[ClipScores]:
    """Yield the scores of each row of `table`, in order."""
    return _score_rows(read_clips(table), recipe)


def score_clips(clips: Sequence[Clip], recipe: ScoreRecipe) -> Iterator[ClipScores]:
    """Yield the scores of each of `clips`, in order."""
    if not (isinstance(clips, Sequence) and all(isinstance(clip, Clip) for clip in clips)):
        raise VoxrlError("clips must be the path of a clip table, or a list of clips.Clip.")
    return _score_rows([(clip, clip.prompt) for clip in clips], recipe)


def _score_rows(
    rows: Sequence[tuple[AudioSource | Clip, Prompt]], recipe: ScoreRecipe
) -> Iterator[ClipScores]:
    specs = recipe.build_reward_specs()
    prompts = [prompt for _, prompt in rows]
    check_languages(specs.values(), prompts)
    check_references(recipe.rewards, specs, prompts)
    if any(spec.uses_reference for spec in specs.values()):
        prompts = load_references(prompts)
        rows = [(source, prompt) for (source, _), prompt in zip(rows, prompts, strict=True)]
    threads = {name: PluginThread(spec.key, recipe.rewards[name]) for name, spec in specs.items()}
    workers = {name: threads[name].load(RewardWorker, spec) for name, spec in specs.items()}
    with ProgressReporter("scoring", len(rows), "clip") as progress:
        # As in training, each call of a reward receives clips of one caption.
        for _, caption_rows in itertools.groupby(rows, lambda row: row[1].caption):
            for group in itertools.batched(caption_rows, _MAX_GROUP_SIZE, strict=False):
                clips = list(itertools.starmap(_load_clip, group))
                activity = f"scoring {clips[0].prompt.source}"
                scores = {
                    name: threads[name].call(activity, worker.compute_scores, clips)
                    for name, worker in workers.items()
                }
                progress.advance(len(clips))
                all_rewards = aggregate_rewards(scores, recipe.reward_weights)
                for (source, prompt), rewards in zip(group, all_rewards, strict=True):
                    audio = None if isinstance(source, Clip) else prompt.metadata["audio"]
                    yield ClipScores(audio, **serialize_scores(rewards))


def _load_clip(source: AudioSource | Clip, prompt: Prompt) -> Clip:
    if isinstance(source, Clip):
        return Clip(source.audio, source.sample_rate, prompt)
    return Clip(*read_audio(source), prompt)
