"""The Python API, which the command line also calls. It imports lazily, to keep `voxrl` light."""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from voxrl.results import ClipScores, RunResult
from voxrl.runtime.cluster import check_imports_not_shadowed
from voxrl.utils.errors import VoxrlError
from voxrl.utils.process import configure_process
from voxrl.utils.redaction import RedactingWriter, redact_log_record, redact_text

if TYPE_CHECKING:
    from clips import Clip
    from evaluation.result import EvaluationResult
    from policy.policy import Policy
    from voxrl.orchestrator.recipe_values import Overrides, Recipe

type Location = str | os.PathLike[str]
type Rewards = Mapping[str, Any]  # by name: a function, a class, or a `rewards.NAME` section


def train(
    recipe: Recipe,
    overrides: Overrides = (),
    *,
    output_directory: Location,
    rewards: Rewards | None = None,
) -> RunResult:
    """Post-train a policy, or resume the run in `output_directory`, as `voxrl train` does.

    `rewards` are added to those of `recipe`. An interrupt saves a checkpoint.
    """
    with _enter_api():
        from voxrl.orchestrator.recipes import load_train_recipe

        settings = load_train_recipe(recipe, overrides, rewards)
        from voxrl.orchestrator.train import run_training

        return run_training(settings, os.fspath(output_directory))


def pretrain(recipe: Recipe, overrides: Overrides = (), *, output_directory: Location) -> RunResult:
    """Train a policy by supervised flow matching, or resume, as `voxrl pretrain` does."""
    with _enter_api():
        from voxrl.orchestrator.recipes import load_pretrain_recipe

        settings = load_pretrain_recipe(recipe, overrides)
        from voxrl.orchestrator.pretrain import run_pretraining

        return run_pretraining(settings, os.fspath(output_directory))


def evaluate(
    policy: Location,
    recipe: Recipe | None = None,
    overrides: Overrides = (),
    *,
    prompts: Location,
    output_directory: Location,
    against: Location | None = None,
    reference: Location | None = None,
    rewards: Rewards | None = None,
) -> EvaluationResult:
    """Evaluate `policy`, alone or `against` a baseline, as `voxrl evaluate` does.

    Without a `recipe`, the metrics are those of `rewards`, or else of the recipe `default`.
    """
    with _enter_api():
        from voxrl.orchestrator.recipes import load_evaluate_recipe

        settings = load_evaluate_recipe(recipe, overrides, rewards)
        from voxrl.orchestrator.evaluate import run_evaluation
        from voxrl.utils.builtin_files import resolve_prompt_path

        systems = {"before": os.fspath(against)} if against else {}
        return run_evaluation(
            settings,
            systems | {"after": os.fspath(policy)},
            resolve_prompt_path(os.fspath(prompts)),
            Path(reference) if reference else None,
            os.fspath(output_directory),
        )


def score(
    clips: Location | Sequence[Clip],
    recipe: Recipe | None = None,
    overrides: Overrides = (),
    *,
    rewards: Rewards | None = None,
    callback: Callable[[ClipScores], object] | None = None,
) -> list[ClipScores]:
    """Score a clip table or clips in memory, in this process, as `voxrl score` does.

    Without a `recipe`, the rewards are `rewards`, or else those of the train recipe `brief`.
    `callback` receives each result as soon as it is computed.
    """
    with _enter_api():
        from voxrl.orchestrator.recipes import load_score_recipe
        from voxrl.orchestrator.score import score_clips, score_table

        settings, results = load_score_recipe(recipe, overrides, rewards), []
        if isinstance(clips, str | os.PathLike):
            iterator = score_table(Path(clips), settings)
        else:
            iterator = score_clips(clips, settings)
        for result in iterator:
            results.append(result)
            if callback:
                callback(result)
        return results


def load_policy(policy: Location | Mapping[str, Any], overrides: Overrides = ()) -> Policy:
    """Load anything that a recipe's `policy` accepts, for inference in this process.

    `overrides` may set `sampler.*`.
    """
    with _enter_api():
        from policy.policy import Policy
        from voxrl.orchestrator.recipes import load_inference_source

        return Policy(load_inference_source(policy, overrides))


def export(run: Location, *, output_directory: Location, step: int | None = None) -> str:
    """Write the result of `run`, or its checkpoint of `step`, as a policy with a model card.

    Return `output_directory`.
    """
    with _enter_api():
        from voxrl.orchestrator.export import export_run

        return export_run(os.fspath(run), step, os.fspath(output_directory))


@contextmanager
def _enter_api() -> Iterator[None]:
    """Prepare the process, and raise each `VoxrlError` without secrets or Ray's wrapper."""
    check_imports_not_shadowed()
    configure_process(keep_warning_filters=True)
    logger = logging.getLogger("voxrl")
    logger.addFilter(redact_log_record)
    if not logger.hasHandlers():  # The program has not configured logging.
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("voxrl: %(message)s"))
        logger.addHandler(handler)
        logger.propagate = False
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    try:
        # Ray prints the workers' output to these streams.
        with (
            redirect_stdout(RedactingWriter(sys.stdout)),
            redirect_stderr(RedactingWriter(sys.stderr)),
        ):
            yield
    except VoxrlError as error:
        message = redact_text(str(getattr(error, "cause", error)))
        if message == str(error):
            raise
        raise VoxrlError(message) from None
