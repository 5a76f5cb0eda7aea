"""The files of a run's checkpoints that define a policy: the EMA weights, and their base."""

import hashlib
import json
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from policy.config import LoraSettings
from policy.tensor_files import TensorFile
from policy.weights import NumpyStateDict
from voxrl.utils.errors import VoxrlError
from voxrl.utils.storage import Storage, wrap_io_errors
from voxrl.utils.versioned_json import parse_versioned_json

MANIFEST_FILENAME = "manifest.json"
# A run's initial policy, which has all that its checkpoints omit, such as the frozen weights.
BASE_DIRECTORY = "checkpoint-base"
BASE_DIGEST_PATH = f"{BASE_DIRECTORY}/digest.txt"  # `policy` in the manifests that it belongs to
_DIRECTORY_PATTERN = re.compile(r"checkpoints/step-([0-9]{8})")
_LOCATION_PATTERN = re.compile(r"(?:(.*)/)?checkpoints/step-([0-9]+)/*")


class CheckpointPolicy(NamedTuple):
    """A policy as the location of a saved one, and the trained parameters to apply to that."""

    base_location: str
    weights: NumpyStateDict  # lazy arrays
    lora: LoraSettings | None


class _Manifest(BaseModel):
    format_version: Literal[1]
    recipe: dict[str, Any]
    sha256: dict[str, str]
    checksum: str | None = None


def format_checkpoint_path(step: int) -> str:
    """Return the directory of the checkpoint of `step`, relative to the run directory."""
    return f"checkpoints/step-{step:08d}"


def list_checkpoint_steps(run: Storage) -> list[int]:
    """Return the steps that have a checkpoint directory, complete or not, newest first."""
    matches = map(_DIRECTORY_PATTERN.fullmatch, run.list_entries("checkpoints"))
    return sorted({int(match[1]) for match in matches if match}, reverse=True)


def has_manifest(run: Storage, step: int) -> bool:
    """Return whether the checkpoint of `step` is complete."""
    return run.exists(f"{format_checkpoint_path(step)}/{MANIFEST_FILENAME}")


def compute_manifest_checksum(manifest_json: str | bytes) -> str:
    """Hash the stored fields, not the parsed model, to which a later release may add defaults."""
    fields = json.loads(manifest_json) | {"checksum": None}
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def compute_sha256(blocks: Iterable[bytes]) -> str:
    """Return the hexadecimal SHA-256 digest of the concatenated `blocks`."""
    digest = hashlib.sha256()
    for block in blocks:
        digest.update(block)
    return digest.hexdigest()


def compute_file_sha256(file: TensorFile) -> str:
    """Return the digest of an open file, which another process may since have replaced."""
    with wrap_io_errors(file.uri):
        return compute_sha256(iter(partial(file.stream.read, 2**20), b""))


def find_checkpoint_policy(location: str) -> CheckpointPolicy | None:
    """Open `RUN/checkpoints/step-N`, in which N may lack its leading zeros. Return None if
    `location` is not a checkpoint."""
    path = Path(location).expanduser()
    is_local_checkpoint = (path / MANIFEST_FILENAME).is_file() and any(path.glob("ema.*"))
    match = _LOCATION_PATTERN.fullmatch(location)
    if is_local_checkpoint and not match:  # a symbolic link, or a path such as `.`
        if not (match := _LOCATION_PATTERN.fullmatch(str(path.resolve()))):
            raise VoxrlError(
                f"{location} is a checkpoint outside its run, which has the rest of the model. "
                "Name it as RUN/checkpoints/step-N, or write a policy with `voxrl export`."
            )
    elif not match or (path.is_dir() and not is_local_checkpoint and any(path.glob("*.json"))):
        return None  # It may be a policy that a user has saved under such a name.
    return _open_checkpoint(Storage(match[1] or "."), int(match[2]))


def _open_checkpoint(run: Storage, step: int) -> CheckpointPolicy:
    directory = format_checkpoint_path(step)
    if not has_manifest(run, step):
        steps = sorted(filter(partial(has_manifest, run), list_checkpoint_steps(run)))
        raise VoxrlError(
            f"{run.location} has no checkpoint of step {step}. Its steps are: "
            f"{', '.join(map(str, steps)) or 'none'}. A run with checkpoints.keep=all retains all."
        )
    location, content = run.get_uri(directory), run.read(f"{directory}/{MANIFEST_FILENAME}")
    manifest = parse_versioned_json(content, location, _Manifest, "a checkpoint")
    file = TensorFile(run, f"{directory}/ema.safetensors")
    is_manifest_intact = manifest.checksum in (None, compute_manifest_checksum(content))
    if not is_manifest_intact or compute_file_sha256(file) != manifest.sha256.get("ema"):
        raise VoxrlError(f"the checkpoint {location} fails its checksum. Use another step.")
    lora_fields = {
        key.removeprefix("lora."): value
        for key, value in manifest.recipe.items()
        if key.startswith("lora.")
    }
    lora = LoraSettings(**lora_fields) if lora_fields else None
    base_directory = _find_base_directory(run, manifest, location, is_lora=bool(lora))
    return CheckpointPolicy(run.get_uri(base_directory), file.get_lazy_arrays(), lora)


def _find_base_directory(run: Storage, manifest: _Manifest, location: str, is_lora: bool) -> str:
    if run.exists(BASE_DIGEST_PATH):
        if run.read(BASE_DIGEST_PATH).decode() != str(manifest.recipe.get("policy")):
            raise VoxrlError(
                f"{location} was trained from another initial policy than the one in "
                f"{run.get_uri(BASE_DIRECTORY)}. Use it in the run that wrote it."
            )
        return BASE_DIRECTORY
    # Runs of format version 1 may have no base. Without LoRA, the checkpoint has every weight.
    if not is_lora and run.exists("policy"):
        return "policy"
    raise VoxrlError(
        f"{location} needs {run.get_uri(BASE_DIRECTORY)}, which is missing. Repeat the run's "
        "training command, which writes that directory."
    )
