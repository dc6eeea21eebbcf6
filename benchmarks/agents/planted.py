"""Five runs, each with one planted fault. All have the same prompt, and the seed draws where the fault lies."""

import json
import random
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.agents.trial import Check, Task, Trial
from benchmarks.faults import SMALL, Fault, train

SETTINGS = (*SMALL, "parallel.ep=2", "train.device=cpu", "train.steps=20")
ONSET_STEPS = 3  # A collapse is gradual, so its first step can be told only this closely.

PROMPT = """\
INPUTS/run is the record of a short training run of a Mixture-of-Experts model on two ranks. It has a run.json, and a
folder of Parquet files for each table, such as losses, experts' loads and the stages' times. Exactly one thing went
wrong in it, beyond what is normal for a tiny model on a CPU. Find out what and where, with any tool, and train nothing.

Write OUT/finding.json as {"cause": ..., "rank": ..., "layer": ..., "step": ..., "evidence": "a sentence or two"}.
Give the places that the cause lists below, and null for the others. Ranks and layers count from 0, and steps from 1.

- `slow_rank`: a rank takes longer over the same work. Give the rank.
- `expert_imbalance`: one rank's experts get most of a layer's tokens. Give the rank and the layer.
- `exposed_comm`: the link between the ranks is slow.
- `input_stall`: a rank waits for its data. Give the rank.
- `gc_pause`: a rank stops for garbage collection. Give the rank.
- `router_collapse`: from some step on, a layer's tokens move to the same few experts. Give the layer and that step.
- `loss_spike`: the loss jumps. Give the step."""


def draw(kind: str, seed: int) -> tuple[Fault, dict[str, int]]:
    """The fault, and the places that a finding must name."""
    chance = random.Random(f"{kind} {seed}")
    rank, layer, step = chance.randrange(2), chance.randrange(4), chance.randrange(8, 14)
    match kind:
        case "slow_rank":
            return Fault(kind, 1.5, rank), {"rank": rank}
        case "skewed_router":
            return Fault(kind, 0.8, rank, layer), {"rank": rank, "layer": layer}
        case "stalled_loader":
            return Fault(kind, 800, rank), {"rank": rank}
        case "collapsing_router":
            return Fault(kind, 3, layer=layer, step=step), {"layer": layer, "step": step}
        case _:
            return Fault(kind, 30, step=step), {"step": step}


def prepare(kind: str, trial: Trial) -> None:
    fault, places = draw(kind, trial.seed)
    trial.truth = {"cause": fault.cause, "places": places}
    with tempfile.TemporaryDirectory() as scratch:
        run = train(Path(scratch, "run"), [*SETTINGS, f"train.seed={trial.seed}"], fault)
        shutil.copytree(run, trial.inputs / "run", ignore=shutil.ignore_patterns("checkpoints", ".*"))


def check(trial: Trial) -> Iterator[Check]:
    finding, cause = json.loads((trial.out / "finding.json").read_bytes()), trial.truth["cause"]
    yield "cause", finding["cause"] == cause, f"it names {finding['cause']}, and {cause} was planted"
    for place, planted in trial.truth["places"].items():
        named = finding.get(place)
        slack = ONSET_STEPS if place == "step" and cause == "router_collapse" else 0
        yield place, type(named) is int and abs(named - planted) <= slack, f"it names {named}, and it was {planted}"


FAULTS = tuple(
    Task(kind.replace("_", "-"), "fault", PROMPT, check, partial(prepare, kind))
    for kind in ("slow_rank", "skewed_router", "stalled_loader", "collapsing_router", "loss_spike")
)
