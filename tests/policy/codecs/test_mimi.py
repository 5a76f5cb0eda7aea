"""Tests of the streaming Mimi codec against the transformers implementation."""

import pytest
import torch
from transformers import MimiModel

from policy.codecs.mimi import MimiCodec
from policy.codecs.mimi_streaming import MimiEncoder
from tests.helpers.audio import load_speech
from voxrl.ops import kernels


@pytest.fixture(scope="module")
def mimi():
    return MimiCodec("kyutai/mimi", torch.device("cpu"))


@pytest.fixture(scope="module")
def reference_model():
    return MimiModel.from_pretrained("kyutai/mimi").requires_grad_(False)


@pytest.mark.parametrize("sample_count", [1, 1921, 60_007])
def test_encoder_matches_transformers(mimi, reference_model, sample_count):
    audio = torch.from_numpy(load_speech("window")).repeat(6)[: 2 * sample_count].view(2, -1)
    expected = reference_model.encoder(audio[:, None]).latents
    actual = MimiEncoder(mimi.model.encoder)(audio)
    assert (actual - expected).norm() < 1e-4 * expected.norm()


def test_decoder_gradient_matches_transformers_across_calls(mimi, reference_model, monkeypatch):
    monkeypatch.setattr("policy.codecs.mimi._MAX_FRAMES_PER_CALL", 5)
    frames = mimi.encode(torch.from_numpy(load_speech("window"))[None])[:, :12].requires_grad_()
    actual, expected = (
        torch.autograd.grad(audio.square().sum(), frames)[0]
        for audio in (
            mimi.create_streaming_decoder()(frames),
            reference_model.decoder(frames.mT).audio_values,
        )
    )
    assert (actual - expected).norm() < (0.05 if kernels.HAS_BF16 else 1e-4) * expected.norm()


def test_streaming_decoder_matches_transformers_beyond_attention_window(mimi, reference_model):
    frames = mimi.encode(torch.from_numpy(load_speech("window"))[None]).repeat(1, 12, 1)[:, :150]
    expected = reference_model.decoder(frames.mT).audio_values[:, 0]
    for chunk_sizes in ([150], [1, 16, 3, 113, 16, 1]):
        decode = mimi.create_streaming_decoder()
        actual = torch.cat([decode(chunk) for chunk in frames.split(chunk_sizes, 1)], 1)
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
