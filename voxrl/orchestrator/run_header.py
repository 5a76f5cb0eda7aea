"""voxrl.json, which identifies a run directory. A new run requires an empty directory."""

import re
import uuid
from typing import Literal

from evaluation.rollout_log import ROLLOUT_DIRECTORY
from evaluation.run_config import read_run_config
from evaluation.step_log import METRICS_FILENAME
from voxrl.utils.errors import VoxrlError
from voxrl.utils.settings import Settings
from voxrl.utils.storage import Storage
from voxrl.utils.versioned_json import read_versioned_json

HEADER_FILENAME, LOCK_FILENAME = "voxrl.json", "run.lock"
POLICY_DIRECTORY = "policy"
BEST_POLICY_DIRECTORY = "best-policy"
LAST_POLICY_DIRECTORY = "last-policy"
Command = Literal["train", "pretrain", "evaluate"]

# A directory with only these counts as empty. The logs are those of `tee` and Slurm.
_IGNORED_ENTRY_PATTERN = re.compile(
    r"run\.lock|voxrl\.json\.partial|\.DS_Store|lost\+found|.*\.log|slurm-.*\.out"
)
# Writing through a symbolic link with one of these names would change files elsewhere.
_REWRITTEN_PATHS = (
    *(POLICY_DIRECTORY, BEST_POLICY_DIRECTORY, LAST_POLICY_DIRECTORY, METRICS_FILENAME),
    *("samples", "samples/before", "samples/after", ROLLOUT_DIRECTORY, "checkpoint-base"),
)


class RunHeader(Settings):
    """The contents of voxrl.json."""

    format_version: Literal[1] = 1
    command: Command
    run_id: str | None  # also in the manifests of its checkpoints
    original_steps: int | None = None  # for checkpoints whose manifest has no `schedule`
    reward_precision: dict[str, str] = {}  # of each reward in training, at the latest start

    def write(self, storage: Storage) -> None:
        """Write voxrl.json to `storage`."""
        storage.write(HEADER_FILENAME, self.model_dump_json(indent=2).encode() + b"\n")


def resolve_header(storage: Storage, command: Command) -> RunHeader:
    """Return the header under which `command` may write `storage`, or raise. Write nothing."""
    for name in filter(storage.is_link, _REWRITTEN_PATHS):
        raise VoxrlError(
            f"{storage.get_uri(name)} is a symbolic link, and the run would overwrite its "
            "target. Remove the link, or choose another --out."
        )
    entries = {
        name for name in storage.list_entries() if not _IGNORED_ENTRY_PATTERN.fullmatch(name)
    }
    if HEADER_FILENAME in entries:
        header = read_versioned_json(storage, HEADER_FILENAME, RunHeader, "a run")
        return _check_command(storage, header, command)
    if not entries or (command != "evaluate" and _has_only_checkpoints(storage, entries)):
        return RunHeader(command=command, run_id=uuid.uuid4().hex)
    if command != "evaluate" and _is_training_run_without_header(storage):
        for name in entries & {BEST_POLICY_DIRECTORY, LAST_POLICY_DIRECTORY}:
            raise VoxrlError(f"the run needs the name {storage.get_uri(name)}. Rename that entry.")
        config = read_run_config(storage)
        stored_command = (
            "pretrain" if "corpora" in config else "train" if "rewards" in config else command
        )
        steps = config.get("steps")
        header = RunHeader(
            command=stored_command,
            run_id=None,
            original_steps=steps if isinstance(steps, int) else None,
        )
        return _check_command(storage, header, command)
    raise VoxrlError(
        f"{storage.location} holds files that do not belong to a `voxrl {command}` run, such "
        f"as {min(entries)}. Choose a new or empty --out."
    )


def is_run_directory(storage: Storage) -> bool:
    """Return whether `train`, `pretrain` or `evaluate` wrote `storage`."""
    is_evaluation = storage.exists(LOCK_FILENAME) and storage.exists("evaluation.json")
    return (
        storage.exists(HEADER_FILENAME) or is_evaluation or _is_training_run_without_header(storage)
    )


def _check_command(storage: Storage, header: RunHeader, command: Command) -> RunHeader:
    if header.command != command:
        raise VoxrlError(
            f"{storage.location} already holds results of `voxrl {header.command}`. Choose a new "
            "or empty --out."
        )
    return header


def _has_only_checkpoints(storage: Storage, entries: set[str]) -> bool:
    """Return whether the only entry is checkpoints/, as after a user has copied or linked it."""
    checkpoint_count = _count_checkpoints(storage)
    return (
        entries == {"checkpoints"} and len(storage.list_entries("checkpoints")) == checkpoint_count
    )


def _is_training_run_without_header(storage: Storage) -> bool:
    """Runs of format version 1 may lack the header. A single indicator could be a file that a
    user copied into another directory, so two are required."""
    indicators = (
        storage.exists(LOCK_FILENAME),
        _has_resolved_recipe(storage),
        _count_checkpoints(storage) > 0,
    )
    return sum(indicators) >= 2


def _count_checkpoints(storage: Storage) -> int:
    from learner.checkpoint import CheckpointManager  # imports PyTorch, which `report` avoids

    checkpoints = CheckpointManager(storage, keep_count=1)
    return sum(map(checkpoints.has_valid_manifest, checkpoints.list_complete_steps()))


def _has_resolved_recipe(storage: Storage) -> bool:
    return {"steps", "accept_changes", "wait_for_resources"} <= read_run_config(storage).keys()
