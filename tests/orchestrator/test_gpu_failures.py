"""Whole runs in which the workers raise the errors of CUDA and NCCL."""

import re

import pytest

from tests.helpers.process import SMOKE_RECIPE, run_voxrl

PLUGIN_FILE = SMOKE_RECIPE.parent / "gpu_faults.py"
OUT_OF_MEMORY = "CUDA out of memory. Tried to allocate 2.00 GiB."
ILLEGAL_ACCESS = "CUDA error: an illegal memory access was encountered"


def train_with_faults(tmp_path, learner_faults, reward_faults, *overrides):
    """Learners fail from step 3 on, and the reward from its first call of step 2. Return stderr."""
    for role, messages in {"learner": learner_faults, "reward": reward_faults}.items():
        (tmp_path / role).mkdir()
        for index, message in enumerate(messages):
            (tmp_path / role / str(index)).write_text(message)
    return run_voxrl(
        *("train", SMOKE_RECIPE, "guard=null", "held_out=null", "rollout.staleness=0"),
        f"algorithm.use={PLUGIN_FILE}:FaultyNFT",
        f"algorithm.options.directory={tmp_path / 'learner'}",
        f"rewards.quiet.use={PLUGIN_FILE}:FaultyReward",
        f"rewards.quiet.options.directory={tmp_path / 'reward'}",
        "rewards.quiet.options.fault_call=5",
        *("checkpoints.every=100", *overrides, "--out", tmp_path / "run"),
        expect_success=False,
    ).stderr


def list_checkpoints(tmp_path):
    return [path.name for path in tmp_path.glob("run/checkpoints/*")]


def test_broken_worker_is_replaced_and_learner_out_of_memory_saves_checkpoint(tmp_path):
    stderr = train_with_faults(tmp_path, [OUT_OF_MEMORY], [ILLEGAL_ACCESS])
    assert re.search(
        f"replaced .reward-quiet-0 has a broken CUDA context: .*{ILLEGAL_ACCESS}", stderr
    )
    assert "dropped a group" not in stderr
    assert "learner-0 ran out of GPU memory. Lower learner.frames_per_batch from" in stderr
    assert list_checkpoints(tmp_path) == ["step-00000002"]


@pytest.mark.drill
def test_reward_out_of_memory_saves_checkpoint(tmp_path):
    stderr = train_with_faults(tmp_path, [], [OUT_OF_MEMORY])
    assert "reward-quiet-0 ran out of GPU memory. Lower rewards.quiet.batch_seconds" in stderr
    assert list_checkpoints(tmp_path) == ["step-00000001"]


@pytest.mark.drill
def test_learners_restart_with_the_cause_until_it_is_permanent(tmp_path):
    faults = [ILLEGAL_ACCESS, "NCCL error: network error", "NCCL error:\nDuplicate GPU detected"]
    stderr = train_with_faults(tmp_path, faults, [])
    assert "has a broken CUDA context" in stderr
    assert "cannot communicate: NCCL error: Duplicate GPU detected. Check" in stderr
    assert stderr.count("restarting from the last checkpoint") == 2
    assert "(NCCL error: network error)" in stderr
    assert list_checkpoints(tmp_path) == ["step-00000002"]
