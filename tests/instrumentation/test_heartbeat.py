"""The heartbeat of one process, read from its file."""

import itertools
import json
import signal
import socket
import sys

import pytest
import torch

from moescope.instrumentation import Recorder, RecordingError, heartbeat, schema
from tests.analysis.live.support import wait_for


@pytest.fixture(autouse=True)
def quick_ticks(monkeypatch):
    monkeypatch.setattr(heartbeat, "TICK_S", 0.02)
    monkeypatch.setattr(heartbeat, "cpu_wait_s", lambda thread: 0)  # Whatever this machine's load.


def beat(run):
    def read():
        try:
            return json.loads((run / "live/rank00000.json").read_text())
        except ValueError:  # It was being written.
            return None

    return wait_for(read)


def fresh_beat(run):
    count = beat(run)["count"]
    return wait_for(lambda: (now := beat(run))["count"] > count + 3 and now)


def test_it_says_where_the_rank_stands_in_a_step_that_is_not_sampled(tmp_path):
    recorder = Recorder(tmp_path, timing_every=0)
    with recorder, recorder.step(7), recorder.microbatch(2), recorder.stage("mlp", 5, "b"):
        position = fresh_beat(tmp_path)["position"]
    expected = {"step": 7, "in_step": True, "state": "in", "stage": "mlp", "microbatch": 2, "layer": 5, "phase": "b"}
    assert position == expected and beat(tmp_path)["ended"] == "finished"
    assert json.loads((tmp_path / "hosts.json").read_text())["hosts"] == [socket.gethostname()]


def test_a_compilation_or_evaluation_that_no_stage_marks_is_seen_in_the_stack(tmp_path):
    excuses = []

    def note():
        excuses.append(fresh_beat(tmp_path)["excuse"])

    def evaluate():
        note()

    def backend(graph, inputs):
        note()
        return graph

    with Recorder(tmp_path) as recorder:
        with recorder.step():
            note()
        note()
        with recorder.step(), recorder.stage("mlp"):
            torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
            evaluate()
            note()
    assert excuses == ["start-up", "between steps", "compilation", "evaluation", None]


def test_time_spent_waiting_for_a_core_is_not_standing_still(tmp_path, monkeypatch):
    starved_s = itertools.count(1)  # A second more at each tick, which is longer than a tick can count for.
    monkeypatch.setattr(heartbeat, "cpu_wait_s", lambda thread: next(starved_s))
    with Recorder(tmp_path) as recorder, recorder.step():
        starved = wait_for(lambda: (now := beat(tmp_path))["time"] > now["moved"] + 1 and now)
        assert starved["still_s"] == 0
        monkeypatch.setattr(heartbeat, "cpu_wait_s", lambda thread: 0)
        wait_for(lambda: beat(tmp_path)["still_s"] > 0.5)


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), "out_of_memory"),
        (RuntimeError("CUDA error: out of memory"), "out_of_memory"),
        (RuntimeError("Rank 3, found NaN in local forward loss calculation"), "non_finite"),
        (RuntimeError("[gloo/transport/tcp/pair.cc:553] Connection closed by peer [10.0.0.7]:1"), "echo"),
        (torch.distributed.DistBackendError("Watchdog caught collective operation timeout"), "timeout"),
        (RuntimeError("Application timeout caused pair closure"), "timeout"),
        (TimeoutError("DataLoader timed out after 60 seconds"), "error"),
        (ConnectionResetError("Connection reset by peer"), "error"),  # Of the data's server, not of a collective.
        (RuntimeError("DeepEP error: CPU recv timeout"), "timeout"),
        (RuntimeError("DeepEP error: timeout (dispatch CPU)"), "timeout"),
        (KeyError("info"), "error"),
    ],
)
def test_an_error_is_kept_with_its_kind_and_stage(tmp_path, error, kind):
    with pytest.raises(type(error)), Recorder(tmp_path) as recorder, recorder.step(), recorder.stage("data"):
        raise error
    failure = beat(tmp_path)["failure"]
    assert (failure["kind"], failure["position"]["stage"]) == (kind, "data") and "10.0.0.7" not in failure["message"]


def test_no_host_or_credential_is_kept_with_an_error_and_a_resume_sets_it_aside(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "node-17.cluster")
    password = "hunter" + "2"
    with pytest.raises(OSError), Recorder(tmp_path) as recorder, recorder.step():
        raise OSError(f"{socket.gethostname()} cannot open https://me:{password}@example.org/data")
    Recorder(tmp_path, resume_after=0).close()
    kept = "".join(file.read_text() for file in (tmp_path / "live-previous").glob("*.*"))
    assert "(host) cannot open https://example.org/data" in kept and "node-17" not in kept and password not in kept
    assert beat(tmp_path)["failure"] is None


@pytest.mark.parametrize(("code", "status"), [(0, "stopped"), (1, "failed"), ("no data", "failed"), (143, "stopped")])
def test_an_exit_with_an_error_status_is_a_failure(tmp_path, code, status):
    with pytest.raises(SystemExit), Recorder(tmp_path):
        sys.exit(code)
    assert schema.read_run(tmp_path)["status"] == status


@pytest.mark.parametrize(("error", "status"), [(KeyError, "failed"), (StopIteration, "finished")])
@pytest.mark.parametrize("closed", ["in a finally clause", "at exit"])
def test_a_recorder_without_a_with_block_knows_that_it_failed(tmp_path, error, status, closed):
    recorder = Recorder(tmp_path)
    with pytest.raises(error):
        try:
            with recorder.step():
                raise error
        finally:
            if closed == "in a finally clause":
                recorder.close()
    recorder.close_at_exit(None)
    assert schema.read_run(tmp_path)["status"] == status


def test_a_signal_handler_that_the_program_sets_later_outlives_the_recorder(tmp_path):
    received = []
    with Recorder(tmp_path):
        before = signal.signal(signal.SIGTERM, lambda *_: received.append(True))
    try:
        signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert received


def test_a_url_is_refused_without_its_password():
    with pytest.raises(RecordingError, match=r"^s3://\.\.\. is a URL"):
        Recorder("s3://me:secret@bucket/run")
