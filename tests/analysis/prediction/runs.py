"""Run folders whose tables are written by hand."""

import pyarrow as pa
import pyarrow.parquet as pq

from moescope.analysis.sources.source import Source
from moescope.instrumentation import schema
from moescope.planning.config import load_config, to_dict


def write_run(path, settings="", info=None, **tables):
    """A run of tiny-qwen3 with these KEY=VALUE words. Each table is a list of rows, and a missing column is null."""
    config = load_config("tiny-qwen3", settings.split())
    mesh = {axis: getattr(config.mesh, axis) for axis in ("pp", "dp", "cp", "ep")}
    stated = {
        "status": "finished",
        "device": "cpu",
        "config": to_dict(config),
        "data": {"fingerprint": "corpus"},
        "init": None,
        "routing": {key: getattr(config.model, key) for key in ("num_layers", "num_experts", "top_k")},
        "segments": [{"first_step": 1, "last_step": None, "mesh": mesh, "placement": None}],
    }
    schema.write_run(path, stated | (info or {}))
    for name, rows in tables.items():
        (path / name).mkdir()
        pq.write_table(pa.Table.from_pylist(rows, schema.arrow_schema(name)), path / name / schema.part_name(1, 0))
    return Source(path)


def even_routing(settings, steps):
    """The `load` and `dispatch` that a whole run of our trainer has, with one assignment for each expert."""
    config = load_config("tiny-qwen3", settings.split())
    load = [
        {"step": step, "layer": layer, "expert": expert, "assignments": 1, "tokens": config.model.num_experts}
        for step in steps
        for layer in range(config.model.num_layers)
        for expert in range(config.model.num_experts)
    ]
    return {"load": load, "dispatch": [row | {"microbatch": 0, "ep_group": 0, "rank": 0} for row in load]}


def lockstep(settings, mlp_ms=(2,), transfer_ms=1, slowed=(1, 1, 1, 1)):
    """The `timing` and `metrics` of 1F1B at pp = 1, with an ep rank for each of `mlp_ms`, and a step for each `slowed`.

    A layer's attention takes 1 ms forward and 2 backward. Its experts take `mlp_ms` forward, as long for their inputs'
    gradients, and as long again for their weights'. Everything else takes no time.
    """
    config = load_config("tiny-qwen3", settings.split())
    timing, metrics, ranks = [], [], range(len(mlp_ms))
    now = [0] * len(ranks)

    def row(rank, start, end, stage, phase=None, layer=None, microbatch=None):
        times = {
            "start_ns": round(start * slowed[len(metrics)] * 1e6),
            "end_ns": round(end * slowed[len(metrics)] * 1e6),
        }
        place = {"step": len(metrics) + 1, "rank": rank, "layer": layer, "microbatch": microbatch}
        timing.append(place | times | {"stage": stage, "phase": phase, "blocked_ns": 0})

    def compute(ms, *label):
        for rank in ranks:
            row(rank, now[rank], now[rank] + ms[rank % len(ms)], *label)
            now[rank] += ms[rank % len(ms)]

    def move(*label, meanwhile=None):
        if len(ranks) > 1:
            arrives = max(now) + transfer_ms
            for rank in ranks:
                row(rank, now[rank], arrives, *label)
            if meanwhile:
                compute(*meanwhile)
            now[:] = [max(time, arrives) for time in now]

    for factor in slowed:
        now[:] = [0] * len(ranks)
        compute([0], "data")
        for microbatch in range(config.microbatches):
            compute([0], "embed", "f", None, microbatch)
            for at in [(layer, microbatch) for layer in range(config.model.num_layers)]:
                compute([1], "attention", "f", *at)
                move("dispatch", "f", *at)
                compute(mlp_ms, "mlp", "f", *at)
                move("combine", "f", *at)
                compute([0], "aggregate", "f", *at)
            compute([0], "head", "f", None, microbatch)
            compute([0], "head", "b", None, microbatch)
            for at in [(layer, microbatch) for layer in reversed(range(config.model.num_layers))]:
                compute([0], "aggregate", "b", *at)
                move("combine", "b", *at)
                compute(mlp_ms if len(ranks) > 1 else [2 * mlp_ms[0]], "mlp", "b", *at)
                move("dispatch", "b", *at, meanwhile=(mlp_ms, "mlp", "w", *at))
                compute([2], "attention", "b", *at)
            compute([0], "embed", "b", None, microbatch)
        compute([0], "optimizer")
        now[:] = [max(now)] * len(ranks)
        compute([0], "optimizer")
        metrics.append({"step": len(metrics) + 1, "step_time_s": now[0] * factor / 1e3, "loss": 1.0, "grad_norm": 1.0})
    return {"timing": timing, "metrics": metrics}
