"""Reward settings, the names of built-in and installed rewards, and the reward loader."""

import importlib.metadata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self, override

from pydantic import NonNegativeInt, model_validator

from clips import Prompt
from rewards.remote import RemoteReward
from voxrl.utils.object_reference import PluginReference
from voxrl.utils.plugins import ConnectionOptions, PluginSettings, PluginSpec, is_url
from voxrl.utils.redaction import register_secret

ENTRY_POINT_GROUP = "voxrl.rewards"
BUILTIN_REWARDS = {
    "semantic": "rewards.semantic:ClapReward",
    "pe_av": "rewards.semantic:PeAvReward",
    "linguistic": "rewards.linguistic:WerReward",
    "likelihood": "rewards.likelihood:AsrLikelihoodReward",
    "aesthetic": "rewards.aesthetic:AestheticReward",
    "temporal": "rewards.temporal:SileroIoUReward",
    "emotion": "rewards.emotion:EmotionReward",
    "pe_a_frame": "rewards.temporal:PeAFrameIoUReward",
    "speaker_similarity": "rewards.speaker_similarity:SpeakerSimilarityReward",
}
# This is the weight in the VoxAudio paper. Audiobox scores range from 1 to 10. With a weight above
# 0.01 they dominate the other rewards, and a clip without its background sound scores higher.
DEFAULT_WEIGHTS = {"aesthetic": 0.005}
_DIFFERENTIABLE_REWARDS = {"semantic", "likelihood", "aesthetic"}
WHISPER_REWARDS = {"linguistic", "likelihood"}


class RewardSettings(PluginSettings):
    """The settings section of one reward."""

    # weight in the total reward; 0 makes it evaluation-only (validation and test clips). The
    # default for `aesthetic` is 0.005
    weight: float = 1.0
    optional: bool = False  # train even if it applies to no prompt, provided another reward does
    gradients: bool = False  # train with reward gradients instead of group-relative advantages
    exact: bool = False  # train with full-precision inference instead of the `quick` method
    retries: NonNegativeInt = 3  # retries of a failed call before the group is dropped
    # a function or class, in the format of `use`, that preprocesses the audio before scoring
    enhancer: PluginReference | None = None
    # load the prompts' reference recordings for this custom reward or service
    uses_reference: bool = False

    @model_validator(mode="after")
    def _validate_gradient_options(self) -> Self:
        if self.gradients and (self.exact or self.enhancer):
            raise ValueError("`exact` and `enhancer` need `gradients` to be false")
        return self


@dataclass(frozen=True)
class RewardSpec(PluginSpec):
    """A plugin that takes clips. It may be a registered reward or an HTTP service."""

    supports_urls: ClassVar[bool] = True

    connection: ConnectionOptions = field(default_factory=ConnectionOptions)
    enhancer: RewardSpec | None = None
    uses_reference: bool = False  # whether the reward reads `Prompt.reference`

    @property
    def name(self) -> str:
        """NAME if `key` is `rewards.NAME`, and otherwise `key`."""
        return self.key.removeprefix("rewards.")

    @property
    def is_builtin(self) -> bool:
        """Whether the reward is one of `BUILTIN_REWARDS`."""
        return self.target in BUILTIN_REWARDS.values()

    @property
    def can_use_gpu(self) -> bool:
        """False for a service and for Silero VAD, which runs on ONNX Runtime's CPU provider."""
        if self.enhancer and self.enhancer.can_use_gpu:
            return True
        return not (is_url(self.target) or self.target == BUILTIN_REWARDS["temporal"])

    @classmethod
    @override
    def from_settings(cls, key: str, settings: PluginSettings) -> Self:
        """Resolve the settings section `key`, such as `rewards.NAME` or `filter`."""
        use = settings.use or key.removeprefix("rewards.")  # a reward name may contain dots
        enhancer = getattr(settings, "enhancer", None)
        spec = super().from_settings(key, settings.model_copy(update={"use": use}))
        return replace(
            spec,
            uses_reference=getattr(settings, "uses_reference", False)
            or spec.target == BUILTIN_REWARDS["speaker_similarity"],
            enhancer=cls.from_string(f"{key}.enhancer", enhancer) if enhancer else None,
            connection=ConnectionOptions.from_settings(key, settings),
        )

    @classmethod
    @override
    def get_registry(cls) -> Mapping[str, str]:
        """Return the installed entry points and the built-in rewards, which take precedence."""
        entry_points = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
        return {point.name: point.value for point in entry_points} | BUILTIN_REWARDS

    @override
    def _instantiate(self) -> Any:
        if not is_url(self.target):
            return super()._instantiate()
        for header_value in self.connection.headers.values():
            register_secret(header_value)
        return RemoteReward(self.name, self.target, self.options, self.connection)


def check_languages(specs: Iterable[RewardSpec], prompts: Iterable[Prompt]) -> None:
    """Raise an error if a reward uses Whisper and Whisper does not support a prompt's language."""
    whisper_targets = {BUILTIN_REWARDS[name] for name in WHISPER_REWARDS}
    if any(spec.target in whisper_targets for spec in specs):
        from voxrl.models.whisper_languages import check_prompt_languages  # imports whisper

        check_prompt_languages(prompts)


def is_non_differentiable(use: str) -> bool:
    """Return whether `use` is a service or a built-in reward that is not differentiable.

    The reward is not imported, so the result is False for any other plugin.
    """
    return is_url(use) or use in BUILTIN_REWARDS.keys() - _DIFFERENTIABLE_REWARDS
