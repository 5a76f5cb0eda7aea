"""Checks that a `FlowPolicy` meets the contract in policy/base.py, for `voxrl check-policy`."""

import pickle
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from clips import Prompt
from clips.captions import parse_prompt
from policy.base import EncodedPrompt, FlowPolicy, VelocityInputs
from policy.config import LoraSettings
from policy.flow_direction import NoiseResponse, find_noise_end
from policy.solver import sample_noise, solve_euler
from policy.source import PolicySource
from voxrl.utils.errors import VoxrlError

_SEEDS = (0, 1, 2)
_ROW_TIMES = (0.2, 0.5, 0.8)  # one for each seed
_MAX_PROMPT_COUNT = 4
_MAX_AUDIO_CHANNELS = 8
_SCHEDULE_TOLERANCE = 0.01
_TIME_MARGIN = 1e-3  # from 0 and 1, where a velocity that is derived from x0 can be singular
# Relative errors that rounding can explain, in fp32 on a CPU and under bf16 autocast on a GPU.
_FP32_TOLERANCE, _BF16_TOLERANCE = 1e-3, 0.1
_REPEAT_TOLERANCE = 1e-5
# The first duration is not a whole number of frames, and None is the policy's default.
DEFAULT_PROMPTS = tuple(
    parse_prompt("A woman says: 'Open the green window.'", duration=duration)
    for duration in (2.37, None)
)


