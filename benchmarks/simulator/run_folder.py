"""Write a played job as a run folder of format 1, as another trainer's recorder would."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.simulator.jobs import RANKS_PER_NODE, Job
from benchmarks.simulator.timeline import PipelineStage, Playback, assignments

DEVICE = "NVIDIA H100 80GB HBM3"
FIRST_STEP = 11  # Past any warm-up.
EPOCH_NS = 1_800_000_000 * 10**9
CLOCK_ERROR_NS = 10_000  # What is left between nodes after the recorder has aligned their clocks.


def write_run(playback: Playback, folder: Path) -> Path:
    job = playback.job
    for table in ("metrics", "load", "dispatch", "timing"):
        (folder / table).mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps(_description(job)))
    clocks = np.random.default_rng([job.seed, 4]).normal(0, CLOCK_ERROR_NS, job.nodes)
    for stage in playback.stages:
        _write_timing(stage, folder, clocks.astype(np.int64))
        _write_dispatch(stage, folder)
    _write_load(job, folder)
    ends = [piece.end[0] for piece in playback.stages[0].pieces if piece.stage == "optimizer"]
    steps = np.arange(job.steps, dtype=np.int32) + FIRST_STEP
    metrics = {"step": steps, "loss": 8.0 - 0.01 * steps, "step_time_s": np.diff(ends, prepend=0) / 1e3}
    unknown = dict.fromkeys(("aux_loss", "grad_norm", "lr", "tokens_per_s"), pa.nulls(job.steps, pa.float64()))
    _write(pa.table(metrics | unknown), folder / "metrics", 0)
    return folder


def _description(job: Job) -> dict:
    mesh = {"pp": job.pp, "dp": job.dp, "cp": 1, "ep": job.ep}
    return {
        "format": 1,
        "status": "finished",
        "last_step": FIRST_STEP + job.steps - 1,
        "device": DEVICE,
        "devices": [{"rank": rank, "node": rank // RANKS_PER_NODE, "name": DEVICE} for rank in range(job.ranks)],
        "routing": {"num_layers": sum(job.stage_layers), "num_experts": job.experts, "top_k": job.top_k},
        "segments": [{"first_step": 1, "last_step": None, "mesh": mesh, "placement": None}],
    }


def _write_timing(stage: PipelineStage, folder: Path, clocks: np.ndarray) -> None:
    traced = [piece for piece in stage.pieces if stage.job.traces_pipeline or piece.group not in ("send", "recv")]
    paused = [piece for piece in traced if piece.pause is not None]
    places = pa.table(
        {
            "step": pa.array([FIRST_STEP + piece.step for piece in traced + paused], pa.int32()),
            "microbatch": pa.array([piece.microbatch for piece in traced] + [None] * len(paused), pa.int32()),
            "layer": pa.array([piece.layer for piece in traced] + [None] * len(paused), pa.int16()),
            "stage": [piece.stage for piece in traced] + ["gc"] * len(paused),
            "phase": pa.array([piece.phase for piece in traced] + [None] * len(paused), pa.string()),
        }
    )
    starts = _nanoseconds([piece.start for piece in traced + paused])
    ends = _nanoseconds([piece.end for piece in traced] + [piece.start + piece.pause for piece in paused])
    blocks = [piece.group not in (None, "send") or piece.stage == "data" for piece in traced] + [True] * len(paused)
    for index, rank in enumerate(stage.ranks):
        start, end = (times[:, index] + EPOCH_NS + clocks[rank // RANKS_PER_NODE] for times in (starts, ends))
        rows = places.add_column(3, "rank", [np.full(len(places), rank, np.int32)])
        for name, column in (("start_ns", start), ("end_ns", end), ("blocked_ns", np.where(blocks, end - start, 0))):
            rows = rows.append_column(name, [column])
        _write(rows.filter(end > start), folder / "timing", rank)


def _write_dispatch(stage: PipelineStage, folder: Path) -> None:
    job, counts = stage.job, assignments(stage.job, stage.index)
    step, microbatch, layer, expert = np.indices(counts[:, :, :, 0].shape, np.int32).reshape(4, -1)
    for index, rank in enumerate(stage.ranks):
        rows = {
            "step": step + FIRST_STEP,
            "microbatch": microbatch,
            "layer": (layer + stage.layers[0]).astype(np.int16),
            "ep_group": np.full_like(step, rank // job.ep),
            "rank": np.full_like(step, rank),
            "expert": expert.astype(np.int16),
            "assignments": counts[:, :, :, index].ravel().astype(np.int32),
            "tokens": np.full_like(step, job.tokens),
        }
        _write(pa.table(rows), folder / "dispatch", rank)


def _write_load(job: Job, folder: Path) -> None:
    load = np.concatenate([assignments(job, stage).sum(axis=(1, 3), dtype=np.int64) for stage in range(job.pp)], axis=1)
    step, layer, expert = np.indices(load.shape, np.int32).reshape(3, -1)
    rows = {
        "step": step + FIRST_STEP,
        "layer": layer.astype(np.int16),
        "expert": expert.astype(np.int16),
        "assignments": load.ravel(),
        "tokens": np.full(load.size, job.tokens * job.microbatches * job.stage_size),
    }
    _write(pa.table(rows), folder / "load", 0)


def _nanoseconds(times_ms: list[np.ndarray]) -> np.ndarray:
    return np.rint(np.stack(times_ms) * 1e6).astype(np.int64)


def _write(rows: pa.Table, table: Path, rank: int) -> None:
    pq.write_table(rows, table / f"step{FIRST_STEP:08d}-rank{rank:05d}.parquet", compression="zstd")
