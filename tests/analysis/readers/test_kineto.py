"""Profiler JSON gives the same rows wherever it is cut into pieces, and whichever process converts it."""

import json
import os
from decimal import Decimal
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moescope.analysis.explore.sql import run_sql
from moescope.analysis.sources import workers
from moescope.analysis.sources.readers import kineto, kineto_repair, trace
from moescope.analysis.sources.source import Source
from moescope.planning.errors import InputError
from tests.analysis.traces import GEMM, Process, write


def rows(path, sql):
    return [tuple(row.values()) for row in run_sql(Source(path), sql).rows]


def saved(folder, text):
    (folder / "trace.json").write_text(text)
    return folder / "trace.json"


@pytest.mark.parametrize("block_bytes", [41, 300, 1 << 17])
@pytest.mark.parametrize(
    ("stated", "liberty"),
    [("7", "7"), ("7", "inf"), ("7", "-nan"), ("7", "NaN"), ("7", "Infinity"), ("7", "[7,]"), ("7}", "7, }")],
)
def test_what_looks_like_a_gap_or_is_nearly_json_needs_no_repair(tmp_path, monkeypatch, block_bytes, stated, liberty):
    monkeypatch.setenv("MOESCOPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(kineto, "_BLOCK_BYTES", block_bytes)
    monkeypatch.setattr(kineto_repair, "read", lambda *_: pytest.fail("it was repaired"))
    names = [f'k{index}: inf, }}, {{"ph": nan,]' for index in range(9)]
    process = Process()
    for index, name in enumerate(names):
        process.kernel(name, 10 * index, 10 * index + index, nested=[{"a": 1}, {"ph": "X"}], occupancy=7)
    text = json.dumps(process.document() | {"after": [{"a": 1}, {"b": 2}]})
    trace = saved(tmp_path, text.replace(f'"occupancy": {stated}', f'"occupancy": {liberty}'))
    assert rows(trace, "FROM kernel_times") == [(name, 1000 * index) for index, name in enumerate(names)]


@given(st.lists(st.tuples(st.sampled_from([10**9, 7 * 10**15, 17 * 10**17]), st.integers(0, 10**12)), min_size=1))
def test_times_keep_every_nanosecond(tmp_path_factory, parts):
    times = [base + offset for base, offset in parts]
    event = '{{"ph": "X", "cat": "kernel", "name": "k", "pid": 0, "tid": 7, "ts": {}, "dur": 0.002}}'
    trace = saved(tmp_path_factory.mktemp("times"), f"[{','.join(event.format(Decimal(ns) / 1000) for ns in times)}]")
    assert rows(trace, "SELECT start_ns, end_ns FROM kernels") == [(ns, ns + 2) for ns in times]


@pytest.mark.parametrize("odd", [{}, {"ph": "?"}, {"ph": "X", "cat": ["kernel"], "name": True}, None])
def test_numbers_may_be_text_and_unknown_events_are_passed_over(tmp_path, odd):
    args = {"device": "3", "stream": "7.0", "correlation": "12", "bytes": 2.0e3, "Group size": [2]}
    event = {
        "ph": "X",
        "cat": "Kernel",
        "name": 5,
        "pid": "0",
        "tid": "stream 9",
        "ts": "20.5",
        "dur": "1",
        "args": args,
    }
    bare = event | {"ts": 30, "args": None}
    trace = saved(tmp_path, json.dumps({"traceEvents": [event, odd, bare]}))
    found = rows(trace, "SELECT name, device, stream, correlation, bytes, group_size, start_ns, end_ns FROM kernels")
    assert found == [("5", 3, 7, 12, 2000, None, 20_500, 21_500), ("5", 0, 9, None, None, None, 30_000, 31_000)]


def test_a_kernel_belongs_to_the_process_that_last_used_its_correlation_id(tmp_path):
    first = Process(100, device=0).kernel("a", 10, 20, launch=5).kernel("c", 50, 60, launch=45)
    second = Process(200, device=1).kernel("b", 30, 40, launch=25).range("idle", 0, 1).range("idle", 1, 2)
    second.activity.append(("kernel", "lost", 70, 80, 7, 99, {}))
    trace = saved(tmp_path, json.dumps(first.events() + second.events()))
    found = rows(trace, "SELECT name, process FROM kernels ORDER BY name")
    assert found == [("a", 100), ("b", 200), ("c", 100), ("lost", 200)]  # With no launch, it is the busiest one's.


@pytest.fixture
def ranks(tmp_path, monkeypatch):
    """Three files, each worth a worker."""
    monkeypatch.setenv("MOESCOPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(workers, "WORTH_A_WORKER_BYTES", 1)
    monkeypatch.setattr(workers, "CORES", 3)
    processes = [Process(rank=rank).kernel(GEMM, 10, 20 + rank, launch=5) for rank in range(3)]
    return write(tmp_path / "-it's [a] folder", "kineto", *processes)


def test_workers_share_the_files_and_import_nothing_from_the_working_folder(ranks, tmp_path, monkeypatch):
    for module in ("loky", "signal", "multiprocessing"):
        (tmp_path / f"{module}.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    monkeypatch.chdir(tmp_path)
    converted_here, convert = [], kineto.convert
    monkeypatch.setattr(kineto, "convert", lambda file, tables: converted_here.append(file) or convert(file, tables))
    found = rows(ranks, "SELECT rank, end_ns - start_ns FROM kernels ORDER BY rank")
    assert found == [(0, 10_000), (1, 11_000), (2, 12_000)]
    assert len(converted_here) == 1 and not (tmp_path / "imported").exists()
    monkeypatch.setattr("loky.ProcessPoolExecutor", lambda *_, **__: pytest.fail("converted files got a worker"))
    assert rows(ranks, "SELECT count(*) FROM kernels") == [(3,)]


def convert_or_die(survivor, file, kind):
    return trace.convert(file, kind) if os.getpid() == survivor else os._exit(9)


def test_what_a_worker_that_died_leaves_is_done_here(ranks, monkeypatch):
    monkeypatch.setattr(workers, "convert", partial(convert_or_die, os.getpid()))
    assert rows(ranks, "SELECT count(*) FROM kernels") == [(3,)]


def test_a_file_that_a_worker_cannot_read_is_named(ranks):
    (ranks / "trace0.json").write_text((ranks / "trace0.json").read_text() + " " * 20_000)  # The largest stays here.
    (ranks / "trace1.json").write_text('{"traceEvents": [{"args": ' + "[" * 5000 + "]" * 5000 + '}, {"a": 1')
    with pytest.raises(InputError, match=r"trace1.json: .*nests"):
        rows(ranks, "FROM kernels")


def test_a_group_may_have_a_description_and_nothing_else(tmp_path):
    process = Process().kernel("ncclDevKernel_SendRecv", 0, 10, **{"Process Group Description": "mesh_ep"})
    assert rows(write(tmp_path, "kineto", process), "SELECT axis, communicator FROM kernels") == [("ep", None)]
