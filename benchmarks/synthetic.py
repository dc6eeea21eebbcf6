"""Made-up runs and routing files of any size, to time the questions and the dashboard. None of it was measured.

python -m benchmarks.synthetic FOLDER [STEPS]
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from moescope.instrumentation import schema
from moescope.instrumentation.labels import LAYER_STAGES
from moescope.instrumentation.writer import PART_BYTES, ROW_GROUP_ROWS, write_blocks, write_part
from moescope.planning.config import load_config, to_dict

EP, MICROBATCHES, LENGTH, TOP_K = 8, 2, 4096, 8
TOKENS = EP * MICROBATCHES * LENGTH  # In a step.
STAGE_NS = {"attention": 900_000, "dispatch": 250_000, "mlp": 1_100_000, "combine": 250_000, "aggregate": 30_000}


def write_run(run: Path, steps: int = 100_000, layers: int = 48, experts: int = 128) -> Path:
    """A run in parts of the size that the recorder leaves. The middle layer collapses from 60% of the way."""
    schema.require_unused(run)
    sizes = {"model.num_layers": layers, "model.num_experts": experts, "model.top_k": TOP_K, "train.steps": steps}
    sizes |= {"train.seq_len": LENGTH, "train.global_batch": EP * MICROBATCHES, "train.micro_batch": 1}
    mesh = {"pp": 1, "dp": 1, "cp": 1, "ep": EP}
    sizes |= {f"parallel.{axis}": size for axis, size in mesh.items()}
    config = load_config("qwen3-30b-a3b", [f"{key}={value}" for key, value in sizes.items()])
    random = np.random.default_rng(0)
    liking = random.normal(0, 0.3, (layers, experts)).astype(np.float32)
    noise = random.normal(0, 1, (1009, layers, experts)).astype(np.float32)

    def loads(at: np.ndarray, tokens: int) -> np.ndarray:
        """[steps, layers, experts], each layer's summing to tokens × k."""
        logits = liking + noise[random.integers(0, len(noise), len(at))] * np.float32(6 / tokens**0.5)
        logits[:, layers // 2, :TOP_K] += np.clip((at / steps - 0.6) * 60, 0, 8)[:, None]
        shares = np.exp(logits)
        counts = (shares * (tokens * TOP_K / shares.sum(2, keepdims=True))).astype(np.int32)
        counts[:, :, 0] += tokens * TOP_K - counts.sum(2)
        return counts

    every = np.arange(1, steps + 1)
    for at in _parts(every, layers * experts * 24):
        columns = [*_grid(at, layers, experts), loads(at, TOKENS).ravel()]
        _write(run, "load", 0, [*columns, np.full(len(columns[0]), TOKENS)])
    step_s = 3 * MICROBATCHES * layers * sum(STAGE_NS.values()) / 1e9 * random.normal(1.02, 0.005, steps)
    loss = 2 + 9 / np.sqrt(1 + every / 50) + random.normal(0, 0.02, steps)
    lr = 3e-4 * (0.55 + 0.45 * np.cos(np.pi * every / steps))
    _write(run, "metrics", 0, [every, loss, loss / 500, random.lognormal(0, 0.1, steps), lr, step_s, TOKENS / step_s])

    sampled = every[(every <= 100) | (every % 100 == 0)]
    began_ns = 1_700_000_000 * 10**9 + (np.cumsum(step_s) * 1e9).astype(np.int64)
    for rank in range(EP):
        for at in _parts(sampled, MICROBATCHES * layers * experts * 28):
            step, microbatch, layer, expert = _grid(at, MICROBATCHES, layers, experts)
            same = [np.full(len(step), value) for value in (0, rank, LENGTH)]
            counts = loads(at.repeat(MICROBATCHES), LENGTH).ravel()
            _write(run, "dispatch", rank, [step, microbatch, layer, *same[:2], expert, counts, same[2]])
        for at in _parts(sampled, MICROBATCHES * layers * 10 * 56):
            _write(run, "timing", rank, _timing(at, began_ns, layers, rank, random))
        microbatch, layer, position = _grid(np.arange(MICROBATCHES), layers, LENGTH)
        sample, same = microbatch * EP + rank, [np.full(len(layer), value) for value in (1, rank, 0)]
        token_ids = np.minimum(random.zipf(1.3, (EP * MICROBATCHES, LENGTH)), 50_000)[sample, position]
        domains = pa.array(["code", "prose"]).take(sample % 2)
        chosen = _choices(len(layer), experts, random)
        columns = [same[0], layer, sample, position, *chosen, *same[1:], microbatch, token_ids, domains]
        _write(run, "routing", rank, columns, schema.routing_metadata(experts, TOP_K))
    about = {"status": "finished", "last_step": steps, "device": "synthetic", "config": to_dict(config)}
    about["devices"] = [{"rank": rank, "node": 0, "name": "synthetic", "memory_bytes": None} for rank in range(EP)]
    about["routing"] = {"num_layers": layers, "num_experts": experts, "top_k": TOP_K}
    about["segments"] = [{"first_step": 1, "last_step": None, "mesh": mesh, "placement": None}]
    schema.write_run(run, about)
    return run


def write_routing(file: Path, assignments: int = 100_000_000, layers: int = 48, experts: int = 128) -> Path:
    """A routing file of one step with at least this many assignments."""
    random = np.random.default_rng(0)
    names = ["step", "layer", "sample", "position", "expert_ids", "weights"]
    kinds = pa.schema(map(schema.arrow_schema("routing").field, names), schema.routing_metadata(experts, TOP_K))
    with pq.ParquetWriter(file, kinds, compression="zstd") as writer:
        for index in range(-(-assignments // (layers * LENGTH * TOP_K))):
            sample, layer, position = _grid(np.array([index]), layers, LENGTH)
            columns = [np.ones_like(layer), layer, sample, position, *_choices(len(layer), experts, random)]
            writer.write_table(pa.table(columns, names).cast(kinds), ROW_GROUP_ROWS)
    return file


def _choices(tokens: int, experts: int, random: np.random.Generator) -> list[pa.Array]:
    """Ids and weights. The gaps between a token's ids sum to less than the experts, so they are distinct."""
    gaps = random.integers(1, experts // TOP_K + 1, (tokens, TOP_K), np.int16).cumsum(1, dtype=np.int16)
    ids = (random.integers(0, experts, (tokens, 1), np.int16) + gaps) % experts
    weights = random.random((tokens, TOP_K), np.float32)
    offsets = pa.array(np.arange(tokens + 1, dtype=np.int32) * TOP_K)
    return [pa.ListArray.from_arrays(offsets, rows.ravel()) for rows in (ids, weights / weights.sum(1, keepdims=True))]


def _timing(at: np.ndarray, began_ns: np.ndarray, layers: int, rank: int, random: np.random.Generator) -> list:
    """Each microbatch forward and then backward, with nothing overlapped."""
    step, microbatch, backward, layer, stage = _grid(at, MICROBATCHES, 2, layers, len(LAYER_STAGES))
    layer, stage = np.where(backward, layers - 1 - layer, layer), np.where(backward, 4 - stage, stage)
    taken = (np.array([*STAGE_NS.values()])[stage] * (1 + backward) * random.normal(1, 0.02, len(step))).astype(int)
    end = began_ns[step - 1] + taken.reshape(len(at), -1).cumsum(1).ravel()
    names = [pa.array(LAYER_STAGES).take(stage), pa.array(["f", "b"]).take(backward)]
    return [step, microbatch, layer, np.full(len(step), rank), *names, end - taken, end, taken * (stage % 2)]


def _parts(steps: np.ndarray, bytes_per_step: int) -> Iterator[np.ndarray]:
    size = -(-PART_BYTES // bytes_per_step)
    return (steps[start : start + size] for start in range(0, len(steps), size))


def _grid(first: np.ndarray, *sizes: int) -> list[np.ndarray]:
    axes = [first.astype(np.int32), *(np.arange(size, dtype=np.int32) for size in sizes)]
    return [axis.ravel() for axis in np.meshgrid(*axes, indexing="ij")]


def _write(run: Path, table: str, rank: int, columns: list, metadata: dict | None = None) -> None:
    rows = schema.from_columns(table, columns).replace_schema_metadata(metadata)
    write_part(rows, part := run / table / schema.part_name(int(columns[0][0]), rank))
    if table == "load" and rows.nbytes >= PART_BYTES:
        write_blocks(rows, part)


if __name__ == "__main__":
    write_run(Path(sys.argv[1]), *map(int, sys.argv[2:3]))
