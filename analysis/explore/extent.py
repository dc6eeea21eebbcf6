"""The choices that the dashboard offers: the steps, ranks and layers that a source holds, and the known devices."""

from typing import Literal

from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.step.step import Step, choose_record
from moescope.analysis.timeline.delay import READABLE_RANKS, delaying_ranks
from moescope.planning.config import presets
from moescope.planning.devices import DEVICES

DEVICE_NAMES = tuple(DEVICES)  # Those whose peaks a roofline can take.
PRESET_NAMES = tuple(name for name in presets() if not name.startswith("tiny-"))


def held(source: Source, table: str, column: Literal["step", "rank", "layer"]) -> list[int]:
    """The column's values in order. There are none if the source lacks the table."""
    if source.definition(table) is None:
        return []
    sql = f"SELECT DISTINCT {column} FROM {table} WHERE {column} IS NOT NULL ORDER BY 1"
    return source.query(table, sql)[column].to_pylist()


def timed_steps(source: Source) -> list[int]:
    """The steps that have a timeline: a run's sampled ones, or those that a capture marks."""
    return held(source, "timing", "step") or held(source, "steps", "step")


def shown_ranks(source: Source, where: Selection) -> list[int] | None:
    """The ranks to draw of a job that is too wide to draw whole, and otherwise None."""
    if choose_record(source, where) is None:
        return None
    ranks = source.ranks or len(held(source, "ranks", "rank"))
    return delaying_ranks(source, where) if ranks > READABLE_RANKS else None


def typical_steps(source: Source) -> list[int]:
    """The steps of a run that `diagnose` replays. None where there is a GPU's capture, which is the finer record."""
    return Step.of(source).steps if choose_record(source, ALL, finest=True) == "timing" else []
