"""Verdicts on a machine, a config and a run."""

import math
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from statistics import fmean

from moescope.analysis.live.status import run_status, unhealthy
from moescope.analysis.report import Report, counted
from moescope.analysis.sources.source import Source
from moescope.analysis.training.memory import memory
from moescope.analysis.watch.watcher import Watcher
from moescope.planning.config import Config
from moescope.planning.devices import Device
from moescope.planning.errors import InputError
from moescope.planning.fit import USABLE
from moescope.planning.memory import estimate
from moescope.workflows.verdicts import Check, listed

_ALWAYS_NEEDED = ("read traces and runs", "keep conversions", "train", "train on several processes")
ABOVE_ESTIMATE_PCT = 15  # A fresh router sends one rank more than the share that the estimate allows for.


def check_setup(doctor: Report, also: Collection[str] = ()) -> Iterator[Check]:
    """The doctor finds what training needs, and the abilities in `also`. Then a real run trains and is read back."""
    needed = [row for row in doctor.rows if row["ability"] in (*_ALWAYS_NEEDED, *also)]
    yield from ((row["ability"], row["available"], row["found"] or row["to_get_it"]) for row in needed)
    if not all(row["available"] for row in needed):
        return
    with tempfile.TemporaryDirectory(prefix="moescope-") as scratch:
        command = [sys.executable, "-m", "moescope.cli", "train", "tiny-qwen3", f"--out={scratch}/run", "--until=3"]
        command += ["--set=train.micro_batch=32", "--set=record.memory_step=0"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            yield "trial run", False, done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        else:
            yield from check_run(Source(f"{scratch}/run"), steps=3)


def check_run(source: Source, steps: int | None = None, ranks: int | None = None) -> Iterator[Check]:
    """It finished, recorded each step once, and learned."""
    if source.run is None:
        raise InputError(f"{source.path} has no run.json. Name the folder that `train --out` or a Recorder was given.")
    status = run_status(source.run.folder)
    advice = ". Continue it with `train --resume`" if status.status == "stopped" else ""
    advice = advice if status.healthy else f". {status.reason} `diagnose` says more"
    yield "finished", status.status == "finished", f"its status is {status.status}{advice}"
    source.require_readable()
    yield "whole", not source.faults, " ".join(source.faults) or "no part is missing, doubled or damaged"
    if ranks is not None:
        mesh = " ".join(f"{axis}={size}" for axis, size in source.segments[-1].mesh.items())
        yield "ranks", world_size(source) == ranks, f"{world_size(source)} of {ranks}, on {source.device}: {mesh}"
    source.require("metrics", "train for at least a step")
    rows = source.query("metrics", "SELECT step, loss FROM metrics ORDER BY step").to_pydict()
    last = steps or source.run.last_step or rows["step"][-1]
    yield (
        "steps",
        len(rows["step"]) == last and rows["step"] == list(range(1, last + 1)),
        f"{len(rows['step'])} recorded, from {rows['step'][0]} to {rows['step'][-1]}, of {last}",
    )
    by_step = dict(zip(rows["step"], rows["loss"], strict=True))
    if source.config is None:  # Another trainer may log its loss only now and then.
        by_step = {step: loss for step, loss in by_step.items() if loss is not None}
    yield "loss", *_has_fallen(by_step)


def _has_fallen(by_step: dict[int, float]) -> tuple[bool, str]:
    if broken := [step for step, loss in by_step.items() if not _finite(loss)]:
        return False, f"it is missing or not finite in step {listed(broken)}"
    losses = list(by_step.values())
    if len(losses) < 2:
        return False, f"it was recorded in {counted(len(losses), 'step')}, which cannot show that it falls"
    quarter = max(len(losses) // 4, 1)
    before, after = fmean(losses[:quarter]), fmean(losses[-quarter:])
    return after < before, f"{before:.3f} in the first {counted(quarter, 'step')}, {after:.3f} in the last {quarter}"


def check_alive(run: Path) -> Iterator[Check]:
    poll = Watcher(run).poll()
    yield "status", poll.status in ("running", "stopped", "finished"), f"{poll.status}. {poll.reason}"
    for alert in poll.alerts:
        yield alert.cause, False, alert.evidence


def check_sound(source: Source) -> Iterator[Check]:
    """Yields only failures: the run has crashed, has hung or lacks parts."""
    if problem := unhealthy(source):
        yield "status", False, problem
    if source.faults:
        yield "whole", False, " ".join(source.faults)


def checkpoint_check(source: Source, sound_step: int) -> Check:
    """`sound_step` is that of the newest checkpoint whose checksums hold, or 0."""
    last = source.run.last_step if source.run else None
    found = f"the newest sound one is of step {sound_step}" if sound_step else "there is no sound one"
    return "checkpoint", sound_step == last and sound_step > 0, f"{found}, and the run ended after step {last}"


def check_fit(config: Config, device: Device) -> Iterator[Check]:
    """The fullest rank's predicted reserved memory leaves headroom for the CUDA context and NCCL."""
    precision = config.train.precision
    yield "precision", precision in device.tflops, f"{precision} on {device.name}, which has {listed(device.tflops)}"
    fullest, usable_gb = max(estimate(config), key=lambda rank: rank.reserved), USABLE * device.memory_gb
    yield (
        "fits",
        fullest.reserved / 1e9 <= usable_gb,
        f"rank {fullest.rank} of {config.mesh.size} is predicted to reserve {fullest.reserved / 1e9:.3g} GB, "
        f"of {usable_gb:.3g} GB that are usable",
    )


def check_memory(source: Source, limit_gb: float | None = None) -> Iterator[Check]:
    """Every rank was measured, and stayed within its estimate and the limit, by default its GPU's usable memory."""
    rows = memory(source).rows
    ranks, out_of_memory = {row["rank"] for row in rows}, sorted({row["rank"] for row in rows if row["out_of_memory"]})
    yield (
        "measured",
        len(ranks) >= world_size(source),
        f"{len(ranks)} of {counted(world_size(source), 'rank')}, on {source.device}",
    )
    yield (
        "out of memory",
        not out_of_memory,
        f"rank {listed(out_of_memory)} ran out" if out_of_memory else "no rank ran out",
    )
    if estimated := [row for row in rows if row["estimate_gb"]]:
        worst = max(estimated, key=lambda row: row["peak_gb"] / row["estimate_gb"])
        yield (
            "estimate",
            worst["peak_gb"] <= worst["estimate_gb"] * (1 + ABOVE_ESTIMATE_PCT / 100),
            f"rank {worst['rank']} peaked at {worst['peak_gb']:.3g} GB, and {worst['estimate_gb']:.3g} was predicted",
        )
    sizes = [device.memory_bytes for device in source.run.devices if device.memory_bytes] if source.run else []
    if limit_gb is None and sizes:
        limit_gb = USABLE * min(sizes) / 1e9
    if limit_gb is not None:
        top = max(rows, key=lambda row: row["peak_gb"])
        yield "limit", top["peak_gb"] <= limit_gb, f"rank {top['rank']} took {top['peak_gb']:.3g} of {limit_gb:.3g} GB"


def world_size(source: Source) -> int:
    """How many ranks a run had at its end, or a capture says that its job had."""
    if source.run:
        return source.run.ranks
    sql = "SELECT greatest(max(world_size), count(DISTINCT rank)) AS size FROM ranks"
    return source.query("ranks", sql)["size"][0].as_py()


def _finite(loss: float | None) -> bool:
    return loss is not None and math.isfinite(loss)
