"""Tests for the table and caption formats of public datasets."""

import json
from dataclasses import astuple

import pytest

from clips.audio import read_audio
from clips.prompt_files import build_clip_row, read_clips, read_prompts
from evaluation.clip_directory import find_audio_sources
from tests.clips.support import read_text_as_prompts, write_files
from tests.helpers.audio import DATA_DIRECTORY
from voxrl.orchestrator.config import ScoreRecipe
from voxrl.orchestrator.score import score_table
from voxrl.utils.errors import VoxrlError

CASES_DIRECTORY = DATA_DIRECTORY / "cases"
SENTENCE = "Please close the garden gate before the dog gets out."
PROBE_REWARD_SOURCE = """
from rewards import Score

def measure_clips(clips):
    return [
        Score(
            clip.duration,
            {"peak": float(abs(clip.audio).max()), "transcript": clip.prompt.transcript},
        )
        for clip in clips
    ]
"""


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("nested-single-quotes.jsonl", {"1": "Press the key marked 'lobby' and then 'close'."}),
        ("stray-apostrophe.csv", {"1": "", "2": "", "3": ""}),
        ("empty-caption-rows.csv", {"1": "", "3": ""}),
        (
            "tsv-literal-quotes.tsv",
            {"1": "The ferry leaves at dawn.", "2": "'Winter Harbour' was her second novel."},
        ),
        ("lst-unbalanced-quote.lst", {"u1": '"Wait here," she said, "I will be back.'}),
        ("closing-curly-quotes.txt", {"1": "Mind the wet floor."}),
        ("non-speech-quotes.txt", {"1": "", "2": "", "3": "Raise the sails!"}),
        ("wrapped-json.json", {"w1": "", "w2": ""}),
        ("keyed-json.json", {"s1": "", "s2": ""}),
        ("caption-column-names.csv", {"1": "", "2": ""}),
    ],
)
def test_read_prompts_parses_ids_and_transcripts(name, expected):
    prompts = read_prompts(CASES_DIRECTORY / name)
    assert {prompt.id: prompt.transcript for prompt in prompts} == expected


def test_read_prompts_parses_times_and_captions():
    (prompt,) = read_prompts(CASES_DIRECTORY / "closing-curly-quotes.txt")
    assert astuple(prompt.speech[0]) == ("Mind the wet floor.", 1, 2.5)
    prompts = read_prompts(CASES_DIRECTORY / "wrapped-json.json")
    assert [prompt.duration for prompt in prompts] == [4.5, 8]
    prompts = read_prompts(CASES_DIRECTORY / "caption-column-names.csv")
    assert [prompt.caption for prompt in prompts] == [
        "A hammer strikes a nail.",
        "Someone hammers on wood.",
    ]


@pytest.mark.parametrize(
    ("name", "clip_count"),
    [
        ("common-voice-clips/validated.tsv", 1),
        ("audio-file-header", 1),
        ("speaker-id-column/filelist.txt", 1),
        ("text-column-speech", 1),
        ("manifest-offset", 1),
        ("vbr-mp3", 1),
        ("flac-unknown-length", 1),
        ("wav-zero-length-header", 1),
        ("skipped-extensions", 2),
        ("antiphase-stereo", 1),
    ],
)
def test_score_table_passes_audio_and_transcript_to_reward(tmp_path, name, clip_count):
    (tmp_path / "probe.py").write_text(PROBE_REWARD_SOURCE)
    reward = {"use": f"{tmp_path}/probe.py:measure_clips", "weight": 1}
    results = list(score_table(CASES_DIRECTORY / name, ScoreRecipe(rewards={"probe": reward})))
    assert len(results) == clip_count
    for result in results:
        assert result.scores["probe"] == pytest.approx(3.12, abs=0.1)
        assert result.details["probe"]["peak"] > 0.3
        assert result.details["probe"]["transcript"] == SENTENCE


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ({"description": "My set", "data": [{"caption": "Rain"}]}, [("1", "Rain")]),
        ({"prompts": ["Rain", "Wind"]}, [("1", "Rain"), ("2", "Wind")]),
        ({"caption": "Rain", "segments": [{"text": "Wind"}]}, [("1", "Rain")]),
        ({"a": {"caption": "Rain"}}, [("a", "Rain")]),
        ({"location": "a.wav", "captions": "Rain"}, [("1", "Rain")]),
        ({"id": "a", "captions": ["Rain", "", "Wind"]}, [("a-1", "Rain"), ("a-3", "Wind")]),
        ({"data": [{"Caption 1": "Rain", "caption2": "Wind"}]}, [("1", "Rain"), ("2", "Wind")]),
    ],
)
def test_json_reader_supports_layout(tmp_path, document, expected):
    prompts = read_text_as_prompts(tmp_path, "a.json", json.dumps(document))
    assert [(prompt.id, prompt.caption) for prompt in prompts] == expected


