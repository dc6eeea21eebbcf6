"""Tell a dump of PyTorch's flight recorder by its first bytes. `analysis/live/flight_dumps.py` reads it."""

import re
from pathlib import Path

_JSON_START = re.compile(rb'\s*\{\s*"(comm_lib_version|entries|nccl_\w+|pg_config|pg_status|version)"')
_KEYS = re.compile(rb"pg_config|pg_status|collective_seq_id|nccl_comm_state")


def is_flight_dump(file: Path) -> bool:
    with file.open("rb") as stream:
        head = stream.read(4096)
    # A profiler's trace has a `pg_config` too, but begins otherwise.
    return bool((head.startswith(b"\x80") or _JSON_START.match(head)) and _KEYS.search(head))
