"""Megatron's router trace and tokens-per-expert logs: JSON lines, one file per rank.

Neither states the job's mesh, and both number layers within a pipeline stage. A `megatron.toml` beside them can state
the sizes. Whatever has to be assumed without it is said in a note.
"""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from moescope.analysis.report import counted
from moescope.analysis.sources.readers.dump_writer import DumpWriter
from moescope.analysis.sources.readers.dumps import MEGATRON_JOB_FILE
from moescope.analysis.sources.readers.text import READ_ERRORS, open_unpacked
from moescope.planning.errors import CannotAnswer, InputError

LocalLayer = tuple[int, int]  # The index of its multi-token-prediction block (-1 in the decoder), and its number there.
_Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 20)]


class JobSizes(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What `megatron.toml` may state."""

    world_size: _Size | None = None
    pp: _Size | None = None
    ep: _Size | None = None
    expert_tp: _Size = 1
    num_experts: _Size | None = None
    num_layers: _Size | None = None


@dataclass(frozen=True, slots=True)
class _Line:
    origin: str
    rank: int
    step: int
    layer: LocalLayer
    values: np.ndarray  # [tokens, k] ids, or [microbatches, local experts] counts.
    num_experts: int | None


def read_router_traces(files: Sequence[Path], job_file: Path | None, writer: DumpWriter) -> None:
    sizes = _read_sizes(job_file)
    layers_of_rank: dict[int, set[LocalLayer]] = defaultdict(set)
    writer.num_experts = sizes.num_experts
    for line in _lines(files, "top_indices", "step", writer.notes, headers_only=True):
        layers_of_rank[line.rank].add(line.layer)
        writer.num_experts = writer.num_experts or line.num_experts
    layout = _Layout(files[0], layers_of_rank, sizes, writer.notes)
    writer.ep, writer.tp = sizes.ep, sizes.expert_tp

    recomputed = 0
    calls_per_layer: dict[tuple[int, int], Counter[LocalLayer]] = {}
    for (rank, step), lines in groupby(_lines(files, "top_indices", "step", []), lambda line: (line.rank, line.step)):
        calls = calls_per_layer.setdefault((rank, step), Counter())
        unrepeated: set[tuple[LocalLayer, int]] = set()
        for line in lines:
            # A recomputation repeats a call exactly. So does a collapsed router, whose rows are all alike.
            fingerprint = (line.layer, hash(line.values.tobytes()))
            if fingerprint in unrepeated and (recomputed or (line.values != line.values[:1]).any()):
                unrepeated.remove(fingerprint)
                recomputed += 1
                continue
            unrepeated.add(fingerprint)
            microbatch = calls[line.layer]
            calls[line.layer] += 1
            place = {"step": step + 1, "layer": layout.layer(line), "rank": rank, "microbatch": microbatch}
            if sizes.ep:
                place["ep_group"] = layout.ep_group(rank, sizes.ep)
            sample = (step << 32) + microbatch * layout.stage_ranks + rank % layout.stage_ranks
            writer.add_tokens(line.origin, line.values, sample=sample, position=np.arange(len(line.values)), **place)

    if recomputed:
        writer.notes.append(f"Left out {counted(recomputed, 'router call')} that recomputation repeated.")
    expected = {rank: len(layers) for rank, layers in layers_of_rank.items()}
    if any(len(set(calls.values())) > 1 or len(calls) < expected[rank] for (rank, _), calls in calls_per_layer.items()):
        writer.notes.append(
            "Some layers have fewer calls than others. Megatron leaves out a call in which tokens were dropped, so the "
            "least even batches may be missing."
        )
    writer.notes.append("Megatron's step 0 is step 1 here, and a sample is one microbatch of one rank.")


def read_tokens_per_expert(files: Sequence[Path], job_file: Path | None, writer: DumpWriter) -> None:
    sizes = _read_sizes(job_file)
    lines = [line for line in _lines(files, "tpe", "iter", writer.notes) if line.values.size]
    # A job that resumes appends the iterations that it repeats.
    lines = list({(line.rank, line.step, line.layer): line for line in lines}.values())
    layers_of_rank: dict[int, set[LocalLayer]] = defaultdict(set)
    for line in lines:
        layers_of_rank[line.rank].add(line.layer)
    layout = _Layout(files[0], layers_of_rank, sizes, writer.notes)

    local_experts = lines[0].values.shape[1]
    if other := next((line for line in lines if line.values.shape[1] != local_experts), None):
        raise InputError(
            f"{other.origin} and {lines[0].origin} differ in their number of experts. Ask about each job alone."
        )
    ep = sizes.ep or (sizes.num_experts or 0) // local_experts
    if not ep:
        ep = max(layout.stage_ranks // sizes.expert_tp, 1)
        writer.notes.append(
            f"Each rank logs only its own experts, and all are read as one expert-parallel "
            f"group of {ep * local_experts} experts. If the model has another number, write `num_experts = N` in a "
            f"{MEGATRON_JOB_FILE} beside the files."
        )
    if sizes.num_experts not in (None, ep * local_experts):
        raise InputError(
            f"{job_file}: num_experts = {sizes.num_experts}, but ep = {ep} with {local_experts} on each rank makes "
            f"{ep * local_experts}. Correct num_experts or ep."
        )
    writer.num_experts, writer.ep = ep * local_experts, ep

    # Every rank of expert tensor parallelism serves the same tokens.
    lines = [line for line in lines if line.rank % sizes.expert_tp == 0]
    lines = _whole_groups(lines, layout, ep, files[0], writer.notes)
    recomputed, padded_to = _recomputed_layers(lines, layout), _padded_to(lines, files[0], writer.notes)
    for line in lines:
        layer = layout.layer(line)
        counts = _first_of_pairs(line.values) if layer in recomputed else line.values
        microbatches, experts = np.indices(counts.shape).reshape(2, -1)
        experts += line.rank // sizes.expert_tp % ep * local_experts
        place = {"step": line.step, "layer": layer, "ep_group": layout.ep_group(line.rank, ep)}
        padding = np.where(counts.ravel() > 0, padded_to // 2, 0)
        real = counts.ravel() - padding
        writer.add_counts(line.origin, real, padding=padding, microbatch=microbatches, expert=experts, **place)
    if recomputed:
        writer.notes.append(f"Recomputation logged each microbatch twice in {counted(len(recomputed), 'layer')}.")
    writer.notes.append("Megatron logged assignments after dispatch, so the tokens and their senders are unknown.")


def _padded_to(lines: Sequence[_Line], file: Path, notes: list[str]) -> int:
    """The multiple to which each expert's count was rounded up for FP8's products before it was logged, or 1."""
    counts = np.concatenate([line.values[line.values > 0] for line in lines])
    multiple = math.gcd(256, int(np.gcd.reduce(counts)))
    if multiple < 16 or len(counts) < 16:
        return 1
    if np.median(counts) == multiple:
        raise CannotAnswer(
            f"{file}: its counts are padded to multiples of {multiple}, as under FP8, and most are just {multiple}, so "
            "they do not show the load. Record with --moe-routing-trace-path, or with `attach`."
        )
    notes.insert(
        0,
        f"These counts are padded to multiples of {multiple}, as under FP8. That is the work, but each batch's real "
        f"assignments are an estimate: its count less {multiple // 2}, give or take {multiple // 2}.",
    )
    return multiple


def _whole_groups(lines: list[_Line], layout: "_Layout", ep: int, file: Path, notes: list[str]) -> list[_Line]:
    """Only the groups that every rank logged, since an absent rank's experts would look dead."""

    def group(line: _Line) -> tuple[int, int, int]:
        return line.step, layout.layer(line), layout.ep_group(line.rank, ep)

    members = Counter(map(group, lines))
    whole = [line for line in lines if members[group(line)] == ep]
    if not whole:
        raise CannotAnswer(
            f"{file}: a rank logs only its own experts, and no group of {ep} ranks is all here. "
            "Give the folder with every rank's file."
        )
    if len(whole) < len(lines):
        notes.append(f"Left out {counted(len(lines) - len(whole), 'line')} that another rank of the group lacks.")
    return whole


def _recomputed_layers(lines: Sequence[_Line], layout: "_Layout") -> set[int]:
    """The layers whose microbatches differ from one another, and yet all come in pairs."""
    varied, unpaired = set(), set()
    for line in lines:
        repeats = Counter(row.tobytes() for row in line.values).values()
        if len(repeats) > 1:
            varied.add(layout.layer(line))
        if any(count % 2 for count in repeats):
            unpaired.add(layout.layer(line))
    return varied - unpaired


def _first_of_pairs(counts: np.ndarray) -> np.ndarray:
    seen = Counter[bytes]()
    kept = []
    for row in counts:
        seen[row.tobytes()] += 1
        if seen[row.tobytes()] % 2:
            kept.append(row)
    return np.array(kept)


class _Layout:
    """Global layer numbers and expert-parallel groups, in Megatron's default order of ranks: tp, ep, dp, then pp."""

    def __init__(
        self, file: Path, layers_of_rank: Mapping[int, set[LocalLayer]], sizes: JobSizes, notes: list[str]
    ) -> None:
        if not layers_of_rank:
            raise CannotAnswer(f"{file} holds no whole line of routing. Let the job finish an iteration first.")
        world_size = sizes.world_size or max(layers_of_rank) + 1
        pp = sizes.pp or _count_stages(layers_of_rank, world_size)
        if world_size % pp or max(layers_of_rank) >= world_size:
            raise InputError(
                f"{file.with_name(MEGATRON_JOB_FILE)}: pp = {pp} and world_size = {world_size} do not fit files of "
                f"ranks up to {max(layers_of_rank)}. State both, as the job had them."
            )
        self.stage_ranks, self._expert_tp = world_size // pp, sizes.expert_tp
        if not sizes.pp and world_size > 1:
            notes.append(
                f"Megatron numbers layers within a pipeline stage, and does not say how many stages there are. The "
                f"{world_size} ranks are read as {counted(pp, 'stage')}. If that is wrong, different layers are "
                f"pooled: write `pp = N` in a {MEGATRON_JOB_FILE} beside the files."
            )
        if absent := world_size - len(layers_of_rank):
            notes.append(f"{absent} of the job's {world_size} ranks have no routing here.")

        depths = [0] * pp
        for rank, layers in layers_of_rank.items():
            stage = rank // self.stage_ranks
            depths[stage] = max([depths[stage], *(number + 1 for block, number in layers if block < 0)])
        # A stage's last layers may be dense, and leave no line.
        if sizes.num_layers and max(depths) * pp <= sizes.num_layers and sizes.num_layers % pp == 0:
            depths = [sizes.num_layers // pp] * pp
        depths = [depth or max(depths) for depth in depths]
        self._first_layer = np.cumsum([0, *depths]).tolist()
        self._predictors = sorted({layer for layers in layers_of_rank.values() for layer in layers if layer[0] >= 0})
        if self._predictors:
            notes.append(f"Layers from {self._first_layer[-1]} on are those of multi-token prediction.")

    def layer(self, line: _Line) -> int:
        block, number = line.layer
        if block >= 0:
            return self._first_layer[-1] + self._predictors.index(line.layer)
        return self._first_layer[line.rank // self.stage_ranks] + number

    def ep_group(self, rank: int, ep: int) -> int:
        return rank // (self._expert_tp * ep)


def _count_stages(layers_of_rank: Mapping[int, set[LocalLayer]], world_size: int) -> int:
    """The fewest stages of equal size that explain why neighbouring ranks hold different layers."""
    borders = [rank for rank, layers in layers_of_rank.items() if layers_of_rank.get(rank - 1, layers) != layers]
    return world_size // math.gcd(world_size, *borders)


def _read_sizes(job_file: Path | None) -> JobSizes:
    try:
        return msgspec.toml.decode(job_file.read_text("utf-8-sig"), type=JobSizes) if job_file else JobSizes()
    except ValueError as error:
        known = ", ".join(JobSizes.__struct_fields__)
        raise InputError(f"{job_file} cannot be read: {error}. Give sizes as in `pp = 4`, for {known}.") from None


def _lines(
    files: Sequence[Path], values_key: str, step_key: str, notes: list[str], headers_only: bool = False
) -> Iterator[_Line]:
    file_of_rank: dict[int, Path] = {}
    for file in files:
        named = re.findall(r"rank[-_]?(\d{1,6})", file.name)
        try:
            with open_unpacked(file) as stream:
                for number, text in enumerate(stream, 1):
                    if not text.strip():
                        continue
                    if not text.endswith(b"\n") and not text.rstrip().endswith(b"}"):
                        notes.append(f"Left out the last line of {file.name}, which is cut short.")
                        continue
                    if headers_only:  # The ids are nearly all of the text.
                        text = re.sub(rb"\[\s*\[[^\"]*\]\s*\]", b"[]", text)
                    line = _parse(f"{file}, line {number}", text, values_key, step_key, int(named[-1]) if named else 0)
                    if file_of_rank.setdefault(line.rank, file) != file:
                        raise InputError(
                            f"{file} and {file_of_rank[line.rank]} are both of rank {line.rank}. Give one job's "
                            "files, under the names that Megatron gave them."
                        )
                    yield line
        except READ_ERRORS as error:
            raise InputError(f"{file} cannot be read: {error}. Copy it again.") from None


def _parse(origin: str, text: bytes, values_key: str, step_key: str, named_rank: int) -> _Line:
    try:
        record: dict[str, Any] = json.loads(text)
        values = np.array(record[values_key] or np.zeros((0, 0), np.int64))
        numbers = [record.get("rank", named_rank), record[step_key], record["layer"], record.get("mtp_idx") or 0]
        if values.ndim != 2 or values.dtype.kind != "i":
            raise ValueError(f"{values_key} is not a table of whole numbers")
        if not all(type(number) is int and 0 <= number < 2**31 - 1 for number in numbers):
            raise ValueError(f"its rank, {step_key} or layer is not a whole number")
        rank, step, layer, predictor = numbers
        num_experts = int(record["logit_shape"][-1]) if "logit_shape" in record else None
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{origin} cannot be read: {cause}. Remove that line, or copy the file again.") from None
    return _Line(origin, rank, step, (predictor if record.get("block") == "mtp" else -1, layer), values, num_experts)
