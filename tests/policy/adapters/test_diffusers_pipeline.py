"""The behavior that all adapters on diffusers pipelines share, compared with those pipelines."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace

import diffusers
import numpy as np
import pytest
import safetensors.torch
import torch
import yaml

from clips.captions import parse_prompt
from policy.adapters import find_adapter_for_hub_id
from policy.config import LoraSettings, SamplerSettings
from policy.ema import create_frozen_copy
from policy.loading import PolicySettings, load_policy_source
from policy.lora import cast_frozen_weights
from policy.policy import Policy
from policy.solver import sample_noise
from tests.helpers import diffusers_checkpoints
from tests.helpers.algorithms import assert_trajectory_losses_train_lora
from tests.helpers.process import REPOSITORY_ROOT, run_voxrl
from voxrl.orchestrator.config import TrainRecipe
from voxrl.orchestrator.prompt_splits import PromptSplits
from voxrl.orchestrator.recipe_loader import load_recipe
from voxrl.utils.errors import VoxrlError

PROMPT = parse_prompt("A man says: 'Hello  THERE.'", duration=0.5)
SEED, LORA = 3, LoraSettings(rank=4, alpha=8)
TRANSFORMER_WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


def run_stable_audio_3(pipeline, **options):
    noise = sample_noise((6, 8), [SEED]).transpose(1, 2)
    output = pipeline(PROMPT.caption, duration=PROMPT.duration, latents=noise, **options)
    return output.audios[0].T.numpy()


def run_longcat_audiodit(pipeline, **options):
    noise = sample_noise((5, 8), [SEED])
    return pipeline(PROMPT.transcript, latents=noise, **options).audios[0, 0]


@dataclass(frozen=True)
class AdapterCase:
    name: str
    save_checkpoint: Callable
    run_pipeline: Callable  # returns the audio of PROMPT and SEED in soundfile's layout
    lora_layers_per_block: int


CASES = [
    AdapterCase("stable_audio_3", diffusers_checkpoints.save_stable_audio_3, run_stable_audio_3, 7),
    AdapterCase(
        "longcat_audiodit", diffusers_checkpoints.save_longcat_audiodit, run_longcat_audiodit, 10
    ),
]


@pytest.fixture(scope="module", params=CASES, ids=lambda case: case.name)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def checkpoint(case, tmp_path_factory):
    return case.save_checkpoint(tmp_path_factory.mktemp(case.name))


@pytest.fixture
def checkpoint_copy(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "checkpoint")


def load_source(directory, steps=4, guidance=1):
    sampler = SamplerSettings(steps=steps, guidance=guidance)
    return load_policy_source(directory).with_sampler(sampler)


def generate_with_diffusers(case, directory, steps=4, guidance=1):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(directory)
    return case.run_pipeline(pipeline, num_inference_steps=steps, guidance_scale=guidance)


def assert_audio_equal(actual, expected):
    assert expected.std() > 0.02
    assert np.abs(expected).max() < 1  # Clipping would hide differences.
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def create_lora_model(source):
    """Return the policy, and its network with adapters whose output is not zero."""
    flow_policy, model = source.create_policy(), source.build_model()
    flow_policy.add_lora_adapters(model, LORA)
    generator = torch.Generator().manual_seed(0)
    for parameter in get_trainable_parameters(model).values():
        parameter.data.normal_(std=0.1, generator=generator)
    return flow_policy, model


def get_trainable_parameters(model):
    return {name: value for name, value in model.named_parameters() if value.requires_grad}


def compute_velocity(flow_policy, model, guidance_scale=1):
    encoded = flow_policy.encode_prompt(PROMPT, [0, 1])
    latents = sample_noise(encoded.latent_shape, [0, 1])
    timesteps = torch.tensor([[0.2], [0.7]]).expand(latents.shape[:2])
    condition = encoded.expand_condition(2, flow_policy.device)
    return flow_policy.compute_velocity(model, latents, timesteps, condition, guidance_scale)


def test_audio_equals_the_pipeline_with_and_without_guidance(case, checkpoint):
    expected = {scale: generate_with_diffusers(case, checkpoint, 8, scale) for scale in (1, 5)}
    assert np.abs(expected[1] - expected[5]).max() > 0.01
    for scale, audio in expected.items():
        policy = Policy(load_source(checkpoint, 8, scale))
        assert_audio_equal(policy.generate_audio(PROMPT, SEED), audio)


def test_default_sampler_equals_the_pipeline_defaults(case, checkpoint):
    expected = case.run_pipeline(diffusers.DiffusionPipeline.from_pretrained(checkpoint))
    policy = Policy(load_policy_source(checkpoint))
    assert_audio_equal(policy.generate_audio(PROMPT, SEED), expected)


def test_guided_sample_is_independent_of_its_group(checkpoint):
    policy = Policy(load_source(checkpoint, guidance=5))
    (group,) = policy.sample_groups([PROMPT], [[0, SEED, 1]])
    assert_audio_equal(policy.decode_channels(group)[1], policy.generate_audio(PROMPT, SEED))


def test_reward_gradient_matches_finite_difference(checkpoint):
    policy = Policy(load_source(checkpoint))
    (group,) = policy.sample_groups([PROMPT], [[SEED]])
    latents, encoded = group.latents[0], group.encoded_prompt

    def decode_mono(latents):
        return policy.flow_policy.decode_audio(latents[None], encoded)[0].mean(0).double()

    audio = decode_mono(latents).requires_grad_()
    (audio_gradient,) = torch.autograd.grad(audio.std().log(), audio)
    gradient = policy.flow_policy.compute_vjp(latents, encoded, audio_gradient)
    step = 0.01 * gradient / gradient.norm()
    lower, higher = (decode_mono(latents + sign * step).std().log() for sign in (-1, 1))
    assert float(higher - lower) == pytest.approx(0.02 * float(gradient.norm()), rel=0.02)


def test_saved_policy_has_merged_lora_and_needs_no_base_checkpoint(case, checkpoint_copy, tmp_path):
    (checkpoint_copy / "LICENSE.md").write_text("terms")
    source, output_directory = load_source(checkpoint_copy), tmp_path / "policy"
    parameters = get_trainable_parameters(create_lora_model(source)[1])
    assert len(parameters) == 2 * 2 * case.lora_layers_per_block  # A and B, in two blocks
    weights = {name: value.detach().numpy() for name, value in parameters.items()}
    policy = Policy(source, LORA)
    initial_audio = policy.generate_audio(PROMPT, SEED)
    policy.load_weights(weights)
    expected = policy.generate_audio(PROMPT, SEED)
    assert np.abs(expected - initial_audio).max() > 0.01

    source.with_weights(weights, LORA).save_pretrained(output_directory)
    shutil.rmtree(checkpoint_copy)
    assert_audio_equal(generate_with_diffusers(case, output_directory), expected)
    reloaded = Policy(load_policy_source(output_directory))
    assert_audio_equal(reloaded.generate_audio(PROMPT, SEED), expected)
    assert (output_directory / "LICENSE.md").read_text() == "terms"


def test_bf16_autocast_approximates_fp32(checkpoint):
    flow_policy, model = create_lora_model(load_source(checkpoint))
    expected = compute_velocity(flow_policy, model, 2)
    encoded = flow_policy.encode_prompt(PROMPT, [0, 1])
    flow_policy.encode_prompt = lambda *_: encoded  # Encoders never run under autocast.
    cast_frozen_weights(model, torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        actual = compute_velocity(flow_policy, model, 2)
    assert 0 < (actual - expected).norm() < 0.03 * expected.norm()
    actual.square().mean().backward()
    assert all(value.grad.any() for value in get_trainable_parameters(model).values())


def test_gradient_checkpointing_stores_less_and_gives_equal_gradients(checkpoint):
    flow_policy, model = create_lora_model(load_source(checkpoint))

    def compute_gradients():
        sizes = []

        def record_size(tensor):
            sizes.append(tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            loss = compute_velocity(flow_policy, model).square().mean()
        return torch.autograd.grad(loss, list(get_trainable_parameters(model).values())), sum(sizes)

    expected, expected_size = compute_gradients()
    model.enable_gradient_checkpointing()
    actual, actual_size = compute_gradients()
    torch.testing.assert_close(actual, expected)
    assert actual_size < expected_size / 2

    frozen_copy, velocity = create_frozen_copy(model), compute_velocity(flow_policy, model)
    for parameter in get_trainable_parameters(model).values():
        parameter.data.zero_()
    torch.testing.assert_close(compute_velocity(flow_policy, frozen_copy), velocity)


def test_validation_reads_no_weights_and_a_learner_only_the_transformer(checkpoint_copy):
    weights = (checkpoint_copy / TRANSFORMER_WEIGHTS).read_bytes()
    for file in checkpoint_copy.glob("*/*.safetensors"):
        file.unlink()
    source = load_source(checkpoint_copy)
    source.create_policy().validate_for_training()
    source.create_policy().validate_prompts([PROMPT])
    with pytest.raises(VoxrlError, match=r"cannot load the model .*transformer"):
        source.build_model()
    (checkpoint_copy / TRANSFORMER_WEIGHTS).write_bytes(weights)
    assert not source.build_model().training


def test_missing_weight_is_rejected(checkpoint_copy):
    file = checkpoint_copy / TRANSFORMER_WEIGHTS
    weights = safetensors.torch.load(file.read_bytes())
    del weights["proj_out.weight"]
    safetensors.torch.save_file(weights, file)
    with pytest.raises(VoxrlError, match=r"lacks the weight proj_out\.weight"):
        load_source(checkpoint_copy).build_model()


def test_original_checkpoint_format_is_rejected_with_the_conversion_script(case, tmp_path):
    (tmp_path / "model.safetensors").touch()
    source = load_policy_source(PolicySettings(use=case.name, options={"model": str(tmp_path)}))
    with pytest.raises(VoxrlError, match=r"not in diffusers format.*scripts/convert_"):
        source.create_policy().validate_prompts([PROMPT])


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (replace(PROMPT, duration=400), "duration is 400 s"),
        (parse_prompt(f"A man says: '{'word ' * 200}end.'", duration=5), r"has \d+ tokens"),
    ],
)
def test_unsupported_prompt_is_rejected(checkpoint, prompt, message):
    with pytest.raises(VoxrlError, match=message):
        load_source(checkpoint).create_policy().validate_prompts([PROMPT, prompt])


def test_builtin_recipe_names_the_default_model_and_has_valid_prompts(case, checkpoint):
    default_model = load_policy_source(case.name).create_policy().model_name
    assert find_adapter_for_hub_id(default_model) == case.name
    # Stable Audio 3 needs a conversion, so its recipe requires `policy`.
    overrides = [f"policy={default_model}"] if case.name == "stable_audio_3" else []
    recipe = load_recipe(TrainRecipe, "train", case.name.replace("_", "-"), overrides)
    assert recipe.policy == default_model
    assert recipe.lora
    splits = PromptSplits.from_recipe(recipe)
    assert splits.count_train_test_overlap() == 0
    flow_policy = load_source(checkpoint).create_policy()
    # The tiny tokenizer has one token for each character, so it would reject a long caption.
    prompts = [prompt for prompt in splits.train if len(prompt.caption) < 250]
    flow_policy.validate_prompts(prompts)


@pytest.mark.drill
def test_lora_training_raises_the_reward_and_diffusers_loads_the_result(case, checkpoint, tmp_path):
    captions = (f"Total duration 0.5s. A man says: 'Number {index}.'\n" for index in range(48))
    (tmp_path / "prompts.txt").write_text("".join(captions))
    reward = f"{REPOSITORY_ROOT}/tests/data/my_rewards.py:quiet"
    recipe = {
        "policy": str(checkpoint),
        "prompts": "prompts.txt",
        "steps": 20,
        "held_out": {"count": 16},
        "guard": None,
        "sampler": {"steps": 4, "guidance": 1},
        "lora": LORA.model_dump(),
        "snapshots": 2,
        "rollout": {"prompts_per_step": 3, "group_size": 8, "cpus": 0.2},
        "learner": {"cpus": 0.2, "activation_checkpointing": True},
        "optimizer": {"learning_rate": 0.01, "ema": 0.5},
        "rewards": {"quiet": {"use": reward, "cpus": 0.2}},
    }
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    run_directory = tmp_path / "run"
    run_voxrl("train", tmp_path / "recipe.yaml", "--out", run_directory)
    metric = json.loads((run_directory / "evaluation.json").read_text())["metrics"]["reward"]
    assert metric["gain_ci95"][0] > 0, metric
    audio = Policy(load_policy_source(run_directory)).generate_audio(PROMPT, SEED)
    assert_audio_equal(audio, generate_with_diffusers(case, run_directory / "policy"))
    assert np.abs(audio - generate_with_diffusers(case, checkpoint)).max() > 0.01


def test_run_started_from_a_result_survives_a_resume_of_that_result(checkpoint, tmp_path):
    source = load_source(checkpoint)
    name, parameter = next(iter(source.build_model().named_parameters()))
    weights = {name: parameter.detach().numpy() + 1}
    source.with_weights(weights, None).save_pretrained(tmp_path / "first/policy")
    second = load_policy_source(tmp_path / "first", for_training=True)
    second.with_weights({}, None).save(tmp_path / "second/policy")
    source.with_weights({}, None).save(tmp_path / "first/policy")  # removes the merged files
    model = load_policy_source(tmp_path / "second").build_model()
    np.testing.assert_array_equal(model.get_parameter(name).detach(), weights[name])


def test_art_and_flow_grpo_train_lora_adapters(checkpoint):
    assert_trajectory_losses_train_lora(Policy(load_source(checkpoint, guidance=5)), PROMPT)
