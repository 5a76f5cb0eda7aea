"""End-to-end tests of `voxrl train`, on Ray and DeepSpeed."""

import ipaddress
import json
import os
import signal
from types import SimpleNamespace

import psutil
import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from clips.prompt_files import read_clips
from tests.helpers.process import (
    SMOKE_RECIPE,
    BackgroundRun,
    read_metrics,
    read_policy_bytes,
    run_voxrl,
    wait_until,
)

PLUGIN_FILE = SMOKE_RECIPE.with_name("my_rewards.py")


def read_reward_gain(run_directory):
    return json.loads((run_directory / "evaluation.json").read_text())["metrics"]["reward"]["gain"]


def has_checkpoint_of_last_step(run_directory):
    last_step = len(read_metrics(run_directory))
    return (run_directory / f"checkpoints/step-{last_step:08d}/manifest.json").exists()


def run_failing_train(output_directory, *overrides):
    """Run the smoke recipe, assert that it fails, and return its standard error."""
    arguments = ("train", SMOKE_RECIPE, *overrides, "--out", output_directory)
    return run_voxrl(*arguments, expect_success=False).stderr


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    """A fault-free run, during which a second run tried to write to the same directory."""
    directory = tmp_path_factory.mktemp("baseline")
    with BackgroundRun("train", SMOKE_RECIPE, output_directory=directory) as run:
        run.wait_for_step(1)
        processes = (run.process, *run.list_processes())
        sockets = [socket for process in processes for socket in process.net_connections()]
        run.process.suspend()
        concurrent_stderr = run_failing_train(directory)
        run.process.resume()
        run.wait_for_exit()
        return SimpleNamespace(
            directory=directory,
            sockets=sockets,
            concurrent_stderr=concurrent_stderr,
            output=run.read_output(),
        )


def test_train_increases_reward(baseline):
    rewards = [metrics["reward/quiet"] for metrics in read_metrics(baseline.directory)]
    # Four consecutive steps sample each prompt equally often.
    assert sum(rewards[-4:]) / 4 > sum(rewards[:4]) / 4 + 0.2
    assert read_reward_gain(baseline.directory) > 0.2


def test_train_writes_documented_files_and_metrics(baseline):
    directory = baseline.directory
    rows = read_metrics(directory)
    assert [row["step"] for row in rows] == list(range(1, 13))
    assert {"reward/total", "loss", "kl", "time/rollout", "time/learn"} <= set(rows[0])
    assert {"spread/quiet", "tied_groups", "drift", "diversity"} <= set(rows[0])
    assert rows[0]["share/quiet"] == pytest.approx(1)
    assert 0 < rows[0]["drift"] < rows[-1]["drift"]
    assert "4 of these prompts were also trained on" in (directory / "report.html").read_text()
    assert rows[0]["kl"] < 1e-9 < rows[-1]["kl"]
    assert yaml.safe_load((directory / "config.yaml").read_text())["nft"]["beta"] == 0.5
    assert len(list(directory.glob("checkpoints/*"))) == 2
    assert len(read_clips(directory / "samples/after/clips.jsonl")) == 4
    events = EventAccumulator(str(directory / "tensorboard")).Reload()
    assert len(events.Scalars("reward/total")) == 12
    assert [event.step for event in events.Scalars("guard/reward")] == [0, 10, 12]
    assert [row["step"] for row in rows if "guard/reward" in row] == [10, 12]
    assert events.Audio("rollout")[0].sample_rate == 24_000


def test_local_ray_cluster_uses_only_loopback_and_prints_nothing(baseline):
    assert any(socket.status == psutil.CONN_LISTEN for socket in baseline.sockets)
    for socket in baseline.sockets:
        if not (socket.raddr and socket.raddr.port == 443):  # the model hub
            for host, _ in filter(None, (socket.laddr, socket.raddr)):
                assert ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback, socket
    assert "pid=" not in baseline.output


def test_train_rejects_locked_directory(baseline):
    assert "another run is writing" in baseline.concurrent_stderr


def test_resume_rejects_and_names_changed_setting(baseline):
    config_file = baseline.directory / "config.yaml"
    original_config = config_file.read_text()
    stderr = run_failing_train(baseline.directory, "steps=20", "nft.beta=1")
    assert "nft.beta was 0.5, now 1.0" in stderr
    assert config_file.read_text() == original_config


def interrupt_run(run):
    os.killpg(run.process.pid, signal.SIGINT)  # as Ctrl-C does
    run.wait_for_exit(130)
    assert has_checkpoint_of_last_step(run.output_directory)


