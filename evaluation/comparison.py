"""Paired comparisons of metrics, with bootstrap confidence intervals over prompts."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

_BOOTSTRAP_RESAMPLE_COUNT = 4000

PromptMetrics = Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class MetricDefinition:
    """How a metric is aggregated and compared."""

    sign: float = 1  # -1 if lower is better
    is_trained: bool | None = None  # whether training optimized it; None if that is unknown
    count_key: str | None = None  # for an error rate, the key of each prompt's denominator


_DEFAULT_DEFINITIONS = {"wer": MetricDefinition(sign=-1, count_key="words")}


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """One metric's statistics. Without a baseline, `before`, `gain` and `gain_ci95` are None.

    The field names are keys in evaluation.json and ratings.json.
    """

    before: float | None = None  # the baseline's mean
    after: float  # the candidate's mean
    after_ci95: tuple[float, float] | None = None  # the 95% confidence interval of `after`
    gain: float | None = None  # the difference of the means, signed so that positive is better
    gain_ci95: tuple[float, float] | None = None  # the 95% confidence interval of `gain`
    prompts: int  # the number of prompts that have this metric
    trained: bool | None = None  # whether training optimized it; None if that is unknown

    def get_change(self) -> Literal["better", "worse", ""]:
        """Return the direction of the gain, or "" if the gain is not significant."""
        if not self.gain_ci95 or self.prompts < 2:
            return ""
        lower_bound, upper_bound = self.gain_ci95
        return "better" if lower_bound > 0 else "worse" if upper_bound < 0 else ""

    def get_training_label(self) -> str:
        """Return "trained", "untrained", or "" if `trained` is None."""
        return {True: "trained", False: "untrained", None: ""}[self.trained]


def compare_metrics(
    baseline: Sequence[PromptMetrics] | None,
    candidate: Sequence[PromptMetrics],
    definitions: Mapping[str, MetricDefinition] = _DEFAULT_DEFINITIONS,
) -> dict[str, Comparison]:
    """Compare each metric on the prompts for which both `baseline` and `candidate` have it.

    Higher is better unless `definitions` specifies otherwise. For an error rate, the result also
    contains `NAME_pooled`, the mean weighted by each prompt's denominator.
    """
    systems = [candidate] if baseline is None else [baseline, candidate]
    count_keys = {definition.count_key for definition in definitions.values()}
    comparisons = {}
    for name in dict.fromkeys(name for row in candidate for name in row if name not in count_keys):
        rows = [
            row for row in zip(*systems, strict=True) if all(name in metrics for metrics in row)
        ]
        if not rows:
            continue
        definition = definitions.get(name, MetricDefinition())
        values = np.array([[metrics[name] for metrics in row] for row in rows])
        comparisons[name] = _bootstrap_comparison(definition, values, np.ones(len(values)))
        if definition.count_key:
            denominators = np.array([row[-1].get(definition.count_key, 1) for row in rows])
            pooled_comparison = _bootstrap_comparison(definition, values, denominators)
            comparisons.setdefault(f"{name}_pooled", pooled_comparison)
    return comparisons


def format_numbers(*values: float, sign: str = "") -> list[str]:
    """Format all `values` with three decimals, or in scientific notation if very large or small."""
    max_magnitude = max(map(abs, values))
    format_spec = ".2e" if max_magnitude >= 1e4 or 0 < max_magnitude < 5e-4 else ".3f"
    return [f"{value:{sign}{format_spec}}" for value in values]


def format_gain(comparison: Comparison) -> tuple[str, str]:
    """Format the gain of a paired `comparison` and its confidence interval."""
    assert comparison.gain is not None and comparison.gain_ci95
    gain, *bounds = format_numbers(comparison.gain, *comparison.gain_ci95, sign="+")
    return gain, " to ".join(bounds)


def format_cells(comparison: Comparison) -> list[str]:
    """Format a table row: both means, gain and interval, or mean and interval if unpaired."""
    if comparison.before is not None:
        return [*format_numbers(comparison.before, comparison.after), *format_gain(comparison)]
    mean, *bounds = format_numbers(comparison.after, *comparison.after_ci95 or ())
    return [mean, " to ".join(bounds)]


def merge_duplicates[Row](
    rows: Mapping[str, Row], get_key: Callable[[Row], Hashable]
) -> dict[str, Row]:
    """Merge the rows that have equal keys into the first, under a name such as `a = b`."""
    names_by_key: dict[Hashable, list[str]] = {}
    for name, row in rows.items():
        names_by_key.setdefault(get_key(row), []).append(name)
    return {" = ".join(names): rows[names[0]] for names in names_by_key.values()}


def merge_equal_metrics(comparisons: Mapping[str, Comparison]) -> dict[str, Comparison]:
    """Merge the metrics that a table would show identically, as a single reward and the total."""
    return merge_duplicates(
        comparisons,
        lambda metric: (*format_cells(metric), metric.get_change(), metric.prompts, metric.trained),
    )


def format_table(comparisons: Mapping[str, Comparison]) -> str:
    """Format `comparisons` as a plain-text table with one row per distinct metric."""
    is_paired = any(comparison.gain_ci95 for comparison in comparisons.values())
    header = ["", *(("before", "after", "gain") if is_paired else ("mean",)), "95% interval"]
    table = [[*header, "", ""]] + [
        [name, *format_cells(comparison), comparison.get_training_label(), comparison.get_change()]
        for name, comparison in merge_equal_metrics(comparisons).items()
    ]
    return align_columns(table, "<" + ">" * (len(header) - 2) + "<<<")


def align_columns(table: Sequence[Sequence[str]], alignments: str) -> str:
    """Format `table` as text. `alignments` has `<` or `>` for each column."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join(
        "  ".join(
            f"{cell:{alignment}{width}}"
            for cell, alignment, width in zip(row, alignments, widths, strict=True)
            if width
        ).rstrip()
        for row in table
    )


def _bootstrap_comparison(
    definition: MetricDefinition, values: np.ndarray, weights: np.ndarray
) -> Comparison:
    """Compare the weighted means of `values` [prompts, systems]. `weights` is [prompts]."""
    rng = np.random.default_rng(0)
    prompt_count, system_count = values.shape
    resampled_weights = (
        weights * rng.multinomial(prompt_count, [1 / prompt_count] * prompt_count)
        for _ in range(_BOOTSTRAP_RESAMPLE_COUNT)
    )
    resampled_means = np.array([sample @ values / sample.sum() for sample in resampled_weights])
    means = (weights @ values / weights.sum()).tolist()
    candidate_interval = _compute_confidence_interval(resampled_means[:, -1])
    if system_count == 1:
        return Comparison(after=means[0], after_ci95=candidate_interval, prompts=prompt_count)
    # The gain is baseline - candidate if lower is better, and candidate - baseline otherwise.
    minuend_index, subtrahend_index = (0, 1) if definition.sign < 0 else (1, 0)
    resampled_gains = resampled_means[:, minuend_index] - resampled_means[:, subtrahend_index]
    return Comparison(
        before=means[0],
        after=means[1],
        after_ci95=candidate_interval,
        gain=means[minuend_index] - means[subtrahend_index],
        gain_ci95=_compute_confidence_interval(resampled_gains),
        prompts=prompt_count,
        trained=definition.is_trained,
    )


def _compute_confidence_interval(resampled_values: np.ndarray) -> tuple[float, float]:
    lower_bound, upper_bound = np.quantile(resampled_values, [0.025, 0.975]).tolist()
    return lower_bound, upper_bound
