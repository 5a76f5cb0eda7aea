"""Voice activity detection (VAD) with Silero VAD."""

from collections.abc import Sequence

import numpy as np
import torch

from clips import Clip
from clips.types import Span
from voxrl.utils.process import disable_onnx_telemetry

SAMPLE_RATE = 16_000


class SileroVad:
    """Silero VAD on ONNX Runtime. `threshold` is the speech probability that starts a span."""

    def __init__(self, threshold: float = 0.5) -> None:
        thread_count = torch.get_num_threads()
        import silero_vad

        torch.set_num_threads(thread_count)  # Importing silero_vad sets the thread count to 1.
        disable_onnx_telemetry()
        # The default model is in TorchScript, which the required PyTorch version cannot load.
        self.model = silero_vad.load_silero_vad(sequence=True)
        self.threshold = threshold

    def detect_speech(self, clip: Clip) -> list[Span]:
        """Return the spans of speech in `clip`, in seconds."""
        from silero_vad import get_speech_timestamps_sequence

        spans = get_speech_timestamps_sequence(
            clip.at_rate(SAMPLE_RATE),
            self.model,
            threshold=self.threshold,
            min_speech_duration_ms=100,  # the duration of one short word
            min_silence_duration_ms=300,  # A pause within a sentence does not end its span.
        )
        return [(span["start"] / SAMPLE_RATE, span["end"] / SAMPLE_RATE) for span in spans]

    def detect_speech_in_clips(self, clips: Sequence[Clip]) -> list[list[Span]]:
        """Return `detect_speech` of each clip."""
        return list(map(self.detect_speech, clips))

    def compute_speech_probabilities(self, audio: np.ndarray) -> np.ndarray:
        """Compute the speech probability of each 32 ms frame of [samples] `audio` at 16 kHz."""
        return self.model.audio_forward(audio)
