"""Argument parsing, lazy imports and error messages of the command line."""

import importlib.metadata
import json
import subprocess
import sys

import pytest

from launch.cli import parse_arguments
from tests.helpers.process import SMOKE_RECIPE, run_voxrl


def test_help_does_not_import_heavy_dependencies():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "launch", "--help"],
        capture_output=True,
        text=True,
    )
    assert "pretrain" in result.stdout
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert not imported_modules & {"torch", "ray", "transformers", "deepspeed"}


def test_version_option_prints_installed_version():
    assert run_voxrl("--version").stdout == f"voxrl {importlib.metadata.version('voxrl')}\n"


def test_parse_arguments_requires_output_directory_except_for_dry_run(capsys):
    assert parse_arguments(["train", "r", "--dry-run"]).out is None
    with pytest.raises(SystemExit):
        parse_arguments(["train", "r"])
    assert "required: --out" in capsys.readouterr().err


def test_parse_arguments_accepts_overrides_before_and_after_options():
    assert parse_arguments(["train", "r", "a=1", "--out", "o", "b=2"]).overrides == ["a=1", "b=2"]


def test_prompts_command_prints_parsed_prompts(tmp_path):
    caption = "Total duration 3s. He says: 'Go' (1-2s)."
    (tmp_path / "prompts.txt").write_text(caption)
    assert json.loads(run_voxrl("prompts", tmp_path / "prompts.txt").stdout) == {
        "id": "1",
        "caption": caption,
        "duration": 3,
        "speech": [{"text": "Go", "start": 1, "end": 2}],
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["prompts", "missing.csv"], "missing.csv: No such file"),
        (["generate", "Rain.", "-o", "a.txt"], "end the name in .wav"),
        (["generate", "Rain.", "-o", "a.wav", "--arousal", "-1"], "no realization latent"),
        (["generate", "missing.csv", "-o", "clips"], "missing.csv: No such file"),
        (
            ["generate", SMOKE_RECIPE.with_name("quick-prompts.txt"), "-o", "a.wav"],
            "give -o a directory",
        ),
        (["train", SMOKE_RECIPE, "--out", "."], "holds files that do not belong to a"),
        (
            ["train", SMOKE_RECIPE, "--out", "run", "rewards.a.use=http://h/?key=abcd", "x={"],
            "cannot apply",
        ),
        (["train", SMOKE_RECIPE, "--out", "run"], "rewards.py would shadow"),
        (
            ["train", SMOKE_RECIPE, "--out", "runtime_resources/working_dir_files/x/run"],
            "temporary copy",
        ),
    ],
)
def test_invalid_command_prints_one_line_error_without_secrets(tmp_path, arguments, message):
    (tmp_path / "rewards.py").touch()
    (line,) = run_voxrl(*arguments, cwd=tmp_path, expect_success=False).stderr.splitlines()
    assert message in line and "abcd" not in line
