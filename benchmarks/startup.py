"""Time `voxrl train` until its first step starts: `python -m benchmarks.startup`.

`--baseline DIRECTORY` also times another checkout of voxrl, in alternation.
"""

import argparse
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.support import print_metrics

_REPOSITORY_ROOT = Path(__file__).parents[1]
_RECIPES = {
    "custom-reward": ["rewards.loudness.use=examples/loudness.py:loudness"],
    "brief": [],
}
_READY_MESSAGE = "reward precision:"  # the last line before the first rollouts


def measure_startup_seconds(checkout: Path, recipe: str) -> float:
    """Start a run with the code in `checkout`, and interrupt it once it is ready."""
    with tempfile.TemporaryDirectory(prefix="voxrl-") as directory:
        command = [sys.executable, "-m", "launch", "train", recipe, *_RECIPES[recipe]]
        start_time = time.perf_counter()
        with subprocess.Popen(
            [*command, "--out", directory], cwd=checkout, stderr=subprocess.PIPE, text=True
        ) as process:
            assert process.stderr
            if not any(_READY_MESSAGE in line for line in process.stderr):
                raise subprocess.CalledProcessError(process.wait(), command)
            seconds = time.perf_counter() - start_time
            process.send_signal(signal.SIGINT)
            process.communicate()
    return seconds


def main() -> None:
    """Print the median seconds of each recipe and checkout."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, metavar="DIRECTORY")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    checkouts = {"current": _REPOSITORY_ROOT} | (
        {"baseline": args.baseline} if args.baseline else {}
    )
    for recipe in _RECIPES:
        seconds: dict[str, list[float]] = {name: [] for name in checkouts}
        for _ in range(args.repeats):
            for name, checkout in checkouts.items():
                seconds[name].append(measure_startup_seconds(checkout, recipe))
        print_metrics(recipe=recipe, **{name: median(values) for name, values in seconds.items()})


if __name__ == "__main__":
    main()
