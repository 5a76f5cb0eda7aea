"""Failures of actors and nodes."""

from ray import exceptions

from voxrl.utils.errors import BrokenDeviceError

# Ray has no common base class for the errors which mean that an actor must be replaced.
ACTOR_FAILURE_ERRORS = (
    BrokenDeviceError,
    exceptions.RayActorError,
    exceptions.OutOfMemoryError,
    exceptions.NodeDiedError,
    exceptions.ActorUnschedulableError,
    exceptions.ActorPlacementGroupRemoved,
)


def describe_failure(error: BaseException) -> str:
    """Return the cause of an actor's failure in one line, without Ray's traceback."""
    if isinstance(error, exceptions.OutOfMemoryError):
        return "its node ran out of memory"
    if isinstance(error, exceptions.RayTaskError | BrokenDeviceError):
        return " ".join(str(getattr(error, "cause", error)).split())
    return "its process died"


class WorkerDiedError(Exception):
    """A worker died while it was executing a task. The message is `describe_failure`."""


class DataLostError(Exception):
    """A node died with objects that are still needed. The learners' state is unchanged."""
