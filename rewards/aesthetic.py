"""The aesthetic reward, from Audiobox Aesthetics."""

from collections.abc import Sequence

import torch
from torch import Tensor

from clips import Clip, Prompt
from rewards.base import Score
from voxrl.models.audiobox import AudioboxPredictor
from voxrl.models.waveforms import load_waveforms

AXES = ("PQ", "CE", "CU")


class AestheticReward:
    """The mean of production quality (PQ), content enjoyment (CE) and content usefulness (CU)."""

    sample_rate = AudioboxPredictor.sample_rate

    def __init__(self, model: str = "facebook/audiobox-aesthetics") -> None:
        self.predictor = AudioboxPredictor(model)

    @torch.no_grad()
    def __call__(self, clips: Sequence[Clip]) -> list[Score]:
        """Return the score of each clip, with the score of each axis in its details."""
        waveforms = load_waveforms(clips, self.sample_rate, self.predictor.device)
        return [
            Score(float(scores.mean()), dict(zip(AXES, scores.tolist(), strict=True)))
            for scores in self.predictor.predict_scores(waveforms, AXES).cpu()
        ]

    def differentiable(self, audio: Tensor, prompt: Prompt) -> Tensor:
        """Map [..., samples] `audio` to [...] scores."""
        waveforms = audio.reshape(-1, audio.shape[-1]).unbind()
        return self.predictor.predict_scores(waveforms, AXES).mean(1).view(audio.shape[:-1])
