"""Describe a hang or a crash: the evidence and advice that `diagnose`, `watch` and the trainer's error print."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from textwrap import shorten

from moescope.analysis.diagnosis.finding import Ask, Finding
from moescope.analysis.live.culprits import Culprit, first_difference, has_skipped
from moescope.analysis.live.endings import died_together
from moescope.analysis.live.heartbeats import RankState
from moescope.analysis.live.hosts import read_hosts
from moescope.analysis.live.status import RunStatus, duration, run_status
from moescope.analysis.live.wait_graph import Wait, WaitGraph
from moescope.analysis.report import counted
from moescope.analysis.selection import ranks_text
from moescope.analysis.sources.run_file import Run
from moescope.instrumentation import labels, liveness
from moescope.instrumentation.flight_recorder import Operation
from moescope.instrumentation.liveness import Position

QUOTED_CHARS = 300  # Of an error. Its traceback has the rest.
AFTER_OUT_OF_MEMORY = "Recompute activations or use a smaller microbatch; `moescope memory` shows what held it."
AFTER_NON_FINITE = "Go back to a checkpoint from before the loss rose, with a lower learning rate or more precision."
_CHECK_THE_NODE = "Look in its kernel log for Xid errors and the OOM killer, and drain the node if it finds fault."
_COLLECTIVES_MUST_AGREE = (
    "All members of a group must issue the same collectives in the same order. Look for a branch that depends on the "
    "rank or on its data, such as an empty batch or an expert with no tokens. The program is at fault, not a node."
)


def incidents(status: RunStatus, name_hosts: bool = True) -> list[Finding]:
    """Crashes and then hangs, one for each rank at fault. There is at least one unless the run is healthy."""
    if status.healthy:
        return []
    hosts = read_hosts(status.run.folder) if name_hosts else {}
    found = []
    for finding in _crashes(status) + _hangs(status):
        evidence, who = finding.evidence, f"Rank {finding.rank} "
        if host := hosts.get(finding.rank):
            evidence = evidence.replace(who, f"{who}(host {host}) ", 1)
        found.append(replace(finding, host=host, evidence=evidence, action=f"{finding.action} {resume(status.run)}"))
    return found


def explain_failure(run: Path) -> str | None:
    """For the trainer's error, when a collective has failed: the culprit first, and how to go on."""
    status = run_status(run)
    found = incidents(status, name_hosts=False)
    is_hang_explained = any(culprit.reason != "unknown" for culprit in status.culprits)
    if not found or (found[0].rank is None and (found[0].cause == "crash" or not is_hang_explained)):
        return None
    first = found[0]
    lines = [first.evidence[0].lower() + first.evidence[1:]]
    if host := read_hosts(run).get(first.rank):
        lines[0] += f" Rank {first.rank}'s host is {host}."
    if len(found) > 1:
        lines.append(f"{counted(len(found), 'rank')} are at fault: see `moescope diagnose {run}`.")
    return "\n".join([*lines, first.action])


def resume(run: Run) -> str:
    if run.config is None:
        return "To go on, restart the job from its last checkpoint."
    folder = shlex.quote(str(run.folder))
    return f"To go on, give `moescope train` the same config and settings, with --out {folder} --resume."


def incident(cause: str, rank: int | None, at: Position | None, evidence: str, action: str) -> Finding:
    finding = Finding(cause=cause, cost_ms=None, rank=rank, evidence=evidence, action=action, ask=Ask("summary"))
    return replace(finding, step=at.step, layer=at.layer, stage=at.stage) if at else finding


def _crashes(status: RunStatus) -> list[Finding]:
    ending = status.ending
    if ending.failures:
        return [_first_failure(status)]
    if ending.deaths:
        return _aborted_by_gloo(status) or [_death(state, ending.deaths) for state in ending.deaths]
    if status.status == "stalled" or ending.timed_out:
        return []
    evidence, action = "The job failed, and no rank recorded why.", "The job's own log has the error."
    if status.status == "killed":
        evidence = f"The whole job was killed. {status.reason}"
        action = "Ask the scheduler why: a time limit, a preemption, a cancellation or a lost node."
    evidence += f" It had reached step {status.step}." if status.step else ""
    return [replace(incident("crash", None, None, evidence, action), step=status.step)]


def _first_failure(status: RunStatus) -> Finding:
    state, *others = status.ending.failures
    failure, rank = state.failure, state.rank
    assert failure
    at, kind = failure.position, failure.kind
    details = f"{_place(at)}: {shorten(failure.message, QUOTED_CHARS, placeholder=' …').rstrip('.')}."
    details += f" {counted(len(others), 'more rank')} then failed with another error." if others else ""
    if kind == "error" and any(other.beat.metrics.get("loss") in ("nan", "inf") for other in status.ranks):
        kind, details = "non_finite", f"{details} The last loss was not finite."
    if kind == "out_of_memory":
        finding = incident("crash", rank, at, f"Rank {rank} ran out of memory {details}", AFTER_OUT_OF_MEMORY)
        return replace(finding, ask=Ask("memory"))
    if kind == "non_finite":
        evidence = f"The loss or a gradient became non-finite. Rank {rank} stopped the job {details}"
        # Between steps, every rank sees the same loss, and which of them raises first is chance.
        finding = incident("crash", rank if at.in_step else None, at, evidence, AFTER_NON_FINITE)
        return replace(finding, ask=Ask("metrics"))
    action = f"Fix the error: its traceback is in {_stacks(state)}."
    return incident("crash", rank, at, f"Rank {rank} failed first, {details}", action)


