"""The recorder in one process, read back with pyarrow alone."""

import errno
import gc
import gzip
import json
import threading
import time
from collections import Counter
from concurrent.futures import Future

import pyarrow.parquet as pq
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from moescope.analysis.routing import layout
from moescope.analysis.routing.load import expert_load
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.instrumentation import Recorder, RecordingError, capture, labels, schema, timing, writer
from moescope.instrumentation.clocks import CudaClock
from moescope.instrumentation.memory import holders_at_peak

SIZES = {"num_layers": 2, "num_experts": 4, "top_k": 2}
IDS = torch.tensor([[0, 1], [0, 2], [0, 1], [3, 0]])


def read(run, table, *columns):
    rows = [row for part in schema.parts(run, table) for row in pq.read_table(part).to_pylist()]
    return [tuple(row[name] for name in columns) if len(columns) > 1 else row[columns[0]] for row in rows]


def train(recorder, steps):
    for step in steps:
        with recorder.step(step):
            with recorder.stage("attention", 1, "f", 0):
                recorder.route(1, IDS, IDS / 8)
            recorder.metrics(loss=torch.tensor(1.0 * step))


def test_padding_empty_slots_evaluation_and_recomputation_are_not_counted(tmp_path):
    with Recorder(tmp_path, **SIZES) as recorder:

        def layer(hidden):
            ids = torch.tensor([[[0, 1], [2, -1]], [[-1, -1], [3, 3]]])
            mask, token_ids = torch.tensor([[1, 1], [1, 0]]), torch.tensor([[5, 6], [7, 8]])
            recorder.route(1, ids, ids / 4, mask=mask, token_ids=token_ids, samples=[10, 20], domains=["a", "b"])
            return hidden.sin().sin()

        layer(torch.ones(1))
        with recorder.step():
            checkpoint(layer, torch.ones(1, requires_grad=True), use_reentrant=False).backward()
    counted = [(1, 0, 1, 3), (1, 1, 1, 3), (1, 2, 1, 3), (1, 3, 0, 3)]
    for table in ("load", "dispatch"):
        assert read(tmp_path, table, "layer", "expert", "assignments", "tokens") == counted
    assert read(tmp_path, "routing", "sample", "position", "token_id", "domain", "expert_ids", "weights") == [
        (10, 0, 5, "a", [0, 1], [0, 0.25]),
        (10, 1, 6, "a", [2], [0.5]),
        (20, 0, 7, "b", [], []),
    ]
    assert expert_load(Source(schema.parts(tmp_path, "routing")[0])).rows == expert_load(Source(tmp_path)).rows


def test_a_step_asks_the_device_for_no_value(tmp_path):
    operators = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            # These are the operators whose result or its shape the host has to wait for.
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags), func
            operators.append(func)
            return func(*args, **(kwargs or {}))

    with Recorder(tmp_path, **SIZES) as recorder, Watch(), recorder.step():
        recorder.route(0, IDS, IDS / 8, mask=torch.ones(4))
        recorder.metrics(loss=torch.ones(1), extra=2)
    assert operators and read(tmp_path, "metrics", "loss", "extra", "aux_loss") == [(1, 2, None)]


@pytest.mark.parametrize("batch_shape", [None, (1, 4)])
def test_routing_is_kept_for_the_first_tokens_and_then_now_and_then(tmp_path, batch_shape):
    with Recorder(tmp_path, **SIZES, routing_tokens=6, routing_every=75, batch_shape=batch_shape) as recorder:
        train(recorder, range(1, 206))
    assert Counter(read(tmp_path, "routing", "step")) == {1: 4, 2: 2, 75: 4, 150: 4}
    assert set(read(tmp_path, "dispatch", "step")) == set(read(tmp_path, "timing", "step")) == {*range(1, 101), 200}
    assert read(tmp_path, "metrics", "loss") == list(range(1, 206))


