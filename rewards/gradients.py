"""Reward gradients: the derivative of a clip's score with respect to its audio samples."""

from collections.abc import Sequence
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from clips import Clip, Prompt
from voxrl.models.batching import map_batches
from voxrl.models.loading import get_default_device
from voxrl.models.waveforms import get_audio_format, resample_batch, stack_waveforms

type ScoreAndGradient = tuple[float | None, np.ndarray]  # the gradient is [samples]
_MAX_BATCH_SECONDS = 60  # bounds the activations that a backward pass needs


class DifferentiableReward(Protocol):
    """The members that a reward needs for `rewards.NAME.gradients=true`."""

    sample_rate: int  # the sample rate of the audio that `differentiable` takes

    def differentiable(self, audio: Tensor, prompt: Prompt) -> Tensor | None:
        """Return a differentiable scalar score for `audio` [samples], or None if inapplicable.

        Built-in rewards also map [clips, samples] on their device to [clips].
        """


@torch.no_grad()
def compute_scores_and_gradients(
    reward: DifferentiableReward, clips: Sequence[Clip], is_batched: bool
) -> list[ScoreAndGradient]:
    """Return the score of each clip, and its gradient with respect to `clip.audio`."""
    max_size = max(1, int(_MAX_BATCH_SECONDS / max(clip.duration for clip in clips)))
    return map_batches(
        partial(_differentiate_batch, reward, is_batched),
        clips,
        lambda clip: (clip.prompt, get_audio_format(clip)),
        max_size if is_batched else 1,
    )


@torch.enable_grad()
def _differentiate_batch(
    reward: DifferentiableReward, is_batched: bool, clips: Sequence[Clip]
) -> list[ScoreAndGradient]:
    clip, device = clips[0], get_default_device() if is_batched else torch.device("cpu")
    audio = stack_waveforms(clips, reward.sample_rate, device).requires_grad_()
    scores = reward.differentiable(audio if is_batched else audio[0], clip.prompt)
    if scores is None:
        return [(None, np.zeros_like(clip.audio))] * len(clips)
    if not getattr(scores, "requires_grad", False):
        raise ValueError("`differentiable` must return a tensor with a gradient for `audio`")
    (gradients,) = torch.autograd.grad(scores.sum() if is_batched else scores, audio)
    if not gradients.isfinite().all():
        raise ValueError("the reward gradient is not finite")
    # The resampling filter is symmetric, so its transpose is resampling in the opposite direction,
    # multiplied by the ratio of the sample rates.
    gradients = resample_batch(gradients, reward.sample_rate, clip.sample_rate)
    gradients = functional.pad(gradients, (0, len(clip.audio) - gradients.shape[1]))
    gradients = gradients * (reward.sample_rate / clip.sample_rate)
    return list(zip(scores.flatten().tolist(), gradients.cpu().numpy(), strict=True))
