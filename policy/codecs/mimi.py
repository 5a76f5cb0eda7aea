"""The Mimi codec with continuous latents, and loading it with a fitted reduction."""

from collections.abc import Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from policy.codecs.base import Codec, StreamingDecoder
from policy.codecs.mimi_streaming import MimiDecoder, MimiEncoder, StreamState
from policy.codecs.reduction import ReducedCodec, fit_reduction
from policy.config import CodecSettings
from policy.weights import NumpyStateDict
from voxrl.models.loading import load_frozen_model

_MAX_FRAMES_PER_CALL = 128  # Limits the decoder's peak memory on long clips.


class MimiCodec:
    """A `Codec` whose latents are Mimi's 512-dimensional frames, without reduction."""

    def __init__(self, model_name: str, device: torch.device) -> None:
        from transformers import MimiModel

        self.model = load_frozen_model(MimiModel, model_name, device)
        self.device = device
        self.sample_rate: int = self.model.config.sampling_rate
        self.frame_rate: float = self.model.config.frame_rate

    @torch.no_grad()
    def encode(self, audio: Tensor) -> Tensor:
        """Encode [batch, samples] audio to [batch, frames, 512] latents."""
        latents = self._encoder(audio.to(self.device))
        semantic = self.model.quantizer.semantic_residual_vector_quantizer
        acoustic = self.model.quantizer.acoustic_residual_vector_quantizer
        semantic_frames = semantic.decode(semantic.encode(latents).transpose(0, 1))
        # The 31 acoustic codebooks only approximate their input, so their quantization is skipped.
        acoustic_frames = acoustic.output_proj(acoustic.input_proj(latents))
        return (semantic_frames + acoustic_frames).mT.cpu()

    def create_streaming_decoder(self) -> StreamingDecoder:
        """Return a stateful function that decodes [batch, frames, 512] to [batch, samples]."""
        return partial(self._decode_frames, StreamState())

    def fit_reduction(self, clip_frames: Sequence[Tensor], dimensions: int) -> NumpyStateDict:
        """Fit a reduction to `dimensions` on a [frames, 512] tensor for each clip."""
        clip_frames = [frames.to(self.device) for frames in clip_frames]
        decode = self.decode_with_transformers
        return fit_reduction(clip_frames, decode, self.sample_rate, dimensions)

    def decode_with_transformers(self, frames: Tensor) -> Tensor:
        """Decode [batch, frames, 512] to [batch, samples] with the transformers implementation.

        It is differentiable and stateless, and slower than the streaming decoder.
        """
        return self.model.decoder(frames.mT.to(self.device)).audio_values[:, 0]

    @cached_property
    def _encoder(self) -> MimiEncoder:
        return MimiEncoder(self.model.encoder)

    @cached_property
    def _decoder(self) -> MimiDecoder:
        return MimiDecoder(self.model.decoder)

    def _decode_frames(self, state: StreamState, frames: Tensor) -> Tensor:
        chunks = frames.to(self.device).split(_MAX_FRAMES_PER_CALL, 1)
        return torch.cat([self._decoder(chunk, state) for chunk in chunks], 1).cpu()


def load_codec(settings: CodecSettings, reduction: NumpyStateDict, device: torch.device) -> Codec:
    """Load the codec of `settings` on `device`, and apply `reduction` to its latents."""
    return ReducedCodec(MimiCodec(settings.model, device), reduction)
