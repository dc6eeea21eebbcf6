"""Run folders worked by hand: ranks in lockstep, whose every millisecond is known."""

import numpy as np
import pyarrow.parquet as pq

from moescope.instrumentation import schema
from moescope.planning.config import load_config, to_dict

STEPS, MICROBATCHES, LAYERS, EXPERTS = 8, 4, 3, 4
ATTENTION_MS, FIXED_MS, MS_AN_ASSIGNMENT, LINK_MS = 2, 1, 0.01, 0.05
GPU = "NVIDIA H100 80GB HBM3"


def even(step, microbatch, layer):
    return 100, 100, 100, 100


def write(run, tables, mesh, device=GPU, settings=(), experts=EXPERTS):
    """`tables` holds each table's rows as tuples. With `settings` None the run is another trainer's, with no config."""
    for name, rows in tables.items():
        if rows:
            (run / name).mkdir(parents=True)
            pq.write_table(schema.from_columns(name, zip(*rows, strict=True)), run / name / schema.part_name(1, 0))
    mesh = {"pp": 1, "dp": 1, "cp": 1, "ep": 1} | mesh
    devices = [{"rank": rank, "name": device, "memory_bytes": 80e9} for rank in range(np.prod([*mesh.values()]))]
    about = {"status": "finished", "device": device, "devices": devices}
    about["routing"] = {"num_layers": LAYERS, "num_experts": experts, "top_k": 1}
    about["segments"] = [{"first_step": 1, "last_step": None, "mesh": mesh, "placement": None}]
    if settings is not None:
        axes = [f"parallel.{axis}={size}" for axis, size in mesh.items()]
        about["config"] = to_dict(load_config("tiny-qwen3", [*axes, *settings]))
    schema.write_run(run, about)
    return run


def metrics(losses, step_ms=100):
    return [(step, loss, 0, 1, 1e-3, step_ms / 1e3, 1) for step, loss in enumerate(losses, 1)]


def expert_parallel(
    run, loads=even, extra=lambda step, rank, layer, stage: 0, speed=(1, 1), link_ms=LINK_MS,
    without=(), **about,
):  # fmt: skip
    """Two ranks with two experts each, forward only. `extra` adds milliseconds to a stage, or a pause ("gc")."""
    tables = {"timing": [], "dispatch": [], "load": [], "metrics": []}
    now = [0.0, 0.0]

    def row(step, microbatch, layer, rank, stage, start, end, blocked=0):
        times = (round(ms * 1e6) for ms in (start, end, blocked))
        tables["timing"].append((step, microbatch, layer, rank, stage, None if layer is None else "f", *times))

    def compute(step, microbatch, layer, stage, times):
        for rank, ms in enumerate(times):
            start, pause = now[rank], extra(step, rank, layer, "gc") * (stage == "attention" and microbatch == 0)
            now[rank] += ms * speed[rank] + extra(step, rank, layer, stage) + pause
            row(step, microbatch, layer, rank, stage, start, now[rank])
            if pause:
                row(step, None, None, rank, "gc", start, start + pause, pause)

    def exchange(step, microbatch, layer, stage):
        end = max(now) + link_ms
        for rank, start in enumerate(now):
            row(step, microbatch, layer, rank, stage, start, end, end - start)
            now[rank] = end

    for step in range(1, STEPS + 1):
        began, total = now[0], np.zeros((LAYERS, EXPERTS), int)
        compute(step, None, None, "data", (0.1, 0.1))
        for microbatch in range(MICROBATCHES):
            for layer in range(LAYERS):
                counts = loads(step, microbatch, layer)
                total[layer] += counts
                tables["dispatch"] += [(step, microbatch, layer, 0, 0, e, n, sum(counts)) for e, n in enumerate(counts)]
                compute(step, microbatch, layer, "attention", (ATTENTION_MS, ATTENTION_MS))
                exchange(step, microbatch, layer, "dispatch")
                served = sum(counts[:2]), sum(counts[2:])
                compute(step, microbatch, layer, "mlp", [FIXED_MS + MS_AN_ASSIGNMENT * n for n in served])
                exchange(step, microbatch, layer, "combine")
        tables["load"] += [(step, layer, e, n, total[layer].sum()) for (layer, e), n in np.ndenumerate(total)]
        tables["metrics"].append((step, 5 - step / 10, 0, 1, 1e-3, (now[0] - began) / 1e3, 1))
    return write(run, {name: rows for name, rows in tables.items() if name not in without}, {"ep": 2}, **about)


def prefetching(run, pause_ms):
    """Two data-parallel ranks. Each gather starts the next layer's, and rank 0 pauses in layer 0. A layer is 10 ms."""
    rows, steps = [], []
    for step in range(1, STEPS + 1):
        began = 1000.0 * step
        now, started = [began, began], began

        def row(microbatch, layer, rank, stage, start, end, blocked=0, step=step):
            phase = None if microbatch is None else "f"
            times = (round(ms * 1e6) for ms in (start, end, blocked))
            rows.append((step, microbatch, layer, rank, stage, phase, *times))

        row(None, None, 0, "gc", began + 1, began + 1 + pause_ms, pause_ms)
        for layer in range(LAYERS):
            gathered = [max(time, started) + LINK_MS for time in now]
            started = max(gathered)
            for rank, end in enumerate(gathered):
                row(None, layer, rank, "gather_params", now[rank], end, end - now[rank])
                now[rank] = end + 10 + (pause_ms if rank == layer == 0 else 0)
                row(0, layer, rank, "attention", end, now[rank])
        end = max(now) + LINK_MS
        for rank, start in enumerate(now):
            row(None, None, rank, "reduce_grads", start, end, end - start)
        steps.append((step, 5.0, 0, 1, 1e-3, (end - began) / 1e3, 1))
    return write(run, {"timing": rows, "metrics": steps}, {"dp": 2}, experts=0, settings=None)


def pipeline(run, microbatches, layer_ms=(10, 10), head_ms=0, link_ms=0.001, **about):
    """Two stages of one layer each, forward only: the second starts a microbatch when the first has sent it."""
    rows, steps = [], []
    for step in range(1, STEPS + 1):
        began = first = second = 1000.0 * step

        def row(microbatch, layer, rank, stage, start, end, blocked=0, step=step):
            phase = None if microbatch is None else "f"
            rows.append(
                (step, microbatch, layer, rank, stage, phase, *(round(ms * 1e6) for ms in (start, end, blocked)))
            )

        for microbatch in range(microbatches):
            row(microbatch, 0, 0, "attention", first, first := first + layer_ms[0])
            row(microbatch, None, 0, "pipeline", first, arrived := first + link_ms)
            row(microbatch, 1, 1, "pipeline", began, arrived, max(arrived - second, 0))
            row(microbatch, 1, 1, "attention", second := max(second, arrived), second := second + layer_ms[1])
            row(microbatch, None, 1, "head", second, second := second + head_ms)
        row(None, None, 0, "pipeline", first, second, second - first)
        row(None, None, 1, "pipeline", second, second)
        steps.append((step, 5.0, 0, 1, 1e-3, (second - began) / 1e3, 1))
    return write(run, {"timing": rows, "metrics": steps}, {"pp": 2}, experts=0, **about)
