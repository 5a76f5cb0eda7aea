"""Logging of a run's metrics to Weights & Biases."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from voxrl.orchestrator.config import WandbSettings
from voxrl.orchestrator.metric_logger import LogCallback
from voxrl.orchestrator.run_directory import RunDirectory
from voxrl.utils.errors import VoxrlError
from voxrl.utils.seeding import derive_seed


@contextmanager
def open_wandb_run(
    settings: WandbSettings, directory: RunDirectory, config: Mapping[str, object]
) -> Iterator[LogCallback]:
    """Start or resume the W&B run of `directory`, and yield a callback that logs to it."""
    try:
        import wandb
    except ImportError as error:
        raise VoxrlError("install wandb (`pip install wandb`), or set wandb=null") from error
    try:
        run = wandb.init(
            **settings.model_dump(),
            id=f"{derive_seed(directory.storage.root):016x}",  # the same after a resume
            resume="allow",
            reinit="create_new",  # By default, W&B returns any run that is active in the process.
            name=directory.storage.root.rpartition("/")[2],
            # These keys are omitted in case they hold a secret that redaction does not recognize.
            config={
                key: value
                for key, value in config.items()
                if ".options." not in key and not key.endswith((".use", ".enhancer"))
            },
            dir=directory.log_directory,
            # W&B's metadata includes the command line, which may contain a secret.
            settings=wandb.Settings(silent=True, console="off", x_disable_meta=True),
        )
    except wandb.Error as error:
        raise VoxrlError(f"wandb: {error} Fix that error, or set wandb=null.") from error
    # W&B's built-in step must increase, but a restart from a checkpoint repeats steps.
    run.define_metric("*", step_metric="step")
    exit_code = 1
    try:  # As a context manager, `run` would print a traceback of any exception.
        yield lambda step, metrics: run.log({"step": step, **metrics})
        exit_code = 0
    finally:
        run.finish(exit_code)