def _aborted_by_gloo(status: RunStatus) -> list[Finding]:
    """If a rank leaves out a collective, gloo aborts whichever gets more bytes than it expects, perhaps a sound one."""
    deaths = status.ending.deaths
    for aborted in (state for state in deaths if state.aborted and state.position.state == "in"):
        at = aborted.position
        if skipper := next((state for state in status.ranks if has_skipped(state, at.label)), None):
            evidence = (
                f"Rank {skipper.rank} went on without the collective that rank {aborted.rank} issued {_place(at)}, and "
                f"issued another {_where(skipper)}. The two disagree in size, which aborted rank {aborted.rank}."
            )
            return [incident("crash", skipper.rank, at, evidence, _COLLECTIVES_MUST_AGREE)]
    # A rank lists its collectives once it fails or has stood still for two steps.
    are_unlisted = any(state.life == "alive" and not state.beat.collectives for state in status.ranks)
    if not (are_unlisted and all(state.aborted and not state.beat.on_gpu for state in deaths)):
        return []
    evidence = (
        f"It is too early to say which rank is at fault. Rank {deaths[0].rank} was aborted {_where(deaths[0])}, as a "
        "sound one can be when another leaves out a collective. Not all ranks have listed theirs yet."
    )
    return [incident("crash", None, deaths[0].position, evidence, "Ask again in a few seconds.")]


def _death(state: RankState, deaths: Sequence[RankState]) -> Finding:
    evidence = f"Rank {state.rank} {state.death or 'was killed'} {_where(state)}, and left no error."
    others = [other.rank for other in deaths if other is not state and died_together([state, other])]
    if others and state.was_killed:
        evidence += f" So {'were' if len(others) > 1 else 'was'} {ranks_text(others)}, at the same moment."
        action = f"Look at what they share: the scheduler's log, and their node. {_CHECK_THE_NODE}"
    elif not state.death or "SIGKILL" in state.death:
        evidence += f" Its node's memory was {state.beat.host_memory:.0%} full." if state.beat.host_memory else ""
        action = f"The system kills a process when its node runs out of memory. {_CHECK_THE_NODE}"
    else:
        action = f"Its Python stacks at that moment are in {_stacks(state, '.signal.txt')}."
    return incident("crash", state.rank, state.position, evidence, action)


def _hangs(status: RunStatus) -> list[Finding]:
    after = " The job then timed out." if status.ending.timed_out else ""
    after = f" {status.reason}" if status.status == "stalled" else after
    found = [hang(status.graph, culprit) for culprit in status.culprits]
    if after and not (found or status.ending.failures or status.ending.deaths):
        evidence = status.reason if status.status == "stalled" else status.reason + after
        action = "Take the Python stacks of its ranks with py-spy, and give `diagnose` their flight-recorder dumps."
        return [incident("hang", None, None, evidence, action)]
    return [replace(finding, evidence=finding.evidence + after) for finding in found]


def hang(graph: WaitGraph, culprit: Culprit) -> Finding:
    rank, reason, wait = culprit
    if wait and reason == "sizes":
        return _wrong_sizes(graph, rank, wait)
    if rank is None:
        return _no_culprit(graph, culprit)
    state = graph.state(rank)
    at = state.position if state else None
    if wait and reason in ("mismatch", "order", "undecided"):
        evidence = _disagreement(graph, rank, wait)
        action = _COLLECTIVES_MUST_AGREE
        if reason == "undecided":
            evidence += " Nothing shows which side is right."
        elif at and (label := first_difference(graph, rank, wait)) and str(label) != at.label:
            at = _position_of(label)
            evidence += f" Rank {rank} left out the collective that its peers issued {_place(at)}."
    elif wait and reason == "device":
        evidence = f"Rank {rank} has not finished {_collective(wait, rank)}, though {ranks_text(wait.finished)} did."
        evidence += " Its GPU has failed or is stuck."
        action = _CHECK_THE_NODE
    else:
        what, action = _absence(culprit, state)
        evidence = f"Rank {rank} {what}." + (f" {_waiters(wait, without=rank)}" if wait else "")
    if (held := len(graph.held_up_by({rank}))) > (len(wait.issued) if wait else 0):
        evidence += f" Rank {rank} holds up {counted(held, 'rank')} in all, directly or through others."
    return incident("hang", rank, at, evidence, action)


