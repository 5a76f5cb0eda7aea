"""Tests with a small, randomly initialized Perception Encoder from transformers."""

import numpy as np
import pytest
import torch
import transformers

from rewards.base import validate_scores
from rewards.semantic import PeAvReward
from rewards.temporal import PeAFrameIoUReward
from tests.helpers.audio import load_speech, make_clip
from tests.helpers.batching import assert_batches_match_single_clips

CAPTION = "She says: 'Open the green window.' (from 0.5s to 1s)."


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pe")
    tokenizer = transformers.AutoTokenizer.from_pretrained("laion/clap-htsat-fused")
    layer_config = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = transformers.PeAudioConfig(
        text_config={"model_type": "modernbert", **layer_config},
        audio_config={
            **layer_config,
            "head_dim": 8,
            "dac_config": {"encoder_hidden_size": 2, "codebook_dim": 8},
        },
    )
    torch.manual_seed(0)
    model = transformers.PeAudioFrameLevelModel(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
        model.text_audio_logit_scale.fill_(1)  # It is initialized to zero.
    for component in (model, tokenizer, transformers.PeAudioFeatureExtractor()):
        component.save_pretrained(directory)
    return str(directory)


@torch.no_grad()
def run_reference_model(model_class, model_directory, clip, text):
    extractor = transformers.PeAudioFeatureExtractor()
    tokens = transformers.AutoTokenizer.from_pretrained(model_directory)(text, return_tensors="pt")
    features = extractor([clip.at_rate(48_000)], sampling_rate=48_000, return_tensors="pt")
    return model_class.from_pretrained(model_directory)(**tokens, **features)


def test_pe_av_reward_equals_cosine_similarity_of_embeddings(model_directory):
    clip = make_clip(load_speech("window"), CAPTION)
    other_clip = make_clip(load_speech("garden"), "Rain.")
    output = run_reference_model(transformers.PeAudioModel, model_directory, clip, CAPTION)
    audio, text = output.audio_embeds[0], output.text_audio_embeds[0]
    expected = float(audio @ text / audio.norm() / text.norm())
    assert PeAvReward(model_directory)([other_clip, clip])[1] == pytest.approx(expected, abs=1e-5)


def test_pe_a_frame_spans_cover_frames_above_threshold(model_directory):
    clip = make_clip(load_speech("window"), CAPTION)
    model_class = transformers.PeAudioFrameLevelModel
    output = run_reference_model(model_class, model_directory, clip, "a person speaking")
    probabilities = output.logits_audio_text[0, 0].sigmoid()
    threshold = float(probabilities.median())
    (score,) = PeAFrameIoUReward(model_directory, threshold)([clip])
    spans = score.details["speech_spans"]
    is_in_span = [
        any(start <= (frame_index + 0.01) / 25 < end for start, end in spans)
        for frame_index in range(len(probabilities))
    ]
    assert spans
    assert is_in_span == (probabilities > threshold).tolist()


@pytest.mark.parametrize("reward_class", [PeAvReward, PeAFrameIoUReward])
def test_batches_give_the_scores_of_single_clips(model_directory, monkeypatch, reward_class):
    speech = load_speech("window")
    clips = [make_clip(np.roll(speech, 3000 * index), CAPTION) for index in range(6)]
    reward = reward_class(model_directory)
    model = getattr(reward, "detector", reward).encoder.model
    assert_batches_match_single_clips(
        monkeypatch, model, lambda: validate_scores(reward(clips), clips)
    )
