"""Time the steps of `brief` against a single-process baseline: `python -m benchmarks.step`."""

import argparse
import math
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.baseline import BaselineScorer
from benchmarks.random_models import write_paper_policy, write_whisper_large
from benchmarks.support import print_metrics, read_mean_stage_seconds, time_call
from benchmarks.uncached import sample_without_cache, use_standard_kernels
from clips import Prompt
from clips.prompt_files import read_prompts
from learner.algorithms.nft import NFT
from learner.rl_objective import RLObjective, RolloutInputs
from policy.base import EncodedPrompt
from policy.causal_dit.conditioning import TextCondition
from policy.causal_dit.model import CausalDiT
from policy.causal_dit.text_encoder import UNCONDITIONAL_CAPTION, TextEncoder
from policy.policy import RolloutGroup
from policy.store import StoredPolicy
from voxrl.models.loading import get_default_device
from voxrl.models.whisper_transcriber import DEFAULT_WHISPER_MODEL
from voxrl.orchestrator.batch_builder import build_rollout_requests
from voxrl.orchestrator.config import TrainRecipe
from voxrl.orchestrator.recipe_loader import load_recipe
from voxrl.orchestrator.train import run_training
from voxrl.utils.builtin_files import resolve_prompt_path
from voxrl.utils.jsonl import read_jsonl, write_jsonl

_PAPER_MEAN_SECONDS = 20


class BaselineLoop:
    """The same models, prompts and loss, with the uncached sampler and PyTorch's AdamW."""

    def __init__(self, recipe: TrainRecipe) -> None:
        assert isinstance(recipe.policy, str), "the baseline supports only CausalDiT policies"
        policy = StoredPolicy.load(recipe.policy).with_sampler(recipe.sampler)
        self.recipe, self.config, self.device = recipe, policy.config, get_default_device()
        self.model = policy.build_model().to(self.device)
        options = recipe.rewards["linguistic"].options if "linguistic" in recipe.rewards else {}
        self.scorer = BaselineScorer(policy, options.get("model", DEFAULT_WHISPER_MODEL))
        self.flow_policy = policy.create_policy()
        self.objective = RLObjective(NFT(**dict(recipe.nft)), self.flow_policy, self.model)
        self.text_encoder = TextEncoder(self.config.text, self.device)
        self.adam = torch.optim.AdamW(self.model.parameters(), recipe.optimizer.learning_rate)

    def train_step(self, step: int, prompts: Sequence[Prompt]) -> None:
        """Sample and score a group for each prompt, then apply the step's optimizer updates."""
        inputs = [self.collect_group(prompt) for prompt in prompts] * self.recipe.snapshots
        update_count = self.recipe.updates_per_step or 1
        for update_index in range(update_count):
            self.adam.zero_grad()
            for index in range(update_index, len(inputs), update_count):
                with use_standard_kernels():
                    seeded_inputs = replace(inputs[index], seed=index)
                    self.objective.compute_loss(self.model, seeded_inputs)[0].backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1)
            self.adam.step()
        self.objective.on_step_end(self.model, step)

    def collect_group(self, prompt: Prompt) -> RolloutInputs:
        """Sample, decode and score one group."""
        with use_standard_kernels():
            embeddings = self.text_encoder([prompt.caption, UNCONDITIONAL_CAPTION])
        duration = self.flow_policy.resolve_duration(prompt)
        latent_shape = (math.ceil(12.5 * duration), self.config.codec.dimensions)
        noise = torch.randn(self.recipe.rollout.group_size, *latent_shape, device=self.device)
        condition = TextCondition.from_embeddings(embeddings, [duration] * 2)
        old_policy = self.objective.models.old_policy
        assert isinstance(old_policy, CausalDiT)
        latents = sample_without_cache(old_policy, condition, noise, self.config.sampler)
        audio, weights = self.scorer.decode_latents(latents), self.recipe.reward_weights
        totals = sum(
            weights[name] * torch.tensor(self.scorer.compute_scores(name, prompt, audio))
            for name in self.scorer.get_applicable_rewards(prompt)
            if name in weights
        )
        scores, clip = torch.as_tensor(totals), self.recipe.advantage.clip
        advantages = ((scores - scores.mean()) / (scores.std(correction=0) + 1e-8)).clamp(
            -clip, clip
        )
        model_inputs = {"prompt_embeds": embeddings[0][None], "duration": duration, "z": None}
        group = RolloutGroup(EncodedPrompt(model_inputs, latent_shape, duration), latents)
        return RolloutInputs(group, advantages.tolist(), clip, seed=0)


def load_paper_recipe(directory: Path, overrides: Sequence[str]) -> TrainRecipe:
    """Return one GPU's part of the `paper` recipe, with random weights for its large models.

    Silero VAD replaces PE-A-Frame, which the baseline lacks.
    """
    rows = read_jsonl([resolve_prompt_path("benchmark")])
    write_jsonl(
        directory / "prompts.jsonl", (row | {"duration": _PAPER_MEAN_SECONDS} for row in rows)
    )
    paper_overrides = [
        *("gpus=1", "learner.workers=1", "rollout.workers=1", "rollout.prompts_per_step=6"),
        *("steps=3", f"prompts={directory}/prompts.jsonl", "rewards.temporal.use=temporal"),
        f"policy={write_paper_policy(directory)}",
        f"rewards.linguistic.options.model={write_whisper_large(directory)}",
    ]
    torch.cuda.empty_cache()
    return load_recipe(TrainRecipe, "train", "paper", [*paper_overrides, *overrides])


def main() -> None:
    """Print the speedup over the baseline, and the time of each stage."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--paper", action="store_true", help="time the last step of 3 of `paper`")
    args = parser.parse_args()
    overrides = ["held_out=null", "guard=null", *args.overrides]
    with tempfile.TemporaryDirectory(prefix="voxrl-") as directory:
        if args.paper:
            recipe = load_paper_recipe(Path(directory), overrides)
        else:
            recipe = load_recipe(TrainRecipe, "train", "brief", overrides)
        warmup_steps = recipe.steps - 1 if args.paper else 0  # they capture the CUDA graphs
        run_training(recipe, f"{directory}/run")
        stage_seconds = read_mean_stage_seconds(Path(directory) / "run", warmup_steps)
        prompts, baseline = read_prompts(recipe.prompts), BaselineLoop(recipe)
        baseline.collect_group(prompts[0])  # warmup
        step_seconds = []
        for step in range(warmup_steps + 1, recipe.steps + 1):
            requests = build_rollout_requests(step, recipe, baseline.objective.algorithm, prompts)
            batch = [request.prompt for request in requests]
            step_seconds.append(time_call(partial(baseline.train_step, step, batch)).seconds)
    baseline_seconds = fmean(step_seconds)
    rollout_count = recipe.rollout.prompts_per_step * recipe.rollout.group_size
    print_metrics(
        speedup=baseline_seconds / stage_seconds["step"],
        rollouts_per_hour={
            "voxrl": 3600 * rollout_count / stage_seconds["step"],
            "baseline": 3600 * rollout_count / baseline_seconds,
        },
        seconds=stage_seconds,
    )


if __name__ == "__main__":
    main()
