"""The flight-recorder dumps of any job, as pickles or JSON. No code is run from them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from moescope.analysis.report import counted
from moescope.analysis.sources.readers.pickled import load_pickle
from moescope.instrumentation.flight_recorder import GLOO_SUFFIX, Collectives, summarise
from moescope.planning.errors import InputError

MAX_RANKS = 1 << 20

_JSON_START = re.compile(rb'\s*\{\s*"(comm_lib_version|entries|nccl_\w+|pg_config|pg_status|version)"')
_KEYS = re.compile(rb"pg_config|pg_status|collective_seq_id|nccl_comm_state")


class _Dump(NamedTuple):
    file: Path
    rank: int
    collectives: Collectives
    enqueued: dict[int, int]  # PyTorch's count of each group's operations, by `pg_id`.

    def creation_order(self, group: str) -> int | None:
        """Groups are named by a counter, and a rank gives its own groups ids in the same order."""
        names = sorted((name for name in self.collectives.groups if name.isdigit()), key=int)
        return names.index(group) if group in names else None


def is_flight_dump(file: Path) -> bool:
    with file.open("rb") as stream:
        head = stream.read(4096)
    # A profiler's trace has a `pg_config` too, but begins otherwise.
    return bool((head.startswith(b"\x80") or _JSON_START.match(head)) and _KEYS.search(head))


def read_dumps(files: Sequence[Path], notes: list[str]) -> list[Collectives | None]:
    """By rank, with notes on what is missing. A dump that was cut short is left out: a dying job often leaves one."""
    dumps, errors = [], []
    for file in files:
        rank = _rank_of(file)
        try:
            dumps.append(_read(file, rank))
        except InputError as error:
            errors.append(error)
    if not dumps:
        raise errors[0]
    notes += [f"Left out {counted(len(errors), 'dump')}. {errors[0]}"] if errors else []
    _count_unlisted_groups(dumps)
    by_rank = _merged(dumps)
    listed = {group.ranges for dump in dumps for group in dump.collectives.groups.values()}
    last_rank = max([*by_rank, *(max(start, stop - stride) for ranges in listed for start, stop, stride in ranges)])
    if last_rank >= MAX_RANKS:
        raise InputError(f"{files[0].parent}: the dumps speak of rank {last_rank}. End each file's name in its rank.")
    ranks = range(last_rank + 1)
    if absent := [rank for rank in ranks if rank not in by_rank]:
        notes.append(f"There is no dump of {len(absent)} of {counted(len(ranks), 'rank')}, such as rank {absent[0]}.")
    return [by_rank.get(rank) for rank in ranks]


def _rank_of(file: Path) -> int:
    """A dump does not state its rank. PyTorch ends the file's name in it."""
    named = re.findall(r"rank\D?(\d+)", file.name, re.IGNORECASE) or re.findall(r"\d+", file.name)
    if not named:
        raise InputError(f"{file}: only its name can say whose dump this is. End the name in the rank, as in rank_3.")
    return int(named[-1])


def _read(file: Path, rank: int) -> _Dump:
    with file.open("rb") as stream:
        is_pickle = stream.read(1) == b"\x80"
    try:
        dump: Any = load_pickle(file) if is_pickle else msgspec.json.decode(file.read_bytes())
        counters = dump.get("pg_status") or {}
        enqueued = {int(pg_id): int(status["last_enqueued_collective"]) for pg_id, status in counters.items()}
        return _Dump(file, rank, summarise(dump), enqueued)
    except (msgspec.DecodeError, AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(
            f"{file} is no whole flight-recorder dump of PyTorch 2.4 or newer ({type(error).__name__}: {error}). "
            "Copy it again."
        ) from None


def _count_unlisted_groups(dumps: list[_Dump]) -> None:
    """A dump of active entries alone says of its other groups only a count, under an id that it does not explain.

    A fellow member's id for the group holds wherever both had made as many groups before it.
    """
    local_ids = {}
    for dump in dumps:
        for name, group in dump.collectives.groups.items():
            # In a group that has had sends, the count is of those.
            if group.local_id is not None and dump.enqueued.get(group.local_id) == group.issued:
                local_ids[name, dump.creation_order(name)] = group.local_id
    for dump in dumps:
        taken = {group.local_id for group in dump.collectives.groups.values()}
        for name, group in dump.collectives.groups.items():
            local_id = local_ids.get((name, dump.creation_order(name)))
            if group.issued is None and local_id is not None and local_id not in taken:
                group.issued = dump.enqueued.get(local_id)


def _merged(dumps: list[_Dump]) -> dict[int, Collectives]:
    """A rank may have a dump for gloo and one for NCCL."""
    by_rank: dict[int, Collectives] = defaultdict(Collectives)
    files: dict[tuple[int, bool], Path] = {}
    for file, rank, collectives, _ in dumps:
        for is_gloo in {operation.group.endswith(GLOO_SUFFIX) for operation in collectives.operations}:
            if (other := files.setdefault((rank, is_gloo), file)) != file:
                raise InputError(f"{other} and {file} are both of rank {rank}. Give the dumps of one hang alone.")
        by_rank[rank].groups |= collectives.groups
        by_rank[rank].operations += collectives.operations
        by_rank[rank].operations.sort(key=lambda operation: operation.issued_ns)
    return by_rank
