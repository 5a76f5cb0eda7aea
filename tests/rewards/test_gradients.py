import pkgutil

import numpy as np
import pytest
import torch
from pydantic import ValidationError

from rewards.aesthetic import AestheticReward
from rewards.base import RewardError
from rewards.gradients import compute_scores_and_gradients
from rewards.likelihood import AsrLikelihoodReward
from rewards.registry import BUILTIN_REWARDS, RewardSettings, RewardSpec, is_non_differentiable
from rewards.semantic import ClapReward
from rewards.worker import RewardWorker
from tests.helpers.audio import load_speech, make_background, make_clip
from tests.helpers.gradcheck import assert_gradient_matches_finite_difference
from voxrl.utils.errors import VoxrlError

CAPTION = "A woman says: 'Open the green window.', over the sound of a church organ."
NOISE_CLIP = make_clip(np.random.default_rng(0).normal(0, 0.1, 4801), "Rain.")


class LinearReward:
    """A reward that is a weighted sum of the audio samples."""

    def __init__(self, sample_rate):
        self.sample_rate = sample_rate

    def differentiable(self, audio, prompt):
        wave = torch.sin(torch.arange(len(audio)) * 3000 / self.sample_rate)
        return audio @ (wave * torch.hann_window(len(audio)))


@pytest.mark.parametrize("sample_rate", [16_000, 24_000, 44_100])
def test_gradient_has_sample_rate_of_clip(sample_rate):
    ((score, gradient),) = compute_scores_and_gradients(
        LinearReward(sample_rate), [NOISE_CLIP], is_batched=False
    )
    assert gradient.shape == NOISE_CLIP.audio.shape
    assert gradient @ NOISE_CLIP.audio == pytest.approx(score, rel=1e-2)


@pytest.mark.parametrize("reward_class", [AestheticReward, AsrLikelihoodReward, ClapReward])
def test_builtin_gradient_matches_finite_difference(reward_class):
    speech = load_speech("window")
    background = make_background("a church organ", 3)[: len(speech)]
    clip = make_clip(speech + background * speech.std() / background.std(), CAPTION)
    assert_gradient_matches_finite_difference(reward_class(), clip)


def test_is_non_differentiable_matches_builtin_classes():
    for name, target in BUILTIN_REWARDS.items():
        reward_class = pkgutil.resolve_name(target)
        assert is_non_differentiable(name) != hasattr(reward_class, "differentiable")


def create_worker(tmp_path, body):
    (tmp_path / "custom.py").write_text(f"class Custom:\n sample_rate = 8000\n {body}")
    settings = RewardSettings(use=f"{tmp_path}/custom.py:Custom")
    return RewardWorker(RewardSpec.from_settings("rewards.custom", settings))


def test_gradient_is_zero_when_reward_does_not_apply(tmp_path):
    worker = create_worker(tmp_path, "def differentiable(self, audio, prompt): return None")
    scores, gradients = worker.compute_scores_and_gradients([NOISE_CLIP, NOISE_CLIP])
    assert (scores, np.shape(gradients), np.any(gradients)) == ([None, None], (2, 4801), False)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("audio.sum().item()", "must return a tensor with a gradient"),
        ("audio.sum().detach()", "must return a tensor with a gradient"),
        ("(audio * 0).sum().sqrt()", "gradient is not finite"),
        ("audio.sum() + float('inf')", "inf, not a finite number"),
        ("audio", "scalar"),
    ],
)
def test_gradient_error_names_reward_and_cause(tmp_path, expression, message):
    worker = create_worker(
        tmp_path, f"def differentiable(self, audio, prompt): return {expression}"
    )
    with pytest.raises(RewardError, match=f"'custom' failed.*{message}"):
        worker.compute_scores_and_gradients([NOISE_CLIP])


def test_gradient_error_names_setting_when_reward_is_not_differentiable(tmp_path):
    with pytest.raises(VoxrlError, match=r"set rewards\.custom\.gradients=false"):
        create_worker(tmp_path, "pass").compute_scores_and_gradients([NOISE_CLIP])


@pytest.mark.parametrize("settings", [{"exact": True}, {"enhancer": "a:b"}])
def test_reward_settings_reject_gradients_with_exact_or_enhancer(settings):
    with pytest.raises(ValidationError, match="need `gradients` to be false"):
        RewardSettings(gradients=True, **settings)
