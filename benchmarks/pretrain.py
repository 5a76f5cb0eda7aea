"""Time pretraining from shards against the learner alone: `python -m benchmarks.pretrain`."""

import argparse
import math
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.support import print_metrics, read_mean_stage_seconds, time_call
from clips.prompt_files import read_prompts
from corpus.shards import LatentCorpus, write_corpus
from learner.config import DecaySchedule
from learner.types import LearnerSpec, TrainerState
from learner.worker import LearnerWorker
from policy.causal_dit.batching import TrainingExample, sample_batch
from policy.sft import SFTObjective
from policy.store import StoredPolicy
from voxrl.orchestrator.config import PretrainRecipe
from voxrl.orchestrator.pretrain import build_micro_batches, run_pretraining
from voxrl.orchestrator.recipe_loader import load_recipe
from voxrl.runtime.cluster import connect_to_ray
from voxrl.utils.builtin_files import CONFIGS_DIRECTORY


def write_random_corpus(directory: Path, policy: StoredPolicy, clip_count: int) -> None:
    """Write a corpus of random latents, with the captions of the starter's training prompts."""
    prompts = read_prompts(CONFIGS_DIRECTORY / "prompts/starter-train.jsonl")
    rng, flow_policy = np.random.default_rng(0), policy.create_policy()

    def create_example(index: int) -> TrainingExample:
        prompt = prompts[index % len(prompts)]
        duration = flow_policy.resolve_duration(prompt)
        shape = (math.ceil(12.5 * duration), policy.config.codec.dimensions)
        return TrainingExample(prompt.caption, duration, rng.standard_normal(shape, np.float32))

    rows = ((str(index), "train", create_example(index)) for index in range(clip_count))
    write_corpus(directory, policy.config.codec, policy.reduction, rows)


def measure_learner_seconds(
    recipe: PretrainRecipe, policy: StoredPolicy, corpus_directory: Path
) -> float:
    """Return the mean time of a step on the same batches, without data loading or a driver."""
    objective_factory = partial(SFTObjective, recipe.sft, policy.config.text)
    spec = LearnerSpec(objective_factory, recipe.optimizer, DecaySchedule(recipe.steps))
    learner = LearnerWorker(0, 1, spec, policy)
    learner.init_engine(learner.get_init_method(), TrainerState())
    weighted_datasets, total_seconds = [(LatentCorpus(corpus_directory).train, 1.0)], 0.0
    for step in range(recipe.steps):
        examples = sample_batch(weighted_datasets, recipe.batch_size, recipe.seed, step)
        learner.prefetch_batches([build_micro_batches(examples, recipe.micro_batch_size)])
        total_seconds += time_call(learner.train_step).seconds
    return total_seconds / recipe.steps


def main() -> None:
    """Print the ratio of the two step times, and the time of each stage."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--clips", type=int, default=50_000)
    args, policy = parser.parse_args(), StoredPolicy.load("starter")
    with tempfile.TemporaryDirectory(prefix="voxrl-") as name:
        corpus_directory, run_directory = Path(name) / "corpus", Path(name) / "run"
        write_random_corpus(corpus_directory, policy, args.clips)
        overrides = [
            *(f"steps={args.steps}", "policy=starter"),
            *(f"corpora.scenes.path={corpus_directory}", "corpora.speech=null"),
        ]
        recipe = load_recipe(PretrainRecipe, "pretrain", "starter", overrides)
        run_pretraining(recipe, str(run_directory))
        stage_seconds = read_mean_stage_seconds(run_directory)
        with connect_to_ray():  # a rank gets its IP address from Ray
            learner_seconds = measure_learner_seconds(recipe, policy, corpus_directory)
    print_metrics(
        speedup=learner_seconds / stage_seconds["step"],
        seconds=stage_seconds | {"learner_only": learner_seconds},
    )


if __name__ == "__main__":
    main()
