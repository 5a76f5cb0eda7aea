"""Conversion between table rows and prompts, for prompt tables and clip tables."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from clips.audio import AudioSource
from clips.caption_templates import format_caption, format_sound, format_speech, quote_text
from clips.captions import MAX_CAPTION_LENGTH, extract_utterances, parse_prompt
from clips.columns import AUDIO_COLUMNS, TRANSCRIPT_COLUMNS, Columns, normalize_column_name
from clips.reference import drop_reference_columns, find_reference_source
from clips.row_report import RowReport
from clips.tables import Row, collect_rows, format_missing_audio_error
from clips.text_column import is_transcript, is_transcript_column
from clips.types import Prompt, Utterance
from voxrl.utils.errors import VoxrlError

CAPTION_COLUMNS = {
    "caption": (
        "prompt",
        "text",
        "description",
        *TRANSCRIPT_COLUMNS,
        "label",
        "captions",
        "audio_caption",
    )
}

# The columns that become fields of `Prompt`. All other columns become its metadata.
_PROMPT_FIELD_COLUMNS = {"id", "caption", "duration", "speech"}
_SPEECH_ADAPTER = TypeAdapter(list[Utterance | str])


def read_prompts(file: Path, duration: float | None = None) -> list[Prompt]:
    """Read a prompt table. `duration` is the default for prompts that do not specify one.

    No reference recording is opened: `clips.reference_loading.load_references` loads them.
    """
    return _read_rows(file, CAPTION_COLUMNS, lambda _, prompt: prompt, duration)


def read_clips(file: Path, allow_missing: bool = False) -> list[tuple[AudioSource, Prompt]]:
    """Read a clip table, and return the audio source and the prompt of each row.

    A missing audio file is an error unless `allow_missing` is true. Use `clips.audio.read_audio`
    to decode a source.
    """

    def attach_audio(row: Row, prompt: Prompt) -> tuple[AudioSource, Prompt]:
        if not allow_missing and not row.get_audio_path().is_file():
            raise VoxrlError(format_missing_audio_error(row))
        return row.get_audio_source(), prompt

    return _read_rows(file, CAPTION_COLUMNS | AUDIO_COLUMNS, attach_audio)


def build_clip_row(prompt: Prompt, audio: str) -> dict[str, Any]:
    """Return a row that `read_clips` parses as `prompt` with the whole file `audio`.

    The caller must also write the files of `collect_reference_files`.
    """
    speech = [asdict(utterance) for utterance in prompt.speech]
    fields = {"id": prompt.id, "caption": prompt.caption, "duration": prompt.duration}
    metadata = {
        name: value
        for name, value in prompt.metadata.items()
        if normalize_column_name(name) != "offset"
    }
    if reference := prompt.reference:
        metadata = _replace_reference_columns(metadata, reference.relative_path, reference.text)
    elif (source := prompt.reference_source) and not source.error:
        metadata = _replace_reference_columns(metadata, str(source.path), source.text)
    return {**metadata, **fields, "speech": speech, "audio": audio}


def collect_reference_files(prompts: Iterable[Prompt]) -> dict[str, bytes]:
    """Return the content of each loaded reference, by its path relative to the clip table."""
    references = {prompt.reference for prompt in prompts if prompt.reference}
    return {reference.relative_path: reference.content for reference in references}


def get_voice(row: Row) -> str:
    """Return the row's `voice` cell, or "Someone" if it has none."""
    return row.get_text("voice") if "voice" in row.cells else "Someone"


def _replace_reference_columns(cells: dict[str, Any], path: str, text: str) -> dict[str, Any]:
    return drop_reference_columns(cells) | {"reference_audio": path, "reference_text": text}


def _read_rows[T](
    file: Path,
    required: Columns,
    convert_row: Callable[[Row, Prompt], T],
    default_duration: float | None = None,
) -> list[T]:
    """Return `convert_row(row, prompt)` for each row, or raise one error for all invalid rows."""
    report = RowReport(file)
    rows = collect_rows(file, required, report)
    text_is_transcript = is_transcript_column(file, rows)
    results, sources_by_id = [], dict[str, str]()
    for row in rows:
        try:
            prompt = _build_prompt(row, text_is_transcript, default_duration)
            if prompt.id in sources_by_id:
                raise VoxrlError(
                    f"{row.source}: the id {prompt.id!r} is already used at "
                    f"{sources_by_id[prompt.id]}. Give each row a unique id."
                )
            sources_by_id[prompt.id] = prompt.source
            results.append(convert_row(row, prompt))
        except VoxrlError as error:
            report.add_error(row.number, row.file, row.location, str(error))
    report.finish(len(rows))
    return results


def _build_prompt(row: Row, text_is_transcript: bool, default_duration: float | None) -> Prompt:
    """Build the prompt of `row`, with a generated caption for a transcript or a label.

    Without that caption, training would treat the text as a scene description.
    """
    caption, utterances = row.get_text("caption"), None
    if caption.lower().rstrip(":") in {"total", "sum", "grand total"} and "audio" not in row.cells:
        raise VoxrlError(f"{row.source}: this is a row of totals, not a prompt. Remove it.")
    if is_transcript(row, text_is_transcript):
        transcript = quote_text(caption)[1:-1].rstrip(", ")
        utterances = [Utterance(transcript)] if re.search(r"\w", transcript) else []
        caption = _format_row_caption(format_speech(get_voice(row), caption))
    elif row.original_names["caption"] == "label":
        caption = _format_row_caption(format_sound(caption))
    metadata = {
        name: value for name, value in row.cells.items() if name not in _PROMPT_FIELD_COLUMNS
    }
    if row.file.suffix.lower() == ".lst":  # Stored runs hash these prompts with empty metadata.
        metadata = drop_reference_columns(metadata)
    prompt = parse_prompt(
        caption,
        id=row.get_text("id") if "id" in row.cells else str(row.number),
        duration=row.get_seconds("duration"),
        default_duration=default_duration,
        speech=_parse_speech(row, caption) if "speech" in row.cells else utterances,
        metadata=metadata,
        source=row.source,
    )
    reference_source = find_reference_source(row.cells, row.file.parent)
    return replace(prompt, reference_source=reference_source) if reference_source else prompt


def _format_row_caption(body: str) -> str:
    """Stored runs hash these captions with a final period, even after a quoted sentence."""
    return format_caption(body).removesuffix(".") + "."


def _parse_speech(row: Row, caption: str) -> list[Utterance]:
    cell = row.cells["speech"]
    if isinstance(cell, str) and not cell.lstrip().startswith("["):
        # Plain text replaces only the transcript. If the caption has one utterance, keep its span.
        normalized_caption = " ".join(caption.split())[:MAX_CAPTION_LENGTH]
        utterances = extract_utterances(normalized_caption, strict=False)
        if len(utterances) == 1:
            return [replace(utterances[0], text=cell.strip())]
        return [Utterance(cell.strip())]
    try:
        items = _SPEECH_ADAPTER.validate_json(cell if isinstance(cell, str) else json.dumps(cell))
    except ValidationError as error:
        raise VoxrlError(
            f"{row.source}: invalid speech. Write it as text, or as "
            '[{"text": ..., "start": ..., "end": ...}].'
        ) from error
    return [Utterance(item) if isinstance(item, str) else item for item in items]
