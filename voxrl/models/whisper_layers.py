"""Equivalent forward passes for openai-whisper's layers that need less compute."""

from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from whisper.audio import HOP_LENGTH, N_FFT, mel_filters

from voxrl.ops.linear import create_autocast, create_low_precision_copy, prepack_linear_layers


class DecoderOutput(NamedTuple):
    """The output of Whisper's decoder for each input token."""

    logits: Tensor  # [batch, tokens, vocabulary], of the next token
    # [batch, tokens, frames], averaged over the heads of the upper half of the layers, which
    # openai-whisper also uses for word alignment
    cross_attention: Tensor


def optimize_whisper_for_cpu(model: Any) -> None:
    """Prepack the linear layers of `model` and replace its cross-attention, in place.

    Do not call this for a GPU, where openai-whisper's layers compute in fp16.
    """
    prepack_linear_layers(model)
    for block in model.decoder.blocks:
        block.cross_attn.forward = partial(_compute_cross_attention, block.cross_attn)


def compute_log_mel(audio: Tensor, mel_count: int) -> Tensor:
    """Map [batch, samples] `audio` at 16 kHz to its [batch, mels, frames] log-mel spectrogram.

    `whisper.log_mel_spectrogram` would clamp each clip relative to the maximum of the whole batch.
    """
    window = torch.hann_window(N_FFT, device=audio.device)
    spectrum = torch.stft(audio, N_FFT, HOP_LENGTH, window=window, return_complex=True)[..., :-1]
    power = spectrum.real.square() + spectrum.imag.square()
    log_mel = (mel_filters(audio.device, mel_count) @ power).clamp(min=1e-10).log10()
    return (torch.maximum(log_mel, log_mel.amax((1, 2), keepdim=True) - 8) + 4) / 4


def run_teacher_forced_decoder(
    decoder: Any, tokens: Tensor, audio_features: Tensor
) -> DecoderOutput:
    """Run `decoder` on [tokens] `tokens` and the [batch, frames, dim] `audio_features`."""
    x = decoder.token_embedding(tokens) + decoder.positional_embedding[: len(tokens)]
    x = x.expand(len(audio_features), -1, -1)
    layer_weights = []
    for block in decoder.blocks:
        x = x + block.attn(block.attn_ln(x), mask=decoder.mask)[0]
        attention_output, attention_weights = _compute_cross_attention(
            block.cross_attn, block.cross_attn_ln(x), audio_features
        )
        x = x + attention_output
        x = x + block.mlp(block.mlp_ln(x))
        layer_weights.append(attention_weights)
    logits = decoder.ln(x) @ decoder.token_embedding.weight.T
    return DecoderOutput(logits, torch.cat(layer_weights[len(layer_weights) // 2 :], 2).mean(2))


class WhisperEncoder:
    """Runs Whisper's audio encoder on up to 30 s of input. The original requires exactly 30 s."""

    def __init__(self, original: Any) -> None:
        self.original = original

    def __call__(self, spectrogram: Tensor, low_precision: bool) -> Tensor:
        """Map a [batch, mels, frames] `spectrogram` to [batch, frames / 2, dim] features."""
        encoder = self._low_precision_encoder if low_precision else self.original
        with create_autocast(encoder):
            x = functional.gelu(encoder.conv2(functional.gelu(encoder.conv1(spectrogram)))).mT
            x = (x + encoder.positional_embedding[: x.shape[1]]).contiguous()
            for block in encoder.blocks:
                x = block(x)
        return encoder.ln_post(x)

    @cached_property
    def _low_precision_encoder(self) -> Any:
        encoder = create_low_precision_copy(self.original)
        if encoder is not self.original and encoder.positional_embedding.is_cpu:
            for block in encoder.blocks:
                block.attn.qkv_attention = partial(_compute_attention_per_head, block.attn.n_head)
        return encoder


def _compute_attention_per_head(
    head_count: int, q: Tensor, k: Tensor, v: Tensor, _mask: None
) -> tuple[Tensor, None]:
    """Compute attention over [batch, frames, dim] inputs, with the signature of `qkv_attention`.

    On an AMD CPU, bf16 accelerates matrix multiplications but not PyTorch's fused attention.
    """
    queries, keys, values = (
        x.unflatten(2, (head_count, -1)).permute(2, 0, 1, 3).contiguous() for x in (q, k, v)
    )
    queries = queries * queries.shape[-1] ** -0.5
    outputs = [(q @ k.mT).softmax(-1) @ v for q, k, v in zip(queries, keys, values, strict=True)]
    return torch.cat(outputs, -1), None


def _compute_cross_attention(
    attention: Any, x: Tensor, audio_features: Tensor, **_: Any
) -> tuple[Tensor, Tensor]:
    """Return the [batch, tokens, dim] output and the [batch, tokens, heads, frames] weights.

    The key and value projections are applied to the few tokens of `x` instead of to the 1,500
    frames of `audio_features`, which is equivalent by associativity.
    """
    head_count = attention.n_head
    key_weight = attention.key.weight.unflatten(0, (head_count, -1))
    value_weight = attention.value.weight.unflatten(0, (head_count, -1))
    queries = attention.query(x).unflatten(-1, (head_count, -1)) * key_weight.shape[1] ** -0.5
    projected_queries = torch.einsum("bthd,hdw->bthw", queries, key_weight)
    attention_weights = (projected_queries.flatten(1, 2) @ audio_features.mT).softmax(-1)
    context = (attention_weights @ audio_features).view(projected_queries.shape)
    head_outputs = torch.einsum("bthw,hdw->bthd", context, value_weight)
    output = attention.out(head_outputs.flatten(2) + attention.value.bias)
    return output, attention_weights.unflatten(1, projected_queries.shape[1:3])
