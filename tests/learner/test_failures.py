"""The decision whether to restart the learners after a failure."""

import pytest

from learner.failures import CommunicationError, LearnerDiedError, check_failures
from voxrl.utils.errors import VoxrlError

TIMEOUT = CommunicationError("NCCL error: remote process exited or there was a network error")
DEATH = LearnerDiedError("its node ran out of memory")


@pytest.mark.parametrize(
    ("failures", "message"),
    [
        (
            [CommunicationError("Error while creating shared memory segment /dev/shm/nccl-x")],
            "shared memory segment .* --shm-size",
        ),
        ([CommunicationError("Duplicate GPU detected : rank 0 and rank 1")], "rank 1. Check"),
        ([CommunicationError("Bootstrap : no socket interface found")], "NCCL_SOCKET_IFNAME"),
        ([DEATH, *[TIMEOUT] * 3], "3 times in a row.* network error"),
        ([TIMEOUT, DEATH] * 5, "10 times without progress.* ran out of memory"),
    ],
)
def test_restarts_stop_with_the_cause_at_the_last_failure_and_no_earlier(failures, message):
    for count in range(1, len(failures)):
        check_failures(failures[:count])
    with pytest.raises(VoxrlError, match=message):
        check_failures(failures)
