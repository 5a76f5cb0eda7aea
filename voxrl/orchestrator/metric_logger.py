"""Logging of metrics to metrics.jsonl, TensorBoard, the progress display and an external logger."""

import itertools
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from clips import Clip
from evaluation.step_log import METRICS_FILENAME, VALIDATION_PREFIX, parse_step_line
from voxrl.utils.jsonl import serialize_jsonl
from voxrl.utils.progress import ProgressReporter
from voxrl.utils.storage import wrap_io_errors

logger = logging.getLogger("voxrl")
type LogCallback = Callable[[int, Mapping[str, float]], None]  # takes a step and its metrics
_PROGRESS_KEYS = ("reward/total", "loss", "kl", "time/step")
_MAX_STEPS_WITHOUT_THROTTLING = 1000  # a longer run logs at most one step per interval
_THROTTLE_INTERVAL_SECONDS = 10
_INITIAL_VALIDATION_PREFIX = "guard_initial/"


class MetricLogger:
    """Writes a run's metrics. The `log_*` methods must be called within `open_after_step`."""

    def __init__(
        self, log_directory: Path, total_steps: int, external_logger: LogCallback | None = None
    ) -> None:
        self.total_steps, self.external_logger = total_steps, external_logger
        self.jsonl_path = log_directory / METRICS_FILENAME
        self.tensorboard_directory = log_directory / "tensorboard"
        self._summary_writer: SummaryWriter | None = None
        self._progress: ProgressReporter | None = None
        self._last_line = b""  # of metrics.jsonl
        self._initial_validation: dict[str, float] = {}

    @contextmanager
    def open_after_step(self, step: int) -> Iterator[None]:
        """Open the logs, and discard what an earlier attempt logged after `step`."""
        with wrap_io_errors(self.jsonl_path), self.jsonl_path.open("a+b") as file:
            file.seek(0)
            size, self._last_line = 0, b""
            for line in itertools.takewhile(partial(_is_logged_by, step), file):
                size, self._last_line = size + len(line), line
            file.truncate(size)
        is_throttled = self.total_steps > _MAX_STEPS_WITHOUT_THROTTLING
        interval_seconds = _THROTTLE_INTERVAL_SECONDS if is_throttled else 0
        with (
            _open_summary_writer(self.tensorboard_directory, step + 1) as self._summary_writer,
            ProgressReporter(
                "training", self.total_steps, "step", step, interval_seconds
            ) as self._progress,
        ):
            yield

    def log_step(self, step: int, metrics: Mapping[str, float]) -> None:
        """Log a training step's metrics to every destination."""
        row = {"step": step, **metrics, **(self._initial_validation if step == 1 else {})}
        self._write_row(row)
        self._log_scalars(step, metrics)
        assert self._progress
        shown_metrics = {key: metrics[key] for key in _PROGRESS_KEYS if key in metrics}
        self._progress.advance(summary=_format_metrics(shown_metrics))
        if "validation_loss" in metrics:
            logger.info("validation at step %d: loss %.4g", step, metrics["validation_loss"])

    def log_validation(self, step: int, means: Mapping[str, float]) -> None:
        """Log the mean validation scores of `step`.

        metrics.jsonl has one row per step, so they are added to its last row. Those of the initial
        policy go to the row of step 1.
        """
        metrics = {VALIDATION_PREFIX + name: mean for name, mean in means.items()}
        row = parse_step_line(self._last_line)
        if step == 0:
            prefix = _INITIAL_VALIDATION_PREFIX
            self._initial_validation = {prefix + name: mean for name, mean in means.items()}
        elif row and row["step"] == step:
            self._write_row(row | metrics, replaced_line=self._last_line)
        self._log_scalars(step, metrics)
        logger.info("validation at step %d: %s", step, _format_metrics(means))

    def log_audio(self, step: int, tag: str, clip: Clip) -> None:
        """Log a clip and its caption to TensorBoard."""
        with self._write_events() as writer:
            writer.add_audio(tag, clip.audio.copy(), step, clip.sample_rate)
            # The indent makes it a Markdown code block, which TensorBoard shows verbatim.
            writer.add_text(f"{tag}/caption", "    " + clip.prompt.caption, step)

    def _write_row(self, row: Mapping[str, Any], replaced_line: bytes = b"") -> None:
        """A last line is replaced by one write, so that no kill can leave the file without it."""
        line = serialize_jsonl([row])
        with wrap_io_errors(self.jsonl_path):
            self.jsonl_path.touch()
            with self.jsonl_path.open("r+b") as file:
                file.seek(max(file.seek(0, os.SEEK_END) - len(replaced_line), 0))
                file.write(line)
                file.truncate()
        self._last_line = line

    def _log_scalars(self, step: int, metrics: Mapping[str, float]) -> None:
        with self._write_events() as writer:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)
        if self.external_logger:
            self.external_logger(step, metrics)

    @contextmanager
    def _write_events(self) -> Iterator[SummaryWriter]:
        assert self._summary_writer
        with wrap_io_errors(self.tensorboard_directory):
            yield self._summary_writer
            self._summary_writer.flush()  # also raises any error of the writer's thread


@contextmanager
def _open_summary_writer(directory: Path, purge_step: int) -> Iterator[SummaryWriter]:
    """On a full disk the writer's thread would print a traceback, although `flush` raises the
    same error in the caller. Suppress that traceback."""
    previous_hook = threading.excepthook

    def handle_thread_error(args: threading.ExceptHookArgs) -> None:
        is_writer_thread = type(args.thread).__module__.startswith("tensorboard.")
        if not (is_writer_thread and issubclass(args.exc_type, OSError)):
            previous_hook(args)

    threading.excepthook = handle_thread_error
    with wrap_io_errors(directory):
        writer = SummaryWriter(directory, purge_step=purge_step)
    try:
        yield writer
    finally:
        with suppress(OSError):  # every write has been flushed, and its error raised
            writer.close()
            # Only a successful `close` joins the thread. A failed thread may yet call the hook.
            threading.excepthook = previous_hook


def _format_metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())


def _is_logged_by(step: int, line: bytes) -> bool:
    """A complete but corrupt line counts as logged, so that the lines after it are retained."""
    metrics = parse_step_line(line)
    return metrics["step"] <= step if metrics else line.endswith(b"\n")
