"""The TangoFlux adapter against a reference implementation, at a tiny size with random weights.

The `tangoflux` package pins versions that cannot be installed with voxrl. The reference follows
its equations and parameter names, and shares no code with the adapter.
"""

import json
import math
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml
from diffusers import AutoencoderOobleck, FlowMatchEulerDiscreteScheduler, FluxTransformer2DModel
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional
from transformers import AutoTokenizer, T5Config, T5EncoderModel, T5Tokenizer

from clips import Prompt
from clips.prompt_files import read_prompts
from policy.adapters.tangoflux import TangoFluxPolicy
from policy.config import LoraSettings, SamplerSettings
from policy.ema import create_frozen_copy
from policy.loading import load_policy_source
from policy.lora import cast_frozen_weights
from policy.policy import Policy
from policy.solver import sample_noise
from policy.weights import to_numpy_views
from tests.helpers.algorithms import assert_trajectory_losses_train_lora
from voxrl.orchestrator.config import TrainRecipe
from voxrl.orchestrator.recipe_loader import load_recipe
from voxrl.utils.errors import VoxrlError

TEXT_WIDTH, VAE_WIDTH, FRAME_COUNT, MAX_DURATION, STEP_COUNT = 16, 2, 64, 3, 3
CHECKPOINT_FILENAMES = {"config.json", "tangoflux.safetensors", "vae.safetensors"}
TIED_KEY = "text_encoder.encoder.embed_tokens.weight"  # The published checkpoint omits it.
DURATION_PREFIX = "duration_emebdder.time_positional_embedding"
PROMPT = Prompt("1", "a dog barks", 1.2)
LORA = LoraSettings(rank=4, alpha=8)


def build_reference_model(config):
    """Return a module that has the parameter names of the published model."""
    text_config = T5Config.from_pretrained(config["text_encoder_name"])
    fourier_features = nn.ParameterDict({"weights": torch.randn(128)})
    duration_layers = nn.ModuleList([fourier_features, nn.Linear(257, text_config.d_model)])
    flux_keys = ["in_channels", "num_layers", "num_single_layers", "joint_attention_dim"]
    flux_keys += ["attention_head_dim", "num_attention_heads"]
    modules = {
        "text_encoder": T5EncoderModel(text_config),
        "fc": nn.Sequential(nn.Linear(text_config.d_model, config["joint_attention_dim"])),
        "duration_emebdder": nn.ModuleDict({"time_positional_embedding": duration_layers}),
        "transformer": FluxTransformer2DModel(
            pooled_projection_dim=text_config.d_model, **{key: config[key] for key in flux_keys}
        ),
    }
    return nn.ModuleDict(modules).eval()


def build_vae():
    return AutoencoderOobleck(encoder_hidden_size=VAE_WIDTH, decoder_channels=VAE_WIDTH)


@torch.no_grad()
def generate_reference_audio(directory, prompt, seed, guidance):
    """Load the checkpoint in `directory`, and return its audio as [samples, 2]."""
    config = json.loads((directory / "config.json").read_text())
    model, vae = build_reference_model(config), build_vae()
    weights = load_file(directory / "tangoflux.safetensors")
    assert tuple(model.load_state_dict(weights, strict=False)) == ([TIED_KEY], [])
    vae.load_state_dict(load_file(directory / "vae.safetensors"))
    tokenizer = AutoTokenizer.from_pretrained(config["text_encoder_name"])
    token_count = len(tokenizer(prompt.caption).input_ids)

    fraction = torch.tensor([prompt.duration / config["max_duration"]])
    angles = 2 * math.pi * fraction * weights[f"{DURATION_PREFIX}.0.weights"]
    duration_token = functional.linear(
        torch.cat([fraction, angles.sin(), angles.cos()]),
        weights[f"{DURATION_PREFIX}.1.weight"],
        weights[f"{DURATION_PREFIX}.1.bias"],
    )

    def predict_flow(latents, timestep, caption):
        tokens = tokenizer(
            [caption], padding="max_length", max_length=token_count, return_tensors="pt"
        )
        text = model.text_encoder(**tokens).last_hidden_state[0]
        return model.transformer(
            hidden_states=latents,
            encoder_hidden_states=torch.vstack([text, duration_token])[None],
            pooled_projections=model.fc(text[tokens.attention_mask[0] == 1].mean(0)).relu()[None],
            timestep=timestep[None] / 1000,
            txt_ids=torch.zeros(token_count + 1, 3),
            img_ids=torch.tensor([[index] * 3 for index in range(config["audio_seq_len"])]),
        ).sample

    scheduler = FlowMatchEulerDiscreteScheduler(num_train_timesteps=1000)
    scheduler.set_timesteps(sigmas=np.linspace(1, 1 / STEP_COUNT, STEP_COUNT))
    latents = sample_noise((config["audio_seq_len"], 64), [seed])
    for timestep in scheduler.timesteps:
        conditional = predict_flow(latents, timestep, prompt.caption)
        unconditional = predict_flow(latents, timestep, "")
        flow = unconditional + guidance * (conditional - unconditional)
        latents = scheduler.step(flow, timestep, latents).prev_sample
    audio = vae.decode(latents.transpose(1, 2)).sample[0]
    return audio[:, : round(prompt.duration * vae.config.sampling_rate)].T.numpy()


