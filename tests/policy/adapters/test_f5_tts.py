"""F5-TTS's own classes at a tiny size with random weights, compared with its own inference."""

import io
import json
import shutil
import tempfile
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import soundfile
import torch
import yaml
from ema_pytorch import EMA
from f5_tts.infer import utils_infer
from f5_tts.model import CFM, DiT
from huggingface_hub.utils import filter_repo_objects
from vocos import Vocos

from clips import Prompt, Utterance
from clips.reference import VoiceReference
from policy.adapters import find_adapter_for_directory
from policy.adapters.f5_tts import F5TTSPolicy
from policy.config import LoraSettings, SamplerSettings
from policy.loading import load_policy_source
from policy.lora import cast_frozen_weights
from policy.policy import Policy
from policy.solver import sample_noise
from tests.helpers.algorithms import assert_trajectory_losses_train_lora
from tests.helpers.process import REPOSITORY_ROOT, run_voxrl
from voxrl.orchestrator.config import TrainRecipe
from voxrl.orchestrator.recipe_loader import load_recipe
from voxrl.utils.errors import VoxrlError

PACKAGE_DIRECTORY = Path(str(files("f5_tts").joinpath("configs"))).parent
TINY_SIZES = {"dim": 32, "depth": 2, "heads": 2, "text_dim": 16, "conv_layers": 1}
VOCODER_CONFIG = {
    "feature_extractor": {"class_path": "vocos.feature_extractors.MelSpectrogramFeatures"},
    "backbone": {
        "class_path": "vocos.models.VocosBackbone",
        "init_args": {"input_channels": 100, "dim": 16, "intermediate_dim": 32, "num_layers": 1},
    },
    "head": {
        "class_path": "vocos.heads.ISTFTHead",
        "init_args": {"dim": 16, "n_fft": 1024, "hop_length": 256, "padding": "center"},
    },
}
LORA = LoraSettings(rank=4, alpha=8)


def build_reference(text="Some call me.", seconds=0.5, sample_rate=24_000, rms=0.05, seed=0):
    audio = np.random.default_rng(seed).normal(0, rms, round(seconds * sample_rate))
    buffer = io.BytesIO()
    soundfile.write(buffer, audio, sample_rate, format="WAV")
    return VoiceReference(text, buffer.getvalue())


def build_prompt(text="Hello, world.", duration=None, **reference_options):
    reference = build_reference(**reference_options)
    return Prompt("id", f'"{text}"', duration, (Utterance(text),), reference=reference)


