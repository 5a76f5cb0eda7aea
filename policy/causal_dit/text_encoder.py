"""Prompt embeddings from the first, middle and last layers of a frozen T5 encoder."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import batched
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from clips import Prompt
from policy.config import TextSettings
from voxrl.models.loading import load_frozen_model, wrap_load_errors
from voxrl.ops.linear import prepack_linear_layers
from voxrl.utils.errors import VoxrlError

UNCONDITIONAL_CAPTION = ""  # Replaces the caption in classifier-free guidance and text dropout.
_FEATURE_LAYER_COUNT = 3
_VALIDATION_BATCH_SIZE = 1024


def get_feature_dim(settings: TextSettings) -> int:
    """Return the last dimension of the embeddings, without loading the encoder's weights."""
    from transformers import AutoConfig

    with wrap_load_errors(settings.encoder):
        return (
            _FEATURE_LAYER_COUNT
            * AutoConfig.from_pretrained(settings.encoder, trust_remote_code=False).d_model
        )


class Tokenizer:
    """The encoder's tokenizer. It rejects captions above `max_tokens` and never truncates."""

    def __init__(self, settings: TextSettings) -> None:
        from transformers import AutoTokenizer

        self.max_tokens = settings.max_tokens
        with wrap_load_errors(settings.encoder):
            self._tokenizer = AutoTokenizer.from_pretrained(
                settings.encoder, trust_remote_code=False
            )

    def __call__(self, captions: Sequence[str], sources: Iterable[str] = ()) -> Any:
        """Return the padded `input_ids` and `attention_mask` of `captions`, both [batch, tokens].

        `sources` are the locations of the captions, for error messages.
        """
        tokens = self._tokenizer(list(captions), padding=True, return_tensors="pt")
        source_iterator = iter(sources)
        for token_count in tokens.attention_mask.sum(1).tolist():
            source = next(source_iterator, "prompt")
            if token_count > self.max_tokens:
                raise VoxrlError(
                    f"{source}: the caption has {token_count} tokens (text encoder limit: "
                    f"{self.max_tokens}). Shorten the caption."
                )
        return tokens


def validate_token_counts(prompts: Sequence[Prompt], settings: TextSettings) -> None:
    """Raise VoxrlError if a caption has more than `settings.max_tokens` tokens.

    Loading the tokenizer takes seconds, so it is avoided if possible. ASCII text has at most one
    token per character, plus a word boundary at its start and an end-of-sequence token.
    """
    long_prompts = [
        prompt
        for prompt in prompts
        if len(prompt.caption) + 2 > settings.max_tokens or not prompt.caption.isascii()
    ]
    if long_prompts:
        tokenizer = Tokenizer(settings)
        for batch in batched(long_prompts, _VALIDATION_BATCH_SIZE, strict=False):
            tokenizer([prompt.caption for prompt in batch], [prompt.source for prompt in batch])


class TextEncoder:
    """Encodes captions, with an optional LRU cache of `cache_size` embeddings.

    With a cache, captions are encoded one at a time. An embedding is then independent of the
    cache's contents, which a resumed run requires to be bit-identical.
    """

    def __init__(self, settings: TextSettings, device: torch.device, cache_size: int = 0) -> None:
        from transformers import T5EncoderModel

        self._tokenizer = Tokenizer(settings)
        self._model = load_frozen_model(T5EncoderModel, settings.encoder, device)
        prepack_linear_layers(self._model)
        self._encode_cached = lru_cache(cache_size)(self._encode_caption) if cache_size else None

    def __call__(self, captions: Sequence[str]) -> list[Tensor]:
        """Return an fp16 embedding of shape [tokens, 3 * d_model] for each caption."""
        if self._encode_cached:
            return [self._encode_cached(caption) for caption in captions]
        return self._encode_batch(captions)

    def clear_cache(self) -> None:
        """Remove all cached embeddings."""
        if self._encode_cached:
            self._encode_cached.cache_clear()

    def _encode_caption(self, caption: str) -> Tensor:
        return self._encode_batch([caption])[0]

    @torch.no_grad()
    def _encode_batch(self, captions: Sequence[str]) -> list[Tensor]:
        tokens = self._tokenizer(captions).to(self._model.device)
        hidden_states = self._model(**tokens, output_hidden_states=True).hidden_states
        selected = (hidden_states[1], hidden_states[len(hidden_states) // 2], hidden_states[-1])
        # T5's activations grow about 1000-fold with depth, so each layer is normalized separately.
        features = torch.cat([functional.layer_norm(x, x.shape[-1:]) for x in selected], -1).half()
        return [row[mask] for row, mask in zip(features, tokens.attention_mask.bool(), strict=True)]
