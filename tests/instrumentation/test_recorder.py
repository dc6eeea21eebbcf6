"""The recorder in one process, read back with pyarrow alone."""

import errno
import gc
import gzip
import json
import struct
import threading
import time
from argparse import Namespace
from collections import Counter
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from moescope.analysis.explore.sql import run_sql
from moescope.analysis.routing.load import expert_load
from moescope.analysis.selection import Selection
from moescope.analysis.sources import layout
from moescope.analysis.sources.source import Source
from moescope.instrumentation import Recorder, RecordingError, capture, labels, schema, timing, writer
from moescope.instrumentation.background import thread as background
from moescope.instrumentation.clocks import CudaClock, HostClock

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


def test_padding_is_counted_apart_and_empty_slots_evaluation_and_recomputation_not_at_all(tmp_path):
    with Recorder(tmp_path, **SIZES, token_ids=True) as recorder:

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
        assert read(tmp_path, table, "padding", "padding_tokens") == [(0, 1), (0, 1), (0, 1), (2, 1)]
    assert read(tmp_path, "padding_routing", "sample", "position", "expert_ids") == [(20, 1, [3, 3])]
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


def test_a_part_grows_until_its_saves_have_cost_enough_and_each_step_can_be_read(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "REWRITE_BYTES", 20_000)
    with Recorder(tmp_path) as recorder:
        for step in range(1, 25):
            with recorder.step(), recorder.stage("attention", 1, "f", 0):
                pass
            assert recorder.flush()
            assert read(tmp_path, "metrics", "step") == list(range(1, step + 1))
    assert 2 <= len(schema.parts(tmp_path, "metrics")) <= 8  # Neither one that grows for ever, nor one for each step.


def test_a_long_wide_run_takes_fewer_samples_and_a_narrow_one_all():
    def samples(ranks):
        return [step for step in range(100, 500_001, 100) if step % schema.sample_interval(step, 100, ranks) == 0]

    assert len(samples(8)) == 5000 and samples(1024)[:60] == samples(8)[:60]
    assert len(samples(1024)) < 300 and samples(1024)[-1] > 480_000


def test_trigger_files_record_tokens_and_capture_the_next_step(tmp_path):
    with Recorder(tmp_path, **SIZES, routing_tokens=0, timing_every=0) as recorder:
        train(recorder, [1])
        (tmp_path / "trigger-routing").touch()
        recorder.flush()  # The background thread looks for it now and then, and at a flush.
        train(recorder, [2, 3])
        (tmp_path / "trigger-profile").touch()
        recorder.flush()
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
    monkeypatch.setattr(capture, "cpu_wait_s", lambda thread: next(readings))
    with Recorder(tmp_path, **SIZES, capture_step=1) as recorder:
        train(recorder, [1])
    assert ("this machine is busy" in caplog.text) == warns


def test_a_resume_sets_aside_the_rows_after_its_checkpoint(tmp_path, monkeypatch):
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
    for table in ("metrics", "load", "timing", "rank_steps"):  # Nothing was deleted.
        kept = run_sql(Source(tmp_path), f"SELECT DISTINCT job, step FROM superseded_{table} ORDER BY ALL").rows
        assert [tuple(row.values()) for row in kept] == [(1, n) for n in range(1, 21)] + [(2, n) for n in range(11, 15)]
    jobs = run_sql(Source(tmp_path), "SELECT job, first_step, last_step, started < ended FROM jobs").rows
    assert [tuple(row.values()) for row in jobs] == [(1, 1, 20, True), (2, 11, 14, True), (3, None, 0, True)]


