"""Loading and saving the directory of a CausalDiT policy.

It contains config.json, and model.safetensors with the backbone weights and the codec reduction.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import psutil
import torch

from policy.causal_dit.model import CausalDiT
from policy.causal_dit.policy import POSTERIOR_PREFIX, CausalDiTPolicy, build_backbone
from policy.causal_dit.text_encoder import get_feature_dim
from policy.checkpoint_files import CheckpointPolicy, find_checkpoint_policy
from policy.config import (
    CodecSettings,
    LoraSettings,
    ModelSettings,
    PolicyConfig,
    RealizationSettings,
    SamplerSettings,
)
from policy.lora import merge_weights
from policy.tensor_files import TensorFile, write_tensor_file
from policy.weights import NumpyStateDict, compute_checksum, load_arrays, to_numpy_views
from voxrl.models.loading import resolve_model_directory
from voxrl.utils.builtin_files import CONFIGS_DIRECTORY
from voxrl.utils.errors import VoxrlError
from voxrl.utils.storage import Storage
from voxrl.utils.versioned_json import read_versioned_json

# A directory with any of these entries takes precedence over a built-in policy of the same name.
_POLICY_ENTRIES = ("config.json", "model.safetensors", "policy", "checkpoints")


@dataclass(frozen=True)
class StoredPolicy:
    """The `PolicySource` of a CausalDiT. It holds the weights, so workers need no shared disk."""

    config: PolicyConfig
    state_dict: NumpyStateDict
    reduction: NumpyStateDict

    @property
    def sampler(self) -> SamplerSettings:
        """The sampler settings."""
        return self.config.sampler

    @staticmethod
    def from_settings(
        settings: ModelSettings, codec: CodecSettings, reduction: NumpyStateDict, seed: int
    ) -> StoredPolicy:
        """Create a policy whose weights are randomly initialized from `seed`."""
        config = PolicyConfig(
            **dict(settings), codec=codec, text_features=get_feature_dim(settings.text)
        )
        with torch.device("meta"):
            size_bytes = sum(weight.nbytes for weight in build_backbone(config).parameters())
        # Check before allocating, because the OOM killer ends a process without an error message.
        if 2 * size_bytes > psutil.virtual_memory().total:
            raise VoxrlError(
                f"a backbone of {size_bytes / 1e9:.0f} GB does not fit in memory. Lower the sizes "
                "in model.backbone."
            )
        return StoredPolicy(config, _initialize_weights(config, seed), reduction)

    def add_realization_latent(
        self, realization: RealizationSettings | None, seed: int
    ) -> StoredPolicy:
        """Return a copy with the settings `realization`, initializing any missing weights.

        Only the weights of the posterior and the realization latent can be missing. A newly
        initialized realization latent does not change the model's output.
        """
        config = self.config.model_copy(update={"realization": realization})
        initial_weights = _initialize_weights(config, seed) if realization else {}
        return replace(self, config=config, state_dict=initial_weights | self.state_dict)

    @staticmethod
    def load(name: str | Path) -> StoredPolicy:
        """Load a policy from a directory, a storage URI, a built-in name or a Hugging Face ID."""
        if checkpoint := find_checkpoint_policy(str(name)):
            return StoredPolicy.load(checkpoint.base_location).with_checkpoint(checkpoint)
        storage = Storage(resolve_policy_path(str(name)))
        if storage.exists("policy/config.json"):  # For a run directory, load its exported policy.
            storage = Storage(storage.get_uri("policy"))
        if any(map(storage.exists, ("voxrl_policy.json", "policy/voxrl_policy.json"))):
            raise VoxrlError(
                f"{name} is not a CausalDiT policy, which `pretrain`, `corpus encode --like` and "
                "StoredPolicy need. In Python, load it with policy.loading.load_policy_source."
            )
        config = read_versioned_json(storage, "config.json", PolicyConfig, "a voxrl policy")
        arrays = TensorFile(storage, "model.safetensors").get_lazy_arrays()
        tensors = {name: np.asarray(value, np.float32) for name, value in arrays.items()}
        return StoredPolicy(
            config,
            state_dict=_select_by_prefix(tensors, "backbone."),
            reduction=_select_by_prefix(tensors, "reduction."),
        )

    def save(self, directory: str | Path) -> None:
        """Write the policy, without its posterior, to a directory or a storage URI."""
        tensors = {
            f"backbone.{name}": value
            for name, value in self.state_dict.items()
            if not name.startswith(POSTERIOR_PREFIX)
        }
        tensors |= {f"reduction.{name}": value for name, value in self.reduction.items()}
        storage = Storage(str(directory))
        write_tensor_file(storage, "model.safetensors", tensors)
        storage.write("config.json", self.config.model_dump_json(indent=2).encode() + b"\n")

    def save_pretrained(self, directory: str | Path) -> None:
        """Write the policy. For CausalDiT, voxrl's format is the model's own."""
        self.save(directory)

    def is_saved_in(self, directory: str) -> bool:
        """Return whether `directory` has config.json, which `save` writes last."""
        return Storage(directory).exists("config.json")

    def read_trained_weights(self, directory: str) -> NumpyStateDict:
        """Return all backbone weights of the policy in `directory`, as lazy arrays."""
        tensors = TensorFile(Storage(directory), "model.safetensors").get_lazy_arrays()
        return _select_by_prefix(tensors, "backbone.")

    def with_sampler(self, overrides: SamplerSettings) -> StoredPolicy:
        """Return a copy whose sampler settings take the explicitly set fields of `overrides`."""
        sampler = self.config.sampler.model_copy(update=overrides.model_dump(exclude_unset=True))
        return replace(self, config=self.config.model_copy(update={"sampler": sampler}))

    def with_weights(self, weights: NumpyStateDict, lora: LoraSettings | None) -> StoredPolicy:
        """Return a copy with the trained parameters `weights`, merging any adapters."""
        weights = load_arrays(weights) if lora else weights
        return replace(self, state_dict=merge_weights(self.state_dict, weights, lora))

    def with_checkpoint(self, checkpoint: CheckpointPolicy) -> StoredPolicy:
        """Return a copy with a checkpoint's weights. A policy has no posterior, as in `save`."""
        weights = {
            name: np.asarray(value)
            for name, value in checkpoint.weights.items()
            if not name.startswith(POSTERIOR_PREFIX)
        }
        return self.with_weights(weights, checkpoint.lora)

    def create_policy(self) -> CausalDiTPolicy:
        """Return the implementation of this policy."""
        return CausalDiTPolicy(self.config, self.state_dict, self.reduction)

    def count_weight_bytes(self) -> int:
        """Return the size of the backbone weights."""
        return sum(weight.nbytes for weight in self.state_dict.values())

    def compute_digest(self) -> str:
        """Return a string that identifies the backbone weights."""
        return f"weights {compute_checksum(self.state_dict)}"

    def to_float16(self) -> StoredPolicy:
        """Return a copy with fp16 backbone weights, for distribution."""
        state_dict = {name: value.astype("float16") for name, value in self.state_dict.items()}
        return replace(self, state_dict=state_dict)

    def build_model(self) -> CausalDiT:
        """Build the backbone and load its weights."""
        return self.create_policy().build_model()


