import json
import shutil
from pathlib import Path

import pytest

from clips.prompt_files import read_prompts
from evaluation.result import EvaluationResult
from launch.cli import parse_arguments
from policy.loading import PolicySettings, load_policy_source
from tests.helpers.audio import DATA_DIRECTORY
from voxrl.orchestrator.config import EvaluateRecipe
from voxrl.orchestrator.evaluate import EvaluationJob
from voxrl.orchestrator.recipe_loader import load_recipe
from voxrl.utils.errors import VoxrlError
from voxrl.utils.storage import Storage

ECHO_POLICY = f"{DATA_DIRECTORY}/echo_policy.py:EchoPolicy"
SIMILARITY_RECIPE = "rewards: {speaker_similarity: {cpus: 0.2, options: {model: resemblyzer}}}\n"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("set").mkdir()
    for name in ("garden", "window"):
        shutil.copy(DATA_DIRECTORY / f"{name}.flac", "set")
    Path("set/meta.lst").write_text("a|Where?|garden.flac|Go.\nb|Open.|window.flac|Stop.\n")
    Path("similarity.yaml").write_text(SIMILARITY_RECIPE)


@pytest.fixture
def echo_policy(monkeypatch):
    source = load_policy_source(PolicySettings(use=ECHO_POLICY))
    monkeypatch.setattr("policy.loading.load_policy_source", lambda _: source)


def run_command(*arguments):
    args = parse_arguments(list(map(str, arguments)))
    args.run(args)


def score_similarity(table, capsys):
    capsys.readouterr()
    run_command("score", table, "--recipe", "similarity.yaml")
    lines = capsys.readouterr().out.splitlines()
    return [json.loads(line)["scores"]["speaker_similarity"] for line in lines]


def test_generated_table_can_be_moved_and_scored_without_original_references(echo_policy, capsys):
    with Path("set/meta.lst").open("a") as file:
        file.write("c|Wait.\n")
    options = ("--reference-audio", "set/garden.flac", "--reference-text", "Default.")
    run_command("generate", "set/meta.lst", "-o", "clips", *options)
    shutil.rmtree("set")
    Path("clips").rename("moved")
    rows = list(map(json.loads, Path("moved/clips.jsonl").read_text().splitlines()))
    assert [row["reference_text"] for row in rows] == ["Where?", "Open.", "Default."]
    assert len(list(Path("moved/references").iterdir())) == 2
    assert min(score_similarity("moved/clips.jsonl", capsys)) > 0.8


def test_policy_without_cloning_needs_no_reference_files_and_records_their_paths(caplog, capsys):
    Path("set/garden.flac").rename("garden.flac")
    run_command("generate", "set/meta.lst", "-o", "clips", "--duration", 1, "sampler.steps=2")
    assert "cannot clone voices" in caplog.text
    with pytest.raises(VoxrlError, match=r"clips\.jsonl, line 1: .*set/garden\.flac is missing"):
        score_similarity("clips/clips.jsonl", capsys)
    Path("garden.flac").rename("set/garden.flac")
    assert None not in score_similarity("clips/clips.jsonl", capsys)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--reference-audio", "set/garden.flac"), "cannot clone voices"),
        (("--reference-audio", "missing.wav"), "missing.wav: is missing"),
        (("--reference-text", "Hi."), "needs --reference-audio"),
    ],
)
def test_generate_rejects_unusable_reference_options(options, message):
    with pytest.raises(VoxrlError, match=message):
        run_command("generate", "Rain.", "-o", "a.wav", *options)


def test_generate_rejects_reference_option_that_no_row_uses(echo_policy):
    with pytest.raises(VoxrlError, match="would be unused"):
        run_command("generate", "set/meta.lst", "-o", "out", "--reference-audio", "set/window.flac")


def test_score_rejects_table_without_references():
    Path("set/clips.csv").write_text("audio,caption\ngarden.flac,Rain.\n")
    with pytest.raises(VoxrlError, match="Add the column reference_audio"):
        run_command("score", "set/clips.csv", "--recipe", "similarity.yaml")


def test_seed_tts_recipe_uses_speaker_model_only_with_references():
    def create_job(text, *overrides):
        Path("set/meta.lst").write_text(text)
        recipe = load_recipe(EvaluateRecipe, "evaluate", "seed-tts", list(overrides))
        prompts = read_prompts(Path("set/meta.lst"))
        return EvaluationJob(recipe, {"after": "builtin:starter"}, prompts, None)

    job = create_job("a|Hi.|garden.flac|Go.")
    assert list(job.reward_specs) == ["linguistic", "speaker_similarity"]
    assert job.prompts[0].reference.text == "Hi."
    with pytest.raises(VoxrlError, match=r"meta\.lst, line 1: .*missing\.wav is missing"):
        create_job("a|Hi.|missing.wav|Go.")
    for job in (
        create_job("a|Go."),
        create_job("a|Hi.|missing.wav|Go.", "rewards.speaker_similarity=null"),
    ):
        assert list(job.reward_specs) == list(job.recipe.rewards) == ["linguistic"]


@pytest.mark.drill
def test_run_resumes_with_moved_references_and_rejects_changed_ones(capsys):
    def write_table(path):
        rows = (f"Say number {index}.,{path},Where?\n" for index in range(24))
        Path("set/prompts.csv").write_text("transcript,ref_audio,ref_text\n" + "".join(rows))

    Path("train.yaml").write_text(
        f"{SIMILARITY_RECIPE}policy: {{use: '{ECHO_POLICY}'}}\nprompts: set/prompts.csv\n"
        "rollout: {prompts_per_step: 2, group_size: 4, cpus: 0.2}\nlearner: {cpus: 0.2}\n"
    )
    write_table("garden.flac")
    run_command("train", "train.yaml", "--out", "run", "steps=1")
    Path("set/garden.flac").rename("moved.flac")
    write_table("../moved.flac")
    run_command("train", "train.yaml", "--out", "run", "steps=2")
    shutil.copy("set/window.flac", "moved.flac")
    with pytest.raises(VoxrlError, match=r"cannot resume run: .*prompts"):
        run_command("train", "train.yaml", "--out", "run", "steps=3")

    run_command(
        *("evaluate", "run", "--prompts", "set/prompts.csv", "--recipe", "similarity.yaml"),
        *("--out", "evaluation", "count=3", "timed_prompts=1", "rollout.cpus=0.2"),
    )
    assert "speaker_similarity" in EvaluationResult.read(Storage("evaluation")).metrics
    shutil.rmtree("set")
    Path("moved.flac").unlink()
    for table in map(
        Path, ("run/samples/after/clips.jsonl", "evaluation/samples/after/clips.jsonl")
    ):
        lines = table.read_text().splitlines()
        stored_scores = [json.loads(line)["scores"]["speaker_similarity"] for line in lines]
        assert min(stored_scores) > 0.8 and max(map(len, lines)) < 1000
        assert score_similarity(table, capsys) == pytest.approx(stored_scores, abs=1e-5)