class Status(StrEnum):
    """The outcome of a check. Only `FAIL` is a violation of the contract."""

    PASS = "pass"
    FAIL = "FAIL"
    NOTE = "note"  # an optional feature is unavailable
    INCONCLUSIVE = "inconclusive"
    SKIPPED = "skipped"  # a check that it depends on failed


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check, with the measured values and, unless it passed, the fix."""

    name: str
    status: Status
    message: str


type _Outcome = tuple[Status, str]


def check_policy(source: PolicySource, prompts: Sequence[Prompt]) -> Iterator[CheckResult]:
    """Run each check in this process, and yield its result.

    The network runs on the first prompt. Shapes are also checked for a few other durations.
    """
    checker = _Checker(source, prompts)
    # Each entry is a name, a check, and the checks that must not have failed.
    checks: list[tuple[str, Callable[[], _Outcome], tuple[str, ...]]] = [
        ("model", checker.check_model, ()),
        ("encoded prompt", checker.check_encoded_prompts, ()),
        ("schedule", checker.check_schedules, ("encoded prompt",)),
        ("velocity", checker.check_velocity, ("model", "encoded prompt")),
        ("determinism", checker.check_determinism, ("velocity",)),
        ("batch independence", checker.check_batch_independence, ("determinism",)),
        ("sampler", checker.check_sampler, ("schedule", "determinism")),
        ("time and sign", checker.check_time_and_sign, ("schedule", "determinism")),
        ("model gradient", checker.check_model_gradient, ("velocity",)),
        ("LoRA", checker.check_lora, ("model gradient",)),
        ("audio", checker.check_audio, ("encoded prompt",)),
        ("decoder gradient", checker.check_decoder_gradient, ("audio",)),
    ]
    root_failures: dict[str, str] = {}  # for each failed or skipped check, the one that failed
    for name, check, dependencies in checks:
        if causes := [root_failures[other] for other in dependencies if other in root_failures]:
            root_failures[name] = causes[0]
            yield CheckResult(name, Status.SKIPPED, f"fix `{causes[0]}` first")
            continue
        try:
            status, message = check()
        except Exception as error:
            status, message = Status.FAIL, _describe_error(error, checker.policy)
        if status is Status.FAIL:
            root_failures[name] = name
        yield CheckResult(name, status, message)


class _Checker:
    """Each `check_` method returns its outcome, or raises for a violation of the contract."""

    def __init__(self, source: PolicySource, prompts: Sequence[Prompt]) -> None:
        self.source, self.policy, self.all_prompts = source, source.create_policy(), prompts
        self.device = self.policy.device
        self.tolerance = _BF16_TOLERANCE if self.device.type == "cuda" else _FP32_TOLERANCE

    @cached_property
    def prompts(self) -> list[Prompt]:
        """The first prompt, and the first ones of other durations."""
        by_duration: dict[float, Prompt] = {}
        for prompt in self.all_prompts:
            by_duration.setdefault(self.policy.resolve_duration(prompt), prompt)
        return list(by_duration.values())[:_MAX_PROMPT_COUNT]

    @cached_property
    def model(self) -> nn.Module:
        """The network as a learner holds it."""
        return self.source.build_model().to(self.device).eval()

    @cached_property
    def encoded_prompts(self) -> list[EncodedPrompt]:
        with torch.no_grad():
            return [self.policy.encode_prompt(prompt, _SEEDS) for prompt in self.prompts]

    @cached_property
    def encoded(self) -> EncodedPrompt:
        """The first prompt, as a learner receives it."""
        return self.encoded_prompts[0].move_to_cpu()

    @cached_property
    def noise(self) -> Tensor:
        """[seeds, frames, channels]."""
        return sample_noise(self.encoded.latent_shape, _SEEDS).to(self.device)

    @cached_property
    def euler_latents(self) -> Tensor:
        """The [seeds, frames, channels] result of Euler's method on `predict_velocity`."""
        condition = self.encoded.expand_condition(len(_SEEDS), self.device)

        def get_velocity(latents: Tensor, timesteps: Tensor) -> Tensor:
            scale = self.policy.guidance_scale
            return self.policy.compute_velocity(self.model, latents, timesteps, condition, scale)

        with torch.no_grad():
            return solve_euler(get_velocity, self.noise, self.policy.get_schedule(self.encoded))

    def check_model(self) -> _Outcome:
        self.policy.validate_for_training()
        count = sum(weight.numel() for weight in self.model.parameters() if weight.requires_grad)
        if not count:
            raise VoxrlError("no parameter has requires_grad=True. Unfreeze some in build_model.")
        return Status.PASS, f"{count:,} trainable parameters"

    def check_encoded_prompts(self) -> _Outcome:
        for encoded in self.encoded_prompts:
            _validate_encoded_prompt(encoded)
        shapes = (
            f"{list(encoded.latent_shape)} for {encoded.duration:g} s"
            for encoded in self.encoded_prompts
        )
        return Status.PASS, f"latents of {', '.join(shapes)}"

    def check_schedules(self) -> _Outcome:
        for encoded in self.encoded_prompts:
            _validate_schedule(self.policy, encoded)
        step_count = len(self.policy.get_schedule(self.encoded)) - 1
        return Status.PASS, f"rises from 0 to 1 in {step_count} steps"

    @torch.no_grad()
    def check_velocity(self) -> _Outcome:
        for scale in dict.fromkeys([1, self.policy.guidance_scale]):
            latents = self.noise.clone()
            velocity = self._predict(self.model, latents, guidance_scale=scale)
            if velocity.shape != latents.shape:
                raise VoxrlError(
                    f"predict_velocity returned {list(velocity.shape)} for latents of "
                    f"{list(latents.shape)} at guidance_scale={scale:g}. Return the shape of the "
                    "latents, [batch, frames, channels]."
                )
            if not velocity.isfinite().all():
                raise VoxrlError(
                    f"predict_velocity returned NaN or infinity at guidance_scale={scale:g}. Check "
                    "the weights, the attention masks and the scale of the timesteps."
                )
            if not torch.equal(latents, self.noise):
                raise VoxrlError("predict_velocity modified `latents` in place. Clone them first.")
        return Status.PASS, f"shape {list(velocity.shape)}, RMS {_compute_rms(velocity):.2f}"

    @torch.no_grad()
    def check_determinism(self) -> _Outcome:
        expected = self._predict(self.model, self.noise)
        error = _compute_relative_error(self._predict(self.model, self.noise), expected)
        if not error <= _REPEAT_TOLERANCE:
            raise VoxrlError(
                f"two identical calls of predict_velocity differ by {error:.1e}. Remove the "
                "randomness: pass training=self.training to F.dropout, set attention's dropout_p "
                "to 0, disable condition dropout, and do not call model.train()."
            )
        self.policy.clear_caches()
        encoded = self.policy.encode_prompt(self.prompts[0], _SEEDS)
        encoder_error = _compute_relative_error(
            self._predict(self.model, self.noise, encoded=encoded), expected
        )
        if not encoder_error <= _REPEAT_TOLERANCE:
            raise VoxrlError(
                f"the velocities for two identical calls of encode_prompt differ by "
                f"{encoder_error:.1e}. Call eval() on the encoders, and derive any randomness from "
                "`seeds`."
            )
        return Status.PASS, f"repeated calls differ by {max(error, encoder_error):.1e}"

    @torch.no_grad()
    def check_batch_independence(self) -> _Outcome:
        rows = [
            self._predict(self.model, self.noise[[index]], [t], self.encoded.select_sample(index))
            for index, t in enumerate(_ROW_TIMES)
        ]
        error = _compute_relative_error(self._predict(self.model, self.noise), torch.cat(rows))
        is_overridden = type(self.policy).predict_velocities is not FlowPolicy.predict_velocities
        if is_overridden and (merge_error := self._measure_merge_error()) > error:
            return self._compare_with_tolerance(
                "predict_velocities and predict_velocity",
                merge_error,
                "Mask the padding, and give each batch its own timesteps and condition.",
            )
        return self._compare_with_tolerance(
            "a batch and its rows alone",
            error,
            "Use each row's own timestep and condition, and do not normalize or attend across the "
            "batch dimension (check batch_first).",
        )

    @torch.no_grad()
    def check_sampler(self) -> _Outcome:
        model = self.source.build_model()
        self.policy.prepare_rollout_model(model, None)
        (latents,) = self.policy.sample_latents(model, self.encoded_prompts[:1], [_SEEDS])
        if latents.shape != self.noise.shape:
            raise VoxrlError(
                f"sample_latents returned {list(latents.shape)} for a prompt. Return [seeds, "
                f"frames, channels], which is {list(self.noise.shape)}."
            )
        if not self.euler_latents.isfinite().all():
            raise VoxrlError(
                "Euler's method gives NaN or infinity. Make predict_velocity finite at every time "
                "of the schedule before the last, including t = 0."
            )
        (noise,) = self.policy.sample_with_callbacks(
            model, self.encoded_prompts[:1], [_SEEDS], [lambda step, latents, next_latents: latents]
        )
        if not torch.allclose(noise.to(self.noise), self.noise, atol=1e-2, rtol=1e-2):
            raise VoxrlError(
                "sample_with_callbacks does not return the initial noise when the callback undoes "
                "every step. Continue from the latents that the callback returns."
            )
        return self._compare_with_tolerance(
            "sample_latents and Euler's method on predict_velocity",
            _compute_relative_error(latents.to(self.device), self.euler_latents),
            "Start from policy.solver.sample_noise, follow get_timesteps, apply "
            "self.guidance_scale, and disable any approximation.",
        )

    @torch.no_grad()
    def check_time_and_sign(self) -> _Outcome:
        frames = _get_loss_mask(self.encoded).to(self.device)

        def predict(latents: Tensor, t: float, encoded: EncodedPrompt) -> Tensor:
            return self._predict(self.model, latents, [t] * len(latents), encoded)[:, frames]

        shared = self.encoded.select_sample(0)  # so that the rows differ only in their noise
        start, end = (
            NoiseResponse.from_samples(self.noise[:, frames], predict(self.noise, t, shared))
            for t in (_TIME_MARGIN, 1 - _TIME_MARGIN)
        )
        measured = (
            f"slope in the noise {start.slope:+.2f} at t = 0 and {end.slope:+.2f} at t = 1, offset "
            f"{start.offset:.2f} and {end.offset:.2f}"
        )
        if (noise_end := find_noise_end(start, end)) is None:
            return Status.INCONCLUSIVE, (
                f"{measured}. Neither end is clearly the noise end, as with random weights. If the "
                "weights are trained, check that they load, and the scale of the timesteps."
            )
        match noise_end is end, noise_end.slope > 0:
            case True, True:
                fix = "The time and the sign are reversed. Pass 1 - t, and negate the output."
            case True, False:
                fix = "The time is reversed: t = 0 must be noise. Pass 1 - t to the network."
            case False, True:
                fix = "The sign is reversed: the velocity must be data - noise. Negate the output."
            case _:
                samples = self.euler_latents
                velocity = predict(samples, 1 - _TIME_MARGIN, self.encoded)
                cosine = torch.cosine_similarity(
                    velocity.flatten(), samples[:, frames].flatten(), 0
                )
                measured += f", cosine with the samples {cosine:+.2f} at t = 1"
                if cosine > 0:
                    return Status.PASS, measured
                return Status.INCONCLUSIVE, (
                    f"{measured}. That cosine should be positive. Check the scale of the timesteps."
                )
        raise VoxrlError(f"{measured}. {fix}")

    def check_model_gradient(self) -> _Outcome:
        parameters = _get_trainable_parameters(self.model)
        reached_count = len(parameters) - len(self._find_unused_parameters(self.model, parameters))
        measured = f"reaches {reached_count} of {len(parameters)} trainable tensors"
        if not reached_count:
            raise VoxrlError(
                f"{measured}. In predict_velocity, call the `model` argument and not a network of "
                "the policy's own, without torch.no_grad() or detach()."
            )
        return Status.PASS, measured

    def check_lora(self) -> _Outcome:
        model = self.source.build_model()
        if not self.policy.get_lora_target_modules(model):
            return Status.NOTE, "get_lora_target_modules returned no layer, so set lora=null."
        self.policy.add_lora_adapters(model, LoraSettings(rank=2))
        parameters = _get_trainable_parameters(model.to(self.device).eval())
        # lora_A has a zero gradient for as long as lora_B is zero.
        adapters = {name: weight for name, weight in parameters.items() if ".lora_B." in name}
        unused = self._find_unused_parameters(model, adapters)
        measured = f"the gradient reaches {len(adapters) - len(unused)} of {len(adapters)} adapters"
        if not unused:
            return Status.PASS, measured
        return Status.FAIL if len(unused) == len(adapters) else Status.NOTE, (
            f"{measured}, and not that of {unused[0].partition('.lora_B.')[0]}. In "
            "get_lora_target_modules, return only layers whose forward affects the velocity."
        )

    @torch.no_grad()
    def check_audio(self) -> _Outcome:
        sample_rate = getattr(self.policy, "sample_rate", None)
        if not (isinstance(sample_rate, int) and sample_rate > 0):
            raise VoxrlError(f"sample_rate is {sample_rate!r}. Set it to an integer, in Hz.")
        shapes = []
        for encoded in self.encoded_prompts:
            latents = sample_noise(encoded.latent_shape, _SEEDS).to(self.device)
            condition = encoded.expand_condition(len(latents), self.device)
            audio = self.policy.decode_latents(latents, condition)
            _validate_audio(audio, self.policy.count_samples(encoded.duration), encoded.duration)
            shapes.append(f"{list(audio.shape)} for {encoded.duration:g} s")
        return Status.PASS, f"shape {', '.join(shapes)}, at {sample_rate} Hz"

    def check_decoder_gradient(self) -> _Outcome:
        consequence = "Rewards need gradients=false, unless you make decode_latents differentiable."
        sample_count = self.policy.count_samples(self.encoded.duration)
        audio_gradient = sample_noise((sample_count, 1), [0]).flatten()
        try:
            gradient = self.policy.compute_vjp(
                self.noise[0].cpu(), self.encoded.select_sample(0), audio_gradient
            )
        except Exception as error:
            return Status.NOTE, f"{_describe_error(error, self.policy)}. {consequence}"
        measured = f"RMS {_compute_rms(gradient):.2g}"
        if gradient.isfinite().all() and gradient.any():
            return Status.PASS, measured
        return Status.NOTE, f"{measured}. {consequence}"

    def _predict(
        self,
        model: nn.Module,
        latents: Tensor,
        times: Sequence[float] = _ROW_TIMES,
        encoded: EncodedPrompt | None = None,
        guidance_scale: float = 1,
    ) -> Tensor:
        """Return the velocity at [batch, frames, channels] `latents`, with a time for each row."""
        timesteps = torch.tensor(times, device=self.device)[:, None].expand(latents.shape[:2])
        condition = (encoded or self.encoded).expand_condition(len(latents), self.device)
        return self.policy.compute_velocity(model, latents, timesteps, condition, guidance_scale)

    @torch.enable_grad()
    def _find_unused_parameters(self, model: nn.Module, parameters: dict[str, Tensor]) -> list[str]:
        """Return the names of the `parameters` that are not in the velocity's autograd graph."""
        velocity = self._predict(model, self.noise[:1], [0.5], self.encoded.select_sample(0))
        if not velocity.requires_grad:
            return list(parameters)
        gradients = torch.autograd.grad(velocity, parameters, self.noise[1:2], allow_unused=True)
        return [name for name, gradient in gradients.items() if gradient is None]

    def _measure_merge_error(self) -> float:
        """Compare `predict_velocities` on all prompts with the default, which runs each alone."""
        batches = []
        for encoded in self.encoded_prompts:
            latents = sample_noise(encoded.latent_shape, _SEEDS).to(self.device)
            timesteps = latents.new_tensor(_ROW_TIMES)[:, None].expand(latents.shape[:2])
            condition = encoded.expand_condition(len(latents), self.device)
            batches.append(VelocityInputs(latents, timesteps, condition))
        actual = self.policy.predict_velocities(self.model, batches, 1)
        expected = FlowPolicy.predict_velocities(self.policy, self.model, batches, 1)
        return max(map(_compute_relative_error, actual, expected, strict=True))

    def _compare_with_tolerance(self, subject: str, error: float, fix: str) -> _Outcome:
        measured = f"{subject} differ by {error:.1e}"
        if error <= self.tolerance:
            return Status.PASS, measured
        return Status.FAIL, f"{measured} (limit: {self.tolerance:g}). {fix}"