def write_config(path, variant):
    config = yaml.safe_load((PACKAGE_DIRECTORY / f"configs/{variant}.yaml").read_bytes())
    config["model"]["arch"] |= TINY_SIZES
    path.write_text(yaml.safe_dump(config))
    return config["model"]["arch"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The layout of SWivid/F5-TTS, with a configuration for the tiny size, and a vocoder."""
    directory = tmp_path_factory.mktemp("f5") / "F5TTS_v1_Base"
    (directory / "vocos").mkdir(parents=True)
    shutil.copy(PACKAGE_DIRECTORY / "infer/examples/vocab.txt", directory)
    token_count = (directory / "vocab.txt").read_bytes().count(b"\n")
    architecture = write_config(directory / "config.yaml", "F5TTS_v1_Base")
    torch.manual_seed(0)
    model = CFM(DiT(**architecture, text_num_embeds=token_count))
    for parameter in model.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.1)
    weights = EMA(model, include_online_model=False).state_dict()
    safetensors.torch.save_file(weights, directory / "model_1250000.safetensors")
    (directory / "vocos/config.yaml").write_text(yaml.safe_dump(VOCODER_CONFIG))
    vocoder = Vocos.from_hparams(directory / "vocos/config.yaml")
    torch.nn.init.normal_(vocoder.head.out.weight, std=0.2)
    torch.save(vocoder.state_dict(), directory / "vocos/pytorch_model.bin")
    return directory.parent


@pytest.fixture
def checkpoint_copy(repository, tmp_path):
    return shutil.copytree(repository / "F5TTS_v1_Base", tmp_path / "copy")


@pytest.fixture
def generate_with_f5_tts(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))  # F5-TTS leaves temporary files.

    def generate(directory, prompt, steps, guidance, seed=0, **options):
        architecture = yaml.safe_load((directory / "config.yaml").read_bytes())["model"]["arch"]
        (weights_path,) = map(str, directory.glob("model*.safetensors"))
        vocabulary_path = str(directory / "vocab.txt")
        model = utils_infer.load_model(
            DiT, architecture, weights_path, vocab_file=vocabulary_path, device="cpu"
        )
        vocoder = utils_infer.load_vocoder("vocos", True, directory / "vocos", "cpu")
        (path := tmp_path / "reference.wav").write_bytes(prompt.reference.content)
        _, text = utils_infer.preprocess_ref_audio_text(str(path), prompt.reference.text)
        audio, sample_rate = soundfile.read(path, dtype="float32")
        inputs = ((torch.from_numpy(audio)[None], sample_rate), text, [prompt.transcript])
        options |= {"nfe_step": steps, "cfg_strength": guidance - 1, "progress": None}
        torch.manual_seed(seed)  # gives the noise of `sample_noise`
        return next(utils_infer.infer_batch_process(*inputs, model, vocoder, **options))[0]

    return generate


def load_policy(directory, steps=3, guidance=3):
    sampler = SamplerSettings(steps=steps, guidance=guidance)
    return Policy(load_policy_source(directory).with_sampler(sampler))


def assert_audio_equal(actual, expected):
    assert expected.std() > 0.01
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("guidance", [1, 3])
@pytest.mark.parametrize(
    ("prompt", "steps"),
    [
        pytest.param(build_prompt(), 4, id="quiet reference"),
        pytest.param(build_prompt(rms=0.2), 7, id="loud reference and pruned schedule"),
        pytest.param(build_prompt(sample_rate=16_000, seconds=0.512), 3, id="resampled reference"),
        pytest.param(build_prompt("Hi."), 3, id="short text"),
    ],
)
def test_audio_equals_f5_tts_inference(repository, generate_with_f5_tts, prompt, steps, guidance):
    expected = generate_with_f5_tts(repository / "F5TTS_v1_Base", prompt, steps, guidance, seed=5)
    assert_audio_equal(load_policy(repository, steps, guidance).generate_audio(prompt, 5), expected)


@pytest.mark.parametrize("reference_text", ["no period", "Is it?", "你好。", "你好吗"])
def test_tokenization_equals_f5_tts_inference(repository, generate_with_f5_tts, reference_text):
    prompt = replace(build_prompt("今天 is fine; ok"), reference=build_reference(reference_text))
    expected = generate_with_f5_tts(repository / "F5TTS_v1_Base", prompt, 3, 3)
    assert_audio_equal(load_policy(repository).generate_audio(prompt), expected)


def test_audio_depends_on_guidance_text_and_reference(repository):
    policy, prompt = load_policy(repository), build_prompt(duration=0.5)
    audio = policy.generate_audio(prompt)
    for other_audio in (
        load_policy(repository, guidance=1).generate_audio(prompt),
        policy.generate_audio(build_prompt("Other words.", duration=0.5)),
        policy.generate_audio(build_prompt(duration=0.5, seed=1)),
    ):
        assert abs(other_audio - audio).max() > 1e-3
    np.testing.assert_array_equal(policy.generate_audio(prompt), audio)


def test_each_clip_of_a_group_equals_its_single_sample(repository):
    policy, prompt = load_policy(repository), build_prompt()
    (group,) = policy.sample_groups([prompt], [[3, 4]])
    for seed, audio in zip([3, 4], policy.decode_channels(group), strict=True):
        assert_audio_equal(audio, policy.generate_audio(prompt, seed))


def test_reference_frames_are_excluded_from_loss_and_audio(repository):
    policy = F5TTSPolicy(str(repository))
    encoded = policy.encode_prompt(build_prompt(duration=0.7, seconds=0.5), [0])
    assert encoded.loss_mask.tolist() == [False] * 47 + [True] * 66
    expected_times = torch.arange(1, 67).mul(256 / 24_000).clamp(max=0.7)
    torch.testing.assert_close(encoded.get_frame_times()[encoded.loss_mask], expected_times)
    latents = sample_noise(encoded.latent_shape, [0])[0]
    assert policy.decode_audio(latents[None], encoded).shape == (1, 1, 16_800)
    gradient = policy.compute_vjp(latents, encoded, torch.ones(16_800))
    assert torch.equal(gradient.any(1), encoded.loss_mask)


def test_reward_gradient_matches_finite_difference(repository):
    policy = F5TTSPolicy(str(repository))
    encoded = policy.encode_prompt(build_prompt(), [0])
    latents = sample_noise(encoded.latent_shape, [0])[0]

    def decode(values):
        return policy.decode_audio(values[None], encoded)[0, 0]

    gradient = policy.compute_vjp(latents, encoded, 2 * decode(latents))  # of the energy
    step = 0.05 * gradient / gradient.norm()
    higher, lower = (decode(latents + sign * step).double().square().sum() for sign in (1, -1))
    assert float(higher - lower) == pytest.approx(0.1 * float(gradient.norm()), rel=0.01)


def test_lora_trains_under_bf16_autocast_with_gradient_checkpointing(repository):
    policy = F5TTSPolicy(str(repository))
    model, encoded = policy.build_model().eval(), policy.encode_prompt(build_prompt(), [0, 1])
    assert len(policy.get_lora_target_modules(model)) == 6 * TINY_SIZES["depth"]
    latents = sample_noise(encoded.latent_shape, [0, 1])
    inputs = (latents, torch.full(latents.shape[:2], 0.3), encoded.expand_condition(2, "cpu"), 3)
    expected = policy.predict_velocity(model, *inputs)
    policy.add_lora_adapters(model, LORA)
    cast_frozen_weights(model, torch.bfloat16)
    model.enable_gradient_checkpointing()
    with torch.autocast("cpu", torch.bfloat16):
        velocity = policy.predict_velocity(model, *inputs)
    assert (velocity - expected).norm() < 0.03 * expected.norm()
    velocity.square().mean().backward()
    assert model.checkpoint_activations
    assert all(value.grad.any() for name, value in model.named_parameters() if "lora_B" in name)


def test_saved_policy_has_merged_lora_and_loads_in_f5_tts(
    repository, tmp_path, generate_with_f5_tts
):
    prompt, source = build_prompt(), load_policy(repository).source
    policy, rng = Policy(source, LORA), np.random.default_rng(0)
    initial_audio = policy.generate_audio(prompt)
    weights = {
        name: rng.normal(0, 0.2, value.shape).astype(np.float32)
        for name, value in policy.model.named_parameters()
        if "lora_" in name
    }
    policy.load_weights(weights)
    expected = policy.generate_audio(prompt)
    assert abs(expected - initial_audio).max() > 1e-3
    source.with_weights(weights, LORA).save_pretrained(directory := tmp_path / "saved")
    assert_audio_equal(generate_with_f5_tts(directory, prompt, 3, 3), expected)
    assert_audio_equal(load_policy(directory).generate_audio(prompt), expected)
    (directory / "voxrl_policy.json").unlink()
    assert_audio_equal(load_policy(directory).generate_audio(prompt), expected)
    original_path = repository / "F5TTS_v1_Base/model_1250000.safetensors"
    saved_names = safetensors.torch.load_file(directory / "model.safetensors").keys()
    assert saved_names == safetensors.torch.load_file(original_path).keys()


def test_directories_and_hub_id_are_recognized(repository):
    assert find_adapter_for_directory(repository) == "f5_tts"
    assert find_adapter_for_directory(repository / "F5TTS_v1_Base") == "f5_tts"
    sampler = load_policy_source("SWivid/F5-TTS").sampler
    assert (sampler.steps, sampler.guidance - 1) == (utils_infer.nfe_step, utils_infer.cfg_strength)


def test_hub_id_downloads_only_the_default_variant_and_the_vocoder(
    repository, checkpoint_copy, tmp_path, monkeypatch
):
    hub_directory = tmp_path / "hub"
    shutil.move(checkpoint_copy / "vocos", hub_directory / "charactr/vocos-mel-24khz")
    for variant in ("F5TTS_v1_Base", "F5TTS_v1_Base_no_zero_init", "F5TTS_Base"):
        shutil.copytree(checkpoint_copy, hub_directory / "SWivid/F5-TTS" / variant)

    def download_snapshot(name, allow_patterns):
        source, target = hub_directory / name, tmp_path / "cache" / name
        filenames = [str(path.relative_to(source)) for path in source.rglob("*.*")]
        for filename in filter_repo_objects(filenames, allow_patterns=allow_patterns):
            (target / filename).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / filename, target / filename)
        return target

    monkeypatch.setattr("voxrl.models.loading.snapshot_download", download_snapshot)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    expected = load_policy(repository).generate_audio(build_prompt())
    assert_audio_equal(load_policy("SWivid/F5-TTS").generate_audio(build_prompt()), expected)
    assert [path.name for path in tmp_path.glob("cache/SWivid/F5-TTS/*")] == ["F5TTS_v1_Base"]


def test_configuration_of_an_earlier_variant_is_applied(checkpoint_copy, generate_with_f5_tts):
    write_config(checkpoint_copy / "config.yaml", "F5TTS_Base")
    expected = generate_with_f5_tts(checkpoint_copy, build_prompt(), 3, 3)
    assert_audio_equal(load_policy(checkpoint_copy).generate_audio(build_prompt()), expected)


@pytest.mark.parametrize(
    ("name", "variant"), [("F5TTS_Base", "F5TTS_Base"), ("finetuned", "F5TTS_v1_Base")]
)
def test_directory_name_selects_the_default_configuration(checkpoint_copy, tmp_path, name, variant):
    (checkpoint_copy / "config.yaml").unlink()
    policy = F5TTSPolicy(str(checkpoint_copy.rename(tmp_path / name)))
    policy.save_pretrained(torch.nn.Linear(1, 1), tmp_path)
    assert yaml.safe_load((tmp_path / "config.yaml").read_bytes())["model"]["name"] == variant


@pytest.mark.parametrize(
    ("filename", "content", "message"),
    [
        ("vocab.txt", " \na\n", "vocab.txt and the config.yaml that it was trained with"),
        ("config.yaml", "model: {backbone: UNetT, mel_spec: {mel_spec_type: vocos}}", "only `back"),
        ("model_1250000.safetensors", "truncated", "corrupt"),
        ("model_last.safetensors", "", "has 2 files named model"),
    ],
)
def test_invalid_checkpoint_is_rejected(checkpoint_copy, filename, content, message):
    (checkpoint_copy / filename).write_text(content)
    with pytest.raises(VoxrlError, match=message):
        F5TTSPolicy(str(checkpoint_copy)).build_model()


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (replace(build_prompt(), reference=None), "needs a voice to clone"),
        (replace(build_prompt(), reference=build_reference(" ")), "needs a voice to clone"),
        (replace(build_prompt(), speech=()), "generates only speech"),
        (build_prompt(seconds=0.01), "at least 0.3 s of reference_audio, not 0.01 s"),
        (build_prompt(duration=29.9), "30 s of reference and output together, not 30.4 s"),
        (build_prompt("word " * 300), "30 s of reference and output together"),
        (build_prompt("word " * 30, duration=0.1), "more frames than text tokens"),
    ],
)
def test_unsupported_prompt_is_rejected_without_a_checkpoint(tmp_path, prompt, message):
    with pytest.raises(VoxrlError, match=f"prompts.csv:2: F5-TTS .*{message}"):
        F5TTSPolicy(str(tmp_path)).validate_prompts([replace(prompt, source="prompts.csv:2")])


def test_recipe_loads(tmp_path):
    (path := tmp_path / "prompts.jsonl").touch()
    recipe = load_recipe(TrainRecipe, "train", "f5-tts", [f"prompts={path}"])
    assert (recipe.policy, recipe.lora.rank) == ("SWivid/F5-TTS", 32)
    assert recipe.rewards.keys() == {"linguistic", "speaker_similarity"}


@pytest.mark.drill
def test_training_raises_the_reward_and_f5_tts_loads_the_result(
    repository, tmp_path, generate_with_f5_tts
):
    for index in range(4):
        (tmp_path / f"{index}.wav").write_bytes(build_reference(seed=index).content)
    rows = [
        {
            "caption": f'A person says "Number {7**index % 10_007}."',
            "reference_audio": f"{index % 4}.wav",
            "reference_text": "Some call me.",
        }
        for index in range(256)
    ]
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    reward = f"{REPOSITORY_ROOT}/tests/data/my_rewards.py:quiet"
    recipe = {
        "policy": str(repository),
        "prompts": "prompts.jsonl",
        "steps": 20,
        "lora": {"rank": 8, "alpha": 16},
        "sampler": {"steps": 3},
        "rollout": {"prompts_per_step": 4, "group_size": 8, "cpus": 0.2},
        "learner": {"cpus": 0.2, "activation_checkpointing": True},
        "optimizer": {"learning_rate": 1e-2, "ema": 0.5},
        "guard": {"count": 8, "every": 20},
        "held_out": {"count": 24},
        "rewards": {"quiet": {"use": reward, "cpus": 0.2}},
    }
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    run_directory = tmp_path / "run"
    run_voxrl("train", tmp_path / "recipe.yaml", "--out", run_directory)
    metrics = json.loads((run_directory / "evaluation.json").read_bytes())["metrics"]
    assert metrics["quiet"]["gain_ci95"][0] > 0
    prompt = build_prompt()
    audio = Policy(load_policy_source(run_directory)).generate_audio(prompt)
    assert abs(audio - load_policy(repository).generate_audio(prompt)).max() > 1e-3
    assert_audio_equal(audio, generate_with_f5_tts(run_directory / "policy", prompt, 3, 3))


def test_art_and_flow_grpo_train_lora_adapters(repository):
    assert_trajectory_losses_train_lora(load_policy(repository), build_prompt())
