"""Traces as they really arrive give the clean file's answer with a note, or a clear refusal."""

import bz2
import gzip
import json
import lzma
import os
import random
import shutil
import sqlite3
import subprocess
import sys

import pyarrow as pa
import pytest

from moescope.analysis.sources.readers import kineto, kineto_repair
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.breakdown import breakdown
from moescope.analysis.timeline.diff import diff
from moescope.analysis.timeline.kernels import heavy_kernels
from moescope.analysis.timeline.ranges import range_times
from moescope.planning.errors import CannotAnswer, InputError
from tests.analysis.traces import ALL_REDUCE, GEMM, SECRET, Process, microseconds, nsight, write
from tests.support import moescope, program

KERNELS = [(GEMM, 40_000, 2), (ALL_REDUCE, 15_000, 1)]


def job(name="forward", **place):
    process = Process(**place).range(name, 0, 20).kernel(GEMM, 10, 40, launch=5)
    return process.kernel(ALL_REDUCE, 30, 45, launch=9, stream=9).kernel(GEMM, 100, 110, launch=90)


def ranking(source):
    report = heavy_kernels(source)
    return [(row["kernel_name"], round(row["total_time_ms"] * 1e6), row["instances"]) for row in report.rows], report


def assert_clean(path, note=None, span=True):
    source = Source(path)
    kernels, report = ranking(source)
    assert kernels == KERNELS and not source.capture.partial
    if span:
        report = breakdown(source)
        assert microseconds(report.rows[0], "span_ms", "busy_ms", "exposed_comm_ms") == (100, 45, 5)
    assert note is None or note in " ".join(report.notes)
    return source


