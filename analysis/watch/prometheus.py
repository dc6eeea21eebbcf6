"""A watched job's state as Prometheus metrics, in a file or on a port of this machine."""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

from prometheus_client import CollectorRegistry, start_http_server, write_to_textfile
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from moescope.analysis.live.heartbeats import Life, fullest_memory
from moescope.analysis.live.status import Status
from moescope.analysis.watch.watcher import CAUSES, Poll
from moescope.planning.errors import InputError

SHIPPED = (Path(__file__).with_name("alert_rules.yml"), Path(__file__).with_name("grafana_dashboard.json"))
MAX_CULPRITS = 16  # Series for one cause. No other metric has a series for each rank.

_STEP_METRICS = {
    "step": ("step", "The last step that has ended."),
    "step_time_s": ("step_time_seconds", "How long that step took."),
    "tokens_per_s": ("tokens_per_second", "That step's throughput."),
    "loss": ("loss", "That step's cross-entropy."),
    "grad_norm": ("grad_norm", "That step's gradient norm, before clipping."),
}


class Exporter(Collector):
    """Serves the last poll, so a scrape reads no file."""

    def __init__(self, run: Path) -> None:
        self.poll: Poll | None = None
        self._run = str(run)
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def serve(self, port: int) -> int:
        """Returns the port, which the system chooses for 0."""
        try:
            server, _ = start_http_server(port, addr="127.0.0.1", registry=self._registry)
        except OSError as error:
            raise InputError(f"port {port} cannot be used: {error.strerror}. Name another with --port.") from None
        return server.server_port

    def write(self, file: Path) -> None:
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            write_to_textfile(str(file), self._registry)
        except OSError as error:
            raise InputError(f"{file} cannot be written: {error.strerror}. Name another with --prometheus.") from None

    def collect(self) -> Iterator[GaugeMetricFamily]:
        if (poll := self.poll) is None:
            return
        ranks = poll.run_status.ranks if poll.run_status else ()
        statuses = {(name,): name == poll.status for name in get_args(Status)}
        yield self._labelled("status", "1 for the run's status now.", ["status"], statuses)
        alerts = {cause: [alert for alert in poll.alerts if alert.cause == cause][:MAX_CULPRITS] for cause in CAUSES}
        firing = {(cause,): bool(alerts[cause]) for cause in CAUSES}
        yield self._labelled("alert", "1 while there is an alert of this cause.", ["cause"], firing)
        named = {(cause, alert.rank, alert.host, alert.stage): 1 for cause in CAUSES for alert in alerts[cause]}
        labels = ["cause", "rank", "host", "stage"]
        yield self._labelled("culprit", "1 for each rank that an alert names.", labels, named)
        lives = {(life,): sum(state.life == life for state in ranks) for life in get_args(Life)}
        yield self._labelled("ranks", "How many ranks are in this state.", ["state"], lives)
        spreads = {(layer,): spread for layer, spread in poll.spreads.items()}
        yield self._labelled("router_spread", "1 when a layer's experts share its load evenly.", ["layer"], spreads)
        for column, (name, meaning) in _STEP_METRICS.items():
            yield self._single(name, meaning, poll.metrics.get(column))
        still_s = poll.run_status.still_s if poll.run_status else None
        yield self._single("still_seconds", "How long it is since any rank moved.", still_s)
        device, host = fullest_memory([state.beat for state in ranks])
        yield self._single("device_memory_ratio", "The highest peak of any GPU's allocator, of its memory.", device)
        yield self._single("host_memory_ratio", "The fullest host's memory in use, of its limit.", host)
        yield self._single("last_poll_timestamp_seconds", "When the run was last read.", poll.time)

    def _single(self, name: str, meaning: str, value: float | None) -> GaugeMetricFamily:
        """What is not known has no sample."""
        return self._labelled(name, meaning, [], {} if value is None else {(): value})

    def _labelled(self, name: str, meaning: str, labels: list[str], values: Mapping[Any, float]) -> GaugeMetricFamily:
        family = GaugeMetricFamily(f"moescope_{name}", meaning, labels=["run", *labels])
        for key, value in values.items():
            family.add_metric([self._run, *("" if label is None else str(label) for label in key)], float(value))
        return family


def copy_shipped(folder: Path) -> list[Path]:
    """The alert rules and the Grafana dashboard. A file that the user may have edited is not replaced."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in SHIPPED:
        if (copy := folder / file.name).exists() and copy.read_bytes() != file.read_bytes():
            raise InputError(f"{copy} exists, and differs from this version's. Move it away, or name another folder.")
    return [Path(shutil.copyfile(file, folder / file.name)) for file in SHIPPED]
