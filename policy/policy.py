"""Inference with any policy: encode prompts, sample latents and decode audio."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from clips import Clip, Prompt
from clips.captions import parse_prompt
from policy.base import EncodedPrompt, StreamingPolicy
from policy.causal_dit.policy import DEFAULT_REALIZATION, CausalDiTPolicy
from policy.codecs.base import Codec
from policy.config import LoraSettings
from policy.realization import Realization
from policy.source import PolicySource
from policy.trajectory import TrajectoryRecorder, TrajectoryRequest, Transition
from policy.weights import NumpyStateDict, WeightVersion, compute_checksum, to_numpy_views


@dataclass(frozen=True)
class RolloutGroup:
    """The samples of one prompt, with the inputs that a learner needs to train on them."""

    encoded_prompt: EncodedPrompt
    latents: Tensor  # [group_size, frames, channels]
    version: WeightVersion | None = None  # The version of the old policy that sampled `latents`.
    # The gradient of the differentiable rewards with respect to `latents`, with the same shape.
    reward_gradients: Tensor | None = None
    trajectory: tuple[Transition, ...] = ()  # the recorded solver steps, one for each stratum

    def select_trained_frames(self, tensor: Tensor) -> Tensor:
        """Return the frames of a [clips, frames, ...] `tensor` that the loss mask includes."""
        loss_mask = self.encoded_prompt.loss_mask
        return tensor if loss_mask is None else tensor[:, loss_mask]


def validate_realization(source: PolicySource, realization: Realization) -> None:
    """Raise `VoxrlError` if the policy does not support the seed or offsets of `realization`."""
    flow_policy = source.create_policy()
    if isinstance(flow_policy, CausalDiTPolicy):
        realization.validate(flow_policy.config.realization)
    else:
        realization.validate(None)


class Policy:
    """Generates audio from prompts, on the default device."""

    def __init__(self, source: PolicySource, lora: LoraSettings | None = None) -> None:
        """`lora` describes the adapters that `load_weights` will receive, if any."""
        self.source, self.lora = source, lora
        self.flow_policy = source.create_policy()
        self.model = source.build_model()
        self.flow_policy.prepare_rollout_model(self.model, lora)
        self._has_initial_weights = True

    @property
    def sample_rate(self) -> int:
        """The sample rate of the generated audio."""
        return self.flow_policy.sample_rate

    @property
    def codec(self) -> Codec:
        """The codec of a CausalDiT policy."""
        if not isinstance(self.flow_policy, CausalDiTPolicy):
            raise AttributeError("only a CausalDiT policy has a `codec`. Use `sample_rate`.")
        return self.flow_policy.codec

    def load_weights(self, weights: NumpyStateDict) -> str:
        """Load trained parameters, or the initial ones if `weights` is empty.

        Return their checksum, read back from the model so that a faulty load is detected.
        """
        if weights or (self.lora and not self._has_initial_weights):
            self.flow_policy.load_rollout_weights(self.model, weights, self.lora)
        elif not self._has_initial_weights:
            initial_weights = to_numpy_views(dict(self.source.build_model().named_parameters()))
            self.flow_policy.load_rollout_weights(self.model, initial_weights, None)
        self._has_initial_weights = not weights
        parameters = {
            name: value for name, value in self.model.named_parameters() if name in weights
        }
        return compute_checksum(weights | to_numpy_views(parameters))  # merged adapters are absent

    def generate(
        self, prompt: Prompt | str, seed: int = 0, realization: Realization = DEFAULT_REALIZATION
    ) -> Clip:
        """Generate one mono clip for `prompt`, which may be a caption."""
        prompt = _to_prompt(prompt)
        (group,) = self.sample_groups([prompt], [[seed]], realization)
        return self.decode_group(prompt, group)[0]

    def generate_audio(
        self, prompt: Prompt | str, seed: int = 0, realization: Realization = DEFAULT_REALIZATION
    ) -> np.ndarray:
        """Generate one clip with all of its channels, as [samples] or [samples, channels]."""
        (group,) = self.sample_groups([_to_prompt(prompt)], [[seed]], realization)
        return self.decode_channels(group)[0]

    @torch.no_grad()
    def stream(
        self, prompt: Prompt | str, seed: int = 0, realization: Realization = DEFAULT_REALIZATION
    ) -> Iterator[np.ndarray]:
        """Yield the audio of `generate_audio` in chunks, or whole if the model cannot stream."""
        if not isinstance(self.flow_policy, StreamingPolicy):
            yield self.generate_audio(prompt, seed, realization)
            return
        encoded = self._encode_prompt(_to_prompt(prompt), [seed], realization)
        remaining_samples = self.flow_policy.count_samples(encoded.duration)
        for chunk in self.flow_policy.stream_audio(self.model, encoded, seed):
            audio = _to_interleaved(torch.atleast_2d(chunk)[:, :remaining_samples].clamp(-1, 1))
            remaining_samples -= len(audio)
            yield audio

    @torch.no_grad()
    def sample_groups(
        self,
        prompts: Sequence[Prompt],
        seeds: Sequence[Sequence[int]],
        realization: Realization = DEFAULT_REALIZATION,
    ) -> list[RolloutGroup]:
        """Sample a group for each prompt, with one sample for each seed in its row of `seeds`.

        All prompts must have equally many seeds, and durations within `max_duration_padding`.
        """
        encoded_prompts = [
            self._encode_prompt(prompt, group_seeds, realization)
            for prompt, group_seeds in zip(prompts, seeds, strict=True)
        ]
        all_latents = self.flow_policy.sample_latents(self.model, encoded_prompts, seeds)
        return list(map(_create_group, encoded_prompts, all_latents, strict=True))

    @torch.no_grad()
    def sample_trajectories(
        self, prompts: Sequence[Prompt], seeds: Sequence[Sequence[int]], request: TrajectoryRequest
    ) -> list[RolloutGroup]:
        """Sample as `sample_groups` does, and record solver steps in each group's `trajectory`."""
        policy, initial_seeds = self.flow_policy, seeds
        if request.settings.shares_initial_noise:
            initial_seeds = [[group_seeds[0]] * len(group_seeds) for group_seeds in seeds]
        encoded_prompts = list(map(policy.encode_prompt, prompts, initial_seeds, strict=True))
        recorders = [
            TrajectoryRecorder(request, policy.get_schedule(encoded), encoded.loss_mask, row)
            for encoded, row in zip(encoded_prompts, seeds, strict=True)
        ]
        latents = policy.sample_with_callbacks(
            self.model, encoded_prompts, initial_seeds, recorders
        )
        groups = map(_create_group, encoded_prompts, latents, strict=True)
        return [
            replace(group, trajectory=recorder.get_trajectory())
            for group, recorder in zip(groups, recorders, strict=True)
        ]

    @torch.no_grad()
    def decode_group(self, prompt: Prompt, group: RolloutGroup) -> list[Clip]:
        """Decode each sample to a mono clip, which is the mean of its channels."""
        audio = self.flow_policy.decode_audio(group.latents, group.encoded_prompt)
        return [Clip(row, self.sample_rate, prompt) for row in audio.mean(1).cpu().numpy()]

    @torch.no_grad()
    def decode_channels(self, group: RolloutGroup) -> list[np.ndarray]:
        """Decode each sample to [samples] if the model is mono, or else [samples, channels]."""
        audio = self.flow_policy.decode_audio(group.latents, group.encoded_prompt)
        return list(map(_to_interleaved, audio))

    def _encode_prompt(
        self, prompt: Prompt, seeds: Sequence[int], realization: Realization
    ) -> EncodedPrompt:
        if isinstance(self.flow_policy, CausalDiTPolicy):
            return self.flow_policy.encode_prompt(prompt, seeds, realization)
        realization.validate(None)
        return self.flow_policy.encode_prompt(prompt, seeds)


def _to_prompt(prompt: Prompt | str) -> Prompt:
    return parse_prompt(prompt) if isinstance(prompt, str) else prompt


def _create_group(encoded: EncodedPrompt, latents: Tensor) -> RolloutGroup:
    # A copy, because pickling a view would include the whole batch.
    return RolloutGroup(encoded.move_to_cpu(), latents.to("cpu", torch.float32, copy=True))


def _to_interleaved(audio: Tensor) -> np.ndarray:
    """Convert [channels, samples] to soundfile's layout."""
    return (audio[0] if len(audio) == 1 else audio.T).float().cpu().numpy()
