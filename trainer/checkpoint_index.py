"""A run's checkpoints on disk: their names and indexes, and which of them are whole and unchanged."""

import json
import shutil
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path

import torch

from moescope.instrumentation.schema import CHECKPOINTS
from moescope.planning.errors import InputError
from moescope.trainer.parallel.groups import Groups

FORMAT = 2  # It adds `skip`. A rank that holds only whole rows still writes format 1.


@dataclass(frozen=True, slots=True)
class StoredRows:
    shape: list[int]  # The whole tensor's shape.
    rows: list[tuple[int, int]]  # (start, stop) ranges of rows, in the order in which they are stored.
    skip: int = 0  # With few experts, the file has a flat run of those rows' elements, which begins after this many.


@dataclass(frozen=True, slots=True)
class RankIndex:
    format: int
    ranks: int
    crc32: int
    config: dict
    tensors: dict[str, StoredRows]


class DamagedCheckpoint(InputError):
    """A checkpoint that is cut short or has changed since it was written."""


def steps(run: Path) -> list[int]:
    return sorted(int(folder.name[5:]) for folder in (run / CHECKPOINTS).glob("step-" + "[0-9]" * 8))


def newest_sound(run: Path, groups: Groups | None = None) -> int:
    """The step of the newest checkpoint that is whole and unchanged, or 0. The ranks share out the reading."""
    share = slice(groups.rank, None, groups.world.size()) if groups and groups.world else slice(None)
    for step in reversed(steps(run)):
        problem = None
        try:
            verified_indexes(step_folder(run, step), share)
        except DamagedCheckpoint as error:
            problem = str(error)
        if not (problems := from_all_ranks(problem, groups)):
            return step
        if not groups or groups.rank == 0:
            print(f"note: {problems[0]} It is passed over.", file=sys.stderr)
    return 0


def from_all_ranks(problem: str | None, groups: Groups | None) -> list[str]:
    found = [problem]
    if groups and groups.world:
        found *= groups.world.size()
        torch.distributed.all_gather_object(found, problem, groups.world)
    return [problem for problem in found if problem]


def set_aside_after(run: Path, step: int) -> None:
    """Move newer, unsound checkpoints out of the way, so that their files cannot mix with those written next."""
    for newer in steps(run):
        if newer > step:
            aside = step_folder(run, newer).with_suffix(".damaged")
            shutil.rmtree(aside, ignore_errors=True)
            step_folder(run, newer).rename(aside)


def step_folder(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / f"step-{step:08d}"


def rank_file(folder: Path, rank: int, kind: str) -> Path:
    return folder / f"rank-{rank:05d}.{kind}"


def read_indexes(folder: Path) -> list[RankIndex]:
    first = _index(rank_file(folder, 0, "json"))
    return [first, *(_index(rank_file(folder, rank, "json")) for rank in range(1, first.ranks))]


def index_checksum(index: dict) -> int:
    return zlib.crc32(json.dumps(index).encode())


def _index(path: Path) -> RankIndex:
    import msgspec  # Like safetensors, only for reading: a machine that has little more than torch can still train.

    try:
        stored = msgspec.json.decode(path.read_bytes(), type=dict)
        if isinstance(found := stored.get("format"), int) and found > FORMAT:
            raise InputError(f"{path} has format {found}, and this moescope reads {FORMAT}. Upgrade moescope.")
        if stored.pop("index_crc32", None) != index_checksum(stored):
            raise DamagedCheckpoint(f"the checkpoint {path.parent} is damaged: {path.name} fails its checksum.")
        return msgspec.convert(stored, RankIndex)
    except FileNotFoundError:
        raise DamagedCheckpoint(f"the checkpoint {path.parent} is incomplete: it lacks {path.name}.") from None
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise DamagedCheckpoint(f"the checkpoint {path.parent} is damaged: {path.name}: {error}.") from None


def verified_indexes(folder: Path, share: slice = slice(None)) -> list[RankIndex]:
    indexes = read_indexes(folder)
    for rank in range(len(indexes))[share]:
        path, crc32 = rank_file(folder, rank, "safetensors"), 0
        if not path.is_file():
            raise DamagedCheckpoint(f"the checkpoint {folder} is incomplete: it lacks {path.name}.")
        with path.open("rb") as file:
            while block := file.read(1 << 24):
                crc32 = zlib.crc32(block, crc32)
        if crc32 != indexes[rank].crc32:
            raise DamagedCheckpoint(f"the checkpoint {folder} is damaged: {path.name} fails its checksum.")
    return indexes
