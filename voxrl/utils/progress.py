"""Progress as a bar on a terminal, and otherwise as log lines, which suit a job's log."""

import logging
import time
from typing import Self

from tqdm import tqdm

logger = logging.getLogger("voxrl")


class ProgressReporter:
    """Reports a count of items, with at most one log line every `interval_seconds`."""

    def __init__(
        self, label: str, total: int, unit: str, initial: int = 0, interval_seconds: float = 10
    ) -> None:
        self.label, self.total, self.unit = label, total, unit
        self.count, self.interval_seconds = initial, interval_seconds
        self._log_time, self._has_logged = time.monotonic(), False
        # The rate is measured from the first update, whose items include the warmup.
        self._first_update: tuple[float, int] | None = None
        self._bar = tqdm(desc=label, total=total, initial=initial, unit=unit, disable=None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def advance(self, count: int = 1, summary: str = "") -> None:
        """Add `count` finished items, and show `summary` with them."""
        self.count, now = self.count + count, time.monotonic()
        is_finished = self.count >= self.total
        if not self._bar.disable:
            self._bar.set_postfix_str(summary, refresh=False)
            self._bar.update(count)
            if is_finished:  # so that a later bar does not nest in this one
                self._bar.close()
            return
        first_time, first_count = self._first_update = self._first_update or (now, self.count)
        if now - self._log_time >= self.interval_seconds or (is_finished and self._has_logged):
            self._log_time, self._has_logged = now, True
            fields = [f"{self.label}: {self.unit} {self.count}/{self.total}", summary]
            if first_count < self.count < self.total:
                item_seconds = (now - first_time) / (self.count - first_count)
                remaining = tqdm.format_interval(item_seconds * (self.total - self.count))
                fields.append(f"{remaining} remaining")
            logger.info("%s", ", ".join(filter(None, fields)))
