"""How a rank's failure is shown to the user."""

import traceback
from pathlib import Path

from moescope.instrumentation.schema import RecordingError
from moescope.planning.errors import InputError
from moescope.trainer import hangs


class TrainingFailed(Exception):
    """The job cannot go on, for a reason that needs no traceback. The command line exits with status 1."""


class RankLost(TrainingFailed):
    """A rank died or gave up on a collective. The heartbeats may show that another is at fault."""


def for_user(error: Exception, rank: int, run: Path) -> Exception:
    """The error as the user is to see it."""
    if isinstance(error, InputError | RecordingError | TrainingFailed):
        return error if isinstance(error, TrainingFailed) else InputError(str(error))
    if hangs.blames_a_peer(error):
        return RankLost(hangs.peer_failure(error, rank, run))
    summary = "".join(traceback.format_exception_only(error)).strip()
    return TrainingFailed(f"rank {rank} failed: {summary}\n\n{''.join(traceback.format_exception(error)).rstrip()}")
