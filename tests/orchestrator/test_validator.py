"""Early stopping of a run whose validation reward regresses, and logging to W&B."""

import json
from types import SimpleNamespace

import pytest

from policy.store import StoredPolicy
from tests.helpers.process import SMOKE_RECIPE, read_metrics, run_voxrl
from voxrl.orchestrator.config import WandbSettings
from voxrl.orchestrator.run_directory import RunDirectory
from voxrl.orchestrator.wandb_logger import open_wandb_run
from voxrl.utils.storage import Storage


@pytest.fixture(scope="module")
def stopped_run(tmp_path_factory):
    """A run that diverges. It also covers LoRA and W&B, because each end-to-end run is slow."""
    root = tmp_path_factory.mktemp("early_stopping")
    prompt_file, directory = root / "guard.txt", root / "run"
    prompt_file.write_text("".join(f"Total duration 0.5s. Birds {index}.\n" for index in range(12)))
    arguments = (
        *("train", SMOKE_RECIPE, "--out", directory, f"guard.prompts={prompt_file}"),
        *("guard.every=3", "optimizer.learning_rate=0.3", "lora.rank=2", "wandb.project=test"),
    )
    error_message = run_voxrl(*arguments, expect_success=False).stderr.splitlines()[-1]
    return SimpleNamespace(
        arguments=arguments,
        directory=directory,
        error_message=error_message,
        step_count=len(read_metrics(directory)),
    )


def test_validator_stops_run_and_exports_initial_policy_when_reward_regresses(stopped_run):
    directory, step_count = stopped_run.directory, stopped_run.step_count
    assert stopped_run.error_message.startswith(
        "voxrl: stopped early, since held-out reward went from"
    )
    assert step_count < 12
    exported_digest = StoredPolicy.load(directory).compute_digest()
    assert exported_digest == StoredPolicy.load("starter").compute_digest()
    assert StoredPolicy.load(directory / "last-policy").compute_digest() != exported_digest
    assert json.loads((directory / "evaluation.json").read_text())["metrics"]["reward"]["gain"] == 0
    assert "Stopped early by validation" in (directory / "report.html").read_text()
    (wandb_log,) = directory.glob("wandb/offline-run-*/*.wandb")
    assert b"guard/reward" in wandb_log.read_bytes()
    lora_weights_file = directory / f"checkpoints/step-{step_count:08d}/policy.safetensors"
    assert lora_weights_file.stat().st_size < 1e6


@pytest.mark.drill
def test_resume_takes_no_step_after_early_stopping(stopped_run):
    result = run_voxrl(*stopped_run.arguments, expect_success=False)
    assert result.stderr.splitlines()[-1] == stopped_run.error_message
    assert len(read_metrics(stopped_run.directory)) == stopped_run.step_count


def test_each_run_directory_has_its_own_wandb_run(tmp_path):
    def open_run(name):
        directory = RunDirectory(Storage(str(tmp_path / name)), None, tmp_path / name)
        directory.log_directory.mkdir()
        return open_wandb_run(WandbSettings(project="test"), directory, {})

    with open_run("first") as log_first, open_run("second") as log_second:
        log_first(1, {"first_metric": 1})
        log_second(1, {"second_metric": 1})
    (log_file,) = tmp_path.glob("second/wandb/offline-run-*/*.wandb")
    assert b"second_metric" in log_file.read_bytes()
    assert b"first_metric" not in log_file.read_bytes()
