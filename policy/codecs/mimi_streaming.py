"""Streaming implementations of Mimi's encoder and decoder, with weights from transformers.

Sequences have the shape [batch, length, channels]. `hf_*` parameters are transformers modules.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from policy.causal_dit.kv_cache import ConvCache
from policy.causal_dit.layers import CausalConv
from voxrl.ops.linear import prepack_linear_layers, use_low_precision_gradients

# The convolutions process tiles of this many frames, so that activations fit in the CPU cache.
_CPU_TILE_FRAMES = 48
_MAX_DIRECT_CONV_CHANNELS = 128


class _FastElu(torch.autograd.Function):
    """ELU with exp2, because on a CPU expm1 takes as long as the convolutions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        negative_branch = x.clamp(max=0).mul_(math.log2(math.e)).exp2_().sub_(1)
        y = torch.maximum(x, negative_branch, out=negative_branch)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        (y,) = ctx.saved_tensors
        return torch.addcmul(grad_output, grad_output, y.clamp(max=0))


def apply_elu(x: Tensor) -> Tensor:
    """Apply ELU elementwise."""
    return _FastElu.apply(x) if x.is_cpu else functional.elu(x)


class StreamState:
    """The convolution states and the transformer's KV cache of one audio stream."""

    def __init__(self) -> None:
        self.conv_states: dict[nn.Module, Tensor] = {}
        self.kv_cache: Any = None

    def update_conv_state(self, layer: nn.Module, window: Tensor, left_context: int) -> Tensor:
        """Implement `ConvCache`. The new state ends at the last frame of `window`."""
        if layer not in self.conv_states:
            self.conv_states[layer] = window.new_zeros(len(window), left_context, window.shape[2])
        extended = torch.cat([self.conv_states[layer], window], 1)
        self.conv_states[layer] = extended[:, -left_context:].clone()
        return extended


class MimiEncoder(nn.Module):
    """Mimi's encoder, with tiled convolutions and prepacked weights.

    It processes the audio in tiles. On a CPU, transformers' encoder takes about 1.1 times as long
    for a clip of up to 10 s, but 1.5 times as long for one of 30 s.
    """

    def __init__(self, hf_encoder: Any) -> None:
        super().__init__()
        self.transformer = hf_encoder.encoder_transformer
        self.downsample = hf_encoder.downsample
        input_layer, *layers, _, output_layer = hf_encoder.encoder_seanet.layers
        self.input_conv = _convert_conv(input_layer.conv)
        self.output_conv = _convert_conv(output_layer.conv)
        self.blocks = nn.ModuleList(map(_DownsampleBlock, layers[::3], layers[2::3], strict=False))
        self.hop_length = math.prod(layer.conv.stride[0] for layer in layers[2::3])
        prepack_linear_layers(self)

    def forward(self, audio: Tensor) -> Tensor:
        """Encode [batch, samples] to [batch, 512, frames]."""
        state = StreamState()
        tiles = []
        for tile in _split_into_tiles(audio[..., None], self.hop_length):
            tile = self.input_conv(tile, state)
            for block in self.blocks[:-1]:
                tile = block(tile, state)
            tiles.append(tile)
        x = self.output_conv(apply_elu(self.blocks[-1](torch.cat(tiles, 1), state)))
        return self.downsample(self.transformer(x, use_cache=False).last_hidden_state.mT)


class MimiDecoder(nn.Module):
    """Mimi's decoder, with state between calls, tiled convolutions and prepacked weights."""

    def __init__(self, hf_decoder: Any) -> None:
        super().__init__()
        # A depthwise 2x upsampling: [input frame (current, previous), output phase, channels].
        upsample_weight = hf_decoder.upsample.conv.weight[:, 0].T.unflatten(0, (2, 2))
        self.upsample_weight = nn.Buffer(upsample_weight)
        self.transformer = hf_decoder.decoder_transformer
        input_layer, *layers, _, output_layer = hf_decoder.decoder_seanet.layers
        self.input_conv = _convert_conv(input_layer.conv)
        self.output_conv = _convert_conv(output_layer.conv)
        self.blocks = nn.ModuleList(map(_UpsampleBlock, layers[1::3], layers[2::3], strict=False))
        prepack_linear_layers(self)
        use_low_precision_gradients(self)

    def forward(self, frames: Tensor, state: StreamState) -> Tensor:
        """Decode [batch, frames, 512] to [batch, samples], and update `state`."""
        x = state.update_conv_state(self, frames, 1)[:, :, None]
        x = (x[:, 1:] * self.upsample_weight[0] + x[:, :-1] * self.upsample_weight[1]).flatten(1, 2)
        output = self.transformer(x, cache=state.kv_cache, use_cache=True)
        state.kv_cache = output.cache
        x = self.input_conv(output.last_hidden_state, state)
        audio_tiles = []
        for tile in _split_into_tiles(x):
            for block in self.blocks:
                tile = block(tile, state)
            audio_tiles.append(self.output_conv(apply_elu(tile), state)[..., 0])
        return torch.cat(audio_tiles, 1)


