"""Checkpoints that every rank writes in the background, and that load into any mesh.

    checkpoints/step-00000040/rank-00003.safetensors    the rank's rows of each tensor, in fp32
    checkpoints/step-00000040/rank-00003.json           which rows those are, and the file's checksum

Rows are numbered as in the whole model, so a checkpoint knows nothing of meshes or placements. A rank writes its index
last, and a checkpoint is whole once all the indexes are there: no rank waits for another. Nothing here is a pickle,
which is why this is not torch.distributed.checkpoint, whose index runs code when it is read.
"""

import json
import shutil
import time
import zlib
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from itertools import accumulate
from math import prod
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from moescope.instrumentation.schema import whole_file
from moescope.planning.config import Config, from_dict, to_dict
from moescope.planning.errors import InputError
from moescope.trainer.checkpoint_index import (
    FORMAT,
    DamagedCheckpoint,
    RankIndex,
    StoredRows,
    from_all_ranks,
    index_checksum,
    newest_sound,
    rank_file,
    read_indexes,
    step_folder,
    steps,
    verified_indexes,
)
from moescope.trainer.parallel.groups import Groups
from moescope.trainer.parallel.shard import Shard


def load_checkpoint(run: Path, step: int, state: dict[str, Shard]) -> None:
    """Fill each of this rank's shards with its rows, whichever mesh saved them. `newest_sound` has verified them."""
    checkpoint = CheckpointWeights(run, step, verify=False)
    for name, shard in state.items():
        if shard.rows:
            shard.fill(checkpoint.get(name, shard.rows))


class CheckpointWeights:
    """Reads a run's checkpoint a tensor at a time, by default its newest sound one. Needs no process group."""

    def __init__(self, run: Path, step: int | None = None, verify: bool = True) -> None:
        self.step = step or newest_sound(run)
        self.folder = step_folder(run, self.step)
        if not self.step or not self.folder.is_dir():
            have = f"It has steps {steps(run)}." if step else "Train to the end, or set train.checkpoint_every."
            raise InputError(f"{run} has no sound checkpoint{f' of step {step}' if step else ''}. {have}")
        indexes = verified_indexes(self.folder) if step and verify else read_indexes(self.folder)
        self.config = from_dict(indexes[0].config)
        self._pieces: dict[str, list[tuple[int, StoredRows]]] = defaultdict(list)
        for rank, index in enumerate(indexes):
            for name, piece in index.tensors.items():
                self._pieces[name].append((rank, piece))

    def get(self, name: str, rows: Sequence[int] | None = None) -> Tensor:
        """A tensor of the whole model, or these rows of its first axis, from whichever ranks saved them."""
        if not (pieces := self._pieces.get(name)):
            raise DamagedCheckpoint(f"{self.folder} lacks the tensor {name}. Remove it to use the checkpoint before.")
        shape = pieces[0][1].shape
        rows, width = range(shape[0]) if rows is None else rows, prod(shape[1:])
        values, filled, wanted = torch.empty(len(rows) * width), 0, _spans(_runs(rows), width)
        for rank, piece in pieces:
            stored = None
            for stored_at, held in _spans(piece.rows, width):
                for put_at, asked in wanted:
                    if both := range(max(held.start, asked.start), min(held.stop, asked.stop)):
                        stored = self._read(rank, name) if stored is None else stored
                        first = stored_at + both.start - held.start - piece.skip
                        found = stored[max(first, 0) : max(first + len(both), 0)]
                        values[put_at + both.start - asked.start + max(-first, 0) :][: len(found)] = found
                        filled += len(found)
        if filled != len(values):
            raise DamagedCheckpoint(f"{self.folder} does not hold all of {name} once. Remove it to use the one before.")
        return values.view(len(rows), *shape[1:])

    def _read(self, rank: int, name: str) -> Tensor:
        """Flat, and mapped: only the parts that are used are read from the disk."""
        from safetensors import SafetensorError, safe_open

        path = rank_file(self.folder, rank, "safetensors")
        try:
            with safe_open(path, "pt") as file:
                return file.get_tensor(name).view(-1)
        except SafetensorError as error:
            raise DamagedCheckpoint(f"{path} does not match its index: {error}. Remove {self.folder}.") from None


