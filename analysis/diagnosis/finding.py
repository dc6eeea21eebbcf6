"""The Finding record, each cause's description, and helpers that build valid `--set` suggestions."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from moescope.analysis.selection import ALL, Selection
from moescope.planning.config import Config, override, to_dict
from moescope.planning.errors import InputError

MEANINGS = {
    "crash": "A rank failed or was killed, which ended the job.",
    "hang": "The job stands still, and the other ranks wait for this one.",
    "expert_imbalance": "Ranks wait for the one whose experts got the most tokens.",
    "slow_rank": "One rank takes longer than its peers over the same work, and they wait for it.",
    "exposed_comm": "Compute stands still while data travels, with all peers present.",
    "pipeline_bubble": "Pipeline stages stand idle while the pipeline fills and drains.",
    "uneven_stages": "One pipeline stage has more work than the others, which wait for it.",
    "uneven_batches": "The work of microbatches varies, so ranks take turns at being late.",
    "launch_bound": "The GPU runs out of work because the host launches kernels too slowly.",
    "host_sync": "The host waits for the GPU, whose queue is then empty.",
    "copy_bound": "Memory copies run with no kernel beside them.",
    "input_stall": "The step waits for its batch.",
    "gc_pause": "Python's garbage collector stops a rank, and with it the others.",
    "small_gemms": "Matrix products are too small to fill the GPU.",
    "memory_pressure": "Memory leaks, is full or fragmented, or the allocator keeps going back to the driver.",
    "router_collapse": "A router sends nearly all tokens to the same few experts.",
    "slow_steps": "Steps stall or have become slower, or a rollout takes most of each.",
    "routing_mismatch": "A recomputed pass routes tokens to other experts than its forward did.",
    "loss_spike": "The loss jumped or climbed far beyond its noise, or stopped being finite.",
    "bad_capture": "The capture is incomplete, so its figures may mislead.",
}

Change = tuple[str, ...]  # `--set` overrides that go together, each KEY=VALUE.


@dataclass(frozen=True, slots=True)
class Figure:
    """A number in a question's answer: the sum of a column, over the rows that hold the values in `row`."""

    column: str
    value: float
    row: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Ask:
    """The question whose answer shows a finding's evidence."""

    question: str
    where: Selection = ALL
    options: Mapping[str, object] = field(default_factory=dict)
    figure: Figure | None = None  # The finding's own, as that answer gives it.

    def command(self, source: Path) -> str:
        words = ["moescope", self.question, str(source), *str(self.where).split()]
        for name, value in self.options.items():
            words += [str(value)] if name == "query" else [f"--{name}", str(value)]
        return shlex.join(words)


@dataclass(frozen=True, slots=True, kw_only=True)
class Finding:
    cause: str
    cost_ms: float | None  # A step's. None where the source cannot price it.
    evidence: str
    action: str
    ask: Ask
    share_pct: float | None = None
    rank: int | None = None
    layer: int | None = None
    step: int | None = None  # Where it began.
    last_step: int | None = None  # Where it ended, if it is over. `watch` alerts on what is not.
    stage: str | None = None  # Where a rank hangs or failed.
    host: str | None = None
    changes: tuple[Change, ...] = ()  # Alternatives, best first. Only a run of our trainer has any.

    @property
    def options(self) -> list[str]:
        """Each change as it is typed on the command line."""
        return [" ".join(f"--set {setting}" for setting in change) for change in self.changes]


def valid_changes(config: Config, *changes: Mapping[str, object]) -> tuple[Change, ...]:
    """Those of the changes that alter the config, and leave one that the trainer accepts."""
    found = []
    for change in changes:
        settings = tuple(f"{key}={'true' if value is True else value}" for key, value in change.items())
        try:
            changed = override(config, settings)
        except InputError:
            continue
        if changed != config and (change.keys() != {"parallel.schedule"} or changed.schedule != config.schedule):
            found.append(settings)
    return tuple(dict.fromkeys(found))


def halve_and_double(config: Config, less: str, more: str) -> dict[str, object]:
    """The same ranks, with one axis of the mesh halved and another doubled. An odd size gives no valid config."""
    sizes = to_dict(config)["parallel"]
    change: dict[str, object] = {
        f"parallel.{less}": 0 if sizes[less] % 2 else sizes[less] // 2,
        f"parallel.{more}": sizes[more] * 2,
    }
    if more in ("dp", "ep") and less not in ("dp", "ep") and config.microbatches % 2:  # Twice as many share it.
        change["train.micro_batch"] = config.train.micro_batch // 2
    if "ep" in (less, more) and sizes["placement"]:
        change["parallel.placement"] = ""
    return change


def ms(value: float) -> str:
    return f"{value:,.1f} ms" if value >= 1 else f"{value:.2g} ms"
