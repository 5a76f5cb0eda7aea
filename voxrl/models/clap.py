"""CLAP embeddings of audio and text."""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from clips import Clip
from voxrl.models.batching import map_batches
from voxrl.models.laion_clap import LaionClapEncoder
from voxrl.models.loading import get_default_device, load_frozen_model, wrap_load_errors
from voxrl.models.waveforms import load_waveforms
from voxrl.ops.linear import (
    create_autocast,
    create_low_precision_copy,
    get_precision,
    prepack_linear_layers,
)

DEFAULT_CLAP_MODEL = "laion/clap-htsat-fused"
SAMPLE_RATE = 48_000  # CLAP requires this sample rate, but does not validate it.
_WINDOW_SAMPLES = 10 * SAMPLE_RATE  # CLAP crops longer input at a random offset.
_TEXT_CACHE_SIZE = 4096
_MAX_BATCH_SIZE = 96  # windows


class ClapEncoder(Protocol):
    """A CLAP implementation. Its embeddings need not be normalized."""

    def embed_windows(self, windows: Sequence[Tensor], low_precision: bool) -> Tensor:
        """Return the [windows, dim] embeddings of [samples] windows of up to 10 s at 48 kHz."""

    def embed_text(self, text: str) -> Tensor:
        """Return the [dim] embedding of `text`."""

    def get_precision(self, low_precision: bool) -> str:
        """Return the name of the precision in which `embed_windows` computes."""


class ClapEmbedder:
    """Computes L2-normalized CLAP embeddings of text and of audio of any duration.

    `model` is a Hugging Face Hub ID, a directory or a laion-clap `.pt` checkpoint.
    """

    def __init__(self, model: str = DEFAULT_CLAP_MODEL) -> None:
        self.model_name = model
        self.encoder: ClapEncoder = (
            LaionClapEncoder(model) if model.endswith(".pt") else TransformersClapEncoder(model)
        )
        self._embed_text_cached = lru_cache(_TEXT_CACHE_SIZE)(self._embed_text_uncached)

    def embed_text(self, text: str) -> Tensor:
        """Return the [dim] embedding of `text`. The result is cached."""
        return self._embed_text_cached(text)

    @torch.no_grad()
    def embed_clips(self, clips: Sequence[Clip], low_precision: bool = False) -> Tensor:
        """Return the [clips, dim] embeddings of `clips`, without gradients."""
        waveforms = load_waveforms(clips, SAMPLE_RATE, get_default_device())
        return self.embed_waveforms(waveforms, low_precision)

    def embed_waveforms(self, waveforms: Sequence[Tensor], low_precision: bool) -> Tensor:
        """Return the differentiable [waveforms, dim] embeddings of [samples] waveforms at 48 kHz.

        Each waveform is split into windows of equal length, whose embeddings are averaged.
        """
        windows_by_waveform = [
            _quantize_to_int16(waveform).tensor_split(math.ceil(len(waveform) / _WINDOW_SAMPLES))
            for waveform in waveforms
        ]
        all_windows = [window for windows in windows_by_waveform for window in windows]
        window_counts = [len(windows) for windows in windows_by_waveform]
        all_embeddings = functional.normalize(
            self.encoder.embed_windows(all_windows, low_precision)
        )
        means = [embeddings.mean(0) for embeddings in all_embeddings.split(window_counts)]
        return functional.normalize(torch.stack(means))

    @torch.no_grad()
    def _embed_text_uncached(self, text: str) -> Tensor:
        return functional.normalize(self.encoder.embed_text(text), dim=0)


class TransformersClapEncoder:
    """A `ClapEncoder` for a checkpoint in the transformers format."""

    def __init__(self, name: str) -> None:
        from transformers import ClapModel, ClapProcessor

        self.model = load_frozen_model(ClapModel, name, get_default_device())
        prepack_linear_layers(self.model)
        with wrap_load_errors(name):
            self.processor = ClapProcessor.from_pretrained(name)
        self.extractor = extractor = self.processor.feature_extractor
        is_fused = extractor.truncation == "fusion"
        mel_filters = extractor.mel_filters if is_fused else extractor.mel_filters_slaney
        self.mel_filters = torch.tensor(mel_filters, dtype=torch.float, device=self.model.device)

    def embed_windows(self, windows: Sequence[Tensor], low_precision: bool) -> Tensor:
        """Return the [windows, dim] embeddings of [samples] windows of up to 10 s at 48 kHz."""
        encoder = self._low_precision_audio_encoder if low_precision else self.model.audio_model
        embed_batch = partial(self._embed_batch, encoder)
        return torch.stack(map_batches(embed_batch, windows, lambda _: None, _MAX_BATCH_SIZE))

    def embed_text(self, text: str) -> Tensor:
        """Return the [dim] embedding of the first 512 tokens of `text`."""
        tokens = self.processor.tokenizer(
            text, truncation=True, max_length=512, return_tensors="pt"
        )
        return self.model.get_text_features(**tokens.to(self.model.device)).pooler_output[0]

    def get_precision(self, low_precision: bool) -> str:
        """Return the name of the precision in which `embed_windows` computes."""
        return get_precision(self.model, low_precision)

    @cached_property
    def _low_precision_audio_encoder(self) -> Any:
        return create_low_precision_copy(self.model.audio_model)

    def _embed_batch(self, audio_encoder: Any, windows: Sequence[Tensor]) -> Tensor:
        # For input of up to 10 s, the fused model reads only the first of the feature extractor's
        # four identical channels.
        spectrograms = torch.stack([self._compute_log_mel(window) for window in windows])[:, None]
        # The feature extractor would set `is_longer` for one random clip of each batch.
        is_longer = torch.zeros(len(windows), 1, dtype=torch.bool, device=self.model.device)
        with create_autocast(audio_encoder):
            pooled_output = audio_encoder(spectrograms, is_longer).pooler_output
        return self.model.audio_projection(pooled_output.float())

    def _compute_log_mel(self, audio: Tensor) -> Tensor:
        """Compute the [frames, mels] spectrogram of [samples] `audio`, in decibels.

        This is a differentiable and vectorized equivalent of the feature extractor.
        """
        fft_size, hop_length = self.extractor.fft_window_size, self.extractor.hop_length
        full_repeat_count = _WINDOW_SAMPLES // len(audio)
        repeat_counts = {"repeatpad": full_repeat_count, "repeat": full_repeat_count + 1}
        audio = audio.to(self.model.device).repeat(repeat_counts.get(self.extractor.padding, 1))
        audio = functional.pad(audio, (0, _WINDOW_SAMPLES - len(audio)))
        window = torch.hann_window(fft_size, device=audio.device)
        spectrum = torch.stft(audio, fft_size, hop_length, window=window, return_complex=True).T
        power = spectrum.real.square() + spectrum.imag.square()
        return 10 * (power @ self.mel_filters).clamp(min=1e-10).log10()


def _quantize_to_int16(audio: Tensor) -> Tensor:
    """Quantize `audio` as laion-clap does, in training too. The gradient is straight-through.

    Without the quantization noise, the empty upper band of audio upsampled from 24 kHz has less
    energy than in any of CLAP's training data.
    """
    audio = audio.clamp(-1, 1)
    return (audio * 32767).trunc() / 32767 + (audio - audio.detach())
