"""A comparison of several runs: the settings that differ, their results, and overlaid curves."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from evaluation.comparison import (
    Comparison,
    align_columns,
    format_gain,
    format_numbers,
    merge_duplicates,
)
from evaluation.media import render_line_chart
from evaluation.pages import render_page
from evaluation.result import EVALUATION_FILENAME, EvaluationResult
from evaluation.run_config import read_run_config
from evaluation.step_log import VALIDATION_PREFIX, read_metric_series
from evaluation.validation_history import ValidationHistory
from voxrl.utils.errors import VoxrlError
from voxrl.utils.redaction import redact_settings
from voxrl.utils.settings import flatten_dict
from voxrl.utils.storage import Storage, write_atomically

COMPARISON_FILENAME = "comparison.html"
_PAGE_MARKER = b"<title>voxrl comparison: "
_DIAGNOSTIC_NAMES = ("loss", "validation_loss", "kl", "drift", "diversity", "time/step")


def write_comparison(runs: Sequence[Storage], file: Path) -> str:
    """Write the comparison of `runs` to the page `file`, and return its tables as text."""
    if file.exists() and not (file.is_file() and _PAGE_MARKER in file.read_bytes()):
        raise VoxrlError(f"{file} exists, and is not a comparison of runs. Choose another -o.")
    names = [run.root.rpartition("/")[2] for run in runs]
    labels = names if len(set(names)) == len(runs) else [run.location for run in runs]
    labels = redact_settings(labels)
    tables = {
        "Settings that differ": _compare_settings(runs),
        "Results on test prompts: mean (gain; 95% interval of the gain)": _compare_results(runs),
    }
    page = render_page(
        COMPARISON_FILENAME, labels=labels, tables=tables, charts=_render_charts(runs, labels)
    )
    write_atomically(file, [page])
    return "\n\n".join(
        f"{title}\n{align_columns([['', *labels], *rows], '<' * (len(runs) + 1))}"
        if rows
        else f"{title}\nnone"
        for title, rows in tables.items()
    )


def _compare_settings(runs: Sequence[Storage]) -> list[list[str]]:
    # Runs of format version 1 may have stored secrets.
    configs = [flatten_dict(redact_settings(read_run_config(run))) for run in runs]
    rows = [
        [key, *(_format_setting(config, key) for config in configs)]
        for key in dict.fromkeys(key for config in configs for key in config)
    ]
    # An `evaluate` directory has no settings.
    return [
        row
        for row in rows
        if len({cell for cell, config in zip(row[1:], configs, strict=True) if config}) > 1
    ]


def _format_setting(config: Mapping[str, Any], key: str) -> str:
    value = config.get(key, "-")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _compare_results(runs: Sequence[Storage]) -> list[list[str]]:
    results = [
        EvaluationResult.read(run).metrics if run.exists(EVALUATION_FILENAME) else {}
        for run in runs
    ]
    rows = {
        name: [_format_metric(metrics.get(name)) for metrics in results]
        for name in dict.fromkeys(name for metrics in results for name in metrics)
    }
    return [[name, *cells] for name, cells in merge_duplicates(rows, tuple).items()]


def _format_metric(metric: Comparison | None) -> str:
    if not metric:
        return "-"
    (mean,) = format_numbers(metric.after)
    return f"{mean} ({'; '.join(format_gain(metric))})" if metric.gain_ci95 else mean


def _render_charts(runs: Sequence[Storage], labels: Sequence[str]) -> dict[str, str]:
    """Return a chart for each metric. A run has the same color in all of them."""
    series_by_run = [read_metric_series(run, ValidationHistory.read(run)) for run in runs]
    all_names = list(dict.fromkeys(name for series in series_by_run for name in series))
    names = [
        *(name for name in all_names if name.startswith(VALIDATION_PREFIX)),
        *(name for name in all_names if name.startswith("reward/")),
        *(name for name in _DIAGNOSTIC_NAMES if name in all_names),
    ]
    charts = {
        name: render_line_chart(
            {label: series.get(name) for label, series in zip(labels, series_by_run, strict=True)},
            smoothed_labels=() if name.startswith((VALIDATION_PREFIX, "validation_")) else labels,
        )
        for name in names
    }
    return merge_duplicates(charts, str)