@pytest.mark.parametrize("tokens", [4, 4000])
def test_a_rank_writes_at_most_three_times_what_it_keeps_and_each_step_can_be_read(tmp_path, monkeypatch, tokens):
    written, write_part = Counter(), writer.write_part

    def counted(rows, path):
        write_part(rows, path)
        written[path.parent.name] += path.stat().st_size

    monkeypatch.setattr(writer, "write_part", counted)
    generator = torch.Generator().manual_seed(0)
    with Recorder(tmp_path, **SIZES, routing_every=1) as recorder:
        for step in range(1, 25):
            with recorder.step(), recorder.stage("attention", 1, "f", 0):
                recorder.route(1, IDS.repeat(tokens // 4, 1), torch.rand(tokens, 2, generator=generator))
            assert recorder.flush()
            kept = {table: sum(part.stat().st_size for part in schema.parts(tmp_path, table)) for table in written}
            assert written.total() <= 3 * sum(kept.values()) and written["timing"] <= 3 * kept["timing"]
            assert sorted(set(read(tmp_path, "timing", "step"))) == list(range(1, step + 1))
    assert read(tmp_path, "metrics", "step") == list(range(1, 25))
    assert len(schema.parts(tmp_path, "timing")) <= 12  # Not a file for each step.
    assert tokens == 4 or len(schema.parts(tmp_path, "metrics")) <= 2


def test_trigger_files_record_tokens_and_capture_the_next_step(tmp_path):
    with Recorder(tmp_path, **SIZES, routing_tokens=0, timing_every=0) as recorder:
        train(recorder, [1])
        (tmp_path / "trigger-routing").touch()
        train(recorder, [2, 3])
        (tmp_path / "trigger-profile").touch()
        train(recorder, [4, 5])
    assert set(read(tmp_path, "routing", "step")) == {2} and set(read(tmp_path, "timing", "step")) == {2, 4}
    (trace,) = (tmp_path / "profiles").iterdir()
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    named = {labels.parse(event["name"]) for event in events if event.get("cat") == "user_annotation"}
    assert named >= {labels.Label(step=4), labels.Label(microbatch=0, layer=1, stage="attention", phase="f")}
    assert {label.step for label in named} == {4, None} and {label.rank for label in named} == {0, None}


@pytest.mark.parametrize(("starved_s", "warns"), [(0, False), (10**6, True)])
def test_a_cpu_capture_says_when_it_had_to_wait_for_a_core(tmp_path, monkeypatch, caplog, starved_s, warns):
    readings = iter([5, 5 + starved_s])
    monkeypatch.setattr(capture, "starved_s", lambda thread: next(readings))
    with Recorder(tmp_path, **SIZES, capture_step=1) as recorder:
        train(recorder, [1])
    assert ("this machine is busy" in caplog.text) == warns


def test_a_resume_supersedes_the_rows_after_its_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "PART_BYTES", 300)
    with Recorder(tmp_path, **SIZES) as recorder:
        train(recorder, range(1, 21))
    assert len(schema.parts(tmp_path, "load")) > 3
    with Recorder(tmp_path, **SIZES, resume_after=10, placement={1: [[3, 2, 1, 0]]}) as recorder:
        assert read(tmp_path, "metrics", "step") == list(range(1, 11))
        train(recorder, range(11, 15))
    assert Counter(read(tmp_path, "load", "step")) == dict.fromkeys(range(1, 15), 4)
    segments = [
        (segment["first_step"], segment["last_step"], segment["placement"])
        for segment in schema.read_run(tmp_path)["segments"]
    ]
    assert segments == [(1, 10, None), (11, None, {"1": [[3, 2, 1, 0]]})]
    monkeypatch.setattr(layout, "DIRECT_BYTES", 0)  # As in a long run, which is read from the sums beside its parts.
    assert schema.parts(tmp_path, "load_blocks")
    assert expert_load(Source(tmp_path), Selection(step="1-100"), "expert").rows[0]["assignments"] == 4 * 14
    Recorder(tmp_path, **SIZES, resume_after=0).close()
    assert not read(tmp_path, "load", "step") and len(schema.read_run(tmp_path)["segments"]) == 1


def test_what_comes_after_a_step_joins_its_metrics_and_not_its_time_or_load(tmp_path):
    def evaluate():
        with recorder.stage("eval"):
            next(now)
            recorder.route(1, IDS)
        return {"val_loss": 2.5}

    with Recorder(tmp_path, **SIZES, timing_every=0) as recorder:
        now = iter(range(0, 10**12, 10**9))
        recorder._timeline.clock.mark = lambda: next(now)
        train(recorder, [1])
        recorder.flush()
        with recorder.step(2, afterwards=evaluate):
            pass
    rows = Source(tmp_path).query("metrics", "SELECT step_time_s, val_loss FROM metrics ORDER BY step").to_pylist()
    assert rows == [{"step_time_s": 1, "val_loss": None}, {"step_time_s": 1, "val_loss": 2.5}]
    assert set(read(tmp_path, "load", "step")) == {1}


def test_a_run_is_neither_overwritten_nor_shared(tmp_path):
    with Recorder(tmp_path, **SIZES) as recorder:
        train(recorder, [1])
        recorder.flush()
        with pytest.raises(RecordingError, match="another job"):
            Recorder(tmp_path, **SIZES, resume_after=0)
    with pytest.raises(RecordingError, match="never overwritten"):
        Recorder(tmp_path, **SIZES)
    assert read(tmp_path, "metrics", "step") == [1]


def test_a_run_can_be_asked_while_it_grows(tmp_path):
    with Recorder(tmp_path, **SIZES) as recorder:
        train(recorder, [1])
        assert recorder.flush()
        earlier = Source(tmp_path)
        assert expert_load(earlier).rows[0]["tokens"] == 4
        train(recorder, [2])
        recorder.flush()
        assert [expert_load(source).rows[0]["tokens"] for source in (earlier, Source(tmp_path))] == [4, 8]


def test_a_full_disk_warns_once_stops_nothing_and_loses_nothing_if_space_is_freed(tmp_path, monkeypatch, caplog):
    def no_space(rows, file, **options):
        file.write(b"PAR1")
        raise OSError(errno.ENOSPC, "No space left on device")

    with Recorder(tmp_path, **SIZES) as recorder:
        train(recorder, [1])
        assert recorder.flush()
        with monkeypatch.context() as patch:
            patch.setattr(pq, "write_table", no_space)
            train(recorder, range(2, 40))
            assert not recorder.flush()
            assert not list(tmp_path.rglob("*.tmp")) and read(tmp_path, "metrics", "step") == [1]
    assert caplog.text.count("No space left") == 1
    assert read(tmp_path, "metrics", "step") == list(range(1, 40))


def test_a_disk_that_hangs_holds_a_bounded_queue_and_training_goes_on(tmp_path, monkeypatch, caplog):
    hangs, answers, write = threading.Event(), threading.Event(), writer.write_part

    def hanging_write(*arguments):
        hangs.set()
        answers.wait()
        write(*arguments)

    monkeypatch.setattr(writer, "DISK_TIMEOUT_S", 0.05)
    monkeypatch.setattr(writer, "write_part", hanging_write)
    with Recorder(tmp_path, **SIZES) as recorder:
        train(recorder, [1])
        assert hangs.wait(120)
        train(recorder, range(2, 60))
        answers.set()
        monkeypatch.undo()  # Closing may take longer than that.
    assert "does not answer" in caplog.text and len(read(tmp_path, "metrics", "step")) == writer.QUEUED_STEPS + 1


def test_a_step_that_fails_leaves_no_rows_and_the_run_says_so(tmp_path):
    with pytest.raises(ZeroDivisionError), Recorder(tmp_path, **SIZES) as recorder:
        train(recorder, [1])
        with recorder.step():
            recorder.route(1, IDS)
            raise ZeroDivisionError
    assert set(read(tmp_path, "load", "step")) == {1} and schema.read_run(tmp_path)["status"] == "failed"


def test_wrong_routing_is_refused_with_its_place(tmp_path):
    recorder = Recorder(tmp_path, **SIZES)
    with recorder.step():
        for arguments, options in (((2, IDS), {}), ((0, IDS / 2), {}), ((0, IDS), {"mask": torch.ones(3)})):
            with pytest.raises(RecordingError, match=f"layer {arguments[0]}"):
                recorder.route(*arguments, **options)
        recorder.route(1, IDS + 1)
    with pytest.raises(RecordingError, match=r"step 1, layer 1: 1 expert id\(s\) are past"):
        recorder.close()
    assert not schema.parts(tmp_path, "routing")


def test_no_environment_value_or_credential_reaches_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "planted-secret")
    config = {"wandb": {"api_key": "planted-secret"}, "data": ["s3://me:planted-secret@bucket/x?sig=planted-secret"]}
    with Recorder(tmp_path, **SIZES, info={"config": config | {"routing_tokens": 5}}, capture_step=1) as recorder:
        train(recorder, [1])
    kept = {"wandb": {"api_key": "(removed)"}, "data": ["s3://bucket/x"], "routing_tokens": 5}
    assert schema.read_run(tmp_path)["config"] == kept
    for file in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        assert "planted-secret" not in str(pq.read_table(file).to_pylist() if file.suffix == ".parquet" else content)


