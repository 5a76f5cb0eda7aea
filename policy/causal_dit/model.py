"""The chunk-causal diffusion transformer (VoxAudio, section III-B)."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from policy.causal_dit.conditioning import UNKNOWN_DURATION, EncodedCondition, TextCondition
from policy.causal_dit.kv_cache import KeyValuePair, StreamCache
from policy.causal_dit.layers import (
    AdaLNModulation,
    CausalConv,
    FourierEmbedding,
    GatedFeedForward,
    QKVProjection,
    apply_modulation,
    compute_attention,
    compute_rotary_embedding,
)
from policy.causal_dit.posterior import Posterior
from policy.config import BackboneSettings, RealizationSettings
from policy.realization import RealizationLatent
from voxrl.ops.linear import prepack_linear_layers


@dataclass(frozen=True)
class BlockInputs:
    """The inputs that are the same for all blocks of the text stream or of the audio stream."""

    modulation_input: Tensor  # [rows, width]: a row for each audio chunk, or for each caption
    modulation_indices: Tensor  # [batch, length]: each token's row of `modulation_input`
    rotary_embedding: Tensor  # [length, 1, 1, head_dim / 2]
    cache: StreamCache | None = None


class DiTBlock(nn.Module):
    """A transformer block with AdaLN: one stream of a joint block, or a whole fused block."""

    def __init__(self, config: BackboneSettings, kernel_size: int) -> None:
        super().__init__()
        self.modulation = AdaLNModulation(config.width, 6)
        self.inputs = QKVProjection(config.width, config.heads)
        self.output = CausalConv(config.width, config.width, kernel_size)
        self.feed_forward = GatedFeedForward(config.width, config.hidden, kernel_size)

    def forward(
        self,
        x: Tensor,
        block_inputs: BlockInputs,
        attention_mask: Tensor,
        text_kv: KeyValuePair | None = None,
    ) -> tuple[Tensor, KeyValuePair]:
        """Map [batch, length, width] to the same shape. Also return the keys and values of `x`."""
        cache = block_inputs.cache
        shift, scale, gate, ff_shift, ff_scale, ff_gate = self.modulation.compute_per_token(
            block_inputs.modulation_input, block_inputs.modulation_indices
        )
        queries, kv = self.inputs(apply_modulation(x, shift, scale), block_inputs.rotary_embedding)
        if cache:
            empty_kv = KeyValuePair(kv.keys[:, :, :0], kv.values[:, :, :0])
            full_kv = cache.update_kv(self, text_kv or empty_kv, kv)
        elif text_kv:
            full_kv = KeyValuePair(
                torch.cat([text_kv.keys, kv.keys], 2), torch.cat([text_kv.values, kv.values], 2)
            )
        else:
            full_kv = kv
        x = x.addcmul(gate, self.output(compute_attention(queries, full_kv, attention_mask), cache))
        x = x.addcmul(ff_gate, self.feed_forward(apply_modulation(x, ff_shift, ff_scale), cache))
        return x, kv


class TextStream(nn.Module):
    """The text stream of the joint blocks. Its last block computes only keys and values."""

    def __init__(self, config: BackboneSettings, text_feature_dim: int) -> None:
        super().__init__()
        self.head_dim = config.width // config.heads
        self.project = nn.Linear(text_feature_dim, config.width)
        self.mix = GatedFeedForward(config.width, config.hidden, kernel_size=1)
        self.duration = FourierEmbedding(config.width, min_period=0.5, max_period=2000)
        self.summarise = GatedFeedForward(config.width, config.hidden, kernel_size=1)
        self.blocks = nn.ModuleList(
            DiTBlock(config, kernel_size=1) for _ in range(config.joint_blocks - 1)
        )
        self.last_modulation = AdaLNModulation(config.width, 2)
        self.last_inputs = QKVProjection(config.width, config.heads)

    def forward(self, condition: TextCondition) -> EncodedCondition:
        """Compute the pooled embedding, and the text keys and values of each joint block."""
        mask, duration = condition.text_mask, condition.duration
        x = self.project(condition.text)
        x = x + self.mix(x)
        pooled = (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        pooled = pooled + self.duration(duration) * (duration != UNKNOWN_DURATION)[:, None]
        pooled = self.summarise(pooled)

        positions = torch.arange(x.shape[1], device=x.device)
        rotary_embedding = compute_rotary_embedding(positions, self.head_dim)
        modulation_indices = torch.arange(len(x), device=x.device)[:, None]
        block_inputs = BlockInputs(pooled, modulation_indices, rotary_embedding)
        kv_pairs = []
        for block in self.blocks:
            x, kv = block(x, block_inputs, mask[:, None, None])
            kv_pairs.append(kv)
        x = apply_modulation(x, *self.last_modulation.compute_per_token(pooled, modulation_indices))
        kv_pairs.append(self.last_inputs(x, rotary_embedding)[1])
        keys, values = [kv.keys for kv in kv_pairs], [kv.values for kv in kv_pairs]
        unlimited_counts = torch.full((len(x),), torch.iinfo(torch.long).max, device=x.device)
        return EncodedCondition(keys, values, mask, pooled, unlimited_counts)


class CausalDiT(nn.Module):
    """Predicts the flow velocity of audio latents that have a separate timestep for each chunk.

    The attribute names of all submodules and parameters are keys in stored safetensors files.
    """

    def __init__(
        self,
        config: BackboneSettings,
        latent_dim: int,
        text_feature_dim: int,
        realization: RealizationSettings | None = None,
    ) -> None:
        super().__init__()
        self.head_dim = config.width // config.heads
        # If true, recompute each audio block's activations in the backward pass to save memory.
        self.gradient_checkpointing = False
        self.text_stream = TextStream(config, text_feature_dim)
        self.time = FourierEmbedding(config.width, min_period=0.05, max_period=10)
        # RoPE encodes only relative positions, but captions give absolute times ("from 3.5s").
        self.position = FourierEmbedding(config.width, min_period=8, max_period=2000)
        self.project = CausalConv(latent_dim, config.width, config.edge_kernel)
        self.mix = GatedFeedForward(config.width, config.hidden, config.edge_kernel)
        block_count = config.joint_blocks + config.fused_blocks
        self.blocks = nn.ModuleList(DiTBlock(config, config.kernel) for _ in range(block_count))
        self.last_modulation = AdaLNModulation(config.width, 2)
        self.output = CausalConv(config.width, latent_dim, config.edge_kernel)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)
        self.realization = RealizationLatent(realization, config.width) if realization else None
        self.posterior: Posterior | None = None

    def add_posterior(self) -> None:
        """Add the posterior for pretraining, and make the attribute matrix W trainable.

        Do nothing if the model has no realization latent.
        """
        if self.realization:
            z_dim = self.realization.settings.dimensions
            self.posterior = Posterior(self.output.out_features, z_dim)
            self.realization.attributes.requires_grad_()

    def enable_gradient_checkpointing(self) -> None:
        """Recompute each audio block's activations in the backward pass."""
        self.gradient_checkpointing = True

    def get_muon_parameters(self) -> list[Tensor]:
        """Return the weights of the linear layers that are not initialized to zero.

        The posterior is excluded, because it learns the attributes several times faster with Adam.
        """
        excluded = {self.output, *(self.posterior.modules() if self.posterior else ())}
        layers = (layer for layer in self.modules() if isinstance(layer, nn.Linear))
        return [
            layer.weight
            for layer in layers
            if layer not in excluded and not isinstance(layer, AdaLNModulation)
        ]

    def prepack_weights(self, int8: bool = False) -> None:
        """Prepack the linear layers for inference. Call it again after the weights change."""
        cpu_dtype = torch.int8 if int8 else torch.float32
        prepack_linear_layers(self, torch.bfloat16 if self.output.weight.is_cuda else cpu_dtype)

    def encode_condition(self, condition: TextCondition) -> EncodedCondition:
        """Run the text stream on `condition`."""
        with _create_autocast(condition.text):
            return self.text_stream(condition)

    def apply_realization(self, condition: EncodedCondition, z: Tensor | None) -> EncodedCondition:
        """Add [batch, z_dim] `z` to `condition`. `z` is None without a realization latent."""
        return self.realization(condition, z) if self.realization else condition

    def forward(
        self,
        latents: Tensor,  # [batch, frames, dimensions]
        timesteps: Tensor,  # [batch, chunks]: 0 is noise, 1 is data
        chunk_indices: Tensor,  # [batch, frames]: each frame's chunk, non-decreasing from 0
        condition: EncodedCondition,
        cache: StreamCache | None = None,
    ) -> Tensor:
        """Return the velocity, [batch, frames, dimensions].

        With `cache`, `latents` is the window that starts at frame `cache.start`.
        """
        batch_size, frame_count, _ = latents.shape
        device = latents.device
        start, kv_length = (cache.start, cache.kv_length) if cache else (0, frame_count)
        positions = start + torch.arange(frame_count, device=device)
        # Eq. 3: a frame attends to the text, the cached frames, its chunk and all earlier chunks.
        key_counts = start + (chunk_indices[:, None] <= chunk_indices[:, :, None]).sum(-1)
        key_counts = torch.minimum(key_counts, condition.frame_counts[:, None])
        audio_mask = torch.arange(kv_length, device=device) < key_counts[:, None, :, None]
        text_mask = condition.text_mask[:, None, None].expand(-1, -1, frame_count, -1)
        joint_mask = torch.cat([text_mask, audio_mask], -1)

        with _create_autocast(latents):
            chunk_embeddings = self.time(timesteps) + condition.pooled_embedding[:, None]
            row_offsets = timesteps.shape[1] * torch.arange(batch_size, device=device)[:, None]
            block_inputs = BlockInputs(
                modulation_input=chunk_embeddings.flatten(0, 1),
                modulation_indices=chunk_indices + row_offsets,
                rotary_embedding=compute_rotary_embedding(positions, self.head_dim),
                cache=cache,
            )
            x = self.project(latents, cache)
            x = (x + self.mix(x, cache) + self.position(positions.float())).float()
            text_kv_pairs = zip(condition.keys, condition.values, strict=True)
            text_kvs = iter([KeyValuePair(keys, values) for keys, values in text_kv_pairs])
            for block in self.blocks:
                text_kv = next(text_kvs, None)  # None for the fused blocks, which come last
                run_block = (
                    partial(checkpoint, block, use_reentrant=False)
                    if self.gradient_checkpointing
                    else block
                )
                x, _ = run_block(x, block_inputs, joint_mask if text_kv else audio_mask, text_kv)
            shift, scale = self.last_modulation.compute_per_token(
                block_inputs.modulation_input, block_inputs.modulation_indices
            )
            return self.output(apply_modulation(x, shift, scale), cache).float()


def _create_autocast(tensor: Tensor) -> torch.autocast:
    """Return a bf16 autocast context that is enabled if `tensor` is on a GPU. Weights stay fp32.

    The model enters it internally because DeepSpeed disables an outer autocast for the trained
    policy only, and the old and reference policies must have the same rounding errors.
    """
    # The cache of cast weights is disabled because it must not outlive a CUDA graph capture.
    return torch.autocast(tensor.device.type, torch.bfloat16, tensor.is_cuda, cache_enabled=False)
