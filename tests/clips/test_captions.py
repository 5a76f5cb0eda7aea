"""Tests for caption parsing."""

import json
import time
from contextlib import suppress
from dataclasses import asdict, astuple

import pytest

from clips import Utterance
from clips.caption_templates import format_caption, format_speech, normalize_text
from clips.captions import classify_prompt, parse_prompt
from tests.helpers.audio import SHARED_DIRECTORY, needs_shared
from voxrl.utils.errors import VoxrlError


def parse_speech(caption):
    return [astuple(utterance) for utterance in parse_prompt(caption).speech]


@needs_shared
def test_parse_prompt_matches_annotated_examples():
    examples = [
        json.loads(line)
        for line in (SHARED_DIRECTORY / "caption-examples.jsonl").read_text().splitlines()
    ]
    assert examples
    for example in examples:
        prompt = parse_prompt(example["caption"])
        assert prompt.duration == example["duration"]
        assert [asdict(utterance) for utterance in prompt.speech] == example["speech"]


@pytest.mark.parametrize(
    ("caption", "expected_texts"),
    [
        ("A man says: 'I don't know.'", ["I don't know."]),
        ("A man says: ‘It’s the players’ bus!’ and laughs.", ["It’s the players’ bus!"]),
        ("She says 'hello boys' as the owners' chairs creak.", ["hello boys"]),
        ("He says: 'I'm goin' home.'", ["I'm goin' home."]),
        ("He calls: 'Get 'em now!' The girls' dog barks.", ["Get 'em now!"]),
        ("He says:'Run!'", ["Run!"]),
        ("He says: 'Round the corner, please.'", ["Round the corner, please."]),
        ("He says: \"She said 'no' twice.\"", ["She said 'no' twice."]),
        ("Rock 'n' roll from the '80s plays on a 12\" record.", []),
        ("A ball lands with a soft 'thwack'.", []),
        ('A man speaks and a door shuts with a "BANG".', []),
        ("A dog barks: 'Woof, woof!'", []),
        ("A boy shouts 'bang!'", ["bang!"]),
        ("Rain drums on a sign that reads 'No Entry'.", []),
        ("'hello,' a child whispers.", ["hello"]),
        ("A man says 'yes' and then 'no'.", ["yes", "no"]),
        ("Ein Mann sagt: „Guten Tag“.", ["Guten Tag"]),
    ],
)
def test_parse_prompt_distinguishes_speech_from_apostrophes_sounds_and_signs(
    caption, expected_texts
):
    assert [text for text, _, _ in parse_speech(caption)] == expected_texts


@pytest.mark.parametrize(
    "caption",
    [
        "He says: 'Go' (from 1.5s to 3s).",
        "He says: 'Go' (1.5-3 s).",
        "He says: 'Go' [1.5 s – 3.0 s].",
        "He says: 'Go' (1,5 s to 3 s).",
        "He says: 'Go' between 1.5 and 3 seconds.",
        "He says: 'Go' (0:01.5-0:03).",
        "He says: 'Go' (1500 ms to 3000 ms).",
        "He says 'Go' softly, from 1.5 sec until 3 sec.",
        "He says 'Go' at 1.5s for 1.5s.",
        "'Go,' he says (from 1.5s to 3s).",
        "From 1.5s to 3s, he says: 'Go'.",
        "Between 1.5 and 3 seconds he says: 'Go'.",
        "Rain (from 0s to 9s), and a man says (1.5s-3s): 'Go'.",
        "The sound of rain (from 0s to 1s), then he says: 'Go' (from 1.5s to 3s).",
    ],
)
def test_parse_prompt_assigns_span_to_utterance(caption):
    assert parse_speech(caption) == [("Go", 1.5, 3)]


@pytest.mark.parametrize(
    "caption",
    [
        "Rain (from 0s to 3s), a man says: 'Go'.",
        "He says 'Go' over rain (from 0s to 3s).",
        "He says 'Go' in the rain (from 0s to 3s).",
        "He says: 'Go'. From 1s to 2s a bell rings.",
        "He says 'Go' to 2 or 3 people.",
    ],
)
def test_parse_prompt_ignores_span_of_other_event(caption):
    assert parse_speech(caption) == [("Go", None, None)]


def test_parse_prompt_assigns_span_to_only_one_utterance():
    caption = "He says 'A' (1s-2s), she replies 'B'."
    assert parse_speech(caption) == [("A", 1, 2), ("B", None, None)]


@pytest.mark.parametrize(
    ("caption", "duration"),
    [
        ("Duration: 7.5 seconds. Rain.", 7.5),
        ("A 12-second clip of rain.", 12),
        ("He says: 'Total duration 5s.'", None),
    ],
)
def test_parse_prompt_extracts_unquoted_duration(caption, duration):
    assert parse_prompt(caption).duration == duration


