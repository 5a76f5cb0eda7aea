"""The results of the Python API."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evaluation.result import EvaluationResult


@dataclass(frozen=True)
class RunResult:
    """A finished run of `train` or `pretrain`. Each location is a path or a storage URI."""

    output_directory: str
    policy_directory: str
    policy_step: int  # the step whose weights `policy_directory` holds
    report_path: str
    metrics: list[dict[str, Any]] = field(repr=False)  # the rows of metrics.jsonl
    # the comparison with the initial policy, if the run has test prompts
    evaluation: EvaluationResult | None = field(repr=False)


@dataclass(frozen=True)
class ClipScores:
    """The rewards of one clip. A score is None if its reward does not apply to the prompt."""

    audio: str | None  # the path in the clip table, or None for a clip in memory
    scores: dict[str, float | None]  # by reward name
    reward: float | None  # the weighted sum
    details: dict[str, dict[str, Any]]  # by reward name
