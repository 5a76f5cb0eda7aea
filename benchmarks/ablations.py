"""Print the tables of docs/results.md: `python -m benchmarks.ablations TABLE --out DIR`.

The output is Markdown. Each row is one voxrl command, which is printed before it runs. Rows whose
results already exist in DIR are not run again.
"""

import argparse
import shlex
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evaluation.comparison import Comparison, PromptMetrics, compare_metrics
from evaluation.result import EVALUATION_FILENAME, EvaluationResult
from evaluation.samples import SampleStore, merge_details
from voxrl.utils.storage import Storage


@dataclass(frozen=True)
class Ablation:
    """A baseline voxrl command, its variants, and the metrics to report."""

    command: str
    overrides: list[str]  # one table row each, after the baseline's row
    metric_names: tuple[str, ...] = ("semantic", "wer", "PQ", "CE", "CU", "tg_iou")


ABLATIONS = {
    # The demo recipe with `aesthetic` as a fourth reward. Do not use this weight in other recipes:
    # see docs/results.md.
    "rewards": Ablation(
        "train demo guard=null rewards.aesthetic.weight=0.04 rewards.aesthetic.gradients=true",
        [
            f"rewards.{name}.weight=0"
            for name in ("semantic", "aesthetic", "likelihood", "temporal")
        ],
    ),
    "sampler": Ablation(
        "evaluate starter --prompts starter-test count=64 timed_prompts=0",
        [
            *(f"sampler.chunk_frames={frames}" for frames in (8, 100)),
            *(f"sampler.lag={lag}" for lag in (0, 12)),
        ],
    ),
    # The loudness reward improves within a minute of training. The built-in rewards take longer.
    "options": Ablation(
        "train brief prompts=starter-short held_out.prompts=starter-validation "
        "optimizer.ema=0.5 rewards.semantic=null "
        "rewards.linguistic=null rewards.aesthetic=null rewards.loudness.weight=0.05 "
        "rewards.loudness.use=examples/loudness.py:loudness rewards.loudness.options.dbfs=-50",
        [
            *("nft.error=velocity", "nft.shared_noise=false", "advantage.scale=step"),
            *("advantage.normalise_each=true", "snapshots=1", "updates_per_step=1"),
        ],
        ("loudness", "temporal"),
    ),
}


def format_cell(comparison: Comparison) -> str:
    """Format the gain, or the mean if unpaired, with the half-width of its confidence interval."""
    lower_bound, upper_bound = comparison.gain_ci95 or comparison.after_ci95 or (0, 0)
    value = f"{comparison.after:.3f}" if comparison.gain is None else f"{comparison.gain:+.3f}"
    return f"{value} ± {(upper_bound - lower_bound) / 2:.3f}"


def print_table(
    label_header: str, column_names: Sequence[str], rows: Mapping[str, Iterable[str]]
) -> None:
    """Print a Markdown table. The keys of `rows` form the first column, titled `label_header`."""
    lines = [(label_header, *column_names), *((label, *cells) for label, cells in rows.items())]
    header, *body = (f"| {' | '.join(line)} |" for line in lines)
    print(header, "|---" * len(lines[0]) + "|", *body, "", sep="\n")


def run_command(
    command: Sequence[str], output_directory: Path, result_filename: str = EVALUATION_FILENAME
) -> Storage:
    """Run a voxrl `command` unless `output_directory` has its result. Return that directory."""
    if not (output_directory / result_filename).exists():
        arguments = [*command, "--out", str(output_directory)]
        print("voxrl", shlex.join(arguments), file=sys.stderr)
        subprocess.run([sys.executable, "-m", "launch", *arguments], stdout=sys.stderr, check=True)
    return Storage(str(output_directory))


def compare_runs(
    baseline: Storage, candidate: Storage, metric_names: Sequence[str]
) -> dict[str, Comparison]:
    """Compare the stored clips of two runs, paired by prompt."""

    def select_metrics(row: dict[str, Any]) -> PromptMetrics:
        values = merge_details(row) | row["scores"]
        return {name: values[name] for name in metric_names if values.get(name) is not None}

    baseline_rows = SampleStore(baseline, "after").read_rows()
    candidate_rows = SampleStore(candidate, "after").read_rows()
    common_ids = [prompt_id for prompt_id in candidate_rows if prompt_id in baseline_rows]
    return compare_metrics(
        [select_metrics(baseline_rows[prompt_id]) for prompt_id in common_ids],
        [select_metrics(candidate_rows[prompt_id]) for prompt_id in common_ids],
    )


def main() -> None:
    """Run one ablation, and print its results and each variant's gain over the baseline."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=ABLATIONS)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    ablation, output_directory = ABLATIONS[args.table], args.out / args.table
    command, metric_names = ablation.command.split(), ablation.metric_names
    baseline_run = run_command(command, output_directory / "none")
    variant_runs = {
        f"`{override}`": run_command([*command, override], output_directory / override)
        for override in ablation.overrides
    }

    def format_row(comparisons: Mapping[str, Comparison]) -> list[str]:
        return [format_cell(comparisons[name]) for name in metric_names]

    baseline_metrics = EvaluationResult.read(baseline_run).metrics
    rows = {"none": format_row(baseline_metrics)}
    for label, run in variant_runs.items():
        rows[label] = format_row(EvaluationResult.read(run).metrics)
    if baseline_metrics[metric_names[0]].before is not None:
        rows["means before post-training"] = [
            f"{baseline_metrics[name].before:.3f}" for name in metric_names
        ]
    print_table("change", metric_names, rows)
    gain_rows = {
        label: format_row(compare_runs(baseline_run, run, metric_names))
        for label, run in variant_runs.items()
    }
    print_table("gain over the first row", metric_names, gain_rows)


if __name__ == "__main__":
    main()
