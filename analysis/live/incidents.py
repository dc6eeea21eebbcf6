"""Describe a hang or a crash: the evidence and advice that `diagnose`, `watch` and the trainer's error print."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from textwrap import shorten
from typing import Literal

from moescope.analysis.live.culprits import Culprit, first_difference, skipped_before_abort
from moescope.analysis.live.endings import Death, died_together
from moescope.analysis.live.heartbeats import RankState
from moescope.analysis.live.hosts import rank_on_host, read_hosts
from moescope.analysis.live.status import RunStatus, duration, run_status
from moescope.analysis.live.wait_graph import Wait, WaitGraph
from moescope.analysis.report import counted
from moescope.analysis.sources.run_file import Run
from moescope.instrumentation import labels, liveness
from moescope.instrumentation.flight_recorder import Operation
from moescope.instrumentation.liveness import Failure, Position

QUOTED_CHARS = 300  # Of an error. Its traceback has the rest.
_CHECK_THE_NODE = "Look in its kernel log for Xid errors and the OOM killer, and drain the node if it finds fault."
_AFTER_OUT_OF_MEMORY = "Recompute activations or use a smaller microbatch; `moescope memory` shows what held it."
_AFTER_NON_FINITE = "Go back to a checkpoint from before the loss rose, with a lower learning rate or more precision."
_NO_HEARTBEATS = "Take the Python stacks of its ranks with py-spy, and give `diagnose` their flight-recorder dumps."
_COLLECTIVES_MUST_AGREE = (
    "All members of a group must issue the same collectives in the same order. Look for a branch that depends on the "
    "rank or on its data, such as an empty batch or an expert with no tokens. The program is at fault, not a node."
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Incident:
    cause: Literal["hang", "crash"]
    kind: str  # For a hang, a culprit's reason. For a crash: out_of_memory, non_finite, error or killed.
    evidence: str
    action: str
    rank: int | None = None
    host: str | None = None
    step: int | None = None
    layer: int | None = None
    stage: str | None = None


def incidents(status: RunStatus, name_hosts: bool = True) -> list[Incident]:
    """Crashes and then hangs, one for each rank at fault. There is at least one unless the run is healthy."""
    if status.healthy:
        return []
    writer = _IncidentWriter(
        status.run.folder, status.ranks, read_hosts(status.run.folder) if name_hosts else (), _resume(status.run)
    )
    ending, graph = status.ending, status.graph
    if ending.failures:
        return [writer.failure(*ending.failures[0], len(ending.failures) - 1)]
    if graph and (skipped := skipped_before_abort(graph, ending.deaths)):
        return [writer.skipped_collective(*skipped)]
    if ending.deaths:
        return [writer.death(death, ending.deaths) for death in ending.deaths]
    after = " The job then timed out." if ending.timed_out else ""
    after = f" {status.reason}" if status.status == "stalled" else after
    hangs = [writer.hang(graph, culprit, after) for culprit in status.culprits] if graph else []
    if status.status == "stalled" or ending.timed_out:
        unexplained = Incident(cause="hang", kind="unknown", evidence=status.reason + after, action=_NO_HEARTBEATS)
        return hangs or [unexplained]
    return [writer.whole_job(status), *hangs]


def recorded_failure(run: Run, kind: Literal["out_of_memory", "non_finite"], rank: int | None, step: int) -> Incident:
    """A crash that only the run's tables show."""
    if kind == "out_of_memory":
        evidence, action = f"Rank {rank} ran out of memory in step {step}.", _AFTER_OUT_OF_MEMORY
    else:
        evidence, action = f"The loss or a gradient became non-finite in step {step}.", _AFTER_NON_FINITE
    action += f" To go on, {_resume(run)}."
    return Incident(cause="crash", kind=kind, rank=rank, step=step, evidence=evidence, action=action)


def dump_incidents(graph: WaitGraph, culprits: Sequence[Culprit]) -> list[Incident]:
    writer = _IncidentWriter(None, (), (), "restart from the last checkpoint")
    return [writer.hang(graph, culprit, "") for culprit in culprits]


def explain_failure(run: Path) -> str | None:
    """For the trainer's error, when a collective has failed: the culprit first, and how to go on."""
    found = [incident for incident in incidents(run_status(run), name_hosts=False) if incident.kind != "unknown"]
    if not found or (found[0].cause == "crash" and found[0].rank is None):
        return None
    first, hosts = found[0], read_hosts(run)
    lines = [first.evidence[0].lower() + first.evidence[1:]]
    if first.rank is not None and first.rank < len(hosts):
        lines[0] += f" Rank {first.rank}'s host is {hosts[first.rank]}."
    if len(found) > 1:
        lines.append(f"{counted(len(found), 'rank')} are at fault: see `moescope diagnose {run}`.")
    return "\n".join([*lines, first.action])


