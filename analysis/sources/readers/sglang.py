"""Dumps of SGLang's expert-distribution recorder. A forward pass is a step, and an expert's copies count as one."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from moescope.analysis.sources.readers.dump_writer import DumpWriter
from moescope.analysis.sources.readers.pickled import load_torch_archive
from moescope.analysis.sources.readers.text import READ_ERRORS, open_unpacked
from moescope.planning.errors import CannotAnswer, InputError

LEAST_DISTINCT_COUNTS = 16  # So many counts share a factor by chance once in 65,000 dumps.

_HOW_TO_RECORD = (
    "Start the server with --expert-distribution-recorder-mode stat, and send requests between "
    "/start_expert_distribution_record and /dump_expert_distribution_record."
)


def read_recordings(files: Sequence[Path], writer: DumpWriter) -> None:
    reader = _RecordingReader(writer)
    empty = []
    for file in files:
        try:
            if not reader.read(file):
                empty.append(file)
        except InputError:
            raise
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise InputError(
                f"{file} is not laid out as SGLang's recorder writes ({error!r}). Dump it again."
            ) from None
    if len(empty) == len(files):
        raise CannotAnswer(f"{empty[0]}: nothing was recorded, as every count is zero. {_HOW_TO_RECORD}")
    writer.notes += [f"Left out {file.name}, in which nothing was recorded." for file in empty]
    if reader.repeated_passes:
        writer.notes.append("Several ranks recorded the same tokens, as under tensor parallelism. They count once.")
    if reader.mode != "per_token":
        writer.notes.append("SGLang's recorder counted assignments and not tokens, so the number of tokens is unknown.")


class _RecordingReader:
    def __init__(self, writer: DumpWriter) -> None:
        self.mode: str | None = None
        self.repeated_passes = 0
        self._writer = writer
        self._steps = self._samples = 0
        self._passes_seen: set[tuple[int, int]] = set()

    def read(self, file: Path) -> bool:
        """Add one file's rows, and say whether it recorded anything."""
        content = _load(file)
        if "logical_count" in content:
            return self._read_totals(file, _integers(content["logical_count"]))
        slot_to_expert = _integers(content["last_physical_to_logical_map"])  # [layers, slots]
        recorded = [record for record in content["records"] if _integers(record["global_physical_count"]).any()]
        for record in recorded:
            mode = "per_token" if "topk_ids_of_layer" in record else "per_pass"
            self._require_same_model(file, mode, int(slot_to_expert.max()) + 1)
            counts = _integers(record["global_physical_count"])
            fingerprint = (int(record["forward_pass_id"]), hash(counts.tobytes()))
            if fingerprint in self._passes_seen:
                self.repeated_passes += 1
                continue
            self._passes_seen.add(fingerprint)
            place = {"step": int(record["forward_pass_id"]), "microbatch": 0, "rank": int(record["rank"])}
            if mode == "per_token":
                self._add_tokens(file, record, slot_to_expert, place)
            else:
                layers, slots = counts.nonzero()
                experts = slot_to_expert[layers, slots]
                self._writer.add_counts(file, counts[layers, slots], layer=layers, expert=experts, **place)
        return bool(recorded)

    def _read_totals(self, file: Path, counts: np.ndarray) -> bool:
        """Counts are [passes, layers, experts] in a buffer that starts as zeros, or already summed over passes."""
        is_summed = counts.ndim == 2
        passes = counts[None] if is_summed else counts
        _, _, num_experts = passes.shape
        used = np.flatnonzero(passes.any(axis=(1, 2)))
        if not len(used):
            return False
        self._require_same_model(file, "stat", num_experts)
        # Under tensor parallelism alone every rank counts every token, and the dump is their sum.
        distinct = np.unique(passes)
        ranks = int(np.gcd.reduce(distinct))
        if ranks in (2, 4, 8, 16, 32) and len(distinct) > LEAST_DISTINCT_COUNTS:
            passes = passes // ranks
            self._writer.notes.append(f"{file.name} sums {ranks} ranks that saw the same tokens. Each counts once.")
        for index in used:
            self._steps += 1
            layers, experts = passes[index].nonzero()
            assignments = passes[index][layers, experts]
            self._writer.add_counts(file, assignments, step=self._steps, microbatch=0, layer=layers, expert=experts)
        if is_summed:
            self._writer.notes.append(
                f"{file.name} sums all its forward passes, so it is read as one step and one batch. "
                "Single batches are less even than their sum."
            )
        elif len(used) == len(passes) > 1:
            self._writer.notes.append(f"{file.name} filled its circular buffer, so its steps may be out of order.")
        return True

    def _add_tokens(
        self, file: Path, record: dict[str, Any], slot_to_expert: np.ndarray, place: dict[str, int]
    ) -> None:
        slots = _integers(record["topk_ids_of_layer"])  # [layers, tokens, 8], with -1 in what was not filled.
        tokens = slots.shape[1]
        # In decoding, each token is of another sequence. The recorder does not say which, so each gets a new number.
        lengths = record.get("extend_seq_lens") or [1] * tokens
        samples = self._samples + np.searchsorted(np.cumsum(lengths), np.arange(tokens), side="right")
        self._samples += len(lengths) + 1
        positions, token_ids = _integers(record["positions"]).ravel(), _integers(record["input_ids"])
        for layer, layer_slots in enumerate(slots):
            routed = np.flatnonzero((layer_slots >= 0).any(1))
            expert_ids = np.where(layer_slots < 0, -1, slot_to_expert[layer][layer_slots])[routed]
            by_token = {"sample": samples[routed], "position": positions[routed], "token_id": token_ids[routed]}
            self._writer.add_tokens(file, expert_ids, layer=layer, **by_token, **place)

    def _require_same_model(self, file: Path, mode: str, num_experts: int) -> None:
        if self.mode and (self.mode, self._writer.num_experts) != (mode, num_experts):
            raise InputError(
                f"{file} holds {num_experts} experts in mode {mode}, and the files before it "
                f"{self._writer.num_experts} in mode {self.mode}. Ask about each alone."
            )
        self.mode, self._writer.num_experts = mode, num_experts


def _load(file: Path) -> Any:
    """What `torch.save` wrote, or JSON."""
    try:
        with open_unpacked(file) as stream:
            start = stream.read(2)
            return load_torch_archive(file) if start == b"PK" else json.loads(start + stream.read())
    except READ_ERRORS as error:
        raise InputError(f"{file} cannot be read: {error}. Copy it again.") from None


def _integers(values: Any) -> np.ndarray:
    array = np.asarray(values)
    if array.dtype.kind not in "iu" and not (array.dtype.kind == "f" and (array % 1 == 0).all()):
        raise ValueError(f"an array of {array.dtype} does not hold whole numbers")
    return array if array.dtype.kind == "i" else array.astype(np.int64)
