"""Tests that require a GPU. Run them with `make gpu`."""

import copy
from dataclasses import replace

import pytest
import torch

from benchmarks.uncached import sample_without_cache
from policy.causal_dit.conditioning import TextCondition
from policy.causal_dit.cuda_graphs import CudaGraphSampler
from policy.causal_dit.sampler import stream_latents
from policy.config import SamplerSettings
from policy.trajectory import Transition
from rewards.registry import RewardSettings, RewardSpec
from rewards.worker import RewardWorker
from tests.helpers.algorithms import create_objective, make_inputs
from tests.helpers.audio import load_speech, make_clip
from tests.helpers.models import (
    LATENT_DIM,
    TEXT_FEATURE_DIM,
    make_flow_policy,
    make_random_group,
    make_random_model,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")
SAMPLER_SETTINGS = SamplerSettings(steps=6, chunk_frames=4, lag=2, guidance=2)


def compute_relative_error(actual, expected):
    return float((actual.cpu() - expected.cpu()).norm() / expected.norm())


@torch.no_grad()
def test_cuda_graph_sampler_matches_eager_and_fp32_when_prompts_and_weights_change():
    model, graph_sampler = make_random_model().cuda(), CudaGraphSampler()
    for seed, (token_count, frame_count) in enumerate([(5, 30), (9, 22), (3, 30)]):
        cpu_model = make_random_model(seed)
        model.load_state_dict(cpu_model.state_dict())
        model.prepack_weights()
        prompt_embeds = [
            torch.randn(token_count, TEXT_FEATURE_DIM),
            torch.randn(1, TEXT_FEATURE_DIM),
        ]
        noise = torch.randn(3, frame_count, LATENT_DIM)
        condition = model.encode_condition(
            TextCondition.from_embeddings([embeds.cuda() for embeds in prompt_embeds], [2.0] * 2)
        ).repeat_interleave(3)
        graph_latents, eager_latents = (
            torch.cat(list(sampler(model, condition, noise.cuda(), SAMPLER_SETTINGS)), 1)
            for sampler in (graph_sampler, stream_latents)
        )
        cpu_condition = TextCondition.from_embeddings(prompt_embeds, [2.0] * 2)
        fp32_latents = sample_without_cache(cpu_model, cpu_condition, noise, SAMPLER_SETTINGS)
        assert compute_relative_error(graph_latents, eager_latents) < 0.02
        assert compute_relative_error(graph_latents, fp32_latents) < 0.05


@pytest.mark.parametrize("algorithm_name", ["nft", "art", "flow_grpo"])
@pytest.mark.parametrize("gradient_checkpointing", [False, True])
def test_gradient_on_gpu_is_close_to_fp32(algorithm_name, gradient_checkpointing):
    cpu_model = make_random_model()
    group = make_random_group(clip_count=3, frame_count=12)
    transition = Transition(2, group.latents, group.latents + torch.randn_like(group.latents))
    group = replace(
        group, reward_gradients=torch.randn_like(group.latents), trajectory=(transition,)
    )

    def compute_gradient(model):
        policy = make_flow_policy(SAMPLER_SETTINGS)
        policy.device = next(model.parameters()).device
        objective = create_objective(algorithm_name, policy, model)
        model.gradient_checkpointing = gradient_checkpointing
        loss, metrics = objective.compute_loss(model, make_inputs(group, [1, -1, 0]))
        assert metrics["kl"] < 1e-4  # The reference and the policy have the same rounding errors.
        gradients = torch.autograd.grad(loss, model.parameters())
        return torch.cat([gradient.flatten() for gradient in gradients])

    gpu_gradient = compute_gradient(copy.deepcopy(cpu_model).cuda())
    assert compute_relative_error(gpu_gradient, compute_gradient(cpu_model)) < 0.1


@pytest.mark.parametrize("name", ["semantic", "likelihood", "aesthetic", "linguistic"])
def test_reward_on_gpu_is_close_to_cpu(monkeypatch, name):
    spec = RewardSpec.from_settings(f"rewards.{name}", RewardSettings())
    clips = [
        make_clip(gain * load_speech(utterance), "She says: 'Open the green window.'")
        for utterance in ("window", "garden")
        for gain in (1, 0.1)
    ]
    worker = RewardWorker(spec)
    exact, quick = (worker.compute_scores(clips, is_exact) for is_exact in (True, False))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    expected = [score.value for score in RewardWorker(spec).compute_scores(clips)]
    assert [score.value for score in exact] == pytest.approx(expected, abs=0.005)
    assert [score.value for score in quick] == pytest.approx(expected, abs=0.05)