def saved(tmp_path, content, name="trace.json"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return tmp_path / name


CLEAN = json.dumps(job().document(), indent=1)
BARE = json.dumps(job().events(), indent=1)


@pytest.mark.parametrize(
    ("raw", "name", "note"),
    [
        (b'say "hi" twice', 'say "hi" twice', "repaired 1 event"),
        (b'f("a", "b") {"c"}!', 'f("a", "b") {"c"}!', "repaired 1 event"),
        (rb"C:\Users\me\train.py(7): step", r"C:\Users\me\train.py(7): step", "repaired 1 event"),
        (rb"C:\temp\new.py", r"C:\temp\new.py", None),
        (b"ends in\\", "ends in\\", "repaired 1 event"),
        (b"a\tb\nc", "a\tb\nc", "repaired 1 event"),
        (b"caf\xe9", "café", "not UTF-8"),
    ],
)
def test_a_name_that_the_exporter_did_not_escape_is_read_as_written(tmp_path, raw, name, note):
    source = assert_clean(saved(tmp_path, CLEAN.encode().replace(b"forward", raw)), note, span=False)
    assert [(row["range_name"], row["kernels"]) for row in range_times(source).rows] == [(name, 2)]


@pytest.mark.parametrize(
    ("content", "note"),
    [
        (b"\xef\xbb\xbf" + CLEAN.encode(), "byte-order mark"),
        (CLEAN.replace("\n", "\r\n"), None),
        (CLEAN.encode("utf-16"), "UTF-16"),
        (CLEAN.encode("utf-16-be"), "UTF-16"),
        (BARE, None),
        (BARE.removesuffix("\n]") + ",\n", "left open"),
        (gzip.compress(CLEAN.encode()), None),
        (gzip.compress(CLEAN[:500].encode()) + gzip.compress(CLEAN[500:].encode()) + b"\0\0", None),
        (CLEAN.replace('"args": {}', '"args": [1]').replace('"pid": 100', '"pid": "100"'), None),
        (json.dumps({"traceEvents": job().events(), "deviceProperties": [{"id": 0}], "more": [[{}]]}), None),
        (gzip.compress(CLEAN.encode()) + b"left over", None),
        (lzma.compress(CLEAN.encode()), None),
        (bz2.compress(CLEAN.encode()), None),
        (pa.compress(CLEAN.encode("utf-16"), "zstd", asbytes=True), "UTF-16"),
    ],
    ids="bom crlf utf-16 utf-16-be bare open gzip gzip-members odd-types lists-after gzip-tail xz bz2 zstd".split(),  # noqa: SIM905
)
def test_any_wrapping_of_the_json_gives_the_same_answer(tmp_path, content, note):
    assert_clean(saved(tmp_path, content, "whatever.txt"), note, span=False)


@pytest.mark.parametrize("broken", [False, True])
def test_blocks_may_end_anywhere(tmp_path, monkeypatch, broken):
    monkeypatch.setattr(kineto, "_BLOCK_BYTES", 37)
    monkeypatch.setattr(kineto, "_BATCH_ROWS", 2)
    monkeypatch.setattr(kineto_repair, "_LOOK_AHEAD", 400)
    content = json.dumps(job("bloké").document(), ensure_ascii=False).replace("blok", '"' if broken else "")
    source = assert_clean(saved(tmp_path, gzip.compress(content.encode())), span=False)
    assert range_times(source).rows[0]["range_name"] == ('"é' if broken else "é")


def test_epoch_times_keep_their_nanoseconds(tmp_path):
    event = '{{"ph": "X", "cat": "kernel", "name": "k", "pid": 0, "tid": 7, "ts": 1712345678901234.{}, "dur": 0.002}}'
    trace = saved(tmp_path, f'{{"traceEvents": [{event.format("001")}, {event.format("998")}]}}')
    assert microseconds(breakdown(Source(trace)).rows[0], "span_ms", "busy_ms") == (0.999, 0.004)


@pytest.mark.parametrize("format", ["kineto", "nsight"])
def test_lost_timestamps_and_negative_durations_do_not_stretch_the_span(tmp_path, format):
    process = job().kernel(GEMM, -5_000_000, -4_999_990).kernel(GEMM, 900, 800).copy("HtoD", -5_000_000, 0)
    notes = " ".join(
        assert_clean(write(tmp_path, format, process), "1 of its kernels with a zero timestamp").capture.damage
    )
    assert "1 of its kernels with a negative duration" in notes


def test_a_trace_may_start_at_zero(tmp_path):
    assert_clean(write(tmp_path, "kineto", job(origin_us=-10)))


def test_a_copy_of_a_file_counts_once_and_a_rival_gets_the_next_rank(tmp_path):
    write(tmp_path, "kineto", job(rank=0))
    saved(tmp_path, gzip.compress((tmp_path / "trace0.json").read_bytes()), "trace0.json.gz")
    assert_clean(tmp_path, "holds the same capture")
    saved(tmp_path, json.dumps(job(rank=0, pid=200).document()), "trace1.json")
    report = breakdown(Source(tmp_path))
    assert [(row["rank"], *microseconds(row, "busy_ms")) for row in report.rows] == [(0, 45), (1, 45)]
    assert any("another file claims rank 0" in note for note in report.notes)


def test_captures_of_later_steps_of_one_rank_stay_that_rank(tmp_path):
    write(tmp_path, "kineto", job("step=1", rank=3), job("step=2", rank=3, origin_us=6_000_000))
    (row,) = breakdown(Source(tmp_path)).rows
    assert (row["rank"], *microseconds(row, "busy_ms")) == (3, 90)


def test_of_two_runs_in_one_folder_one_is_read_and_the_other_is_named(tmp_path):
    write(tmp_path, "kineto", job(rank=3), job(rank=3, origin_us=6_000_000).kernel(GEMM, 200, 205))
    last, first = breakdown(Source(tmp_path)), breakdown(Source(tmp_path, capture=1))
    assert [microseconds(report.rows[0], "busy_ms") for report in (first, last)] == [(45,), (50,)]
    assert "hold 2 captures" in last.notes[0]


@pytest.mark.parametrize(
    ("change", "note"),
    [
        ("DROP TABLE NVTX_EVENTS; DROP TABLE CUPTI_ACTIVITY_KIND_RUNTIME", "no launch record"),
        (
            "ALTER TABLE NVTX_EVENTS DROP textId; ALTER TABLE NVTX_EVENTS DROP jsonText; DROP TABLE TARGET_INFO_GPU;"
            "ALTER TABLE CUPTI_ACTIVITY_KIND_KERNEL DROP shortName; DROP TABLE TARGET_INFO_SESSION_START_TIME;"
            "ALTER TABLE CUPTI_ACTIVITY_KIND_KERNEL RENAME demangledName TO shortName",
            None,
        ),
        ("ALTER TABLE CUPTI_ACTIVITY_KIND_KERNEL ADD novelty; CREATE TABLE FUTURE (start)", None),
        ("UPDATE NVTX_EVENTS SET text = CAST(x'61e91f00ff' AS TEXT), end = NULL", "cuts off 1 open range"),
        (
            "CREATE TABLE CUPTI_ACTIVITY_KIND_GRAPH_TRACE AS SELECT start, end, deviceId, streamId, correlationId,"
            " globalPid, 4 AS graphId FROM CUPTI_ACTIVITY_KIND_KERNEL WHERE streamId = 7",
            "--cuda-graph-trace=node",
        ),
        ("UPDATE NVTX_EVENTS SET eventType = 34", None),
        ("CREATE TABLE OSRT_API AS SELECT 1 AS start, 2 AS end, NULL AS globalTid, 1 AS nameId", None),
        ("UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET rowid = rowid << 40", None),
        ("ALTER TABLE StringIds RENAME TO Old; CREATE TABLE StringIds AS SELECT * FROM Old", None),
    ],
    ids=["no-nvtx", "older", "newer", "odd-range", "graphs", "only-marks", "short-calls", "sparse", "unindexed"],
)
def test_other_nsight_schemas_give_the_same_answer(tmp_path, change, note):
    with sqlite3.connect(nsight(tmp_path / "profile.sqlite", job())) as db:
        db.executescript(change)
    assert_clean(tmp_path / "profile.sqlite", note)


def test_odd_paths_stray_files_and_a_read_only_folder_are_fine(tmp_path, monkeypatch):
    monkeypatch.setenv("MOESCOPE_CACHE", str(tmp_path / "it's [a] cache*"))
    folder = tmp_path / 'Zoë\'s "best" run [1] 100% ?#'
    for format in ("kineto", "nsight"):
        write(folder / format, format, job())
        saved(folder / format, '{"lr": 3}', "args.json")
        other_database(folder / format)
        before = {file: file.stat().st_mtime_ns for file in (folder / format).iterdir()}
        (folder / format).chmod(0o555)
        assert_clean(folder / format, "Left out 2 files")
        assert {file: file.stat().st_mtime_ns for file in (folder / format).iterdir()} == before


@pytest.mark.parametrize("pack", [bytes, lambda raw: gzip.compress(raw + b"x" * 9, compresslevel=0)[:-17]])
def test_a_capture_cut_short_gives_what_is_whole_and_passes_no_gate(tmp_path, pack):
    cut = Source(saved(tmp_path, pack(CLEAN[: CLEAN.rindex('"dur"')].encode())))
    kernels, report = ranking(cut)
    assert kernels == [(GEMM, 30_000, 1), KERNELS[1]] and "partial" in " ".join(report.notes)
    with pytest.raises(CannotAnswer, match="no gate passes"):
        diff(cut, cut, by="step", fail_above=50)


def corrupt_database(tmp_path):
    whole = nsight(tmp_path / "whole.sqlite", job()).read_bytes()
    return whole[: len(whole) // 2]


def other_database(tmp_path):
    sqlite3.connect(tmp_path / "other.db").execute("CREATE TABLE songs (title)")
    return (tmp_path / "other.db").read_bytes()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda _: b"", "empty"),
        (lambda _: b"<!DOCTYPE html><html>Sign in</html>", "web page"),
        (lambda _: gzip.compress(CLEAN.encode())[:40] + b"\xff" * 400, "gzip data is damaged"),
        (lambda _: lzma.compress(CLEAN.encode())[:40] + b"\xff" * 400, "xz data is damaged"),
        (corrupt_database, "damaged or cut short"),
        (other_database, "not an export of Nsight"),
        (lambda _: gzip.compress(b'{"traceEvents": [' + b"{}," * (30 << 20), 6), "expands more than"),
        (lambda _: b'{"traceEvents": [' + b"1," * (1 << 20), "not those of a profiler trace"),
        (lambda _: b'{"traceEvents": [{"name": "' + b"x" * (24 << 20), "longer than 16 MiB"),
        (lambda _: b'{"traceEvents": [{"args": ' + b"[" * 5000 + b"]" * 5000 + b'}, {"a": 1', "nests"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_file_and_the_cause(tmp_path, make, cause):
    with pytest.raises(InputError, match=f"bad.trace: .*{cause}"):
        heavy_kernels(Source(saved(tmp_path, make(tmp_path), "bad.trace")))


@pytest.mark.parametrize("format", ["gz", "zip", "tar", "gztar"])
def test_an_archive_is_refused_with_the_advice_to_unpack_it(tmp_path, format):
    export = write(tmp_path / "plain", "nsight", job())
    (folder := tmp_path / "packed").mkdir()
    if format == "gz":
        archive = saved(folder, gzip.compress(export.read_bytes()), "profile.sqlite.gz")
    else:
        archive = shutil.make_archive(folder / "profile", format, export.parent)
    for given in (archive, folder):
        with pytest.raises(InputError, match=r"profile\..*so unpack it first"):
            Source(given)


def test_a_real_report_is_read_through_nsys_and_one_it_cannot_read_is_explained(tmp_path, monkeypatch):
    monkeypatch.setenv("MOESCOPE_CACHE", str(tmp_path / "cache"))
    script = "import nvtx\nfor _ in range(3):\n with nvtx.annotate('work'): pass"
    command = [program("nsys"), "profile", "--trace=nvtx", "--sample=none", "--cpuctxsw=none", "-o", tmp_path / "real"]
    subprocess.run(
        [*command, sys.executable, "-c", script], check=True, capture_output=True, env=os.environ | {"T": SECRET}
    )
    report = shutil.move(tmp_path / "real.nsys-rep", tmp_path / "renamed.bin")
    assert [(row["range_name"], row["instances"]) for row in range_times(Source(report)).rows] == [("work", 3)]
    assert "--trace=cuda" in moescope("kernels", report, status=3).stderr
    cached = [file.read_bytes() for file in (tmp_path / "cache").rglob("*") if file.is_file()]
    assert cached and not any(SECRET.encode() in content for content in cached)

    newer = saved(tmp_path, b"NVIDIA Tegra Profiler Report 2099@9@9@9@abc.\n" + bytes(500), "newer.nsys-rep")
    with pytest.raises(InputError, match=r"newer.nsys-rep: .*newer Nsight Systems"):
        heavy_kernels(Source(newer))
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match="needs nsys"):
        heavy_kernels(Source(newer))


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 400), marks=pytest.mark.exhaustive)])
def test_damage_gives_an_answer_or_a_refusal_and_never_a_crash(tmp_path, seeds):
    database = nsight(tmp_path / "clean.sqlite", job()).read_bytes()
    scraps = [b'"', b"\\", b"{", b"}", b"]", b"-", b"1e400", b"9" * 19, b"null", b"\xff", b"\0", b"NaN", b"\\ud800"]
    answered = 0
    for seed in seeds:
        rng = random.Random(seed)
        raw = bytearray(database if seed % 3 == 0 else CLEAN.encode())
        for _ in range(rng.randint(1, 4)):
            at = rng.choice([index for index, byte in enumerate(raw) if byte > 32])
            if seed % 3:
                raw[at : at + rng.randint(0, 3)] = rng.choice(scraps)
            else:
                raw[at] = rng.randrange(256)
        try:
            rows = breakdown(Source(saved(tmp_path, bytes(raw), f"{seed}.trace"))).rows
        except (InputError, CannotAnswer) as refusal:
            assert f"{seed}.trace" in str(refusal)
        else:
            answered += 1
            assert rows and all(0 <= row["busy_ms"] <= row["span_ms"] for row in rows)
    assert answered > len(seeds) / 3
