"""Training curves, and the schedule as it ran, against values worked by hand."""

import math

import pytest

from moescope.analysis.explore.extent import typical_steps
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.schedule import schedule
from moescope.analysis.training.curves import curves
from moescope.instrumentation import schema
from moescope.instrumentation.writer import write_part
from moescope.planning.errors import CannotAnswer
from tests.analysis.traces import GEMM, SEND_RECV, Process, write


def run(folder, **tables):
    mesh = {"pp": 2, "dp": 1, "cp": 1, "ep": 1}
    schema.write_run(folder, {"device": "cpu", "segments": [{"first_step": 1, "last_step": None, "mesh": mesh}]})
    for table, rows in tables.items():
        write_part(schema.from_columns(table, zip(*rows, strict=True)), folder / table / schema.part_name(1, 0))
    return Source(folder)


def metrics(losses):
    return [(step, loss, 0, 1, 0.1, 1, 100) for step, loss in enumerate(losses, 1)]


def test_pooled_steps_keep_their_spike(tmp_path):
    a, b = run(tmp_path / "a", metrics=metrics([4, 3, 20, 2, 1])), run(tmp_path / "b", metrics=metrics([5]))
    rows = curves([a, b], buckets=2).rows
    kept = [[row[key] for key in ("source", "step", "last_step", "loss", "min_loss", "max_loss")] for row in rows]
    assert kept == [[str(a.path), 1, 3, 9, 3, 20], [str(a.path), 4, 5, 1.5, 1, 2], [str(b.path), 1, 1, 5, 5, 5]]
    assert [row["loss"] for row in curves([a], Selection(step="2-4"), buckets=0).rows] == [3, 20, 2]
    assert curves([a], buckets=2).headline.startswith("The loss goes from 4 at step 1 to 1 at step 5;")


def test_a_loss_that_is_not_finite_is_said(tmp_path):
    assert "not finite at step 3" in curves([run(tmp_path, metrics=metrics([4, 3, math.nan, math.nan]))]).headline


def test_typical_steps_are_the_timed_ones_after_warm_up(tmp_path):
    timing = [(step, 0, 0, 0, "mlp", "f", 0, 1, 0) for step in (1, 2, 3, 5, 6)]
    source = run(tmp_path, metrics=metrics([1] * 7), timing=timing)
    assert typical_steps(source) == [3, 5, 6]


def passes(source):
    return [
        tuple(row[key] for key in ("rank", "chunk", "phase", "start_ms", "end_ms")) for row in schedule(source).rows
    ]


def test_a_schedule_has_a_row_for_each_pass_and_each_bubble(tmp_path):
    stages = [  # Layer, rank, stage, phase, start, end, blocked.
        (None, 0, "embed", "f", 0, 1, 0), (0, 0, "attention", "f", 1, 2, 0), (1, 0, "attention", "f", 2, 4, 0),
        (2, 1, "pipeline", "f", 0, 4, 3), (2, 1, "attention", "f", 4, 6, 0), (None, 1, "head", "f", 6, 7, 0),
        (2, 1, "mlp", "b", 7, 8, 0), (2, 1, "mlp", "w", 8, 9, 0), (2, 1, "attention", "b", 9, 10, 0),
        (1, 0, "attention", "b", 10, 12, 0), (1, 0, "attention", "w", 13, 14, 0),
    ]  # fmt: skip
    source = run(tmp_path, timing=[(1, 0, *row[:4], *(ms * 10**6 for ms in row[4:])) for row in stages])
    assert passes(source) == [
        (0, 0, "f", 0, 4), (0, None, "bubble", 4, 10), (0, 0, "b", 10, 12), (0, 0, "w", 13, 14),
        (1, None, "bubble", 1, 4), (1, 1, "f", 4, 7), (1, 1, "b", 7, 10),
    ]  # fmt: skip


def test_a_captures_schedule_is_read_from_its_kernels(tmp_path):
    process = Process(rank=0).range("microbatch=0 layer=0 stage=pipeline phase=f", 0, 10)
    process.range("microbatch=0 layer=0 stage=attention phase=f", 20, 30)
    process.kernel(SEND_RECV, 1000, 3000, launch=5).kernel(GEMM, 3000, 7000, launch=25)
    assert passes(Source(write(tmp_path / "a", "kineto", process))) == [(0, None, "bubble", 0, 2), (0, 0, "f", 2, 6)]
    with pytest.raises(CannotAnswer, match="microbatch and layer labels"):
        schedule(Source(write(tmp_path / "b", "kineto", Process().kernel(GEMM, 0, 1))))
