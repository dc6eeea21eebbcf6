"""Follow a job, and say once when something goes wrong with it, and once when that is over.

A poll reads the heartbeats and the parts that are new. Only when those show a sign of trouble does it run `diagnose`,
on the steps in question, so an alert and `diagnose` never disagree.
"""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from moescope.analysis.live import anomalies
from moescope.analysis.live.heartbeats import job_time, read_beats
from moescope.analysis.live.hosts import rank_on_host, read_hosts
from moescope.analysis.live.incidents import incidents
from moescope.analysis.live.status import RunStatus, status_at
from moescope.analysis.live.tail import Tail
from moescope.instrumentation import schema
from moescope.instrumentation.liveness import Beat
from moescope.planning.errors import CannotAnswer, InputError

CAUSES = ("hang", "crash", "slow_step", "slow_rank", "loss_spike", "router_collapse", "memory_pressure")

METRICS_STEPS, LOAD_STEPS, DIAGNOSED_STEPS = 1000, 3, 200  # How far back each is looked at.
WARM_UP_STEPS = 2
DEVICE_FULL, HOST_FULL, MEMORY_FREED = 0.92, 0.95, 0.02
DIAGNOSIS_SHARE = 0.1  # The most of the time to spend on a sign that `diagnose` keeps finding harmless.


@dataclass(frozen=True, slots=True, kw_only=True)
class Alert:
    """One cause at one rank, or at none."""

    cause: str
    rank: int | None = None
    host: str | None = None
    step: int | None = None
    layer: int | None = None
    stage: str | None = None
    evidence: str
    action: str


@dataclass(frozen=True, slots=True)
class Poll:
    status: RunStatus
    alerts: Sequence[Alert]  # All that hold now.
    events: Sequence[dict[str, Any]]  # What has changed since the poll before, as JSON lines.
    metrics: dict[str, float]  # Of the last step.
    spreads: dict[int, float]  # By layer.
    notes: Sequence[str]
    time: float = field(default_factory=time.time)


