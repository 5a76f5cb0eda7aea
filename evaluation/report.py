"""report.html: a self-contained page that shows the results in an output directory."""

import itertools
from collections.abc import Mapping
from operator import itemgetter
from statistics import fmean
from typing import Any

from evaluation.comparison import format_cells, merge_duplicates, merge_equal_metrics
from evaluation.conclusion import build_conclusion
from evaluation.listening_test import Ratings
from evaluation.media import (
    encode_audio_data_uri,
    render_line_chart,
    render_spectrogram,
)
from evaluation.pages import REPORT_FILENAME, write_page
from evaluation.result import EVALUATION_FILENAME, EvaluationResult
from evaluation.rollout_log import RolloutLog
from evaluation.samples import SYSTEMS, SampleStore, merge_details
from evaluation.step_log import VALIDATION_PREFIX, MetricSeries, read_metric_series
from evaluation.validation_history import ValidationHistory
from voxrl.utils.errors import VoxrlError
from voxrl.utils.storage import Storage

_MAX_PROMPT_COUNT = 16
_RECENT_STEP_COUNT = 5
_EXTREME_GROUP_COUNT = 3
# Chart titles by metric key prefix.
_DIAGNOSTIC_CHART_TITLES = {
    "share/": "fraction of within-group variance, by reward",
    "spread/": "standard deviation within groups, by reward",
    "tied_groups": "zero-variance groups",
    "diversity": "diversity within groups",
    "kl": "KL",
    "active_dimensions": "active dimensions of the realization latent",
    "drift": "weight drift",
    "loss": "loss",
    "validation_loss": "validation loss",
}
_NOISY_PREFIXES = ("share/", "spread/", "diversity", "loss")  # They depend on each step's data.


def write_report(storage: Storage) -> str:
    """Write report.html from the results that exist in `storage`, and return its URI."""
    evaluation = EvaluationResult.read(storage) if storage.exists(EVALUATION_FILENAME) else None
    history = ValidationHistory.read(storage)
    series_by_name = read_metric_series(storage, history)
    ratings = Ratings.read(storage)
    if not evaluation and not series_by_name and not history:
        raise VoxrlError(
            f"{storage.location} has no results. Specify the --out of train, pretrain or evaluate."
        )
    steps = series_by_name["step"].steps if "step" in series_by_name else [0]
    step_count, last_step = len(steps), steps[-1]
    # A regression is outdated if the run was resumed afterward with `guard=null`.
    regression = history.collapse if history and history.checks[-1].step >= last_step else None
    are_ratings_current = ratings and evaluation and ratings.systems == evaluation.systems
    return write_page(
        storage,
        REPORT_FILENAME,
        run_name=storage.root.rpartition("/")[2],
        evaluation=evaluation,
        conclusion=build_conclusion(evaluation.metrics) if evaluation else None,
        format_cells=format_cells,
        merge_equal_metrics=merge_equal_metrics,
        regression=regression,
        ratings=ratings if are_ratings_current else None,
        reward_charts=_render_reward_charts(series_by_name, history),
        diagnostic_charts={
            title: render_line_chart(
                matching_series,
                smoothed_labels=matching_series if prefix in _NOISY_PREFIXES else (),
            )
            for prefix, title in _DIAGNOSTIC_CHART_TITLES.items()
            if (matching_series := _select_by_prefix(prefix, series_by_name))
        },
        seconds_by_stage={
            stage: sum(series.values) / step_count
            for stage, series in _select_by_prefix("time/", series_by_name).items()
        },
        extreme_groups=_select_extreme_groups(storage),
        prompts=_build_prompt_contexts(storage) if evaluation else [],
    )


def _select_by_prefix(
    prefix: str, series_by_name: Mapping[str, MetricSeries]
) -> dict[str, MetricSeries]:
    return {
        name.removeprefix(prefix): series
        for name, series in series_by_name.items()
        if name.startswith(prefix)
    }


def _render_reward_charts(
    series_by_name: Mapping[str, MetricSeries], history: ValidationHistory | None
) -> dict[str, str]:
    charts = {}
    for name, training_series in _select_by_prefix("reward/", series_by_name).items():
        series_by_label = {"training": training_series}
        validation_name = VALIDATION_PREFIX + ("reward" if name == "total" else name)
        if validation_name in series_by_name:
            series_by_label["validation"] = series_by_name[validation_name]
        best_step = history.kept if history else None
        charts[name] = render_line_chart(series_by_label, best_step, smoothed_labels={"training"})
    return merge_duplicates(charts, str)


def _select_extreme_groups(storage: Storage) -> dict[str, list[dict[str, Any]]]:
    """Return the template variables of the recent groups with the highest and lowest rewards."""
    log = RolloutLog(storage)
    groups = [
        {"step": step, "mean": fmean(rewards), "rows": rows}
        for step in log.list_steps()[-_RECENT_STEP_COUNT:]
        for rows in log.read_groups(step)
        if (rewards := [row["reward"] for row in rows if row["reward"] is not None])
    ]
    groups.sort(key=itemgetter("mean"))
    best_count = min(_EXTREME_GROUP_COUNT, (len(groups) + 1) // 2)
    worst_count = min(_EXTREME_GROUP_COUNT, len(groups) // 2)

    def add_media(group: dict[str, Any]) -> dict[str, Any]:
        rows = sorted(group["rows"], key=lambda row: -(row["reward"] or 0))
        for row in rows:
            row["transcript"] = merge_details(row).get("transcript")
        for row in (rows[0], rows[-1]):  # The others would make the page too large.
            if audio := "audio" in row and log.read_audio(row["audio"]):
                row["audio_uri"] = encode_audio_data_uri(*audio)
        return group | {"rows": rows}

    selection = {"Best": groups[::-1][:best_count], "Worst": groups[:worst_count]}
    return {title: list(map(add_media, items)) for title, items in selection.items() if items}


def _build_prompt_contexts(storage: Storage) -> list[dict[str, Any]]:
    """Return the template variables of the first `_MAX_PROMPT_COUNT` prompts."""
    stores = {system: SampleStore(storage, system) for system in SYSTEMS}
    rows_by_system = {system: store.read_rows() for system, store in stores.items()}
    return [
        {
            "caption": row["caption"],
            "target_transcript": " ".join(utterance["text"] for utterance in row["speech"]),
            "target_spans": [
                (utterance["start"], utterance["end"])
                for utterance in row["speech"]
                if None not in utterance.values()
            ],
            "clips_by_system": {
                system: _build_clip_context(stores[system], rows[prompt_id])
                for system, rows in rows_by_system.items()
                if prompt_id in rows
            },
        }
        for prompt_id, row in itertools.islice(rows_by_system["after"].items(), _MAX_PROMPT_COUNT)
    ]


def _build_clip_context(store: SampleStore, row: dict[str, Any]) -> dict[str, Any]:
    audio, sample_rate = store.read_audio(row)
    details = merge_details(row)
    return {
        "audio_uri": encode_audio_data_uri(audio, sample_rate),
        "spectrogram_uri": render_spectrogram(audio, sample_rate),
        "duration": len(audio) / sample_rate,
        "scores": row["scores"],
        "transcript": details.get("transcript"),
        "detected_spans": details.get("speech_spans", []),
    }
