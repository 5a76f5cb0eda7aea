"""Time each command and API function at two input sizes: `python -m benchmarks.commands`.

`benchmarks.corpus` measures the commands that need recordings.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

import voxrl
from benchmarks.support import print_metrics, time_call
from clips.prompt_files import read_prompts
from learner.algorithms.registry import BUILTIN_ALGORITHMS
from voxrl.utils.builtin_files import resolve_prompt_path
from voxrl.utils.jsonl import read_jsonl, write_jsonl

_EXAMPLE_RECIPE = Path(__file__).parents[1] / "examples/custom_policy.yaml"


def measure_command(*arguments: object) -> dict[str, float]:
    """Run a voxrl command, and return its wall-clock time and peak memory usage.

    The time includes Ray's startup. The memory is the sum over all of the command's processes.
    """
    start_time, peak_bytes = time.perf_counter(), 0
    command = [sys.executable, "-m", "launch", *map(str, arguments)]
    root_process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while root_process.poll() is None:
        with suppress(psutil.Error):
            processes = (root_process, *root_process.children(recursive=True))
            usages = [process.memory_info() for process in processes]
            peak_bytes = max(peak_bytes, sum(usage.rss - usage.shared for usage in usages))
        with suppress(psutil.TimeoutExpired):
            root_process.wait(0.25)
    if root_process.returncode:
        raise subprocess.CalledProcessError(root_process.returncode, command)
    return {"seconds": time.perf_counter() - start_time, "gigabytes": peak_bytes / 1e9}


class Case(NamedTuple):
    """A command's arguments and, if the Python API has an equivalent, a function that calls it."""

    arguments: Sequence[object]
    call_api: Callable[[], object] | None = None


def prepare_cases(directory: Path, scale: int) -> dict[str, Case]:
    """Write inputs of a size proportional to `scale`, and return the cases by name.

    The cases must run in order, because later ones read the outputs of earlier ones.
    """
    rows = list(read_jsonl([resolve_prompt_path("starter-train")]))
    small_table, large_table = directory / "small.jsonl", directory / "large.jsonl"
    write_jsonl(small_table, rows[: 4 * scale])
    write_jsonl(large_table, ({"caption": row["caption"]} for row in rows * 10 * scale))
    clips, corpus, run = directory / "clips", directory / "corpus", directory / "nft"
    pretraining = [f"corpora.scenes.path={corpus}", "corpora.speech=null", "batch_size=4"]
    pretraining.append(f"steps={5 * scale}")
    training = ["guard=null", "held_out=null", f"steps={3 * scale}"]

    def generate_clips() -> object:
        policy = voxrl.load_policy("starter")
        return list(map(policy.generate, read_prompts(small_table)))

    def build_training_case(algorithm: str) -> Case:
        overrides, output = [*training, f"algorithm={algorithm}"], directory / algorithm
        return Case(
            ("train", _EXAMPLE_RECIPE, *overrides, "--out", output),
            partial(voxrl.train, _EXAMPLE_RECIPE, overrides, output_directory=f"{output}-api"),
        )

    evaluate = partial(voxrl.evaluate, "starter", prompts=small_table)
    return {
        "prompts": Case(("prompts", large_table)),
        "dry run": Case(("train", "starter", f"prompts={large_table}", "--dry-run")),
        "corpus prompts": Case(
            ("corpus", "prompts", f"count={200 * scale}", "--out", directory / "set")
        ),
        "generate": Case(("generate", small_table, "-o", clips), generate_clips),
        "score": Case(("score", clips), partial(voxrl.score, clips)),
        "evaluate": Case(
            ("evaluate", "starter", "--prompts", small_table, "--out", directory / "evaluation"),
            partial(evaluate, output_directory=directory / "evaluation-api"),
        ),
        "corpus encode": Case(
            ("corpus", "encode", clips, "--like", "starter", "round_trip_clips=0", "--out", corpus)
        ),
        "pretrain": Case(
            ("pretrain", "starter", *pretraining, "--out", directory / "sft"),
            partial(voxrl.pretrain, "starter", pretraining, output_directory=directory / "sft-api"),
        ),
        **{f"train {name}": build_training_case(name) for name in BUILTIN_ALGORITHMS},
        "report": Case(("report", run)),
        "compare": Case(("report", run, directory / "art", "-o", directory / "comparison.html")),
        "export": Case(
            ("export", run, "-o", directory / "export"),
            partial(voxrl.export, run, output_directory=directory / "export-api"),
        ),
    }


def main() -> None:
    """Print a line for each case at scales 1 and 10. The API runs in this process, whose modules
    are mostly imported, as in a notebook."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="by default, all")
    names = parser.parse_args().cases
    for scale in (1, 10):
        with tempfile.TemporaryDirectory(prefix="voxrl-") as directory:
            for name, case in prepare_cases(Path(directory), scale).items():
                if names and name not in names:
                    continue
                command = measure_command(*case.arguments)
                api_seconds = case.call_api and time_call(case.call_api).seconds
                print_metrics(case=name, scale=scale, command=command, api_seconds=api_seconds)


if __name__ == "__main__":
    main()