def test_json_reader_infers_split_from_list_key(tmp_path):
    text = '{"train": [{"caption": "Rain"}], "dev": ["Wind"]}'
    prompts = read_text_as_prompts(tmp_path, "a.json", text)
    assert [prompt.metadata["split"] for prompt in prompts] == ["train", "validation"]


@pytest.mark.parametrize("delimiter", "\t|")
def test_delimited_reader_keeps_rows_separate_when_quotes_are_literal(tmp_path, delimiter):
    sentences = ['"Wait here.', "Plain.", 'I said go"', '"Yes," he said.', '"Never closed.']
    rows = [("sentence", "votes"), *((sentence, "2") for sentence in sentences)]
    prompts = read_text_as_prompts(tmp_path, "a.tsv", "\n".join(map(delimiter.join, rows)))
    expected = [sentence.replace('"', "'") for sentence in sentences]
    assert [prompt.transcript for prompt in prompts] == expected


def test_delimited_reader_parses_quoted_tsv_cells(tmp_path):
    text = 'id\tcaption\n1\t"Rain,\nthen wind"\n2\t"He says: ""Go"""\n3\t"A\ttab"\n'
    prompts = read_text_as_prompts(tmp_path, "a.tsv", text)
    assert [prompt.caption for prompt in prompts] == ["Rain, then wind", 'He says: "Go"', "A tab"]


def test_delimited_reader_allows_carriage_return_in_unquoted_cell(tmp_path):
    text = "id,caption\n1,a loud\rbang\n2,rain\n"
    prompts = read_text_as_prompts(tmp_path, "a.csv", text)
    assert [prompt.caption for prompt in prompts] == ["a loud bang", "rain"]


@pytest.mark.parametrize(
    ("line", "transcript"),
    [
        ("a.wav|Go home.|0", "Go home."),
        ("a.wav|Go home now.|Mary Ann", "Go home now."),
        ("a.wav|p225|Go home.", "Go home."),
        ("a.wav|zero|0", "zero"),
        ("a.wav|7|seven", "seven"),
        ("a.wav|Go home.|happy|3", "Go home."),
        ("a.wav|mei|ZH|请关门", "请关门"),
        ("a.wav|请关门|mei", "请关门"),
    ],
)
def test_file_list_reader_infers_transcript_column(tmp_path, line, transcript):
    write_files(tmp_path, {"train.txt": line, "a.wav": ""})
    ((_, prompt),) = read_clips(tmp_path / "train.txt")
    assert prompt.transcript == read_prompts(tmp_path / "train.txt")[0].transcript == transcript


def test_file_list_reader_rejects_ambiguous_transcript_column(tmp_path):
    with pytest.raises(VoxrlError, match="transcript column is ambiguous"):
        read_text_as_prompts(tmp_path, "train.txt", "a.wav|yes|george")


@pytest.mark.parametrize(
    ("table", "text", "audio"),
    [
        ("filelists/train.txt", "data/a.wav|Go home.", "data/a.wav"),
        ("clotho_captions_dev.csv", "file_name,caption_1\na.wav,Rain", "dev/a.wav"),
    ],
)
def test_read_clips_infers_audio_directory(tmp_path, table, text, audio):
    write_files(tmp_path, {table: text, audio: ""})
    assert read_clips(tmp_path / table)[0][0] == tmp_path / audio


