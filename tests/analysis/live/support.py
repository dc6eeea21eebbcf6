"""Runs in a given state, written by hand from the documented format."""

import json
import os
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from moescope.instrumentation import schema


def wait_for(holds, timeout_s=180):
    deadline = time.monotonic() + timeout_s
    while not (result := holds()):
        if time.monotonic() > deadline:
            pytest.fail("waited in vain")
        time.sleep(0.3)
    return result


def make_run(run, ranks=2, status="running", **info):
    run.mkdir(parents=True, exist_ok=True)
    segments = [{"first_step": 1, "last_step": None, "mesh": {"pp": 1, "dp": ranks, "cp": 1, "ep": 1}}]
    devices = [{"rank": rank, "node": 0, "name": "cpu"} for rank in range(ranks)]
    schema.write_run(run, {"status": status, "device": "cpu", "devices": devices, "segments": segments} | info)
    return run


def write_beat(run, rank, age_s=0, stage="mlp", **fields):
    """The heartbeat of a rank on another machine."""
    now = time.time() - age_s
    beat = {
        "format": 1, "rank": rank, "time": now, "interval_s": 1, "moved": now, "stall_after_s": 15,
        "process": {"machine": "elsewhere", "pid": 1, "started": 1},
        "position": {"step": 9, "in_step": True, "state": "in", "stage": stage},
    }  # fmt: skip
    file = run / "live" / f"rank{rank:05d}.json"
    file.parent.mkdir(exist_ok=True)
    with schema.whole_file(file) as draft:
        draft.write_text(json.dumps(beat | fields))
        os.utime(draft, (now, now))


def write_rows(run, table, rows, rank=0):
    (run / table).mkdir(exist_ok=True)
    part = run / table / schema.part_name(rows[0]["step"], rank)
    pq.write_table(pa.Table.from_pylist(rows, schema.arrow_schema(table)), part)
