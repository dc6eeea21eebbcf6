"""What there is to choose among: the steps, ranks and layers that a source holds, and the known devices."""

from typing import Literal

import pyarrow.compute as pc

from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.steps import step_times
from moescope.planning.devices import DEVICES

DEVICE_NAMES = tuple(DEVICES)  # Those whose peaks a roofline can take.


def held(source: Source, table: str, column: Literal["step", "rank", "layer"]) -> list[int]:
    """The column's values in order. There are none if the source lacks the table."""
    if source.definition(table) is None:
        return []
    return source.query(table, f"SELECT DISTINCT {column} FROM {table} WHERE {column} IS NOT NULL ORDER BY 1")[
        0
    ].to_pylist()


def timed_steps(source: Source) -> list[int]:
    """The steps that have a timeline: a run's sampled ones, or those that a capture marks."""
    return held(source, "timing", "step") or held(source, "steps", "step")


def typical_steps(source: Source, count: int) -> list[int]:
    """The latest steady steps that a run timed. None where there is a GPU's capture, which is the finer record."""
    if source.on_gpu or not (timed := held(source, "timing", "step")):
        return []
    slowed = set()
    if source.has("metrics"):
        times = step_times(source).table
        slowed = set(times.filter(~pc.field("steady"))["step"].to_pylist())
    return ([step for step in timed if step not in slowed] or timed)[-count:]
