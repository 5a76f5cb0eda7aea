"""Meta's Perception Encoder audio models, in their transformers implementation."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from clips import Clip
from clips.types import Span
from voxrl.models.batching import map_batches
from voxrl.models.loading import get_default_device, load_frozen_model, wrap_load_errors
from voxrl.models.waveforms import get_audio_format

_MAX_BATCH_SECONDS = 180


class PerceptionEncoder:
    """A frozen Perception Encoder model with its tokenizer and feature extractor."""

    def __init__(self, model_class: Any, name: str) -> None:
        from transformers import AutoTokenizer, PeAudioFeatureExtractor

        self.model = load_frozen_model(model_class, name, get_default_device())
        with wrap_load_errors(name):
            self.tokenizer = AutoTokenizer.from_pretrained(name)
            self.extractor = PeAudioFeatureExtractor.from_pretrained(name)
        self.frame_seconds: float = self.extractor.hop_length / self.extractor.sampling_rate

    @torch.no_grad()
    def map_outputs[Result](
        self,
        clips: Sequence[Clip],
        get_text: Callable[[Clip], str],
        convert_output: Callable[[Any], Iterable[Result]],
    ) -> list[Result]:
        """Return a result for each clip. `convert_output` receives the model output of a batch.

        Only clips of equal length are batched, because padding would change the convolutions.
        """

        def run_batch(batch: Sequence[Clip]) -> Iterable[Result]:
            sample_rate, device = self.extractor.sampling_rate, self.model.device
            audio = [clip.at_rate(sample_rate) for clip in batch]
            features = self.extractor(audio, sampling_rate=sample_rate, return_tensors="pt")
            tokens = self.tokenizer(get_text(batch[0]), return_tensors="pt").input_ids
            input_ids = tokens.to(device).repeat(len(batch), 1)
            return convert_output(self.model(input_ids=input_ids, **features.to(device)))

        max_duration = max((clip.duration for clip in clips), default=1)
        return map_batches(
            run_batch,
            clips,
            lambda clip: (get_text(clip), get_audio_format(clip)),
            max(1, int(_MAX_BATCH_SECONDS / max_duration)),
        )


class PeAFrameSpeechDetector:
    """Detects speech with PE-A-Frame, which scores each audio frame against the text `query`."""

    def __init__(self, model: str, threshold: float, query: str) -> None:
        from transformers import PeAudioFrameLevelModel

        self.encoder = PerceptionEncoder(PeAudioFrameLevelModel, model)
        self.threshold, self.query = threshold, query

    def detect_speech_in_clips(self, clips: Sequence[Clip]) -> list[list[Span]]:
        """Return each clip's spans, in seconds, whose probability exceeds `threshold`."""
        probabilities = self.encoder.map_outputs(
            clips,
            lambda _: self.query,
            lambda output: output.logits_audio_text[:, 0].sigmoid().cpu().numpy(),
        )
        return list(map(self._find_spans, clips, probabilities, strict=True))

    def _find_spans(self, clip: Clip, probabilities: np.ndarray) -> list[Span]:
        is_speech = probabilities > self.threshold
        boundary_frames = np.flatnonzero(np.diff(is_speech, prepend=False, append=False))
        times = np.minimum(boundary_frames * self.encoder.frame_seconds, clip.duration).tolist()
        return list(zip(times[::2], times[1::2], strict=True))