def test_steps_add_up_to_the_wall_clock_and_their_parts_to_each_step(tmp_path, monkeypatch):
    now = [0]
    monkeypatch.setattr(HostClock, "mark", staticmethod(lambda: now[0]))

    def spend(seconds, stage=None, layer=None):
        with recorder.stage(stage, layer) if stage else nullcontext():
            now[0] += seconds * 10**9

    def evaluate():
        spend(16, "mlp", 1)
        recorder.route(1, IDS)
        return {"val_loss": 2.5}

    with Recorder(tmp_path, **SIZES, timing_every=0) as recorder:
        spend(1, "data")
        with recorder.step():
            spend(2, "mlp", 1)
            spend(4, "combine", 1)
            recorder.route(1, IDS)
        spend(8, "checkpoint")
        spend(64)
        with recorder.step(afterwards=evaluate):
            spend(32, "optimizer")
        spend(128, "checkpoint")
        spend(256)  # Shutting down.
    figures = ("wall_s", "step_time_s", "checkpoint_s", "eval_s", "val_loss")
    assert read(tmp_path, "metrics", *figures) == [(7, 7, 0, 0, None), (248, 96, 136, 16, 2.5)]
    parts = read(tmp_path, "rank_steps", *(f"{part}_s" for part in schema.STEP_PARTS))
    assert parts == [(1, 2, 4, 0, 0, 0, 0, 0), (0, 0, 0, 32, 136, 16, 0, 64)]
    assert set(read(tmp_path, "load", "step")) == {1}


def test_a_run_is_not_shared_with_a_living_job(tmp_path):
    with Recorder(tmp_path, **SIZES) as recorder:
        train(recorder, [1])
        recorder.flush()
        with pytest.raises(RecordingError, match="another job"):
            Recorder(tmp_path, **SIZES, resume_after=0)
    assert read(tmp_path, "metrics", "step") == [1]


def test_a_restart_continues_the_run_from_its_own_step_or_else_from_the_last(tmp_path):
    for steps in ([1, 2, 3], [3, 4], [None, None]):
        with Recorder(tmp_path, **SIZES) as recorder:
            for step in steps:
                with recorder.step(step):
                    recorder.metrics(loss=len(steps) + (step is None))
    assert read(tmp_path, "metrics", "step", "loss") == [(1, 3), (2, 3), (3, 2), (4, 2), (5, 3), (6, 3)]
    answer = run_sql(Source(tmp_path), "SELECT job, step FROM superseded_metrics")
    assert answer.rows == [{"job": 1, "step": 3}] and "counts on from 4" in answer.notes[0]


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
    def no_space(file, content):
        file.write_text("PAR1")
        raise OSError(errno.ENOSPC, "No space left on device")

    with Recorder(tmp_path, **SIZES) as recorder:
        train(recorder, [1])
        assert recorder.flush()
        with monkeypatch.context() as patch:
            patch.setattr(Path, "write_bytes", no_space)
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
        return write(*arguments)

    monkeypatch.setattr(background, "QUEUE_BYTES", 20_000)
    monkeypatch.setattr(writer, "write_part", hanging_write)
    with Recorder(tmp_path, **SIZES) as recorder:
        train(recorder, [1])
        assert hangs.wait(120)
        train(recorder, range(2, 60))
        answers.set()
    assert "does not answer" in caplog.text and 5 < len(read(tmp_path, "metrics", "step")) < 15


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
    with pytest.raises(RecordingError, match="step 1, layer 1: an expert id is past"):
        recorder.close()
    assert not schema.parts(tmp_path, "routing")


def test_no_secret_and_no_text_reaches_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "planted-secret")
    config = {"wandb": {"api_key": "planted-secret"}, "data": ["s3://me:planted-secret@bucket/x?sig=planted-secret"]}
    text = torch.arange(50_000, 50_016).view(2, 8)
    with Recorder(tmp_path, **SIZES, info={"config": config | {"routing_tokens": 5}}, capture_step=1) as recorder:
        with recorder.step():
            recorder.route(1, IDS.repeat(4, 1), token_ids=text)
        recorder.update(note="the key is planted-secret")
    kept = {"wandb": {"api_key": "(removed)"}, "data": ["s3://bucket/x"], "routing_tokens": 5}
    assert schema.read_run(tmp_path)["config"] == kept
    for file in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        assert "planted-secret" not in str(pq.read_table(file).to_pylist() if file.suffix == ".parquet" else content)
    digests = [int.from_bytes(blake2b(struct.pack("<8i", *ids), digest_size=5).digest()) for ids in text.tolist()]
    rows = read(tmp_path, "routing", "token_id", "digest", "prefix_digest")  # Seven tokens are too few for one.
    assert rows == [(None, digest, None) for digest in digests for _ in range(8)]


