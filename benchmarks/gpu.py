"""Run the CUDA tests, end-to-end runs and a paper-sized step: `python -m benchmarks.gpu`.

Each stage is an independent process. `--tiny` runs the stages that work on a CPU, at tiny sizes.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import psutil
import torch

from benchmarks.pretrain import write_random_corpus
from learner.algorithms.registry import BUILTIN_ALGORITHMS
from policy.store import StoredPolicy

_REPOSITORY_ROOT = Path(__file__).parents[1]
_STAGE_TIMEOUT_SECONDS = 600
_FAILURE_LINE_COUNT = 30
_TINY_SAMPLER = "sampler.steps=3 sampler.lag=1 sampler.guidance=1"
_TINY_TRAINING = (
    f"{_TINY_SAMPLER} steps=1 snapshots=1 prompts=starter-short held_out=null rollout.workers=1 "
    "rollout.prompts_per_step=2 rollout.group_size=2 rewards.linguistic=null rewards.aesthetic=null"
)


class GpuSample(NamedTuple):
    """One reading of one GPU."""

    utilization: float  # percent
    mebibytes: float


def build_stages(directory: Path, is_tiny: bool) -> dict[str, list[str]]:
    """Write the inputs to `directory`, and return the arguments of `python -m` for each stage."""
    write_random_corpus(directory / "corpus", StoredPolicy.load("starter"), clip_count=200)
    pretraining = "steps=1 batch_size=2" if is_tiny else "steps=20"
    training = "steps=3 held_out=null"
    scores_only, gradients, evaluation = training, "steps=3 held_out.count=4", "count=16"
    if is_tiny:
        scores_only = (
            f"{_TINY_TRAINING} rewards.semantic=null rewards.temporal=null "
            "rewards.loudness.use=examples/loudness.py:loudness"
        )
        gradients = f"{_TINY_TRAINING} rewards.semantic=null rewards.temporal=null"
        evaluation = (
            f"{_TINY_SAMPLER} count=2 timed_prompts=1 rewards.semantic=null "
            "rewards.linguistic=null rewards.aesthetic=null"
        )
    runs = {
        "pretrain": f"pretrain starter policy=starter corpora.speech=null {pretraining}",
        **{name: f"train brief algorithm={name} {scores_only}" for name in BUILTIN_ALGORITHMS},
        "gradients": f"train starter guard=null {gradients}",
        "evaluate": f"evaluate starter --prompts starter-validation {evaluation}",
    }
    stages = {
        name: ["launch", *command.split(), "--out", str(directory / name)]
        for name, command in runs.items()
    }
    stages["pretrain"].append(f"corpora.scenes.path={directory / 'corpus'}")
    if is_tiny:
        return stages | {"step": f"benchmarks.step {_TINY_TRAINING} rewards.temporal=null".split()}
    return {
        "tests": ["pytest", "--quiet", "tests/gpu"],
        **stages,
        "step": ["benchmarks.step", "--paper"],
        "sampler": ["benchmarks.sampler"],
        "learner": ["benchmarks.learner"],
    }


@contextmanager
def record_gpu_usage() -> Iterator[list[GpuSample]]:
    """Yield a list that, on exit, has five samples per second of each visible GPU."""
    samples: list[GpuSample] = []
    if not torch.cuda.is_available():
        yield samples
        return
    command = ["nvidia-smi", "--query-gpu=utilization.gpu,memory.used", "--loop-ms=200"]
    command.append("--format=csv,noheader,nounits")
    if devices := os.environ.get("CUDA_VISIBLE_DEVICES"):
        command.append(f"--id={devices}")
    with tempfile.TemporaryFile("w+") as output:
        with subprocess.Popen(command, stdout=output) as monitor:
            try:
                yield samples
            finally:
                monitor.terminate()
        output.seek(0)
        complete_lines = [line for line in output if line.endswith("\n") and "N/A" not in line]
    samples += [GpuSample(*map(float, line.split(","))) for line in complete_lines]


def run_stage(name: str, arguments: Sequence[str], log_file: Path) -> bool:
    """Run `python -m` with `arguments`, print its results, and return whether it succeeded."""
    start_time = time.perf_counter()
    with record_gpu_usage() as samples, log_file.open("w") as log:
        command = [sys.executable, "-m", *arguments]
        process = psutil.Popen(command, stdout=log, stderr=log, cwd=_REPOSITORY_ROOT)
        try:
            status = "FAILED" if process.wait(_STAGE_TIMEOUT_SECONDS) else "passed"
        except psutil.TimeoutExpired:
            status = "TIMED OUT"
            for member in (*process.children(recursive=True), process):
                member.kill()
    usage = "no GPU"
    if samples:
        utilization = fmean(sample.utilization for sample in samples)
        peak_gigabytes = max(sample.mebibytes for sample in samples) * 2**20 / 1e9
        usage = f"GPU utilization {utilization:.0f}%, peak memory {peak_gigabytes:.1f} GB"
    print(f"{name}: {status} in {time.perf_counter() - start_time:.0f} s, {usage}")
    lines = log_file.read_text(errors="replace").splitlines()
    results = [line for line in lines if line.startswith('{"')]
    for line in results if status == "passed" else lines[-_FAILURE_LINE_COUNT:]:
        print(f"    {line}")
    sys.stdout.flush()
    return status == "passed"


def main() -> None:
    """Run the stages, and exit with an error that names those that failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help="by default, all")
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("PyTorch cannot use a GPU. Check the NVIDIA driver, or add --tiny.")
    with tempfile.TemporaryDirectory(prefix="voxrl-") as temporary_directory:
        directory = Path(temporary_directory)
        stages = build_stages(directory, args.tiny)
        for name in sorted(set(args.stages) - stages.keys()):
            parser.error(f"unknown stage {name!r}. The stages are: {', '.join(stages)}")
        failed_stages = [
            name
            for name in args.stages or stages
            if not run_stage(name, stages[name], directory / f"{name}.log")
        ]
    if failed_stages:
        sys.exit(f"these stages failed: {', '.join(failed_stages)}")


if __name__ == "__main__":
    main()
