"""Memory through one step, stage by stage: the CUDA allocator's figures, or on a CPU the bytes of live tensors."""

import gc
import pickle
import time
import weakref
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from moescope.instrumentation import schema, torch_private
from moescope.instrumentation.job import Job
from moescope.instrumentation.labels import Label, StageLabels
from moescope.instrumentation.snapshot import Holders, replay
from moescope.instrumentation.writer import Writer

BEFORE = "before the step"
BETWEEN = "between stages"
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class MemoryReport(NamedTuple):
    rows: list[tuple[Any, ...]]
    holders: Holders
    snapshot: dict[str, Any] | None  # Of CUDA's allocator.
    out_of_memory: bool

    def write(self, run: Path, step: int, job: Job, writer: Writer) -> None:
        holders = self.holders
        if self.snapshot:
            history: dict = {"device_traces": []} if self.out_of_memory else {}  # Then what is live counts.
            holders = replay(self.snapshot | history, job.device.index).holders
        rows = [(step, job.rank, *labels, end_ns + job.clock_offset, *sizes) for labels, end_ns, sizes in self.rows]
        held = [(step, job.rank, holder, tensors, size) for holder, (tensors, size) in holders.items() if size]
        for table, table_rows in (("memory", rows), ("memory_holders", held)):
            if table_rows:
                writer.add(table, step, schema.from_columns(table, zip(*table_rows, strict=True)))
        if self.snapshot:  # In the format of PyTorch's viewer. Its settings quote the environment.
            shareable = {key: value for key, value in self.snapshot.items() if key != "allocator_settings"}
            with schema.whole_file(run / schema.SNAPSHOTS / f"step{step}-rank{job.rank}.pickle") as draft:
                draft.write_bytes(pickle.dumps(shareable))


class MemoryTracker:
    """Follows one step from its construction to `finish`."""

    def __init__(self, device: torch.device, takes_snapshot: bool) -> None:
        self._meter = _Allocator(device) if device.type == "cuda" else _LiveTensors()
        self._takes_snapshot = takes_snapshot
        self._rows: list[tuple[Any, ...]] = []

    def begin(self) -> None:
        self._meter.begin()
        self.leave((None, None, "start", None))

    def enter(self, labels: StageLabels) -> None:
        _, layer, stage, phase = labels
        self._meter.holder = str(Label(layer=layer, stage=stage, phase=phase))

    def leave(self, labels: StageLabels) -> None:
        self._rows.append((labels, time.monotonic_ns(), self._meter.read()))
        self._meter.holder = BETWEEN

    def finish(self, out_of_memory: bool) -> MemoryReport:
        try:
            self.leave((None, None, "out_of_memory" if out_of_memory else "end", None))
        finally:
            holders = self._meter.finish()
        snapshot = torch_private.memory_snapshot() if self._takes_snapshot else None
        return MemoryReport(self._rows, holders, snapshot, out_of_memory)


def allocator_figures(device: torch.device) -> dict[str, int]:
    """For `rank_steps`. The peak is not reset, since the job may log it itself."""
    if not (stats := torch.cuda.memory_stats_as_nested_dict(device)):
        return {}
    allocated = stats["allocated_bytes"]["all"]
    return {"allocated_bytes": allocated["current"], "peak_bytes": allocated["peak"]}


class _Allocator:
    def __init__(self, device: torch.device) -> None:
        self.holder, self._device = BETWEEN, device

    def begin(self) -> None:
        torch.cuda.reset_peak_memory_stats(self._device)

    def read(self) -> tuple[int, int, int | None]:
        """Allocated, peak and reserved bytes. The allocator counts on the host, so this needs no device sync."""
        stats = torch.cuda.memory_stats_as_nested_dict(self._device)
        torch.cuda.reset_peak_memory_stats(self._device)
        allocated = stats["allocated_bytes"]["all"]
        return allocated["current"], allocated["peak"], stats["reserved_bytes"]["all"]["current"]

    def finish(self) -> Holders:
        return {}


class _LiveTensors(torch_private.TorchDispatchMode):
    """Sees every operator's results, and learns through a weak reference when a storage is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.holder = BEFORE
        self._storages: dict[int, tuple[weakref.ref[torch.UntypedStorage], str, int]] = {}
        self._older: list[weakref.ref[torch.UntypedStorage]] = []
        self._held: Holders = {}
        self._at_peak: Holders = {}
        self._total = self._recent_peak = self._peak = 0
        self._watching = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports the compiler, which takes seconds.

    def begin(self) -> None:
        gc.collect()
        self._count_existing()
        self._watching = True
        self.__enter__()

    def read(self) -> tuple[int, int, int | None]:
        if not self._storages:
            self._count_existing()
        for older in self._older:  # FSDP frees and refills its gathered parameters in place, which no operator shows.
            if (storage := older()) is not None and storage.nbytes() != self._storages[id(storage)][2]:
                self._see(storage)
        peak, self._recent_peak = self._recent_peak, self._total
        return self._total, peak, None

    def finish(self) -> Holders:
        if self._watching:
            self.__exit__(None, None, None)
        self._storages.clear()
        self._older.clear()
        return self._at_peak

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in _PLAIN for kind in types):
            return NotImplemented  # A DTensor then calls the operator on its local tensors, and that comes here.
        result = func(*args, **(kwargs or {}))
        for output in result if isinstance(result, tuple | list) else (result,):
            self._see_tensor(output)
        return result

    def _count_existing(self) -> None:
        frozen = gc.get_freeze_count()  # Trainers freeze what they built at the start, which hides it from the list.
        gc.unfreeze()
        everything = gc.get_objects()
        if frozen:
            gc.freeze()
        for value in everything:
            if type(value) in _PLAIN:
                self._see_tensor(value)
                self._see_tensor(value.grad if value.is_leaf else None)
        self._older = [reference for reference, _, _ in self._storages.values()]

    def _see_tensor(self, tensor: Any) -> None:
        if type(tensor) in _PLAIN and tensor.is_cpu and torch_private.has_storage(tensor):
            self._see(tensor.untyped_storage())

    def _see(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()
        if (known := self._storages.get(key)) is None:
            self._storages[key] = (weakref.ref(storage, partial(self._forget, key)), self.holder, size)
            self._change(self.holder, 1, size)
        elif size != known[2]:
            self._storages[key] = (known[0], known[1], size)
            self._change(known[1], 0, size - known[2])

    def _forget(self, key: int, reference: object) -> None:
        if known := self._storages.pop(key, None):
            self._change(known[1], -1, -known[2])

    def _change(self, holder: str, tensors: int, size: int) -> None:
        had = self._held.get(holder, (0, 0))
        self._held[holder] = (had[0] + tensors, had[1] + size)
        self._total += size
        self._recent_peak = max(self._recent_peak, self._total)
        if self._total > self._peak:
            self._peak, self._at_peak = self._total, self._held.copy()
