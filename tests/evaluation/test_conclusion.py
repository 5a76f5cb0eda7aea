"""Tests of metric signs, and of the conclusion that summarizes a comparison."""

import json

import pytest

from clips import Prompt
from evaluation.conclusion import build_conclusion, format_result
from evaluation.result import EvaluationResult
from evaluation.samples import ScoredClip
from rewards import Score
from rewards.advantage import aggregate_rewards


def compute_metrics(weights, deltas, detail_factories=None, is_training=True):
    """Compare a baseline with a candidate whose scores differ from it by `deltas`.

    A reward's entry in `detail_factories` maps the system index (0 or 1) to the score's details.
    """

    def build_details(name, system_index):
        return detail_factories[name](system_index) if name in (detail_factories or {}) else {}

    def build_clip(system_index, index):
        scores = {
            name: [Score((index + system_index) * delta, build_details(name, system_index))]
            for name, delta in deltas.items()
        }
        (rewards,) = aggregate_rewards(scores, weights)
        return ScoredClip(Prompt(str(index), "Rain."), 1, rewards, {"kl": 1 - system_index})

    systems = [[build_clip(system_index, index) for index in range(4)] for system_index in (0, 1)]
    return EvaluationResult.from_clips(*systems, weights, is_training).metrics


def test_gain_is_decrease_when_reward_weight_is_negative():
    metrics = compute_metrics({"noise": -2}, {"noise": -1})
    assert (metrics["noise"].gain, metrics["reward"].gain) == (1, 2)


def test_wer_gain_is_decrease_when_reward_weight_is_negative():
    detail_factories = {"errors": lambda system_index: {"wer": 1 - system_index}}
    assert compute_metrics({"errors": -1}, {"errors": -1}, detail_factories)["wer"].gain == 1


@pytest.mark.parametrize("name", ["wer", "wer_pooled", "kl", "words"])
def test_reward_gain_is_increase_when_name_collides_with_metric(name):
    detail_factories = {"asr": lambda system_index: {"wer": system_index, "words": 3}}
    metrics = compute_metrics({name: 1, "asr": 0}, {name: 1, "asr": 1}, detail_factories)
    assert metrics[name].gain == 1 and metrics[name].trained
    assert metrics["asr.wer" if name == "wer" else "wer"].gain == -1
    assert metrics["reference.kl" if name == "kl" else "kl"].gain == 1


@pytest.mark.parametrize(
    ("weights", "deltas", "expected_headline", "expected_detail"),
    [
        ({"a": 1, "b": 0}, {"a": 1, "b": 1}, "Better.", "improved significantly: b."),
        ({"a": 1, "b": 0}, {"a": 1, "b": -1}, "Mixed.", "worse: b (untrained)."),
        ({"a": 1, "b": 0.1}, {"a": 1, "b": -1}, "Mixed.", "worse: b."),
        ({"a": 1, "b": 0}, {"a": 1, "b": 0}, "Higher on the trained rewards only.", "No untrained"),
        ({"a": 1}, {"a": 1}, "Higher on the trained rewards only.", "weight 0"),
        ({"a": 1, "b": 0}, {"a": 0, "b": -1}, "Worse.", "worse: b"),
        ({"a": 1, "b": 0}, {"a": -1, "b": 1}, "Worse.", "worse: a"),
        ({"a": 1}, {"a": 0}, "No clear change.", "+0.000"),
    ],
)
def test_conclusion_accounts_for_every_metric(weights, deltas, expected_headline, expected_detail):
    metrics = compute_metrics(weights, deltas)
    del metrics["kl"]
    conclusion = build_conclusion(metrics)
    assert conclusion.headline == expected_headline and expected_detail in conclusion.details


def test_format_result_labels_trained_metrics_and_regressions():
    lines = format_result(compute_metrics({"a": 1, "b": 0}, {"a": 1, "b": -1})).splitlines()
    assert lines[1].startswith("reward = a ")
    assert [line.split()[-2:] for line in lines[1:3]] == [
        ["trained", "better"],
        ["untrained", "worse"],
    ]
    assert lines[-1].startswith("Mixed.")
    assert "trained" not in format_result(compute_metrics({"a": 1}, {"a": 1}, is_training=False))


@pytest.mark.parametrize("scale", [1e-7, 1e200])
def test_metrics_are_finite_and_use_scientific_notation_when_scores_are_extreme(scale):
    metrics = compute_metrics({"a": 1}, {"a": scale})
    json.dumps(vars(metrics["a"]), allow_nan=False)
    assert f"{scale:+.2e} to {scale:+.2e}" in format_result(metrics)
