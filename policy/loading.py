"""From a recipe's `policy` to a `PolicySource`: a plugin, a saved policy, or a public model."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import field_validator

from policy.adapters import ADAPTERS, find_adapter_for_directory, find_adapter_for_hub_id
from policy.checkpoint_files import find_checkpoint_policy
from policy.plugin_source import (
    CODE_FILENAME,
    HEADER_FILENAME,
    PluginPolicySource,
    PolicyHeader,
    PolicySpec,
)
from policy.source import PolicySource
from policy.store import StoredPolicy, is_hub_id, resolve_policy_path
from policy.trust import check_code_is_trusted, record_trusted_code
from voxrl.models.loading import download_repository, resolve_model_directory
from voxrl.utils.errors import VoxrlError
from voxrl.utils.plugins import PluginSettings, parse_plugin_path, resolve_plugin_path
from voxrl.utils.redaction import find_redacted_keys
from voxrl.utils.settings import Settings, flatten_dict, resolve_model_path, validate_mapping_as
from voxrl.utils.storage import Storage


class PolicySettings(Settings):
    """A policy that a `FlowPolicy` subclass implements."""

    use: str  # `FILE.py:NAME`, `MODULE:NAME`, or the name of a built-in adapter
    options: dict[str, Any] = {}  # the keyword arguments of that class

    @field_validator("use")
    @classmethod
    def _resolve_file(cls, use: str) -> str:
        return resolve_plugin_path(use)

    @field_validator("options")
    @classmethod
    def _resolve_model(cls, options: dict[str, Any]) -> dict[str, Any]:
        model = options.get("model")
        return options | {"model": resolve_model_path(model)} if isinstance(model, str) else options


PolicyReference = Annotated[str | PolicySettings, validate_mapping_as(PolicySettings)]


def load_policy_source(
    reference: str | Path | PolicySettings, for_training: bool = False
) -> PolicySource:
    """Resolve a plugin's settings or file, a directory, checkpoint, URI, built-in name or hub id.

    With `for_training`, a finished run's result is loaded as its base model and trained parameters
    if possible, so that a new run does not depend on merged files that a resume would replace.
    """
    if isinstance(reference, PolicySettings):
        spec = _build_spec(reference.use, reference.options)
        source = PluginPolicySource.from_spec(spec)
        if spec.get_use() not in ADAPTERS:
            record_trusted_code(spec.get_use(), spec.source)
        return source
    name = str(reference)
    if parse_plugin_path(name):
        return load_policy_source(PolicySettings(use=name))
    if name in ADAPTERS and not Path(name).exists():
        return PluginPolicySource.from_spec(_build_spec(name, {}))
    if checkpoint := find_checkpoint_policy(name):
        base = _load_from_storage(Storage(checkpoint.base_location), for_training=True)
        if isinstance(base, StoredPolicy):
            return base.with_checkpoint(checkpoint)
        return base.with_weights(checkpoint.weights, checkpoint.lora)
    if is_hub_id(name):
        return _load_from_hub(name)
    return _load_from_storage(Storage(resolve_policy_path(name)), for_training=for_training)


def check_policy_exists(reference: str | PolicySettings) -> None:
    """Raise if a local policy, or a plugin's file, is missing. Load and download nothing."""
    if isinstance(reference, PolicySettings):
        _build_spec(reference.use, reference.options)
    elif parse_plugin_path(reference):
        _build_spec(resolve_plugin_path(reference), {})
    elif not (reference in ADAPTERS or find_checkpoint_policy(reference) or is_hub_id(reference)):
        resolve_policy_path(reference)


def describe_policy(reference: str | PolicySettings) -> str:
    """Return a short name for reports, without options, which may contain a secret."""
    return reference if isinstance(reference, str) else Path(reference.use).name


def _load_from_hub(name: str) -> PolicySource:
    if adapter_name := find_adapter_for_hub_id(name):
        return PluginPolicySource.from_spec(_build_spec(adapter_name, {"model": name}))
    with suppress(VoxrlError):  # The repository has another layout.
        directory = resolve_model_directory(name)
        if "text_features" in json.loads((directory / "config.json").read_bytes()):
            return StoredPolicy.load(directory)
    return _load_from_storage(Storage(str(download_repository(name))), hub_id=name)


def _load_from_storage(
    storage: Storage, hub_id: str | None = None, for_training: bool = False
) -> PolicySource:
    if storage.exists(f"policy/{HEADER_FILENAME}"):  # A run directory stands for its result.
        storage, hub_id = Storage(storage.get_uri("policy")), None
    # With a hub id, each worker downloads the model, so that it needs no shared file system.
    model = hub_id or (storage.local_path and str(storage.local_path.resolve()))
    if storage.exists(HEADER_FILENAME):
        header = PolicyHeader.read(storage)
        files = header.pretrained_files
        has_merged_files = files and (hub_id or all(map(storage.exists, files)))
        base_path = Path(str(header.options.get("model", "")))
        prefers_base = for_training and (not base_path.is_absolute() or base_path.exists())
        if header.use in ADAPTERS and model and has_merged_files and not prefers_base:
            spec = _build_spec(header.use, header.options | {"model": model})
            return replace(PluginPolicySource.from_spec(spec), sampler=header.sampler)
        return PluginPolicySource.from_header(_restore_spec(header, storage), header, storage)
    if storage.local_path and (adapter_name := find_adapter_for_directory(storage.local_path)):
        return PluginPolicySource.from_spec(_build_spec(adapter_name, {"model": model}))
    return StoredPolicy.load(storage.location)


def _restore_spec(header: PolicyHeader, storage: Storage) -> PolicySpec:
    for key in find_redacted_keys(flatten_dict(header.options, "options.")):
        raise VoxrlError(
            f"{storage.get_uri(HEADER_FILENAME)}: {key} contained a secret, which voxrl does not "
            "store. Restore its value in that file."
        )
    if header.use in ADAPTERS:
        return _build_spec(header.use, header.options)
    source = storage.read(CODE_FILENAME) if parse_plugin_path(header.use) else None
    code_location = header.use if source is None else storage.get_uri(CODE_FILENAME)
    check_code_is_trusted(header.use, source, code_location)
    return PolicySpec("policy", header.use, header.options, source)


def _build_spec(use: str, options: dict[str, Any]) -> PolicySpec:
    return PolicySpec.from_settings("policy", PluginSettings(use=use, options=options))
