"""End-to-end tests of the commands that turn recordings into a post-trained policy."""

import json
import signal
from statistics import fmean

import pytest
import soundfile

from clips.audio import write_audio
from corpus.encode import EncodeSettings, encode_corpus
from corpus.shards import LatentCorpus
from corpus.starter.backgrounds import SAMPLE_RATE
from policy.store import StoredPolicy
from tests.helpers.audio import DATA_DIRECTORY, load_speech, make_background, run_stage_in_process
from tests.helpers.process import BackgroundRun, read_metrics, read_policy_bytes, run_voxrl

PRETRAIN_ARGUMENTS = [
    *("pretrain", "starter", "corpora.speech=null", "learner.cpus=1"),
    "model.backbone={width: 96, heads: 2, joint_blocks: 1, fused_blocks: 1, hidden: 32}",
    *("steps=100", "batch_size=4", "micro_batch_size=2", "validate_every=5", "checkpoints.every=4"),
    *("optimizer.warmup_steps=2", "optimizer.learning_rate=1e-2"),
]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """A directory with recordings, simulated clips, their corpus and a pretraining run."""
    workspace = tmp_path_factory.mktemp("pipeline")
    for name in "ab":
        write_audio(workspace / f"{name}.ogg", make_background("a church organ", 2), SAMPLE_RATE)
    (workspace / "sounds.csv").write_text("path,label\na.ogg,an organ\nb.ogg,an organ\n")
    # Both splits have the same text, since a model cannot generalize from a single sentence.
    for name in "cd":
        write_audio(workspace / f"{name}.flac", load_speech("window"), SAMPLE_RATE)
    rows = (f"{name}.flac\tOpen the green window.\t0,3\n" for name in "cd")
    (workspace / "speech.tsv").write_text("path\ttext\tArousal\n" + "".join(rows))
    run_voxrl(
        *("corpus", "simulate", "--speech", "speech.tsv", "--sounds", "sounds.csv"),
        *("--out", "clips", "split_by=recording"),
        *("clips={train: 8, validation: 2, test: 0}", "mix.durations=[2, 3]"),
        cwd=workspace,
    )
    encode_arguments = ("corpus", "encode", "clips", "codec.dimensions=64", "round_trip_clips=0")
    run_voxrl(*encode_arguments, "--out", "corpus", cwd=workspace)
    run_voxrl(*PRETRAIN_ARGUMENTS, "corpora.scenes.path=corpus", "--out", "sft", cwd=workspace)
    return workspace


def test_corpus_stores_all_frames_and_attributes_of_each_clip(workspace):
    corpus = LatentCorpus(workspace / "corpus")
    assert (len(corpus.train), len(corpus.validation)) == (8, 2)
    for example in corpus.train:
        assert example.latents.shape == ({2: 25, 3: 38}[example.duration], 64)
        assert example.attributes == ({"arousal": 0.3} if "says" in example.caption else {})


def test_pretrain_lowers_validation_loss(workspace):
    rows = read_metrics(workspace / "sft")
    losses = [row["validation_loss"] for row in rows if "validation_loss" in row]
    assert len(losses) == 20
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.drill
def test_pretrain_resumes_exactly_after_learner_death_sigterm_and_sigkill(workspace, tmp_path):
    arguments = [*PRETRAIN_ARGUMENTS, f"corpora.scenes.path={workspace}/corpus"]
    with BackgroundRun(*arguments, output_directory=tmp_path) as run:
        run.wait_for_step(3)
        run.find_actors("learner")[0].kill()
        run.wait_for_step(12)
        run.process.send_signal(signal.SIGTERM)
        run.wait_for_exit(130)
        assert "a learner died" in run.read_output()
    saved_step = len(read_metrics(tmp_path))
    with BackgroundRun(*arguments, output_directory=tmp_path) as run:
        run.wait_for_step(saved_step + 5)
        run.process.kill()
        assert f"resuming from step {saved_step}" in run.read_output()
    run_voxrl(*arguments, "--out", tmp_path)
    assert read_policy_bytes(tmp_path) == read_policy_bytes(workspace / "sft")


@pytest.mark.drill
def test_fine_tuning_requires_same_codec_and_can_add_realization_latent(workspace):
    arguments = ["pretrain", "starter", "corpora.speech=null", "policy=starter"]
    arguments += ["steps=1", "batch_size=8", "--out", "fine-tuned"]
    result = run_voxrl(
        *arguments, "corpora.scenes.path=corpus", cwd=workspace, expect_success=False
    )
    assert "--like starter" in result.stderr
    settings = EncodeSettings(
        teacher={"use": f"{DATA_DIRECTORY}/my_rewards.py:peak_as_arousal"}, round_trip_clips=0
    )
    encode_corpus(
        workspace / "clips", "starter", workspace / "compatible", settings, run_stage_in_process
    )
    run_voxrl(
        *arguments,
        "corpora.scenes.path=compatible",
        "model.realization.dimensions=4",
        cwd=workspace,
    )
    (metrics,) = read_metrics(workspace / "fine-tuned")
    assert metrics["flow"] < 0.8 * read_metrics(workspace / "sft")[0]["loss"]
    assert {"kl", "active_dimensions", "distance", "validation_attribute"} <= set(metrics)
    fine_tuned, starter = map(StoredPolicy.load, (workspace / "fine-tuned", "starter"))
    assert fine_tuned.config.model_copy(update={"realization": None}) == starter.config
    assert fine_tuned.state_dict["realization.embedding"].any()
    scales = fine_tuned.config.realization.scales
    assert list(scales) == ["arousal"]
    examples = LatentCorpus(workspace / "compatible").train
    scores = [example.attributes["arousal"] for example in examples if example.attributes]
    assert scales["arousal"].mean == pytest.approx(fmean(scores))


@pytest.mark.drill
def test_score_reproduces_builtin_reward_scores_of_demo(tmp_path):
    overrides = ["steps=1", "rollout.prompts_per_step=2", "rollout.group_size=2"]
    overrides += ["held_out.count=2", "rewards.linguistic.workers=1"]
    assert "95% interval" in run_voxrl("demo", *overrides, cwd=tmp_path).stdout
    run_directory = tmp_path / "runs/demo"
    reward_names = {"semantic", "likelihood", "linguistic", "aesthetic", "temporal"}
    metrics = read_metrics(run_directory)[0]
    assert {"share/semantic", "share/likelihood", "time/pull_back"} <= set(metrics)
    table = run_directory / "samples/after/clips.jsonl"
    stored_rows = [json.loads(line) for line in table.read_text().splitlines()]
    score_output = run_voxrl("score", table, "--recipe", "demo").stdout
    rescored_rows = [json.loads(line) for line in score_output.splitlines()]
    for stored, rescored in zip(stored_rows, rescored_rows, strict=True):
        assert (rescored["audio"], set(rescored["scores"])) == (stored["audio"], reward_names)
        expected_scores = {name: stored["scores"][name] for name in reward_names}
        assert rescored["scores"] == pytest.approx(expected_scores, abs=1e-3)


def test_generate_accepts_run_directory_as_policy(workspace):
    options = ("--policy", "sft", "--duration", 1.3, "-o", "output/a.flac")
    run_voxrl("generate", "An organ.", *options, cwd=workspace)
    assert soundfile.info(workspace / "output/a.flac").duration == 1.3
