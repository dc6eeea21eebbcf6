"""The alerts of `watch` on runs that grow part by part, and its metrics in a real Prometheus."""

import json
import re
import shlex
import socket
import subprocess
import sys
import threading
import urllib.parse
import urllib.request
from contextlib import ExitStack

import numpy as np
import pytest
from typer.testing import CliRunner

from moescope.analysis.watch.prometheus import Exporter
from moescope.analysis.watch.watcher import Watcher
from moescope.cli.main import app
from moescope.planning.errors import InputError
from tests.analysis.live.support import make_run, wait_for, write_beat, write_rows
from tests.analysis.live.test_status import FAILED, IDLE, WAITS
from tests.support import moescope, program

EXPERTS = 8


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    """Otherwise whether a poll may run `diagnose` depends on how long its last run took."""
    monkeypatch.setattr("moescope.analysis.watch.watcher.BUSY_SHARE", float("inf"))


class Job:
    """Two ranks with noisy steps, whose run is polled after each stretch."""

    def __init__(self, run, capture=False):
        self.run = make_run(run, routing={"num_layers": 1, "num_experts": EXPERTS, "top_k": 1})
        self.watcher, self.step, self.noise = Watcher(run, capture), 0, np.random.default_rng(0)

    def train(self, steps, step_s=1.0, loss=3.0, batch=1, collapsed=False, slow=1.0, **beat):
        numbers, self.step = range(self.step + 1, self.step + steps + 1), self.step + steps
        metrics, load, timing = [], [], {0: [], 1: []}
        for step in numbers:
            seconds = step_s * slow * self.noise.lognormal(0, 0.04) * (1.2 if self.noise.random() < 0.03 else 1)
            figures = {
                "loss": loss * self.noise.normal(1, 0.005),
                "step_time_s": seconds,
                "tokens_per_s": batch / seconds,
            }
            metrics.append({"step": step} | figures)
            counts = [800] + [0] * (EXPERTS - 1) if collapsed else self.noise.multinomial(800, [1 / EXPERTS] * EXPERTS)
            load += [
                {"step": step, "layer": 0, "expert": e, "assignments": n, "tokens": 800} for e, n in enumerate(counts)
            ]
            start, end = step * 10**10, step * 10**10 + int(seconds * 1e9)
            for rank in (0, 1):
                computed = start + int(0.99e9 * seconds / (1 if rank else slow))
                stages = (("attention", 0, start, computed, 0), ("reduce_grads", None, computed, end, end - computed))
                names = ("stage", "layer", "start_ns", "end_ns", "blocked_ns")
                timing[rank] += [{"step": step, "rank": rank} | dict(zip(names, row, strict=True)) for row in stages]
        write_rows(self.run, "metrics", metrics)
        write_rows(self.run, "load", load)
        for rank in (0, 1):
            write_rows(self.run, "timing", timing[rank], rank)
            write_beat(self.run, rank, **(beat if rank else {}))
        self.poll = self.watcher.poll()
        return [(event["event"], event["cause"]) for event in self.poll.events]


def diagnosed_by(alert):
    """The evidence of each cause that an alert's own command finds."""
    done = CliRunner().invoke(app, [*shlex.split(alert["command"])[1:], "--format=json"])
    return {row["cause"]: row["evidence"] for row in json.loads(done.stdout)["rows"]}


def test_noise_and_a_growing_batch_raise_nothing(tmp_path):
    job = Job(tmp_path)
    assert [job.train(20, loss=3 - 0.1 * stretch) for stretch in range(10)] == [[]] * 10
    assert job.train(30, loss=2, step_s=2, batch=2) == []


FAULTS = {
    "slow_steps": {"step_s": 1.5},
    "loss_spike": {"loss": 6.0},
    "router_collapse": {"collapsed": True},
    "memory_pressure": {"device_memory": 0.95},
}


