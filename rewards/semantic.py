"""Semantic rewards: the cosine similarity of the embeddings of a clip and its caption (Eq. 7)."""

from collections.abc import Sequence
from functools import partialmethod

import torch
from torch import Tensor
from torch.nn import functional

from clips import Clip, Prompt
from voxrl.models.clap import DEFAULT_CLAP_MODEL, SAMPLE_RATE, ClapEmbedder
from voxrl.models.perception_encoder import PerceptionEncoder


class ClapReward:
    """The CLAP similarity of the whole clip and its caption.

    `model` is a Hugging Face Hub ID, a directory or a laion-clap `.pt` checkpoint.
    """

    sample_rate = SAMPLE_RATE

    def __init__(self, model: str = DEFAULT_CLAP_MODEL) -> None:
        self.embedder = ClapEmbedder(model)

    def __call__(self, clips: Sequence[Clip], low_precision: bool = False) -> list[float]:
        """Return the score of each clip."""
        audio_embeddings = self.embedder.embed_clips(clips, low_precision)
        text_embeddings = [self.embedder.embed_text(clip.prompt.caption) for clip in clips]
        return (audio_embeddings * torch.stack(text_embeddings)).sum(1).tolist()

    quick = partialmethod(__call__, low_precision=True)

    def get_precision(self, low_precision: bool) -> str:
        """Return the name of the precision in which the audio encoder computes."""
        return self.embedder.encoder.get_precision(low_precision)

    def differentiable(self, audio: Tensor, prompt: Prompt) -> Tensor:
        """Map [..., samples] `audio` to [...] scores, computed in low precision."""
        waveforms = audio.reshape(-1, audio.shape[-1]).unbind()
        audio_embeddings = self.embedder.embed_waveforms(waveforms, low_precision=True)
        return (audio_embeddings @ self.embedder.embed_text(prompt.caption)).view(audio.shape[:-1])


class PeAvReward:
    """The similarity of a clip and its caption under the audio and text encoders of PE-AV."""

    def __init__(self, model: str = "facebook/pe-av-large") -> None:
        from transformers import PeAudioModel

        self.encoder = PerceptionEncoder(PeAudioModel, model)

    def __call__(self, clips: Sequence[Clip]) -> list[float]:
        """Return the score of each clip."""
        return self.encoder.map_outputs(
            clips,
            lambda clip: clip.prompt.caption,
            lambda output: functional.cosine_similarity(
                output.audio_embeds, output.text_audio_embeds
            ).tolist(),
        )
