"""The standard streams of the command line."""

import io
import logging
import select
import sys

from voxrl.utils.redaction import RedactingWriter


class _BestEffortFile(io.FileIO):
    """Ignores write errors, so that a run can still save after Ctrl-C has terminated `tee`."""

    def write(self, data: object) -> int:
        content = memoryview(data)  # type: ignore[arg-type]
        try:
            return super().write(content)
        except OSError:
            return content.nbytes


def configure_streams() -> None:
    """Write UTF-8 to standard output, and send voxrl's log to standard error."""
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    stream = io.TextIOWrapper(
        _BestEffortFile(sys.stderr.fileno(), "w", closefd=False),
        sys.stderr.encoding,
        errors="backslashreplace",
        write_through=True,
    )
    sys.stderr = RedactingWriter(stream)  # also for tracebacks
    logger = logging.getLogger("voxrl")
    handler = logging.StreamHandler()
    # On a terminal, first clear the line that a progress bar may be on.
    handler.setFormatter(logging.Formatter("\r\x1b[K" * sys.stderr.isatty() + "voxrl: %(message)s"))
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


def is_output_closed() -> bool:
    """Return whether standard output is a pipe whose reader has exited, as under `| head`."""
    poll = select.poll()
    poll.register(sys.stdout, select.POLLERR)
    return bool(poll.poll(0))