def _validate_encoded_prompt(encoded: EncodedPrompt) -> None:
    if not (isinstance(encoded, EncodedPrompt) and isinstance(encoded.condition, dict)):
        raise VoxrlError("encode_prompt must return an EncodedPrompt whose condition is a dict.")
    shape = encoded.latent_shape
    if len(shape) != 2 or not all(isinstance(size, int) and size > 0 for size in shape):
        raise VoxrlError(f"latent_shape is {shape}. Set it to two integers, (frames, channels).")
    for name, value in encoded.condition.items():
        if isinstance(value, Tensor) and value.shape[:1] not in ((1,), (len(_SEEDS),)):
            raise VoxrlError(
                f"condition[{name!r}] has shape {list(value.shape)}. Add a first dimension of size "
                f"1, or of the number of seeds ({len(_SEEDS)})."
            )
    for name in ("loss_mask", "frame_times"):
        if (value := getattr(encoded, name)) is not None and value.shape != (shape[0],):
            raise VoxrlError(
                f"{name} has shape {list(value.shape)}. Make it [frames], which is [{shape[0]}]."
            )
    if (mask := _get_loss_mask(encoded)).dtype != torch.bool or not mask.any():
        raise VoxrlError(
            f"loss_mask has dtype {mask.dtype} and {int(mask.count_nonzero())} nonzero frames. "
            "Make it torch.bool, and true for the frames to train."
        )
    try:
        pickle.dumps(encoded.move_to_cpu())
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise VoxrlError(
            f"the condition cannot be sent to a learner: {error}. Use tensors and plain values."
        ) from error


