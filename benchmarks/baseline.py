"""A baseline that calls the codec and the reward models as their libraries' examples do."""

from collections.abc import Sequence

import jiwer
import soxr
import torch
import whisper
from torch import Tensor
from whisper.normalizers import EnglishTextNormalizer

from clips import Prompt
from policy.store import StoredPolicy
from rewards.iou import compute_coverage_iou
from voxrl.models.loading import get_default_device, load_frozen_model
from voxrl.models.vad import SileroVad
from voxrl.models.whisper_weights import load_whisper


class BaselineScorer:
    """Decode a group and compute four rewards, with one batch per model."""

    def __init__(
        self, stored_policy: StoredPolicy, whisper_model: str = "openai/whisper-tiny"
    ) -> None:
        # Create `SileroVad` first, because it reverts the side effects of importing silero_vad.
        self.vad = SileroVad().model
        import silero_vad
        from audiobox_aesthetics.infer import initialize_predictor
        from transformers import ClapModel, ClapProcessor, MimiModel

        device = get_default_device()
        self.up_projection = torch.tensor(stored_policy.reduction["up"])
        self.feature_mean = torch.tensor(stored_policy.reduction["mean"])
        self.mimi = load_frozen_model(MimiModel, stored_policy.config.codec.model, device)
        self.clap = load_frozen_model(ClapModel, "laion/clap-htsat-fused", device)
        self.clap_processor = ClapProcessor.from_pretrained("laion/clap-htsat-fused")
        self.whisper = load_whisper(whisper_model, device)
        self.audiobox = initialize_predictor()
        self.detect_speech = silero_vad.get_speech_timestamps_sequence

    @torch.no_grad()
    def decode_latents(self, latents: Tensor) -> Tensor:
        """Decode `latents` [clips, frames, dimensions] to 24 kHz audio [clips, samples]."""
        features = (latents.cpu() @ self.up_projection + self.feature_mean).to(self.mimi.device)
        return self.mimi.decoder(features.mT).audio_values[:, 0].cpu()

    def get_applicable_rewards(self, prompt: Prompt) -> Sequence[str]:
        """Return the names of the rewards that can score `prompt`."""
        names = ["semantic", "aesthetic"]
        if prompt.transcript:
            names.append("linguistic")
        if prompt.intervals:
            names.append("temporal")
        return names

    def compute_scores(self, reward_name: str, prompt: Prompt, audio: Tensor) -> list[float]:
        """Score each clip of `audio` [clips, samples] with the reward `reward_name`."""
        score_functions = {
            "semantic": self._compute_semantic_scores,
            "linguistic": self._compute_linguistic_scores,
            "aesthetic": self._compute_aesthetic_scores,
            "temporal": self._compute_temporal_scores,
        }
        return score_functions[reward_name](prompt, audio)

    @torch.no_grad()
    def _compute_semantic_scores(self, prompt: Prompt, audio: Tensor) -> list[float]:
        # For a clip over 10 s, the library encodes three random crops and a downsampled full clip.
        waveforms = [waveform.numpy() for waveform in _resample_batch(audio, 48_000)]
        audio_inputs = self.clap_processor.feature_extractor(
            waveforms, sampling_rate=48_000, return_tensors="pt"
        )
        text_inputs = self.clap_processor.tokenizer(prompt.caption, return_tensors="pt")
        output = self.clap(**audio_inputs.to(self.clap.device), **text_inputs.to(self.clap.device))
        return (output.audio_embeds @ output.text_embeds[0]).tolist()

    def _compute_linguistic_scores(self, prompt: Prompt, audio: Tensor) -> list[float]:
        waveforms = torch.stack(_resample_batch(audio, 16_000))
        log_mels = whisper.log_mel_spectrogram(
            whisper.pad_or_trim(waveforms), self.whisper.dims.n_mels
        )
        device = self.whisper.device
        options = whisper.DecodingOptions(
            language="en", without_timestamps=True, fp16=device.type == "cuda"
        )
        results = whisper.decode(self.whisper, log_mels.to(device), options)
        normalizer = EnglishTextNormalizer()
        return [
            1 - min(jiwer.wer(normalizer(prompt.transcript), normalizer(result.text)), 1)
            for result in results
        ]

    def _compute_aesthetic_scores(self, prompt: Prompt, audio: Tensor) -> list[float]:
        batch = [
            {"path": waveform[None], "sample_rate": 16_000}
            for waveform in _resample_batch(audio, 16_000)
        ]
        return [(axes["PQ"] + axes["CE"] + axes["CU"]) / 3 for axes in self.audiobox.forward(batch)]

    def _compute_temporal_scores(self, prompt: Prompt, audio: Tensor) -> list[float]:
        scores = []
        for waveform in _resample_batch(audio, 16_000):
            timestamps = self.detect_speech(waveform, self.vad, return_seconds=True)
            spans = [(timestamp["start"], timestamp["end"]) for timestamp in timestamps]
            scores.append(compute_coverage_iou(prompt.intervals, spans))
        return scores


def _resample_batch(audio: Tensor, sample_rate: int) -> list[Tensor]:
    return [
        torch.from_numpy(soxr.resample(waveform.numpy(), 24_000, sample_rate)) for waveform in audio
    ]
