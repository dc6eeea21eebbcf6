"""The graph of unfinished collectives in a job that stands still: which ranks wait in each, and for whom."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from moescope.analysis.live.heartbeats import RankState, silence_limit_s
from moescope.instrumentation.flight_recorder import GLOO_SUFFIX, Collectives, Operation
from moescope.instrumentation.labels import COMM_STAGES

# Every member gives these a tensor of the same size and type.
_SAME_SIZE = ("all_reduce", "allreduce", "broadcast", "reduce", "all_gather_base", "reduce_scatter_base")


class Blocked(IntEnum):
    """How much a rank's own position suggests that it waits for a peer."""

    NO = 0
    IN_COMM_STAGE = 1
    IN_CALL = 2
    UNRECORDED = 3  # In an exchange outside torch.distributed, such as DeepEP's.


class RankView(NamedTuple):
    """What is known of one rank. A dump gives only its collectives."""

    collectives: Collectives | None = None
    state: RankState | None = None
    blocked: Blocked = Blocked.NO
    frozen: bool = False  # Its process does not run.


@dataclass(slots=True, eq=False)
class Wait:
    """One collective, send or receive that has not finished. The lists hold ranks."""

    description: str  # Of the process group.
    issued: dict[int, Operation] = field(default_factory=dict)  # By the ranks that wait in it.
    missing: list[int] = field(default_factory=list)  # They have not issued it. Of a send or receive, the peer.
    queued: list[int] = field(default_factory=list)  # They have, behind something else that has not finished.
    finished: list[int] = field(default_factory=list)
    unknown: list[int] = field(default_factory=list)  # They left no record of their collectives.

    @property
    def operation(self) -> Operation:
        return next(iter(self.issued.values()))

    @property
    def is_named(self) -> bool:
        return self.description not in ("", "undefined")

    @property
    def waiting(self) -> list[int]:
        return sorted(self.issued)

    @property
    def waits_for(self) -> list[int]:
        return self.missing + self.unknown or self.queued

    def variants(self) -> list[list[int]]:
        """The waiting ranks, grouped by what they issued, the largest group first. They agree if there is one."""
        ranks = defaultdict(list)
        for rank, operation in self.issued.items():
            ranks[signature(operation)].append(rank)
        return sorted(ranks.values(), key=len, reverse=True)


def signature(operation: Operation) -> tuple[object, ...]:
    sized = operation.name in _SAME_SIZE
    return (operation.name, operation.input_elements, operation.dtype) if sized else (operation.name,)


