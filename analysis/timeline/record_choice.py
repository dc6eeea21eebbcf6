"""Choose the GPU capture or the `timing` table for a question about time; device notes; mesh sizes by step."""

from moescope.analysis.selection import Selection
from moescope.analysis.sources.database import literal
from moescope.analysis.sources.source import Source
from moescope.analysis.step.sample import WARM_UP_STEPS as WARM_UP_STEPS
from moescope.analysis.step.sample import times_stages as times_stages
from moescope.instrumentation.labels import AXES

CAPTURE_HINT = (
    "capture the job on a GPU with `moescope profile --out RUN -- COMMAND` or `nsys profile --trace=cuda,nvtx`, "
    "or give the PyTorch profiler ProfilerActivity.CUDA"
)


def require_gpu(source: Source) -> None:
    if not source.on_gpu:
        instead = ". For this run, ask `stages` or `stragglers`, which need no GPU" if times_stages(source) else ""
        raise source.lacks("GPU kernels", CAPTURE_HINT + instead)


def uses_timing(source: Source, where: Selection) -> bool:
    """A capture on a GPU is the finer record. The `timing` table serves where there is none of the steps asked for."""
    if not times_stages(source):
        return False
    if not source.on_gpu:
        return True
    asked = "SELECT DISTINCT step FROM timing WHERE " + where.condition(["step"])
    uncaptured = f"{asked} EXCEPT SELECT step FROM steps"
    return where.step is not None and source.query(["timing", "steps"], uncaptured).num_rows > 0


def timing_note(source: Source) -> str:
    return f"Measured on {source.device}, from the run's `timing` table."


def device_note(source: Source) -> str:
    return f"Measured on {source.device}."


def mesh_by_step(source: Source) -> str:
    """A query with each segment's `first_step` and the sizes of its axes, which are null where they are not known."""
    rows = ([segment.first_step, *(segment.mesh.get(axis) for axis in AXES)] for segment in source.segments)
    values = ", ".join("(" + ", ".join(f"{literal(value)}::INTEGER" for value in row) + ")" for row in rows)
    return f"FROM (VALUES {values}) AS mesh(first_step, {', '.join(AXES)})"
