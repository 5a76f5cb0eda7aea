"""Equivalent layers for the WavLM encoder of Audiobox Aesthetics that need less compute.

audiobox-aesthetics pads every window to 10 s and then masks the padding. These layers process only
the unpadded audio. All large matrix multiplications are linear layers, which can be prepacked.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from voxrl.ops.linear import PackedLinear

SAMPLE_RATE = 16_000
WINDOW_SAMPLES = 10 * SAMPLE_RATE
_HOP_SAMPLES, _RECEPTIVE_FIELD_SAMPLES = 320, 400  # of one WavLM frame
_CPU_TILE_FRAMES = 50  # small enough for the convolutions' activations to fit in the CPU cache


def pad_to_frame_boundary(window: Tensor) -> Tensor:
    """Pad [..., samples] `window` to the end of the last frame that the original does not mask.

    A frame is unmasked if its hop contains at least one sample of audio.
    """
    frame_count = -(-window.shape[-1] // _HOP_SAMPLES)
    length = min((frame_count - 1) * _HOP_SAMPLES + _RECEPTIVE_FIELD_SAMPLES, WINDOW_SAMPLES)
    return functional.pad(window, (0, length - window.shape[-1]))


def optimize_wavlm(wavlm: Any) -> None:
    """Replace the feature extractor, positional convolution and attention of `wavlm` in place."""
    wavlm.feature_extractor = _FeatureExtractor(wavlm.feature_extractor.conv_layers)
    nn.utils.remove_weight_norm(wavlm.encoder.pos_conv[0])
    wavlm.encoder.pos_conv[0] = _FFTConv1d(wavlm.encoder.pos_conv[0])
    compute_position_bias = lru_cache(4)(wavlm.encoder.layers[0].self_attn.compute_bias)
    for layer in wavlm.encoder.layers:
        layer.self_attn = _SelfAttention(layer.self_attn, compute_position_bias)


class _ConvShape(NamedTuple):
    kernel_size: int
    stride: int


class _FeatureExtractor(nn.Module):
    """The convolutional feature extractor, with each convolution computed as a linear layer."""

    def __init__(self, layers: Any) -> None:
        super().__init__()
        self.first_conv, self.norm = layers[0][0], layers[0][2]
        self.shapes = [_ConvShape(layer[0].kernel_size[0], layer[0].stride[0]) for layer in layers]
        self.linear_layers = nn.ModuleList(_convert_to_linear(layer[0]) for layer in layers[1:])

    def forward(self, audio: Tensor) -> Tensor:
        """Map [batch, samples] `audio` to [batch, channels, frames] features."""
        weight, bias = self._fold_norm_into_first_conv(audio)
        tile_samples = _CPU_TILE_FRAMES * _HOP_SAMPLES if audio.is_cpu else WINDOW_SAMPLES
        overlap_samples = _RECEPTIVE_FIELD_SAMPLES - _HOP_SAMPLES
        features = []
        for start in range(0, audio.shape[1] - _RECEPTIVE_FIELD_SAMPLES + 1, tile_samples):
            x = audio[:, start : start + tile_samples + overlap_samples].unfold(1, *self.shapes[0])
            x = functional.gelu(torch.baddbmm(bias[:, None], x, weight.mT))
            for layer, shape in zip(self.linear_layers, self.shapes[1:], strict=True):
                x = functional.gelu(layer(x.unfold(1, *shape).mT.flatten(2)))
            features.append(x)
        return torch.cat(features, 1).mT

    def _fold_norm_into_first_conv(self, audio: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's weight and bias of the first convolution, fused with its normalization.

        The statistics are over time, so this is the only operation that depends on the padding.
        """
        padded_audio = functional.pad(audio, (0, WINDOW_SAMPLES - audio.shape[1]))
        x = padded_audio.unfold(1, *self.shapes[0]).double()
        mean = x.mean(1)
        centered = x - mean[:, None]
        weight = self.first_conv.weight[:, 0].double()
        variance = ((weight @ (centered.mT @ centered / x.shape[1])) * weight).sum(2)
        gain = self.norm.weight * (variance + self.norm.eps).rsqrt()
        fused_weight = (gain[..., None] * weight).float()
        fused_bias = (self.norm.bias - gain * (mean @ weight.T)).float()
        return fused_weight, fused_bias


