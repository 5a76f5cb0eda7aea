"""The reward worker, which calls one reward and validates its output."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from clips import Clip, Prompt
from rewards.base import ContractError, RewardError, Score, validate_scores
from rewards.registry import RewardSpec
from rewards.remote import ServiceUnavailableError
from voxrl.utils.errors import VoxrlError, format_exception, is_gpu_memory_error


class RewardWorker:
    """Runs one reward. A failure raises a RewardError that names the reward and the prompt."""

    def __init__(self, spec: RewardSpec) -> None:
        self.key = spec.key
        self.name = spec.name
        self.is_builtin = spec.is_builtin
        self.memory_hint = (
            f"Lower {spec.key}.batch_seconds or rollout.group_size, or give it a GPU of its own "
            f"with {spec.key}.gpus=1."
        )
        self.reward = spec.load()
        self.enhancer = spec.enhancer.load() if spec.enhancer else None

    def compute_scores(self, clips: Sequence[Clip], exact: bool = True) -> list[Score | None]:
        """Score `clips`. If `exact` is false, use the reward's `quick` method if it has one."""
        reward = self.reward if exact else getattr(self.reward, "quick", self.reward)
        with self._wrap_errors(clips):
            # Copy the audio, because Ray's arrays are read-only and shared with the other rewards.
            inputs = [replace(clip, audio=clip.audio.copy()) for clip in clips]
            if self.enhancer:
                inputs = [
                    replace(clip, audio=np.asarray(audio, np.float32))
                    for clip, audio in zip(inputs, self.enhancer(inputs), strict=True)
                ]
            return validate_scores(reward(inputs), clips)

    def compute_scores_and_gradients(
        self, clips: Sequence[Clip]
    ) -> tuple[list[Score | None], list[np.ndarray]]:
        """Return the score of each clip, and its [samples] gradient."""
        # This module imports PyTorch, which a reward without gradients may not need.
        from rewards.gradients import compute_scores_and_gradients

        if not all(hasattr(self.reward, name) for name in ("differentiable", "sample_rate")):
            raise VoxrlError(
                f"the reward {self.name!r} has no gradients. Add `differentiable` and "
                f"`sample_rate` to its class, or set {self.key}.gradients=false."
            )
        with self._wrap_errors(clips):
            results = compute_scores_and_gradients(self.reward, clips, self.is_builtin)
            scores, gradients = zip(*results, strict=True)
            return validate_scores(scores, clips), list(gradients)

    def score_groups(self, exact: bool, *groups: Sequence[Clip]) -> list[list[Score | None]]:
        """Return `compute_scores` of each group, from one call of the reward."""
        clips = [clip for group in groups for clip in group]
        return _split_by_group(self.compute_scores(clips, exact), groups)

    def differentiate_groups(
        self, *groups: Sequence[Clip]
    ) -> list[tuple[list[Score | None], np.ndarray]]:
        """Return the scores of each group, and their gradients as [clips, samples]."""
        clips = [clip for group in groups for clip in group]
        scores, gradients = self.compute_scores_and_gradients(clips)
        stacked_gradients = map(np.stack, _split_by_group(gradients, groups))
        return list(zip(_split_by_group(scores, groups), stacked_gradients, strict=True))

    def is_applicable(self, clips: Sequence[Clip], prompts: Sequence[Prompt]) -> bool:
        """Return whether the reward scores the audio of `clips` under any of `prompts`."""
        groups = ([replace(clip, prompt=prompt) for clip in clips] for prompt in prompts)
        try:
            return any(self.compute_scores(group, exact=False)[0] for group in groups)
        except RewardError:  # an inapplicable reward would have returned None
            return True

    def describe_precision(self, exact: bool, gradients: bool) -> str:
        """Return the precision of a built-in reward on this device, or a custom reward's method.

        The result describes `compute_scores_and_gradients` if `gradients` is true, and otherwise
        `compute_scores(clips, exact)`.
        """
        if self.is_builtin:
            get_precision = getattr(self.reward, "get_precision", None)
            is_low_precision = gradients or not exact
            return get_precision(is_low_precision) if get_precision else "fp32"
        if gradients:
            return "custom differentiable method"
        if not exact and hasattr(self.reward, "quick"):
            return "custom quick method"
        return "custom code"

    @contextmanager
    def _wrap_errors(self, clips: Sequence[Clip]) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt, ServiceUnavailableError:
            raise
        except ContractError as error:
            raise self._create_error(clips, str(error)) from error
        except BaseException as error:  # includes SystemExit and asyncio.CancelledError
            if is_gpu_memory_error(error):  # dropping these groups would exclude the long prompts
                raise
            raise self._create_error(clips, format_exception(error)) from error

    def _create_error(self, clips: Sequence[Clip], reason: str) -> RewardError:
        return RewardError.from_prompts(self.name, [clip.prompt.id for clip in clips], reason)


def _split_by_group[Item](items: list[Item], groups: Sequence[Sequence[Clip]]) -> list[list[Item]]:
    boundaries = itertools.accumulate(map(len, groups), initial=0)
    return [items[start:stop] for start, stop in itertools.pairwise(boundaries)]


def create_probe_clips(prompt: Prompt, sample_rate: int = 24_000) -> list[Clip]:
    """Return two 1 s clips of low-amplitude noise, for testing a reward before training."""
    noise = np.random.default_rng(0).normal(0, 0.02, (2, sample_rate)).astype(np.float32)
    return [Clip(audio, sample_rate, prompt) for audio in noise]
