"""End-to-end tests of the Python API, and of what a researcher does with a finished run."""

import functools
import json
import logging
import os
import subprocess
import sys
import threading
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import pytest
import ray
import soundfile
import yaml
from huggingface_hub import ModelCard

import voxrl
from policy.store import StoredPolicy
from tests.helpers.audio import make_clip
from tests.helpers.process import SMOKE_RECIPE, read_metrics, run_voxrl
from voxrl.runtime.cluster import connect_to_ray
from voxrl.utils.object_reference import ObjectReference

# As in a notebook: Ray is imported first, an event loop is running, and the reward is in __main__.
NOTEBOOK_SOURCE = """
import asyncio, functools, json, os, signal, sys
import numpy as np
import ray
import voxrl

@functools.cache
def get_offset():
    return 5

def quiet(clips):
    assert os.environ["RAY_AUTH_MODE"] == "token"
    assert ray.util.get_node_ip_address() == "127.0.0.1" and "torch" not in sys.modules
    return [get_offset() - np.log(clip.audio.std() + 1e-5) for clip in clips]

async def run_cell():
    handler = signal.getsignal(signal.SIGINT)
    recipe = {
        "extends": sys.argv[1],
        "rewards": {"quiet": quiet},
        "guard": {"every": 2, "log_only": True},
        "lora": {"rank": 2},
        "rollout_logs": {"audio": True},
    }
    overrides = ["steps=3", "checkpoints={every: 1, keep: all}", "optimizer.learning_rate=0.003"]
    result = voxrl.train(recipe, overrides=overrides, output_directory="run")
    assert signal.getsignal(signal.SIGINT) is handler
    assert not ray.is_initialized() and os.environ["RAY_AUTH_MODE"] == "disabled"
    gain = result.evaluation.metrics["quiet"].gain
    print(json.dumps([result.policy_directory, result.policy_step, result.metrics, gain]))

asyncio.run(run_cell())
"""


def compute_peaks(clips, scale=1):
    return [scale * abs(clip.audio).max() for clip in clips]


def compute_digest(location):
    return StoredPolicy.load(location).compute_digest()


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    root = tmp_path_factory.mktemp("notebook")
    environment = {name: value for name, value in os.environ.items() if "RAY_" not in name}
    process = subprocess.run(
        [sys.executable, "-c", NOTEBOOK_SOURCE, SMOKE_RECIPE],
        capture_output=True,
        text=True,
        cwd=root,
        env=environment | {"RAY_AUTH_MODE": "disabled"},
        timeout=600,
    )
    assert process.returncode == 0, process.stderr
    return SimpleNamespace(
        directory=root / "run", result=json.loads(process.stdout), stderr=process.stderr
    )


def test_import_loads_no_heavy_dependency():
    source = "import sys, voxrl; print(*{'torch', 'ray', 'numpy', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", source]).strip() == b""


def test_api_names_user_module_that_shadows_a_package(tmp_path):
    (tmp_path / "rewards.py").touch()
    command = [sys.executable, "-c", "import voxrl; voxrl.load_policy('starter')"]
    stderr = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path).stderr
    assert "rewards.py shadows voxrl's 'rewards' package" in stderr


def test_train_returns_result_and_logs_each_step_and_validation(notebook):
    policy_directory, policy_step, metrics, gain = notebook.result
    assert (policy_directory, policy_step) == ("run/policy", 3) and gain != 0
    assert metrics == read_metrics(notebook.directory)
    assert "guard_initial/quiet" in metrics[0] and "guard/quiet" in metrics[1]
    for step in (1, 2, 3):
        assert f"voxrl: training: step {step}/3, reward/total " in notebook.stderr
    assert notebook.stderr.count("voxrl: validation at step 2: reward ") == 1


def test_rollout_log_reproduces_scores_advantages_and_audio(notebook):
    lines = (notebook.directory / "rollouts/step-00000001.jsonl").read_text().splitlines()
    rows = list(map(json.loads, lines))
    expected_mean = read_metrics(notebook.directory)[0]["reward/total"]
    assert len(rows) == 12 and fmean(row["reward"] for row in rows) == pytest.approx(expected_mean)
    scores = np.array([row["scores"]["quiet"] for row in rows[:4]])
    expected_advantages = (scores - scores.mean()) / scores.std()
    assert [row["advantage"] for row in rows[:4]] == pytest.approx(expected_advantages)

    row, sampler = rows[5], yaml.safe_load(SMOKE_RECIPE.read_text())["sampler"]
    policy = voxrl.load_policy("starter", {"sampler": sampler})
    expected_audio = policy.generate(row["caption"], row["seed"]).audio
    audio, _ = soundfile.read(notebook.directory / "rollouts" / row["audio"])
    np.testing.assert_allclose(audio, expected_audio, atol=1e-3)
    assert "Worst groups" in (notebook.directory / "report.html").read_text()


