"""Evaluate a starter policy on unseen sentences: `python -m benchmarks.starter`."""

import argparse
import json
from statistics import fmean

from tqdm import tqdm

from benchmarks.metrics import compute_word_error_rates, compute_zero_shot_accuracy
from clips.prompt_files import read_prompts
from corpus.starter.backgrounds import BACKGROUNDS
from policy.policy import Policy
from policy.store import StoredPolicy
from rewards.linguistic import WerReward
from rewards.temporal import SileroIoUReward
from voxrl.models.clap import ClapEmbedder
from voxrl.orchestrator.generate import GenerateSettings
from voxrl.orchestrator.recipe_loader import load_recipe
from voxrl.utils.builtin_files import CONFIGS_DIRECTORY
from voxrl.utils.seeding import derive_seed


def main() -> None:
    """Generate one clip per prompt, and print the WER, temporal IoU and background accuracy."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", default="starter")
    parser.add_argument("--split", default="test", choices=["validation", "test"])
    parser.add_argument("--count", type=int)
    parser.add_argument("overrides", nargs="*", metavar="sampler.KEY=VALUE")
    args = parser.parse_args()
    prompts = read_prompts(CONFIGS_DIRECTORY / f"prompts/starter-{args.split}.jsonl")[: args.count]
    sampler_settings = load_recipe(GenerateSettings, "generate", None, args.overrides).sampler
    policy = Policy(StoredPolicy.load(args.policy).with_sampler(sampler_settings))
    clips = [
        policy.generate(prompt, derive_seed(prompt.id)) for prompt in tqdm(prompts, disable=None)
    ]

    word_error_rates = compute_word_error_rates(WerReward(), clips)
    ious = [score.value for score in SileroIoUReward()(clips) if score]
    background_clips = [clip for clip in clips if "background" in clip.prompt.metadata]
    true_labels = [clip.prompt.metadata["background"] for clip in background_clips]
    accuracy = compute_zero_shot_accuracy(
        ClapEmbedder(), background_clips, true_labels, list(BACKGROUNDS)
    )
    metrics = {"wer": fmean(word_error_rates), "temporal_iou": fmean(ious), "background": accuracy}
    clip_counts = {
        "wer": len(word_error_rates),
        "temporal_iou": len(ious),
        "background": len(background_clips),
    }
    print(json.dumps(metrics | {"clips": clip_counts}))


if __name__ == "__main__":
    main()
