"""Batching, sampling and reward gradients of a rollout worker."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from clips.captions import parse_prompt
from policy.base import FlowPolicy
from policy.config import LoraSettings, SamplerSettings
from policy.store import StoredPolicy
from policy.trajectory import TrajectoryRequest, TrajectorySettings
from policy.weights import WeightVersion, compute_checksum
from rollout.batching import RolloutRequest, batch_by_duration
from rollout.worker import RolloutWorker
from tests.helpers.toy_policy import make_toy_source, perturb_trainable_parameters

STARTER_POLICY = StoredPolicy.load("starter").with_sampler(SamplerSettings(steps=2))
SEEDS = (1, 2)
parametrize_sources = pytest.mark.parametrize(
    "source", [STARTER_POLICY, make_toy_source()], ids=["causal_dit", "toy"]
)


def make_prompt(duration):
    return parse_prompt("Birds.", duration=duration)


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"max_size": 2}, [[1, 4], [5], [0, 2], [3]]),
        ({"max_size": 3, "max_padding": 0.25}, [[1, 4, 5], [0, 2, 3]]),
        ({"max_size": 9, "max_padding": 0.25, "max_seconds": 17}, [[1, 4], [5], [0, 2, 3]]),
        ({"max_size": 9, "max_seconds": 0}, [[1], [4], [5], [0], [2], [3]]),
    ],
)
def test_batch_by_duration_respects_size_padding_and_total_seconds(limits, expected):
    assert batch_by_duration([2, 6, 2, 2, 6, 5], **limits) == expected


@pytest.mark.parametrize("noise_level", [None, 0.7])
def test_padded_batch_gives_each_prompt_the_latents_that_it_has_alone(noise_level):
    worker, version = RolloutWorker(STARTER_POLICY), WeightVersion(0, compute_checksum({}))
    trajectory = noise_level and TrajectoryRequest(TrajectorySettings(1, noise_level), step_count=3)
    # With 16 frames per chunk, these end in different chunks, and none at a chunk's end.
    requests = [RolloutRequest(make_prompt(seconds), SEEDS, trajectory) for seconds in (1.6, 1.2)]
    rollouts = worker.generate_groups(requests, version, dict)
    for request, (group, _) in zip(requests, rollouts, strict=True):
        ((expected, _),) = worker.generate_groups([request], version, dict)
        torch.testing.assert_close(group.latents, expected.latents, atol=1e-3, rtol=0)
        torch.testing.assert_close(
            *(list(map(vars, item.trajectory)) for item in (group, expected)), atol=1e-3, rtol=0
        )


@parametrize_sources
def test_reward_gradients_decode_once_and_equal_those_of_a_worker_without_the_graph(source):
    worker, version = RolloutWorker(source), WeightVersion(0, compute_checksum({}))
    policy = worker.policy.flow_policy
    policy.decode_latents = Mock(wraps=policy.decode_latents)
    request = RolloutRequest(make_prompt(0.5), SEEDS, needs_gradients=True)
    ((group, clips),) = worker.generate_groups([request], version, dict)
    audio, call_count = np.stack([clip.audio for clip in clips]), policy.decode_latents.call_count
    kept = worker.compute_latent_gradients(group, SEEDS, [1], audio)
    assert (policy.decode_latents.call_count, worker.decoder.graphs) == (call_count, {})
    recomputed = worker.compute_latent_gradients(group, SEEDS, [1], audio)
    assert policy.decode_latents.call_count == 2 * call_count
    assert torch.equal(kept.reward_gradients, recomputed.reward_gradients)


def test_decoder_graphs_stay_within_memory_limit_and_expire():
    worker, version = RolloutWorker(STARTER_POLICY), WeightVersion(0, compute_checksum({}))
    requests = [
        RolloutRequest(make_prompt(0.4), (seed,), needs_gradients=True) for seed in range(3)
    ]
    worker.generate_groups(requests[:1], version, dict)
    (graph,) = worker.decoder.graphs.values()
    worker.decoder.max_bytes = 2.5 * graph.byte_count
    worker.generate_groups(requests[1:], version, dict)
    graph_counts = [len(worker.decoder.graphs)]
    for step in (1, 2):
        worker.generate_groups(
            [RolloutRequest(make_prompt(0.4), SEEDS)], replace(version, step=step), dict
        )
        graph_counts.append(len(worker.decoder.graphs))
    assert graph_counts == [2, 2, 0]


def test_generate_groups_records_version_of_loaded_weights():
    worker, weights = RolloutWorker(STARTER_POLICY), STARTER_POLICY.state_dict
    requests, fetch_weights = [RolloutRequest(make_prompt(0.4), SEEDS)], Mock(return_value=weights)

    version = WeightVersion(0, compute_checksum(weights))
    (rollout,) = worker.generate_groups(requests, version, fetch_weights)
    assert rollout.group.version == version
    assert [clip.duration for clip in rollout.clips] == [0.4, 0.4]
    (repeated_rollout,) = worker.generate_groups(requests, version, fetch_weights)
    assert torch.equal(repeated_rollout.group.latents, rollout.group.latents)
    assert fetch_weights.call_count == 1

    new_weights = weights | {"output.bias": weights["output.bias"] + 1}
    incorrect_version = WeightVersion(1, "incorrect checksum")
    (new_rollout,) = worker.generate_groups(requests, incorrect_version, lambda: new_weights)
    assert new_rollout.group.version == WeightVersion(1, compute_checksum(new_weights))
    assert not torch.equal(new_rollout.group.latents, rollout.group.latents)


@parametrize_sources
@pytest.mark.parametrize("lora", [None, LoraSettings(rank=2, alpha=2)], ids=["full", "lora"])
def test_generate_groups_uses_trained_weights_and_restores_initial_policy_for_empty_weights(
    source, lora
):
    worker, request = RolloutWorker(source, lora), RolloutRequest(make_prompt(0.4), SEEDS)
    policy, learner_model = source.create_policy(), source.build_model()
    if lora:
        policy.add_lora_adapters(learner_model, lora)
    trained_weights = perturb_trainable_parameters(learner_model.eval())

    def generate_group(weights):
        version = WeightVersion(0, compute_checksum(weights))
        (rollout,) = worker.generate_groups([request], version, lambda: weights)
        assert rollout.group.version == version
        return rollout.group

    initial, trained, restored, retrained = map(generate_group, [{}, trained_weights] * 2)
    assert not torch.allclose(trained.latents, initial.latents, atol=0.01)
    assert torch.equal(restored.latents, initial.latents)
    assert torch.equal(retrained.latents, trained.latents)
    with torch.no_grad():
        (expected,) = FlowPolicy.sample_with_callbacks(
            worker.policy.flow_policy, learner_model, [trained.encoded_prompt], [SEEDS], [None]
        )
    torch.testing.assert_close(trained.latents, expected, atol=1e-3, rtol=1e-3)


@parametrize_sources
def test_compute_latent_gradients_matches_finite_differences_of_weighted_rewards(source):
    worker, prompt = RolloutWorker(source), make_prompt(0.5)
    (group,) = worker.policy.sample_groups([prompt], [SEEDS])

    def decode_latents(latents):
        clips = worker.policy.decode_group(prompt, replace(group, latents=latents))
        return np.stack([clip.audio for clip in clips])

    # The weighted sum, (2 * 1.5 - 1) * audio, is the gradient of the energy, sum(audio ** 2).
    audio = decode_latents(group.latents)
    gradients = worker.compute_latent_gradients(
        group, SEEDS, [2, -1], 1.5 * audio, audio
    ).reward_gradients
    gradient_norms = gradients.norm(dim=(1, 2), keepdim=True)
    delta = 0.01 * gradients / gradient_norms
    energy_differences = (
        decode_latents(group.latents + delta) ** 2 - decode_latents(group.latents - delta) ** 2
    ).sum(1)
    np.testing.assert_allclose(energy_differences, 0.02 * gradient_norms.flatten(), rtol=0.05)
