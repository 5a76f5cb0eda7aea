"""Temporal rewards: the IoU of the detected speech and the intervals that the caption specifies."""

from collections.abc import Sequence
from typing import Protocol

from clips import Clip
from clips.types import Span
from rewards.base import Score
from rewards.iou import compute_best_match_iou, compute_coverage_iou
from voxrl.models.vad import SileroVad


class SpeechDetector(Protocol):
    """A model that locates speech in time."""

    def detect_speech_in_clips(self, clips: Sequence[Clip]) -> list[list[Span]]:
        """Return the spans of speech in each clip, in seconds."""


class TemporalIoUReward:
    """The IoU of the prompt's intervals and the spans of speech that `detector` returns."""

    def __init__(self, detector: SpeechDetector) -> None:
        self.detector = detector

    def __call__(self, clips: Sequence[Clip]) -> list[Score | None]:
        """Return the score of each clip, or None if its prompt has no interval."""
        timed_clips = [clip for clip in clips if clip.prompt.intervals]
        spans = dict(
            zip(timed_clips, self.detector.detect_speech_in_clips(timed_clips), strict=True)
        )
        return [self._score_clip(clip, spans[clip]) if clip in spans else None for clip in clips]

    def _score_clip(self, clip: Clip, detected_spans: list[Span]) -> Score:
        target_spans = clip.prompt.intervals
        tg_iou = compute_best_match_iou(target_spans, detected_spans)
        # If an utterance has no interval, speech outside the intervals must not be penalized.
        is_fully_timed = len(target_spans) == len(clip.prompt.speech)
        value = compute_coverage_iou(target_spans, detected_spans) if is_fully_timed else tg_iou
        return Score(value, {"speech_spans": detected_spans, "tg_iou": tg_iou})


class SileroIoUReward(TemporalIoUReward):
    """The temporal IoU with Silero VAD as the detector."""

    def __init__(self, threshold: float = 0.5) -> None:
        super().__init__(SileroVad(threshold))


class PeAFrameIoUReward(TemporalIoUReward):
    """The temporal IoU with PE-A-Frame as the detector."""

    def __init__(
        self,
        model: str = "facebook/pe-a-frame-large",
        threshold: float = 0.3,
        query: str = "a person speaking",
    ) -> None:
        # This imports huggingface_hub, which `SileroIoUReward` does not need.
        from voxrl.models.perception_encoder import PeAFrameSpeechDetector

        super().__init__(PeAFrameSpeechDetector(model, threshold, query))
