"""Training, validation and test prompts, as `train` and `evaluate` choose them."""

import itertools
import random

import pytest

from clips.caption_templates import normalize_text
from clips.prompt_files import read_prompts
from tests.helpers.audio import DATA_DIRECTORY
from voxrl.orchestrator.config import TrainRecipe
from voxrl.orchestrator.prompt_splits import PromptSplits, read_evaluation_prompts
from voxrl.orchestrator.recipe_loader import load_recipe
from voxrl.utils.errors import VoxrlError
from voxrl.utils.jsonl import write_jsonl
from voxrl.utils.seeding import derive_seed


def make_rows(indices, **columns):
    return [{"caption": f"A man says: 'Line {index}.'", **columns} for index in indices]


def get_ids(prompts):
    return [prompt.id for prompt in prompts]


def get_utterances(prompts):
    return {normalize_text(utterance.text) for prompt in prompts for utterance in prompt.speech}


def assert_disjoint(splits):
    utterance_sets = [
        get_utterances(split) for split in (splits.train, splits.validation, splits.test)
    ]
    assert all(utterance_sets)
    assert not any(first & second for first, second in itertools.combinations(utterance_sets, 2))


def split_prompts(file, **settings):
    return PromptSplits.from_recipe(
        TrainRecipe(prompts=file, steps=1, rewards={"semantic": {}}, **settings)
    )


@pytest.fixture
def write_table(tmp_path):
    def write_rows(rows, name="prompts"):
        write_jsonl(tmp_path / f"{name}.jsonl", rows)
        return tmp_path / f"{name}.jsonl"

    return write_rows


@pytest.mark.parametrize("prompt_count", [20, 33, 79, 80, 83, 87, 88])
def test_splits_are_disjoint_when_file_is_small(write_table, prompt_count):
    splits = split_prompts(write_table(make_rows(range(prompt_count))))
    assert_disjoint(splits)
    assert len(splits.train) + len(splits.validation) + len(splits.test) == prompt_count


@pytest.mark.parametrize(
    ("sentence_count", "sentences_per_prompt"), [(3, 1), (5, 1), (60, 1), (300, 2)]
)
def test_splits_are_disjoint_when_sentences_repeat_with_different_punctuation(
    write_table, sentence_count, sentences_per_prompt
):
    rng = random.Random(0)
    utterances = (
        f"He says: 'Line {index % sentence_count}{rng.choice('.!?')}'"
        for index in rng.sample(range(300 * sentences_per_prompt), 300 * sentences_per_prompt)
    )
    captions = map(" ".join, itertools.batched(utterances, sentences_per_prompt, strict=True))
    assert_disjoint(split_prompts(write_table({"caption": caption} for caption in captions)))


def test_split_column_assigns_rows_and_removes_overlap_from_training(write_table, caplog):
    rows = make_rows(range(4)) + make_rows(range(4, 9), split="Train")
    rows += make_rows([8, 9, 10], split="dev") + make_rows([0, 10, 11], split="test-clean")
    file = write_table(rows)
    splits = split_prompts(file)
    assert get_ids(splits.train) == list("2345678")
    assert (get_ids(splits.validation), get_ids(splits.test)) == (["10", "11"], ["13", "14", "15"])
    assert "removed 2 of 9 training prompts" in caplog.text
    assert split_prompts(file, guard={"prompts": file}, held_out={"prompts": file}) == splits
    assert split_prompts(file, guard=None, held_out=None).train == splits.train
    assert read_evaluation_prompts(file) == splits.test


def test_overlap_between_prompt_files_is_removed(write_table):
    file = write_table([*make_rows(range(6)), {"caption": "Rain falls."}])
    validation_file = write_table(make_rows([4, 7, 8]), "validation")
    test_file = write_table([*make_rows([5, 8]), {"caption": "rain falls"}], "test")
    splits = split_prompts(
        file, guard={"prompts": validation_file}, held_out={"prompts": test_file}
    )
    assert [len(splits.train), len(splits.validation), len(splits.test)] == [4, 2, 3]
    with pytest.raises(VoxrlError, match="no training prompts"):
        split_prompts(file, guard={"prompts": file})
    with pytest.raises(VoxrlError, match="Every validation prompt"):
        split_prompts(file, guard={"prompts": test_file}, held_out={"prompts": test_file})


def test_missing_or_unknown_split_is_rejected(write_table):
    file = write_table(make_rows([1], split="train") + make_rows([2], split="val"))
    with pytest.raises(VoxrlError, match=r"no test rows \(found 1 train, 1 validation\)"):
        split_prompts(file, held_out={"prompts": file})
    with pytest.raises(VoxrlError, match=r"prompts\.jsonl, line 2: unknown split 'tset'"):
        split_prompts(write_table(make_rows([1]) + make_rows([2], split="tset")))


@pytest.mark.parametrize("name", ["quick-prompts.txt", "stored/1/prompts.txt"])
def test_splits_overlap_with_warning_when_file_is_too_small(name, caplog):
    splits = split_prompts(DATA_DIRECTORY / name)
    assert splits.train == read_prompts(DATA_DIRECTORY / name)
    assert splits.count_train_test_overlap() == len(splits.validation) == len(splits.train)
    for split in ("validation", "test"):
        assert f"the {split} prompts are also training prompts" in caplog.text


@pytest.mark.parametrize("name", ["demo", "starter", "brief"])
def test_builtin_recipes_use_prompt_files_unchanged(name):
    recipe = load_recipe(TrainRecipe, "train", name)
    splits = PromptSplits.from_recipe(recipe)
    assert splits.train == read_prompts(recipe.prompts)
    for prompts, section in ((splits.validation, recipe.guard), (splits.test, recipe.held_out)):
        assert prompts == (read_prompts(section.prompts)[: section.count] if section else [])


def test_holdout_selection_matches_stored_fingerprints(write_table):
    splits = split_prompts(write_table(make_rows(index % 450 for index in range(700))))
    assert [len(splits.train), len(splits.validation), len(splits.test)] == [604, 32, 64]
    prompt_ids = get_ids([*splits.train, *splits.validation, *splits.test])
    assert derive_seed(*prompt_ids) == 7648339954938467431
