"""CausalDiT as a `FlowPolicy`, with its cached sampler and its streaming decoder."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from clips import Prompt
from policy.base import Condition, EncodedPrompt, FlowPolicy, VelocityInputs
from policy.causal_dit.conditioning import EncodedCondition, TextCondition
from policy.causal_dit.cuda_graphs import create_sampler
from policy.causal_dit.layers import AdaLNModulation, CausalConv, unfold_causal
from policy.causal_dit.model import CausalDiT
from policy.causal_dit.padding import (
    GroupShapes,
    call_for_each_group,
    concatenate_padded,
    split_padded,
)
from policy.causal_dit.schedule import ChunkSchedule
from policy.causal_dit.text_encoder import UNCONDITIONAL_CAPTION, TextEncoder, validate_token_counts
from policy.codecs.base import Codec
from policy.codecs.mimi import load_codec
from policy.config import LoraSettings, PolicyConfig
from policy.lora import inject_lora_adapters, merge_weights
from policy.realization import Realization, RealizationLatent, get_target_attributes
from policy.solver import StepCallback, sample_noise
from policy.weights import NumpyStateDict, load_weights
from voxrl.utils.errors import VoxrlError

POSTERIOR_PREFIX = "posterior."
DEFAULT_REALIZATION = Realization()
_GPU_MEMORY_FRACTION = 0.2
_CPU_ACTIVATION_BYTES = 120e6  # on a CPU, larger batches are no faster


def build_backbone(config: PolicyConfig) -> CausalDiT:
    """Return the network of `config`, randomly initialized."""
    return CausalDiT(
        config.backbone, config.codec.dimensions, config.text_features, config.realization
    )


class CausalDiTPolicy(FlowPolicy):
    """The built-in architecture. Its condition has `prompt_embeds`, `unconditional_embeds`,
    `duration` and `z`."""

    is_causal = True
    decoder_batch_seconds = 30

    def __init__(
        self, config: PolicyConfig, state_dict: NumpyStateDict, reduction: NumpyStateDict
    ) -> None:
        self.config, self.state_dict, self.reduction = config, state_dict, reduction
        self.default_duration = config.default_duration
        self.steps, self.guidance_scale = config.sampler.steps, config.sampler.guidance
        # With `guide_every`, the steps that compute guidance depend on the padded length.
        self.max_duration_padding = 0.25 if config.sampler.guide_every == 1 else 0

    @cached_property
    def codec(self) -> Codec:
        """The audio codec, with this policy's reduction."""
        return load_codec(self.config.codec, self.reduction, self.device)

    @cached_property
    def sample_rate(self) -> int:  # type: ignore[override]
        """The codec's sample rate."""
        return self.codec.sample_rate

    @cached_property
    def text_encoder(self) -> TextEncoder:
        """The frozen text encoder."""
        return TextEncoder(self.config.text, self.device, cache_size=256)

    def build_model(self) -> CausalDiT:
        model = build_backbone(self.config)
        if any(name.startswith(POSTERIOR_PREFIX) for name in self.state_dict):
            model.add_posterior()
        if _get_shapes(model.state_dict()) != _get_shapes(self.state_dict):
            raise VoxrlError(
                "the tensors in the policy's model.safetensors do not match its config.json. Copy "
                "both files again, from the same policy."
            )
        load_weights(model, self.state_dict)
        return model

    def validate_prompts(self, prompts: Sequence[Prompt]) -> None:
        if realization := self.config.realization:
            for prompt in prompts:
                get_target_attributes(prompt, realization)
        validate_token_counts(prompts, self.config.text)

    def encode_prompt(
        self, prompt: Prompt, seeds: Sequence[int], realization: Realization = DEFAULT_REALIZATION
    ) -> EncodedPrompt:
        realization.validate(self.config.realization)
        duration, z = self.resolve_duration(prompt), None
        if latent := self._realization_latent:
            z = torch.stack([latent.sample_latent(prompt, seed, realization) for seed in seeds])
        (prompt_embeds,) = self.text_encoder([prompt.caption])
        (unconditional_embeds,) = self.text_encoder([UNCONDITIONAL_CAPTION])
        condition = {
            "prompt_embeds": prompt_embeds[None],
            "unconditional_embeds": unconditional_embeds[None],
            "duration": duration,
            "z": z,
        }
        frame_count = math.ceil(round(duration * self.codec.frame_rate, 6))
        return EncodedPrompt(condition, (frame_count, self.config.codec.dimensions), duration)

    def get_timesteps(self, encoded: EncodedPrompt) -> Tensor:
        schedule = ChunkSchedule.from_settings(encoded.latent_shape[0], self.config.sampler)
        by_chunk = schedule.get_timesteps(torch.arange(len(schedule) + 1)[:, None])
        return by_chunk[:, schedule.get_chunk_indices()]

    def predict_velocity(
        self,
        model: CausalDiT,
        latents: Tensor,
        timesteps: Tensor,
        condition: Condition,
        guidance_scale: float,
    ) -> Tensor:
        inputs = VelocityInputs(latents, timesteps, condition)
        return self.predict_velocities(model, [inputs], guidance_scale)[0]

    def predict_velocities(
        self, model: CausalDiT, batches: Sequence[VelocityInputs], guidance_scale: float
    ) -> list[Tensor]:
        shapes = [inputs.latents.shape[:2] for inputs in batches]
        conditions = [inputs.condition for inputs in batches]
        frame_count, chunk_frames = (
            max(shape[1] for shape in shapes),
            self.config.sampler.chunk_frames,
        )
        latents = concatenate_padded([inputs.latents for inputs in batches], frame_count)
        timesteps = concatenate_padded([inputs.timesteps for inputs in batches], frame_count)
        chunk_indices = torch.arange(frame_count, device=latents.device) // chunk_frames
        inputs = (latents, timesteps[:, ::chunk_frames], chunk_indices.expand(len(latents), -1))
        velocity = model(*inputs, _encode_conditions(model, conditions, shapes, ["prompt_embeds"]))
        if guidance_scale != 1:
            unconditional = _encode_conditions(model, conditions, shapes, ["unconditional_embeds"])
            velocity = velocity + (guidance_scale - 1) * (velocity - model(*inputs, unconditional))
        return split_padded(velocity, shapes)

    def get_frame_budget(self) -> int:
        """On a GPU, return the frames whose activations fill `_GPU_MEMORY_FRACTION` in training.

        Per frame, the sampler's KV caches need about as much, over all of its CUDA graphs.
        """
        backbone = self.config.backbone
        width, hidden, kernel = backbone.width, backbone.hidden, backbone.kernel
        bytes_per_block = 2 * kernel * (2 * width + hidden) + 8 * hidden + 100 * width
        bytes_per_frame = (backbone.joint_blocks + backbone.fused_blocks) * bytes_per_block
        if self.device.type != "cuda":
            return int(_CPU_ACTIVATION_BYTES / bytes_per_frame)
        total_bytes = torch.cuda.get_device_properties(self.device).total_memory
        return int(_GPU_MEMORY_FRACTION * total_bytes / bytes_per_frame)

    def sample_with_callbacks(
        self,
        model: CausalDiT,
        encoded_prompts: Sequence[EncodedPrompt],
        seeds: Sequence[Sequence[int]],
        callbacks: Sequence[StepCallback | None],
    ) -> list[Tensor]:
        """Sample in one batch, padded to the longest prompt."""
        shapes = _get_group_shapes(encoded_prompts, seeds)
        on_step = partial(call_for_each_group, callbacks, shapes) if any(callbacks) else None
        latents = torch.cat(list(self._stream_latents(model, encoded_prompts, seeds, on_step)), 1)
        return split_padded(latents, shapes)

    def stream_audio(self, model: CausalDiT, encoded: EncodedPrompt, seed: int) -> Iterator[Tensor]:
        """Yield [samples] audio for each chunk of latents, as soon as that chunk is final."""
        decode = self.codec.create_streaming_decoder()
        for latents in self._stream_latents(model, [encoded], [[seed]]):
            yield decode(latents.cpu())[0]

    def decode_latents(self, latents: Tensor, condition: Condition) -> Tensor:
        return self.codec.create_streaming_decoder()(latents.cpu())

    def clear_caches(self) -> None:
        self.text_encoder.clear_cache()

    def get_lora_target_modules(self, model: CausalDiT) -> list[str]:
        """Return the attention and feed-forward layers of the blocks."""
        return [
            name
            for name, layer in model.named_modules()
            if isinstance(layer, nn.Linear)
            and "blocks." in name
            and not isinstance(layer, AdaLNModulation)
        ]

    def get_muon_parameters(self, model: CausalDiT) -> list[Tensor]:
        return model.get_muon_parameters()

    def add_lora_adapters(self, model: CausalDiT, settings: LoraSettings) -> None:
        layers = {name: model.get_submodule(name) for name in self.get_lora_target_modules(model)}
        inject_lora_adapters(model, settings, list(layers))
        for name, layer in layers.items():
            if isinstance(layer, CausalConv):
                # Unfold before peft's wrapper, so that the adapter also receives the whole window.
                hook = partial(_unfold_input, layer.kernel_size)
                model.get_submodule(name).register_forward_pre_hook(hook)
                layer.kernel_size = 1

    def prepare_rollout_model(self, model: CausalDiT, lora: LoraSettings | None) -> None:
        """The cached sampler needs plain, prepacked layers, so adapters are merged on each load."""
        _ = self.codec, self.text_encoder  # loaded at start-up, and not within rollout.timeout
        super().prepare_rollout_model(model, None)
        model.prepack_weights(self.config.sampler.int8)

    def load_rollout_weights(
        self, model: CausalDiT, weights: NumpyStateDict, lora: LoraSettings | None
    ) -> None:
        load_weights(model, merge_weights(self.state_dict, weights, lora))
        model.prepack_weights(self.config.sampler.int8)

    @cached_property
    def _sampler(self) -> Callable[..., Iterator[Tensor]]:
        return create_sampler(self.device)

    @cached_property
    def _realization_latent(self) -> RealizationLatent | None:
        """A copy for sampling z, which needs only the matrix W. RL does not train W."""
        if not self.config.realization:
            return None
        latent = RealizationLatent(self.config.realization, self.config.backbone.width)
        latent.attributes.copy_(torch.tensor(self.state_dict["realization.attributes"]))
        return latent

    @torch.no_grad()
    def _stream_latents(
        self,
        model: CausalDiT,
        encoded_prompts: Sequence[EncodedPrompt],
        seeds: Sequence[Sequence[int]],
        on_step: StepCallback | None = None,
    ) -> Iterator[Tensor]:
        """Return an iterator over final latents, [clips, frames, dimensions]."""
        shapes = _get_group_shapes(encoded_prompts, seeds)
        # Both branches of guidance receive z, so that it amplifies only the caption.
        branches = ["prompt_embeds", *["unconditional_embeds"] * (self.guidance_scale != 1)]
        conditions = [encoded.condition for encoded in encoded_prompts]
        condition = _encode_conditions(model, conditions, shapes, branches)
        latent_shapes = [encoded.latent_shape for encoded in encoded_prompts]
        noise = concatenate_padded(
            list(map(sample_noise, latent_shapes, seeds, strict=True)), max(latent_shapes)[0]
        )
        return self._sampler(model, condition, noise.to(self.device), self.config.sampler, on_step)


