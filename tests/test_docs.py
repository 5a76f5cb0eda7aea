"""Check the examples, links and terms of the docs. `make drills` runs the tutorial's commands."""

import itertools
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile
from pydantic import BaseModel

from clips import Clip
from clips.captions import parse_prompt
from corpus.curate import CurateSettings
from corpus.encode import EncodeSettings
from corpus.prompt_sets import PromptSetSettings
from corpus.simulate import SimulateSettings
from docs import make_settings
from launch.cli import parse_arguments
from rewards.registry import RewardSettings, RewardSpec
from rewards.worker import RewardWorker
from tests.helpers.docs import (
    PAGES,
    extract_code_blocks,
    extract_sections,
    extract_shell_lines,
    write_example_files,
)
from tests.helpers.process import REPOSITORY_ROOT
from voxrl.orchestrator.config import EvaluateRecipe, PretrainRecipe, TrainRecipe
from voxrl.orchestrator.generate import GenerateSettings
from voxrl.orchestrator.recipe_loader import load_recipe

DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
SAMPLE_RATE = 24_000
# Maps a subcommand to its settings class and its directory of built-in recipes.
RECIPE_TYPES = {
    "demo": (TrainRecipe, "train"),
    "train": (TrainRecipe, "train"),
    "pretrain": (PretrainRecipe, "pretrain"),
    "evaluate": (EvaluateRecipe, "evaluate"),
    "generate": (GenerateSettings, "generate"),
    "corpus simulate": (SimulateSettings, "simulate"),
    "corpus curate": (CurateSettings, "curate"),
    "corpus encode": (EncodeSettings, "encode"),
    "corpus prompts": (PromptSetSettings, "prompt-sets"),
}
# Each entry is a standard term, the section that explains it, and a setting that it must name.
STANDARD_TERMS = [
    ("fine-tuning", "pretraining.md#supervised-fine-tuning-sft", "policy="),
    ("negative-aware fine-tuning (NFT)", "training.md#post-training", "voxrl train"),
    ("exponential moving average (EMA)", "method.md#ema-weights", "optimizer.ema"),
    ("LoRA", "training.md#lora", "lora.rank"),
    (
        "classifier-free guidance (CFG)",
        "method.md#classifier-free-guidance-cfg",
        "sampler.guidance",
    ),
    ("automatic speech recognition (ASR)", "rewards.md#asr-rewards", "rewards.NAME.options.model"),
    ("reference policy", "method.md#reference-policy-and-kl-penalty", "nft.kl"),
    ("KL penalty", "method.md#reference-policy-and-kl-penalty", "nft.kl"),
    ("old policy", "method.md#old-policy", "nft.anchor_ramp"),
    ("early stopping", "training.md#validation-and-early-stopping", "guard.tolerance"),
    ("reward hacking", "rewards.md#reward-hacking", "rewards.NAME.weight=0"),
    ("advantage", "method.md#advantages", "advantage.scale"),
    ("rollout", "method.md#rollouts", "rollout.group_size"),
]


def extract_commands(page):
    for line in extract_shell_lines(page):
        if match := re.search(r"(?:^\s*|-- +)(?:voxrl|python -m launch) ([^|]*)", line):
            yield shlex.split(match[1].replace("$PWD/", ""), comments=True)


def extract_standalone_generate_commands(page):
    """Yield the `generate` commands that do not depend on a run directory."""
    for argv in extract_commands(page):
        if argv[0] == "generate" and not any(argument.startswith("runs/") for argument in argv):
            yield argv


def extract_generation_examples(page):
    blocks = extract_code_blocks(page, "python")
    return [code for code in blocks if "policy.generate(" in code and "voxrl.train(" not in code]


def extract_reward_examples(page):
    """Map the name of each function or class that a Python example defines to that example."""
    return {
        name: code
        for code in extract_code_blocks(page, "python")
        for name in re.findall(r"(?m)^(?:def|class) (\w+)", code)
    }


def extract_relative_links(page):
    return dict.fromkeys(re.findall(r"\]\((?!http)([^)]*)\)", page.read_text()))


def extract_code_references(page):
    return dict.fromkeys(re.findall(r"`([\w.]+)`\s+in\s+`([\w/]+\.py)`", page.read_text()))


