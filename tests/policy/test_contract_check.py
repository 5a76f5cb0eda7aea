"""Each fault is a subclass of the example policy, which `check_policy` must report."""

from dataclasses import replace
from functools import cached_property

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from clips.captions import parse_prompt
from examples.custom_policy import MelodyNetwork, MelodyPolicy
from policy.contract_check import Status, check_policy
from policy.flow_direction import NoiseResponse, find_noise_end
from policy.loading import load_policy_source
from policy.plugin_source import PluginPolicySource, PolicySpec
from policy.solver import sample_noise
from voxrl.utils.errors import VoxrlError

PROMPTS = [parse_prompt("C E G", duration=1), parse_prompt("A B", duration=0.47)]


class ClassSpec(PolicySpec):
    def _instantiate(self):
        return self.options["policy_class"]()


def run_checks(policy_class):
    spec = ClassSpec("policy", policy_class.__name__, {"policy_class": policy_class})
    results = check_policy(PluginPolicySource.from_spec(spec), PROMPTS)
    return {result.name: result for result in results}


def get_names(results, status):
    return [name for name, result in results.items() if result.status is status]


def mutate(method_name, transform, base=MelodyPolicy):
    """Return a subclass of `base` in which `transform` is applied to the method's result."""

    def method(self, *arguments):
        return transform(getattr(base, method_name)(self, *arguments))

    return type("MutatedPolicy", (base,), {method_name: method})


def mutate_encoded(**changes):
    return mutate("encode_prompt", lambda encoded: replace(encoded, **changes))


def mutate_piano_roll(transform):
    def change(encoded):
        return replace(
            encoded, condition={"piano_roll": transform(encoded.condition["piano_roll"])}
        )

    return mutate("encode_prompt", change)


def mutate_time(transform, base=MelodyPolicy):
    class MutatedPolicy(base):
        def predict_velocity(self, model, latents, timesteps, *arguments):
            return super().predict_velocity(model, latents, transform(timesteps), *arguments)

    return MutatedPolicy


def reverse_time(base):
    return mutate_time(lambda timesteps: 1 - timesteps, base)


def reverse_sign(base):
    return mutate("predict_velocity", torch.neg, base)


class OwnNetworkPolicy(MelodyPolicy):
    @cached_property
    def network(self):
        return MelodyNetwork(self.width)

    def build_model(self):
        return self.network

    def predict_velocity(self, model, *arguments):
        return super().predict_velocity(self.network, *arguments)


class InPlacePolicy(MelodyPolicy):
    def predict_velocity(self, model, latents, *arguments):
        return super().predict_velocity(model, latents.mul_(2), *arguments)


class UnguidedSamplerPolicy(MelodyPolicy):
    guidance_scale = 2

    def sample_latents(self, *arguments):
        return MelodyPolicy().sample_latents(*arguments)


class IgnoredCallbackPolicy(MelodyPolicy):
    def sample_with_callbacks(self, model, encoded_prompts, seeds, callbacks):
        return super().sample_with_callbacks(model, encoded_prompts, seeds, [None] * len(seeds))


class DistilledPolicy(MelodyPolicy):
    def validate_for_training(self):
        raise VoxrlError("the checkpoint is step-distilled.")


class RandomWeightsPolicy(MelodyPolicy):
    def build_model(self):
        return nn.Sequential(nn.Linear(8, 32), nn.SiLU(), nn.Linear(32, 7))

    def predict_velocity(self, model, latents, timesteps, condition, guidance_scale):
        return model(torch.cat([latents, timesteps[..., None]], -1))


class DropoutModulePolicy(MelodyPolicy):
    def build_model(self):
        model = super().build_model()
        model.mlp.insert(1, nn.Dropout(0.5))
        return model


class TrainModePolicy(DropoutModulePolicy):
    def predict_velocity(self, model, *arguments):
        return super().predict_velocity(model.train(), *arguments)


class UnusedLayerPolicy(MelodyPolicy):
    def build_model(self):
        model = super().build_model()
        model.unused = nn.Linear(2, 2)
        return model


class PerSeedConditionPolicy(MelodyPolicy):
    def encode_prompt(self, prompt, seeds):
        encoded = super().encode_prompt(prompt, seeds)
        rows = [encoded.condition["piano_roll"].roll(seed, -1) for seed in seeds]
        return replace(encoded, condition={"piano_roll": torch.cat(rows)})