@torch.no_grad()
def write_checkpoint(directory, text_directory):
    """Write random weights in the published layout, and the T5 config and tokenizer it names."""
    torch.manual_seed(0)
    pieces = ["<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz"]
    vocabulary = [(piece, -1.0) for piece in pieces]
    tokenizer = T5Tokenizer(vocab=vocabulary, extra_ids=0, model_max_length=512)
    tokenizer.save_pretrained(text_directory)
    sizes = {"d_model": TEXT_WIDTH, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    T5Config(vocab_size=len(pieces), **sizes).save_pretrained(text_directory)
    config = {
        "num_layers": 1,
        "num_single_layers": 1,
        "in_channels": 64,
        "attention_head_dim": 128,
        "joint_attention_dim": TEXT_WIDTH,
        "num_attention_heads": 1,
        "audio_seq_len": FRAME_COUNT,
        "max_duration": MAX_DURATION,
        "uncondition": False,
        "text_encoder_name": str(text_directory),
    }
    (directory / "config.json").write_text(json.dumps(config))
    weights, vae = build_reference_model(config).state_dict(), build_vae()
    del weights[TIED_KEY]
    for name, weight in weights.items():
        if weight.ndim == 2 and not name.startswith("text_encoder"):
            weight.normal_(0, weight.shape[1] ** -0.5)  # unit gain, so that every input matters
    save_file(weights, directory / "tangoflux.safetensors")
    for name, parameter in vae.named_parameters():
        if name.endswith(("alpha", "beta")):
            parameter.normal_(0, 0.1)
        elif name.endswith("bias"):  # so that the latents, not the biases, determine the audio
            parameter.mul_(0.1)
    save_file(vae.state_dict(), directory / "vae.safetensors")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tangoflux")
    write_checkpoint(directory, tmp_path_factory.mktemp("t5"))
    return directory


def load_source(directory, guidance=4.5):
    sampler = SamplerSettings(steps=STEP_COUNT, guidance=guidance)
    return load_policy_source(directory).with_sampler(sampler)


def assert_audio_matches(actual, expected):
    assert expected.std() > 0.02 and abs(expected).max() < 1  # neither silent nor clipped
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def test_audio_matches_reference_with_and_without_guidance(checkpoint):
    outputs = []
    for guidance in (1, 4.5):
        outputs.append(Policy(load_source(checkpoint, guidance)).generate_audio(PROMPT, seed=3))
        assert_audio_matches(outputs[-1], generate_reference_audio(checkpoint, PROMPT, 3, guidance))
    assert outputs[0].shape == (52_920, 2)
    assert abs(outputs[0] - outputs[1]).max() > 1e-2


def test_group_at_max_duration_matches_reference(checkpoint):
    prompt, policy = replace(PROMPT, duration=MAX_DURATION), Policy(load_source(checkpoint))
    (group,) = policy.sample_groups([prompt], [[0, 1]])
    expected = generate_reference_audio(checkpoint, prompt, 1, 4.5)
    assert_audio_matches(policy.decode_channels(group)[1], expected)


def test_directory_and_hub_id_are_recognized(checkpoint):
    for reference in (checkpoint, "declare-lab/TangoFlux"):
        policy = load_policy_source(reference).create_policy()
        assert isinstance(policy, TangoFluxPolicy)
        assert (policy.sample_rate, policy.steps, policy.guidance_scale) == (44_100, 50, 4.5)


def test_loss_mask_excludes_frames_after_duration(checkpoint):
    encoded = TangoFluxPolicy(str(checkpoint)).encode_prompt(PROMPT, [0])
    assert encoded.latent_shape == (FRAME_COUNT, 64)
    assert encoded.loss_mask.tolist() == [True] * 26 + [False] * 38  # 1.2 s is 25.8 frames
    assert encoded.get_frame_times()[10] == pytest.approx(10.5 * 2048 / 44_100)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"duration": 3.5}, "duration is 3.5 s. Use 1 to 3 s"),
        ({"duration": 0.5}, "duration is 0.5 s. Use 1 to 3 s"),
        ({"caption": "a" * 600}, "the caption has 602 tokens"),
    ],
)
def test_unsupported_prompt_is_rejected_without_weights(checkpoint, tmp_path, changes, message):
    shutil.copy(checkpoint / "config.json", tmp_path)
    policy = TangoFluxPolicy(str(tmp_path))
    with pytest.raises(VoxrlError, match=f"prompts.txt:2: {message}"):
        policy.validate_prompts([PROMPT, replace(PROMPT, source="prompts.txt:2", **changes)])


