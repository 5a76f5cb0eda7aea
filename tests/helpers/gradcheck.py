"""Comparison of a reward's gradient with a finite difference."""

from dataclasses import replace

import numpy as np
import pytest

from rewards.gradients import compute_scores_and_gradients


def assert_gradient_matches_finite_difference(reward, clip):
    """Assert that a small step along the gradient changes the score by the predicted amount."""
    # Add noise, because near silence a log spectrogram is linear only over very small steps.
    noise = np.random.default_rng(0).normal(0, 0.02, len(clip.audio)).astype(np.float32)
    clip = replace(clip, audio=clip.audio + noise)
    ((score, gradient),) = compute_scores_and_gradients(reward, [clip], is_batched=False)
    step = 1e-3 * gradient / (gradient @ gradient)
    scores = reward([replace(clip, audio=clip.audio + sign * step) for sign in (-1, 0, 1)])
    lower, center, higher = (getattr(result, "value", result) for result in scores)
    assert score == pytest.approx(center, abs=0.02)
    assert higher - lower == pytest.approx(2e-3, rel=0.3)