class _FFTConv1d(nn.Module):
    """The grouped convolution of kernel size 128, computed by FFT with the overlap-save method."""

    def __init__(self, original: nn.Conv1d) -> None:
        super().__init__()
        assert original.bias is not None
        self.bias, self.groups = original.bias, original.groups
        (self.kernel_size,) = original.kernel_size
        kernel_spectra = torch.fft.rfft(original.weight.detach().flip(2), 2 * self.kernel_size)
        # [frequencies, groups, input channels, output channels]
        self.kernel_spectra = nn.Buffer(
            kernel_spectra.unflatten(0, (self.groups, -1)).permute(3, 0, 2, 1).contiguous()
        )

    def forward(self, x: Tensor) -> Tensor:
        """Map [batch, channels, frames] to `frames` + 1 frames, with padding kernel_size / 2."""
        kernel_size, length = self.kernel_size, x.shape[2] + 1
        x = functional.pad(x, (kernel_size // 2 + 1, kernel_size // 2 + -length % kernel_size))
        blocks = x.unfold(2, 2 * kernel_size, kernel_size).transpose(0, 1).flatten(1, 2)
        input_spectra = torch.fft.rfft(blocks).unflatten(0, (self.groups, -1))
        output_spectra = input_spectra.permute(3, 0, 2, 1).contiguous() @ self.kernel_spectra
        output_blocks = torch.fft.irfft(output_spectra.permute(1, 3, 2, 0).flatten(0, 1))
        y = output_blocks[..., kernel_size:].reshape(len(self.bias), len(x), -1).transpose(0, 1)
        return y[..., :length] + self.bias[:, None]


class _SelfAttention(nn.Module):
    """Self-attention with a gated relative position bias."""

    def __init__(self, original: Any, compute_position_bias: Any) -> None:
        super().__init__()
        self.original, self.compute_position_bias = original, compute_position_bias
        projections = [original.q_proj, original.k_proj, original.v_proj]
        self.qkv_proj = PackedLinear(original.embed_dim, 3 * original.embed_dim)
        self.qkv_proj.weight = nn.Parameter(torch.cat([layer.weight for layer in projections]))
        self.qkv_proj.bias = nn.Parameter(torch.cat([layer.bias for layer in projections]))
        del original.q_proj, original.k_proj, original.v_proj

    def forward(self, query: Tensor, **_: Any) -> tuple[Tensor, None, None]:
        """Map [frames, batch, dim] `query` to the same shape, in the original's tuple."""
        original, frame_count = self.original, len(query)

        def split_heads(x: Tensor) -> Tensor:
            return x.unflatten(2, (original.num_heads, -1)).permute(1, 2, 0, 3)

        gates = original.grep_linear(split_heads(query)).unflatten(-1, (2, -1)).sum(-1).sigmoid()
        gate = gates[..., :1] * (gates[..., 1:] * original.grep_a - 1) + 2
        q, k, v = map(split_heads, self.qkv_proj(query).chunk(3, -1))
        bias = gate * self.compute_position_bias(frame_count, frame_count)
        output = functional.scaled_dot_product_attention(q, k, v, attn_mask=bias)
        return original.out_proj(output.permute(2, 0, 1, 3).flatten(2)), None, None


def _convert_to_linear(convolution: nn.Conv1d) -> PackedLinear:
    layer = PackedLinear(convolution.weight[0].numel(), len(convolution.weight), bias=False)
    layer.weight = nn.Parameter(convolution.weight.mT.flatten(1))
    return layer
