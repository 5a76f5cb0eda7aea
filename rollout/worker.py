"""One rollout worker: samples groups with the requested weights, and decodes them to audio."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from clips import Clip, Prompt
from policy.base import FlowPolicy
from policy.config import LoraSettings
from policy.decoder_gradients import DifferentiableDecoder
from policy.policy import Policy, RolloutGroup
from policy.source import PolicySource
from policy.weights import NumpyStateDict, WeightVersion
from rollout.batching import RolloutRequest
from voxrl.utils.errors import VoxrlError

# Backpropagation through the decoder keeps its activations for the whole clip in memory.
_MAX_GRADIENT_DURATION_SECONDS = 30


class Rollout(NamedTuple):
    """The result of one `RolloutRequest`."""

    group: RolloutGroup  # for the learners
    clips: list[Clip]  # for the rewards


def validate_gradient_durations(
    prompts: Sequence[Prompt], policy: FlowPolicy, reward_name: str
) -> None:
    """Raise if a prompt is too long for reward gradients."""
    for prompt in prompts:
        if (duration := policy.resolve_duration(prompt)) > _MAX_GRADIENT_DURATION_SECONDS:
            raise VoxrlError(
                f"{prompt.source}: its duration is {duration:g} s, and reward gradients support "
                f"up to {_MAX_GRADIENT_DURATION_SECONDS} s. Shorten it, or set "
                f"rewards.{reward_name}.gradients=false."
            )


class RolloutWorker:
    """Holds a frozen policy, whose weights each call may replace."""

    memory_hint = "Lower rollout.prompts_per_batch or rollout.group_size."

    def __init__(self, source: PolicySource, lora: LoraSettings | None = None) -> None:
        self.policy = Policy(source, lora)
        self.decoder = DifferentiableDecoder(self.policy.flow_policy)
        self.version: WeightVersion | None = None

    @torch.no_grad()
    def get_batch_seconds(self, prompt: Prompt) -> float:
        """Return the policy's frame budget in seconds, at the frame rate of `prompt`."""
        encoded = self.policy.flow_policy.encode_prompt(prompt, [0])
        frame_rate = encoded.latent_shape[0] / encoded.duration
        return self.policy.flow_policy.get_frame_budget() / frame_rate

    def generate_groups(
        self,
        requests: Sequence[RolloutRequest],
        version: WeightVersion,
        fetch_weights: Callable[[], NumpyStateDict],
    ) -> list[Rollout]:
        """Sample and decode a group for each request of one batch.

        `fetch_weights` is called only if `version` is not the one that is loaded.
        """
        if version != self.version:
            self.decoder.expire_graphs()
            # The learners reject rollouts whose checksum is not that of the published weights.
            self.version = WeightVersion(version.step, self.policy.load_weights(fetch_weights()))
        prompts = [request.prompt for request in requests]
        seeds, trajectory = [request.seeds for request in requests], requests[0].trajectory
        groups = (
            self.policy.sample_trajectories(prompts, seeds, trajectory)
            if trajectory
            else self.policy.sample_groups(prompts, seeds)
        )
        return [
            self._decode_rollout(request, replace(group, version=self.version))
            for request, group in zip(requests, groups, strict=True)
        ]

    def compute_latent_gradients(
        self,
        group: RolloutGroup,
        seeds: tuple[int, ...],
        reward_weights: Sequence[float],
        *audio_gradients: np.ndarray,
    ) -> RolloutGroup:
        """Return `group` with the gradient of the weighted rewards with respect to its latents.

        `audio_gradients` has a [clips, samples] array for each reward. Their weighted sum is
        backpropagated through the policy's decoder. `seeds` are those of the group's request.
        """
        terms = zip(reward_weights, audio_gradients, strict=True)
        total_gradients = torch.tensor(sum(weight * gradients for weight, gradients in terms))
        gradients = self.decoder.backpropagate((group.version, seeds), group, total_gradients)
        return replace(group, reward_gradients=gradients)

    def measure_streaming_latency(self, prompts: Sequence[Prompt]) -> dict[str, float]:
        """Stream one clip at a time. Return the mean real-time factor and first-chunk latency,
        including text encoding and decoding."""
        self.policy.generate(prompts[0])  # warmup
        self.policy.flow_policy.clear_caches()
        first_chunk_latencies, real_time_factors = [], []
        for prompt in prompts:
            start_time, latencies, sample_count = time.perf_counter(), [], 0
            for chunk in self.policy.stream(prompt):
                latencies.append(time.perf_counter() - start_time)
                sample_count += len(chunk)
            first_chunk_latencies.append(latencies[0])
            real_time_factors.append(latencies[-1] * self.policy.sample_rate / sample_count)
        return {
            "real_time_factor": fmean(real_time_factors),
            "first_chunk_seconds": fmean(first_chunk_latencies),
        }

    def _decode_rollout(self, request: RolloutRequest, group: RolloutGroup) -> Rollout:
        if not request.needs_gradients:
            return Rollout(group, self.policy.decode_group(request.prompt, group))
        audio = self.decoder.decode_group((group.version, request.seeds), group).numpy()
        return Rollout(group, [Clip(row, self.policy.sample_rate, request.prompt) for row in audio])
