"""Files that a release wrote must still open.

Never regenerate them: add a directory for each new format version. Their speech was synthesized
with Piper, and their ratings are fictitious.
"""

import shutil

import numpy as np
import pytest

import voxrl
from clips.audio import read_audio
from clips.prompt_files import read_prompts
from corpus.encode import EncodeSettings, encode_corpus
from corpus.shards import LatentCorpus
from evaluation.listening_test import Ratings
from evaluation.report import write_report
from evaluation.result import EvaluationResult
from evaluation.validation_history import ValidationHistory
from policy.policy import Policy
from policy.store import StoredPolicy
from tests.helpers.audio import DATA_DIRECTORY
from tests.helpers.process import read_metrics, run_voxrl
from voxrl.utils.seeding import derive_seed
from voxrl.utils.storage import Storage


@pytest.fixture
def stored_directory(tmp_path):
    return shutil.copytree(DATA_DIRECTORY, tmp_path / "data") / "stored/1"


@pytest.mark.parametrize(
    ("run_name", "system"), [("pretrained", "before"), ("post-trained", "after")]
)
def test_stored_policy_reproduces_stored_clip(stored_directory, run_name, system):
    (prompt,) = read_prompts(stored_directory / "prompts.txt")
    policy = Policy(StoredPolicy.load(stored_directory / run_name))
    clip = policy.generate(prompt, derive_seed("held out", "1"))
    expected_audio, _ = read_audio(stored_directory / f"post-trained/samples/{system}/0001.wav")
    np.testing.assert_allclose(clip.audio, expected_audio, atol=0.01 * expected_audio.std())


@pytest.mark.parametrize(("run_name", "step"), [("pretrained", 3), ("post-trained", 2)])
def test_stored_checkpoint_loads_and_exports_as_policy(stored_directory, tmp_path, run_name, step):
    directory = stored_directory / run_name
    expected_digest = StoredPolicy.load(directory).compute_digest()
    checkpoint = StoredPolicy.load(directory / f"checkpoints/step-{step}")
    exported = StoredPolicy.load(voxrl.export(directory, output_directory=tmp_path / "export"))
    assert checkpoint.compute_digest() == exported.compute_digest() == expected_digest


def test_stored_corpus_opens_without_rerunning_its_job(stored_directory):
    settings = EncodeSettings(codec={"dimensions": 4})
    table, corpus_directory = stored_directory / "clips.csv", stored_directory / "corpus"
    encode_corpus(table, None, corpus_directory, settings, executor=pytest.fail)
    corpus = LatentCorpus(corpus_directory)
    (clip,) = corpus.validation
    assert (len(corpus.train), clip.attributes) == (2, {"arousal": 0.3})
    assert clip.latents.shape == (np.ceil(12.5 * clip.duration), 4)


def test_stored_results_open(stored_directory):
    storage = Storage(str(stored_directory / "post-trained"))
    assert EvaluationResult.read(storage).metrics["reward"].gain == pytest.approx(0.192, abs=1e-3)
    assert [validation.step for validation in ValidationHistory.read(storage).checks] == [0, 2]
    assert Ratings.read(storage).metrics["mos_o"].gain == 1
    write_report(storage)
    assert b"ocean waves" in storage.read("report.html")


@pytest.mark.drill
def test_best_policy_is_archived_when_validation_history_is_missing(stored_directory):
    directory = stored_directory / "post-trained"
    best_digest = StoredPolicy.load(directory).compute_digest()
    run_voxrl("train", directory / "config.yaml", "steps=3", "guard=null", "--out", directory)
    (directory / "guard.json").unlink()
    overrides = ["rewards.quiet.weight=-1", "accept_changes=true", "guard={}"]
    run_voxrl("train", directory / "config.yaml", *overrides, "--out", directory)
    assert StoredPolicy.load(directory / "best-policy-1").compute_digest() == best_digest


@pytest.mark.parametrize(
    ("command", "run_name", "step"), [("pretrain", "pretrained", 3), ("train", "post-trained", 2)]
)
def test_stored_run_resumes_from_its_config_file(stored_directory, command, run_name, step):
    directory = stored_directory / run_name
    original_metrics = read_metrics(directory)
    result = run_voxrl(command, directory / "config.yaml", f"steps={step + 1}", "--out", directory)
    assert f"resuming from step {step}\n" in result.stderr
    assert f"open {directory}/report.html" in result.stderr
    for row, original_row in zip(read_metrics(directory)[:-1], original_metrics, strict=True):
        assert row.items() >= original_row.items()  # validation may add to the last one
    assert len(list(directory.glob("checkpoints/*"))) == 2
    for name in ("best-policy", "last-policy"):
        assert (directory / name).exists() == (command == "train")
