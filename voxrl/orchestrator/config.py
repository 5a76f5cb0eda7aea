"""The recipe schemas of `train`, `pretrain`, `evaluate` and `score`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from evaluation.rollout_log import RolloutLogSettings
from learner.algorithms.art import ARTSettings
from learner.algorithms.flow_grpo import FlowGRPOSettings
from learner.algorithms.nft import NFTSettings
from learner.algorithms.registry import BUILTIN_ALGORITHMS, AlgorithmReference, AlgorithmSpec
from learner.checkpoint import CheckpointSettings
from learner.config import LearnerSettings, OptimizerSettings
from policy.config import LoraSettings, ModelSettings, SamplerSettings
from policy.loading import PolicyReference
from policy.sft import SFTSettings
from rewards.advantage import AdvantageSettings
from rewards.config import RewardsSection, get_reward_weights
from rewards.registry import RewardSpec, is_non_differentiable
from rollout.config import RolloutSettings, RolloutWorkerSettings
from voxrl.runtime.resources import WorkerSettings
from voxrl.utils.builtin_files import resolve_prompt_path
from voxrl.utils.plugins import PluginSettings, resolve_plugin_path
from voxrl.utils.redaction import redact_settings
from voxrl.utils.settings import Settings, drop_null_entries

UserPath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
PromptFile = Annotated[Path, AfterValidator(lambda name: resolve_prompt_path(name).absolute())]


class WandbSettings(Settings):
    """Logging to Weights & Biases."""

    project: str
    entity: str | None = None


class RunRecipe(Settings):
    """The settings that `train` and `pretrain` have in common."""

    steps: PositiveInt  # training steps, each on one batch of prompts or clips
    seed: int = 0
    optimizer: OptimizerSettings = OptimizerSettings()
    lora: LoraSettings | None = None  # train only LoRA adapters, which `policy/` has merged
    learner: LearnerSettings = LearnerSettings()
    checkpoints: CheckpointSettings = CheckpointSettings()
    gpus: NonNegativeInt | None = None  # the GPUs to reserve; by default all free ones
    wait_for_resources: NonNegativeFloat = 600  # timeout in seconds for a cluster to scale up
    accept_changes: bool = False  # resume although settings that affect the weights have changed
    wandb: WandbSettings | None = None  # also log to Weights & Biases

    @model_validator(mode="after")
    def _validate_muon_without_lora(self) -> Self:
        if self.lora and self.optimizer.muon:
            raise ValueError("Muon does not train adapters: set optimizer.muon=false or lora=null")
        return self


class ScoreRecipe(Settings):
    """The recipe of `voxrl score`, and the base of those that have rewards."""

    rewards: RewardsSection  # `rewards.NAME=null` removes a reward

    @property
    def reward_weights(self) -> dict[str, float]:
        """Each reward's weight, by name."""
        return get_reward_weights(self.rewards)

    def build_reward_specs(self) -> dict[str, RewardSpec]:
        """Resolve each reward's `use`, and read its source file and its secrets."""
        return {
            name: RewardSpec.from_settings(f"rewards.{name}", settings)
            for name, settings in self.rewards.items()
        }

    def describe_rewards(self) -> dict[str, str]:
        """Return each reward's implementation and model, for reports.

        Users share reports, so URLs and other options, which may contain a secret, are omitted.
        """
        descriptions = {}
        for name, settings in self.rewards.items():
            use, model = settings.use or name, redact_settings(settings.options.get("model", ""))
            implementation = "a service" if "://" in use else Path(use).name
            descriptions[name] = f"{implementation} {model}".strip()
        return descriptions

    @model_validator(mode="after")
    def _validate_reserved_names(self) -> Self:
        for name in {"total", "reward"} & set(self.rewards):
            raise ValueError(f"rename rewards.{name}: that name is reserved for the weighted sum")
        return self


class HeldOutSettings(Settings):
    """A set of prompts that is excluded from training."""

    prompts: PromptFile | None = None  # by default, prompts are held out from the training file
    # the number of prompts; by default, the whole split, or up to 64 held-out training prompts
    count: PositiveInt | None = None


class ValidationSettings(HeldOutSettings):
    """Validation with early stopping (the `guard` section)."""

    count: PositiveInt | None = 32  # the number of validation prompts
    every: PositiveInt = 10  # steps between validation runs
    # the regression that stops a run early, in standard deviations over the prompts
    tolerance: PositiveFloat = 0.5
    log_only: bool = False  # only log the scores: never stop early, and keep the last policy


