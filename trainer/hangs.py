"""When a collective fails, the rank that raises is one that waited. The error should name the one it waited for."""

import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from moescope.instrumentation import liveness
from moescope.instrumentation.heartbeat_probes import classify
from moescope.trainer.log import say

# Reads a run's heartbeats, and says which rank is at fault and how to resume. The command line supplies it.
Explain = Callable[[Path], str | None]

EXPLAINING_RANKS = 64  # Each reads every rank's heartbeat, so in a wide job the others only point to `diagnose`.


def blames_a_peer(error: BaseException) -> bool:
    return classify(error) in ("timeout", "echo")


def peer_failure(error: BaseException, rank: int, run: Path) -> str:
    cause = str(error).strip().partition("\n")[0]
    return (
        f"rank {rank} gave up on a collective that another rank did not join. `moescope diagnose {run}` names that "
        f"rank. Continue with --resume. PyTorch said: {cause}"
    )


def with_culprit(message: str, run: Path, explain: Explain | None) -> str:
    with suppress(Exception):  # Nothing that goes wrong here may hide the job's own error.
        if explain and (culprit := explain(run)):
            return f"{culprit}\n({message})"
    return message


def announce_before_timeout(run: Path, rank: int, timeout_s: float, explain: Explain | None) -> None:
    """At its timeout NCCL aborts the process, so Python can print nothing. Print at half the timeout instead."""

    def watch() -> None:
        announced = None
        while True:
            time.sleep(timeout_s / 8)
            with suppress(Exception):
                beat = json.loads(liveness.rank_file(run, rank, ".json").read_bytes())
                if explain and beat["still_s"] > timeout_s / 2 and beat["moved"] != announced:
                    announced = beat["moved"]
                    if culprit := explain(run):
                        say(f"error: the job is about to time out. {culprit}")

    if rank < 2:  # One of the two may be the culprit.
        threading.Thread(target=watch, name="moescope-timeout", daemon=True).start()
