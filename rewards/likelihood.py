"""The likelihood reward: the probability of the quoted words under Whisper.

Unlike WER, it ranks clips whose transcripts are all correct or all incorrect.
"""

import math
import string
from collections.abc import Sequence
from functools import partial, partialmethod
from typing import NamedTuple

import regex
import torch
import whisper
from torch import Tensor
from torch.nn import functional
from whisper.audio import N_SAMPLES, SAMPLE_RATE, TOKENS_PER_SECOND

from clips import Clip, Prompt
from rewards.base import Part, Score
from rewards.wer import has_reference_words
from voxrl.models.batching import map_batches
from voxrl.models.speech_gate import SpeechGate
from voxrl.models.waveforms import get_audio_format, stack_waveforms
from voxrl.models.whisper_languages import resolve_language
from voxrl.models.whisper_layers import compute_log_mel, run_teacher_forced_decoder
from voxrl.models.whisper_transcriber import DEFAULT_WHISPER_MODEL, WhisperTranscriber
from voxrl.ops.linear import get_precision

# The audio within this distance of a token's center determines the token's probability.
_TOKEN_HALF_WIDTH_SECONDS = 0.25
_MAX_BATCH_SIZE = 16


class _TokenLosses(NamedTuple):
    """One row for each reference token, and a last row for the end-of-text token."""

    losses: Tensor  # [clips, tokens], the cross-entropy
    cross_attention: Tensor  # [clips, tokens, frames]


