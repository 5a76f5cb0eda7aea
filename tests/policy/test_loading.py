"""Resolving `policy`, and saving and loading the policy of a plugin."""

import json
import pickle
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

from clips.captions import parse_prompt
from policy.adapters import find_adapter_for_hub_id
from policy.config import LoraSettings, SamplerSettings
from policy.loading import PolicySettings, load_policy_source
from policy.policy import Policy
from policy.store import StoredPolicy
from policy.trust import TRUST_VARIABLE
from tests.helpers.audio import DATA_DIRECTORY
from voxrl.orchestrator.config import TrainRecipe
from voxrl.orchestrator.recipe_loader import load_recipe
from voxrl.utils.errors import VoxrlError

PLUGIN = """
import pathlib
from torch import nn
from policy.base import EncodedPrompt, FlowPolicy

pathlib.Path({marker!r}).touch()

class Tiny(FlowPolicy):
    sample_rate, steps = 80, 3

    def __init__(self, bias_file=None, api_key=None):
        self.bias = float(pathlib.Path(bias_file).read_text()) if bias_file else 0

    def build_model(self):
        model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
        model[2].bias.data += self.bias
        return model

    def encode_prompt(self, prompt, seeds):
        return EncodedPrompt({{}}, (20, 4), 1)

    def predict_velocity(self, model, latents, timesteps, condition, guidance_scale):
        return model(latents)

    def decode_latents(self, latents, condition):
        return 0.1 * latents.flatten(1)

class Unrelated:
    def __init__(self):
        raise AssertionError("constructed")
"""
PROMPT, LORA = parse_prompt("Rain."), LoraSettings(rank=2, alpha=3)


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv(TRUST_VARIABLE, raising=False)
    (tmp_path / "tiny.py").write_text(PLUGIN.format(marker=str(tmp_path / "executed")))
    return tmp_path / "tiny.py"


def load_plugin(plugin, **options):
    return load_policy_source(PolicySettings(use=f"{plugin}:Tiny", options=options))


