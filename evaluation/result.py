"""evaluation.json: metrics over all prompts, and broken down by prompt kind and by duration."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from clips.captions import classify_prompt
from evaluation.clip_metrics import collect_metrics
from evaluation.comparison import Comparison, compare_metrics
from evaluation.conclusion import format_result
from evaluation.samples import ScoredClip
from voxrl.utils.settings import Settings
from voxrl.utils.storage import Storage
from voxrl.utils.versioned_json import read_versioned_json

EVALUATION_FILENAME = "evaluation.json"
_DURATION_BIN_EDGES_SECONDS = (3, 5, 10, 20, 30)

# One clip per prompt, or None if a reward failed on that clip after all retries.
SystemClips = Sequence[ScoredClip | None]
MetricTable = dict[str, Comparison]


class EvaluationResult(Settings):
    """The contents of evaluation.json. The baseline is `before`, and the candidate is `after`."""

    format_version: Literal[1] = 1
    systems: dict[str, str] = {}  # descriptions of `before` and `after`
    judges: dict[str, str] = {}  # descriptions of the rewards that scored the clips, by name
    trained_on: int = 0  # train-test overlap: how many of the prompts are also training prompts
    metrics: MetricTable
    by_kind: dict[str, MetricTable] = {}
    by_duration: dict[str, MetricTable] = {}
    of_the_set: dict[str, dict[str, float]] = {}  # dataset-level (not per-clip) metrics, by system

    @staticmethod
    def from_clips(
        baseline: SystemClips | None,
        candidate: SystemClips,
        reward_weights: Mapping[str, float],
        is_training: bool = False,
    ) -> EvaluationResult:
        """Compare the clips. If `is_training`, mark rewards with a nonzero weight as trained."""
        systems = [baseline, candidate] if baseline else [candidate]
        system_metrics, definitions = collect_metrics(systems, reward_weights, is_training)
        indexed_clips = [(index, clip) for index, clip in enumerate(candidate) if clip]

        def compare_subset(indices: Sequence[int]) -> MetricTable:
            subsets = [[metrics[index] for index in indices] for metrics in system_metrics]
            return compare_metrics(subsets[0] if baseline else None, subsets[-1], definitions)

        def compare_by_label(get_label: Callable[[ScoredClip], str]) -> dict[str, MetricTable]:
            indices_by_label: dict[str, list[int]] = {}
            for index, clip in sorted(indexed_clips, key=lambda pair: pair[1].duration):
                indices_by_label.setdefault(get_label(clip), []).append(index)
            return {label: compare_subset(indices) for label, indices in indices_by_label.items()}

        return EvaluationResult(
            metrics=compare_subset(range(len(candidate))),
            by_kind=compare_by_label(_get_kind_label),
            by_duration=compare_by_label(_get_duration_label),
        )

    @staticmethod
    def read(storage: Storage) -> EvaluationResult:
        """Read evaluation.json from `storage`."""
        return read_versioned_json(storage, EVALUATION_FILENAME, EvaluationResult, "an evaluation")

    def __str__(self) -> str:
        """Return the table of metrics, their conclusion, and the dataset-level metrics."""
        set_lines = (
            f"{name} of {self.systems[system]}: {value:.3f}"
            for system, metrics in self.of_the_set.items()
            for name, value in metrics.items()
        )
        return "\n".join([format_result(self.metrics), *set_lines])

    def write(self, storage: Storage) -> None:
        """Write evaluation.json to `storage`."""
        storage.write(EVALUATION_FILENAME, self.model_dump_json(indent=2).encode())


def _get_kind_label(clip: ScoredClip) -> str:
    return classify_prompt(clip.prompt).replace("_", " ")


def _get_duration_label(clip: ScoredClip) -> str:
    edges = _DURATION_BIN_EDGES_SECONDS
    index = bisect.bisect_left(edges, round(clip.duration, 1))
    if index == len(edges):
        return f"over {edges[-1]} s"
    return f"{(0, *edges)[index]} to {edges[index]} s"