@pytest.mark.parametrize("cause", FAULTS)
def test_an_alert_comes_once_and_so_does_its_recovery(tmp_path, cause):
    job = Job(tmp_path)
    assert job.train(250) == []
    assert job.train(12, **FAULTS[cause]) == [("alert", cause)]
    assert job.poll.events[0]["step"] == 251 or cause == "memory_pressure"
    assert cause in diagnosed_by(job.poll.events[0])
    assert job.train(12, **FAULTS[cause]) == []
    assert job.train(30) == [("recovered", cause)]
    assert job.train(30) == [] and not (tmp_path / "trigger-profile").exists()


def test_a_spike_that_came_and_went_between_two_polls_is_told(tmp_path):
    job = Job(tmp_path)
    job.train(50)
    polling, job.watcher = job.watcher, Watcher(tmp_path)
    job.train(2, loss=6.0)
    job.watcher = polling
    assert job.train(100) == [("alert", "loss_spike")]


def test_a_slow_rank_is_named_with_its_host_and_one_capture_is_asked_for(tmp_path):
    job = Job(tmp_path, capture=True)
    (tmp_path / "hosts.json").write_text(json.dumps({"format": 1, "hosts": ["a", "b"]}))
    job.train(50)
    assert job.train(12, slow=1.6) == [("alert", "slow_steps"), ("alert", "slow_rank")]
    assert (job.poll.events[1]["rank"], job.poll.events[1]["host"]) == (1, "b")
    for event in job.poll.events:  # Slow steps that a slow rank explains are told in its row.
        assert event["evidence"].split(". ")[0] in diagnosed_by(event)["slow_rank"]
    (tmp_path / "trigger-profile").unlink()
    assert job.train(30) == [("recovered", "slow_steps"), ("recovered", "slow_rank")]
    assert job.train(20, step_s=2) == [("alert", "slow_steps")] and not (tmp_path / "trigger-profile").exists()


def test_stalls_alert_while_they_recur_and_a_single_one_does_not(tmp_path):
    job = Job(tmp_path)
    assert job.train(40) + job.train(1, step_s=9) + job.train(60) == []
    events = [event for _ in range(4) for event in job.train(1, step_s=9) + job.train(9)]
    assert events == [("alert", "slow_steps")]
    assert job.train(200) == [("recovered", "slow_steps")]


def test_a_poll_with_nothing_new_opens_no_table(tmp_path, monkeypatch):
    job = Job(tmp_path)
    job.train(30)
    monkeypatch.setattr("moescope.analysis.watch.watcher.Source", None)
    assert job.watcher.poll().metrics["step"] == 30


def test_an_error_with_shell_syntax_reaches_the_command_only_on_its_stdin(tmp_path):
    failure = {"kind": "error", "message": "$(touch ran); `touch ran` \x1b[2J", "time": 1, "position": {}}
    write_beat(make_run(tmp_path / "run", ranks=1), 0, ended="failed", failure=failure)
    command = 'echo "$#" > arguments; cat > alert; exit 3'
    done = moescope("watch", "run", "--once", "--format=text", "--on-alert", command, status=1, cwd=tmp_path)
    assert failure["message"] in json.loads((tmp_path / "alert").read_text())["evidence"]
    assert (tmp_path / "arguments").read_text() == "0\n" and not (tmp_path / "ran").exists()
    assert "ALERT crash" in done.stdout and "\x1b" not in done.stdout and "status 3" in done.stderr


