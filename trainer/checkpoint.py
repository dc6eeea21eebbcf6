"""Checkpoints that every rank writes in the background, and that load into any mesh.

    checkpoints/step-00000040/rank-00003.safetensors    the rank's rows of each tensor, in fp32
    checkpoints/step-00000040/rank-00003.json           which rows those are, and the file's checksum

Rows are numbered as in the whole model, so a checkpoint knows nothing of meshes or placements. A rank writes its index
last, and a checkpoint is whole once all the indexes are there: no rank waits for another. Nothing here is a pickle,
which is why this is not torch.distributed.checkpoint, whose index runs code when it is read.
"""

import json
import shutil
import sys
import zlib
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from moescope.instrumentation.schema import CHECKPOINTS, whole_file
from moescope.planning.config import Config, from_dict, to_dict
from moescope.planning.errors import InputError
from moescope.trainer.parallel.groups import Groups, total
from moescope.trainer.parallel.sharding import Shard

FORMAT = 1


@dataclass(frozen=True, slots=True)
class StoredRows:
    shape: list[int]  # The whole tensor's shape.
    rows: list[tuple[int, int]]  # (start, stop) ranges of rows, in the order in which they are stored.


@dataclass(frozen=True, slots=True)
class RankIndex:
    format: int
    ranks: int
    crc32: int
    config: dict
    tensors: dict[str, StoredRows]


class DamagedCheckpoint(InputError):
    """A checkpoint that is cut short or has changed since it was written."""


class CheckpointWeights:
    """Reads a run's checkpoint a tensor at a time, by default its newest sound one. Needs no process group."""

    def __init__(self, run: Path, step: int | None = None, verify: bool = True) -> None:
        self.step = step or newest_sound(run)
        self.folder = _folder(run, self.step)
        if not self.step or not self.folder.is_dir():
            have = f"It has steps {steps(run)}." if step else "Train to the end, or set train.checkpoint_every."
            raise InputError(f"{run} has no sound checkpoint{f' of step {step}' if step else ''}. {have}")
        indexes = _verified(self.folder) if step and verify else _indexes(self.folder)
        self.config = from_dict(indexes[0].config)
        self._pieces: dict[str, list[tuple[int, StoredRows]]] = defaultdict(list)
        for rank, index in enumerate(indexes):
            for name, piece in index.tensors.items():
                self._pieces[name].append((rank, piece))

    def get(self, name: str, experts: Sequence[int] | None = None) -> Tensor:
        """A tensor of the whole model, or these rows of its first axis, which for an experts' tensor are experts."""
        if not (pieces := self._pieces.get(name)):
            raise DamagedCheckpoint(f"{self.folder} lacks the tensor {name}. Remove it to use the checkpoint before.")
        shape = pieces[0][1].shape
        wanted = torch.arange(shape[0]) if experts is None else torch.tensor(experts, dtype=torch.int64)
        values, filled = torch.empty(len(wanted), *shape[1:]), 0
        for rank, piece in pieces:
            stored = 0
            for start, stop in piece.rows:
                (places,) = ((wanted >= start) & (wanted < stop)).nonzero(as_tuple=True)
                if len(places):
                    values[places] = self._read(rank, name, wanted[places] - start + stored, shape)
                    filled += len(places)
                stored += stop - start
        if filled != len(wanted):
            raise DamagedCheckpoint(
                f"{self.folder} does not hold each row of {name} once. Remove it to use the one before."
            )
        return values

    def _read(self, rank: int, name: str, rows: Tensor, shape: list[int]) -> Tensor:
        from safetensors import SafetensorError, safe_open

        first, path = int(rows.min()), _file(self.folder, rank, "safetensors")
        try:
            with safe_open(path, "pt") as file:
                return file.get_slice(name)[first : int(rows.max()) + 1][rows - first].view(len(rows), *shape[1:])
        except (SafetensorError, IndexError, RuntimeError) as error:
            raise DamagedCheckpoint(f"{path} does not match its index: {error}. Remove {self.folder}.") from None