class WaitGraph:
    """The ranks, and the operations in which they wait for each other."""

    def __init__(self, views: Mapping[int, RankView] = {}) -> None:
        self.views = views
        self.frozen = {rank for rank, view in views.items() if view.frozen}
        self.recorded = {rank: view.collectives for rank, view in views.items() if view.collectives}
        self._members = self._find_members()
        self.pending = {rank: self._unfinished(collectives) for rank, collectives in self.recorded.items()}
        self.waits = self._find_waits()
        self.awaiting: dict[int, list[Wait]] = defaultdict(list)  # By the rank that they wait for.
        for wait in self.waits:
            for rank in wait.waits_for:
                self.awaiting[rank].append(wait)

    def state(self, rank: int) -> RankState | None:
        return self.views.get(rank, RankView()).state

    def issued(self, rank: int, group: str) -> int:
        """How many collectives a rank has issued in a group."""
        known = self.recorded[rank].groups.get(group)
        return (known.issued or 0) if known else 0

    def finished(self, rank: int, group: str) -> int:
        pending = (op.seq for op in self.pending[rank] if op.group == group and not op.is_p2p)
        return min(pending, default=self.issued(rank, group) + 1) - 1

    def exchanged(self, wait: Wait) -> tuple[int, int] | None:
        """The elements that an all-to-all's members send and expect, if every member's call is known."""
        first = wait.operation
        calls = list(wait.issued.values())
        for rank in wait.finished:
            calls += self._calls(rank, first)
        is_whole = len(calls) == len(self._members.get(first.group, ())) and len(set(map(signature, calls))) == 1
        if not (is_whole and first.name.startswith(("all_to_all", "alltoall"))):
            return None
        return sum(call.input_elements for call in calls), sum(call.output_elements for call in calls)

    def held_up_by(self, ranks: set[int]) -> set[int]:
        """All that wait for these ranks, directly or through others."""
        reached = frontier = ranks
        while frontier:
            waits = {wait for rank in frontier for wait in self.awaiting.get(rank, ())}
            frontier = {rank for wait in waits for rank in wait.issued} - reached
            reached = reached | frontier
        return reached - ranks

    def _calls(self, rank: int, collective: Operation) -> list[Operation]:
        return [op for op in self.recorded[rank].operations if (op.group, op.seq) == (collective.group, collective.seq)]

    def _find_members(self) -> dict[str, tuple[int, ...]]:
        """gloo's dumps list no members, so there they are the ranks that have used the group."""
        stated: dict[str, tuple[int, ...]] = {}
        users = defaultdict(list)
        for rank, collectives in self.recorded.items():
            for key, group in collectives.groups.items():
                users[key].append(rank)
                if key not in stated and (group.ranges or group.description == "default_pg"):
                    stated[key] = group.members or tuple(self.views)
        return {key: stated.get(key) or tuple(ranks) for key, ranks in users.items()}

    def _unfinished(self, collectives: Collectives) -> list[Operation]:
        """gloo retires a collective that has timed out like one that has finished, but its peers show which it was."""
        pending = [operation for operation in collectives.operations if operation.pending]
        if pending or not collectives.operations or not collectives.operations[-1].group.endswith(GLOO_SUFFIX):
            return pending
        last = collectives.operations[-1]
        for rank in self._members[last.group]:
            if rank in self.recorded:
                theirs = self._calls(rank, last)
                if self.issued(rank, last.group) < last.seq or (theirs and signature(theirs[0]) != signature(last)):
                    return [last]
        return []

    def _find_waits(self) -> list[Wait]:
        """A rank's later collectives in a group stand behind its first, so only that one counts."""
        collectives: dict[tuple[str, int], Wait] = {}
        transfers = []
        for rank, operations in self.pending.items():
            groups, seen = self.recorded[rank].groups, set()
            for operation in operations:
                description = groups[operation.group].description if operation.group in groups else ""
                key = (operation.group, operation.name, operation.peer) if operation.is_p2p else operation.group
                if key in seen:
                    continue
                seen.add(key)
                if not operation.is_p2p:
                    wait = collectives.setdefault((operation.group, operation.seq), Wait(description))
                    wait.issued[rank] = operation
                elif operation.peer is not None:
                    transfers.append(wait := Wait(description, {rank: operation}))
                    (wait.missing if operation.peer in self.recorded else wait.unknown).append(operation.peer)
        for (group, seq), wait in collectives.items():
            for rank in self._members.get(group, ()):
                if rank not in self.recorded:
                    wait.unknown.append(rank)
                elif self.issued(rank, group) < seq:
                    wait.missing.append(rank)
                elif self.finished(rank, group) >= seq:
                    wait.finished.append(rank)
                elif self.pending[rank][0] is not wait.issued.get(rank):
                    wait.queued.append(rank)
        return [*collectives.values(), *transfers]


def graph_of_dumps(dumps: Sequence[Collectives | None]) -> WaitGraph:
    return WaitGraph({rank: RankView(collectives) for rank, collectives in enumerate(dumps)})


def graph_of_heartbeats(ranks: Sequence[RankState], world_size: int) -> WaitGraph:
    """Who waits for whom, as of each rank's last heartbeat."""
    views = dict.fromkeys(range(world_size), RankView())
    newest = max((state.beat.time for state in ranks), default=0)
    any_alive, unheard = any(state.life == "alive" for state in ranks), waiting_unheard(ranks)
    for state in ranks:
        # What counts is whether it ceased to run before the rest did.
        ceased_first = state.is_stopped or newest - state.beat.time > silence_limit_s(state.beat)
        ceased_first |= state.life == "silent" and (any_alive or state.process == "alive")
        if state.rank in unheard:
            views[state.rank] = RankView(None, state, Blocked.UNRECORDED)
        elif ceased_first and state.life not in ("alive", "ended"):
            views[state.rank] = RankView(None, state, _blocked(state), frozen=True)
        else:
            views[state.rank] = RankView(state.beat.collectives, state, _blocked(state))
    return WaitGraph(views)


def waiting_unheard(ranks: Sequence[RankState]) -> set[int]:
    """DeepEP holds the GIL while it waits, which stops the heartbeat too. So where a rank stands still outside all
    communication, those that fell silent before it were waiting for it.
    """
    outside = [state for state in ranks if state.beat.still_s and _blocked(state) == Blocked.NO]
    outside = [state for state in outside if state.beat.collectives and not state.is_in_collective]
    heard_until = max((state.beat.time for state in outside), default=0)
    unheard = set()
    for state in ranks:
        is_silent = heard_until - state.beat.time > 2 * state.beat.interval_s and state.life != "ended"
        may_exchange = state.position.stage in COMM_STAGES or (state.beat.on_gpu and not state.exact)
        if is_silent and may_exchange and not state.is_stopped and state.last_seen_as != "dead":
            unheard.add(state.rank)
    return unheard


def _blocked(state: RankState) -> Blocked:
    position = state.position
    if state.beat.call or position.state == "waiting" or state.failed_in_a_wait:
        return Blocked.IN_CALL
    return Blocked.IN_COMM_STAGE if position.state == "in" and position.stage in COMM_STAGES else Blocked.NO