# Maps a fault to its policy, the only check that must fail, and a part of the message.
FAULTS = {
    "time": (reverse_time(MelodyPolicy), "time and sign", "The time is reversed"),
    "sign": (reverse_sign(MelodyPolicy), "time and sign", "The sign is reversed"),
    "time_and_sign": (
        reverse_sign(reverse_time(MelodyPolicy)),
        "time and sign",
        "The time and the sign are reversed",
    ),
    "velocity_shape": (
        mutate("predict_velocity", lambda velocity: velocity.mT),
        "velocity",
        "returned [3, 7, 10] for latents of [3, 10, 7]",
    ),
    "velocity_nan": (mutate("predict_velocity", torch.log), "velocity", "NaN"),
    "velocity_in_place": (InPlacePolicy, "velocity", "in place"),
    "exception": (
        mutate_piano_roll(lambda piano_roll: piano_roll[..., :3]),
        "velocity",
        "shapes cannot be multiplied",
    ),
    "audio_shape": (
        mutate("decode_latents", lambda audio: audio[..., None]),
        "audio",
        "returned [3, 16000, 1]",
    ),
    "audio_of_one_row": (mutate("decode_latents", lambda audio: audio[:1]), "audio", "batch of 3"),
    "audio_short": (
        mutate("decode_latents", lambda audio: audio[:, ::2]),
        "audio",
        "8000 samples, but 1 s is 16000",
    ),
    "audio_short_for_second_prompt": (
        mutate("decode_latents", lambda audio: audio[:, : audio.shape[1] // 3200 * 3200]),
        "audio",
        "6400 samples, but 0.47 s is 7520",
    ),
    "audio_silent": (mutate("decode_latents", torch.zeros_like), "audio", "RMS 0"),
    "schedule_shape": (
        mutate("get_timesteps", lambda times: times.expand(10, -1)),
        "schedule",
        "returned [10, 9]",
    ),
    "schedule_reversed": (mutate("get_timesteps", lambda t: 1 - t), "schedule", "from 1 to 0"),
    "schedule_incomplete": (mutate("get_timesteps", lambda t: t[:-1]), "schedule", "0 to 0.875"),
    "latent_shape": (mutate_encoded(latent_shape=(1, 10, 7)), "encoded prompt", "two integers"),
    "condition_shape": (
        mutate_piano_roll(lambda piano_roll: piano_roll[0]),
        "encoded prompt",
        "condition['piano_roll'] has shape [10, 7]",
    ),
    "condition_pickle": (
        mutate_encoded(condition={"callback": lambda: None}),
        "encoded prompt",
        "cannot be sent",
    ),
    "mask_shape": (
        mutate_encoded(loss_mask=torch.ones(1, 10, dtype=torch.bool)),
        "encoded prompt",
        "loss_mask has shape [1, 10]",
    ),
    "mask_dtype": (mutate_encoded(loss_mask=torch.ones(10)), "encoded prompt", "torch.float32"),
    "frame_times_shape": (
        mutate_encoded(frame_times=torch.zeros(11)),
        "encoded prompt",
        "frame_times has shape [11]",
    ),
    "functional_dropout": (mutate("predict_velocity", F.dropout), "determinism", "F.dropout"),
    "train_mode": (TrainModePolicy, "determinism", "model.train()"),
    "encoder_dropout": (mutate_piano_roll(F.dropout), "determinism", "encode_prompt"),
    "batch_statistics": (
        mutate("predict_velocity", lambda velocity: velocity + 0.05 * velocity.mean(0)),
        "batch independence",
        "across the batch",
    ),
    "first_row_timestep": (
        mutate_time(lambda timesteps: timesteps[:1].expand_as(timesteps)),
        "batch independence",
        "each row's own timestep",
    ),
    "sampler_without_guidance": (UnguidedSamplerPolicy, "sampler", "self.guidance_scale"),
    "sampler_ignores_callback": (IgnoredCallbackPolicy, "sampler", "that the callback returns"),
    "sampler_shape": (
        mutate("sample_latents", lambda groups: [groups[0].mT]),
        "sampler",
        "returned [3, 7, 10]",
    ),
    "model_ignored": (OwnNetworkPolicy, "model gradient", "reaches 0 of 8"),
    "velocity_detached": (mutate("predict_velocity", torch.detach), "model gradient", "0 of 8"),
    "model_frozen": (
        mutate("build_model", lambda model: model.requires_grad_(False)),
        "model",
        "requires_grad",
    ),
    "distilled": (DistilledPolicy, "model", "step-distilled"),
    "lora_unknown": (mutate("get_lora_target_modules", lambda _: ["to_q"]), "LoRA", "'to_q'"),
    "lora_not_linear": (mutate("get_lora_target_modules", lambda _: ["mlp"]), "LoRA", "nn.Linear"),
    "lora_unused": (
        mutate("get_lora_target_modules", lambda _: ["unused"], UnusedLayerPolicy),
        "LoRA",
        "0 of 1 adapters",
    ),
}


@pytest.mark.parametrize(
    "policy_class",
    [
        MelodyPolicy,
        DropoutModulePolicy,
        PerSeedConditionPolicy,
        mutate("decode_latents", lambda audio: torch.stack([audio, audio / 2], 1)),
    ],
    ids=["example", "dropout_in_eval_mode", "condition_per_seed", "stereo"],
)
def test_valid_policy_passes_every_check(policy_class):
    results = run_checks(policy_class)
    assert get_names(results, Status.PASS) == list(results)


def test_starter_policy_passes_every_check():
    prompt = parse_prompt("A woman says: 'Open the green window.'", duration=1.5)
    results = list(check_policy(load_policy_source("builtin:starter"), [prompt]))
    assert [result for result in results if result.status is not Status.PASS] == []


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_fails_only_its_check(fault):
    policy_class, check_name, expected_message = FAULTS[fault]
    results = run_checks(policy_class)
    assert get_names(results, Status.FAIL) == [check_name]
    assert expected_message in results[check_name].message


def test_dependent_checks_are_skipped_and_name_the_root_failure():
    results = run_checks(FAULTS["velocity_shape"][0])
    assert results["sampler"].status is Status.SKIPPED
    assert results["sampler"].message == "fix `velocity` first"
    assert results["audio"].status is Status.PASS


@pytest.mark.parametrize(
    "policy_class",
    [RandomWeightsPolicy, mutate_time(lambda timesteps: timesteps / 1000)],
    ids=["random_weights", "time_scaled_down"],
)
def test_time_and_sign_is_inconclusive_without_a_distinct_noise_end(policy_class):
    results = run_checks(policy_class)
    assert get_names(results, Status.INCONCLUSIVE) == ["time and sign"]
    assert not get_names(results, Status.FAIL)


@pytest.mark.parametrize(
    ("policy_class", "check_name"),
    [
        (mutate("decode_latents", torch.detach), "decoder gradient"),
        (mutate("decode_latents", torch.sign), "decoder gradient"),
        (mutate("get_lora_target_modules", lambda _: []), "LoRA"),
        (UnusedLayerPolicy, "LoRA"),
    ],
    ids=["detached_decoder", "quantized_decoder", "no_lora_targets", "one_unused_lora_target"],
)
def test_unavailable_optional_feature_is_a_note(policy_class, check_name):
    results = run_checks(policy_class)
    assert get_names(results, Status.NOTE) == [check_name]
    assert not get_names(results, Status.FAIL)


def test_noise_response_recovers_slope_error_and_offset():
    noise, residual = sample_noise((200, 50), range(6)).chunk(2)
    response = NoiseResponse.from_samples(noise, 0.3 - noise + 0.5 * residual)
    measured = (response.slope, response.fit_error, response.offset)
    assert measured == pytest.approx((-1, 0.25, 0.3), abs=0.02)


@pytest.mark.parametrize(
    ("start", "end", "expected_index"),
    [
        ((-1, 0.02, 0.5), (-3, 20, 4), 0),  # only one end fits
        ((-1, 0.02, 0.5), (1, 0.3, 0.4), 0),  # by the fit error
        ((-1, 0, 0), (1, 0, 0.5), 1),  # by the offset
        ((-1, 0, 0), (1, 0, 0), None),  # a standard normal's flow is symmetric
        ((-1, 0.02, 0.1), (1, 0.3, 0.9), None),  # the criteria conflict
    ],
)
def test_find_noise_end_uses_fit_error_and_offset(start, end, expected_index):
    responses = NoiseResponse(*start), NoiseResponse(*end)
    expected = None if expected_index is None else responses[expected_index]
    assert find_noise_end(*responses) is expected


def test_predict_velocities_that_differs_from_predict_velocity_fails():
    results = run_checks(mutate("predict_velocities", lambda batches: [2 * x for x in batches]))
    assert get_names(results, Status.FAIL) == ["batch independence"]
    assert "predict_velocities" in results["batch independence"].message
