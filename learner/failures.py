"""Classification of the learners' failures, and the decision whether a restart can help."""

from collections.abc import Sequence

from ray.exceptions import RayTaskError

from voxrl.utils.errors import VoxrlError

_MAX_FAILURES_WITHOUT_PROGRESS = 10
_MAX_COMMUNICATION_FAILURES = 3
# Text in an error of NCCL that a restart cannot fix, and the fix.
_PERMANENT_CAUSES = {
    "duplicate gpu detected": "Check that each Ray node declares only GPUs of its own.",
    "/dev/shm": "Enlarge /dev/shm, for example with Docker's --shm-size.",
    "no socket interface found": "Set NCCL_SOCKET_IFNAME to an interface that connects the nodes.",
    "driver version is insufficient": "Update the NVIDIA driver.",
}


class LearnerDiedError(Exception):
    """A rank died, or lost its connection to the others. The group must be restarted."""


class CommunicationError(LearnerDiedError):
    """A collective operation failed while all ranks were alive."""


def is_communication_error(error: RayTaskError) -> bool:
    """Return whether a rank's `error` is from NCCL or gloo, which raises a plain RuntimeError."""
    from torch.distributed import DistError

    return isinstance(error.cause, DistError) or "gloo" in str(error.cause).lower()


def check_failures(failures: Sequence[Exception]) -> None:
    """Raise if another restart cannot help. `failures` are those since the last progress."""
    cause = str(failures[-1]).rstrip(".") or "a node died"
    if isinstance(failures[-1], CommunicationError):
        for pattern, fix in _PERMANENT_CAUSES.items():
            if pattern in cause.lower():
                raise VoxrlError(f"the learners cannot communicate: {cause}. {fix}")
    recent_failures = failures[-_MAX_COMMUNICATION_FAILURES:]
    communication_count = sum(isinstance(error, CommunicationError) for error in recent_failures)
    if communication_count == _MAX_COMMUNICATION_FAILURES:
        raise VoxrlError(
            f"the learners failed to communicate {communication_count} times in a row, though all "
            f"were alive: {cause}. Set NCCL_DEBUG=INFO in the workers' environment for details."
        )
    if len(failures) >= _MAX_FAILURES_WITHOUT_PROGRESS:
        raise VoxrlError(
            f"workers died {len(failures)} times without progress. The last cause: {cause}. Check "
            "the nodes' memory and logs, then run the same command to resume."
        )