def test_each_lora_checkpoint_loads_as_policy(notebook):
    checkpoints = notebook.directory / "checkpoints"
    digests = [compute_digest(checkpoints / f"step-{step}") for step in (1, 2, 3)]
    assert len({*digests, compute_digest("starter")}) == 4
    assert digests[-1] == compute_digest(notebook.directory)
    with pytest.raises(voxrl.VoxrlError, match=r"no checkpoint of step 4\. Its steps are: 1, 2, 3"):
        voxrl.load_policy(checkpoints / "step-00000004")


def test_export_writes_step_with_model_card_and_keeps_existing_files(notebook, tmp_path):
    run_voxrl("export", notebook.directory, "--step", 2, "-o", tmp_path / "second")
    voxrl.export(notebook.directory, output_directory=tmp_path / "result")
    expected_digest = compute_digest(notebook.directory / "checkpoints/step-00000002")
    assert compute_digest(tmp_path / "second") == expected_digest
    assert compute_digest(tmp_path / "result") == compute_digest(notebook.directory)
    second, result = (
        ModelCard.load(tmp_path / name / "README.md") for name in ("second", "result")
    )
    assert second.data.pipeline_tag == "text-to-audio" and "quiet: 1.0" in second.text
    assert "step: 2" in second.text and "Evaluation" not in second.text
    assert "95% interval" in result.text and str(SMOKE_RECIPE.parent) not in result.text
    with pytest.raises(voxrl.VoxrlError, match="is not empty"):
        voxrl.export(notebook.directory, output_directory=tmp_path / "second")


def test_stored_recipe_asks_for_its_python_reward(notebook):
    with pytest.raises(voxrl.VoxrlError, match=r"quiet\.use was the Python object <object quiet>"):
        voxrl.train(notebook.directory / "config.yaml", output_directory=notebook.directory)


def test_evaluate_uses_existing_connection_and_releases_its_resources(notebook, tmp_path):
    with connect_to_ray():
        free_cpus = ray.available_resources()["CPU"]
        result = voxrl.evaluate(
            notebook.directory / "checkpoints/step-3",
            overrides=["timed_prompts=0"],
            prompts=SMOKE_RECIPE.with_name("quick-prompts.txt"),
            output_directory=tmp_path,
            rewards={"peak": functools.partial(compute_peaks, scale=2)},
        )
        assert ray.available_resources()["CPU"] == free_cpus
    scores = voxrl.score(tmp_path / "samples/after", rewards={"peak": compute_peaks})
    assert [item.audio for item in scores] == [f"000{index}.wav" for index in range(1, 5)]
    assert result.metrics["peak"].after == pytest.approx(2 * fmean(item.reward for item in scores))
    assert "reward = peak" in str(result)


def test_score_calls_the_reward_object_itself_on_clips_in_memory():
    lock, durations = threading.Lock(), []

    def record_durations(clips):
        with lock:
            durations.extend(clip.duration for clip in clips)
        return [None] * len(clips)

    rewards = {"peak": {"use": compute_peaks, "weight": 2}, "spy": record_durations}
    (result,) = voxrl.score([make_clip(np.full(24_000, 0.25), "Rain.")], rewards=rewards)
    assert result == voxrl.ClipScores(None, {"peak": 0.25, "spy": None}, 0.5, {})
    assert durations == [1]


def test_api_redacts_secrets_from_output_logs_and_errors(capsys, caplog):
    def leak_key(clips, api_key):
        print("calling with", api_key)
        logging.getLogger("voxrl").warning("calling with %s", api_key)
        raise ValueError(api_key)

    rewards = {"a": {"use": leak_key, "options": {"api_key": "hunter4444"}}}
    with pytest.raises(voxrl.VoxrlError, match="ValueError: <redacted>"):
        voxrl.score([make_clip(np.zeros(10), "Rain.")], rewards=rewards)
    assert capsys.readouterr().out == "calling with <redacted>\n"
    assert caplog.messages == ["calling with <redacted>"]


def test_object_name_depends_on_bound_arguments_except_secrets():
    def get_name(**arguments):
        return ObjectReference.from_object(functools.partial(compute_peaks, **arguments))

    assert get_name(scale=1, api_key="first") == get_name(scale=1, api_key="second")
    assert get_name(scale=1) != get_name(scale=2)


def test_train_rejects_unserializable_reward_before_writing(tmp_path):
    lock = threading.Lock()
    with pytest.raises(voxrl.VoxrlError, match=r"rewards.a: <object <lambda>> cannot be sent"):
        voxrl.train(SMOKE_RECIPE, rewards={"a": lambda _: lock}, output_directory=tmp_path / "run")
    assert not list(tmp_path.iterdir())
