"""Measure the driver's memory in a resumed step: `python -m benchmarks.resume_memory POLICY`.

One process trains all weights for a step. A second one resumes the run: it validates, trains a
step, saves a checkpoint, exports the policy and evaluates it. Its peaks are reported above its
memory after imports, as multiples of the model's size. Private memory (RssAnon, sampled) is what
the driver allocates. RSS (VmHWM) also counts each page of Ray's shared object store that the driver
has ever read or written. Linux only.
"""

import argparse
import multiprocessing
import tempfile
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor, nn

from benchmarks.support import print_metrics
from clips import Clip, Prompt
from policy.base import Condition, EncodedPrompt, FlowPolicy
from policy.config import BackboneSettings, ModelSettings
from policy.loading import load_policy_source
from policy.store import StoredPolicy
from voxrl.orchestrator.config import TrainRecipe
from voxrl.orchestrator.recipe_loader import load_recipe
from voxrl.orchestrator.train import run_training

_MODULE_NAME = "benchmarks.resume_memory"
_SAMPLING_INTERVAL_SECONDS = 0.005
_BACKBONE = BackboneSettings(width=512, heads=8, joint_blocks=3, fused_blocks=2, hidden=1024)


class MlpPolicy(FlowPolicy):
    """A plugin policy of 50 million parameters, whose latents are the waveform."""

    sample_rate = 8000

    def build_model(self) -> nn.Module:
        hidden_layers = (nn.Linear(1024, 1024) for _ in range(48))
        return nn.Sequential(nn.Linear(640, 1024), *hidden_layers, nn.Linear(1024, 640))

    def encode_prompt(self, prompt: Prompt, seeds: Sequence[int]) -> EncodedPrompt:
        return EncodedPrompt({}, (4, 640), 0.32)

    def predict_velocity(self, model: Any, latents: Tensor, *_: Any) -> Tensor:  # type: ignore[override]
        return model(latents)

    def decode_latents(self, latents: Tensor, condition: Condition) -> Tensor:
        return 0.1 * latents.flatten(1)


def score_quietness(clips: Sequence[Clip]) -> list[float]:
    """Return the negative RMS of each clip."""
    return [-float(clip.audio.std()) for clip in clips]


def write_recipe(directory: Path, policy_kind: str) -> None:
    """Write recipe.yaml and its inputs, with the least computation that reaches every stage."""
    policy: Any = {"use": f"{_MODULE_NAME}:MlpPolicy"}
    if policy_kind == "causal_dit":
        starter, policy = StoredPolicy.load("starter"), str(directory / "policy")
        settings = ModelSettings(backbone=_BACKBONE, text=starter.config.text)
        codec, reduction = starter.config.codec, starter.reduction
        StoredPolicy.from_settings(settings, codec, reduction, seed=0).save(policy)
    for split in ("train", "validation", "test"):
        lines = [f"Total duration 0.32s. The sound of {split} {index}.\n" for index in range(4)]
        (directory / f"{split}.txt").write_text("".join(lines))
    recipe = {
        "policy": policy,
        "prompts": "train.txt",
        "guard": {"prompts": "validation.txt", "tolerance": 100},
        "held_out": {"prompts": "test.txt"},
        "sampler": {"steps": 1, "guidance": 1},
        "rollout": {"prompts_per_step": 1, "group_size": 2, "staleness": 0, "cpus": 0.2},
        "learner": {"cpus": 0.2},
        "rewards": {"quiet": {"use": f"{_MODULE_NAME}:score_quietness", "cpus": 0.2}},
    }
    (directory / "recipe.yaml").write_text(yaml.safe_dump(recipe))


def load_benchmark_recipe(directory: Path, steps: int) -> TrainRecipe:
    """Return the recipe of `write_recipe`."""
    return load_recipe(TrainRecipe, "train", str(directory / "recipe.yaml"), [f"steps={steps}"])


def read_memory_bytes(pid: int | str = "self") -> dict[str, int]:
    """Return the memory counters of a process, by their names in /proc/PID/status."""
    rows = map(str.split, Path(f"/proc/{pid}/status").read_text().splitlines())
    return {row[0].rstrip(":"): 1024 * int(row[1]) for row in rows if row[-1] == "kB"}


def run_driver(directory: Path, steps: int, connection: Connection) -> None:
    """Train to `steps`. Send the memory counters before and after."""
    recipe = load_benchmark_recipe(directory, steps)
    if isinstance(recipe.policy, str):  # CausalDiT imports transformers for its tokenizer.
        StoredPolicy.load("starter").create_policy().validate_prompts([])
    connection.send(read_memory_bytes())
    run_training(recipe, str(directory / "run"))
    connection.send(read_memory_bytes())


def measure_driver(directory: Path, steps: int) -> dict[str, int]:
    """Call `run_driver` in a new process. Return its peaks above the baseline, in bytes."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=run_driver, args=(directory, steps, sender))
    process.start()
    sender.close()  # so that `recv` raises if the driver fails
    baseline, peak_private_bytes = receiver.recv(), 0
    while not receiver.poll(_SAMPLING_INTERVAL_SECONDS):
        private_bytes = read_memory_bytes(process.pid or 0).get("RssAnon", 0)
        peak_private_bytes = max(peak_private_bytes, private_bytes)
    peak_rss_bytes = receiver.recv()["VmHWM"]
    process.join()
    return {
        "private": peak_private_bytes - baseline["RssAnon"],
        "rss": peak_rss_bytes - baseline["VmRSS"],
    }


def main() -> None:
    """Print the model's size, and the peaks of the first and the resumed process."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy", choices=["causal_dit", "plugin"])
    policy_kind = parser.parse_args().policy
    with tempfile.TemporaryDirectory(prefix="voxrl-") as name:
        directory = Path(name)
        write_recipe(directory, policy_kind)
        source = load_policy_source(load_benchmark_recipe(directory, steps=1).policy)
        model_bytes, multiples = source.count_weight_bytes(), {}
        for steps, stage in enumerate(("start", "resume"), 1):
            peaks = measure_driver(directory, steps)
            multiples[stage] = {kind: size / model_bytes for kind, size in peaks.items()}
    print_metrics(model_megabytes=model_bytes / 1e6, **multiples)


if __name__ == "__main__":
    main()