class TrainRecipe(RunRecipe, ScoreRecipe):
    """The recipe of `voxrl train`."""

    # the initial and reference policy: a policy, run or public model's directory, a storage URI, a
    # hub id, a built-in policy, or a `FlowPolicy` plugin with `use` and `options`
    policy: PolicyReference = "builtin:starter"
    prompts: PromptFile  # the training prompts: a file, or the name of a built-in one
    # the test prompts, on which the result is compared with the initial policy
    held_out: HeldOutSettings | None = HeldOutSettings()
    # validation with early stopping, which also selects the best policy
    guard: ValidationSettings | None = ValidationSettings()
    rollout: RolloutSettings = RolloutSettings()
    sampler: SamplerSettings = SamplerSettings()  # each key that is set overrides the policy's
    # `nft`, `art` or `flow_grpo`, each with its section below, or an `Algorithm` plugin
    algorithm: AlgorithmReference = "nft"
    nft: NFTSettings = NFTSettings()
    art: ARTSettings = ARTSettings()
    flow_grpo: FlowGRPOSettings = FlowGRPOSettings()
    advantage: AdvantageSettings = AdvantageSettings()
    snapshots: PositiveInt = 1  # training timesteps per group, stratified over the solver's steps
    # optimizer updates (mini-batches) per step; by default 2 for `art`, and otherwise 1
    updates_per_step: PositiveInt | None = None
    # a table of each step's clips, scores and advantages
    rollout_logs: RolloutLogSettings | None = RolloutLogSettings()
    audio_every: PositiveInt = 10  # steps between the clips that are logged to TensorBoard

    @property
    def gradient_reward_names(self) -> list[str]:
        """The rewards that train through their gradients, and not through advantages."""
        return [name for name, reward in self.rewards.items() if reward.gradients and reward.weight]

    def build_algorithm_spec(self) -> AlgorithmSpec:
        """Resolve `algorithm`, and read its source file."""
        if not isinstance(self.algorithm, str):
            settings = PluginSettings(**self.algorithm.model_dump())
            return AlgorithmSpec.from_settings("algorithm", settings)
        spec = AlgorithmSpec.from_string("algorithm", resolve_plugin_path(self.algorithm))
        if self.algorithm in BUILTIN_ALGORITHMS:
            return replace(spec, options=getattr(self, self.algorithm).model_dump())
        return spec

    @model_validator(mode="after")
    def _validate_gradient_rewards(self) -> Self:
        for name in self.gradient_reward_names:
            if is_non_differentiable(use := self.rewards[name].use or name):
                raise ValueError(f"{use} has no gradients. Set rewards.{name}.gradients=false.")
            if self.advantage.normalise_each:
                raise ValueError(f"advantage.normalise_each needs rewards.{name}.gradients=false")
        return self

    @model_validator(mode="after")
    def _validate_nonzero_weight(self) -> Self:
        if not any(self.reward_weights.values()):
            raise ValueError(
                "no reward has a weight other than 0. Add one with "
                "rewards.NAME.use=FILE.py:FUNCTION, or set rewards.NAME.weight"
            )
        return self


class EvaluateRecipe(ScoreRecipe):
    """The recipe of `voxrl evaluate`."""

    count: PositiveInt | None = None  # evaluate only this many prompts, from the start of the file
    seed: int = 0  # the noise seed, which is the same for the candidate and the baseline
    sampler: SamplerSettings = SamplerSettings()  # each key that is set overrides the policy's
    # each key that is set overrides the baseline policy's (`--against`)
    against_sampler: SamplerSettings = SamplerSettings()
    timed_prompts: NonNegativeInt = 8  # prompts on which streaming latency is measured
    rollout: RolloutWorkerSettings = RolloutWorkerSettings(prompts_per_batch=8)
    # computes each clip's embedding, for the Frechet distance
    embedder: PluginSettings = PluginSettings(use="evaluation.listeners:clap_embeddings")
    # computes each clip's class probabilities, for the KL divergence and the Inception Score
    tagger: PluginSettings = PluginSettings(use="evaluation.listeners:clap_tags")
    # the workers of the feature extractors `embedder` and `tagger`; by default, one
    listener: WorkerSettings = WorkerSettings()
    gpus: NonNegativeInt | None = None  # the GPUs to reserve; by default all free ones
    wait_for_resources: NonNegativeFloat = 600  # timeout in seconds for a cluster to scale up


class WeightedCorpusSettings(Settings):
    """One corpus of a pretraining mixture."""

    path: UserPath  # the output directory of `corpus encode`
    weight: PositiveFloat = 1  # its sampling weight, relative to the other corpora


class PretrainRecipe(RunRecipe):
    """The recipe of `voxrl pretrain`."""

    # `corpora.NAME=null` removes a corpus
    corpora: Annotated[
        dict[str, WeightedCorpusSettings], Field(min_length=1), BeforeValidator(drop_null_entries)
    ]
    # a policy to fine-tune. It determines `model.backbone` and `model.text.encoder`
    policy: str | None = None
    model: ModelSettings = ModelSettings()
    sft: SFTSettings = SFTSettings()
    batch_size: PositiveInt = 32  # clips per step, over all learners
    micro_batch_size: PositiveInt = 16  # clips per forward pass, bucketed by duration
    # steps between evaluations of `validation_loss`, on the EMA weights and with fixed noise
    validate_every: PositiveInt = 500
    validation_clips: PositiveInt = 256  # the maximum number of validation clips per corpus
