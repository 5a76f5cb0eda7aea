"""`--dry-run`: what a run would do, as its resolved recipe followed by YAML comments."""

from collections.abc import Iterable, Iterator, Mapping

import yaml

from corpus.shards import LatentCorpus
from learner.checkpoint import CheckpointManager
from policy.loading import check_policy_exists
from rewards.applicability import count_applicable_prompts
from voxrl.orchestrator.config import PretrainRecipe, RunRecipe, TrainRecipe
from voxrl.orchestrator.run_directory import check_output_directory
from voxrl.orchestrator.run_header import Command
from voxrl.orchestrator.train_inputs import TrainInputs
from voxrl.runtime.cluster import check_package_shadowing, connect_to_ray, is_local_cluster
from voxrl.runtime.nodes import read_free_resources, read_local_resources
from voxrl.runtime.placement import count_min_gpus, plan_placement
from voxrl.runtime.resources import LEARNER_ROLE, NodeResources, WorkerSettings
from voxrl.utils.redaction import redact_settings

_ASSUMED_CPUS_PER_GPU = 8


def describe_training(recipe: TrainRecipe, output_directory: str | None) -> str:
    """Check the inputs of `train`, and describe the run. Write nothing, and load no model."""
    output_lines = _describe_output(output_directory, "train")
    inputs = TrainInputs.from_recipe(recipe)
    check_policy_exists(recipe.policy)
    splits, rollout = inputs.splits, recipe.rollout
    group_count = recipe.steps * rollout.prompts_per_step
    lines = [
        f"prompts: {len(splits.train):,} training, {len(splits.validation):,} validation, "
        f"{len(splits.test):,} test",
        f"rollouts: {group_count * rollout.group_size:,} = {recipe.steps:,} steps x "
        f"{rollout.prompts_per_step} prompts x {rollout.group_size} clips "
        f"({group_count / len(splits.train):.3g} epochs)",
        "rewards:",
        *_describe_rewards(recipe, inputs),
        *_describe_placement(recipe, inputs.worker_settings, rollout.staleness > 0),
    ]
    return _format_recipe(recipe, "sampler", [*lines, *output_lines])


def describe_pretraining(recipe: PretrainRecipe, output_directory: str | None) -> str:
    """Check the inputs of `pretrain`, and describe the run. Write nothing, and load no model."""
    output_lines = _describe_output(output_directory, "pretrain")
    if recipe.policy:
        check_policy_exists(recipe.policy)
    lines = [f"examples: {recipe.steps * recipe.batch_size:,}", "corpora:"]
    for name, settings in recipe.corpora.items():
        corpus = LatentCorpus(settings.path)
        lines.append(
            f"  {name} (weight {settings.weight:g}): {len(corpus.train):,} training and "
            f"{len(corpus.validation):,} validation clips"
        )
    lines += _describe_placement(recipe, {LEARNER_ROLE: recipe.learner}, is_overlapped=False)
    return _format_recipe(recipe, "model" if recipe.policy else None, [*lines, *output_lines])


def _format_recipe(recipe: RunRecipe, policy_section: str | None, lines: Iterable[str]) -> str:
    """The unset keys of `policy_section` are omitted, because the policy determines them."""
    settings = recipe.model_dump(mode="json")
    if policy_section:
        section = getattr(recipe, policy_section)
        settings[policy_section] = section.model_dump(mode="json", exclude_unset=True)
    text = yaml.safe_dump(redact_settings(settings), sort_keys=False, allow_unicode=True)
    return text + "".join(f"\n# {line}" for line in "\n".join(lines).splitlines())


def _describe_rewards(recipe: TrainRecipe, inputs: TrainInputs) -> Iterator[str]:
    prompts = inputs.splits.train
    for name, spec in inputs.reward_specs.items():
        weight, count = recipe.rewards[name].weight, count_applicable_prompts(spec, prompts)
        use = f"weight {weight:g}" if weight else "evaluation only"
        if count is None:
            yield f"  {name} ({use}): custom; receives all {len(prompts):,} training prompts"
        else:
            yield f"  {name} ({use}): applies to {count:,} of {len(prompts):,} training prompts"


def _describe_placement(
    recipe: RunRecipe, worker_settings: Mapping[str, WorkerSettings], is_overlapped: bool
) -> list[str]:
    check_package_shadowing()
    if is_local_cluster():
        nodes, location = [read_local_resources()], "this machine"
    else:
        with connect_to_ray():
            nodes, location = read_free_resources(), "the cluster's free resources"
    cpu_count, gpu_count = sum(node.cpus for node in nodes), sum(node.gpus for node in nodes)
    location += f" ({cpu_count:g} CPUs, {gpu_count} GPUs)"
    required_count = count_min_gpus(worker_settings, recipe.gpus, has_gpus=gpu_count > 0)
    if required_count > gpu_count:
        nodes = [NodeResources(_ASSUMED_CPUS_PER_GPU, 1)] * required_count
        location = (
            f"{required_count} GPUs with {_ASSUMED_CPUS_PER_GPU} CPUs each, since the run does not "
            f"fit on {location}"
        )
    placement = plan_placement(worker_settings, nodes, recipe.gpus, is_overlapped)
    return [f"placement on {location}:", *(f"  {line}" for line in placement.describe_roles())]


def _describe_output(output_directory: str | None, command: Command) -> list[str]:
    if not output_directory:
        return []
    storage = check_output_directory(output_directory, command)
    steps = CheckpointManager(storage, keep_count=None).list_complete_steps()
    state = f"has a checkpoint of step {steps[0]} to resume from" if steps else "has no checkpoint"
    return [f"output: {storage.location} {state}"]
