"""Scaling from 1 to 16 rollout workers, with SIMULATED compute: `python -m benchmarks.scaling`.

The driver, Ray and all payloads are real: 288 clips of 30 s per step, and 234M parameters.
"""

import argparse
import tempfile
from pathlib import Path
from unittest import mock

from benchmarks.simulated import CLIP_SECONDS, SimulatedLearnerWorker, SimulatedRolloutWorker
from benchmarks.support import print_metrics, read_mean_stage_seconds
from policy.config import ModelSettings
from policy.store import StoredPolicy
from voxrl.orchestrator.config import TrainRecipe
from voxrl.orchestrator.train import run_training

GROUP_COUNT, GROUP_SIZE = 48, 6


def build_paper_policy() -> StoredPolicy:
    """Return the paper's architecture, untrained, with the starter's text encoder and codec."""
    starter = StoredPolicy.load("starter")
    settings = ModelSettings(text=starter.config.text)
    return StoredPolicy.from_settings(settings, starter.config.codec, starter.reduction, seed=0)


def measure_stage_seconds(directory: Path, worker_count: int) -> dict[str, float]:
    """Train with the policy and prompts in `directory`, and return each stage's mean time."""
    # The first use of the object store's pages takes seconds, which matters only in a short step.
    warmup_steps = 2 if worker_count >= 8 else 0
    resources = {"cpus": 0.05, "gpus": 0}
    reward = {
        "use": "benchmarks.simulated:compute_simulated_scores",
        "workers": -(-worker_count // 8),
        **resources,
    }
    batch = {"prompts_per_step": GROUP_COUNT, "group_size": GROUP_SIZE}
    recipe = {
        "policy": str(directory / "policy"),
        "prompts": directory / "prompts.txt",
        "steps": warmup_steps + max(1, worker_count // 5),
        **dict.fromkeys(("guard", "held_out")),
        "learner": resources,
        "rollout": {"workers": worker_count, **batch, **resources},
        "rewards": {f"reward{index}": reward for index in range(4)},
    }
    run_directory = directory / f"run-{worker_count}"
    # Actor calls are dispatched by method name, so only the constructed classes need to change.
    with (
        mock.patch("rollout.manager.RolloutWorker", SimulatedRolloutWorker),
        mock.patch("learner.worker_group.LearnerWorker", SimulatedLearnerWorker),
    ):
        run_training(TrainRecipe.model_validate(recipe), str(run_directory))
    return read_mean_stage_seconds(run_directory, warmup_steps=warmup_steps)


def main() -> None:
    """Print the parallel efficiency, and the driver's fraction of a step."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 16])
    worker_counts = parser.parse_args().workers
    with tempfile.TemporaryDirectory(prefix="voxrl-") as name:
        directory = Path(name)
        build_paper_policy().save(directory / "policy")
        captions = (
            f"Total duration {CLIP_SECONDS}s. Rain, take {index}.\n" for index in range(GROUP_COUNT)
        )
        (directory / "prompts.txt").write_text("".join(captions))
        seconds = {count: measure_stage_seconds(directory, count) for count in worker_counts}
    worker_seconds = {count: count * stages["step"] for count, stages in seconds.items()}
    print_metrics(
        compute="simulated",
        efficiency=worker_seconds[worker_counts[0]] / max(worker_seconds.values()),
        driver_fraction=max(stages["driver"] / stages["step"] for stages in seconds.values()),
        seconds=seconds,
    )


if __name__ == "__main__":
    main()
