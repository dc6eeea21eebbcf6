"""What a dump of PyTorch's flight recorder says about one rank's collectives. Free of torch.

A heartbeat carries this summary while its rank makes no progress, and analysis makes the same from any job's dumps.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from pathlib import PurePath
from typing import Any

FINISHED_KEPT = 16  # Finished operations that a summary keeps, to show where two ranks began to differ.
GLOO_SUFFIX = "/gloo"  # One process group may have both backends, which count their collectives apart.

Ranges = tuple[tuple[int, int, int], ...]  # Ranks as (start, stop, stride), which keeps a wide group short.

_PEERS = re.compile(r"(\d+)(?:->|<-)(\d+)")  # As in `nccl:send 0->3`: this rank, then its peer, within the group.


@dataclass(slots=True, kw_only=True)
class Operation:
    """A collective, or a send or receive."""

    group: str
    name: str  # Such as all_reduce, send or recv.
    pending: bool
    seq: int = 0  # Counts the group's collectives, so it is the same on all members.
    is_p2p: bool = False
    peer: int | None = None  # The global rank at the other end of a send or receive.
    input_elements: int = 0
    output_elements: int = 0
    row_elements: int = 1  # Of the first input, past its first axis.
    dtype: str = ""
    issued_ns: int = 0
    out_of_order: bool = False  # The operation before it has always been followed by another.
    place: str | None = None  # The step and stage that issued it, as a label. Only a heartbeat knows.
    frame: str | None = None  # The line of the program that issued it. Only a pickled dump knows.


@dataclass(slots=True, kw_only=True)
class Group:
    description: str = ""
    ranges: Ranges = ()  # Empty where the dump does not list the members, as gloo's does not.
    issued: int | None = None  # The `seq` of this rank's last collective in it. None if the dump has none.
    local_id: int | None = None  # PyTorch's `pg_id`, which differs between the members.

    @property
    def members(self) -> tuple[int, ...]:
        return _expand(self.ranges)


@dataclass(slots=True, kw_only=True)
class Collectives:
    groups: dict[str, Group] = field(default_factory=dict)
    operations: list[Operation] = field(default_factory=list)  # All that are pending and the last finished, in order.


def summarise(dump: Mapping[str, Any], members: Mapping[str, Sequence[int]] | None = None) -> Collectives:
    """`members` gives each group's ranks by its name, for the job's own dump."""
    summary = Collectives()
    for name, stated in (dump.get("pg_config") or {}).items():
        if name and members is None:
            summary.groups[name] = Group(description=str(stated.get("desc", "")), ranges=_parse(str(stated["ranks"])))
    entries = dump.get("entries") or []
    pending = _pending(entries, dump.get("pg_status") or {})
    out_of_order = _out_of_order(entries)
    for index, entry in enumerate(entries):
        name, description = map(str, entry["process_group"])
        backend, _, title = entry["profiling_name"].partition(":")
        key = name + GLOO_SUFFIX if backend == "gloo" else name
        if key not in summary.groups:
            summary.groups[key] = Group(description=description, ranges=compress((members or {}).get(name, ())))
        group = summary.groups[key]
        group.local_id = entry.get("pg_id")
        # A send also states how many collectives came before it.
        group.issued = max(group.issued or 0, int(entry["collective_seq_id"]))
        if (pending[index] or index >= len(entries) - FINISHED_KEPT) and not (entry.get("is_p2p") and _is_batch(entry)):
            summary.operations.append(_operation(entry, key, title, group, pending[index]))
            summary.operations[-1].out_of_order = out_of_order[index]
    return summary


def _operation(entry: Mapping[str, Any], key: str, title: str, group: Group, pending: bool) -> Operation:
    peers = _PEERS.search(title)
    name = title.partition(" ")[0].strip("_")
    return Operation(
        group=key,
        name=name,
        pending=pending,
        seq=int(entry["collective_seq_id"]),
        is_p2p=bool(entry.get("is_p2p")) or name in ("send", "recv"),
        peer=group.members[int(peers[2])] if peers and int(peers[2]) < len(group.members) else None,
        input_elements=sum(prod(shape) for shape in entry.get("input_sizes") or ()),
        output_elements=sum(prod(shape) for shape in entry.get("output_sizes") or ()),
        row_elements=prod((entry.get("input_sizes") or [[]])[0][1:]),
        dtype=str((entry.get("input_dtypes") or [""])[0]),
        issued_ns=int(entry.get("time_created_ns") or 0),
        frame=program_line([(f["filename"], f["line"], f["name"]) for f in entry.get("frames") or ()]),
    )


def _is_batch(entry: Mapping[str, Any]) -> bool:
    return bool(entry["profiling_name"].endswith(":coalesced"))


def _pending(entries: Sequence[Mapping[str, Any]], counters: Mapping[str, Any]) -> list[bool]:
    """For each entry, whether it has not finished."""

    def sequence(entry: Mapping[str, Any]) -> tuple[Any, ...]:
        return entry.get("pg_id"), entry["collective_seq_id"], entry.get("p2p_seq_id"), bool(entry.get("is_p2p"))

    def unfinished(entry: Mapping[str, Any]) -> bool:
        if entry["profiling_name"].startswith("gloo"):  # Its `state` never changes.
            return not entry.get("retired")
        return bool(entry["state"] != "completed")  # NCCL also retires what has timed out.

    # The members of a batch (batch_isend_irecv) share its sequence numbers, and only the batch's own entry is ever
    # marked as finished. A dump of active entries alone drops that one and keeps the members.
    batches = {sequence(entry): unfinished(entry) for entry in entries if _is_batch(entry)}
    shared = [key for key, count in Counter(map(sequence, entries)).items() if count > 1]
    batching_groups = {key[0] for key in (*batches, *shared)}
    pending = []
    for entry in entries:
        if sequence(entry) in batches:
            pending.append(batches[sequence(entry)])
        elif entry.get("is_p2p") and entry.get("pg_id") in batching_groups:
            completed = int(counters.get(str(entry.get("pg_id")), {}).get("last_completed_collective", -1))
            pending.append(unfinished(entry) and entry["p2p_seq_id"] > completed)
        else:
            pending.append(unfinished(entry))
    return pending


def _out_of_order(entries: Sequence[Mapping[str, Any]]) -> list[bool]:
    """Every step issues the same operations, so a rank that departs from them shows it in its own history."""
    followers: dict[object, Counter[object]] = defaultdict(Counter)
    flags, previous = [], None
    for entry in entries:
        name = entry["profiling_name"]
        kind = (entry.get("pg_id"), name, "" if "all_to_all" in name else str(entry.get("input_sizes")))
        seen = followers[previous]
        flags.append(seen.total() >= 2 and kind not in seen)
        seen[kind] += 1
        previous = kind
    return flags


def program_line(frames: Sequence[tuple[str, int, str]]) -> str | None:
    """The innermost (file, line, function) that is in the user's code: not in PyTorch, Python or the recorder."""
    for file, line, function in frames:
        if not re.search(r"/torch/|/instrumentation/|/lib/python[\d.]+/(?!site-packages|dist-packages)|^<", file):
            return f"{PurePath(file).name}:{line} in {function}"
    return None


def compress(ranks: Sequence[int]) -> Ranges:
    ranges, first = [], 0
    while first < len(ranks):
        stride = (ranks[first + 1] - ranks[first] if first + 1 < len(ranks) else 1) or 1
        last = first
        while last + 1 < len(ranks) and ranks[last + 1] - ranks[last] == stride:
            last += 1
        ranges.append((ranks[first], ranks[last] + stride, stride))
        first = last + 1
    return tuple(ranges)


@lru_cache(maxsize=1 << 14)
def _parse(text: str) -> Ranges:
    return compress([int(rank) for rank in re.findall(r"\d+", text)])


@lru_cache(maxsize=1 << 14)
def _expand(ranges: Ranges) -> tuple[int, ...]:
    return tuple(rank for start, stop, stride in ranges for rank in range(start, stop, stride))
