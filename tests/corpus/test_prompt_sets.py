"""Tests of `corpus prompts`."""

import json
import re
from collections import Counter

import pytest

from clips.captions import classify_prompt
from clips.prompt_files import read_prompts
from clips.splits import collect_sentences
from corpus.prompt_deduplication import compute_scene_key
from corpus.prompt_sets import PROMPTS_FILENAME, PromptSetSettings, build_prompt_set
from tests.helpers.audio import run_stage_in_process
from tests.helpers.chat_server import serve_chat
from voxrl.orchestrator.recipe_loader import load_recipe
from voxrl.utils.builtin_files import CONFIGS_DIRECTORY
from voxrl.utils.errors import VoxrlError

BENCHMARK_FILE = CONFIGS_DIRECTORY / "prompts/benchmark.jsonl"


def build_prompts(output_directory, pools=(), held_out=(), **settings):
    build_prompt_set(
        pools, held_out, output_directory, PromptSetSettings(**settings), run_stage_in_process
    )
    return read_prompts(output_directory / PROMPTS_FILENAME)


def test_builtin_benchmark_has_unique_timed_prompts_and_matches_recipe(tmp_path):
    prompts = read_prompts(BENCHMARK_FILE)
    assert len({prompt.transcript for prompt in prompts}) == len(prompts) == 1000
    assert len({prompt.metadata["domain"] for prompt in prompts}) == 12
    assert all(
        prompt.intervals and prompt.metadata["keyword"] in prompt.transcript for prompt in prompts
    )
    recipe = load_recipe(PromptSetSettings, "prompt-sets", "benchmark")
    assert build_prompts(tmp_path, **recipe.model_dump()) == prompts


def test_generated_prompts_follow_mix_and_durations_and_exclude_held_out(tmp_path):
    prompts = build_prompts(tmp_path, held_out=[BENCHMARK_FILE], count=100)
    held_out = read_prompts(BENCHMARK_FILE)
    kind_counts = Counter(map(classify_prompt, prompts))
    assert kind_counts == {"speech_and_scene": 44, "speech_only": 22, "sound_only": 34}
    assert all(10 <= prompt.duration <= 30 for prompt in prompts)
    assert not set(map(compute_scene_key, prompts)) & set(map(compute_scene_key, held_out))
    assert not collect_sentences(prompts) & collect_sentences(held_out)


def test_sampled_prompts_follow_durations_and_exclude_held_out_variants(tmp_path):
    pool, held_out = tmp_path / "pool.txt", tmp_path / "held_out.txt"
    held_out.write_text("A man says: 'It's late!' (from 1s to 2s), while dogs bark in the rain.")
    pool.write_text(
        "A girl shouts: “its LATE”.\nThe sound of rain and a dog barking (0-3 s).\n"
        "Total duration 4s. Wind howls.\nWind howls.\nA bell rings (from 1s to 40s).\n"
        "Total duration 12s. She says: 'Total duration 3s' (from 9s to 11s).\n"
    )
    mix = {"speech_and_scene": 0, "speech_only": 1, "sound_only": 1}
    prompts = build_prompts(tmp_path / "a", [pool], [held_out], count=2, mix=mix)
    prompts_by_kind = {classify_prompt(prompt): prompt for prompt in prompts}
    assert prompts_by_kind["sound_only"].caption == "Wind howls."
    assert 10 <= prompts_by_kind["sound_only"].duration <= 30
    assert prompts_by_kind["speech_only"].transcript == "Total duration 3s"
    assert prompts_by_kind["speech_only"].duration == 12
    with pytest.raises(VoxrlError, match=r"found 1 sound_only prompts, and need 2.*held-out scene"):
        build_prompts(tmp_path / "b", [pool], [held_out], count=2, mix=mix | {"speech_only": 0})


def test_sampling_excludes_validation_and_test_sentences(tmp_path):
    pool = tmp_path / "pool.csv"
    pool.write_text(
        "caption,split\nHe says: 'Go.',test\nShe says: 'GO!',train\nHe says: 'Wait.',Dev\n"
        "He says: 'Stop.',\nTotal duration 3s. Rain falls.,eval\nRain falls.,\nWind howls.,train\n"
    )
    mix = {"speech_and_scene": 0, "speech_only": 1, "sound_only": 1}
    for name, held_out in {"a": [], "b": [pool]}.items():
        prompts = build_prompts(tmp_path / name, [pool], held_out, count=2, mix=mix)
        assert {prompt.caption for prompt in prompts} == {"He says: 'Stop.'", "Wind howls."}
    for kind in ("speech_only", "sound_only"):
        with pytest.raises(VoxrlError, match=f"found 1 {kind} prompts"):
            build_prompts(tmp_path / kind, [pool], count=2, mix=dict.fromkeys(mix, 0) | {kind: 1})


def test_writer_replaces_rejected_prompts_until_count_is_reached(tmp_path):
    def create_reply(instruction):
        keyword = re.search('with "(.*?)"', instruction)
        if not keyword or len(requests) % 3 == 0:
            return json.dumps({"caption": "A man says: 'Nothing.' (from 1s to 20s)."})
        caption = f'She says: "Get {keyword[1]}!" (from 1s to 2s), while rain falls.'
        return json.dumps({"caption": caption})

    with serve_chat(create_reply) as (endpoint, requests):
        mix = {"speech_only": 0, "sound_only": 0}
        prompts = build_prompts(tmp_path, count=12, mix=mix, durations=(10, 10), writer=endpoint)
    assert len({prompt.transcript for prompt in prompts}) == 12
    assert all(prompt.metadata["keyword"] in prompt.transcript for prompt in prompts)
