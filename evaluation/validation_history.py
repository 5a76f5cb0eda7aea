"""guard.json: a run's validation results, best-policy selection and early stopping."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Literal

import numpy as np

from evaluation.comparison import format_numbers
from voxrl.utils.settings import Settings
from voxrl.utils.storage import Storage
from voxrl.utils.versioned_json import read_versioned_json

HISTORY_FILENAME = "guard.json"
# The level is low because of multiple comparisons: a run tests several rewards many times.
_SIGNIFICANCE_LEVEL = 0.002


class ValidationResult(Settings):
    """The scores of one validation run."""

    step: int
    prompts: list[dict[str, float]]  # for each prompt, the total `reward` and each reward's score

    def compute_means(self) -> dict[str, float]:
        """Compute the mean of each score over the prompts that have it."""
        names = dict.fromkeys(name for scores in self.prompts for name in scores)
        return {
            name: fmean(scores[name] for scores in self.prompts if name in scores) for name in names
        }

    def count_scored_prompts(self, reward_weights: Mapping[str, float]) -> int:
        """Return the number of prompts that have a score from a reward with a nonzero weight."""
        return sum(any(map(reward_weights.get, scores)) for scores in self.prompts)

    def is_comparable(
        self, baseline: ValidationResult, reward_weights: Mapping[str, float]
    ) -> bool:
        """Return whether the same rewards scored over half of the prompts scored in `baseline`."""
        common_prompts = [
            baseline_scores
            for baseline_scores, scores in zip(baseline.prompts, self.prompts, strict=True)
            if baseline_scores.keys() == scores.keys()
        ]
        overlap = ValidationResult(step=self.step, prompts=common_prompts)
        baseline_count = baseline.count_scored_prompts(reward_weights)
        return 2 * overlap.count_scored_prompts(reward_weights) > baseline_count


class ValidationHistory(Settings):
    """The contents of guard.json."""

    format_version: Literal[1] = 1
    identity: str  # a digest of the prompts, rewards and initial policy that all results share
    checks: list[ValidationResult] = []  # the validation results; the first is the initial policy's
    kept: int = 0  # the selected best step, whose weights are in best-policy/
    collapse: str | None = None  # a description of the last result's significant regression, if any

    @staticmethod
    def read(storage: Storage) -> ValidationHistory | None:
        """Read guard.json from `storage`. Return None if it does not exist."""
        if not storage.exists(HISTORY_FILENAME):
            return None
        return read_versioned_json(
            storage, HISTORY_FILENAME, ValidationHistory, "a validation history"
        )

    def write(self, storage: Storage) -> None:
        """Write guard.json to `storage`."""
        storage.write(HISTORY_FILENAME, self.model_dump_json().encode())

    def add_and_select_best(
        self, reward_weights: dict[str, float], tolerance: float, *new_results: ValidationResult
    ) -> ValidationHistory:
        """Return a history with `new_results` appended, and `kept` and `collapse` updated.

        The latest result is a regression if any reward is significantly worse than the initial
        policy's, or the total is significantly worse than the highest total. Otherwise it is
        selected if its total is at least the initial policy's and within one standard error of the
        highest, because the highest mean over few prompts is partly noise. A result with too few
        scored prompts is never selected, and never counts as the highest.
        """
        results = [*self.checks, *new_results]
        initial, latest = results[0], results[-1]
        eligible_results = [
            result
            for result in results
            if result.is_comparable(initial, reward_weights)
            and not _detect_regression(initial, result, reward_weights, tolerance)
        ]
        best = max(
            eligible_results,
            key=lambda result: _compute_reward_deltas(initial, result).mean(),
            default=initial,
        )
        regression = _detect_regression(initial, latest, reward_weights, tolerance)
        if not regression:
            regression = _detect_regression(best, latest, {}, tolerance)
        is_selected = (
            bool(new_results)
            and latest in eligible_results
            and not regression
            and _compute_reward_deltas(initial, latest).mean() >= 0
            and _is_within_standard_error(best, latest)
        )
        return ValidationHistory(
            identity=self.identity,
            checks=results,
            kept=latest.step if is_selected else self.kept,
            collapse=regression,
        )

    def is_reproduced_by(self, repeated_results: Sequence[ValidationResult]) -> bool:
        """Return whether `repeated_results` reproduce the stored scores of their steps."""
        scores_by_step = {result.step: result.prompts for result in self.checks}
        return all(
            result.step in scores_by_step
            and all(
                stored.keys() == repeated.keys()
                and all(math.isclose(stored[name], repeated[name], rel_tol=1e-3) for name in stored)
                for stored, repeated in zip(
                    scores_by_step[result.step], result.prompts, strict=True
                )
            )
            for result in repeated_results
        )


def _get_paired_scores(
    baseline: ValidationResult, candidate: ValidationResult, name: str
) -> np.ndarray:
    """Return the baseline's and the candidate's values of the score `name`, as [2, prompts].

    A prompt's total reward is included only if the same rewards scored it in both results.
    """
    pairs = [
        (baseline_scores[name], candidate_scores[name])
        for baseline_scores, candidate_scores in zip(
            baseline.prompts, candidate.prompts, strict=True
        )
        if name in baseline_scores
        and name in candidate_scores
        and (name != "reward" or baseline_scores.keys() == candidate_scores.keys())
    ]
    return np.array(pairs).reshape(-1, 2).T


def _compute_reward_deltas(baseline: ValidationResult, candidate: ValidationResult) -> np.ndarray:
    baseline_totals, candidate_totals = _get_paired_scores(baseline, candidate, "reward")
    return candidate_totals - baseline_totals


def _normalize_magnitude(values: np.ndarray) -> np.ndarray:
    """Divide `values` by their maximum magnitude, so that squares do not overflow or underflow."""
    return values / (float(np.abs(values).max(initial=0)) or 1)


def _is_within_standard_error(baseline: ValidationResult, candidate: ValidationResult) -> bool:
    """Return whether the total of `candidate` is at most one standard error below `baseline`."""
    deltas = _normalize_magnitude(_compute_reward_deltas(baseline, candidate))
    return len(deltas) > 0 and deltas.mean() >= -deltas.std() / len(deltas) ** 0.5


def _detect_regression(
    baseline: ValidationResult,
    candidate: ValidationResult,
    reward_weights: dict[str, float],
    tolerance: float,
) -> str | None:
    """Describe the first regression of the total or of a reward. Return None if there is none.

    A regression must be significant in a one-sided paired t-test, and must exceed `tolerance`
    times the standard deviation of the baseline's scores over prompts.
    """
    for name, weight in ({"reward": 1.0} | reward_weights).items():
        paired_scores = _get_paired_scores(baseline, candidate, name)
        baseline_scores, candidate_scores = _normalize_magnitude(paired_scores)
        decreases = np.sign(weight) * (baseline_scores - candidate_scores)
        if len(decreases) < 2 or decreases.mean() <= tolerance * baseline_scores.std():
            continue
        from scipy import stats  # slow to import, and rarely needed

        critical_value = stats.t.isf(_SIGNIFICANCE_LEVEL, len(decreases) - 1)
        if decreases.mean() > critical_value * stats.sem(decreases):
            baseline_mean, candidate_mean = format_numbers(*paired_scores.mean(1))
            return (
                f"held-out {name} went from {baseline_mean} at step {baseline.step} to "
                f"{candidate_mean} at step {candidate.step}"
            )
    return None