def _validate_schedule(policy: FlowPolicy, encoded: EncodedPrompt) -> None:
    timesteps, frame_count = policy.get_timesteps(encoded), encoded.latent_shape[0]
    has_valid_columns = timesteps.ndim > 0 and timesteps.shape[1:] in ((), (1,), (frame_count,))
    if not has_valid_columns or len(timesteps) < 2 or not timesteps.is_cpu:
        raise VoxrlError(
            f"get_timesteps returned {list(timesteps.shape)} on {timesteps.device}. Return [steps "
            f"+ 1] or [steps + 1, {frame_count}] on the CPU."
        )
    schedule = policy.get_schedule(encoded)[:, _get_loss_mask(encoded)]
    deviation = torch.cat([schedule[0], 1 - schedule[-1]]).abs().max()
    decrease_count = int((schedule.diff(dim=0) < 0).any(1).sum())
    if decrease_count or not deviation <= _SCHEDULE_TOLERANCE:
        raise VoxrlError(
            f"get_timesteps runs from {schedule[0].max():g} to {schedule[-1].min():g}, and "
            f"decreases in {decrease_count} steps. It must rise from 0 (noise) to 1 (data), and "
            "include both."
        )


def _validate_audio(audio: Tensor, sample_count: int, duration: float) -> None:
    is_multichannel = audio.ndim == 3 and audio.shape[1] <= _MAX_AUDIO_CHANNELS
    if not (audio.ndim == 2 or is_multichannel) or len(audio) != len(_SEEDS):
        raise VoxrlError(
            f"decode_latents returned {list(audio.shape)} for a batch of {len(_SEEDS)}. Return "
            "[batch, samples] or [batch, audio channels, samples]."
        )
    if audio.shape[-1] < sample_count:
        raise VoxrlError(
            f"decode_latents returned {audio.shape[-1]} samples, but {duration:g} s is "
            f"{sample_count}. Check sample_rate, and round the frame count up in encode_prompt."
        )
    if not (audio.is_floating_point() and audio.isfinite().all() and audio.any()):
        raise VoxrlError(
            f"decode_latents returned {audio.dtype} with RMS {_compute_rms(audio):.2g}. Return "
            "finite, nonzero floating-point audio, with a full scale of 1."
        )


def _get_loss_mask(encoded: EncodedPrompt) -> Tensor:
    if encoded.loss_mask is None:
        return torch.ones(encoded.latent_shape[0], dtype=torch.bool)
    return encoded.loss_mask.cpu()


def _get_trainable_parameters(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def _compute_rms(values: Tensor) -> float:
    return float(values.float().square().mean().sqrt())


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    return _compute_rms(actual - expected) / max(_compute_rms(expected), 1e-12)


def _describe_error(error: Exception, policy: FlowPolicy) -> str:
    """Return one line, with the innermost location in the policy's module if there is one."""
    if isinstance(error, VoxrlError):
        return " ".join(str(error).split())
    location = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__") == type(policy).__module__:
            code = frame.f_code
            location = f"{Path(code.co_filename).name}, line {line}, in {code.co_name}: "
    return location + " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
