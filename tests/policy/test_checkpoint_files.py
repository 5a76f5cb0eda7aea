"""Loading a checkpoint as a policy. test_api.py does so with the checkpoints of a new run."""

import shutil

import pytest

from policy.loading import load_policy_source
from tests.helpers.audio import DATA_DIRECTORY
from voxrl.utils.errors import VoxrlError


@pytest.fixture
def checkpoint(tmp_path):
    run = shutil.copytree(DATA_DIRECTORY / "stored/1/post-trained", tmp_path / "run")
    return run / "checkpoints/step-00000002"


def test_checkpoint_loads_through_link_and_relative_path(checkpoint, tmp_path, monkeypatch):
    (tmp_path / "best").symlink_to(checkpoint)
    monkeypatch.chdir(tmp_path / "run")
    locations = ("policy", "../best", "checkpoints/step-2/", f"file://{checkpoint}")
    assert len({load_policy_source(location).compute_digest() for location in locations}) == 1


def test_checkpoint_outside_its_run_is_rejected(checkpoint, tmp_path):
    with pytest.raises(VoxrlError, match="outside its run"):
        load_policy_source(shutil.copytree(checkpoint, tmp_path / "copy"))


@pytest.mark.parametrize("digest", ["weights 0123", "None"])
def test_checkpoint_of_another_initial_policy_is_rejected(checkpoint, digest):
    base = shutil.copytree(
        checkpoint.parents[1] / "policy", checkpoint.parents[1] / "checkpoint-base"
    )
    (base / "digest.txt").write_text(digest)
    with pytest.raises(VoxrlError, match="another initial policy"):
        load_policy_source(checkpoint)


def test_corrupt_checkpoint_is_rejected(checkpoint):
    shutil.copy(checkpoint / "policy.safetensors", checkpoint / "ema.safetensors")
    with pytest.raises(VoxrlError, match="fails its checksum"):
        load_policy_source(checkpoint)
