"""`FlowPolicy`, the interface through which voxrl samples from and trains a flow model.

The convention is x_t = (1 - t) * noise + t * data, so t = 0 is noise, and the velocity is
data - noise. An adapter converts its model's own time direction and sign.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import safetensors.torch
import torch
from torch import Tensor, nn

from clips import Prompt
from policy.config import LoraSettings
from policy.lora import (
    cast_frozen_weights,
    inject_lora_adapters,
    list_adaptable_layers,
    reset_lora_adapters,
)
from policy.solver import StepCallback, sample_noise, solve_euler
from policy.weights import NumpyStateDict, load_parameters
from voxrl.models.loading import get_default_device

type Condition = dict[str, Any]


@dataclass(frozen=True)
class EncodedPrompt:
    """Everything that sampling, decoding and training need to know about one prompt."""

    # The model's inputs. The first dimension of each tensor is 1, or the number of seeds. voxrl
    # moves the tensors to the device and expands them to the batch. Other values must pickle.
    condition: Condition
    latent_shape: tuple[int, int]  # frames, channels
    duration: float  # seconds; the decoded audio is truncated to this length
    # [frames]: the time of each frame's center in the decoded audio, for segment-level rewards. By
    # default the frames divide `duration` equally.
    frame_times: Tensor | None = None
    # [frames]: false for frames that are not trained, such as a voice reference or padding
    loss_mask: Tensor | None = None

    def get_frame_times(self) -> Tensor:
        """Return `frame_times` or its default, as [frames] seconds."""
        if self.frame_times is not None:
            return self.frame_times
        frame_count = self.latent_shape[0]
        return (torch.arange(frame_count) + 0.5) * self.duration / frame_count

    def expand_condition(self, batch_size: int, device: torch.device) -> Condition:
        """Return `condition` with each tensor on `device`, and expanded to `batch_size` rows."""
        return {
            name: value.to(device).expand(batch_size, *value.shape[1:])
            if isinstance(value, Tensor)
            else value
            for name, value in self.condition.items()
        }

    def select_sample(self, index: int) -> EncodedPrompt:
        """Return the encoded prompt of the seed at `index` alone."""
        return self.select_samples(slice(index, index + 1))

    def select_samples(self, seeds: slice) -> EncodedPrompt:
        """Return the encoded prompt of the seeds in the index range `seeds`."""
        condition = {
            name: value[seeds] if isinstance(value, Tensor) and len(value) > 1 else value
            for name, value in self.condition.items()
        }
        return replace(self, condition=condition)

    def move_to_cpu(self) -> EncodedPrompt:
        """Return a copy whose tensors are detached and on the CPU, for any actor to load."""

        def move(value: Any) -> Any:
            return value.detach().cpu() if isinstance(value, Tensor) else value

        return replace(
            self,
            condition={name: move(value) for name, value in self.condition.items()},
            frame_times=move(self.frame_times),
            loss_mask=move(self.loss_mask),
        )


class VelocityInputs(NamedTuple):
    """The arguments of one call of `FlowPolicy.predict_velocity`."""

    latents: Tensor  # [batch, frames, channels]
    timesteps: Tensor  # [batch, frames]
    condition: Condition


class FlowPolicy(ABC):
    """A flow model. A subclass sets `sample_rate` and implements the four abstract methods.

    The driver, each learner and each rollout worker construct their own instance, so the
    constructor should load nothing large: load a text encoder or a decoder on first use, for
    example with `functools.cached_property`. Methods take the trainable network as `model`, so one
    instance serves the trained, old, reference and EMA policies. It is always in eval mode.
    """

    sample_rate: int  # of the decoded audio
    default_duration: float = 10  # seconds, for a prompt that specifies none
    steps: int = 25  # of the solver; `sampler.steps` overrides it
    guidance_scale: float = 1  # of classifier-free guidance; `sampler.guidance` overrides it
    # Whether a frame's velocity is independent of the frames after those that a step updates, so
    # that training may omit them.
    is_causal: bool = False
    # Whether the model clones the voice of `Prompt.reference`. If so, voxrl loads the recordings.
    uses_reference: bool = False
    # The prompts of one `sample_latents` call may be shorter than the longest by this fraction.
    max_duration_padding: float = 0
    # For reward gradients, clips are decoded in batches of this many seconds, or one at a time.
    decoder_batch_seconds: float = 0

    @abstractmethod
    def build_model(self) -> nn.Module:
        """Return the trainable network, with its pretrained weights, in fp32 on the CPU.

        Parameters with `requires_grad=False` are not trained.
        """

    @abstractmethod
    def encode_prompt(self, prompt: Prompt, seeds: Sequence[int]) -> EncodedPrompt:
        """Run the frozen encoders on `prompt`. `seeds` has one entry for each clip to sample."""

    @abstractmethod
    def predict_velocity(
        self,
        model: Any,
        latents: Tensor,
        timesteps: Tensor,
        condition: Condition,
        guidance_scale: float,
    ) -> Tensor:
        """Return the velocity at [batch, frames, channels] `latents`, with the same shape.

        `timesteps` is [batch, frames]. Unless `get_timesteps` is overridden, the frames of a row
        have the same time. A `guidance_scale` of 1 means no guidance.
        """

    @abstractmethod
    def decode_latents(self, latents: Tensor, condition: Condition) -> Tensor:
        """Decode [batch, frames, channels] to [batch, samples] or [batch, audio channels, samples].

        Reward gradients require this method to be differentiable.
        """

    @cached_property
    def device(self) -> torch.device:
        """The device of this process, on which encoders and decoders should be loaded."""
        return get_default_device()

    def resolve_duration(self, prompt: Prompt) -> float:
        """Return the prompt's duration, or else the default, extended to include timed speech."""
        end_times = [
            math.ceil(utterance.end or (utterance.start or 0) + 1) for utterance in prompt.speech
        ]
        return prompt.duration or max([self.default_duration, *end_times])

    def get_timesteps(self, encoded: EncodedPrompt) -> Tensor:
        """Return the sampling schedule, rising from 0 to 1, as [steps + 1] or [steps + 1, frames].

        The default is uniform. The tensor must be on the CPU.
        """
        return torch.linspace(0, 1, self.steps + 1)

    def sample_latents(
        self, model: Any, encoded_prompts: Sequence[EncodedPrompt], seeds: Sequence[Sequence[int]]
    ) -> list[Tensor]:
        """Return [seeds, frames, channels] latents for each prompt, by Euler's method.

        An override may be faster, but must give the same result from the same `sample_noise`.
        """
        return self.sample_with_callbacks(model, encoded_prompts, seeds, [None] * len(seeds))

    def sample_with_callbacks(
        self,
        model: Any,
        encoded_prompts: Sequence[EncodedPrompt],
        seeds: Sequence[Sequence[int]],
        callbacks: Sequence[StepCallback | None],
    ) -> list[Tensor]:
        """Sample as `sample_latents` does, and call each prompt's callback after every step.

        Algorithms that train on the solver's states use this method for their rollouts.
        """
        results = []
        for encoded, group_seeds, on_step in zip(encoded_prompts, seeds, callbacks, strict=True):
            noise = sample_noise(encoded.latent_shape, group_seeds).to(self.device)
            condition = encoded.expand_condition(len(noise), self.device)

            def get_velocity(
                latents: Tensor, times: Tensor, inputs: Condition = condition
            ) -> Tensor:
                return self.compute_velocity(model, latents, times, inputs, self.guidance_scale)

            results.append(solve_euler(get_velocity, noise, self.get_schedule(encoded), on_step))
        return results

    def get_frame_budget(self) -> int:
        """Return the latent frames, over all clips, that one batch may have on `device`.

        It sizes the learner's batches, and on a GPU the rollouts'. 0 means one group per batch.
        """
        return 0

    def predict_velocities(
        self, model: Any, batches: Sequence[VelocityInputs], guidance_scale: float
    ) -> list[Tensor]:
        """Return the fp32 velocity of each of `batches`, which may differ in prompt and length.

        An override runs them in one forward pass, with the same result.
        """
        return [self.compute_velocity(model, *inputs, guidance_scale) for inputs in batches]

    def validate_prompts(self, prompts: Sequence[Prompt]) -> None:  # noqa: B027
        """Raise `VoxrlError` for a prompt that the model does not support. Load no large model."""

    def validate_for_training(self) -> None:  # noqa: B027
        """Raise `VoxrlError` if RL cannot train this checkpoint, as with a step-distilled one."""

    def clear_caches(self) -> None:  # noqa: B027
        """Discard any cached prompt encodings, so that a latency measurement includes encoding."""

    def get_lora_target_modules(self, model: Any) -> list[str]:
        """Return the names of the linear layers that get LoRA adapters: all eligible ones."""
        return list_adaptable_layers(model)

    def get_muon_parameters(self, model: Any) -> list[Tensor]:
        """Return the matrices for `optimizer.muon=true`: the linear layers between the first and
        the last."""
        layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
        return [layer.weight for layer in layers[1:-1]]

    def save_pretrained(self, model: Any, directory: Path) -> None:
        """Write the trained `model`, with any adapters merged, in the format of its own library."""
        safetensors.torch.save_model(model, str(directory / "model.safetensors"))

    def add_lora_adapters(self, model: Any, settings: LoraSettings) -> None:
        """Add trainable adapters to `model`, and freeze its weights, in bf16 on a GPU."""
        inject_lora_adapters(model, settings, self.get_lora_target_modules(model))
        if self.device.type == "cuda":
            cast_frozen_weights(model, torch.bfloat16)

    def prepare_rollout_model(self, model: Any, lora: LoraSettings | None) -> None:
        """Prepare a new `model` for sampling, and for `load_rollout_weights`."""
        if lora:  # They stay unmerged, since bf16 base weights would round small updates away.
            self.add_lora_adapters(model, lora)
        model.to(self.device).eval().requires_grad_(False)

    def load_rollout_weights(
        self, model: Any, weights: NumpyStateDict, lora: LoraSettings | None
    ) -> None:
        """Load the learners' trained parameters. With `lora`, none means the initial policy."""
        if lora and not weights:
            reset_lora_adapters(model)
        load_parameters(model, weights)

    @torch.enable_grad()
    def compute_vjp(
        self, latents: Tensor, encoded: EncodedPrompt, audio_gradient: Tensor
    ) -> Tensor:
        """Backpropagate a [samples] gradient of one mono clip to its [frames, channels] latents."""
        inputs = latents.to(self.device, copy=True).requires_grad_()
        audio = self.decode_audio(inputs[None], encoded)[0].mean(0)
        return torch.autograd.grad(audio, inputs, audio_gradient.to(audio))[0].cpu()

    def get_schedule(self, encoded: EncodedPrompt) -> Tensor:
        """Return `get_timesteps` as a [steps + 1, frames] table."""
        timesteps = self.get_timesteps(encoded).float()
        return timesteps.reshape(len(timesteps), -1).expand(-1, encoded.latent_shape[0])

    def compute_velocity(
        self,
        model: Any,
        latents: Tensor,
        timesteps: Tensor,
        condition: Condition,
        guidance_scale: float = 1,
    ) -> Tensor:
        """Return `predict_velocity` in fp32. On a GPU it runs under bf16 autocast."""
        # The cache of cast weights would outlive an in-place update of the weights.
        with torch.autocast("cuda", torch.bfloat16, latents.is_cuda, cache_enabled=False):
            velocity = self.predict_velocity(model, latents, timesteps, condition, guidance_scale)
        return velocity.float()

    def decode_audio(self, latents: Tensor, encoded: EncodedPrompt) -> Tensor:
        """Return [batch, audio channels, samples], truncated to the duration and within [-1, 1]."""
        condition = encoded.expand_condition(len(latents), self.device)
        audio = self.decode_latents(latents.to(self.device), condition).float()
        audio = audio[:, None] if audio.ndim == 2 else audio
        return audio[..., : self.count_samples(encoded.duration)].clamp(-1, 1)

    def count_samples(self, duration: float) -> int:
        """Return the number of audio samples in `duration` seconds."""
        return max(1, round(duration * self.sample_rate))


@runtime_checkable
class StreamingPolicy(Protocol):
    """An optional extension of `FlowPolicy`, for a model that can emit audio incrementally."""

    def stream_audio(self, model: Any, encoded: EncodedPrompt, seed: int) -> Iterator[Tensor]:
        """Yield the clip of `seed` in consecutive [samples] or [audio channels, samples] chunks."""