def extract_ray_head_commands(page):
    """Return each `ray start --head` command, paired with the line before it."""
    pairs = itertools.pairwise(["", *extract_shell_lines(page)])
    return [pair for pair in pairs if pair[1].startswith("ray start --head")]


def parametrize_over_pages(name, extract):
    """Create a test case for each item that `extract` finds in a page. Fail if there is none."""
    cases = [
        pytest.param(page, item, id=f"{page.stem}-{index}")
        for page in PAGES
        for index, item in enumerate(extract(page))
    ]
    assert cases, f"{extract.__name__} found nothing in the docs"
    return pytest.mark.parametrize(("page", name), cases)


def load_reward_example(page_name, name, directory):
    file = directory / "example_reward.py"
    file.write_text(extract_reward_examples(DOCS_DIRECTORY / page_name)[name])
    settings = RewardSettings(use=f"{file}:{name}")
    return RewardWorker(RewardSpec.from_settings("rewards.example", settings))


def make_tone_clip(*amplitudes):
    """Return a 500 Hz tone that has each of `amplitudes` for 0.25 s."""
    envelope = np.repeat(amplitudes, SAMPLE_RATE // 4)
    tone = np.sin(2 * np.pi * 500 * np.arange(len(envelope)) / SAMPLE_RATE)
    return Clip((envelope * tone).astype(np.float32), SAMPLE_RATE, parse_prompt("A tone."))


@parametrize_over_pages("argv", extract_commands)
def test_command_has_valid_arguments_and_settings(page, argv, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_example_files(page, tmp_path)
    Path("examples").symlink_to(REPOSITORY_ROOT / "examples")
    args = parse_arguments(argv)
    subcommand = " ".join(argv[:2]) if argv[0] == "corpus" else argv[0]
    if subcommand in RECIPE_TYPES:
        load_recipe(*RECIPE_TYPES[subcommand], getattr(args, "recipe", None), args.overrides)
    else:
        assert subcommand in ("check-policy", "export", "report", "score")


@parametrize_over_pages("argv", extract_standalone_generate_commands)
def test_generate_command_writes_audio(page, argv, tmp_path, monkeypatch, capfdbinary):
    monkeypatch.chdir(tmp_path)
    Path("prompts.csv").write_text("caption,duration\nThe sound of ocean waves.,1\n")
    args = parse_arguments(argv)
    args.run(args)
    if args.output == Path("-"):
        assert any(capfdbinary.readouterr().out)
    else:
        file = args.output if args.output.suffix else args.output / "0001.wav"
        assert soundfile.read(file)[0].any()


@parametrize_over_pages("code", extract_generation_examples)
def test_generation_example_produces_audio(page, code):
    namespace = {}
    exec(compile(code, page, "exec"), namespace)
    assert namespace["clip"].audio.any()


@pytest.mark.drill
def test_api_example_trains_and_generates(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = extract_code_blocks(DOCS_DIRECTORY / "python-api.md", "python")
    exec(code, namespace := {"__name__": "__main__"})
    assert namespace["result"].evaluation.metrics["quiet"].get_change() == "better"
    assert namespace["clip"].audio.any()


@pytest.mark.parametrize("page_name", ["rewards.md", "tutorial.md"])
def test_quiet_example_scores_negative_peak(page_name, tmp_path):
    worker = load_reward_example(page_name, "quiet", tmp_path)
    scores = worker.compute_scores([make_tone_clip(0.1, 0.2), make_tone_clip(0.8, 0.4)])
    assert [score.value for score in scores] == pytest.approx([-0.2, -0.8])


def test_segment_example_scores_each_quarter(tmp_path):
    worker = load_reward_example("rewards.md", "quiet_by_quarter", tmp_path)
    clips = [make_tone_clip(0.1, 0.2, 0.3, 0.4), make_tone_clip(0.8, 0.6, 0.4, 0.2)]
    rising, falling = worker.compute_scores(clips)
    expected_parts = [(0, 0.25, -0.1), (0.25, 0.5, -0.2), (0.5, 0.75, -0.3), (0.75, 1, -0.4)]
    np.testing.assert_allclose(rising.parts, expected_parts, rtol=1e-6)
    assert [part.value for part in falling.parts] == pytest.approx([-0.8, -0.6, -0.4, -0.2])
    assert [rising.value, falling.value] == pytest.approx([-0.25, -0.5])


def test_differentiable_example_returns_negative_power_and_its_gradient(tmp_path):
    worker = load_reward_example("rewards.md", "Quiet", tmp_path)
    clips = [make_tone_clip(0.2, 0.2), make_tone_clip(0.6, 0.6)]
    expected_scores = pytest.approx([-(0.2**2) / 2, -(0.6**2) / 2], rel=1e-3)
    assert [score.value for score in worker.compute_scores(clips)] == expected_scores
    scores, gradients = worker.compute_scores_and_gradients(clips)
    assert [score.value for score in scores] == expected_scores
    for clip, gradient in zip(clips, gradients, strict=True):
        expected_gradient = -2 * clip.audio / len(clip.audio)
        error = np.linalg.norm(gradient - expected_gradient)
        assert error < 0.01 * np.linalg.norm(expected_gradient)


def test_python_examples_all_have_a_test():
    # test_custom_policy_example.py compares that page's code with the example file.
    pages = [page for page in PAGES if page.name != "custom-policies.md"]
    reward_names = {(page.name, name) for page in pages for name in extract_reward_examples(page)}
    assert reward_names == {
        ("rewards.md", "quiet"),
        ("rewards.md", "quiet_by_quarter"),
        ("rewards.md", "Quiet"),
        ("tutorial.md", "quiet"),
        ("python-api.md", "quiet"),
    }
    for page in pages:
        tested = {*extract_generation_examples(page), *extract_reward_examples(page).values()}
        assert set(extract_code_blocks(page, "python")) == tested, page.name


@parametrize_over_pages("link", extract_relative_links)
def test_link_target_exists(page, link):
    path, _, anchor = link.partition("#")
    file = page.parent / path if path else page
    assert file.exists()
    if anchor:
        assert anchor in extract_sections(file)


@parametrize_over_pages("reference", extract_code_references)
def test_code_reference_is_defined(page, reference):
    qualified_name, path = reference
    source = (REPOSITORY_ROOT / path).read_text()
    for name in qualified_name.split("."):
        assert re.search(rf"(def|class) {name}\b", source), f"{path} does not define {name}"


def test_readme_links_every_page():
    links = set(extract_relative_links(REPOSITORY_ROOT / "README.md"))
    assert {f"docs/{page.name}" for page in DOCS_DIRECTORY.glob("*.md")} <= links


@pytest.mark.parametrize(
    ("term", "location", "setting"), STANDARD_TERMS, ids=[entry[0] for entry in STANDARD_TERMS]
)
def test_standard_term_is_explained_with_its_setting(term, location, setting):
    page_name, anchor = location.split("#")
    section = " ".join(extract_sections(DOCS_DIRECTORY / page_name)[anchor].split())
    assert term.lower() in section.lower()
    assert f"`{setting}`" in section


def test_settings_page_is_current():
    expected = make_settings.render_page()
    assert (DOCS_DIRECTORY / "settings.md").read_text() == expected, "run `make docs`"


class CommentedSettings(BaseModel):
    trailing: int = 0  # at the end
    uncommented: str = "a # b"
    # first line,
    # second line
    leading: int = 0
    wrapped: tuple[int, ...] = (
        1,
        2,
    )  # after the last line
    opening: tuple[int, ...] = (  # on the first line
        1,
        2,
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("trailing", "at the end"),
        ("uncommented", ""),
        ("leading", "first line, second line"),
        ("wrapped", "after the last line"),
        ("opening", "on the first line"),
    ],
)
def test_read_field_comment_returns_leading_or_inline_comment(name, expected):
    assert make_settings.read_field_comment(CommentedSettings, name) == expected


@parametrize_over_pages("commands", extract_ray_head_commands)
def test_ray_head_setup_disables_metadata_requests_and_keeps_existing_config(
    page, commands, tmp_path
):
    setup_command, start_command = commands
    config = tmp_path / "ray_bootstrap_config.yaml"
    assert config.name in setup_command and "--disable-usage-stats" in start_command
    for expected in ("{}\n", "cluster_name: mine\n"):
        subprocess.run(["sh", "-c", setup_command], env={"HOME": str(tmp_path)}, check=True)
        assert config.read_text() == expected
        config.write_text("cluster_name: mine\n")
