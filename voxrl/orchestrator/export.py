"""`voxrl export`: one step of a run as a policy directory that can be uploaded to the Hub."""

import json
import logging
from pathlib import Path

from evaluation.model_card import MODEL_CARD_FILENAME, render_model_card
from evaluation.result import EVALUATION_FILENAME, EvaluationResult
from evaluation.run_config import read_run_config
from evaluation.validation_history import ValidationHistory
from learner.checkpoint import CheckpointManager
from policy.checkpoint_files import BASE_DIGEST_PATH, format_checkpoint_path
from policy.loading import load_policy_source
from policy.plugin_source import CODE_FILENAME, HEADER_FILENAME
from voxrl.orchestrator.run_header import POLICY_DIRECTORY, is_run_directory
from voxrl.utils.errors import VoxrlError
from voxrl.utils.settings import flatten_dict
from voxrl.utils.storage import Storage

logger = logging.getLogger("voxrl")


def export_run(location: str, step: int | None, output_directory: str) -> str:
    """Export `step` of the run at `location`, or by default its result."""
    run, output = Storage(location), Storage(output_directory)
    if not (is_run_directory(run) and run.exists(POLICY_DIRECTORY)):
        raise VoxrlError(
            f"{run.location} is not a run with a policy. Specify the --out of train or pretrain, "
            "and select a checkpoint with --step."
        )
    if output.list_entries():
        raise VoxrlError(f"{output.location} is not empty. Choose a new output directory.")
    config = read_run_config(run)
    checkpoint_steps = CheckpointManager(run, keep_count=None).list_complete_steps()
    history = ValidationHistory.read(run) if config.get("guard") else None
    result_step = history.kept if history else next(iter(checkpoint_steps), None)
    step = result_step if step is None else step
    # A checkpoint is preferred, because a run in progress may replace policy/.
    directory = POLICY_DIRECTORY
    has_checkpoint = step in checkpoint_steps and run.exists(BASE_DIGEST_PATH)
    if step is not None and (has_checkpoint or step != result_step):
        directory = format_checkpoint_path(step)
    source = load_policy_source(run.get_uri(directory), for_training=True)
    source.save_pretrained(output.location)

    evaluation = EvaluationResult.read(run) if run.exists(EVALUATION_FILENAME) else None
    if evaluation and evaluation.systems.get("after") != f"step {step}":
        evaluation = None
    name = output.root.rpartition("/")[2]
    card = render_model_card(name, step, config, evaluation, output.exists(CODE_FILENAME))
    output.write(MODEL_CARD_FILENAME, card.encode())
    _warn_about_local_paths(output)
    logger.info("exported %s to %s", run.get_uri(directory), output.location)
    return output.location


def _warn_about_local_paths(output: Storage) -> None:
    """A policy names its frozen models, and the file whose directory has its code's imports."""
    is_plugin = output.exists(HEADER_FILENAME)
    header = json.loads(output.read(HEADER_FILENAME if is_plugin else "config.json"))
    for key, value in flatten_dict(header).items():
        if isinstance(value, str) and Path(value).is_absolute():
            logger.warning(
                "%s is the local path %s. An upload publishes it, and other machines may lack it",
                key,
                value,
            )
