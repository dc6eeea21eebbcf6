"""Predict the step under a change."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from moescope.analysis.prediction import loads
from moescope.analysis.prediction.capture import replay_capture
from moescope.analysis.prediction.changes import Changes, holds, parse
from moescope.analysis.prediction.costs import Costs
from moescope.analysis.prediction.nominal import machine
from moescope.analysis.prediction.replay import Measured, measure, replay
from moescope.analysis.prediction.tasks import step_tasks
from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.basis import CAPTURE_HINT
from moescope.analysis.timeline.steps import step_times
from moescope.planning.config import Config, override, to_dict
from moescope.planning.errors import CannotAnswer, InputError
from moescope.planning.fit import USABLE
from moescope.planning.memory import stage_ranks
from moescope.planning.placement import Placement, read_placement

CELLS = (
    30_000_000  # Steps × sequences' microbatches × layers × experts that a replay holds. It takes fewer steps to fit.
)
MAX_LAYER_PASSES = 100_000  # Microbatches × layers. The largest published jobs have a tenth of it.
MAX_RANK_PASSES = 20_000_000

# A replay has no measurement of what these would do to a stage.
_UNKNOWABLE = ("model.", "train.precision", "train.compile", "train.device", "optimizer.name", "data.mask_documents")
_REPLAYED = (
    "parallel.",
    "train.micro_batch",
    "train.global_batch",
    "train.seq_len",
    "train.recompute",
    "balance.scope",
)
_COLUMNS = pa.schema(
    {"change": pa.string()}
    | dict.fromkeys(("measured_ms", "predicted_ms", "replayed_ms", "change_pct"), pa.float64())
    | dict.fromkeys(("bubble_ms", "exposed_comm_ms"), pa.float64())
    | {"ranks": pa.int64(), "extrapolated": pa.bool_(), "fits": pa.bool_()}
)


def whatif(
    source: Source, where: Selection = ALL, changes: Sequence[str] = (), placement: Placement | None = None
) -> Report:
    """One row: the step as measured, and as predicted with all the changes. The notes state what was assumed."""
    parsed, where = parse(changes), Selection(step=where.step)
    if replays_schedule(source):
        row, notes = _from_timing(source, where, parsed, placement)
    elif parsed.settings or parsed.perfect_balance or parsed.assumed or placement:
        raise CannotAnswer(
            f"{source.path} does not record its schedule and stage times, so only the faster.* changes can be "
            "predicted. For the others, give a run of `moescope train` with record.timing_every above 0."
        )
    else:
        row, notes = _from_capture(source, where, parsed)
    row["change"] = " ".join([*changes, *["placement"] * bool(placement)]) or "none"
    row["change_pct"] = 100 * (row["predicted_ms"] / row["replayed_ms"] - 1) if row["replayed_ms"] else None
    return source.answer(pa.Table.from_pylist([row], _COLUMNS), notes)


def replays_schedule(source: Source) -> bool:
    """Whether the source is a run of our trainer with stage times, whose settings can be changed too."""
    return source.config is not None and source.has("timing")


def _from_timing(
    source: Source, where: Selection, changes: Changes, placement: Placement | None
) -> tuple[dict[str, Any], list[str]]:
    before = source.config
    assert before and source.run
    config = override(before, changes.settings)
    was, now = to_dict(before), to_dict(config)
    changed = [f"{part}.{key}" for part in now for key in now[part] if now[part][key] != was[part][key]]
    if unknowable := [key for key in changed if key.startswith(_UNKNOWABLE)] + ["faster.host"] * (changes.host != 1):
        raise CannotAnswer(
            f"{source.path}: its stage times cannot tell what {unknowable[0]} would do to them. State the effect that "
            "you expect, as in --set faster.stage.mlp=1.5, or ask of the run's profiles/ folder for faster.host."
        )
    passes = [(each.microbatches * each.model.num_layers, each.mesh.dense_shards) for each in (before, config)]
    if any(count > MAX_LAYER_PASSES or count * lanes > MAX_RANK_PASSES for count, lanes in passes):
        raise InputError(
            f"a step of {config.microbatches:,} microbatches on each of {config.mesh.size:,} ranks is too large to "
            "replay. Lower train.global_batch: past the pipeline's depth, the step grows in proportion."
        )
    cells = max(count * lanes for count, lanes in passes) * max(config.model.num_experts, 32)
    measured = measure(source, where, before, max(CELLS // cells, 1))
    tasks = step_tasks(config)
    _require_known("stage", changes.stages, sorted({task.label[0] for task in tasks} - {"start"}), source)
    _require_known("rank", changes.ranks, range(config.mesh.size), source)

    in_force = source.run.placements[-1][2]
    if placement is None and any(word.partition("=")[0].strip() == "parallel.placement" for word in changes.settings):
        path = config.parallel.placement
        placement = read_placement(Path(path).expanduser()) if path else Placement(config.mesh.ep)
    placement = placement or (in_force if in_force.ep == config.mesh.ep else Placement(config.mesh.ep))
    arch, surpluses = config.model, None
    name = config.parallel.placement or "the placement"
    placement.check(name, ep=config.mesh.ep, num_experts=arch.num_experts, moe_layers=arch.moe_layers)
    if max(before.mesh.ep, config.mesh.ep) > 1 and (changed or changes.perfect_balance or placement != in_force):
        counts = loads.read_counts(source, before, measured.steps)
        after = np.zeros_like(counts) if changes.perfect_balance else counts
        surpluses = (
            cache(partial(loads.surplus, counts, before, before, in_force)),
            cache(partial(loads.surplus, after, before, config, placement)),
        )
    on = machine(source.device, before, changes.assumed)
    costs = Costs(measured, config, tasks, on, changes, surpluses, _kept(source, measured, changes))
    predicted = replay(config, tasks, costs.time, measured.outside_ms)

    memory = USABLE * min((device.memory_bytes or 0 for device in source.run.devices), default=0)
    peak = _peak(config) if memory and on.name != "CPU" else None
    row = {
        "measured_ms": np.median(measured.step_ms),
        "predicted_ms": np.median(predicted.step_ms),
        "replayed_ms": np.median(measured.replayed.step_ms),
        "bubble_ms": np.median(predicted.bubble_ms),
        "exposed_comm_ms": np.median(predicted.exposed_comm_ms),
        "ranks": config.mesh.size,
        "extrapolated": config.mesh.size > before.mesh.size or bool(costs.unmeasured),
        "fits": peak and peak <= memory,
    }
    notes = [
        f"A prediction: the median of {len(measured.steps)} step(s), up to step {measured.steps[-1]}, measured on "
        f"{before.mesh.size} × {source.device} and replayed through the {config.schedule} schedule with "
        f"{config.microbatches} microbatch(es).",
        *measured.notes,
        *_assumptions(costs, changed),
    ]
    if peak and peak > memory:
        notes.append(f"It would not fit: a rank needs about {peak / 1e9:.0f} GB, and can use {memory / 1e9:.0f}.")
    return row, notes


def _peak(config: Config) -> int:
    return max(next(stage_ranks(config, stage)).reserved for stage in range(config.mesh.pp))


def _assumptions(costs: Costs, changed: list[str]) -> Iterator[str]:
    before, config, on, changes = costs.measured.config, costs.config, costs.machine, costs.changes
    if config.mesh.size > before.mesh.size:
        yield (
            f"Extrapolation from {before.mesh.size} rank(s) to {config.mesh.size:,}: each new rank is taken to have a "
            "device of its own, as fast and as uneven as the measured ones, and the network to have no congestion."
        )
    if config.mesh != before.mesh:
        links = f"{on.link_gb_s:g} GB/s"
        if config.mesh.size > on.node_gpus:
            links += f" within {on.node_gpus:g} ranks (assume.node_gpus) and {on.network_gb_s:g} GB/s beyond "
            links += "(assume.network_gb_s)"
        yield f"Communication is scaled by its bytes, as for {on.name} with {on.latency_us:g} µs a message and {links}."
    if costs.unmeasured & (names := {"dispatch", "combine", "pipeline", "gather_params", "reduce_grads"}):
        yield f"Extrapolation: the run had no {', '.join(sorted(costs.unmeasured & names))}, so those are nominal."
    if {"train.micro_batch", "train.seq_len", "parallel.cp"} & set(changed):
        yield "A stage's time is scaled by its FLOPs and bytes, above a fixed cost that is typical and not measured."
    if config.mesh.cp != before.mesh.cp:
        yield "The ring's transfers are taken to hide under attention."
    if costs.surpluses:
        yield "Tokens choose the experts that they did. A rank's time follows its load; the all-to-all's does not."
    elif changes.perfect_balance:
        yield "With ep = 1 every rank holds all experts, so balance changes nothing."
    if config.schedule != before.schedule and config.mesh.ep > 1:
        yield "Communication and compute are taken not to slow each other more or less than they did."
    if {"train.global_batch", "train.seq_len"} & set(changed):
        ratio = config.train.global_batch * config.train.seq_len / (before.train.global_batch * before.train.seq_len)
        yield f"The predicted step trains on {ratio:g} times the tokens."
    if idle := [key for key in changed if not key.startswith(_REPLAYED)]:
        yield f"No stage's time is taken to depend on {', '.join(idle)}."
    if changes.kernels:
        yield "A stage shrinks by all that its kernels save, which is too much if it waits for their launches."


def _kept(source: Source, measured: Measured, changes: Changes) -> dict[tuple[str, bool], float]:
    """What is left of each stage's time once its kernels are faster, by the run's capture."""
    if not changes.kernels:
        return {}
    table, ns = _kernels(source, changes)
    saved = source.query(
        [table, "steps"],
        f"""
        WITH whole AS (FROM {table} WHERE (rank, step) IN (SELECT (rank, step) FROM steps WHERE whole))
        SELECT stage, coalesce(phase IN ('b', 'w'), false) AS backward,
               sum(({ns}) * (1 - 1 / {changes.kernel_speed()})) / 1e6 / (SELECT count(DISTINCT (rank, step)) FROM whole)
        FROM whole WHERE stage IS NOT NULL GROUP BY stage, backward""",
    )
    if not saved.num_rows:
        raise source.lacks("whole captured step", "use `moescope profile`")
    # A profiler slows the host far more than a kernel, so kernels are held against the steps that ran without one.
    took: dict[tuple[str, bool], float] = {}
    for kind, times in measured.times.items():
        key = ("optimizer" if kind.name == "norm" else kind.name, kind.phase in ("b", "w"))
        took[key] = took.get(key, 0) + float(times.sum(axis=0).mean()) / measured.config.mesh.pp
    rows = zip(*saved.to_pydict().values(), strict=True)
    least = 1 / max(*changes.kernels.values(), 1)
    return {
        (stage, back): max(1 - ms / took[stage, back], least) for stage, back, ms in rows if took.get((stage, back))
    }


def _kernels(source: Source, changes: Changes) -> tuple[str, str]:
    """The table that holds the source's kernels, and their time in it. On a CPU they are PyTorch's operators."""
    table, ns = ("activity", "end_ns - start_ns") if source.on_gpu else ("operators", "self_ns")
    if not (source.contents.traces and source.has(table)):
        raise source.lacks("captured kernels", "use `moescope profile`" if source.run else CAPTURE_HINT)
    for text in changes.kernels:
        if not source.query(table, f"SELECT 1 FROM {table} WHERE {holds(text)} LIMIT 1").num_rows:
            raise source.lacks(f"kernels whose name holds {text!r}", "take a name from `moescope kernels`")
    return table, ns


def _from_capture(source: Source, where: Selection, changes: Changes) -> tuple[dict[str, Any], list[str]]:
    if not source.contents.traces:
        raise source.lacks("stage times of our trainer, or kernels", f"train with moescope, or {CAPTURE_HINT}")
    table, _ = _kernels(source, changes)
    held = source.query(
        table,
        f"SELECT list(DISTINCT rank ORDER BY rank), list(DISTINCT stage), count(DISTINCT step) FROM {table}",
        where,
    )
    ranks, stages, steps = (column[0].as_py() for column in held.columns)
    _require_known("stage", changes.stages, sorted(filter(None, stages)), source)
    _require_known("rank", changes.ranks, ranks, source)
    if changes.link != 1 and not (source.on_gpu and source.has("collectives")):
        raise source.lacks("communication kernels", "capture a job of several GPUs")
    if changes.host != 1 and not (
        source.on_gpu and source.query("activity", "SELECT 1 FROM activity WHERE launch IS NOT NULL LIMIT 1").num_rows
    ):
        raise source.lacks("launch records", CAPTURE_HINT)
    steps = max(steps, 1)
    if source.on_gpu:
        measured, predicted, best = (ms / steps for ms in replay_capture(source, where, changes))
        notes = [
            f"A prediction: the capture on {source.device}, replayed through its launches, streams, syncs and "
            f"collectives. Times are the longest rank's span, over {steps} step(s).",
            "A rank that was not captured is taken to speed up alike. Kernels are taken not to slow each other.",
        ]
        if changes.host == 1 and changes != Changes() and abs(best - measured) < 0.005 * measured:
            notes.append(
                "The step hardly changes, since other work or the host's launches set its pace: see `critical-path`. "
                "A host that waits in a call which the trace did not record is taken to be busy."
            )
        if abs(best - predicted) > 0.005 * measured:
            notes.append(
                "A trace does not say which stream waited for which. Work is taken to need what last ended before it "
                f"began. If streams are free wherever they were not seen to wait, the step takes {best:,.3f} ms."
            )
    else:
        measured = float(np.mean(step_times(source, where).table["time_ms"].to_numpy()))
        saved = source.query(
            "operators",
            f"""SELECT sum(self_ns * (1 - 1 / ({changes.activity_speed()}))) / 1e6 AS ms FROM operators
                GROUP BY rank, thread ORDER BY sum(self_ns) DESC LIMIT 1""",
            where,
        )["ms"][0].as_py()
        predicted = measured - saved / steps
        notes = ["A prediction from a capture on a CPU: the step shrinks by what its busiest thread's operators save."]
    row = {"measured_ms": measured, "predicted_ms": predicted, "replayed_ms": measured}
    return row | {"ranks": len(ranks), "extrapolated": False}, notes


def _require_known(what: str, asked: dict[Any, float], known: Sequence[Any], source: Source) -> None:
    if unknown := [each for each in asked if each not in known]:
        listed = ", ".join(map(str, known[:16])) + ", …" * (len(known) > 16)
        advice = f"Use one of {listed}." if known else "It has no such labels: use faster.kernel.TEXT."
        raise CannotAnswer(f"{source.path} has no {what} {unknown[0]}. {advice}")
