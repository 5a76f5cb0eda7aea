import numpy as np
import pytest

from clips.audio import read_audio_at
from rewards.gradients import compute_scores_and_gradients
from rewards.likelihood import AsrLikelihoodReward
from rewards.linguistic import WerReward
from tests.helpers.audio import (
    DATA_DIRECTORY,
    SAMPLE_RATE,
    SHARED_DIRECTORY,
    load_speech,
    make_background,
    make_clip,
    needs_shared,
    pad_audio,
)

THANK_YOU_CAPTION = "He says: 'Thank you.'"
NOISE = np.random.default_rng(0).normal(0, 1, 3 * SAMPLE_RATE)
WINDOW_CAPTION = "She says: 'Open the green window.'"


@pytest.fixture(scope="module")
def wer_reward():
    return WerReward()


def test_wer_reward_is_zero_when_audio_has_no_speech(wer_reward):
    waveforms = [0 * NOISE, 1e-4 * NOISE, 0.1 * NOISE, make_background("ocean waves", 3)]
    for score in wer_reward([make_clip(audio, THANK_YOU_CAPTION) for audio in waveforms]):
        assert (score.value, score.details["transcript"], score.details["wer"]) == (0, "", 1)


@needs_shared
@pytest.mark.parametrize("label", ["003 - Sea waves", "005 - Clock tick"])
def test_wer_reward_is_zero_when_audio_is_recorded_background(wer_reward, label):
    paths = sorted((SHARED_DIRECTORY / "data/esc10" / label).iterdir())
    scores = wer_reward(
        [make_clip(read_audio_at(path, SAMPLE_RATE), THANK_YOU_CAPTION) for path in paths]
    )
    assert {score.value for score in scores} == {0}


def test_speech_gate_accepts_quiet_noisy_and_padded_speech(wer_reward):
    speech = load_speech("window")
    noisy_speech = speech + 0.3 * speech.std() * NOISE[: len(speech)]
    waveforms = [0.002 * speech, noisy_speech, pad_audio(speech, 0, 40)]
    scores = wer_reward([make_clip(audio, WINDOW_CAPTION) for audio in waveforms])
    assert [score.value for score in scores] == [1] * 3


def test_seed_tts_scoring_returns_zero_and_ungated_wer_when_audio_is_silent():
    (score,) = WerReward(scoring="seed-tts")([make_clip(0 * NOISE, THANK_YOU_CAPTION)])
    assert (score.value, score.details["wer"]) == (0, 0.5)


def test_likelihood_is_zero_with_nonzero_gradient_when_audio_has_no_speech():
    reward, noise_clip = AsrLikelihoodReward(), make_clip(0.01 * NOISE, THANK_YOU_CAPTION)
    (score,) = reward([noise_clip])
    assert {score.value, *(part.value for part in score.parts)} == {0}
    ((value, gradient),) = compute_scores_and_gradients(reward, [noise_clip], is_batched=False)
    assert value == 0
    assert gradient.any()


@pytest.mark.parametrize(
    ("name", "words", "is_correct"),
    [
        ("twelve-pounds", "The ticket costs twelve dollars.", False),
        ("twelve-pounds", "The ticket costs twelve pounds.", True),
        ("all-right", "Alright, you can come in now.", True),
    ],
)
def test_wer_reward_is_one_only_when_quoted_words_match_speech(wer_reward, name, words, is_correct):
    audio = read_audio_at(DATA_DIRECTORY / f"wer/{name}.flac", SAMPLE_RATE)
    (score,) = wer_reward([make_clip(audio, f"She says: '{words}'")])
    assert (score.value == 1) == is_correct
