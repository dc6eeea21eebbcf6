"""One step's routing as an .npz, turned into a routing file. Nothing in it is ever unpickled."""

import json
import os
import re
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from moescope.analysis.sources.readers.dump_writer import wrapped_minus_one
from moescope.instrumentation import schema
from moescope.planning.errors import InputError

FORMAT = 1
MAX_BYTES = 16 << 30  # Unpacked. Four million tokens in 48 layers at top 8 take 12 GB.
MAX_RATIO = 200  # Of unpacked to packed bytes, past the first 64 MB. Real routing packs less than tenfold.
_SHAPE = "It needs expert_ids and gating_weights, each [MoE layers, tokens, k]."

# What `routing --to-npz` adds, a value for each token, under the routing table's names.
TOKEN_ARRAYS = ("sample", "position", "rank", "ep_group", "microbatch", "token_id", "domain")


def convert(file: Path, target: Path) -> None:
    arrays = _load(file)
    ids, weights = arrays.get("expert_ids"), arrays.get("gating_weights")
    if ids is None or ids.ndim != 3 or ids.dtype.kind not in "iu" or not ids.size:
        raise InputError(f"{file} has no expert_ids that are integers on three axes. {_SHAPE}")
    if weights is not None and (weights.shape != ids.shape or weights.dtype.kind not in "fiu"):
        raise InputError(f"{file}: gating_weights is {weights.dtype} {weights.shape}, for ids {ids.shape}. {_SHAPE}")

    def optional(name: str, shape: tuple[int, ...]) -> np.ndarray | None:
        array = arrays.get(name)
        if array is not None and (array.shape != shape or array.dtype.kind not in ("U" if name == "domain" else "iu")):
            raise InputError(f"{file}: {name} is {array.dtype} {array.shape}, not of shape {shape}. Export it again.")
        return array

    if (version := optional("format", ())) is not None and version != FORMAT:
        raise InputError(f"{file} has format {version}, and this moescope reads {FORMAT}. Upgrade moescope.")
    layer_count, tokens, top_k = ids.shape
    if numbers := re.findall(r"\d{1,9}", file.stem):
        step = sample = int(numbers[-1])
    else:  # Files that name no step are different samples of step 1.
        step, sample = 1, zlib.crc32(os.fsencode(file.name))
    stated, layers = optional("num_experts", ()), optional("layers", (layer_count,))
    layers = np.arange(layer_count) if layers is None else layers
    wrapped = wrapped_minus_one(ids, None if stated is None else int(stated))
    highest = int(ids.max(initial=0, where=~wrapped))
    experts = max(min(highest + 1, schema.MAX_EXPERTS), top_k) if stated is None else int(stated)
    about = {"format": schema.ROUTING_FORMAT, "num_experts": experts, "top_k": top_k, "inferred": stated is None}
    columns = {"sample": np.full(tokens, sample), "position": np.arange(tokens)}
    columns |= {name: array for name in TOKEN_ARRAYS if (array := optional(name, (tokens,))) is not None}
    writer = None
    for index, layer in enumerate(layers):
        # Where tokens take varying numbers of experts, an empty slot is -1 with no weight.
        used = ids[index] != -1 if weights is None else (ids[index] != -1) | (weights[index] != 0)
        if (wrong := np.argwhere(used & ~wrapped[index] & ((ids[index] < 0) | (ids[index] >= experts)))).size:
            token, slot = wrong[0]
            raise InputError(
                f"{file}: expert_ids[{index}, {token}, {slot}] is {ids[index, token, slot]}. "
                f"Ids run from 0 to {experts - 1}, or are -1 with a weight of 0."
            )
        offsets = pa.array(np.r_[0, used.sum(1).cumsum()], pa.int64())
        # A wrapped -1 stays one, for the check of all routing files to leave its row out.
        values = np.where(wrapped[index], 2**16 - 1, ids[index].astype(np.int32))
        lists = {"expert_ids": pa.LargeListArray.from_arrays(offsets, values[used].astype(np.uint16))}
        if weights is not None:
            lists["weights"] = pa.LargeListArray.from_arrays(offsets, weights[index][used].astype(np.float32))
        keys = {"step": np.full(tokens, step), "layer": np.full(tokens, layer)}
        rows = pa.table(keys | columns | lists, metadata={schema.ROUTING_KEY: json.dumps(about)})
        writer = writer or pq.ParquetWriter(target, rows.schema)
        writer.write_table(rows, row_group_size=1 << 17)
    if writer:
        writer.close()


def _load(file: Path) -> dict[str, np.ndarray]:
    wanted = {"expert_ids", "gating_weights", "format", "num_experts", "layers", *TOKEN_ARRAYS}
    try:
        with zipfile.ZipFile(file) as archive:
            members = {member.filename.lower().removesuffix(".npy"): member for member in archive.infolist()}
            members = {name: member for name, member in members.items() if name in wanted}
            limit = min(MAX_BYTES, (64 << 20) + MAX_RATIO * file.stat().st_size)
            if (size := sum(member.file_size for member in members.values())) > limit:
                raise ValueError(f"it unpacks to {size >> 20} MB, past the limit of {limit >> 20} MB for its size")
            arrays = {}
            for name, member in members.items():
                with archive.open(member) as stream:
                    array = np.lib.format.read_array(stream, allow_pickle=False)
                arrays[name] = array.astype(array.dtype.newbyteorder("="), copy=False)
            return arrays
    except Exception as error:  # zipfile, zlib and numpy's header parser raise a dozen kinds between them.
        raise InputError(f"{file} cannot be read as routing: {error}. {_SHAPE}") from None