def test_find_audio_sources_returns_same_file_for_numbered_captions(tmp_path):
    (tmp_path / "shed.flac").touch()
    prompts = read_prompts(CASES_DIRECTORY / "caption-column-names.csv")
    assert find_audio_sources(tmp_path, prompts) == [tmp_path / "shed.flac"] * 2


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"metadata.csv": f"file_name,text\na.wav,{SENTENCE}"}, "`transcript` .* `caption`"),
        ({"a.txt": SENTENCE}, r"\.lab .* \.caption"),
        ({"manifest.json": '{"audio_filepath": "a.wav", "text": "Rain."}'}, "`transcript`"),
    ],
)
def test_read_clips_suggests_both_fixes_when_text_is_ambiguous(tmp_path, files, message):
    write_files(tmp_path, {"a.wav": "", **files})
    with pytest.raises(VoxrlError, match=message):
        read_clips(tmp_path)


@pytest.mark.parametrize(
    ("files", "transcript"),
    [
        ({"a.lab": SENTENCE}, SENTENCE),
        ({"a.caption": "A garden."}, ""),
        ({"metadata.csv": f"file_name,text,speaker_id\na.wav,{SENTENCE},3"}, SENTENCE),
        ({"metadata.csv": "audio_file|text\na.wav|The bell rings."}, "The bell rings."),
        ({"metadata.csv": "audio_file,text\na.wav,He says: 'Go'"}, "Go"),
    ],
)
def test_read_clips_classifies_text_by_layout(tmp_path, files, transcript):
    write_files(tmp_path, {"a.wav": "", **files})
    assert read_clips(tmp_path)[0][1].transcript == transcript


def test_build_clip_row_drops_prompt_offset(tmp_path):
    row = {"audio": "long.wav", "offset": 60, "duration": 1, "caption": "Rain"}
    (prompt,) = read_text_as_prompts(tmp_path, "a.jsonl", json.dumps(row))
    (tmp_path / "clips.jsonl").write_text(
        json.dumps(build_clip_row(prompt, str(DATA_DIRECTORY / "garden.flac")))
    )
    ((source, _),) = read_clips(tmp_path)
    assert len(read_audio(source)[0]) == len(read_audio(DATA_DIRECTORY / "garden.flac")[0])


@pytest.mark.parametrize("column", ["Language", "LANG", "locale", "Language code"])
def test_read_prompts_copies_language_column_to_metadata(tmp_path, column):
    first, second = read_text_as_prompts(tmp_path, "a.csv", f"caption,{column}\nRain,de\nWind,")
    assert first.metadata == {column: "de", "language": "de"}
    assert second.metadata == {}


def test_read_clips_defaults_offset_to_zero_when_other_row_has_offset(tmp_path):
    audio = DATA_DIRECTORY / "garden.flac"
    text = f"audio,caption,Offset,duration\n{audio},Rain,,0.25\n{audio},Wind,0.25,0.5"
    write_files(tmp_path, {"clips.csv": text})
    full_audio, sample_rate = read_audio(audio)
    first, second = (read_audio(source)[0] for source, _ in read_clips(tmp_path))
    assert [*first, *second] == list(full_audio[: len(first) + len(second)])
    durations = (len(first) / sample_rate, len(second) / sample_rate)
    assert durations == pytest.approx((0.25, 0.5), abs=1e-3)


@pytest.mark.parametrize("line", ["Go home.|LJ001-0001", "go home|a.wav"])
def test_file_list_reader_rejects_text_in_first_column(tmp_path, line):
    with pytest.raises(VoxrlError, match=r"line 1: expected name\|text"):
        read_text_as_prompts(tmp_path, "metadata.csv", line)


def test_file_list_reader_infers_transcript_when_speaker_cell_is_corrupt(tmp_path):
    text = "a.wav|Please close the gate.|#DIV/0!\nb.wav|Go home now.|1"
    prompts = read_text_as_prompts(tmp_path, "train.txt", text)
    assert [prompt.transcript for prompt in prompts] == ["Please close the gate.", "Go home now."]