def _resume(run: Run) -> str:
    if run.config is None:
        return "restart the job from its last checkpoint"
    return f"give `moescope train` the same config and settings, with --out {shlex.quote(str(run.folder))} --resume"


class _IncidentWriter:
    def __init__(self, run: Path | None, ranks: Sequence[RankState], hosts: Sequence[str], resume: str) -> None:
        self._run, self._hosts = run, hosts
        self._states = {state.rank: state for state in ranks}
        self._resume = f"To go on, {resume}."

    def failure(self, state: RankState, failure: Failure, others: int) -> Incident:
        position, kind = failure.position, failure.kind
        details = f"{_place(position)}: {shorten(failure.message, QUOTED_CHARS, placeholder=' …').rstrip('.')}."
        details += f" {counted(others, 'more rank')} then failed with another error." if others else ""
        if kind == "error" and any(state.beat.metrics.get("loss") in ("nan", "inf") for state in self._states.values()):
            kind, details = "non_finite", f"{details} The last loss was not finite."
        if kind == "out_of_memory":
            action = _AFTER_OUT_OF_MEMORY
            evidence = f"{self._who(state.rank)} ran out of memory {details}"
        elif kind == "non_finite":
            action = _AFTER_NON_FINITE
            evidence = f"The loss or a gradient became non-finite. {self._who(state.rank)} stopped the job {details}"
        else:
            action = f"Fix the error: its traceback is in {self._file(state.rank, '.stacks.txt')}."
            evidence = f"{self._who(state.rank)} failed first, {details}"
        # Between steps, every rank sees the same loss, and which of them raises first is chance.
        rank = None if kind == "non_finite" and not position.in_step else state.rank
        return self._incident("crash", kind, rank, position, evidence, f"{action} {self._resume}")

    def death(self, death: Death, deaths: Sequence[Death]) -> Incident:
        state = death.state
        how = death.how or "was killed"
        evidence = f"{self._who(state.rank)} {how} {self._where(state)}, and left no error."
        others = [other.state.rank for other in deaths if other is not death and died_together([death, other])]
        if others and death.from_outside:
            evidence += f" So {'were' if len(others) > 1 else 'was'} {_ranks(others)}, at the same moment."
            action = f"Look at what they share: the scheduler's log, and their node. {_CHECK_THE_NODE}"
        elif death.how is None or "SIGKILL" in death.how:
            action = f"The system kills a process when its node runs out of memory. {_CHECK_THE_NODE}"
            if (share := state.beat.host_memory or 0) > 0.9:
                evidence += f" Its node's memory was {share:.0%} full."
        else:
            action = f"Its Python stacks at that moment are in {self._file(state.rank, '.signal.txt')}."
        return self._incident("crash", "killed", state.rank, state.position, evidence, f"{action} {self._resume}")

    def skipped_collective(self, rank: int, death: Death) -> Incident:
        aborted = death.state
        evidence = (
            f"{self._who(rank)} went on without the collective that rank {aborted.rank} issued "
            f"{_place(aborted.position)}, and issued another {self._where(self._states[rank])}. "
            f"The two disagree in size, which aborted rank {aborted.rank}."
        )
        return self._incident("crash", "mismatch", rank, aborted.position, evidence, _COLLECTIVES_MUST_AGREE)

    def whole_job(self, status: RunStatus) -> Incident:
        steps = [state.position.step for state in status.ranks]
        step = max(steps) if steps else status.run.last_step
        at = f" It had reached step {step}." if step else ""
        if status.status == "killed":
            action = "Ask the scheduler why: a time limit, a preemption, a cancellation or a lost node."
            evidence = f"The whole job was killed. {status.reason}{at}"
        else:
            action = "The job's own log has the error."
            evidence = f"The job failed, and no rank recorded why.{at}"
        kind = "killed" if status.status == "killed" else "error"
        return Incident(cause="crash", kind=kind, step=step, evidence=evidence, action=f"{action} {self._resume}")

    def hang(self, graph: WaitGraph, culprit: Culprit, after: str) -> Incident:
        rank, wait = culprit.rank, culprit.wait
        if wait and culprit.reason == "sizes":
            return self._wrong_sizes(graph, rank, wait, after)
        if rank is None:
            evidence, action = self._no_culprit(culprit)
            position = next(iter(self._states.values())).position if self._states else None
            return self._incident("hang", culprit.reason, None, position, evidence + after, f"{action} {self._resume}")
        state = self._states.get(rank)
        position = state.position if state else None
        evidence, action = self._fault(graph, culprit, rank, state)
        label = (
            labels.parse(first_difference(graph, culprit) or "") if culprit.reason in ("order", "mismatch") else None
        )
        if label and position and str(label) != position.label:
            position = _position_of(label)
            evidence += f" Rank {rank} left out the collective that its peers issued {_place(position)}."
        if (held := len(graph.held_up_by([rank]))) > (len(wait.issued) if wait else 0):
            evidence += f" Rank {rank} holds up {counted(held, 'rank')} in all, directly or through others."
        return self._incident("hang", culprit.reason, rank, position, evidence + after, f"{action} {self._resume}")

    def _wrong_sizes(self, graph: WaitGraph, rank: int | None, wait: Wait, after: str) -> Incident:
        sent, expected = graph.exchanged(wait) or (0, 0)
        width = wait.operation.row_elements
        is_rows = width > 1 and sent % width == expected % width == 0
        sent, expected, unit = (sent // width, expected // width, "rows") if is_rows else (sent, expected, "elements")
        evidence = (
            f"{_waiters(wait)} Its members disagree on its size: they send {sent:,} {unit}, and expect {expected:,}."
        )
        evidence += f" {_capitalised(_ranks(wait.finished))} got what they expected." if wait.finished else ""
        action = "Check how the ranks work out and exchange the split sizes. The program is at fault, not a node."
        state = self._states.get(wait.waiting[0])
        return self._incident("hang", "sizes", rank, state.position if state else None, evidence + after, action)

    def _fault(self, graph: WaitGraph, culprit: Culprit, rank: int, state: RankState | None) -> tuple[str, str]:
        who, wait = self._who(rank), culprit.wait
        where = f" {self._where(state)}" if state else ""
        waiters = f" {_waiters(wait, without=rank)}" if wait else ""
        match culprit.reason:
            case "frozen" if state and "stopped" in (state.process, state.last_seen_as):
                action = "Something sent it SIGSTOP, or a debugger holds it. If it still exists, SIGCONT lets it go on."
                return f"{who} is stopped{where}.{waiters}", action
            case "frozen":
                silent = f"has sent no heartbeat for {duration(state.silent_s)}" if state else "is silent"
                if state and (state.process or state.last_seen_as) == "alive":
                    action = f"A call holds the GIL: `py-spy dump --pid {state.beat.process.pid}` shows it."
                    return f"{who} is frozen{where}. Its process exists, and {silent}.{waiters}", action
                return f"{who} is frozen, killed or cut off{where}. It {silent}.{waiters}", _CHECK_THE_NODE
            case "device" if wait:
                return (
                    f"{who} has not finished {_collective(wait, rank)}, though {_ranks(wait.finished)} did. "
                    "Its GPU has failed or is stuck.",
                    _CHECK_THE_NODE,
                )
            case "mismatch" | "undecided" if wait and rank in wait.issued:
                others = next(ranks for ranks in wait.variants() if rank not in ranks)
                undecided = " Nothing shows which side is right." if culprit.reason == "undecided" else ""
                return (
                    f"{who} disagrees with its peers on a collective{where}. It issued {_collective(wait, rank)} with "
                    f"{_size(wait.issued[rank])}, where {_ranks(others)} issued {wait.issued[others[0]].name} with "
                    f"{_size(wait.issued[others[0]])}.{undecided}",
                    _COLLECTIVES_MUST_AGREE,
                )
            case "order" | "undecided":
                instead = next((other for other in graph.waits if rank in other.issued), None)
                went_to = f": it went on to {_collective(instead, rank)}{where}" if instead else ""
                undecided = " Nothing shows which side is right." if culprit.reason == "undecided" else ""
                evidence = f"{who} disagrees with its peers on the order of collectives{went_to}.{waiters}{undecided}"
                return evidence, _COLLECTIVES_MUST_AGREE
            case "no_record" if state and state.beat.ended:
                return f"{who} has left the job, after step {state.position.step}.{waiters}", _COLLECTIVES_MUST_AGREE
            case "no_record" if not state:
                return f"{who} left no record, so it may be dead or frozen.{waiters}", _CHECK_THE_NODE
        if state is None:
            action = "Its host stopped launching work. Look at its log and its Python stacks, and then at its node."
            return f"{who} never arrived, and waits for nobody.{waiters}", action
        line = f", at {state.beat.frame}" if state.beat.frame else ""
        stacks = self._file(rank, ".stacks.txt")
        action = f"Its Python stacks are in {stacks}." if stacks and stacks.exists() else "Look at what it does there."
        return f"{who} {'never arrived: it ' if wait else ''}stands still{where}{line}.{waiters}", action

    def _no_culprit(self, culprit: Culprit) -> tuple[str, str]:
        wait = culprit.wait
        if wait is None:
            state = next(iter(self._states.values()))
            return (
                f"All ranks stand still, and none in a recorded collective. Rank {state.rank} is {self._where(state)}.",
                "Look at what they share, such as the file system or the data's server. Their Python stacks are in "
                f"{self._file(state.rank, '.stacks.txt')} and beside it.",
            )
        if culprit.reason == "unknown":
            return f"{_waiters(wait)} Too few ranks left a record to say for whom.", "Give the dumps of all ranks."
        return (
            f"{_waiters(wait)} No rank is missing, and they agree on it.",
            "Suspect the network between these ranks: run nccl-tests on them, and the job with NCCL_DEBUG=INFO.",
        )

    def _incident(
        self,
        cause: Literal["hang", "crash"],
        kind: str,
        rank: int | None,
        position: Position | None,
        evidence: str,
        action: str,
    ) -> Incident:
        step, layer, stage = (position.step, position.layer, position.stage) if position else (None, None, None)
        return Incident(
            cause=cause, kind=kind, rank=rank, host=self._host(rank), step=step, layer=layer, stage=stage,
            evidence=evidence, action=action,
        )  # fmt: skip

    def _host(self, rank: int | None) -> str | None:
        return self._hosts[rank] if rank is not None and rank < len(self._hosts) else None

    def _who(self, rank: int) -> str:
        return _capitalised(rank_on_host(rank, self._host(rank)))

    def _where(self, state: RankState) -> str:
        return _place(state.position) + ("" if state.exact else " or a little later")

    def _file(self, rank: int, suffix: str) -> Path | None:
        return self._run and liveness.rank_file(self._run, rank, suffix)


def _position_of(label: labels.Label) -> Position:
    return Position(
        step=label.step or 0, in_step=True, state="in", stage=label.stage, microbatch=label.microbatch,
        layer=label.layer, phase=label.phase,
    )  # fmt: skip


def _place(position: Position) -> str:
    """Such as `in step 7, in stage mlp (microbatch 2, layer 5, phase b)`."""
    step = position.step
    when = f"in step {step}" if position.in_step else f"after step {step}" if step else "before the first step"
    if position.stage is None:
        return when
    details = [(name, getattr(position, name)) for name in ("microbatch", "layer", "phase")]
    stated = ", ".join(f"{name} {value}" for name, value in details if value is not None)
    relation = {"waiting": "waiting for", "after": "after"}.get(position.state, "in")
    return f"{when}, {relation} stage {position.stage}" + (f" ({stated})" if stated else "")


def _collective(wait: Wait, rank: int) -> str:
    operation = wait.issued[rank]
    name = operation.group.partition("/")[0]
    group = f"group {name}" if wait.description in ("", "undefined") else wait.description
    if operation.is_p2p:
        return f"a {operation.name} {'to' if operation.name == 'send' else 'from'} rank {operation.peer}"
    return f"{operation.name} #{operation.seq} of {group}"


def _waiters(wait: Wait, without: int | None = None) -> str:
    ranks = [rank for rank in wait.waiting if rank != without] or wait.waiting
    operation = wait.issued[ranks[0]]
    label = labels.parse(operation.place or "")
    origin = f", issued {_place(_position_of(label))}" if label and label.stage else ""
    origin += f", called at {operation.frame}" if operation.frame else ""
    verb = "wait" if len(ranks) > 1 else "waits"
    return f"{_capitalised(_ranks(ranks))} {verb} in {_collective(wait, ranks[0])}{origin}."


def _capitalised(text: str) -> str:
    """`str.capitalize` would put a host's name in lower case."""
    return text[:1].upper() + text[1:]


def _size(operation: Operation) -> str:
    return f"{operation.input_elements:,} elements" + (f" of {operation.dtype}" if operation.dtype else "")


def _ranks(ranks: Iterable[int], most: int = 8) -> str:
    ordered = sorted(ranks)
    more = f" and {len(ordered) - most} more" if len(ordered) > most else ""
    return f"rank{'s' if len(ordered) > 1 else ''} {', '.join(map(str, ordered[:most]))}{more}"
