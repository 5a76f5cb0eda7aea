"""Checkpoints: one safetensors file per state dict, then a manifest that marks them complete."""

import asyncio
import hashlib
import logging
import re
from collections.abc import AsyncIterator, Buffer, Callable, Iterable
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, PositiveInt

from learner.config import DecaySchedule
from learner.types import TrainerState
from policy.checkpoint_files import (
    MANIFEST_FILENAME,
    compute_file_sha256,
    compute_manifest_checksum,
    compute_sha256,
    format_checkpoint_path,
    has_manifest,
    list_checkpoint_steps,
)
from policy.tensor_files import Layout, TensorFile, serialize_array, serialize_header
from policy.weights import NumpyStateDict
from voxrl.utils.errors import VoxrlError
from voxrl.utils.settings import Settings
from voxrl.utils.storage import AtomicWriter, Storage
from voxrl.utils.versioned_json import NewerFormatError, parse_versioned_json

logger = logging.getLogger("voxrl")
_FILE_PATTERN = re.compile(r"manifest\.json|(policy|ema|anchor(-\d+)?|exp_avg(_sq)?)\.safetensors")


class CheckpointSettings(Settings):
    """How often checkpoints are written, and how many are retained."""

    every: PositiveInt = 10  # steps between checkpoints
    # the number of most recent checkpoints to retain; `all` or null retains every one
    keep: Annotated[
        PositiveInt | None, BeforeValidator(lambda count: None if count == "all" else count)
    ] = 2


class CheckpointManifest(Settings):
    """The contents of a checkpoint's manifest.json."""

    format_version: Literal[1] = 1
    progress: TrainerState
    recipe: dict[str, Any]  # the fingerprint: each setting that affects the weights, by dotted key
    sha256: dict[str, str]  # of each state dict's file
    run_id: str | None = None  # of the run that wrote the checkpoint
    schedule: DecaySchedule | None = None
    checksum: str | None = None  # of the other fields, since corrupt text can still be valid JSON


class Checkpoint(NamedTuple):
    """A checkpoint that has been verified. It holds no tensors."""

    manifest: CheckpointManifest
    open_state_dict: Callable[[str], NumpyStateDict]  # `CheckpointManager.open_state_dict`, by name


class StateDictStream(NamedTuple):
    """A named state dict that arrives in chunks."""

    name: str
    layout: Layout
    chunks: AsyncIterator[NumpyStateDict]  # together, the tensors in the order of `layout`


class CorruptCheckpointError(VoxrlError):
    """A checkpoint fails verification."""

    def __init__(self, location: str, reason: str) -> None:
        super().__init__(f"the checkpoint {location} is corrupt: {reason}")