def test_timing_runs_from_issue_to_completion_and_only_waiting_is_blocked(tmp_path):
    with Recorder(tmp_path) as recorder:
        now = iter(range(0, 1000, 10))
        recorder._timeline.clock.mark = lambda: next(now)
        with recorder.step():
            with recorder.stage("dispatch", 0, "f") as sent:  # 10 to 20
                sent.until(Future())
            with recorder.stage("mlp", 0, "b"):  # 30 to 40
                pass
            with sent.waiting():  # 50 to 60
                pass
            hidden = recorder.stage("combine", 0, "f")  # 70 to 80, on a thread that compute does not wait for.
            helper = threading.Thread(target=lambda: hidden.__enter__().__exit__(None, None, None))
            helper.start()
            helper.join()
    rows = [row for row in read(tmp_path, "timing", "stage", "start_ns", "end_ns", "blocked_ns") if row[0] != "gc"]
    zero = rows[0][1] - 10
    assert [(stage, start - zero, end - zero, blocked) for stage, start, end, blocked in rows] == [
        ("dispatch", 10, 60, 20),
        ("mlp", 30, 40, 0),
        ("combine", 70, 80, 0),
    ]


def test_work_that_completes_early_ends_then_and_a_collection_is_a_stage(tmp_path, monkeypatch, request):
    monkeypatch.setattr(timing, "MIN_GC_PAUSE_NS", 0)
    gc.disable()  # So the one collection is the test's, however quick.
    request.addfinalizer(gc.enable)
    before = time.time_ns()
    with Recorder(tmp_path) as recorder, recorder.step():
        with recorder.stage("dispatch") as sent:
            sent.until(work := Future())
        work.set_result(None)
        with recorder.stage("mlp"):
            gc.collect()
        with sent.waiting():
            pass
    at = {stage: (start, end) for stage, start, end in read(tmp_path, "timing", "stage", "start_ns", "end_ns")}
    assert before < at["dispatch"][1] < at["mlp"][0] < at["gc"][0] < at["gc"][1] < at["mlp"][1] < time.time_ns()
    assert not [callback for callback in gc.callbacks if "StageTimeline" in repr(callback)]


