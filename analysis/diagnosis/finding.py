"""The Finding record, and helpers that build valid `--set` suggestions."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from moescope.analysis.selection import ALL, Selection
from moescope.planning.config import Config, override, to_dict
from moescope.planning.errors import InputError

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

    @property
    def value(self) -> float:
        assert self.figure
        return self.figure.value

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


def valid_changes(config: Config | None, *changes: Mapping[str, object]) -> tuple[Change, ...]:
    """Those of the changes that alter the config, and leave one that the trainer accepts."""
    if config is None:  # Another trainer has none of these settings.
        return ()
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


def larger_micro_batch(config: Config | None) -> dict[str, object]:
    return {"train.micro_batch": 2 * config.train.micro_batch} if config else {}


def halve_and_double(config: Config | None, less: str, more: str) -> dict[str, object]:
    """The same ranks, with one axis of the mesh halved and another doubled. An odd size gives no valid config."""
    if config is None:
        return {}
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
