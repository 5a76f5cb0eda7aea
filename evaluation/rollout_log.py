"""rollouts/ in a run directory: a table of each logged step's clips, and optionally their audio."""

import io
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import soundfile
from pydantic import PositiveInt

from voxrl.utils.jsonl import serialize_jsonl
from voxrl.utils.settings import Settings
from voxrl.utils.storage import Storage

ROLLOUT_DIRECTORY = "rollouts"
_ENTRY_PATTERN = re.compile(rf"{ROLLOUT_DIRECTORY}/step-([0-9]{{8}})(\.jsonl)?")
_AUDIO_PATTERN = re.compile(rf"(?:{ROLLOUT_DIRECTORY}/)?step-[0-9]+/[0-9]+-[0-9]+\.flac")
_REPORTED_KEYS = {"group", "id", "caption", "seed", "scores", "reward", "details", "advantage"}


class RolloutLogSettings(Settings):
    """The log of training rollouts, in `rollouts/`."""

    every: PositiveInt = 1  # steps between logged steps, starting with the first
    audio: bool = False  # also store each logged clip, as 16-bit FLAC


def format_audio_path(step: int, group_index: int, clip_index: int) -> str:
    """Return the path of a clip's audio, relative to the table of `step`."""
    return f"step-{step:08d}/{group_index:03d}-{clip_index:02d}.flac"


class RolloutLog:
    """Reads and writes the rollout log of a run."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    def write_rows(self, step: int, rows: Iterable[Mapping[str, Any]]) -> None:
        """Write the table of `step`, after any audio that it names."""
        self.storage.write(_format_table_path(step), serialize_jsonl(rows))

    def write_audio(self, path: str, content: bytes) -> None:
        """Write the file at a result of `format_audio_path`."""
        self.storage.write(f"{ROLLOUT_DIRECTORY}/{path}", content)

    def read_audio(self, path: str) -> tuple[np.ndarray, int] | None:
        """Return the samples and rate of a row's `audio`, or None if the file has been deleted."""
        name = f"{ROLLOUT_DIRECTORY}/{path}"
        if not (_AUDIO_PATTERN.fullmatch(path) and self.storage.exists(name)):
            return None
        return soundfile.read(io.BytesIO(self.storage.read(name)), dtype="float32")

    def read_groups(self, step: int) -> list[list[dict[str, Any]]]:
        """Return the rows of `step` by group, without any line that is corrupt."""
        rows_by_group: dict[int, list[dict[str, Any]]] = {}
        for line in self.storage.read(_format_table_path(step)).splitlines():
            with suppress(ValueError, TypeError, AttributeError):
                if (row := json.loads(line)).keys() >= _REPORTED_KEYS:
                    rows_by_group.setdefault(row["group"], []).append(row)
        return list(rows_by_group.values())

    def list_steps(self) -> list[int]:
        """Return the steps that have a table, in ascending order."""
        return sorted(int(match[1]) for match in self._match_entries() if match[2])

    def discard_after(self, step: int) -> None:
        """Delete what an earlier attempt logged after `step`."""
        for match in self._match_entries():
            if int(match[1]) > step and not self.storage.is_link(match[0]):
                if not match[2]:
                    for path in filter(
                        _AUDIO_PATTERN.fullmatch, self.storage.list_entries(match[0])
                    ):
                        self.storage.remove(path)
                self.storage.remove(match[0])

    def _match_entries(self) -> list[re.Match[str]]:
        entries = self.storage.list_entries(ROLLOUT_DIRECTORY)
        return list(filter(None, map(_ENTRY_PATTERN.fullmatch, entries)))


def _format_table_path(step: int) -> str:
    return f"{ROLLOUT_DIRECTORY}/step-{step:08d}.jsonl"
