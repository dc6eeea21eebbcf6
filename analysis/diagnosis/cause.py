"""What a cause's module provides, and what it is given."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from moescope.analysis.costs.model import CostModel
from moescope.analysis.costs.pricing import Cost, Removal
from moescope.analysis.diagnosis.finding import Finding
from moescope.analysis.routing.collapse_filter import collapsed_layers
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.source import Source
from moescope.planning.errors import CannotAnswer


@dataclass
class Case:
    """What is being diagnosed, and what has been found so far."""

    source: Source
    where: Selection = ALL  # Of steps only.
    ep: int | None = None  # The size of an expert group, for routing that does not say.
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    replayed: set[str] = field(default_factory=set)  # The causes that a replay has looked for.

    @cached_property
    def collapsed(self) -> list[dict[str, Any]] | None:
        """Rows of `collapse`, the worst first, or None without loads. Their imbalance is the collapse's."""
        with suppress(CannotAnswer):
            return collapsed_layers(self.source, self.where, self.notes)
        return None

    @property
    def collapsed_layers(self) -> list[int]:
        return [row["layer"] for row in self.collapsed or ()]


@dataclass(frozen=True, slots=True, kw_only=True)
class Cause:
    name: str
    meaning: str
    needs: str  # What a source must hold to show it.
    # For a cause that a replay prices: the durations that it changes, or None if the step's record cannot show it.
    removes: Callable[[Case, CostModel], Removal | None] = lambda case, model: None
    describe: Callable[[Case, Cost], list[Finding]] | None = None
    # Findings that need no replay. It runs after the priced ones, and raises CannotAnswer if the source cannot show it.
    find: Callable[[Case], list[Finding]] | None = None
    is_urgent: bool = False  # Its findings come first, whatever they cost.