class CheckpointManager:
    """The checkpoints in a run directory. Only those that `run_id` wrote are ever deleted."""

    def __init__(self, storage: Storage, keep_count: int | None, run_id: str | None = None) -> None:
        self.storage, self.keep_count, self.run_id = storage, keep_count, run_id

    async def save(
        self,
        state: TrainerState,
        schedule: DecaySchedule,
        fingerprint: dict[str, Any],
        state_dicts: Iterable[StateDictStream],
    ) -> None:
        """Write the checkpoint of `state.step`, holding one chunk of tensors at a time."""
        directory, digests = format_checkpoint_path(state.step), {}
        self._check_replaceable(state.step)
        self._remove_checkpoint(state.step)  # a corrupt or incomplete one
        try:
            for stream in state_dicts:
                path = _format_state_dict_path(state.step, stream.name)
                digests[stream.name] = await self._write_state_dict(path, stream)
            manifest = CheckpointManifest(
                progress=state,
                recipe=fingerprint,
                sha256=digests,
                run_id=self.run_id,
                schedule=schedule,
            )
            checksum = compute_manifest_checksum(manifest.model_dump_json())
            manifest = manifest.model_copy(update={"checksum": checksum})
            content = manifest.model_dump_json(indent=2).encode()
            self.storage.write(f"{directory}/{MANIFEST_FILENAME}", content)
        except VoxrlError:
            self._remove_checkpoint(state.step)  # frees the space on a full disk
            raise

    def prune(self, current_step: int) -> None:
        """Retain the newest `keep_count` checkpoints up to `current_step`, and delete the others.

        Any later checkpoint was skipped as corrupt on resume.
        """
        steps = list_checkpoint_steps(self.storage)
        if self.keep_count is None:  # without reading the manifest of every earlier step
            steps = [step for step in steps if step > current_step]
        steps = [step for step in steps if not self._is_foreign(step)]
        valid_steps = list(filter(self.has_valid_manifest, steps))
        retained_steps = [step for step in valid_steps if step <= current_step][: self.keep_count]
        for step in set(steps) - set(retained_steps):
            # A manifest that cannot be parsed does not show which run wrote it.
            if step in valid_steps or not self._has_manifest(step):
                self._remove_checkpoint(step)

    def load_latest(self) -> Checkpoint | None:
        """Return the newest checkpoint that verifies, or None only if there is no manifest."""
        steps = self.list_complete_steps()
        for step in steps:
            try:
                return self._verify_checkpoint(step)
            except CorruptCheckpointError as error:
                if step == steps[-1]:
                    raise VoxrlError(
                        f"{error}, and there is no earlier one. Restore it, or use a new --out."
                    ) from error
                self._check_replaceable(step)
                logger.warning("%s. Using the previous checkpoint.", error)
        return None

    def open_state_dict(self, step: int, name: str) -> NumpyStateDict:
        """Return a state dict of the checkpoint of `step`, as lazy arrays.

        The open file is verified, since it may have changed after `load_latest`.
        """
        manifest = self._read_manifest(step)
        file = TensorFile(self.storage, _format_state_dict_path(step, name))
        self._check_digest(manifest, name, compute_file_sha256(file))
        return file.get_lazy_arrays()

    def list_complete_steps(self) -> list[int]:
        """Return the steps whose checkpoints have a manifest, newest first."""
        return list(filter(self._has_manifest, list_checkpoint_steps(self.storage)))

    def has_valid_manifest(self, step: int) -> bool:
        """Return whether the manifest of `step` exists, parses and passes its checksum."""
        try:
            return self._has_manifest(step) and bool(self._read_manifest(step))
        except CorruptCheckpointError:
            return False

    def _has_manifest(self, step: int) -> bool:
        return has_manifest(self.storage, step)

    def _is_foreign(self, step: int) -> bool:
        """Return whether the entry is a link, a file, another run's checkpoint or a copy."""
        directory, local_root = format_checkpoint_path(step), self.storage.local_path
        if self.storage.is_link(directory) or (local_root and (local_root / directory).is_file()):
            return True
        if not self.has_valid_manifest(step):
            return False
        manifest = self._read_manifest(step)
        return (manifest.run_id, manifest.progress.step) != (self.run_id, step)

    def _check_replaceable(self, step: int) -> None:
        if self._is_foreign(step):
            location = self.storage.get_uri(format_checkpoint_path(step))
            raise VoxrlError(
                f"{location} is not a checkpoint that this run wrote, and step {step} needs that "
                "name. Rename it, then run the same command."
            )

    async def _write_state_dict(self, path: str, stream: StateDictStream) -> str:
        """Return the file's SHA-256 digest."""
        digest = hashlib.sha256()

        def write_blocks(blocks: Iterable[Buffer]) -> None:
            for block in blocks:
                digest.update(block)
                writer.write(block)

        with AtomicWriter(self.storage, path) as writer:
            write_blocks([serialize_header(stream.layout)])
            async for chunk in stream.chunks:
                await asyncio.to_thread(write_blocks, map(serialize_array, chunk.values()))
            await asyncio.to_thread(writer.commit)
        return digest.hexdigest()

    def _remove_checkpoint(self, step: int) -> None:
        directory = format_checkpoint_path(step)
        # Delete the manifest first, so that a kill cannot leave a corrupt checkpoint.
        self.storage.remove(f"{directory}/{MANIFEST_FILENAME}")
        for path in self.storage.list_entries(directory):
            if _FILE_PATTERN.fullmatch(path.rpartition("/")[2].removesuffix(".partial")):
                self.storage.remove(path)
        self.storage.remove(directory)

    def _read_manifest(self, step: int) -> CheckpointManifest:
        directory = format_checkpoint_path(step)
        location = self.storage.get_uri(directory)
        content = self.storage.read(f"{directory}/{MANIFEST_FILENAME}")
        try:
            manifest = parse_versioned_json(content, location, CheckpointManifest, "a checkpoint")
        except NewerFormatError:
            raise
        except VoxrlError as error:
            raise CorruptCheckpointError(location, f"{MANIFEST_FILENAME} is invalid") from error
        if manifest.checksum and manifest.checksum != compute_manifest_checksum(content):
            raise CorruptCheckpointError(location, f"{MANIFEST_FILENAME} fails its checksum")
        return manifest

    def _verify_checkpoint(self, step: int) -> Checkpoint:
        manifest = self._read_manifest(step)
        if manifest.progress.step != step:
            reason = f"{MANIFEST_FILENAME} is for step {manifest.progress.step}"
            raise CorruptCheckpointError(self.storage.get_uri(format_checkpoint_path(step)), reason)
        for name in manifest.sha256:
            path = _format_state_dict_path(step, name)
            blocks = self.storage.iterate_blocks(path) if self.storage.exists(path) else ()
            self._check_digest(manifest, name, compute_sha256(blocks))
        return Checkpoint(manifest, partial(self.open_state_dict, step))

    def _check_digest(self, manifest: CheckpointManifest, name: str, digest: str) -> None:
        if digest != manifest.sha256[name]:
            location = self.storage.get_uri(format_checkpoint_path(manifest.progress.step))
            raise CorruptCheckpointError(location, f"{name}.safetensors fails its checksum")


def _format_state_dict_path(step: int, name: str) -> str:
    return f"{format_checkpoint_path(step)}/{name}.safetensors"
