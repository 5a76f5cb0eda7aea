"""Exclusive access to a run directory in an object store, and the upload of its logs."""

import itertools
import logging
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from evaluation.step_log import METRICS_FILENAME
from voxrl.orchestrator.run_header import LOCK_FILENAME
from voxrl.utils.errors import VoxrlError
from voxrl.utils.storage import Storage

logger = logging.getLogger("voxrl")
_HEARTBEAT_INTERVAL_SECONDS = 5


def create_in_use_error(location: str) -> VoxrlError:
    """Return the error for a run directory that another run has locked."""
    return VoxrlError(f"another run is writing {location}. Stop it, or choose another --out.")


class StorageLease:
    """A lease, since object stores have no locks. The holder rewrites a file periodically, and the
    lease expires when that file stops changing, so no synchronized clocks are needed."""

    def __init__(self, storage: Storage, log_directory: Path) -> None:
        self.storage, self.log_directory = storage, log_directory
        self.renewal_lock = threading.Lock()
        self._holder_id, self._heartbeat_counter = uuid.uuid4().hex.encode(), itertools.count()
        self._uploaded_mtimes: dict[Path, int] = {}
        self._release_event = threading.Event()

    @contextmanager
    def acquire(self) -> Iterator[Self]:
        """Hold the lease, or raise. Download metrics.jsonl on entry, and upload logs on exit."""
        if previous_lease := self._read_lease():
            logger.info("checking that the last run in %s has ended", self.storage.location)
            time.sleep(4 * _HEARTBEAT_INTERVAL_SECONDS)
            if self._read_lease() not in (previous_lease, b""):
                raise create_in_use_error(self.storage.location)
        self._write_heartbeat()
        time.sleep(1)  # if two runs start together, the last writer gets the lease
        self._renew_lease()
        if self.storage.exists(METRICS_FILENAME):
            (self.log_directory / METRICS_FILENAME).write_bytes(self.storage.read(METRICS_FILENAME))
        heartbeat_thread = threading.Thread(target=self._run_heartbeat_loop, daemon=True)
        heartbeat_thread.start()
        try:
            yield self
        finally:
            self._release_event.set()
            heartbeat_thread.join()
            self.upload_logs()
            self.storage.write(LOCK_FILENAME, b"")

    def upload_logs(self) -> None:
        """Upload the modified files of `log_directory`. Raise if another run holds the lease."""
        self._renew_lease()
        for file in filter(Path.is_file, self.log_directory.rglob("*")):
            if self._uploaded_mtimes.get(file) != (mtime := file.stat().st_mtime_ns):
                self.storage.write(str(file.relative_to(self.log_directory)), file.read_bytes())
                self._uploaded_mtimes[file] = mtime

    def _renew_lease(self) -> None:
        with self.renewal_lock:
            if not self._read_lease().startswith(self._holder_id):
                raise create_in_use_error(self.storage.location)
            self._write_heartbeat()

    def _write_heartbeat(self) -> None:
        content = b"%s %d" % (self._holder_id, next(self._heartbeat_counter))
        self.storage.write(LOCK_FILENAME, content)

    def _run_heartbeat_loop(self) -> None:
        while not self._release_event.wait(_HEARTBEAT_INTERVAL_SECONDS):
            try:
                self._renew_lease()
            except VoxrlError as error:  # if it persists, the next checkpoint stops the run
                logger.warning("%s", error)

    def _read_lease(self) -> bytes:
        return self.storage.read(LOCK_FILENAME) if self.storage.exists(LOCK_FILENAME) else b""
