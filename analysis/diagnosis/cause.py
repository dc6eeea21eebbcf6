"""What a cause's module provides, and what it is given."""

from collections.abc import Callable
from dataclasses import dataclass, field

from moescope.analysis.diagnosis.finding import Finding
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.source import Source


@dataclass(slots=True)
class Case:
    """What is being diagnosed, and what has been found so far."""

    source: Source
    where: Selection = ALL  # Of steps only.
    ep: int | None = None  # The size of an expert group, for routing that does not say.
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True, kw_only=True)
class Cause:
    name: str
    meaning: str
    needs: str  # What a source must hold to show it.
    # Findings that need no replay. It runs after the priced ones, and raises CannotAnswer if the source cannot show it.
    find: Callable[[Case], list[Finding]]
    is_urgent: bool = False  # Its findings come first, whatever they cost.
