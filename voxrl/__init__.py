"""Reinforcement-learning post-training for audio flow models. docs/python-api.md has examples."""

from voxrl.api import evaluate, export, load_policy, pretrain, score, train
from voxrl.results import ClipScores, RunResult
from voxrl.utils.errors import VoxrlError

__version__ = "0.1.0"
__all__ = [
    "ClipScores",
    "RunResult",
    "VoxrlError",
    "evaluate",
    "export",
    "load_policy",
    "pretrain",
    "score",
    "train",
]
