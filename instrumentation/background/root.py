"""What only rank 0's background thread does: run.json, the tables of all ranks together, triggers and trackers."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from moescope.instrumentation import liveness, schema
from moescope.instrumentation.background import earlier_jobs
from moescope.instrumentation.background.folder import RunFile, take_triggers
from moescope.instrumentation.background.shares import Row, Share, metrics_row, summed_load
from moescope.instrumentation.background.step_tables import StepRecord
from moescope.instrumentation.background.trackers import Trackers
from moescope.instrumentation.heartbeat import Heartbeat
from moescope.instrumentation.job import Job
from moescope.instrumentation.writer import Writer

POLL_S = 0.2  # Between two looks for trigger files, and between two saves of run.json.


@dataclass(frozen=True, slots=True)
class RunSettings:
    info: dict[str, Any]
    placement: Any
    resume_after: int | None
    step_tokens: int | None  # Where every step has the same number.
    tensorboard: bool | str | Path
    wandb_project: str | None
    raises: bool  # Whether wrong data ends the job.


@dataclass(frozen=True, slots=True)
class Notice:
    """What rank 0 tells all ranks."""

    job: int = 0
    origin: int = 0  # Steps that nobody numbers count on from this one.
    is_ready: bool = False  # Whether the rows that this job's take the place of have been set aside.
    save_through: int = 0  # Ranks are to save their rows once they have ended this step.
    meeting: float = 0  # The last that all ranks have come to.
    triggers: tuple[tuple[int, int], ...] = ()  # The last that were seen: from which step on, and their bits.
    triggers_seen: int = 0


@dataclass(frozen=True, slots=True)
class Facts:
    """What any rank has for run.json."""

    info: dict[str, Any] = field(default_factory=dict)
    note: str | None = None
    first_step: int | None = None
    devices: dict[int, tuple[str, Row]] = field(default_factory=dict)  # By rank, with its host's name.
    routing: dict[str, int] = field(default_factory=dict)  # A stage of a pipeline knows only its own layers' sizes.


class Root:
    def __init__(
        self, run: Path, job: Job, settings: RunSettings, writer: Writer, heartbeat: Heartbeat,
        warn: Callable[[str, str], object],
    ) -> None:  # fmt: skip
        self._run, self._job, self._settings, self._writer = run, job, settings, writer
        self._heartbeat, self._warn = heartbeat, warn
        self._file = RunFile(run, job, settings.info, settings.placement, settings.resume_after)
        self._file.update_job(started=job.now())
        self._file.save()
        self._notice = Notice(job=self._file.number, origin=self._file.origin)
        self._trackers: Trackers | None = None
        self._last = Share(0)  # Kept, since a rank may amend it or be late with it.
        self._logged: Row = {}
        self._hosts: list[str] = []
        self._polled = 0.0
        self._status: str | None = None

    def _begin(self, step: int) -> None:
        """The first step on any rank tells where this job has taken up the run."""
        if not self._notice.is_ready:
            settings = self._settings
            self._notice = replace(self._notice, is_ready=True)
            self._file.begin(step, may_supersede=settings.resume_after is None)
            self._trackers = Trackers(
                self._run, step, settings.info.get("config"), settings.tensorboard, settings.wandb_project
            )

    def note_start(self, first: StepRecord, clock_offset: int) -> None:
        assert first.end_ns is not None
        self._file.update_job(started=(first.end_ns - sum(first.part_ns.values()) + clock_offset) / 1e9)
        if first.number is None and self._file.origin:
            self._file.add_note(
                f"Job {self._file.number} was not told its step, so it counts on from {self._file.origin}. If it "
                "resumed from an earlier checkpoint, give `resume_after` next time."
            )

    def learn(self, facts: Facts) -> None:
        sizes = self._file.info["routing"]
        larger = {name: size for name, size in facts.routing.items() if size > sizes.get(name, 0)}
        self._file.update(facts.info | {"routing": sizes | larger})
        if facts.first_step:
            self._begin(facts.first_step)
        if facts.note:
            self._file.add_note(facts.note)
        for rank, (host, device) in facts.devices.items():
            self._file.add_device(rank, host, device)

    def write(self, share: Share) -> None:
        if share.step < self._last.step:
            return
        if share.step > self._last.step:
            self._note_absent_ranks()
            self._last, self._logged = Share(share.step), {}
        whole, step = self._last, share.step
        whole.merge(replace(share, rows={}))
        if not whole.ranks:
            return
        load = summed_load(whole) if share.counts or not self._logged else None
        first_layers = min(whole.counts, default=None)
        routed = None if first_layers is None else int(whole.counts[first_layers][0, 0, 0])
        row = metrics_row(whole, self._settings.step_tokens or routed)
        self._writer.add("metrics", step, [row], replace=True)
        self._writer.add("rank_steps", step, [whole.ranks[rank] for rank in sorted(whole.ranks)], replace=True)
        if load is not None:
            self._writer.add("load", step, load, replace=True)
        self._heartbeat.note_metrics(row)
        if self._trackers and (news := {name: value for name, value in row.items() if self._logged.get(name) is None}):
            self._trackers.log(news | {"step": step}, load)
        self._logged = row

    @property
    def is_ready(self) -> bool:
        return self._notice.is_ready

    def advance(self, save_through: int, meeting: float, is_flushing: bool, may_write: Callable[[], bool]) -> Notice:
        self._notice = replace(self._notice, save_through=max(save_through, self._notice.save_through), meeting=meeting)
        if (is_flushing or self._status or time.monotonic() > self._polled + POLL_S) and may_write():
            self._polled = time.monotonic()
            if not self._status and (asked := take_triggers(self._run)):
                self._announce_trigger(asked)
            self._save()
        return self._notice

    def close(self, status: str, last_step: int) -> None:
        self._status, last_step = status, max(last_step, self._file.origin if not self._notice.is_ready else 0)
        self._file.update({"status": status, "last_step": last_step})
        self._file.update_job(status=status, last_step=last_step, ended=self._job.now())

    def finish(self, may_write: Callable[[], bool]) -> None:
        if self._status and may_write():
            self._note_absent_ranks()
            if self._last.step > self._file.info["last_step"]:  # Other ranks went on for longer.
                self.close(self._status, self._last.step)
            self._save()
        if self._trackers:
            self._trackers.close(failed=self._status == "failed")

    def _announce_trigger(self, asked: int) -> None:
        """All ranks must hear of it before they begin the step, and some may be a step ahead of this one."""
        step_s = self._logged.get("wall_s") or 1
        step = 0 if self._job.size == 1 else max(self._heartbeat.step, self._file.origin) + 2 + int(POLL_S / step_s)
        triggers = (*self._notice.triggers[-7:], (step, asked))
        self._notice = replace(self._notice, triggers=triggers, triggers_seen=self._notice.triggers_seen + 1)

    def _note_absent_ranks(self) -> None:
        step, present = self._last.step, self._last.ranks
        absent = [rank for rank in range(self._job.size) if rank not in present] if present else []
        if (news := [rank for rank in absent if self._file.note_absent(rank, step)]) and self._status != "failed":
            who = f"Rank {news[0]}" if len(news) == 1 else f"{len(news)} ranks, from rank {news[0]} on,"
            self._file.add_note(
                f"{who} recorded nothing of step {step}. Steps that lack a rank count the others alone."
            )

    def _save(self) -> None:
        try:
            if not self._file.is_saved:
                self._file.save()
            if self._file.hosts != self._hosts:
                self._hosts = self._file.hosts
                with schema.whole_file(self._run / liveness.HOSTS_FILE) as draft:
                    draft.write_text(json.dumps({"format": liveness.FORMAT, "hosts": self._hosts}))
        except OSError as error:
            self._warn(f"disk {error.errno}", f"{self._run / schema.RUN_FILE} was not updated: {error.strerror}.")

    def write_endings(self) -> None:
        earlier_jobs.write_endings(self._run, self._file.number - 1)