def test_a_real_prometheus_scrapes_watch_and_fires_the_shipped_hang_rule(tmp_path):
    job, over, hung = Job(tmp_path / "run"), threading.Event(), threading.Event()
    job.train(5)
    (job.run / "hosts.json").write_text(json.dumps({"format": 1, "hosts": ["a", "b"]}))

    def beat():
        while not over.wait(0.3):
            for rank, standing in enumerate((WAITS, IDLE)):
                fields = standing | {"still_s": 20} if hung.is_set() else {}
                write_beat(job.run, rank, device_memory=0.5, host_memory=0.5, **fields)

    def start(*command, **pipes):
        process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        stack.callback(process.kill)
        return process

    def get(path, **query):
        url = f"http://127.0.0.1:{port}/api/v1/{path}?{urllib.parse.urlencode(query)}"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as reply:
            return json.load(reply)["data"]

    with ExitStack() as stack:
        stack.callback(over.set)
        threading.Thread(target=beat).start()
        moescope("monitoring", tmp_path)
        command = (sys.executable, "-m", "moescope.cli", "watch", job.run, "--port=0", "--interval=0.2")
        watch = start(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        target = re.search(r"127\.0\.0\.1:\d+", watch.stderr.readline())[0]
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": ["alert_rules.yml"],
            "scrape_configs": [{"job_name": "watch", "static_configs": [{"targets": [target]}]}],
        }
        (tmp_path / "prometheus.yml").write_text(json.dumps(config))
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        log = tmp_path / "prometheus.log"
        options = (f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data")
        server = start(
            program("prometheus"),
            *options,
            f"--web.listen-address=127.0.0.1:{port}",
            stderr=stack.enter_context(log.open("w")),
        )
        wait_for(lambda: "ready to receive web requests" in log.read_text() or server.poll() is not None)
        assert server.poll() is None, log.read_text()
        wait_for(lambda: get("query", query='moescope_status{status="running"} == 1')["result"])
        assert get("alerts")["alerts"] == []
        hung.set()
        (alert,) = wait_for(lambda: get("alerts")["alerts"])
        assert (alert["labels"]["alertname"], alert["state"]) == ("MoescopeHang", "firing")
        assert alert["annotations"]["summary"] == f"{job.run} hangs, waiting for rank 1 on b"
        assert json.loads(watch.stdout.readline())["rank"] == 1
        assert {rule["health"] for rule in get("rules")["groups"][0]["rules"]} == {"ok"}
        # Every panel of the Grafana dashboard has data. This job logs no gradient norm.
        for panel in json.loads((tmp_path / "grafana_dashboard.json").read_text())["panels"]:
            result = get("query", query=panel["targets"][0]["expr"].replace("$run", ".+"))["result"]
            assert bool(result) == (panel["title"] != "Gradient norm"), panel["title"]


def test_a_port_that_is_taken_is_refused_by_name(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="--port"):
        Exporter(tmp_path).serve(taken.getsockname()[1])


def test_a_crash_is_told_again_if_later_heartbeats_blame_another_rank(tmp_path):
    make_run(tmp_path)
    watcher = Watcher(tmp_path)
    write_beat(tmp_path, 0)
    write_beat(tmp_path, 1, ended="failed", failure=FAILED | {"time": 2})
    assert [event["rank"] for event in watcher.poll().events] == [1]
    write_beat(tmp_path, 0, ended="failed", failure=FAILED | {"time": 1})
    assert [(event["event"], event["rank"]) for event in watcher.poll().events] == [("alert", 0)]
    assert watcher.poll().events == []


def test_a_rank_that_gloo_aborted_is_not_blamed_before_its_peer_has_listed_its_collectives(tmp_path):
    """Rank 0 left out the collective of `reduce_norm`, and its next one was too large for rank 1."""
    make_run(tmp_path)
    watcher = Watcher(tmp_path)
    peer = {"stage": "reduce_grads", "sightings": [{"rank": 1, "process": "dead", "position": None}]}
    write_beat(tmp_path, 1, age_s=0.5, stage="reduce_norm")
    (tmp_path / "live/rank00001.signal.txt").write_text("Fatal Python error: Aborted\n")
    write_beat(tmp_path, 0, **peer)
    (event,) = watcher.poll().events
    assert (event["cause"], event["rank"]) == ("crash", None) and "too early" in event["evidence"]
    trail = ["step=9 stage=reduce_norm", "step=9 stage=reduce_grads"]
    issued = {"group": "0/gloo", "name": "all_reduce", "pending": True, "seq": 5, "place": trail[1]}
    write_beat(tmp_path, 0, trail=trail, collectives={"operations": [issued]}, **peer)
    assert [(event["rank"], event["stage"]) for event in watcher.poll().events] == [(0, "reduce_norm")]
