"""The changes that `whatif` takes, each written KEY=VALUE."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from moescope.analysis.sources.database import literal
from moescope.planning.errors import InputError

_KEYS = (
    "Use a setting such as parallel.pp, or fix=CAUSE, balance=perfect, faster.link, faster.host, faster.stage.NAME, "
    "faster.kernel.TEXT, faster.rank.N, assume.node_gpus or assume.network_gb_s."
)


@dataclass(slots=True)
class Changes:
    """Each number says how many times as fast a thing becomes."""

    settings: list[str] = field(default_factory=list)  # Overrides of the run's config.
    fixes: list[str] = field(default_factory=list)  # Causes to remove. `slow_rank.3` is one of the slow ranks.
    perfect_balance: bool = False
    link: float = 1.0
    host: float = 1.0
    stages: dict[str, float] = field(default_factory=dict)
    kernels: dict[str, float] = field(default_factory=dict)  # By a text that their names hold, in any case.
    ranks: dict[int, float] = field(default_factory=dict)
    assumed: dict[str, float] = field(default_factory=dict)

    def kernel_speed(self) -> str:
        """SQL for how many times as fast the kernel called `name` becomes."""
        return _first_of({name_contains(text): speed for text, speed in self.kernels.items()})

    def operator_speed(self) -> str:
        """The same for a row of `operators`, under all the changes."""
        stages = _first_of({f"stage = {literal(stage)}": speed for stage, speed in self.stages.items()})
        ranks = _first_of({f"rank = {rank}": speed for rank, speed in self.ranks.items()})
        return f"{self.kernel_speed()} * {stages} * {ranks}"


def name_contains(text: str) -> str:
    return f"contains(lower(name), lower({literal(text)}))"


def parse(words: Sequence[str]) -> Changes:
    changes = Changes()
    for word in words:
        # A kernel's name may hold an equals sign, and so may the path of a placement.
        split = word.rpartition if word.lstrip().startswith("faster.kernel.") else word.partition
        key, equals, value = (part.strip() for part in split("="))
        if not equals:
            raise InputError(f"--set {word} is not of the form KEY=VALUE. {_KEYS}")
        match key.split(".", 2):
            case ["balance"] if value.lower() == "perfect":
                changes.perfect_balance = True
            case ["fix"]:
                changes.fixes += [cause.strip() for cause in value.split(",")]
            case ["faster", "link"]:
                changes.link = _positive(word, value)
            case ["faster", "host"]:
                changes.host = _positive(word, value)
            case ["faster", "stage", stage] if stage:
                changes.stages[stage.lower()] = _positive(word, value)
            case ["faster", "kernel", text] if text:
                changes.kernels[text] = _positive(word, value)
            case ["faster", "rank", rank] if rank.isascii() and rank.isdigit() and len(rank) < 10:
                changes.ranks[int(rank)] = _positive(word, value)
            case ["assume", "node_gpus" | "network_gb_s" as name]:
                changes.assumed[name] = _positive(word, value)
            case ["faster" | "assume", *_] | [_]:
                raise InputError(f"--set {word} is not a change that whatif knows. {_KEYS}")
            case _:
                changes.settings.append(word)
    return changes


def _positive(word: str, value: str) -> float:
    try:
        number = float(value.lower().removesuffix("x"))
    except ValueError:
        number = math.nan
    if not 1e-3 <= number <= 1e9:
        raise InputError(f"--set {word} needs a number from 0.001 to 1e9. For a speed, 2 is twice as fast.")
    return number


def _first_of(speeds: dict[str, float]) -> str:
    cases = "".join(f"WHEN {condition} THEN {literal(speed)} " for condition, speed in speeds.items())
    return f"(CASE {cases}ELSE 1 END)" if speeds else "1"
