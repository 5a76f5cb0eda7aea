"""Clips as tensors at a model's sample rate, resampled on the model's device."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from clips import Clip
from clips.audio import resample
from voxrl.models.batching import map_batches

_FILTER_RADIUS = 128  # in samples of the lower rate; beyond it, soxr's filter is below 1e-6
_MAX_PHASE_COUNT = 1000  # the filter matrix grows with its square
_MAX_BATCH_SIZE = 16


def get_audio_format(clip: Clip) -> tuple[int, int]:
    """Return the key that is equal for clips that can be stacked."""
    return len(clip.audio), clip.sample_rate


def stack_waveforms(clips: Sequence[Clip], sample_rate: int, device: torch.device) -> Tensor:
    """Return clips of one `get_audio_format` as [clips, samples] at `sample_rate`."""
    audio = torch.from_numpy(np.stack([clip.audio for clip in clips])).to(device)
    return resample_batch(audio, clips[0].sample_rate, sample_rate)


def load_waveforms(clips: Sequence[Clip], sample_rate: int, device: torch.device) -> list[Tensor]:
    """Return each clip as [samples] at `sample_rate`."""
    return map_batches(
        lambda batch: stack_waveforms(batch, sample_rate, device),
        clips,
        get_audio_format,
        _MAX_BATCH_SIZE,
    )


def resample_batch(audio: Tensor, sample_rate: int, target_rate: int) -> Tensor:
    """Resample [batch, samples] `audio` with soxr's filter, without autograd."""
    if sample_rate == target_rate:
        return audio
    phase_count = max(sample_rate, target_rate) // math.gcd(sample_rate, target_rate)
    if not audio.is_cpu and phase_count <= _MAX_PHASE_COUNT:
        return apply_polyphase_filter(audio, sample_rate, target_rate)
    rows = [resample(row, sample_rate, target_rate) for row in audio.cpu().numpy()]
    return torch.from_numpy(np.stack(rows)).to(audio.device)


def apply_polyphase_filter(audio: Tensor, sample_rate: int, target_rate: int) -> Tensor:
    """Compute soxr's result for [batch, samples] `audio` as one matrix multiplication.

    For ratios that soxr converts in two stages, the first millisecond differs slightly, because
    soxr truncates the intermediate signal at time 0.
    """
    matrix, hop_length = _measure_filter(sample_rate, target_rate, audio.device)
    context = (len(matrix) - hop_length) // 2
    padded = functional.pad(audio, (context, context + hop_length))
    blocks = padded.unfold(1, len(matrix), hop_length) @ matrix
    return blocks.flatten(1)[:, : int(audio.shape[1] * target_rate / sample_rate + 0.5)]


@cache
def _measure_filter(sample_rate: int, target_rate: int, device: torch.device) -> tuple[Tensor, int]:
    """Return the matrix from three blocks of input to the middle block of output, and the length
    of an input block. Its rows are soxr's impulse responses."""
    divisor = math.gcd(sample_rate, target_rate)
    period_count = math.ceil(_FILTER_RADIUS * divisor / min(sample_rate, target_rate))
    input_length, output_length = (
        rate // divisor * period_count for rate in (sample_rate, target_rate)
    )
    responses = resample(np.eye(3 * input_length, dtype=np.float32), sample_rate, target_rate)
    return torch.tensor(responses[output_length : 2 * output_length].T, device=device), input_length