def kill_driver(run):
    def has_only_ray_agents():
        # Two idle Ray agents continue running while they try to report the driver's death.
        processes = set(run.list_processes())
        return processes <= {*run.find_actors("Dashboard"), *run.find_actors("Runtime")}

    run.process.kill()
    wait_until(has_only_ray_agents, timeout_seconds=30)


@pytest.mark.parametrize(
    "stop_run", [kill_driver, pytest.param(interrupt_run, marks=pytest.mark.drill)]
)
def test_train_matches_baseline_when_workers_die_and_run_resumes(baseline, tmp_path, stop_run):
    with BackgroundRun(
        "train", SMOKE_RECIPE, "rollout.workers=2", output_directory=tmp_path
    ) as run:
        for step, actor_name in enumerate(["rollout-1", "reward-quiet", "learner"], 1):
            run.wait_for_step(step)
            run.find_actors(actor_name)[0].kill()
        run.wait_for_step(7)
        stop_run(run)
        assert "a learner died" in run.read_output()
    assert "resuming from step" in run_voxrl("train", SMOKE_RECIPE, "--out", tmp_path).stderr
    assert read_policy_bytes(tmp_path) == read_policy_bytes(baseline.directory)
    for file in (baseline.directory / "rollouts").iterdir():
        assert (tmp_path / "rollouts" / file.name).read_bytes() == file.read_bytes()
    expected_losses = [row["loss"] for row in read_metrics(baseline.directory)]
    assert [row["loss"] for row in read_metrics(tmp_path)] == expected_losses


def test_reward_gradients_outperform_group_advantages_when_workers_die(baseline, tmp_path):
    overrides = [f"rewards.quiet.use={PLUGIN_FILE}:Quiet", "rewards.quiet.gradients=true"]
    with BackgroundRun("train", SMOKE_RECIPE, *overrides, output_directory=tmp_path) as run:
        for step, actor_name in enumerate(["rollout-0", "reward-quiet"], 1):
            run.wait_for_step(step)
            run.find_actors(actor_name)[0].kill()
        run.wait_for_exit()
    assert read_reward_gain(tmp_path) > read_reward_gain(baseline.directory)
    assert not any(row["dropped_groups"] for row in read_metrics(tmp_path))


@pytest.mark.drill
def test_train_fails_before_first_update_when_reward_applies_to_no_prompt(tmp_path):
    is_optional_by_name = {"ocean": False, "organ": False, "snow": True, "rain": False}
    reward_overrides = [
        f"rewards.{name}={{use: '{PLUGIN_FILE}:by_keyword', options: {{keyword: {name}}}, "
        f"cpus: 0.2, optional: {is_optional}}}"
        for name, is_optional in is_optional_by_name.items()
    ]
    overrides = ["rollout.prompts_per_step=1", "rewards.quiet=null", "guard=null"]
    stderr = run_failing_train(tmp_path, *overrides, *reward_overrides)
    assert "'snow' applies to none of the 4 training prompts, so only the other" in stderr
    assert "'rain' applies to none" in stderr.splitlines()[-1]
    assert not read_metrics(tmp_path)


def test_train_fails_before_writing_files_when_prompt_is_too_long_for_gradients(tmp_path):
    (tmp_path / "long.csv").write_text("caption,duration\nRain.,2\nWind.,31\n")
    result = run_voxrl("demo", "prompts=long.csv", cwd=tmp_path, expect_success=False)
    assert "long.csv, line 3: its duration is 31 s" in result.stderr.splitlines()[-1]
    assert not (tmp_path / "runs").exists()


@pytest.mark.drill
def test_train_saves_checkpoint_and_stops_when_too_many_groups_are_dropped(tmp_path):
    reward_settings = {
        "use": f"{PLUGIN_FILE}:faulty",
        "options.marker": tmp_path / "marker",
        "timeout": 8,
    }
    overrides = [f"rewards.faulty.{key}={value}" for key, value in reward_settings.items()]
    overrides += ["rollout.staleness=0", "steps=30", "guard=null"]
    output_directory = tmp_path / "run"
    stderr = run_failing_train(output_directory, *overrides)
    assert stderr.count("reward-faulty-0 timed out") == 1
    assert stderr.count("reward-faulty-0 died") == 1
    last_line = stderr.splitlines()[-1]
    assert last_line.startswith("voxrl: 8 of the last ")
    assert "groups were dropped because of reward errors" in last_line
    assert "the reward 'faulty' failed on prompt 2" in last_line
    assert 5 <= sum(row["dropped_groups"] for row in read_metrics(output_directory)) <= 7
    assert has_checkpoint_of_last_step(output_directory)


@pytest.mark.drill
def test_train_names_required_resources_when_cluster_is_too_small(tmp_path):
    # The learner needs one more.
    assert "the run needs 65 GPUs" in run_failing_train(tmp_path, "rollout.gpus=64")
