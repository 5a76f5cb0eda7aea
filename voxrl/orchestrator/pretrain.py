"""`voxrl pretrain`: supervised flow matching."""

from collections.abc import Mapping, Sequence
from functools import partial

from corpus.shards import LatentCorpus
from learner.types import MicroBatch, MiniBatch
from policy.causal_dit.batching import (
    TrainingExample,
    assign_seeds,
    bucket_by_duration,
    sample_batch,
)
from policy.config import ModelSettings
from policy.sft import SFTObjective
from voxrl.orchestrator.config import PretrainRecipe
from voxrl.orchestrator.initial_policy import load_initial_policy
from voxrl.orchestrator.run_directory import open_run_directory
from voxrl.orchestrator.run_setup import RunSetup
from voxrl.orchestrator.signals import SignalHandler, run_event_loop
from voxrl.orchestrator.training_run import TrainingRun, reserve_resources
from voxrl.results import RunResult
from voxrl.runtime.cluster import connect_to_ray
from voxrl.runtime.resources import LEARNER_ROLE
from voxrl.utils.seeding import derive_seed


def run_pretraining(recipe: PretrainRecipe, output_directory: str) -> RunResult:
    """Start or resume a run, after checking all inputs."""
    corpora = {name: LatentCorpus(settings.path) for name, settings in recipe.corpora.items()}
    policy = load_initial_policy(recipe, list(corpora.values()))
    splits = [split for corpus in corpora.values() for split in (corpus.train, corpus.validation)]
    policy.create_policy().validate_prompts(
        [prompt for split in splits for prompt in split.get_prompts()]
    )
    model_fields = {name: getattr(policy.config, name) for name in ModelSettings.model_fields}
    recipe = recipe.model_copy(update={"model": ModelSettings(**model_fields)})
    input_digests = {
        f"corpora.{name}.path": corpus.compute_digest() for name, corpus in corpora.items()
    }
    if recipe.policy:
        input_digests["policy"] = policy.compute_digest()
    with (
        open_run_directory(output_directory, "pretrain") as directory,
        RunSetup(directory, recipe, policy, input_digests) as setup,
    ):
        with connect_to_ray():
            run_event_loop(partial(_run_on_ray, setup, recipe, corpora))
        return setup.build_result(setup.write_report(), recipe.steps)


def build_micro_batches(examples: Sequence[TrainingExample], micro_batch_size: int) -> MiniBatch:
    """Bucket `examples` by duration, and weight each bucket by its fraction of the frames."""
    buckets = bucket_by_duration(examples, micro_batch_size)
    return [MicroBatch(bucket, loss_weight) for bucket, loss_weight in buckets]


async def _run_on_ray(
    setup: RunSetup,
    recipe: PretrainRecipe,
    corpora: Mapping[str, LatentCorpus],
    signal_handler: SignalHandler,
) -> None:
    objective_factory = partial(SFTObjective, recipe.sft, recipe.model.text)
    async with reserve_resources(setup, {LEARNER_ROLE: recipe.learner}) as resource_pools:
        run = TrainingRun(setup, signal_handler, resource_pools, objective_factory)
        await run.run_with_recovery(partial(_run_training_loop, run, recipe, corpora))


async def _run_training_loop(
    run: TrainingRun, recipe: PretrainRecipe, corpora: Mapping[str, LatentCorpus]
) -> None:
    weighted_datasets = [
        (corpora[name].train, settings.weight) for name, settings in recipe.corpora.items()
    ]
    validation_examples = [
        corpus.validation[index]
        for corpus in corpora.values()
        for index in range(min(len(corpus.validation), recipe.validation_clips))
    ]
    # Fixed seeds make the validation losses of different steps comparable.
    validation_examples = assign_seeds(validation_examples, derive_seed("validation"))
    validation_batches = build_micro_batches(validation_examples, recipe.micro_batch_size)
    run.timer.pop_timings()  # exclude start-up from the first step's timings
    for step in run.get_remaining_steps():
        with run.timer("read"):
            examples = sample_batch(weighted_datasets, recipe.batch_size, recipe.seed, step - 1)
        with run.signal_handler.defer_signals():
            with run.timer("learn"):
                mini_batch = build_micro_batches(examples, recipe.micro_batch_size)
                metrics = await run.learners.train_step([mini_batch])
            if validation_batches and (step % recipe.validate_every == 0 or step == recipe.steps):
                with run.timer("validate"):
                    results = await run.learners.validate_batches(validation_batches)
                metrics |= {f"validation_{name}": value for name, value in results.items()}
            await run.finish_step(step, metrics)