@pytest.mark.parametrize("filename", sorted(CHECKPOINT_FILENAMES))
@pytest.mark.parametrize("is_missing", [False, True])
def test_corrupt_or_missing_file_is_named(checkpoint, tmp_path, filename, is_missing):
    shutil.copytree(checkpoint, tmp_path, dirs_exist_ok=True)
    (tmp_path / filename).write_text("corrupt")
    if is_missing:
        (tmp_path / filename).unlink()
    policy = TangoFluxPolicy(str(tmp_path))
    with pytest.raises(VoxrlError, match=re.escape(str(tmp_path / filename))):
        policy.decode_audio(torch.zeros(1, FRAME_COUNT, 64), policy.encode_prompt(PROMPT, [0]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"num_layers": 2}, "transformer_blocks.1"), ({"num_attention_heads": 2}, "size mismatch")],
)
def test_config_that_mismatches_weights_is_rejected(checkpoint, tmp_path, changes, message):
    shutil.copy(checkpoint / "tangoflux.safetensors", tmp_path)
    config = json.loads((checkpoint / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(VoxrlError, match=message):
        TangoFluxPolicy(str(tmp_path)).build_model()


def test_reward_gradient_matches_finite_difference(checkpoint):
    policy = TangoFluxPolicy(str(checkpoint))
    encoded = policy.encode_prompt(PROMPT, [0])
    (latents,) = sample_noise(encoded.latent_shape, [0])

    def decode_mono(latents):
        return policy.decode_audio(latents[None], encoded)[0].mean(0)

    gradient = policy.compute_vjp(latents, encoded, 2 * decode_mono(latents))  # of the energy
    step = 0.05 * gradient / gradient.norm()
    lower, higher = (decode_mono(latents + sign * step).double().square().sum() for sign in (-1, 1))
    assert float(higher - lower) == pytest.approx(0.1 * float(gradient.norm()), rel=0.01)


def build_adapted_model(policy):
    """Return the network with nonzero LoRA adapters."""
    model = policy.build_model()
    policy.add_lora_adapters(model, LORA)
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.2)
    return model


def test_lora_targets_attention_and_feed_forward_layers(checkpoint):
    policy = TangoFluxPolicy(str(checkpoint))
    names = policy.get_lora_target_modules(policy.build_model())
    assert len(names) == 12 + 5  # of a dual-stream and a single-stream block
    assert all("transformer_blocks" in name and "norm" not in name for name in names)


def test_bf16_training_pass_keeps_timestep_in_fp32(checkpoint):
    policy = TangoFluxPolicy(str(checkpoint))
    model, encoded = build_adapted_model(policy), policy.encode_prompt(PROMPT, [0, 1])
    latents, times = sample_noise(encoded.latent_shape, [0, 1]), torch.full((2, FRAME_COUNT), 0.02)
    inputs = latents, times, encoded.expand_condition(2, policy.device), 1
    expected = policy.predict_velocity(model, *inputs).detach()
    cast_frozen_weights(model, torch.bfloat16)
    frozen_copy, flux_timesteps = create_frozen_copy(model), []
    model.enable_gradient_checkpointing()
    frozen_copy.transformer.time_text_embed.register_forward_pre_hook(
        lambda _, arguments: flux_timesteps.extend(arguments[0].tolist())
    )
    with torch.autocast("cpu", torch.bfloat16):
        velocity, frozen_velocity = (
            policy.predict_velocity(network, *inputs) for network in (model, frozen_copy)
        )
    velocity.square().mean().backward()
    assert flux_timesteps == pytest.approx([980, 980], abs=1e-3)
    assert (velocity - expected).norm() < 0.02 * expected.norm()
    assert torch.equal(velocity, frozen_velocity)
    assert model.transformer.is_gradient_checkpointing
    assert all(weight.grad.any() for weight in model.parameters() if weight.requires_grad)


def test_saved_checkpoint_has_published_layout_and_merged_lora(checkpoint, tmp_path):
    source = load_source(checkpoint)
    parameters = build_adapted_model(source.create_policy()).named_parameters()
    adapters = to_numpy_views({name: value for name, value in parameters if value.requires_grad})
    policy = Policy(source, LORA)
    initial_audio = policy.generate_audio(PROMPT)
    policy.load_weights(adapters)
    expected = policy.generate_audio(PROMPT)
    assert abs(expected - initial_audio).max() > 1e-2

    source.with_weights(adapters, LORA).save_pretrained(tmp_path)
    header = json.loads((tmp_path / "voxrl_policy.json").read_text())
    assert set(header["pretrained_files"]) == CHECKPOINT_FILENAMES
    for filename in ("config.json", "vae.safetensors"):
        assert (tmp_path / filename).read_bytes() == (checkpoint / filename).read_bytes()
    saved, original = (load_file(path / "tangoflux.safetensors") for path in (tmp_path, checkpoint))
    assert saved.keys() == original.keys()
    assert {weight.dtype for weight in saved.values()} == {torch.float32}
    assert_audio_matches(generate_reference_audio(tmp_path, PROMPT, 0, 4.5), expected)
    assert_audio_matches(Policy(load_policy_source(tmp_path)).generate_audio(PROMPT), expected)


def test_builtin_recipe_has_supported_prompts():
    recipe = load_recipe(TrainRecipe, "train", "tangoflux")
    assert recipe.policy == "declare-lab/TangoFlux" and recipe.lora
    assert all(1 <= prompt.duration <= 30 for prompt in read_prompts(recipe.prompts))


@pytest.mark.drill
def test_lora_training_raises_reward_and_reference_loads_result(checkpoint, tmp_path):
    animals = ["dog", "cat", "bird", "cow", "frog", "horse", "goat", "duck"]
    rows = [
        {"caption": f"a {animal} {action}", "duration": 1}
        for animal in animals
        for action in ("calls", "runs", "eats", "sleeps", "jumps")
    ]
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    # The DC offset is nearly linear in the latents, so a few hundred clips suffice to raise it.
    (tmp_path / "offset.py").write_text(
        "def compute_offset(clips):\n    return [1000 * clip.audio.mean() for clip in clips]\n"
    )
    recipe = {
        "policy": str(checkpoint),
        "prompts": "prompts.jsonl",
        "steps": 10,
        "lora": {"rank": 8, "alpha": 16},
        "sampler": {"steps": STEP_COUNT, "guidance": 1},
        "guard": None,
        "rollout": {"prompts_per_step": 2, "group_size": 16, "cpus": 0.2},
        "learner": {"cpus": 0.2, "activation_checkpointing": True},
        "optimizer": {"learning_rate": 5e-3, "ema": 0.5},
        "rewards": {"offset": {"use": "offset.py:compute_offset", "cpus": 0.2}},
    }
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    output_directory = tmp_path / "run"
    arguments = ["train", tmp_path / "recipe.yaml", "--out", output_directory]
    subprocess.run([sys.executable, "-m", "launch", *arguments], check=True, timeout=900)

    metrics = json.loads((output_directory / "evaluation.json").read_text())["metrics"]
    assert metrics["offset"]["gain_ci95"][0] > 0
    audio = Policy(load_policy_source(output_directory)).generate_audio(PROMPT)
    assert_audio_matches(audio, generate_reference_audio(output_directory / "policy", PROMPT, 0, 1))


def test_art_and_flow_grpo_train_lora_adapters(checkpoint):
    assert_trajectory_losses_train_lora(Policy(load_source(checkpoint)), PROMPT)
