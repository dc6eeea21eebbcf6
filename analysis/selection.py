"""Which steps, ranks and layers a question is about."""

import math
import operator
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING

from moescope.planning.errors import InputError

if TYPE_CHECKING:
    import numpy as np

Spans = tuple[tuple[int, int], ...]  # Inclusive at both ends.


@dataclass(frozen=True, slots=True)
class Selection:
    """Each field is a number, text such as `3-9` or `1,4`, or None for all."""

    step: int | str | None = None
    rank: int | str | None = None
    layer: int | str | None = None

    def __post_init__(self) -> None:
        self.spans()

    def __bool__(self) -> bool:
        return bool(self.spans())

    def __str__(self) -> str:
        return " ".join(f"--{column} {getattr(self, column)}" for column in self.spans())

    @property
    def words(self) -> str:
        """As a sentence gives it: "step 3-9, rank 1"."""
        return ", ".join(f"{column} {getattr(self, column)}" for column in self.spans())

    def spans(self) -> dict[str, Spans]:
        stated = {"step": self.step, "rank": self.rank, "layer": self.layer}
        return {column: _parse(column, str(text)) for column, text in stated.items() if text is not None}

    def holds(self, column: str, number: int) -> bool:
        spans = self.spans().get(column)
        return spans is None or any(low <= number <= high for low, high in spans)

    def last(self, column: str) -> int | None:
        return max((high for _, high in self.spans().get(column, ())), default=None)

    def mask(self, column: str, numbers: "np.ndarray") -> "np.ndarray":
        """Which of these numbers it holds."""
        spans = self.spans().get(column, ((-math.inf, math.inf),))
        return reduce(operator.or_, ((low <= numbers) & (numbers <= high) for low, high in spans))

    def condition(self, columns: Collection[str] = ("step", "rank", "layer")) -> str:
        """This selection in SQL, for a table with these columns."""
        tests = [
            "(" + " OR ".join(f"{column} BETWEEN {low} AND {high}" for low, high in spans) + ")"
            for column, spans in self.spans().items()
            if column in columns
        ]
        return " AND ".join(tests) or "true"


def spans_text(numbers: Iterable[int], most: int | None = None) -> str:
    """Numbers as a selection takes them, such as `1,3-9`. Past `most` spans, the rest is left off."""
    spans: list[list[int]] = []
    for number in sorted(numbers):
        if spans and number == spans[-1][1] + 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    shown = [str(low) if low == high else f"{low}-{high}" for low, high in spans[:most]]
    return ",".join(shown if len(shown) == len(spans) else [*shown, "…"])


def ranks_text(ranks: Collection[int]) -> str:
    """As a sentence gives them: "rank 3", "ranks 0-2, 5"."""
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {spans_text(ranks, most=8).replace(',', ', ')}"


def named(noun: str, numbers: Collection[int]) -> str:
    """Numbers with their noun: "step 7", "ranks 1,3-9"."""
    return f"{noun}{'s' if len(numbers) > 1 else ''} {spans_text(numbers, most=6)}"


def _parse(column: str, text: str) -> Spans:
    spans = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,15})\s*(?:-\s*(\d{1,15})\s*)?", part, re.ASCII)
        if match is None or int(match[2] or match[1]) < int(match[1]):
            raise InputError(f"{column} {text!r} is not a selection. Write it as 7, 3-9 or 1,4.")
        spans.append((int(match[1]), int(match[2] or match[1])))
    return tuple(spans)


ALL = Selection()