def make_weights(source, lora, seed=0):
    """Return random values for the parameters that a learner would train."""
    model, rng = source.build_model(), np.random.default_rng(seed)
    if lora:
        source.create_policy().add_lora_adapters(model, lora)
    return {
        name: rng.standard_normal(parameter.shape, np.float32) / 2
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def generate_audio(source, weights=None, lora=None):
    policy = Policy(source, lora)
    policy.load_weights(weights or {})
    return policy.generate(PROMPT).audio


def test_source_builds_same_model_without_its_file(plugin):
    source = load_policy_source(f"{plugin}:Tiny")
    expected, payload = generate_audio(source), pickle.dumps(source)
    plugin.unlink()
    torch.manual_seed(1)
    np.testing.assert_array_equal(generate_audio(pickle.loads(payload)), expected)


@pytest.mark.parametrize("lora", [None, LORA])
@pytest.mark.parametrize("is_remote", [False, True])
def test_saved_policy_equals_rollout_policy_over_two_runs(plugin, tmp_path, lora, is_remote):
    source = load_plugin(plugin).with_sampler(SamplerSettings(steps=5))
    for seed in range(2):
        run = f"{'memory:/' if is_remote else ''}{tmp_path}/run-{seed}"
        weights = make_weights(source, lora, seed)
        expected = generate_audio(source, weights, lora)
        assert abs(expected - generate_audio(source)).max() > 0.01
        source.with_weights(weights, lora).save_pretrained(f"{run}/policy")
        np.testing.assert_equal(source.read_trained_weights(f"{run}/policy"), weights)
        source = load_policy_source(run)
        assert source.sampler.steps == 5
        np.testing.assert_allclose(generate_audio(source), expected, atol=1e-6)


def test_save_removes_outdated_pretrained_files_only(plugin, tmp_path):
    source, directory = load_plugin(plugin), tmp_path / "policy"
    trained = source.with_weights(make_weights(source, LORA), LORA)
    trained.save_pretrained(directory)
    merged = safetensors.torch.load_file(directory / "model.safetensors")
    torch.testing.assert_close(merged, dict(trained.build_model().state_dict()))
    (directory / "notes.txt").write_text("a user's file")
    header = json.loads((directory / "voxrl_policy.json").read_text())
    header["pretrained_files"] += [str(plugin), "../tiny.py"]
    (directory / "voxrl_policy.json").write_text(json.dumps(header))
    source.with_weights({}, LORA).save(directory)
    filenames = {file.name for file in directory.iterdir()}
    assert filenames == {"notes.txt", "policy.py", "trained-1.safetensors", "voxrl_policy.json"}
    assert plugin.exists()


def test_downloaded_policy_runs_no_code_unless_trusted(plugin, tmp_path, monkeypatch):
    load_plugin(plugin).save(tmp_path / "policy")
    (tmp_path / "executed").unlink()
    shutil.rmtree(tmp_path / "cache")  # as on another user's machine
    with pytest.raises(VoxrlError, match=f"would run .*policy.py.*{TRUST_VARIABLE}=1"):
        load_policy_source(tmp_path / "policy")
    assert not (tmp_path / "executed").exists()
    monkeypatch.setenv(TRUST_VARIABLE, "1")
    assert generate_audio(load_policy_source(tmp_path / "policy")).any()


def test_trust_does_not_extend_to_edited_code_or_another_target(plugin, tmp_path):
    load_plugin(plugin).save(tmp_path / "policy")
    with (tmp_path / "policy/policy.py").open("a") as file:
        file.write("# edited\n")
    with pytest.raises(VoxrlError, match="would run"):
        load_policy_source(tmp_path / "policy")
    header_file = tmp_path / "policy/voxrl_policy.json"
    header_file.write_text(json.dumps(json.loads(header_file.read_text()) | {"use": "json:loads"}))
    with pytest.raises(VoxrlError, match="would run json:loads"):
        load_policy_source(tmp_path / "policy")


def test_adapters_are_rejected_when_base_weights_change(plugin, tmp_path):
    (tmp_path / "bias").write_text("1")
    source = load_plugin(plugin, bias_file=str(tmp_path / "bias"))
    source.with_weights(make_weights(source, LORA), LORA).save(tmp_path / "policy")
    (tmp_path / "bias").write_text("2")
    with pytest.raises(VoxrlError, match=r"base model .* has changed"):
        load_policy_source(tmp_path / "policy").build_model()


def test_secret_option_is_not_saved(plugin, tmp_path):
    load_plugin(plugin, api_key="q7Zp2Lx9Vb4Nc8Md1Rt6Yw").save(tmp_path / "policy")
    assert "q7Zp2" not in (tmp_path / "policy/voxrl_policy.json").read_text()
    with pytest.raises(VoxrlError, match=r"options\.api_key contained a secret"):
        load_policy_source(tmp_path / "policy")


def test_invalid_plugin_errors_name_settings_key(plugin):
    with pytest.raises(VoxrlError, match=r"policy\.use: .* is not a subclass of"):
        load_policy_source(f"{plugin}:Unrelated")
    with pytest.raises(VoxrlError, match=r"policy\.options: .*'width'"):
        load_plugin(plugin, width=3)
    with pytest.raises(VoxrlError, match=r"policy\.use: .*Did you mean tangoflux"):
        load_policy_source(PolicySettings(use="tango_flux"))
    with pytest.raises(VoxrlError, match=r"sampler\.lag applies only to CausalDiT"):
        load_plugin(plugin).with_sampler(SamplerSettings(lag=2))


def test_recipe_accepts_plugin_over_builtin_policy(plugin, monkeypatch):
    monkeypatch.chdir(plugin.parent)
    recipe = load_recipe(TrainRecipe, "train", "brief", ["policy.use=tiny.py:Tiny"])
    assert recipe.policy == PolicySettings(use=f"{plugin}:Tiny")
    with pytest.raises(VoxrlError, match=r"unknown key policy\.option\b.*policy\.options"):
        load_recipe(TrainRecipe, "train", "brief", ["policy.use=tiny.py:Tiny", "policy.option.a=1"])


def test_builtin_name_loads_causal_dit():
    expected = StoredPolicy.load("starter").compute_digest()
    assert load_policy_source("starter").compute_digest() == expected


@pytest.mark.parametrize(
    ("hub_id", "expected"),
    [
        ("SWivid/F5-TTS", "f5_tts"),
        ("declare-lab/TangoFlux", "tangoflux"),
        ("stabilityai/stable-audio-open-1.0", None),
    ],
)
def test_find_adapter_for_hub_id(hub_id, expected):
    assert find_adapter_for_hub_id(hub_id) == expected


def test_stored_policy_rejects_plugin_run_and_unknown_weights(plugin, tmp_path):
    load_plugin(plugin).save(tmp_path / "run/policy")
    with pytest.raises(VoxrlError, match="is not a CausalDiT policy"):
        StoredPolicy.load(tmp_path / "run")
    with pytest.raises(VoxrlError, match=r"parameter 0\.weight, which the policy lacks"):
        StoredPolicy.load("starter").with_weights({"0.weight": np.zeros(1)}, LORA)


def test_plugin_policy_of_format_1_loads(monkeypatch):
    """Never regenerate this fixture. A new format version gets a new directory."""
    monkeypatch.setenv(TRUST_VARIABLE, "1")
    source = load_policy_source(DATA_DIRECTORY / "stored/plugin-policy-1")
    assert source.build_model()[0].weight.tolist() == [[1.5, 2.25], [2, 3.5]]
    assert generate_audio(source).shape == (8,)


def test_worker_rejects_base_that_differs_from_the_drivers(plugin, tmp_path):
    (tmp_path / "bias").write_text("1")
    source = load_plugin(plugin, bias_file=str(tmp_path / "bias"))
    source.compute_digest()
    worker_source = pickle.loads(pickle.dumps(source))
    assert type(worker_source.create_policy()) is type(source.create_policy())
    (tmp_path / "bias").write_text("2")
    with pytest.raises(VoxrlError, match=r"base model .* has changed"):
        worker_source.build_model()


def test_changed_base_is_accepted_only_if_every_parameter_is_replaced(plugin, tmp_path):
    (tmp_path / "bias").write_text("1")
    source = load_plugin(plugin, bias_file=str(tmp_path / "bias"))
    weights = make_weights(source, None)
    source.with_weights(weights, None).save(tmp_path / "full")
    source.with_weights({"0.weight": weights["0.weight"]}, None).save(tmp_path / "partial")
    (tmp_path / "bias").write_text("2")
    model = load_policy_source(tmp_path / "full").build_model()
    np.testing.assert_array_equal(model[2].bias.detach(), weights["2.bias"])
    with pytest.raises(VoxrlError, match=r"base model .* has changed"):
        load_policy_source(tmp_path / "partial").build_model()