def test_cuda_events_are_put_on_the_hosts_clock_by_the_reader_alone(monkeypatch):
    """A stand-in for CUDA, whose clock is 5 s ahead of the host's."""
    host, waits = [10**9], []

    class Event:
        def __init__(self, **options):
            pass

        def record(self, stream):
            self.at = host[0] + 5 * 10**9 + (0 if stream == "idle" else 3_000_000)  # Work runs 3 ms after its launch.

        def synchronize(self):
            waits.append(self)

        def elapsed_time(self, later):
            return (later.at - self.at) / 1e6

    stand_ins = {"Stream": lambda *a, **k: "idle", "current_stream": lambda device: "busy", "set_device": id}
    for name, value in (stand_ins | {"Event": Event}).items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(time, "monotonic_ns", lambda: host[0])
    clock = CudaClock(torch.device("cuda", 0))
    first = clock.mark()
    host[0] += 1_000_000
    last = clock.mark()
    assert not waits
    host[0] += 50_000_000
    assert list(map(clock.reader(last), (first, last))) == [10**9 + 3_000_000, 10**9 + 4_000_000]


def test_memory_follows_live_tensors_through_the_stages(tmp_path):
    with Recorder(tmp_path, memory_step=1) as recorder:
        frozen = torch.zeros(1 << 20)
        gc.freeze()
        with recorder.step():
            with recorder.stage("attention", 0, "f"):
                kept = torch.zeros(1000)
                view = kept[:10]
            with recorder.stage("mlp", 0, "f"):
                torch.zeros(5000)
                del kept
            with recorder.stage("mlp", 0, "b"):
                del view
        gc.unfreeze()
    rows = read(tmp_path, "memory", "stage", "allocated_bytes", "peak_bytes")
    base = rows[0][1]
    assert base >= frozen.nbytes
    assert [(stage, now - base, peak - base) for stage, now, peak in rows] == [
        *[("start", 0, 0), ("attention", 4000, 4000), ("mlp", 4000, 24000), ("mlp", 0, 4000), ("end", 0, 0)]
    ]
    held = {"before the step": base, "layer=0 stage=attention phase=f": 4000, "layer=0 stage=mlp phase=f": 20000}
    assert dict(read(tmp_path, "memory_holders", "holder", "bytes")) == held


def test_running_out_of_memory_is_recorded_in_any_step(tmp_path):
    with pytest.raises(RuntimeError), Recorder(tmp_path) as recorder, recorder.step(5):
        held = torch.zeros(1 << 20)
        torch.empty(1 << 60, dtype=torch.uint8)
    ((step, stage, allocated),) = read(tmp_path, "memory", "step", "stage", "allocated_bytes")
    assert (step, stage) == (5, "out_of_memory") and allocated >= held.nbytes


def test_the_allocators_history_is_undone_to_its_peak():
    def frames(line):
        return [{"filename": f"/x/{folder}/f.py", "line": line, "name": "f"} for folder in ("torch", "mine")]

    def event(action, address, size):
        return {"action": action, "addr": address, "size": size, "frames": frames(size)}

    blocks = [
        {"address": address, "requested_size": size, "state": "active_allocated", "frames": frames(size)}
        for address, size in ((1, 100), (2, 7))
    ]
    history = [event("alloc", 2, 50), event("free_requested", 2, 50), event("alloc", 2, 7)]
    snapshot = {"segments": [{"device": 0, "blocks": blocks}], "device_traces": [history]}
    assert holders_at_peak(snapshot, 0, False) == {"f.py:100 f": (1, 100), "f.py:50 f": (1, 50)}
    assert holders_at_peak(snapshot, 0, True) == {"f.py:100 f": (1, 100), "f.py:7 f": (1, 7)}