class Saver:
    """Copies the state to the host, and writes it while training goes on."""

    def __init__(self, run: Path, config: Config, state: dict[str, Shard], groups: Groups) -> None:
        self.run, self.config, self.groups = run, config, groups
        self.state = {name: shard for name, shard in state.items() if shard.rows and not shard.replica}
        self._thread = ThreadPoolExecutor(1, "moescope-checkpoint")
        self._writing: tuple[int, Future[str | None]] | None = None
        self._last_save = time.monotonic()

    def is_overdue(self) -> bool:
        return 0 < self.config.train.checkpoint_minutes * 60 <= time.monotonic() - self._last_save

    def has_failed(self) -> bool:
        """Whether this rank's last write is known to have failed. It does not wait."""
        return self._writing is not None and self._writing[1].done() and self._writing[1].result() is not None

    def save(self, step: int) -> None:
        """Call `wait` first."""
        copies = {name: shard.values.to("cpu", torch.float32, copy=True) for name, shard in self.state.items()}
        self._writing = step, self._thread.submit(self._write, step_folder(self.run, step), copies)
        self._last_save = time.monotonic()

    def wait(self) -> str | None:
        """Why some rank did not write the last checkpoint, which is then removed. If all did, older ones are pruned."""
        if self._writing is None:
            return None
        (step, written), self._writing = self._writing, None
        failures = from_all_ranks(written.result(), self.groups)
        if self.groups.rank == 0:
            keep = self.config.train.keep_checkpoints
            # Other ranks may already be writing the next one.
            written_steps = [saved for saved in steps(self.run) if saved <= step]
            surplus = written_steps[:-keep] if keep else []
            for old in [step] if failures else surplus:
                shutil.rmtree(step_folder(self.run, old), ignore_errors=True)
        return failures[0] if failures else None

    def _write(self, folder: Path, tensors: dict[str, Tensor]) -> str | None:
        rank = self.groups.rank
        try:
            if broken := [name for name, tensor in tensors.items() if not np.isfinite(tensor.numpy()).all()]:
                raise ArithmeticError(f"{broken[0]} is not finite")
            with whole_file(rank_file(folder, rank, "safetensors")) as draft:
                crc32 = _write_safetensors(draft, tensors)
            pieces = {
                name: StoredRows(list(held.shape), _runs(held.rows), held.skip) for name, held in self.state.items()
            }
            whole_rows = all(shard.values.ndim == len(shard.shape) for shard in self.state.values())
            index = asdict(
                RankIndex(1 if whole_rows else FORMAT, self.config.mesh.size, crc32, to_dict(self.config), pieces)
            )
            with whole_file(rank_file(folder, rank, "json")) as draft:
                draft.write_text(json.dumps(index | {"index_crc32": index_checksum(index)}))
        except (OSError, ArithmeticError) as error:
            return f"rank {rank} could not save the checkpoint {folder}: {error}. Earlier ones are kept."
        return None


def _runs(rows: Sequence[int]) -> list[tuple[int, int]]:
    return [(rows.start, rows.stop)] if isinstance(rows, range) else [(row, row + 1) for row in rows]


def _spans(runs: list[tuple[int, int]], width: int) -> list[tuple[int, range]]:
    """For each run of rows, where it begins when all are laid end to end, and its elements in the whole tensor."""
    elements = [range(start * width, stop * width) for start, stop in runs]
    return list(zip(accumulate(map(len, elements), initial=0), elements, strict=False))


def _write_safetensors(path: Path, tensors: dict[str, Tensor]) -> int:
    """Returns the file's checksum. Python's own writes and checksums let go of the GIL, so training is not held up."""
    header, end = {}, 0
    for name, tensor in tensors.items():
        header[name] = {"dtype": "F32", "shape": list(tensor.shape), "data_offsets": [end, end := end + tensor.nbytes]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    crc32 = 0
    with path.open("wb") as file:
        head = memoryview(len(text).to_bytes(8, "little") + text)
        for block in (head, *(tensor.numpy().data for tensor in tensors.values())):
            file.write(block)
            crc32 = zlib.crc32(block, crc32)
    return crc32