def _split_into_tiles(x: Tensor, hop_length: int = 1) -> tuple[Tensor, ...]:
    """Split a CPU tensor along its length, where a frame has `hop_length` elements."""
    return x.split(hop_length * max(1, _CPU_TILE_FRAMES // len(x)), 1) if x.is_cpu else (x,)


class _FrozenConv2d(torch.autograd.Function):
    """conv2d with a frozen weight. PyTorch's would save its input for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.weight = weight
        return functional.conv2d(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        return functional.conv_transpose2d(grad_output, ctx.weight), None, None


class _StreamingConv(CausalConv):
    """A causal convolution that uses conv2d for CPU inputs with few channels."""

    def forward(self, x: Tensor, cache: ConvCache | None = None) -> Tensor:
        if not (cache and x.is_cpu and x.shape[2] <= _MAX_DIRECT_CONV_CHANNELS):
            return super().forward(x, cache)
        # With few channels, unfolding the frames costs more than the matrix multiplication.
        x = cache.update_conv_state(self, x, self.kernel_size - 1).mT[:, :, None]
        weight = self.weight.unflatten(1, (self.kernel_size, -1)).mT[:, :, None]
        return _FrozenConv2d.apply(x, weight, self.bias)[:, :, 0].mT


class _ResidualBlock(nn.Module):
    """Two convolutions with a skip connection. Without gradients, it modifies its input."""

    def __init__(self, hf_block: Any) -> None:
        super().__init__()
        self.conv1, self.conv2 = (_convert_conv(layer.conv) for layer in hf_block.block[1::2])

    def forward(self, x: Tensor, state: StreamState) -> Tensor:
        residual = self.conv2(apply_elu(self.conv1(apply_elu(x), state)))
        return x + residual if x.requires_grad else x.add_(residual)


class _DownsampleBlock(nn.Module):
    """A residual block followed by a strided convolution."""

    def __init__(self, hf_residual_block: Any, hf_strided_conv: Any) -> None:
        super().__init__()
        conv = hf_strided_conv.conv
        self.residual_block = _ResidualBlock(hf_residual_block)
        (self.stride,) = conv.stride
        # It equals a stride-1 convolution whose input frames concatenate `stride` frames each.
        weight = conv.weight.unflatten(2, (-1, self.stride)).permute(0, 3, 1, 2).flatten(1, 2)
        self.conv = _build_causal_conv(weight, conv.bias)

    def forward(self, x: Tensor, state: StreamState) -> Tensor:
        x = apply_elu(self.residual_block(x, state))
        if padding := -x.shape[1] % self.stride:
            x = functional.pad(x, (0, 0, 0, padding))
        return self.conv(x.reshape(len(x), -1, self.stride * x.shape[2]), state)


class _UpsampleBlock(nn.Module):
    """A transposed convolution followed by a residual block."""

    def __init__(self, hf_transposed_conv: Any, hf_residual_block: Any) -> None:
        super().__init__()
        conv = hf_transposed_conv.conv
        self.out_channels = conv.out_channels
        (stride,) = conv.stride
        # It equals a stride-1 convolution whose output frames concatenate `stride` frames each.
        weight = conv.weight.unflatten(2, (-1, stride)).flip(2).permute(3, 1, 0, 2).flatten(0, 1)
        self.conv = _build_causal_conv(weight, conv.bias.repeat(stride))
        self.residual_block = _ResidualBlock(hf_residual_block)

    def forward(self, x: Tensor, state: StreamState) -> Tensor:
        x = self.conv(apply_elu(x), state).reshape(len(x), -1, self.out_channels)
        return self.residual_block(x, state)


def _convert_conv(conv: Any) -> CausalConv:
    """Convert a stride-1 nn.Conv1d to a frozen `CausalConv`."""
    return _build_causal_conv(conv.weight, conv.bias)


def _build_causal_conv(weight: Tensor, bias: Tensor) -> CausalConv:
    """Build a frozen `CausalConv` from an [out_channels, in_channels, kernel_size] weight."""
    out_channels, in_channels, kernel_size = weight.shape
    with torch.device("meta"):
        layer = _StreamingConv(in_channels, out_channels, kernel_size)
    layer.load_state_dict({"weight": weight.mT.flatten(1), "bias": bias}, assign=True)
    return layer.requires_grad_(False)