class AsrLikelihoodReward:
    """The geometric mean of the token probabilities, or 0 for a clip without speech.

    The mean includes the end-of-text token, which penalizes additional words. Each probability is
    also a segment-level reward (`Part`), located by the token's cross-attention. Each clip is
    padded with `silence` seconds of zeros, instead of to Whisper's usual 30 s.
    """

    sample_rate = SAMPLE_RATE

    def __init__(
        self, model: str = DEFAULT_WHISPER_MODEL, language: str | None = "en", silence: float = 4
    ) -> None:
        self.transcriber = WhisperTranscriber(model, language, gpu_dtype=torch.float32)
        self.transcriber.model.requires_grad_(False)
        self.speech_gate = SpeechGate()
        self.padding_samples = round(silence * SAMPLE_RATE)

    @torch.no_grad()
    def __call__(self, clips: Sequence[Clip], low_precision: bool = False) -> list[Score | None]:
        """Return the score of each clip, or None if its prompt has no reference words."""
        return map_batches(
            partial(self._score_batch, low_precision=low_precision),
            clips,
            lambda clip: (clip.prompt, get_audio_format(clip)),
            _MAX_BATCH_SIZE,
        )

    quick = partialmethod(__call__, low_precision=True)

    def get_precision(self, low_precision: bool) -> str:
        """Return the name of the precision in which Whisper's encoder computes."""
        return get_precision(self.transcriber.model, low_precision)

    def differentiable(self, audio: Tensor, prompt: Prompt) -> Tensor | None:
        """Map [..., samples] `audio` to [...] scores, computed in low precision, or to None."""
        if not has_reference_words(prompt, self.transcriber.language):
            return None
        rows = audio.reshape(-1, audio.shape[-1])
        losses = self._compute_token_losses(rows, prompt, low_precision=True).losses
        scores = (-losses.mean(1)).exp()
        # Without speech, the value is 0 but the gradient is still that of the likelihood.
        scores = torch.where(self._detect_speech(rows), scores, scores - scores.detach())
        return scores.view(audio.shape[:-1])

    def _detect_speech(self, audio: Tensor) -> Tensor:
        """Return whether each row of [clips, samples] `audio` has speech, on the model's device."""
        has_speech = list(map(self.speech_gate.has_speech, audio.detach().cpu().numpy()))
        return torch.tensor(has_speech, device=self.transcriber.model.device)

    def _score_batch(self, clips: Sequence[Clip], low_precision: bool) -> Sequence[Score | None]:
        """Score clips of one prompt and one length."""
        prompt = clips[0].prompt
        if not has_reference_words(prompt, self.transcriber.language):
            return [None] * len(clips)
        audio = stack_waveforms(clips, SAMPLE_RATE, self.transcriber.model.device)
        losses, cross_attention = self._compute_token_losses(audio, prompt, low_precision)
        losses = torch.where(self._detect_speech(audio)[:, None], losses, math.inf)
        return list(map(self._build_score, clips, losses.cpu(), cross_attention.cpu(), strict=True))

    def _build_score(self, clip: Clip, losses: Tensor, cross_attention: Tensor) -> Score:
        tokens = self._tokenize_reference(clip.prompt)
        *probabilities, eos_probability = (-losses).exp().tolist()
        token_times = _estimate_token_times(cross_attention[:-1], clip.duration)
        segments = [
            Part(time - _TOKEN_HALF_WIDTH_SECONDS, time + _TOKEN_HALF_WIDTH_SECONDS, probability)
            for token, time, probability in zip(tokens, token_times, probabilities, strict=True)
            if self.transcriber.tokenizer.decode([token]).strip(string.punctuation + " ")
        ]
        eos_start = segments[-1].start + _TOKEN_HALF_WIDTH_SECONDS if segments else 0
        eos_segment = Part(eos_start, clip.duration, eos_probability)
        return Score(float((-losses.mean()).exp()), parts=(*segments, eos_segment))

    def _tokenize_reference(self, prompt: Prompt) -> list[int]:
        # Whisper starts a transcript with a space, except in Chinese and Japanese.
        prefix = "" if regex.match(r"[\p{Han}\p{Hiragana}\p{Katakana}]", prompt.transcript) else " "
        return self.transcriber.tokenizer.encode(prefix + prompt.transcript, disallowed_special=())

    def _compute_token_losses(
        self, audio: Tensor, prompt: Prompt, low_precision: bool
    ) -> _TokenLosses:
        """Run Whisper on [clips, samples] `audio`, with teacher forcing of the transcript."""
        transcriber = self.transcriber
        audio_features = transcriber.encoder(self._compute_spectrogram(audio), low_precision)
        if language := resolve_language(prompt, transcriber.language):
            return self._run_decoder(audio_features, prompt, language)
        outputs = [
            self._run_decoder(features, prompt, transcriber.detect_language(features))
            for features in audio_features.split(1)
        ]
        return _TokenLosses(*(torch.cat(rows) for rows in zip(*outputs, strict=True)))

    def _run_decoder(self, audio_features: Tensor, prompt: Prompt, language: str) -> _TokenLosses:
        model, tokenizer = self.transcriber.model, self.transcriber.get_tokenizer(language)
        prefix_tokens = tokenizer.sot_sequence_including_notimestamps
        reference_tokens, prefix_length = self._tokenize_reference(prompt), len(prefix_tokens)
        max_token_count = model.dims.n_text_ctx - prefix_length
        if len(reference_tokens) > max_token_count:
            raise ValueError(
                f"the quoted words have {len(reference_tokens)} tokens (limit: {max_token_count}). "
                "Use the `linguistic` reward for longer texts."
            )
        tokens = torch.tensor(
            [*prefix_tokens, *reference_tokens, tokenizer.eot], device=model.device
        )
        output = run_teacher_forced_decoder(model.decoder, tokens[:-1], audio_features)
        logits = output.logits[:, prefix_length - 1 :]
        targets = tokens[prefix_length:].repeat(len(logits))
        losses = functional.cross_entropy(logits.flatten(0, 1), targets, reduction="none")
        cross_attention = output.cross_attention[:, prefix_length - 1 :]
        return _TokenLosses(losses.view(len(logits), -1), cross_attention)

    def _compute_spectrogram(self, audio: Tensor) -> Tensor:
        """Pad [clips, samples] `audio`, and compute its [clips, mels, frames] spectrogram."""
        sample_count = audio.shape[1]
        if sample_count > N_SAMPLES:
            raise ValueError(
                f"the clip's duration is {sample_count / SAMPLE_RATE:g} s (limit: 30 s). "
                "Use the `linguistic` reward for longer clips."
            )
        model = self.transcriber.model
        audio = whisper.pad_or_trim(audio, min(sample_count + self.padding_samples, N_SAMPLES))
        return compute_log_mel(audio.to(model.device), model.dims.n_mels)


def _estimate_token_times(cross_attention: Tensor, duration: float) -> list[float]:
    """Return the median time in seconds of each row of [tokens, frames] `cross_attention`.

    Frames after `duration` are excluded. The maximum of a row is often not at the token's time.
    """
    cumulative = cross_attention[:, : math.ceil(duration * TOKENS_PER_SECOND) - 1].cumsum(1)
    return ((cumulative < cumulative[:, -1:] / 2).sum(1) / TOKENS_PER_SECOND).tolist()
