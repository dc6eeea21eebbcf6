"""The flight-recorder dumps of any job, as pickles or JSON. No code is run from them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from moescope.analysis.live.wait_graph import RankView, WaitGraph
from moescope.analysis.report import counted
from moescope.analysis.sources.readers.pickled import load_pickle
from moescope.instrumentation.flight_recorder import GLOO_SUFFIX, Collectives, summarise
from moescope.planning.errors import InputError

MAX_RANKS = 1 << 20


@dataclass(frozen=True, slots=True)
class _Dump:
    file: Path
    collectives: Collectives
    enqueued: dict[int, int]  # PyTorch's count of each group's operations, by `pg_id`.

    def creation_order(self, group: str) -> int | None:
        """Groups are named by a counter, and a rank gives its own groups ids in the same order."""
        names = sorted((name for name in self.collectives.groups if name.isdigit()), key=int)
        return names.index(group) if group in names else None


def read_dumps(files: Sequence[Path]) -> tuple[WaitGraph, list[str]]:
    """With notes on what is missing. A dump that was cut short is left out, as a dying job often leaves one."""
    dumps: dict[int, list[_Dump]] = defaultdict(list)
    notes, errors = [], []
    for file in files:
        rank = _rank_of(file)
        try:
            dumps[rank].append(_read(file))
        except InputError as error:
            errors.append(error)
    dumps = {rank: found for rank, found in dumps.items() if found}
    if not dumps:
        raise errors[0]
    notes += [f"Left out {counted(len(errors), 'dump')}. {errors[0]}"] if errors else []
    _count_unlisted_groups(dumps)
    views = {rank: RankView(collectives=_merged(rank, found)) for rank, found in dumps.items()}
    listed = {group.ranges for found in dumps.values() for group in found[0].collectives.groups.values()}
    last_rank = max([*views, *(max(start, stop - stride) for ranges in listed for start, stop, stride in ranges)])
    if last_rank >= MAX_RANKS:
        raise InputError(f"{files[0].parent}: the dumps speak of rank {last_rank}. End each file's name in its rank.")
    if absent := [rank for rank in range(last_rank + 1) if rank not in views]:
        notes.append(
            f"There is no dump of {len(absent)} of {counted(last_rank + 1, 'rank')}, such as rank {absent[0]}."
        )
    return WaitGraph({rank: views.get(rank, RankView()) for rank in range(last_rank + 1)}), notes


def _rank_of(file: Path) -> int:
    """A dump does not state its rank. PyTorch ends the file's name in it."""
    named = re.findall(r"rank\D?(\d+)", file.name, re.IGNORECASE) or re.findall(r"\d+", file.name)
    if not named:
        raise InputError(f"{file}: only its name can say whose dump this is. End the name in the rank, as in rank_3.")
    return int(named[-1])


def _read(file: Path) -> _Dump:
    with file.open("rb") as stream:
        is_pickle = stream.read(1) == b"\x80"
    try:
        dump: Any = load_pickle(file) if is_pickle else msgspec.json.decode(file.read_bytes())
        counters = dump.get("pg_status") or {}
        enqueued = {int(pg_id): int(status["last_enqueued_collective"]) for pg_id, status in counters.items()}
        return _Dump(file, summarise(dump), enqueued)
    except (msgspec.DecodeError, AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(
            f"{file} is no whole flight-recorder dump of PyTorch 2.4 or newer ({type(error).__name__}: {error}). "
            "Copy it again."
        ) from None


def _count_unlisted_groups(dumps: dict[int, list[_Dump]]) -> None:
    """A dump of active entries alone says of its other groups only a count, under an id that it does not explain.

    A fellow member's id for the group holds wherever both had made as many groups before it.
    """
    everything = [dump for found in dumps.values() for dump in found]
    local_ids = {}
    for dump in everything:
        for name, group in dump.collectives.groups.items():
            # In a group that has had sends, the count is of those.
            if group.local_id is not None and dump.enqueued.get(group.local_id) == group.issued:
                local_ids[name, dump.creation_order(name)] = group.local_id
    for dump in everything:
        taken = {group.local_id for group in dump.collectives.groups.values()}
        for name, group in dump.collectives.groups.items():
            local_id = local_ids.get((name, dump.creation_order(name)))
            if group.issued is None and local_id is not None and local_id not in taken:
                group.issued = dump.enqueued.get(local_id)


def _merged(rank: int, dumps: list[_Dump]) -> Collectives:
    """A rank may have a dump for gloo and one for NCCL."""
    merged = Collectives()
    backends: dict[bool, Path] = {}
    for dump in dumps:
        for is_gloo in {operation.group.endswith(GLOO_SUFFIX) for operation in dump.collectives.operations}:
            if (other := backends.setdefault(is_gloo, dump.file)) != dump.file:
                raise InputError(f"{other} and {dump.file} are both of rank {rank}. Give the dumps of one hang alone.")
        merged.groups |= dump.collectives.groups
        merged.operations += dump.collectives.operations
    merged.operations.sort(key=lambda operation: operation.issued_ns)
    return merged