class Watcher:
    def __init__(self, run: Path, capture: bool = False) -> None:
        """With `capture`, the first slowdown of each job is captured."""
        self.run, self._capture = run, capture
        self._metrics = Tail(run, "metrics", METRICS_STEPS)
        self._load = Tail(run, "load", LOAD_STEPS)
        self._newest_beat: tuple[float, float | None] | None = None  # Its time, and when it was seen to be new.
        self._reported: dict[str, Sequence[Alert]] = {}
        self._job: object = None
        self._reset()

    def _reset(self) -> None:
        """A resume may bring other machines and settings, and trains steps again."""
        self._found: dict[str, list[Alert]] = {}
        self._examined: dict[str, object] = {}  # For each cause, the state of the data when it was last judged.
        self._next_diagnosis: dict[str, float] = {}
        self._shift: anomalies.StepTimeShift | None = None
        self._rise: anomalies.LossRise | None = None
        self._problem: str | None = None
        self._loss_step: int | None = None
        self._captured = False
        self._spreads: dict[int, float] = {}

    def poll(self) -> Poll:
        beats = read_beats(self.run)
        status = status_at(self.run, beats, self._job_time(beats))
        job = (len(status.run.segments), status.run.segments[-1].first_step, beats[0].process if beats else None)
        if job != self._job:
            self._job = job
            self._reset()
        self._metrics.refresh()
        if self._load.refresh() or not self._spreads:
            self._spreads = anomalies.spreads(self._load.rows, status.run.routing.num_experts)
        self._judge_liveness(status)
        self._judge_step_time(status)
        self._judge_ranks(status, beats)
        self._judge_loss()
        self._judge_routers()
        self._judge_memory(status, beats)
        alerts = [alert for cause in CAUSES for alert in self._found.get(cause, ())]
        notes = [f"{part} cannot be read." for part in sorted(self._metrics.damaged | self._load.damaged)]
        notes += [self._problem] if self._problem else []
        return Poll(status, alerts, self._events(status), self._last_metrics(beats), self._spreads, notes)

    def _job_time(self, beats: Sequence[Beat]) -> float:
        """Once a beat has been seen to arrive, this machine's clock no longer matters."""
        newest = max((beat.time for beat in beats), default=0.0)
        if self._newest_beat is None or newest != self._newest_beat[0]:
            self._newest_beat = (newest, time.monotonic() if self._newest_beat else None)
        seen = self._newest_beat[1]
        return job_time(self.run, beats) if seen is None else newest + time.monotonic() - seen

    def _judge_liveness(self, status: RunStatus) -> None:
        found = [Alert(**{k: v for k, v in asdict(incident).items() if k != "kind"}) for incident in incidents(status)]
        if status.status in ("failed", "killed") and all(alert.cause == "hang" for alert in found):
            found.append(replace(found[0], cause="crash", evidence=f"The job has ended. {found[0].evidence}"))
        for cause in ("hang", "crash"):
            now = [alert for alert in found if alert.cause == cause]
            if now or status.healthy:  # A hang that ends in a crash has not recovered.
                self._found[cause] = now

    def _judge_step_time(self, status: RunStatus) -> None:
        run, rows = status.run, self._metrics.rows
        steady = (pc.field("step") >= run.segments[-1].first_step + WARM_UP_STEPS) & (pc.field("step_time_s") > 0)
        rows = rows.filter(steady & (pc.field("step") != (run.record.memory_step or 0)))
        steps, seconds, tokens_per_s = (rows[name].to_numpy() for name in ("step", "step_time_s", "tokens_per_s"))
        if not len(steps) or not self._has_new_data("slow_step", int(steps[-1])):
            return
        if self._shift:
            if anomalies.has_recovered(self._shift, seconds):
                self._shift, self._found["slow_step"] = None, []
        elif shift := anomalies.step_time_shift(steps, seconds, tokens_per_s):
            self._shift = shift
            self._found["slow_step"] = [self._slow_step(shift, int(steps[-1]), status)]

    def _slow_step(self, shift: anomalies.StepTimeShift, last_step: int, status: RunStatus) -> Alert:
        evidence = (
            f"Since step {shift.step} a step takes {shift.now_s * 1e3:,.0f} ms, up from {shift.usual_s * 1e3:,.0f} ms."
        )
        action = f"Run `moescope diagnose {self.run} --step {shift.step}-{last_step + 100}` once a step is sampled."
        if self._capture and not self._captured and status.status == "running":
            self._captured = True
            try:
                (self.run / schema.TRIGGER_PROFILE).touch()
                evidence += f" The next step will be captured in {self.run / schema.PROFILES}."
            except OSError as error:
                evidence += f" No capture could be asked for: {error.strerror}."
        alert = Alert(cause="slow_step", step=shift.step, evidence=evidence, action=action)
        steps = f"{max(shift.step, last_step - 2 * anomalies.SHIFT_STEPS)}-{last_step}"
        for cause in self._diagnose(steps, lambda row: bool(row["cost_ms"])):
            evidence += f" The costliest cause in those steps is {cause.cause}: {cause.evidence}"
            return replace(cause, cause="slow_step", step=shift.step, evidence=evidence)
        return alert

    def _judge_ranks(self, status: RunStatus, beats: Sequence[Beat]) -> None:
        segment = status.run.segments[-1]
        if not beats:  # Then only the timing table can tell.
            first_step, last_step = segment.first_step + WARM_UP_STEPS, self._last_step()
            if (segment.ranks or 1) > 1 and last_step >= first_step:
                steps = f"{max(last_step - DIAGNOSED_STEPS, first_step)}-{last_step}"
                self._confirm("slow_rank", steps, self._version("timing"))
            return
        ranks_per_stage = (segment.ranks or 1) // segment.mesh.get("pp", 1)
        slow = anomalies.slow_ranks(beats, ranks_per_stage, segment.first_step + WARM_UP_STEPS)
        known = {alert.rank for alert in self._found.get("slow_rank", ())}
        if slow.keys() - known:
            shown = sorted({step for steps in slow.values() for step in steps})
            self._confirm("slow_rank", f"{shown[0]}-{shown[-1]}", (shown[-1], self._version("timing")))
        self._found["slow_rank"] = [alert for alert in self._found.get("slow_rank", ()) if alert.rank in slow]

    def _judge_loss(self) -> None:
        rows = self._metrics.rows.filter(pc.field("loss").is_valid())
        steps, losses = rows["step"].to_numpy(), rows["loss"].to_numpy()
        if not len(steps) or steps[-1] == self._loss_step:
            return
        # Many steps may have come since the last poll, and a spike among them is not to be missed.
        last_step = int(steps[-1])
        after_step = min(last_step - anomalies.SPIKE_MEMORY_STEPS, self._loss_step or last_step)
        rise = anomalies.loss_rise(steps, losses, after_step)
        if self._found.get("loss_spike"):
            if rise is None and self._rise and anomalies.loss_is_back(self._rise, losses):
                self._found["loss_spike"] = []
        elif rise:
            self._rise = rise
            if not self._confirm("loss_spike", f"{rise.step}-{last_step}", last_step):
                return
        self._loss_step = last_step

    def _judge_routers(self) -> None:
        if min(self._spreads.values(), default=1) >= anomalies.LOW_SPREAD:
            self._found["router_collapse"] = []
        elif not self._found.get("router_collapse"):
            last_step = int(pc.max(self._load.rows["step"]).as_py())
            self._confirm("router_collapse", f"{max(last_step - DIAGNOSED_STEPS + 1, 1)}-{last_step}", last_step)

    def _judge_memory(self, status: RunStatus, beats: Sequence[Beat]) -> None:
        measured = any(beat.device_memory for beat in beats)
        if not measured and any(device.memory_bytes for device in status.run.devices):
            first_step = status.run.segments[-1].first_step
            if version := self._version("memory"):
                self._confirm("memory_pressure", f"{first_step}-{first_step + DIAGNOSED_STEPS}", version)
            return
        leeway = MEMORY_FREED if self._found.get("memory_pressure") else 0
        hosts, found = read_hosts(self.run), []
        for beat in (beat for beat in beats if not beat.ended):
            host = hosts[beat.rank] if beat.rank < len(hosts) else None
            who = rank_on_host(beat.rank, host)
            if (share := beat.device_memory or 0) > DEVICE_FULL - leeway:
                evidence = f"Tensors on {who} have taken up to {share:.0%} of its GPU's memory."
                action = "Recompute activations or use a smaller microbatch. Uneven routing moves the peak."
            elif (share := beat.host_memory or 0) > HOST_FULL - leeway:
                evidence = f"The host memory of {who} is {share:.0%} full. At its limit the system kills a rank."
                action = "Use fewer loader workers or a higher limit, and look for a leak or a checkpoint being staged."
            else:
                continue
            alert = Alert(cause="memory_pressure", rank=beat.rank, host=host, evidence=evidence, action=action)
            found.append((share, replace(alert, step=beat.position.step)))
        self._found["memory_pressure"] = [alert for _, alert in sorted(found, key=lambda pair: -pair[0])]

    def _has_new_data(self, cause: str, state: object) -> bool:
        is_new, self._examined[cause] = self._examined.get(cause) != state, state
        return is_new

    def _confirm(self, cause: str, steps: str, state: object) -> bool:
        """Have `diagnose` judge a sign, unless it has on the same data. Returns False if that had to be put off."""
        if time.monotonic() < self._next_diagnosis.get(cause, 0):
            return False
        if self._has_new_data(cause, state):
            began = time.monotonic()
            self._found[cause] = self._diagnose(steps, lambda row: row["cause"] == cause)
            self._next_diagnosis[cause] = began + min((time.monotonic() - began) / DIAGNOSIS_SHARE, 600)
        return True

    def _diagnose(self, steps: str, wanted: Callable[[dict[str, Any]], bool]) -> list[Alert]:
        # Loaded late, since a healthy job never needs them.
        from moescope.analysis.diagnosis.diagnose import diagnose
        from moescope.analysis.selection import Selection
        from moescope.analysis.sources.source import Source

        try:
            rows = diagnose(Source(self.run), Selection(step=steps)).rows
        except CannotAnswer:
            return []
        except InputError as error:  # A damaged part must not keep a hang from being reported.
            self._problem = f"`diagnose` failed: {error}"
            return []
        hosts = dict(enumerate(read_hosts(self.run)))
        fields = ("cause", "rank", "step", "layer", "evidence", "action")
        return [
            Alert(host=hosts.get(row["rank"]), **{name: row[name] for name in fields}) for row in rows if wanted(row)
        ]

    def _version(self, table: str) -> int | None:
        """Putting a part in place changes its folder."""
        try:
            return os.stat(self.run / table).st_mtime_ns
        except FileNotFoundError:
            return None

    def _last_step(self) -> int:
        return pc.max(self._metrics.rows["step"]).as_py() or 0

    def _last_metrics(self, beats: Sequence[Beat]) -> dict[str, float]:
        """Rank 0's heartbeat is ahead of its table."""
        stored = self._metrics.rows.slice(max(self._metrics.rows.num_rows - 1, 0)).to_pylist()
        row = beats[0].metrics if beats and beats[0].metrics else stored[0] if stored else {}
        return {name: float(value) for name, value in row.items() if value is not None}

    def _events(self, status: RunStatus) -> list[dict[str, Any]]:
        """One line for a cause, however many ranks share it."""
        events = []
        for cause in CAUSES:
            now, reported = self._found.get(cause, []), self._reported.get(cause, ())
            another_rank = cause == "slow_rank" and {alert.rank for alert in now} - {alert.rank for alert in reported}
            if now and (not reported or another_rank):
                events.append(self._event("alert", now, status))
                self._reported[cause] = [*reported, *now]
            elif reported and not now:
                over = replace(reported[0], evidence=f"This is over: {reported[0].evidence}", action="")
                events.append(self._event("recovered", [over, *reported[1:]], status))
                del self._reported[cause]
        return events

    def _event(self, event: str, alerts: Sequence[Alert], status: RunStatus) -> dict[str, Any]:
        return {
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "run": str(self.run),
            "event": event,
            "status": status.status,
            **asdict(alerts[0]),
            "ranks": sorted({alert.rank for alert in alerts if alert.rank is not None}),
            "hosts": sorted({alert.host for alert in alerts if alert.host}),
        }