@pytest.mark.parametrize(
    ("caption", "message"),
    [
        ("He says: 'Go (from 1s to 2s).", "never closed"),
        ("He says: 'Go' (from 3s to 2s).", "end after the start"),
        ("Total duration 2s. He says: 'Go' (from 1s to 3s).", "exceeds the clip duration"),
        ("Total duration 0s. Rain.", "above 0"),
        ("rain " * 3000, "characters"),
    ],
    ids=range(5),
)
def test_parse_prompt_reports_source_when_caption_is_invalid(caption, message):
    with pytest.raises(VoxrlError, match=f"a.csv, line 7: .*{message}"):
        parse_prompt(caption, source="a.csv, line 7")


@pytest.mark.parametrize(
    "span_text",
    [
        "from one to two seconds",
        "(start: 1s, end: 2s)",
        "from t=1 to t=2",
        "(00:00:01 - 00:00:02,0)",
        "at 1 s and ends at 2 s",
        "starting at 1s, ending at 2s",
        "(1.0, 2.0)",
        "[1–2]",
        "(from second 1 to second 2)",
    ],
)
def test_parse_prompt_accepts_alternative_span_formats(span_text):
    assert parse_prompt(f'A man says "hi" {span_text}.').intervals == [(1, 2)]


@pytest.mark.parametrize("span_text", ["to one or two people", "(1914-1918)", "to 2 to 3 people"])
def test_parse_prompt_ignores_numbers_that_are_not_times(span_text):
    assert not parse_prompt(f'A man says "hi" {span_text}.').intervals


@pytest.mark.parametrize(
    "quotation",
    [
        '"she said “go” to me"',
        '“she said "go" to me”',
        "「she said go to me」",
        "``she said go to me''",
    ],
)
def test_parse_prompt_includes_nested_quotations_in_utterance(quotation):
    prompt = parse_prompt(f"A man says {quotation} in the first 2 seconds.")
    assert (normalize_text(prompt.transcript), prompt.intervals) == ("she said go to me", [(0, 2)])


def test_parse_prompt_rejects_negative_start():
    with pytest.raises(VoxrlError, match="Start at 0"):
        parse_prompt('A man says "hi" (-1s to 2s).')


@pytest.mark.parametrize(
    ("caption", "expected_texts"),
    [
        ("She says: 'The prefix 'un-' means 'not'.'", ["The prefix 'un-' means 'not'."]),
        ("'A tractor idles while a man says: 'Whoa.'", ["Whoa."]),
        ("Children laughing ']}]", []),
        ('"A tractor idles', []),
        ("A man yells “go, go, go!", ["go, go, go!"]),
        ("He says ’Hi boys’ and she says: ’Bye.’", ["Hi boys", "Bye."]),
        ("He says: ‘Go home.‘", ["Go home."]),
        ("Er sagt: »Guten Tag«.", ["Guten Tag"]),
        ("Rock ’n’ roll from the ’80s fills the boys’ room.", []),
        ("'Follow me' calls are made by a bird.", []),
        ('A male is producing "trilling" courtship calls.', []),
        ('A "Sad Trombone" sound effect is played.', []),
        ("Captain 'Red Beard' shouts: 'Fire!'", ["Fire!"]),
        ('"Someone is walking on gravel."', []),
        ("\"A man says: 'Go home.'\"", ["Go home."]),
        ("'Where is the garden?'", ["Where is the garden?"]),
        ("'Hello' calls a man.", ["Hello"]),
        ("A 'hello' is whispered.", ["hello"]),
        ("She greets him with a 'Good morning' at the door.", ["Good morning"]),
    ],
)
def test_parse_prompt_handles_nested_unmatched_and_non_speech_quotes(caption, expected_texts):
    assert [text for text, _, _ in parse_speech(caption)] == expected_texts


def test_parse_prompt_allows_unclosed_quote_when_speech_is_given():
    prompt = parse_prompt("Total duration 3s. He says: 'Go", speech=[Utterance("Go")])
    assert (prompt.duration, classify_prompt(prompt)) == (3, "speech_only")


@pytest.mark.parametrize("repeated_text", ["'", "('s' a", " 'a", ' "a', "-", "says: 'a' "])
@pytest.mark.parametrize(("prefix", "suffix"), [("", ""), ("He says 'a' ", "x (1s to 2s)")])
def test_parse_prompt_has_bounded_cpu_time_when_caption_is_repetitive(
    repeated_text, prefix, suffix
):
    repeat_count = (9998 - len(prefix + suffix)) // len(repeated_text)
    caption = prefix + repeated_text * repeat_count + suffix
    start = time.process_time()
    with suppress(VoxrlError):
        classify_prompt(parse_prompt(caption))
    assert time.process_time() - start < 1


def test_parse_prompt_rejects_lone_surrogate():
    with pytest.raises(VoxrlError, match="lone surrogate"):
        parse_prompt("Rain \udce9")


@pytest.mark.parametrize(
    ("transcript", "ending"),
    [("Go home.", "'Go home.'"), ("Isn't it?", '"Isn\'t it?"'), ("go home", "'go home'.")],
)
def test_generated_caption_has_one_final_punctuation_mark(transcript, ending):
    caption = format_caption(format_speech("A man", transcript))
    assert caption == f"A man says: {ending}" and parse_prompt(caption).transcript == transcript
