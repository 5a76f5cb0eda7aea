"""Reading metrics.jsonl, which may be incomplete during a run or corrupt after a crash."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from evaluation.validation_history import ValidationHistory
from voxrl.utils.storage import Storage

METRICS_FILENAME = "metrics.jsonl"
VALIDATION_PREFIX = "guard/"


class MetricSeries(NamedTuple):
    """The values of one metric over training steps."""

    steps: list[int]
    values: list[float]


def parse_step_line(line: bytes) -> dict[str, Any] | None:
    """Return the metrics of one step, or None if `line` is incomplete or corrupt."""
    with suppress(ValueError, LookupError, TypeError):
        if line.endswith(b"\n") and isinstance((metrics := json.loads(line))["step"], int):
            return metrics
    return None


def read_step_rows(storage: Storage) -> list[dict[str, Any]]:
    """Return the intact rows of metrics.jsonl."""
    content = storage.read(METRICS_FILENAME) if storage.exists(METRICS_FILENAME) else b""
    return list(filter(None, map(parse_step_line, content.splitlines(keepends=True))))


def read_metric_series(
    storage: Storage, history: ValidationHistory | None
) -> dict[str, MetricSeries]:
    """Return each metric's series. Those of validation are from `history`, because metrics.jsonl
    also has the results that a resume has discarded."""
    training_series = _group_by_metric((row["step"], row) for row in read_step_rows(storage))
    validation_series = _group_by_metric(
        (result.step, result.compute_means()) for result in (history.checks if history else [])
    )
    return {
        name: series
        for name, series in training_series.items()
        if not name.startswith(VALIDATION_PREFIX)
    } | {VALIDATION_PREFIX + name: series for name, series in validation_series.items()}


def _group_by_metric(
    step_metrics: Iterable[tuple[int, Mapping[str, float]]],
) -> dict[str, MetricSeries]:
    series_by_name: dict[str, MetricSeries] = {}
    for step, metrics in step_metrics:
        for name, value in metrics.items():
            if value is not None:  # A non-finite value is stored as null.
                series = series_by_name.setdefault(name, MetricSeries([], []))
                series.steps.append(step)
                series.values.append(value)
    return series_by_name