def _encode_conditions(
    model: CausalDiT, conditions: Sequence[Condition], shapes: GroupShapes, branches: Sequence[str]
) -> EncodedCondition:
    """Return a row for each clip, for each of `branches`, the keys of the text embeddings."""
    device, branch_count = model.output.weight.device, len(branches)
    embeddings = [condition[key][0].to(device) for key in branches for condition in conditions]
    conditions = list(conditions) * branch_count
    durations = [condition["duration"] for condition in conditions]
    encoded = model.encode_condition(TextCondition.from_embeddings(embeddings, durations))
    clip_counts, frame_counts = zip(*list(shapes) * branch_count, strict=True)
    z = torch.cat([condition["z"] for condition in conditions]) if model.realization else None
    return model.apply_realization(encoded.expand_to_clips(clip_counts, frame_counts), z)


def _get_group_shapes(
    encoded_prompts: Sequence[EncodedPrompt], seeds: Sequence[Sequence[int]]
) -> GroupShapes:
    pairs = zip(encoded_prompts, seeds, strict=True)
    return [(len(group_seeds), encoded.latent_shape[0]) for encoded, group_seeds in pairs]


def _get_shapes(state_dict: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(weight.shape) for name, weight in state_dict.items()}


def _unfold_input(kernel_size: int, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Tensor]:
    return (unfold_causal(args[0], kernel_size, None, layer),)
