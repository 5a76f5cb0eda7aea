"""Linear dimensionality reduction of a codec's frames, weighted by the decoder's sensitivity.

Standard PCA keeps the directions of highest variance, whether or not they are audible. This module
uses gradients through the decoder to measure how much each direction changes the log-mel
spectrogram, and computes the principal components in that metric.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from policy.codecs.base import Codec, StreamingDecoder
from policy.weights import NumpyStateDict

_PROBE_COUNT = 128
_FRAMES_PER_PROBE = 32
_FFT_SIZE = 600
_MEL_COUNT = 80


def fit_reduction(
    clip_frames: Sequence[Tensor],
    decode: Callable[[Tensor], Tensor],
    sample_rate: int,
    dimensions: int,
) -> NumpyStateDict:
    """Fit the arrays in latents = (frames - mean) @ down and frames = latents @ up + mean.

    `clip_frames` has a [frames, channels] tensor for each clip. `decode` is differentiable and maps
    [batch, frames, channels] to [batch, samples].
    """
    frames = torch.cat(list(clip_frames)).double()
    gauss_newton = _estimate_gauss_newton(clip_frames, decode, sample_rate)
    sensitivities, directions = torch.linalg.eigh(gauss_newton.double())
    metric = directions * (sensitivities / sensitivities.mean() + 0.01).sqrt()
    variances, components = torch.linalg.eigh(metric.T @ frames.T.cov() @ metric)
    variances, components = variances.flip(0)[:dimensions], components.flip(1)[:, :dimensions]
    # Whiten partially, to a mean variance of 1. Low-variance components remain learnable under
    # unit noise, and high-variance components still have more weight in the flow-matching loss.
    stds = variances.clamp(min=1e-6 * variances[0]).sqrt()
    scales = (stds * stds.mean()).sqrt()
    tensors = {
        "mean": frames.mean(0),
        "down": metric @ components / scales,
        "up": (components * scales).T @ metric.inverse(),
    }
    return {name: tensor.float().contiguous().cpu().numpy() for name, tensor in tensors.items()}


@torch.enable_grad()
def _estimate_gauss_newton(
    clip_frames: Sequence[Tensor], decode: Callable[[Tensor], Tensor], sample_rate: int
) -> Tensor:
    """Estimate the Gauss-Newton matrix from random projections of decoded log-mel spectrograms."""
    from transformers.audio_utils import mel_filter_bank

    rng = torch.Generator().manual_seed(0)
    filter_bank = mel_filter_bank(
        _FFT_SIZE // 2 + 1, _MEL_COUNT, 0, sample_rate / 2, sample_rate, "slaney", "slaney"
    )
    mel_filters = torch.from_numpy(filter_bank).T.to(clip_frames[0])
    window = torch.hann_window(_FFT_SIZE).to(clip_frames[0])
    gradients = []
    for index in torch.randperm(len(clip_frames), generator=rng)[:_PROBE_COUNT].tolist():
        frames = clip_frames[index]
        start = int(torch.randint(max(1, len(frames) - _FRAMES_PER_PROBE), (), generator=rng))
        probe = frames[start : start + _FRAMES_PER_PROBE].clone().requires_grad_()
        spectrum = torch.stft(
            decode(probe[None])[0], _FFT_SIZE, _FFT_SIZE // 2, window=window, return_complex=True
        )
        power = mel_filters @ torch.view_as_real(spectrum).square().sum(-1)
        # Smoothing and a power floor exclude the inaudible fine structure of noise from the metric.
        log_mel = (functional.avg_pool1d(power, 4, 2) + 1e-3 * power.mean().detach()).log()
        direction = torch.randn(log_mel.shape, generator=rng).to(log_mel)
        (gradient,) = torch.autograd.grad(log_mel, probe, direction)
        gradients.append(gradient / gradient.square().mean().sqrt())
    gradient_matrix = torch.cat(gradients)
    return gradient_matrix.T @ gradient_matrix


class ReducedCodec:
    """A `Codec` that applies a fitted reduction to the frames of `base_codec`."""

    def __init__(self, base_codec: Codec, reduction: NumpyStateDict) -> None:
        self.base_codec = base_codec
        self.sample_rate = base_codec.sample_rate
        self.frame_rate = base_codec.frame_rate
        self.reduction = reduction
        self.mean = torch.tensor(reduction["mean"])
        self.up_projection = torch.tensor(reduction["up"])

    def encode(self, audio: Tensor) -> Tensor:
        """Encode [batch, samples] audio to [batch, frames, dimensions] latents."""
        return self.reduce_frames(self.base_codec.encode(audio))

    def reduce_frames(self, frames: Tensor) -> Tensor:
        """Project [..., channels] frames of `base_codec` to [..., dimensions] latents."""
        return reduce_frames(frames, self.reduction)

    def create_streaming_decoder(self) -> StreamingDecoder:
        """Return a stateful function from [batch, frames, dimensions] to [batch, samples]."""
        decode = self.base_codec.create_streaming_decoder()
        return lambda latents: decode(self._reconstruct_frames(latents))

    def _reconstruct_frames(self, latents: Tensor) -> Tensor:
        return latents @ self.up_projection + self.mean


def reduce_frames(frames: Tensor, reduction: NumpyStateDict) -> Tensor:
    """Project [..., channels] frames to [..., dimensions] latents."""
    return (frames - torch.tensor(reduction["mean"])) @ torch.tensor(reduction["down"])