class Saver:
    """Copies the state to the host, and writes it while training goes on."""

    def __init__(self, run: Path, config: Config, state: dict[str, Shard], groups: Groups) -> None:
        self.run, self.config, self.groups = run, config, groups
        self.state = {name: shard for name, shard in state.items() if shard.rows and not shard.replica}
        self._thread = ThreadPoolExecutor(1, "moescope-checkpoint")
        self._writing: tuple[int, Future[bool]] | None = None

    def save(self, step: int) -> None:
        self.wait()
        copies = {name: shard.values.to("cpu", torch.float32, copy=True) for name, shard in self.state.items()}
        self._writing = step, self._thread.submit(self._write, _folder(self.run, step), copies)

    def wait(self) -> bool:
        """Whether all ranks wrote the last checkpoint. If so older ones are pruned, and if not it is removed."""
        if self._writing is None:
            return True
        (step, written), self._writing = self._writing, None
        failed = bool(total(torch.tensor(int(not written.result()), device=self.groups.device), self.groups.world))
        if self.groups.rank == 0:
            keep = self.config.train.keep_checkpoints
            # Other ranks may already be writing the next one.
            written_steps = [saved for saved in steps(self.run) if saved <= step]
            surplus = written_steps[:-keep] if keep else []
            for old in [step] if failed else surplus:
                shutil.rmtree(_folder(self.run, old), ignore_errors=True)
        return not failed

    def _write(self, folder: Path, tensors: dict[str, Tensor]) -> bool:
        rank = self.groups.rank
        try:
            if broken := [name for name, tensor in tensors.items() if not np.isfinite(tensor.numpy()).all()]:
                raise ArithmeticError(f"{broken[0]} is not finite")
            with whole_file(_file(folder, rank, "safetensors")) as draft:
                crc32 = _write_safetensors(draft, tensors)
            pieces = {name: StoredRows(list(shard.shape), _runs(shard.rows)) for name, shard in self.state.items()}
            index = asdict(RankIndex(FORMAT, self.config.mesh.size, crc32, to_dict(self.config), pieces))
            with whole_file(_file(folder, rank, "json")) as draft:
                draft.write_text(json.dumps(index | {"index_crc32": _checksum(index)}))
        except (OSError, ArithmeticError) as error:
            print(f"warning: rank {rank} did not save {folder}: {error}. Earlier ones are kept.", file=sys.stderr)
            return False
        return True


def steps(run: Path) -> list[int]:
    return sorted(int(folder.name[5:]) for folder in (run / CHECKPOINTS).glob("step-" + "[0-9]" * 8))


def newest_sound(run: Path, groups: Groups | None = None) -> int:
    """The step of the newest checkpoint that is whole and unchanged, or 0. The ranks share out the reading."""
    share = slice(groups.rank, None, groups.world.size()) if groups and groups.world else slice(None)
    for step in reversed(steps(run)):
        problems = []
        try:
            _verified(_folder(run, step), share)
        except DamagedCheckpoint as error:
            problems = [str(error)]
        if groups and groups.world:
            found: list = [None] * groups.world.size()
            torch.distributed.all_gather_object(found, problems, groups.world)
            problems = [problem for some in found for problem in some]
        if not problems:
            return step
        if not groups or groups.rank == 0:
            print(f"note: {problems[0]} Falling back to the one before, or to the start.", file=sys.stderr)
    return 0


def set_aside_after(run: Path, step: int) -> None:
    """Move newer, unsound checkpoints out of the way, so that their files cannot mix with those written next."""
    for newer in steps(run):
        if newer > step:
            aside = _folder(run, newer).with_suffix(".damaged")
            shutil.rmtree(aside, ignore_errors=True)
            _folder(run, newer).rename(aside)


def _folder(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / f"step-{step:08d}"


def _file(folder: Path, rank: int, kind: str) -> Path:
    return folder / f"rank-{rank:05d}.{kind}"


def _indexes(folder: Path) -> list[RankIndex]:
    first = _index(_file(folder, 0, "json"))
    return [first, *(_index(_file(folder, rank, "json")) for rank in range(1, first.ranks))]


def _checksum(index: dict) -> int:
    return zlib.crc32(json.dumps(index).encode())


def _index(path: Path) -> RankIndex:
    import msgspec  # Like safetensors, only for reading: a machine that has little more than torch can still train.

    try:
        stored = msgspec.json.decode(path.read_bytes(), type=dict)
        if isinstance(found := stored.get("format"), int) and found > FORMAT:
            raise InputError(f"{path} has format {found}, and this moescope reads {FORMAT}. Upgrade moescope.")
        if stored.pop("index_crc32", None) != _checksum(stored):
            raise DamagedCheckpoint(f"the checkpoint {path.parent} is damaged: {path.name} fails its checksum.")
        return msgspec.convert(stored, RankIndex)
    except FileNotFoundError:
        raise DamagedCheckpoint(f"the checkpoint {path.parent} is incomplete: it lacks {path.name}.") from None
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise DamagedCheckpoint(f"the checkpoint {path.parent} is damaged: {path.name}: {error}.") from None


def _verified(folder: Path, share: slice = slice(None)) -> list[RankIndex]:
    indexes = _indexes(folder)
    for rank in range(len(indexes))[share]:
        path, crc32 = _file(folder, rank, "safetensors"), 0
        if not path.is_file():
            raise DamagedCheckpoint(f"the checkpoint {folder} is incomplete: it lacks {path.name}.")
        with path.open("rb") as file:
            while block := file.read(1 << 24):
                crc32 = zlib.crc32(block, crc32)
        if crc32 != indexes[rank].crc32:
            raise DamagedCheckpoint(f"the checkpoint {folder} is damaged: {path.name} fails its checksum.")
    return indexes


def _runs(rows: Sequence[int]) -> list[tuple[int, int]]:
    return [(rows.start, rows.stop)] if isinstance(rows, range) else [(row, row + 1) for row in rows]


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
