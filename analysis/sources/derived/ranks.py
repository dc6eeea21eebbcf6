"""Decide which rank each (file, process, device) is, and where it stands in the mesh."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

import pyarrow as pa

from moescope.analysis.sources.columns import write_parquet
from moescope.analysis.sources.derived.groups import axis_of, place_in
from moescope.analysis.sources.readers.parts import Part
from moescope.analysis.sources.readers.trace import Trace
from moescope.instrumentation.labels import ALL_AXES, AXES, Label, parse

_PITHTRAIN = re.compile(r"(rank=\d+); ([^;]+);.*")


@dataclass(frozen=True, slots=True)
class RankSource:
    """Where a rank's events come from: a process of a trace file, or one of that process's devices."""

    file: int
    process: int
    device: int | None  # None for a process that runs no kernel.
    whole_process: bool  # A process that states its rank is one rank, whatever devices it touches.
    rank: int | None
    start_ns: int
    end_ns: int
    world_size: int | None
    position: dict[str, tuple[int, int | None]] = field(default_factory=dict)  # By axis: its index, and the size.
    groups: dict[str, str] = field(default_factory=dict)  # By axis: a key that the members of its group share.


def assign_ranks(traces: list[Trace]) -> tuple[list[RankSource], list[str]]:
    """The ranks in order, and notes on how they were told apart."""
    on_gpu = any(trace.rows("kernels") for trace in traces)
    members: list[RankSource] = []
    notes: list[str] = []
    for file, trace in enumerate(traces):
        members += _members(file, trace, on_gpu, len(traces) == 1, notes)

    claimed: dict[int | None, list[RankSource]] = {}
    unranked = []
    for member in members:
        other_captures = [other for other in claimed.get(member.rank, []) if other.file != member.file]
        if member.rank is None or any(
            o.start_ns <= member.end_ns and member.start_ns <= o.end_ns for o in other_captures
        ):
            unranked.append(member)
            continue
        claimed.setdefault(member.rank, []).append(member)

    free = (rank for rank in count() if rank not in claimed)
    ranked = [member for same in claimed.values() for member in same]
    nodes = _nodes(traces, unranked)
    unranked.sort(key=lambda m: (nodes[m.file], -1 if m.device is None else m.device, m.process, m.file))
    for member, rank in zip(unranked, free, strict=False):
        ranked.append(replace(member, rank=rank))
        name = traces[member.file].file.name
        if member.rank is not None:
            notes.append(
                f"{name}: another file claims rank {member.rank} at the same time, so this one is rank {rank}."
            )
        else:
            notes.append("The job states no rank, so ranks are numbered by device and then by process.")
    return sorted(ranked, key=lambda member: (member.rank, member.start_ns)), notes


def separate_captures(traces: list[Trace]) -> list[list[Trace]]:
    """The files in order of time, parted wherever one rank or device is captured again: a new run, or a new cycle."""
    on_gpu = any(trace.rows("kernels") for trace in traces)
    spans = []
    for file, trace in enumerate(traces):
        members = _members(file, trace, on_gpu, False, [])
        claims = {(trace.about["host"], of.device) if of.rank is None else of.rank for of in members}
        spans += (
            [(min(of.start_ns for of in members), max(of.end_ns for of in members), claims, trace)] if members else []
        )

    def parted(spans: list[tuple[int, int, set, Trace]]) -> list[list[Trace]]:
        ended: dict[object, int] = {}
        for start_ns, end_ns, claims, _ in spans:
            if any(ended.get(claim, start_ns) < start_ns for claim in claims):
                widest = max(range(1, len(spans)), key=lambda index: spans[index][0] - spans[index - 1][0])
                return parted(spans[:widest]) + parted(spans[widest:])
            ended |= dict.fromkeys(claims, end_ns)
        return [[trace for _, _, _, trace in spans]]

    captures = parted(sorted(spans, key=lambda span: span[0]))
    return [sorted(files, key=traces.index) for files in captures] if captures[1:] else [traces]


def write_ranks(traces: list[Trace], members: list[RankSource], file: Path) -> None:
    types = {"rank": pa.int32(), "file": pa.int32(), "file_name": pa.string(), "host": pa.string()}
    types |= {"process": pa.int64(), "device": pa.int32(), "world_size": pa.int64()}
    types |= {f"{axis}{suffix}": pa.int64() for suffix in ("", "_size") for axis in ALL_AXES}
    rows = []
    for member in members:
        trace = traces[member.file]
        row = {name: getattr(member, name) for name in ("rank", "file", "process", "device", "world_size")}
        row |= {"file_name": trace.file.name.encode(errors="replace").decode(), "host": trace.about["host"]}
        for axis, (index, size) in member.position.items():
            row |= {axis: index, f"{axis}_size": size}
        rows.append(row)
    write_parquet(file, [pa.Table.from_pylist(rows, pa.schema(types))])


def first_of_each_rank(members: list[RankSource]) -> list[RankSource]:
    return list({member.rank: member for member in reversed(members)}.values())[::-1]


def parts_by_process(trace: Trace) -> dict[int, list[Part]]:
    """Each process that has activity or ranges, with the parts of those and of its calls."""
    found = defaultdict(list)
    for table in ("kernels", "copies", "ranges"):
        for part in trace.parts(table):
            found[part.process].append(part)
    return {process: trace.parts("calls", process) + found[process] for process in sorted(found)}


def _members(file: int, trace: Trace, on_gpu: bool, alone: bool, notes: list[str]) -> list[RankSource]:
    processes, about = parts_by_process(trace), trace.about
    merged = _merged_ranks(trace, processes, alone)
    if merged:
        notes.append(f"{trace.file.name} holds {len(merged)} ranks, which are numbered by device and then by process.")
    members = []
    for process, parts in processes.items():
        label = _position_label(parts) or Label()
        stated = about["rank"] if label.rank is None else label.rank
        graphs = [device for part in parts for device in part.graph_devices]
        devices: list[int | None] = [*sorted({*_devices(parts, "kernels"), *graphs})]
        if merged:
            devices = [device for device in devices if (process, device) in merged]
        elif not devices and (label.rank is not None or not on_gpu):
            devices = [None]
        start = about["base_ns"] + min(part.start_ns for part in parts)
        end = about["base_ns"] + max(part.end_ns for part in parts)
        whole = stated is not None and not (merged and len(devices) > 1)
        for device in devices[:1] if whole else devices:
            rank = merged.get((process, device), stated)
            member = RankSource(file, process, device, whole, rank, start, end, about["world_size"])
            members.append(_with_position(member, label, {} if merged else about["groups"], parts))
        if stated is None and (others := set(_devices(parts, "copies")) - set(devices)):
            notes.append(
                f"{trace.file.name}: a process only copies on device {min(others)}, which is therefore no rank; "
                "`breakdown` leaves those copies out."
            )
    return members


def _devices(parts: list[Part], table: str) -> dict[int, int]:
    """How many rows of the table each device has."""
    return sum((Counter(part.devices) for part in parts if part.table == table), Counter())


def _merged_ranks(trace: Trace, processes: dict[int, list[Part]], alone: bool) -> dict[tuple[int, int | None], int]:
    """The rank of each (process, device), if a file that states one rank holds several. It keeps one's header."""
    stated, world_size = trace.about["rank"], trace.about["world_size"]
    if stated is None or any(map(_position_label, processes.values())):
        return {}
    kernels = {process: devices for process, parts in processes.items() if (devices := _devices(parts, "kernels"))}
    device_processes = [
        (max(sorted(devices), key=devices.__getitem__), process) for process, devices in kernels.items()
    ]
    if len(device_processes) == 1 and alone:  # Ranks in containers all have the same process id.
        ((process, devices),) = kernels.items()
        busy = [(device, process) for device, rows in devices.items() if 2 * rows >= max(devices.values())]
        device_processes = busy if len(busy) == world_size else device_processes
    if len(device_processes) < 2:
        return {}
    first = stated - stated % len(device_processes)
    return {(process, device): first + index for index, (device, process) in enumerate(sorted(device_processes))}


