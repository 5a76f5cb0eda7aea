"""`voxrl generate`, which runs in the calling process, without Ray."""

import logging
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import PositiveInt

from clips import Prompt
from clips.audio import write_audio, write_audio_chunks
from clips.prompt_files import build_clip_row, collect_reference_files
from clips.reference import VoiceReference
from clips.reference_loading import load_references
from policy.base import FlowPolicy
from policy.config import SamplerSettings
from policy.policy import Policy
from policy.realization import Realization
from rollout.batching import batch_by_duration
from voxrl.utils.errors import VoxrlError
from voxrl.utils.jsonl import write_jsonl
from voxrl.utils.progress import ProgressReporter
from voxrl.utils.seeding import derive_seed
from voxrl.utils.settings import Settings

logger = logging.getLogger("voxrl")

_TABLE_FILENAME = "clips.jsonl"


class GenerateSettings(Settings):
    """The settings of `voxrl generate`."""

    sampler: SamplerSettings = SamplerSettings()  # each key that is set overrides the policy's
    batch_size: PositiveInt = 8  # prompts of equal duration that are sampled in one batch


def check_output_is_new(output: Path, clip_count: int | None) -> None:
    """Raise if a file would be overwritten. With a `clip_count`, `output` is a directory."""
    files = [] if str(output) == "-" else [output]
    if clip_count is not None:
        files = [output / name for name in (_TABLE_FILENAME, *_list_clip_filenames(clip_count))]
    for file in filter(os.path.lexists, files):
        raise VoxrlError(f"{file} already exists. Choose another -o, or add --overwrite.")


def attach_references(
    prompts: Sequence[Prompt], flow_policy: FlowPolicy, default: VoiceReference | None
) -> list[Prompt]:
    """Load the references if the policy clones voices. `default` is for prompts that name none."""
    if flow_policy.uses_reference:
        loaded_prompts = load_references(prompts)
        if default and all(prompt.reference for prompt in loaded_prompts):
            raise VoxrlError(
                "--reference-audio would be unused, because every prompt names its own reference. "
                "Omit the option, or remove the references from the prompt file."
            )
        return [replace(prompt, reference=prompt.reference or default) for prompt in loaded_prompts]
    if default:
        raise VoxrlError(
            "the policy cannot clone voices. Omit --reference-audio and --reference-text, or set "
            "--policy to one that can, such as F5-TTS."
        )
    if any(prompt.reference_source for prompt in prompts):
        logger.warning("the policy cannot clone voices, so it ignores the prompts' references")
    return list(prompts)


def write_clip(
    policy: Policy, prompt: Prompt, seed: int, realization: Realization, output: Path, stream: bool
) -> None:
    """Generate one clip into the file `output`, or as raw PCM on standard output if it is `-`."""
    chunks = (
        policy.stream(prompt, seed, realization)
        if stream
        else [policy.generate_audio(prompt, seed, realization)]
    )
    if str(output) != "-":
        write_audio_chunks(output, chunks, policy.sample_rate)
        return
    for chunk in chunks:
        sys.stdout.buffer.write(np.round(chunk * 32767).astype("<i2").tobytes())
        sys.stdout.buffer.flush()


def write_clip_table(
    policy: Policy,
    prompts: Sequence[Prompt],
    seed: int,
    realization: Realization,
    output_directory: Path,
    batch_size: int,
) -> None:
    """Generate a numbered clip for each prompt, and a table that `voxrl score` can read."""
    filenames = _list_clip_filenames(len(prompts))
    with ProgressReporter("generating", len(prompts), "clip") as progress:
        durations = list(map(policy.flow_policy.resolve_duration, prompts))
        for indices in batch_by_duration(durations, batch_size):
            batch = [prompts[index] for index in indices]
            seeds = [[derive_seed(seed, prompt.id)] for prompt in batch]
            groups = policy.sample_groups(batch, seeds, realization)
            for index, group in zip(indices, groups, strict=True):
                (audio,) = policy.decode_channels(group)
                write_audio(output_directory / filenames[index], audio, policy.sample_rate)
            progress.advance(len(indices))
    for path, content in collect_reference_files(prompts).items():
        (output_directory / path).parent.mkdir(exist_ok=True)
        (output_directory / path).write_bytes(content)
    rows = map(build_clip_row, prompts, filenames, strict=True)
    write_jsonl(output_directory / _TABLE_FILENAME, rows)


def _list_clip_filenames(clip_count: int) -> list[str]:
    return [f"{index + 1:04d}.wav" for index in range(clip_count)]
