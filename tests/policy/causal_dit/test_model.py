"""Tests of CausalDiT's size, causality, conditioning and precision."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from policy.causal_dit.conditioning import TextCondition
from policy.causal_dit.model import CausalDiT
from tests.helpers.models import (
    LATENT_DIM,
    TEXT_FEATURE_DIM,
    make_random_condition,
    make_random_model,
)
from voxrl.orchestrator.config import PretrainRecipe
from voxrl.orchestrator.recipe_loader import load_recipe

MODEL = make_random_model()


def test_paper_backbone_has_234m_parameters():
    recipe = load_recipe(PretrainRecipe, "pretrain", "paper", ["corpora.simulated.path=x"])
    with torch.device("meta"):
        model = CausalDiT(recipe.model.backbone, latent_dim=64, text_feature_dim=3 * 1024)
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    assert parameter_count == pytest.approx(234e6, rel=0.02)


@given(st.lists(st.integers(1, 5), min_size=2, max_size=5), st.data())
def test_forward_is_independent_of_later_chunks(chunk_lengths, data):
    torch.manual_seed(0)
    chunk_count = len(chunk_lengths)
    chunk_indices = torch.arange(chunk_count).repeat_interleave(torch.tensor(chunk_lengths))[None]
    prefix_chunks = data.draw(st.integers(1, chunk_count - 1))
    prefix_frames = sum(chunk_lengths[:prefix_chunks])
    latents = torch.randn(1, sum(chunk_lengths), LATENT_DIM)
    timesteps = torch.rand(1, chunk_count)
    condition = MODEL.encode_condition(make_random_condition(4))
    velocity = MODEL(latents, timesteps, chunk_indices, condition)
    prefix_velocity = MODEL(
        latents[:, :prefix_frames],
        timesteps[:, :prefix_chunks],
        chunk_indices[:, :prefix_frames],
        condition,
    )
    torch.testing.assert_close(velocity[:, :prefix_frames], prefix_velocity)

    latents[:, prefix_frames:] += 5
    timesteps[:, prefix_chunks:] = 0
    perturbed_velocity = MODEL(latents, timesteps, chunk_indices, condition)
    assert torch.equal(perturbed_velocity[:, :prefix_frames], velocity[:, :prefix_frames])
    assert not torch.allclose(perturbed_velocity[:, prefix_frames:], velocity[:, prefix_frames:])


def test_forward_attends_to_later_frames_of_same_chunk():
    latents = torch.randn(1, 4, LATENT_DIM)
    condition = MODEL.encode_condition(make_random_condition(4))
    timesteps, chunk_indices = torch.rand(1, 1), torch.zeros(1, 4, dtype=torch.long)
    velocity = MODEL(latents, timesteps, chunk_indices, condition)
    latents[:, 3] += 5
    perturbed_velocity = MODEL(latents, timesteps, chunk_indices, condition)
    assert not torch.allclose(perturbed_velocity[:, 0], velocity[:, 0])


def test_forward_depends_on_text_and_duration_but_not_on_text_padding():
    short_text, long_text = torch.randn(2, TEXT_FEATURE_DIM), torch.randn(9, TEXT_FEATURE_DIM)
    latents = torch.randn(1, 5, LATENT_DIM)

    def predict_velocity(prompt_embeds, durations):
        batch_size = len(prompt_embeds)
        condition = MODEL.encode_condition(TextCondition.from_embeddings(prompt_embeds, durations))
        timesteps = torch.full((batch_size, 1), 0.3)
        chunk_indices = torch.zeros(batch_size, 5, dtype=torch.long)
        return MODEL(latents.expand(batch_size, -1, -1), timesteps, chunk_indices, condition)

    velocity = predict_velocity([short_text, long_text, short_text], [2.0, 2.0, 7.0])
    torch.testing.assert_close(velocity[0], predict_velocity([short_text], [2.0])[0])
    assert not torch.allclose(velocity[0], velocity[1])
    assert not torch.allclose(velocity[0], velocity[2])


def test_forward_in_bf16_is_close_to_fp32(monkeypatch):
    inputs = torch.randn(2, 6, LATENT_DIM), torch.rand(2, 2), torch.arange(6).expand(2, -1) // 3
    condition = make_random_condition(4, 2)
    fp32_velocity = MODEL(*inputs, MODEL.encode_condition(condition))
    monkeypatch.setattr(
        "policy.causal_dit.model._create_autocast", lambda _: torch.autocast("cpu", torch.bfloat16)
    )
    bf16_velocity = MODEL(*inputs, MODEL.encode_condition(condition))
    assert bf16_velocity.dtype == torch.float32
    assert 0 < (bf16_velocity - fp32_velocity).norm() / fp32_velocity.norm() < 0.05