def _position_names(parts: list[Part]) -> list[str]:
    return [name for _, name in sorted(position for part in parts for position in part.positions)]


def _position_label(parts: list[Part]) -> Label | None:
    for name in _position_names(parts):
        match = _PITHTRAIN.fullmatch(name)
        if label := (parse(f"{match[1]} {match[2]}") or parse(match[1])) if match else parse(name):
            return label
    return None


def _with_position(
    member: RankSource, label: Label, groups: dict[str, list[int | None]], parts: list[Part]
) -> RankSource:
    """The member with its position: from its label, else from its described process groups, else its `PP:` ranges."""
    position: dict[str, tuple[int, int | None]] = {}
    keys: dict[str, str] = {}
    if stages := [int(match[1]) for name in _position_names(parts) if (match := re.match(r"PP:(\d{1,9})", name))]:
        position["pp"] = min(stages), None  # In looped and V-shaped schedules alike, rank r has stage r first.
    groups = dict(groups)
    for description, communicator, size in (group for part in parts for group in part.groups):
        if member.rank is not None and communicator and (place := place_in(communicator, size, member.rank)):
            groups.setdefault(description, place)
    for description, (index, size, first) in groups.items():
        axis, gives_position = axis_of(description)
        if axis and gives_position and index is not None:
            position[axis] = index, size
            if axis != "dp":  # Parameters and experts are reduced over different groups.
                keys[axis] = f"from {first}"
    position |= {axis: stated for axis in ALL_AXES if (stated := getattr(label, axis))}
    if not all(getattr(label, axis) for axis in AXES) or (label.tp and label.tp[1] > 1):  # ep may share tp's ranks.
        return replace(member, position=position, groups=keys)

    for axis in AXES:
        others = ["pp"] if axis == "dp" else [other for other in AXES if other != axis]
        keys[axis] = " ".join(str(position[other][0]) for other in others)
    world_size = math.prod(getattr(label, axis)[1] for axis in AXES)
    return replace(member, position=position, groups=keys, world_size=world_size)


def _nodes(traces: list[Trace], unranked: list[RankSource]) -> list[int]:
    """For each file, the first file of its node. Each node numbers its devices from 0, so ranks go node by node."""
    files_by_device: dict[int | None, set[int]] = defaultdict(set)
    for member in unranked:
        files_by_device[member.device].add(member.file)
    # An export that was scrubbed of its host's name is a node of its own, if its devices are numbered like another's.
    repeated = any(len(files) > 1 for files in files_by_device.values())
    firsts: dict[object, int] = {}
    hosts = [None if t.kind == "kineto" else t.about["host"] or (t.file if repeated else None) for t in traces]
    return [firsts.setdefault(host, file) for file, host in enumerate(hosts)]
