"""Tests of generation with the built-in starter policy."""

import numpy as np
import pytest
import torch

from clips.captions import parse_prompt
from clips.prompt_files import read_prompts
from policy.causal_dit.text_encoder import TextEncoder, validate_token_counts
from policy.codecs.mimi import MimiCodec
from policy.codecs.reduction import ReducedCodec
from policy.config import TextSettings
from policy.policy import Policy
from policy.store import StoredPolicy
from rewards.linguistic import WerReward
from rewards.temporal import SileroIoUReward
from tests.helpers.audio import load_speech, make_clip
from voxrl.utils.builtin_files import CONFIGS_DIRECTORY
from voxrl.utils.errors import VoxrlError


@pytest.fixture(scope="module")
def starter_policy():
    return Policy(StoredPolicy.load("starter"))


def test_starter_size_is_at_most_12_megabytes():
    paths = (CONFIGS_DIRECTORY / "policies/starter").iterdir()
    assert sum(path.stat().st_size for path in paths) <= 12e6


def test_starter_meets_wer_and_temporal_iou_thresholds(starter_policy):
    prompts = read_prompts(CONFIGS_DIRECTORY / "prompts/starter-test.jsonl")
    timed_prompts = [prompt for prompt in prompts if prompt.intervals]
    clips = [starter_policy.generate(prompt) for prompt in timed_prompts[:16]]
    assert np.mean([score.details["wer"] for score in WerReward()(clips)]) <= 0.3
    assert np.mean([score.value for score in SileroIoUReward()(clips)]) >= 0.6


def test_sample_depends_on_seed_but_not_on_batch(starter_policy):
    sound_prompt = parse_prompt("Birds.", duration=1.5)
    speech_prompt = parse_prompt("A man says: 'Open the box.'", duration=1.5)
    _, batched = starter_policy.sample_groups([sound_prompt, speech_prompt], [[1, 2], [3, 4]])
    (unbatched,) = starter_policy.sample_groups([speech_prompt], [[4]])
    torch.testing.assert_close(batched.latents[1], unbatched.latents[0], atol=2e-3, rtol=1e-3)
    assert not torch.allclose(batched.latents[0], batched.latents[1], atol=0.1)
    assert starter_policy.decode_group(speech_prompt, unbatched)[0].duration == 1.5


def test_stream_yields_generated_audio_in_chunks(starter_policy):
    prompt = parse_prompt("A man says: 'Open the box.' (from 1s to 2.5s).", duration=3.3)
    chunks = list(starter_policy.stream(prompt, seed=5))
    assert [len(chunk) for chunk in chunks] == [30_720, 30_720, 17_760]
    expected = starter_policy.generate(prompt, seed=5).audio
    np.testing.assert_allclose(np.concatenate(chunks), expected, atol=1e-5)


def test_resolve_duration_extends_default_to_include_timed_speech(starter_policy):
    policy = starter_policy.flow_policy
    assert policy.resolve_duration(parse_prompt("Birds.")) == policy.config.default_duration
    assert policy.resolve_duration(parse_prompt("He says: 'Go' (from 5s to 6.5s).")) == 7


def test_text_encoder_rejects_caption_above_max_tokens():
    settings = TextSettings(encoder="google/flan-t5-small", max_tokens=8)
    with pytest.raises(VoxrlError, match=r"a\.csv, line 2: the caption has \d+ tokens"):
        validate_token_counts([parse_prompt("rain " * 9, source="a.csv, line 2")], settings)
    with pytest.raises(VoxrlError, match="tokens"):
        TextEncoder(settings, torch.device("cpu"))(["rain " * 9])


def test_fitted_reduction_preserves_transcript(starter_policy):
    mimi = starter_policy.codec.base_codec
    assert isinstance(mimi, MimiCodec)
    audio = torch.from_numpy(load_speech("window"))[None]
    clip_frames = [
        mimi.encode(torch.from_numpy(load_speech(name))[None])[0] for name in ("window", "garden")
    ]
    codec = ReducedCodec(mimi, mimi.fit_reduction(clip_frames, dimensions=32))
    latents = codec.encode(audio)
    assert latents.shape == (1, len(clip_frames[0]), 32)
    assert codec.reduce_frames(torch.cat(clip_frames)).var() == pytest.approx(1, abs=0.1)
    decoded_audio = codec.create_streaming_decoder()(latents)[0].numpy()
    clip = make_clip(decoded_audio, "She says: 'Open the green window.'")
    assert WerReward()([clip])[0].value == 1
