"""A damaged run never gives a silent wrong number: a question answers from what is whole and says so, or refuses."""

import json
import shutil

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from moescope.analysis.explore.sql import run_sql
from moescope.analysis.questions import (
    CannotAnswer,
    InputError,
    Source,
    diagnose,
    expert_load,
    routing_cost,
    stage_times,
)
from moescope.analysis.routing.traffic import traffic
from moescope.analysis.sources import run_parts
from moescope.analysis.timeline.steps import summary
from moescope.instrumentation import schema
from moescope.instrumentation.writer import write_part
from tests import routing_files
from tests.support import ROOT, moescope

RELEASED = ROOT / "tests/fixtures/format-1/run"
QUESTIONS = (summary, stage_times, expert_load, traffic, routing_cost, diagnose)


@pytest.fixture
def run(tmp_path):
    """Two ranks in one expert-parallel group, four steps."""
    return shutil.copytree(RELEASED, tmp_path / "run")


def part(run, table, rank=0):
    return run / table / schema.part_name(1, rank)


def cut_after(file, step):
    write_part(pq.read_table(file).filter(pc.field("step") <= step), file)


def told(question, run):
    """All that the user is told beside the rows, whether or not there are any."""
    try:
        return " ".join(question(Source(run)).notes)
    except (CannotAnswer, InputError) as refusal:
        return str(refusal)


def steps_of(run, table):
    return [row["step"] for row in run_sql(Source(run), f"SELECT DISTINCT step FROM {table} ORDER BY 1").rows]


def test_a_whole_run_has_no_fault(run, shared):
    jobs = [job.parent for job in shared.glob("jobs/*/run.json")]
    assert jobs
    for whole in (run, *jobs):
        assert Source(whole).faults == []


@pytest.mark.parametrize("question", QUESTIONS)
def test_every_question_names_a_rank_whose_files_are_missing(run, question):
    for file in run.glob("*/*-rank00001.parquet"):
        file.unlink()
    assert "lacks rank 1" in told(question, run)
    if question in (traffic, routing_cost):
        with pytest.raises(CannotAnswer):
            question(Source(run))


def test_groups_that_are_whole_still_count_when_another_lost_a_rank(run):
    about = schema.read_run(run)
    about["segments"][0]["mesh"]["dp"] = 2
    schema.write_run(run, about)
    rows = pq.read_table(part(run, "dispatch"))
    for column, value in (("rank", 2), ("ep_group", 1)):
        rows = rows.set_column(rows.column_names.index(column), column, [np.full(len(rows), value, np.int32)])
    write_part(rows, part(run, "dispatch", 2))
    report = run_sql(Source(run), "SELECT DISTINCT rank FROM dispatch ORDER BY 1")
    assert report.rows == [{"rank": 0}, {"rank": 1}]
    assert any("lacks rank 3" in note and "1 whole" in note for note in report.notes)


@pytest.mark.parametrize("table", ["metrics", "load", "timing", "dispatch", "routing"])
def test_a_copy_of_a_part_doubles_nothing(run, table):
    count = f"SELECT count(*) FROM {table}"
    shutil.copy(part(run, table), part(run, table).with_name("step00000001-rank00000 (1).parquet"))
    report = run_sql(Source(run), count)
    assert report.rows == run_sql(Source(RELEASED), count).rows
    assert f"Left out {table}/step00000001-rank00000 (1).parquet" in report.notes[0]


def test_parts_from_before_and_after_a_resume_are_not_mixed(run):
    write_part(pq.read_table(part(run, "load")).filter(pc.field("step") >= 3), run / "load" / schema.part_name(3, 0))
    with pytest.raises(InputError, match=r"step00000003-rank00000\.parquet repeats steps of step00000001"):
        expert_load(Source(run))


@pytest.mark.parametrize("table", ["metrics", "load"])
def test_a_table_that_a_full_disk_cut_short_is_named(run, table):
    cut_after(part(run, table), 2)
    assert f"`{table}` lacks steps 3-4" in told(summary, run)
    assert f"`{table}` lacks steps 3-4" in Source(run).faults[0]


def test_steps_that_one_rank_lacks_are_left_out_and_in_a_live_run_that_is_no_fault(run):
    cut_after(part(run, "timing", 1), 3)
    assert steps_of(run, "timing") == [1, 2, 3]
    assert "`timing` lacks rank 1 in step 4" in told(stage_times, run)
    schema.write_run(run, schema.read_run(run) | {"status": "running"})
    assert steps_of(run, "timing") == [1, 2, 3] and Source(run).faults == []


@pytest.mark.parametrize("scanned", [True, False], ids=["small table", "large table"])
@pytest.mark.parametrize("place", [0.0, 0.3, 0.95])
def test_zeroed_pages_are_named_wherever_they_lie(run, place, scanned, monkeypatch):
    monkeypatch.setattr(run_parts, "SCAN_BYTES", 2**30 if scanned else 0)
    content = bytearray(part(run, "timing", 1).read_bytes())
    start = int(place * (len(content) - 1024))
    content[start : start + 1024] = bytes(1024)
    part(run, "timing", 1).write_bytes(content)
    assert "step00000001-rank00001.parquet" in told(stage_times, run)


@pytest.mark.parametrize("segment", [{"first_step": 1}, {"first_step": 1, "mesh": {"ep": "2"}}, 7])
def test_a_damaged_segment_is_refused_by_name(run, segment):
    (run / "run.json").write_text(json.dumps(schema.read_run(run) | {"segments": [segment]}))
    with pytest.raises(InputError, match=r"run\.json is damaged .*\.segments\[0\]"):
        Source(run)


def test_an_incomplete_run_fails_its_check(run):
    part(run, "dispatch", 1).unlink()
    assert "lacks rank 1" in moescope("check", "run", run, status=1).stdout


@pytest.mark.parametrize(("routed_until", "last_step"), [(4, 4), (0, 6)], ids=["killed", "dense"])
def test_a_stage_that_routed_earlier_is_missing_and_not_dense(tmp_path, routed_until, last_step):
    """Rank 0 was killed between its parts of `timing` and of `dispatch`, or else has only dense layers."""
    places = [(step, rank) for step in range(1, 7) for rank in (0, 1)]
    timing = [(step, 0, rank, rank, "mlp", "f", 0, 1) for step, rank in places]
    dispatch = [(step, 0, rank, rank, rank, 0, 2, 1) for step, rank in places if rank or step <= routed_until]
    segments = [{"first_step": 1, "last_step": None, "mesh": {"pp": 2}, "placement": None}]
    source = Source(routing_files.write_run(tmp_path, 4, 2, segments, timing=timing, dispatch=dispatch))
    assert source.query("dispatch", "SELECT max(step) FROM dispatch")[0].to_pylist() == [last_step]
    assert any("`dispatch` lacks rank 0 in steps 5-6" in fault for fault in source.faults) == bool(routed_until)
