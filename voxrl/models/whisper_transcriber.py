"""Speech recognition with Whisper, by greedy decoding."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import whisper
from torch import Tensor
from whisper import DecodingResult
from whisper.audio import N_SAMPLES, SAMPLE_RATE
from whisper.tokenizer import LANGUAGES, Tokenizer

from clips import Clip
from clips.audio import split_into_windows
from voxrl.models.batching import map_batches
from voxrl.models.loading import get_default_device
from voxrl.models.whisper_languages import parse_language, resolve_language
from voxrl.models.whisper_layers import (
    WhisperEncoder,
    compute_log_mel,
    optimize_whisper_for_cpu,
    run_teacher_forced_decoder,
)
from voxrl.models.whisper_weights import load_whisper
from voxrl.ops.linear import get_precision
from voxrl.utils.errors import VoxrlError

DEFAULT_WHISPER_MODEL = "openai/whisper-tiny"
# These limits exceed any human speaking rate, so they only truncate Whisper's repetition loops.
# In some scripts, one character needs up to three tokens.
_MAX_ENGLISH_TOKENS_PER_SECOND, _MAX_NON_ENGLISH_TOKENS_PER_SECOND = 10, 60
_REFERENCE_TOKENS_PER_WINDOW = 300  # The decoder's context length is 448.
_MAX_BATCH_SIZE = 36  # windows; each has a KV cache of 0.25 GB with large-v3


class WhisperTranscriber:
    """Transcribes audio of any duration.

    `model` is a name that `load_whisper` accepts. `language` is the default for prompts that
    specify none. If it is None, Whisper detects the language. `gpu_dtype` is the dtype of the
    weights on a GPU.
    """

    def __init__(
        self,
        model: str = DEFAULT_WHISPER_MODEL,
        language: str | None = "en",
        gpu_dtype: torch.dtype = torch.float16,
    ) -> None:
        self.language = parse_language(language) if language else None
        device = get_default_device()
        self.model = load_whisper(
            model, device, gpu_dtype if device.type == "cuda" else torch.float32
        )
        if self.model.device.type == "cpu":
            optimize_whisper_for_cpu(self.model)
        self.encoder = WhisperEncoder(self.model.encoder)
        self.tokenizer = self.get_tokenizer(self.language)

    def get_precision(self, low_precision: bool) -> str:
        """Return the name of the precision in which the encoder computes during transcription."""
        if self.model.device.type == "cuda":
            return "fp16"
        return get_precision(self.model, low_precision)

    def get_tokenizer(self, language: str | None) -> Tokenizer:
        """Return the tokenizer for a language code. Raise if the model does not support it."""
        is_multilingual, language_count = self.model.is_multilingual, self.model.num_languages
        supported_codes = list(LANGUAGES)[: language_count if is_multilingual else 1]
        if language and language not in supported_codes:
            raise VoxrlError(
                f"this Whisper model does not support the language {language!r}. "
                "Set the option `model` to one that does, such as openai/whisper-large-v3."
            )
        return whisper.tokenizer.get_tokenizer(
            is_multilingual, num_languages=language_count, language=language
        )

    def transcribe(self, clips: Sequence[Clip], low_precision: bool = False) -> list[str]:
        """Return the transcript of each clip, in the language of its prompt."""
        return [join_transcripts(results) for results in self.decode_clips(clips, low_precision)]

    def decode_windows(
        self, windows: Sequence[np.ndarray], low_precision: bool = False
    ) -> list[DecodingResult]:
        """Decode [samples] windows of up to 30 s at 16 kHz, in the default language.

        Decoding is always greedy, whereas `whisper.transcribe` falls back to sampling.
        """
        return self._decode_batch(windows, self.language, low_precision) if windows else []

    def decode_clips(
        self, clips: Sequence[Clip], low_precision: bool = False
    ) -> list[list[DecodingResult]]:
        """Return a result for each window of `split_clip`, for each clip.

        The windows of all clips in the same language are decoded together.
        """
        batches: dict[str | None, dict[Clip, list[np.ndarray]]] = defaultdict(dict)
        for clip in clips:
            batches[resolve_language(clip.prompt, self.language)][clip] = self.split_clip(clip)
        results: dict[Clip, list[DecodingResult]] = {}
        for language, batch in batches.items():
            windows = [window for clip_windows in batch.values() for window in clip_windows]
            batch_results = iter(self._decode_batch(windows, language, low_precision))
            results |= {clip: [next(batch_results) for _ in batch[clip]] for clip in batch}
        return [results[clip] for clip in clips]

    def split_clip(self, clip: Clip) -> list[np.ndarray]:
        """Split `clip` into [samples] windows at 16 kHz.

        Whisper truncates audio at 30 s and text at the decoder's context length, so the windows
        are shorter if the prompt's transcript has many tokens.
        """
        audio = clip.at_rate(SAMPLE_RATE)
        token_count = len(self.tokenizer.encode(clip.prompt.transcript, disallowed_special=()))
        max_length = math.ceil(len(audio) * _REFERENCE_TOKENS_PER_WINDOW / max(token_count, 1))
        return split_into_windows(audio, min(max(max_length, 5 * SAMPLE_RATE), N_SAMPLES))

    @torch.no_grad()
    def detect_language(self, audio_features: Tensor) -> str:
        """Return the most probable language code for [1, frames, dim] `audio_features`.

        Unlike `whisper.detect_language`, this accepts features of less than 30 s.
        """
        if not self.model.is_multilingual:
            return "en"
        start_token = torch.tensor([self.tokenizer.sot], device=self.model.device)
        logits = run_teacher_forced_decoder(self.model.decoder, start_token, audio_features).logits
        language_index = int(logits[0, 0, list(self.tokenizer.all_language_tokens)].argmax())
        return self.tokenizer.all_language_codes[language_index]

    @torch.no_grad()
    def _decode_batch(
        self, windows: Sequence[np.ndarray], language: str | None, low_precision: bool
    ) -> list[DecodingResult]:
        tokenizer = self.get_tokenizer(language)
        language = language if self.model.is_multilingual else "en"
        options = whisper.DecodingOptions(
            language=language,
            without_timestamps=True,
            sample_len=max(self._get_token_limit(window, language) for window in windows),
            fp16=self.model.device.type == "cuda",
        )
        prepare_inputs = partial(self._prepare_inputs, low_precision=low_precision)
        results = []
        for batch in itertools.batched(windows, _MAX_BATCH_SIZE, strict=False):
            inputs = map_batches(prepare_inputs, batch, lambda _: None, _MAX_BATCH_SIZE)
            results += whisper.decode(self.model, torch.stack(inputs), options)
        truncated_results = []
        for window, result in zip(windows, results, strict=True):
            tokens = result.tokens[: self._get_token_limit(window, result.language)]
            truncated_results.append(replace(result, text=tokenizer.decode(tokens).strip()))
        return truncated_results

    def _get_token_limit(self, window: np.ndarray, language: str | None) -> int:
        context_length = self.model.dims.n_text_ctx
        if language == "en":
            tokens_per_second, max_token_count = _MAX_ENGLISH_TOKENS_PER_SECOND, context_length // 2
        else:
            prefix_length = len(self.tokenizer.sot_sequence_including_notimestamps)
            tokens_per_second = _MAX_NON_ENGLISH_TOKENS_PER_SECOND
            max_token_count = context_length - prefix_length
        return min(16 + tokens_per_second * len(window) // SAMPLE_RATE, max_token_count)

    def _prepare_inputs(self, windows: Sequence[np.ndarray], low_precision: bool) -> Tensor:
        """Return [batch, frames, dim] audio features on a CPU, or else spectrograms, on which
        `whisper.decode` runs the encoder in fp16."""
        audio = torch.from_numpy(np.stack(list(map(whisper.pad_or_trim, windows))))
        spectrograms = compute_log_mel(audio.to(self.model.device), self.model.dims.n_mels)
        return self.encoder(spectrograms, low_precision) if spectrograms.is_cpu else spectrograms


def join_transcripts(results: Sequence[DecodingResult]) -> str:
    """Join the texts of consecutive windows into one transcript."""
    return " ".join(result.text for result in results).strip()