def _absence(culprit: Culprit, state: RankState | None) -> tuple[str, str]:
    """What a rank does that the others wait for in vain, and the advice."""
    if state is None and culprit.reason == "no_record":
        return "left no record, so it may be dead or frozen", _CHECK_THE_NODE
    if state is None:
        action = "Its host stopped launching work. Look at its log and its Python stacks, and then at its node."
        return "never arrived, and waits for nobody", action
    where = _where(state)
    silent = f"has sent no heartbeat for {duration(state.silent_s)}"
    match culprit.reason:
        case "frozen" if state.is_stopped:
            action = "Something sent it SIGSTOP, or a debugger holds it. If it still exists, SIGCONT lets it go on."
            return f"is stopped {where}", action
        case "frozen" if (state.process or state.last_seen_as) == "alive":
            action = f"A call holds the GIL: `py-spy dump --pid {state.beat.process.pid}` shows it."
            return f"is frozen {where}. Its process exists, and {silent}", action
        case "frozen":
            return f"is frozen, killed or cut off {where}. It {silent}", _CHECK_THE_NODE
        case "no_record" if state.beat.ended:
            return f"has left the job, after step {state.position.step}", _COLLECTIVES_MUST_AGREE
    where += f", at {state.beat.frame}" if state.beat.frame else ""
    action = f"Its Python stacks are in {_stacks(state)}." if _stacks(state).exists() else "Look at what it does there."
    return f"{'never arrived: it ' if culprit.wait else ''}stands still {where}", action


def _disagreement(graph: WaitGraph, rank: int, wait: Wait) -> str:
    state = graph.state(rank)
    where = f" {_where(state)}" if state else ""
    if rank not in wait.issued:
        instead = next((other for other in graph.waits if rank in other.issued), None)
        went_to = f": it went on to {_collective(instead, rank)}{where}" if instead else ""
        return f"Rank {rank} disagrees with its peers on the order of collectives{went_to}. {_waiters(wait)}"
    others = next(ranks for ranks in wait.variants() if rank not in ranks)
    theirs = wait.issued[others[0]]
    return (
        f"Rank {rank} disagrees with its peers on a collective{where}. It issued {_collective(wait, rank)} with "
        f"{_size(wait.issued[rank])}, where {ranks_text(others)} issued {theirs.name} with {_size(theirs)}."
    )


def _wrong_sizes(graph: WaitGraph, rank: int | None, wait: Wait) -> Finding:
    sent, expected = graph.exchanged(wait) or (0, 0)
    width = wait.operation.row_elements
    is_rows = width > 1 and sent % width == expected % width == 0
    sent, expected, unit = (sent // width, expected // width, "rows") if is_rows else (sent, expected, "elements")
    sizes = f"they send {sent:,} {unit}, and expect {expected:,}"
    evidence = f"{_waiters(wait)} Its members disagree on its size: {sizes}."
    evidence += f" {ranks_text(wait.finished).capitalize()} got what they expected." if wait.finished else ""
    action = "Check how the ranks work out and exchange the split sizes. The program is at fault, not a node."
    state = graph.state(wait.waiting[0])
    return incident("hang", rank, state.position if state else None, evidence, action)


def _no_culprit(graph: WaitGraph, culprit: Culprit) -> Finding:
    state = next((view.state for view in graph.views.values() if view.state), None)
    if culprit.wait is None:
        assert state
        evidence = f"All ranks stand still, and none in a recorded collective. Rank {state.rank} is {_where(state)}."
        action = "Look at what they share, such as the file system or the data's server."
        action += f" Their Python stacks are in {_stacks(state)} and beside it."
    elif culprit.reason == "unknown":
        evidence = f"{_waiters(culprit.wait)} Too few ranks left a record to say for whom."
        action = "Give the dumps of all ranks."
    else:
        evidence = f"{_waiters(culprit.wait)} No rank is missing, and they agree on it."
        action = "Suspect the network between these ranks: run nccl-tests on them, and the job with NCCL_DEBUG=INFO."
    return incident("hang", None, state.position if state else None, evidence, action)


def _stacks(state: RankState, suffix: str = ".stacks.txt") -> Path:
    return liveness.rank_file(state.run, state.rank, suffix)


def _position_of(label: labels.Label) -> Position:
    at = Position(step=label.step or 0, in_step=True, state="in", stage=label.stage)
    return replace(at, microbatch=label.microbatch, layer=label.layer, phase=label.phase)


def _where(state: RankState) -> str:
    return _place(state.position) + ("" if state.exact else " or a little later")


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
    if operation.is_p2p:
        return f"a {operation.name} {'to' if operation.name == 'send' else 'from'} rank {operation.peer}"
    group = wait.description if wait.is_named else f"group {operation.group.partition('/')[0]}"
    return f"{operation.name} #{operation.seq} of {group}"


def _waiters(wait: Wait, without: int | None = None) -> str:
    ranks = [rank for rank in wait.waiting if rank != without] or wait.waiting
    operation = wait.issued[ranks[0]]
    label = labels.parse(operation.place or "")
    origin = f", issued {_place(_position_of(label))}" if label and label.stage else ""
    origin += f", called at {operation.frame}" if operation.frame else ""
    verb = "wait" if len(ranks) > 1 else "waits"
    return f"{ranks_text(ranks).capitalize()} {verb} in {_collective(wait, ranks[0])}{origin}."


def _size(operation: Operation) -> str:
    return f"{operation.input_elements:,} elements" + (f" of {operation.dtype}" if operation.dtype else "")
