"""Decide which rank each (file, process, device) is."""

from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from moescope.analysis.sources.readers.trace import Trace


@dataclass(frozen=True, slots=True)
class Member:
    """A process, or one of its devices, as a rank."""

    file: int
    process: int
    device: int | None  # None for a process that runs no kernel.
    whole_process: bool  # A process that states its rank is one rank, whatever devices it touches.
    rank: int | None
    start_ns: int
    end_ns: int
    position: dict[str, Any]


def number(traces: list[Trace], processes: list[list[dict[str, Any]]]) -> tuple[list[Member], list[str]]:
    """The ranks, and notes on how they were told apart."""
    on_gpu = any(process["devices"] for held in processes for process in held)
    members, notes = [], []
    for file, (trace, held) in enumerate(zip(traces, processes, strict=True)):
        base = trace.about["base_ns"]
        for process in held:
            rank = trace.about["rank"] if process["rank"] is None else process["rank"]
            devices = process["devices"] or ([] if on_gpu and process["rank"] is None else [None])
            for device in devices if rank is None else devices[:1]:
                extent = base + process["start_ns"], base + process["end_ns"]
                members.append(Member(file, process["process"], device, rank is not None, rank, *extent, process))
            if rank is None and (others := set(process["copying_devices"]) - set(devices)):
                notes.append(
                    f"{trace.file.name}: a process only copies on device {min(others)}, which is therefore no rank; "
                    "`breakdown` leaves those copies out."
                )

    claimed: dict[int, list[Member]] = {}
    unranked = []
    for member in members:
        rivals = [other for other in claimed.get(member.rank, []) if other.file != member.file]  # type: ignore[arg-type]
        if member.rank is None or any(o.start_ns <= member.end_ns and member.start_ns <= o.end_ns for o in rivals):
            unranked.append(member)
            continue
        if rivals:
            notes.append(
                "Some ranks were captured more than once. The captures are joined, and the time between them counts "
                "as idle: choose one with --step."
            )
        claimed.setdefault(member.rank, []).append(member)

    free = (rank for rank in count() if rank not in claimed)
    ranked = [member for same in claimed.values() for member in same]
    # Each node numbers its devices from 0, so Nsight's files, which name their hosts, go node by node.
    hosts = [trace.about["host"] if trace.kind != "kineto" else None for trace in traces]
    unranked.sort(key=lambda m: (hosts.index(hosts[m.file]), -1 if m.device is None else m.device, m.process, m.file))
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