SECRET = "s3cr3t" + "value"


@dataclass
class Settings:
    hub_token: str = SECRET
    lr: float = 0.25


class Opaque:
    def __repr__(self):
        return f"Opaque(lr=0.25, wandbApiKey='{SECRET}')"


@pytest.mark.parametrize(
    "value",
    [
        Namespace(hub_token=SECRET, lr=0.25),
        Settings(),
        [Settings()],
        Opaque(),
        ["train.py", "--comet-api-key", SECRET, "--lr", "0.25"],
        ["train.py", f"--hf_token={SECRET}", "lr=0.25", f"logger.password={SECRET}"],
        f"WANDB_API_KEY={SECRET} python train.py --access-token '{SECRET}' --lr 0.25",
        {"comet-api-key": SECRET, "neptune": {"apiToken": SECRET}, "lr": 0.25},
        {"headers": [("Authorization", f"Bearer {SECRET}")], "lr": 0.25},
        json.dumps({"aws_secret_access_key": SECRET, "lr": 0.25}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_secret_in_info_of_any_shape_is_removed_and_the_rest_kept(tmp_path, value):
    plain = {"text_key": "text", "eos_token": "</s>", "max_tokens": 7, "tokenizer": "gpt2", "use_auth": True}
    for name, info in {"within": {"args": value} | plain, "whole": value}.items():
        Recorder(tmp_path / name, info=info).close()
        stored = (tmp_path / name / "run.json").read_text()
        assert SECRET not in stored and "0.25" in stored
    assert plain.items() <= schema.read_run(tmp_path / "within").items()


def test_timing_runs_from_issue_to_completion_and_only_waiting_is_blocked(tmp_path):
    with Recorder(tmp_path) as recorder:
        now = [time.monotonic_ns()]
        recorder.timeline.clock.mark = lambda: now[0]

        def spend(context):
            now[0] += 10
            with context as entered:
                now[0] += 10
            return entered

        with recorder.step():
            (sent := spend(recorder.stage("dispatch", 0, "f"))).until(Future())  # 10 to 20
            spend(recorder.stage("mlp", 0, "b"))  # 30 to 40
            spend(sent.waiting())  # 50 to 60
            # 70 to 80, on a thread that compute does not wait for.
            helper = threading.Thread(target=spend, args=[recorder.stage("combine", 0, "f")])
            helper.start()
            helper.join()
    rows = [row for row in read(tmp_path, "timing", "stage", "start_ns", "end_ns", "blocked_ns") if row[0] != "gc"]
    zero = rows[0][1] - 10
    assert [(stage, start - zero, end - zero, blocked) for stage, start, end, blocked in rows] == [
        ("dispatch", 10, 60, 20),
        ("mlp", 30, 40, 0),
        ("combine", 70, 80, 0),
    ]
    assert read(tmp_path, "rank_steps", "comm_s", "compute_s") == [pytest.approx((20e-9, 10e-9))]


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
    assert not [callback for callback in gc.callbacks if "Timeline" in repr(callback)]


def test_cuda_events_are_put_on_the_hosts_clock_by_the_one_that_found_the_device_idle(monkeypatch):
    """A stand-in for CUDA, whose clock is 5 s ahead of the host's."""
    host, lags = [10**9], iter([3_000_000, 0, 7_000_000, 9_000_000])

    class Event:
        def __init__(self, **options):
            pass

        def record(self, stream):
            self.at = host[0] + 5 * 10**9 + next(lags)

        def elapsed_time(self, later):
            return (later.at - self.at) / 1e6

    stand_ins = {"current_stream": lambda device: "busy", "is_current_stream_capturing": bool, "Event": Event}
    for name, value in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(time, "monotonic_ns", lambda: host[0])
    clock, marks = CudaClock(torch.device("cuda", 0)), []
    for _ in range(4):
        marks.append(clock.mark())
        host[0] += 10_000_000
    assert [clock_ns - 10**9 for clock_ns in map(clock.reader(marks[:3]), marks[:3])] == [3e6, 10e6, 27e6]
    assert clock.reader(marks[3:])(marks[3]) - 10**9 == pytest.approx(39e6, abs=1000)  # It was never idle since.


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
