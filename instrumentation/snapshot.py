"""Walk back through a memory snapshot of PyTorch's caching allocator. Free of torch."""

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate
from pathlib import PurePosixPath
from typing import Any

Frames = list[dict[str, Any]]  # The innermost first.
Holders = dict[str, tuple[int, int]]  # For each holder, its tensors and their bytes.

NO_FRAME = "no frame"
_ALLOCATED = {"alloc": 1, "free_requested": -1}
_RESERVED = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}


@dataclass(frozen=True, slots=True)
class Replay:
    """One device's memory. Entry i of `allocated` and `reserved` holds the bytes before event i, or at the end."""

    events: list[dict[str, Any]]
    segments: list[dict[str, Any]]
    allocated: list[int]
    reserved: list[int]
    peak: int  # An index into `allocated`.
    holders: Holders  # Of the peak.


def devices(snapshot: dict[str, Any]) -> list[int]:
    """Those on which the process holds memory, or did."""
    traced = {device for device, events in enumerate(snapshot.get("device_traces", [])) if events}
    return sorted(traced | {segment.get("device", 0) for segment in snapshot["segments"]})


def replay(snapshot: dict[str, Any], device: int) -> Replay:
    """The history may have lost its beginning, so it is undone from the blocks that are live now."""
    segments = [segment for segment in snapshot["segments"] if segment.get("device", 0) == device]
    traces = snapshot.get("device_traces", [])
    events = traces[device] if device < len(traces) else []
    live: dict[int, tuple[int, Frames]] = {}
    for segment in segments:
        addresses = accumulate((block["size"] for block in segment["blocks"]), initial=segment["address"])
        for address, block in zip(addresses, segment["blocks"], strict=False):
            if block["state"] == "active_allocated":
                size = block.get("requested_size", block["size"])
                live[block.get("address", address)] = (size, block.get("frames", []))
    allocated = _levels(events, _ALLOCATED, sum(size for size, _ in live.values()))
    reserved = _levels(events, _RESERVED, sum(segment["total_size"] for segment in segments))
    peak = max(range(len(allocated)), key=lambda index: (allocated[index], index))

    # An event that frees has the frames of the line that freed.
    origins = {event["addr"]: event.get("frames", []) for event in events[:peak] if event["action"] == "alloc"}
    for event in reversed(events[peak:]):
        if event["action"] == "alloc":
            live.pop(event["addr"], None)
        elif event["action"] == "free_requested":
            live[event["addr"]] = (event["size"], origins.get(event["addr"], []))
    tensors, sizes = Counter[str](), Counter[str]()
    for size, frames in live.values():
        line = source_line(frames)
        tensors[line] += 1
        sizes[line] += size
    return Replay(events, segments, allocated, reserved, peak, {line: (tensors[line], sizes[line]) for line in sizes})


def source_line(frames: Frames) -> str:
    """The innermost line of the program itself. Backward runs on a thread with no Python, where its node must do."""
    python = [frame for frame in frames if frame["filename"].endswith(".py") or "ipython" in frame["filename"]]
    program = [frame for frame in python if "/torch/" not in frame["filename"] or "/torch/optim/" in frame["filename"]]
    if frame := next(iter(program or python), None):
        return f"{PurePosixPath(frame['filename']).name}:{frame['line']} {frame['name']}"
    nodes = (frame["name"].partition("::apply")[0] for frame in frames if "Backward" in frame["name"])
    return next(nodes, NO_FRAME).rpartition("::")[2]


def _levels(events: list[dict[str, Any]], signs: dict[str, int], last: int) -> list[int]:
    undone = (-signs.get(event["action"], 0) * event.get("size", 0) for event in reversed(events))
    return list(accumulate(undone, initial=last))[::-1]
