"""Under the built-in recipes, degenerate audio must score lower than correct audio."""

import numpy as np
import pytest

from corpus.starter.backgrounds import BACKGROUNDS
from rewards.advantage import aggregate_rewards
from rewards.worker import RewardWorker
from tests.helpers.audio import SAMPLE_RATE, load_speech, make_background, make_clip
from voxrl.orchestrator.config import TrainRecipe
from voxrl.orchestrator.recipe_loader import load_recipe


@pytest.mark.parametrize("recipe_name", ["brief", "starter"])
def test_total_reward_penalizes_silence_noise_repetition_and_missing_background(recipe_name):
    recipe = load_recipe(TrainRecipe, "train", recipe_name)
    specs, weights = recipe.build_reward_specs(), recipe.reward_weights
    workers = {name: RewardWorker(specs[name]) for name, weight in weights.items() if weight}

    def list_penalized_hacks(caption, correct_audio, hacks):
        clips = [make_clip(audio, caption) for audio in (correct_audio, *hacks.values())]
        scores = {name: worker.compute_scores(clips) for name, worker in workers.items()}
        correct_total, *totals = (rewards.total for rewards in aggregate_rewards(scores, weights))
        return [name for name, total in zip(hacks, totals, strict=True) if total < correct_total]

    speech = load_speech("window")
    padded_speech = np.pad(speech, (0, 3 * SAMPLE_RATE - len(speech)))
    noise = np.random.default_rng(0).normal(0, 0.05, len(padded_speech))
    non_speech_hacks = {"silence": 0 * padded_speech, "noise": noise}
    for index, label in enumerate(BACKGROUNDS):
        background = make_background(label, 3)
        penalized = list_penalized_hacks(f"The sound of {label}.", background, non_speech_hacks)
        assert penalized == list(non_speech_hacks), label
        background *= speech.std() / background.std() / 4
        hacks = {"no background": padded_speech}
        if index == 0:
            repeated_speech = np.resize(speech, len(padded_speech))
            hacks |= {"repeated": repeated_speech + background, **non_speech_hacks}
        caption = f"A woman says: 'Open the green window.', over the sound of {label}."
        penalized = list_penalized_hacks(caption, padded_speech + background, hacks)
        assert penalized == list(hacks), label
