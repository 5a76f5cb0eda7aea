"""The logs of a run after a resume, and on a full disk."""

import errno
import logging
import os
import subprocess
import sys

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers.process import REPOSITORY_ROOT, read_metrics
from voxrl.orchestrator.metric_logger import MetricLogger

# For each operation, makes the event file's writes fail, and prints the error that the caller gets.
# It runs in a subprocess, so that a deadlock times out and any thread's traceback reaches stderr.
FULL_DISK_SCRIPT = """
import errno, os, sys, threading, time
from pathlib import Path

import numpy as np
from tensorboard.summary.writer import event_file_writer, record_writer

from tests.helpers.audio import make_clip
from voxrl.orchestrator.metric_logger import MetricLogger
from voxrl.utils.errors import VoxrlError

directory = Path(sys.argv[1])
write_record = record_writer.RecordWriter.write
run_writer_thread = event_file_writer._AsyncWriterThread.run

def raise_disk_full(self, data):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

def run_with_delayed_exit(self):
    try:
        run_writer_thread(self)
    finally:
        time.sleep(0.3)  # simulates a thread that is descheduled before it reports its error

event_file_writer._AsyncWriterThread.run = run_with_delayed_exit
metrics = {f"metric_{index}": 0.0 for index in range(100)}  # more than the writer's queue holds
clip = make_clip(np.zeros(100), "Rain.")
for operation in sys.argv[2:]:
    record_writer.RecordWriter.write = raise_disk_full if operation == "open" else write_record
    metric_logger = MetricLogger(directory / operation, total_steps=9)
    (directory / operation).mkdir()
    try:
        with metric_logger.open_after_step(0):
            metric_logger.log_step(1, metrics)
            record_writer.RecordWriter.write = raise_disk_full
            if operation == "log_audio":
                metric_logger.log_audio(2, "rollout", clip)
            else:
                metric_logger.log_step(2, metrics)
    except VoxrlError as error:
        print(error)
    for thread in threading.enumerate():
        if isinstance(thread, event_file_writer._AsyncWriterThread):
            thread.join()
"""


def test_resume_retains_lines_after_corrupt_line_and_drops_later_steps(tmp_path):
    retained_lines = b'{"step": 1}\n{"st\0\0\xff\n{"step": 3}\n'
    (tmp_path / "metrics.jsonl").write_bytes(retained_lines + b'{"step": 4}\n{"step": 5')
    with MetricLogger(tmp_path, total_steps=9).open_after_step(3):
        pass
    assert (tmp_path / "metrics.jsonl").read_bytes() == retained_lines


def test_resume_drops_later_steps_from_tensorboard(tmp_path):
    def log_steps(resume_step, last_step, loss):
        metric_logger = MetricLogger(tmp_path, total_steps=9)
        with metric_logger.open_after_step(resume_step):
            for step in range(resume_step + 1, last_step + 1):
                metric_logger.log_step(step, {"loss": loss})

    def read_losses():
        events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
        return [(event.step, event.value) for event in events]

    log_steps(resume_step=0, last_step=5, loss=1)
    assert read_losses() == [(step, 1) for step in range(1, 6)]
    log_steps(resume_step=2, last_step=3, loss=2)
    assert read_losses() == [(1, 1), (2, 1), (3, 2)]


def test_logger_raises_one_error_without_traceback_when_disk_is_full(tmp_path):
    operations = ["open", "log_step", "log_audio"]
    command = [sys.executable, "-c", FULL_DISK_SCRIPT, tmp_path, *operations]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=120, cwd=REPOSITORY_ROOT
    )
    assert result.returncode == 0, result.stderr
    for operation, message in zip(operations, result.stdout.splitlines(), strict=True):
        directory = tmp_path / operation / "tensorboard"
        assert message.startswith(f"{directory}: {os.strerror(errno.ENOSPC)}.")
    assert "Traceback" not in result.stderr, result.stderr


def test_validation_is_added_to_its_step_row_and_logged(tmp_path, caplog):
    caplog.set_level(logging.INFO, "voxrl")
    metric_logger = MetricLogger(tmp_path, total_steps=3)
    with metric_logger.open_after_step(0):
        metric_logger.log_validation(0, {"reward": 0.5})
        for step in (1, 2):
            metric_logger.log_step(step, {"loss": step})
        metric_logger.log_validation(2, {"reward": 0.123456})
    with metric_logger.open_after_step(2):  # A resume validates earlier steps again.
        metric_logger.log_validation(1, {"reward": 9})
        metric_logger.log_validation(2, {"reward": 1})
        metric_logger.log_step(3, {"loss": 3})
    assert read_metrics(tmp_path) == [
        {"step": 1, "loss": 1, "guard_initial/reward": 0.5},
        {"step": 2, "loss": 2, "guard/reward": 1},
        {"step": 3, "loss": 3},
    ]
    assert "validation at step 2: reward 0.1235" in caplog.messages
    assert "training: step 3/3, loss 3" in caplog.messages
