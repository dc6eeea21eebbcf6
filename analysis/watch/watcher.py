"""Follow a run or a log, and say once when something goes wrong with its job, and once when that is over.

An alert is a finding of `diagnose`, made by the same function, and it carries the command that finds it again.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from moescope.analysis.diagnosis.diagnose import findings_of
from moescope.analysis.diagnosis.finding import Ask, Finding
from moescope.analysis.diagnosis.incidents import incidents
from moescope.analysis.live.heartbeats import fullest_memory, job_time, read_beats
from moescope.analysis.live.hosts import read_hosts
from moescope.analysis.live.status import RunStatus, status_at
from moescope.analysis.routing.health import health
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources import cache
from moescope.analysis.sources.source import Source
from moescope.instrumentation import schema
from moescope.instrumentation.liveness import Beat
from moescope.planning.errors import CannotAnswer, InputError

# Each cause that a run's tables show: the table whose growth has it judged again, and on how many of its last steps.
# None is all of the job's.
JUDGED = {
    "slow_steps": ("metrics", None),
    "slow_rank": ("timing", 16),
    "loss_spike": ("metrics", 20),
    "router_collapse": ("metrics", 200),
    "routing_mismatch": ("metrics", 200),
    "memory_pressure": ("metrics", None),
}
ENDINGS = ("hang", "crash")
CAUSES = (*ENDINGS, *JUDGED)
BUSY_SHARE = 0.1  # The most of the time to spend on judging. A wide job is judged less often.


@dataclass(frozen=True, slots=True)
class Poll:
    status: str
    reason: str
    run_status: RunStatus | None  # None for a log.
    alerts: Sequence[Finding]  # All that hold now.
    events: Sequence[dict[str, Any]]  # What has changed since the poll before, as JSON lines.
    metrics: dict[str, float]  # Of the last step.
    spreads: dict[int, float]  # By layer.
    notes: Sequence[str]
    time: float = field(default_factory=time.time)


class Watcher:
    def __init__(self, run: Path, capture: bool = False) -> None:
        """With `capture`, the first slowdown of each job is captured."""
        self.run, self._capture = run, capture
        self._newest_beat: tuple[float, float | None] | None = None  # Its time, and when it was seen to be new.
        self._reported: dict[str, list[Finding]] = {cause: [] for cause in CAUSES}
        self._found: dict[str, list[Finding]] = {cause: [] for cause in CAUSES}
        self._versions: dict[str, object] = {}  # Of each table, when it was last judged.
        self._judged_step: dict[str, int] = {}
        self._rest_until = 0.0
        self._captured_job: int | None = None
        self._source: Source | None = None
        self._metrics: dict[str, float] = {}
        self._spreads: dict[int, float] = {}
        self._notes: list[str] = []

    def poll(self) -> Poll:
        return self._poll_run() if schema.is_run(self.run) else self._poll_log()

    def _poll_run(self) -> Poll:
        beats = read_beats(self.run)
        status = status_at(self.run, beats, self._job_time(beats))
        found = incidents(status)
        if status.status in ("failed", "killed") and all(alert.cause == "hang" for alert in found):
            found.append(replace(found[0], cause="crash", evidence=f"The job has ended. {found[0].evidence}"))
        self._set_endings(found)
        # Putting a part in place changes its folder. Heartbeats tell of memory too.
        folders = {table: self.run / table for table in ("metrics", "timing")}
        versions: dict[str, object] = {name: path.stat().st_mtime_ns for name, path in folders.items() if path.exists()}
        memory = [round(share or 0, 2) for share in fullest_memory(beats)]
        self._judge(versions | {"metrics": (versions.get("metrics"), memory)})
        if self._capture and status.status == "running":
            self._ask_for_capture(len(status.run.segments))
        ahead = {name: float(value) for name, value in beats[0].metrics.items()} if beats else {}
        return self._result(status.status, status.reason, status, ahead or self._metrics)

    def _poll_log(self) -> Poll:
        self._judge({"metrics": cache.stamp(self.run)})
        if self._source is None or (log := self._source.log) is None:
            raise InputError(" ".join(self._notes) or f"{self.run} is no run folder, and no trainer's log.")
        self._set_endings([finding for cause in ENDINGS for finding in findings_of(cause, self._source)])
        reason = f"Its log ends at step {log.jobs[-1].last_step or 0}."
        return self._result(log.status or "unknown", reason, None, self._metrics)

    def _result(self, status: str, reason: str, run_status: RunStatus | None, metrics: dict[str, float]) -> Poll:
        alerts = [alert for of_cause in self._found.values() for alert in of_cause]
        return Poll(status, reason, run_status, alerts, self._events(status), metrics, self._spreads, self._notes)

    def _job_time(self, beats: Sequence[Beat]) -> float:
        """Once a beat has been seen to arrive, this machine's clock no longer matters."""
        newest = max((beat.time for beat in beats), default=0.0)
        if self._newest_beat is None or newest != self._newest_beat[0]:
            self._newest_beat = (newest, time.monotonic() if self._newest_beat else None)
        seen = self._newest_beat[1]
        return job_time(self.run, beats) if seen is None else newest + time.monotonic() - seen

    def _set_endings(self, found: list[Finding]) -> None:
        for cause in ENDINGS:
            now = [alert for alert in found if alert.cause == cause]
            if now or not found:  # A hang that ends in a crash has not recovered.
                self._found[cause] = now

    def _judge(self, versions: dict[str, object]) -> None:
        began = time.monotonic()
        grown = {table for table, version in versions.items() if version != self._versions.get(table)}
        if not grown or began < self._rest_until:
            return
        try:
            source = self._source = Source(self.run)
            self._notes = source.faults
            for cause, (table, steps) in JUDGED.items():
                if table in grown:
                    self._found[cause] = self._findings(source, cause, table, steps)
            self._read_last_step(source)
        except InputError as error:  # A damaged part must not keep a hang from being reported.
            self._notes = [str(error)]
        self._versions = versions
        self._rest_until = began + (time.monotonic() - began) / BUSY_SHARE

    def _findings(self, source: Source, cause: str, table: str, count: int | None) -> list[Finding]:
        """A resume may bring other machines and settings, so only the newest job's steps count."""
        where, first_step = ALL, source.segments[-1].first_step
        if source.has(table):
            one_rank = "AND rank = 0" if table == "timing" else ""
            sql = f"SELECT DISTINCT step FROM {table} WHERE step >= $first {one_rank} ORDER BY 1 DESC LIMIT $count"
            steps = source.query(table, sql, first=first_step, count=count or 1)["step"].to_pylist()
            if not steps or (table == "timing" and len(steps) < (count or 0) / 3):
                return []
            # What came and went between two polls is not to be missed.
            since = min(steps[-1], self._judged_step.get(cause, steps[0]) + 1) if count else first_step
            where, self._judged_step[cause] = Selection(step=f"{max(since, first_step)}-{steps[0]}"), steps[0]
        with suppress(CannotAnswer):
            hosts = read_hosts(self.run)
            lasting = [finding for finding in findings_of(cause, source, where) if finding.last_step is None]
            return [replace(finding, host=hosts.get(finding.rank), ask=Ask("diagnose", where)) for finding in lasting]
        return []

    def _read_last_step(self, source: Source) -> None:
        if not source.has("metrics"):
            return
        (row,) = source.query("metrics", "FROM metrics ORDER BY step DESC LIMIT 1").to_pylist()
        self._metrics = {name: float(value) for name, value in row.items() if value is not None}
        with suppress(CannotAnswer):
            rows = health(source, Selection(step=f"{max(row['step'] - 2, 0)}-{row['step']}"), buckets=1).rows
            self._spreads = {row["layer"]: row["spread"] for row in rows if row["spread"] is not None}

    def _ask_for_capture(self, job: int) -> None:
        if not (slow := self._found["slow_steps"]) or self._captured_job == job:
            return
        self._captured_job = job
        try:
            (self.run / schema.TRIGGER_PROFILE).touch()
            outcome = f"A step will be captured in {self.run / schema.PROFILES}."
        except OSError as error:
            outcome = f"No capture could be asked for: {error.strerror}."
        slow[0] = replace(slow[0], evidence=f"{slow[0].evidence} {outcome}")

    def _events(self, status: str) -> list[dict[str, Any]]:
        """One line for a cause, however many ranks share it."""
        events = []
        for cause, now in self._found.items():
            reported = self._reported[cause]
            blamed, blamed_before = ({alert.rank for alert in alerts} for alerts in (now, reported))
            another_rank = cause == "slow_rank" and blamed - blamed_before
            # The heartbeats that follow an ending may show which rank is at fault, or that the first was the victim.
            is_corrected = cause in ENDINGS and None not in blamed and blamed.isdisjoint(blamed_before)
            if now and (not reported or another_rank or is_corrected):
                events.append(self._event("alert", now, status))
                reported += now
            elif reported and not now:
                over = {"evidence": f"This is over: {reported[0].evidence}", "action": ""}
                events.append(self._event("recovered", reported, status) | over)
                reported.clear()
        return events

    def _event(self, event: str, alerts: Sequence[Finding], status: str) -> dict[str, Any]:
        names = ("cause", "rank", "host", "step", "layer", "stage", "evidence", "action")
        return {
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "run": str(self.run),
            "event": event,
            "status": status,
            **{name: getattr(alerts[0], name) for name in names},
            "command": Ask("diagnose", alerts[0].ask.where).command(self.run),
            "ranks": sorted({alert.rank for alert in alerts if alert.rank is not None}),
            "hosts": sorted({alert.host for alert in alerts if alert.host}),
        }
