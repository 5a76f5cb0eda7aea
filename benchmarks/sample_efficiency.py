"""Plot held-out gain against rollouts: `python -m benchmarks.sample_efficiency --out DIR`.

Each curve is one `voxrl train` run for each seed, and its points are the run's validation results.
Finished runs in DIR are reused, and interrupted ones resume.
"""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from benchmarks.ablations import print_table, run_command
from evaluation.comparison import Comparison, compare_metrics, format_gain
from evaluation.pages import REPORT_FILENAME
from evaluation.validation_history import ValidationHistory
from learner.algorithms.registry import BUILTIN_ALGORITHMS
from voxrl.orchestrator.config import TrainRecipe
from voxrl.orchestrator.recipe_loader import load_recipe

type Curve = dict[int, Comparison]  # the gain in total reward, by the number of rollouts

# The recipe and overrides of every run. They disable early stopping, the test prompts and the
# evaluation-only rewards.
_BASE_ARGUMENTS = (
    *("custom-reward", "held_out=null", "rewards.semantic=null", "rewards.linguistic=null"),
    *(
        "guard.prompts=starter-validation",
        "guard.every=4",
        "guard.count=32",
        "guard.tolerance=1000",
    ),
)
# The reward of each panel, in benchmarks/score_rewards.py.
TASKS = {
    "brightness": "score_brightness",
    "speech-duration": "SpeechDurationReward",
    "level": "score_level",
    "earliness": "score_earliness",
    "fade-out": "score_fade_out",
}


def measure_curve(arguments: Sequence[str], seeds: Sequence[int], directory: Path) -> Curve:
    """Run `voxrl train` with `arguments` for each seed. Each prompt's gain is their mean."""
    histories = [
        _run_training([*arguments, f"seed={seed}"], directory / f"seed-{seed}") for seed in seeds
    ]
    rollout = load_recipe(TrainRecipe, "train", arguments[0], arguments[1:]).rollout
    rows_by_rollouts = {
        results[0].step * rollout.prompts_per_step * rollout.group_size: [
            {"reward": fmean(row["reward"] for row in rows)}
            if all("reward" in row for row in rows)
            else {}
            for rows in zip(*(result.prompts for result in results), strict=True)
        ]
        for results in zip(*(history.checks for history in histories), strict=True)
    }
    return {
        rollout_count: compare_metrics(rows_by_rollouts[0], rows)["reward"]
        for rollout_count, rows in rows_by_rollouts.items()
    }


def plot_curves(curves_by_task: Mapping[str, Mapping[str, Curve]], file: Path) -> None:
    """Write a panel for each task, with a curve and its 95% interval for each algorithm."""
    figure = Figure(figsize=(3.1 * len(curves_by_task), 2.9), layout="constrained")
    (panels,) = figure.subplots(1, len(curves_by_task), squeeze=False)
    for axes, (task, curves) in zip(panels, curves_by_task.items(), strict=True):
        for (label, curve), marker in zip(curves.items(), "os^Dv" * len(curves), strict=False):
            points = curve.values()
            axes.plot(list(curve), [point.gain for point in points], marker=marker, label=label)
            bounds = zip(*(point.gain_ci95 or (0, 0) for point in points), strict=True)
            axes.fill_between(list(curve), *bounds, alpha=0.15)
        axes.axhline(0, color="gray", linewidth=0.5)
        axes.set(title=task, xlabel="rollouts")
    panels[0].set_ylabel("held-out gain")
    panels[0].legend()
    figure.savefig(file, dpi=110)


def main() -> None:
    """Write DIR/sample-efficiency.png, and print each curve's final gain."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for every run")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--algorithms", nargs="+", default=list(BUILTIN_ALGORITHMS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    curves_by_task: dict[str, dict[str, Curve]] = {task: {} for task in args.tasks}
    for task, curves in curves_by_task.items():
        for algorithm in args.algorithms:
            label = algorithm.rpartition(":")[2]
            reward_override = f"rewards.score.use=benchmarks.score_rewards:{TASKS[task]}"
            arguments = [*_BASE_ARGUMENTS, reward_override, f"algorithm={algorithm}"]
            directory = args.out.joinpath(task, label, *args.overrides)
            curves[label] = measure_curve([*arguments, *args.overrides], args.seeds, directory)
    plot_curves(curves_by_task, args.out / "sample-efficiency.png")
    rows = {
        task: ["{} ({})".format(*format_gain(curve[max(curve)])) for curve in curves.values()]
        for task, curves in curves_by_task.items()
    }
    print_table("reward", [f"`{name}`" for name in args.algorithms], rows)


def _run_training(arguments: Sequence[str], directory: Path) -> ValidationHistory:
    history = ValidationHistory.read(run_command(["train", *arguments], directory, REPORT_FILENAME))
    assert history
    return history


if __name__ == "__main__":
    main()