def _initialize_weights(config: PolicyConfig, seed: int) -> NumpyStateDict:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = build_backbone(config)
        model.add_posterior()
        return to_numpy_views(model.state_dict())


def is_hub_id(name: str) -> bool:
    """Return whether `name` has the form OWNER/NAME, and OWNER is not a local directory."""
    return name.count("/") == 1 and not Path(name).expanduser().parent.is_dir()


def resolve_policy_path(name: str) -> str:
    """Return the directory or URI of the policy `name`, downloading it if it is a hub ID."""
    path = Path(name).expanduser()
    builtin_names = sorted(directory.name for directory in CONFIGS_DIRECTORY.glob("policies/*"))
    bare_name = name.removeprefix("builtin:")
    if bare_name in builtin_names and not any((path / entry).exists() for entry in _POLICY_ENTRIES):
        return str(CONFIGS_DIRECTORY / "policies" / bare_name)
    if "://" in name or path.is_dir():
        return name
    if is_hub_id(name):
        return str(resolve_model_directory(name))
    raise VoxrlError(
        f"no policy at {name}. Specify a directory, a Hugging Face Hub ID or one of: "
        f"{', '.join(builtin_names)}"
    )


def _select_by_prefix(tensors: NumpyStateDict, prefix: str) -> NumpyStateDict:
    """Return the tensors whose names start with `prefix`, without the prefix."""
    return {
        name.removeprefix(prefix): value
        for name, value in tensors.items()
        if name.startswith(prefix)
    }
