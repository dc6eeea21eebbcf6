"""Find the ranks at fault in a hang: those that the others wait for, and that wait for nobody."""

from collections.abc import Iterable
from functools import partial
from statistics import mode
from typing import Literal, NamedTuple

from moescope.analysis.live.heartbeats import RankState
from moescope.analysis.live.wait_graph import Blocked, Wait, WaitGraph
from moescope.instrumentation import labels
from moescope.instrumentation.flight_recorder import GLOO_SUFFIX, Operation

Reason = Literal[
    "frozen",  # Its process does not run.
    "absent",  # It runs, and never arrived at a collective.
    "no_record",  # Every other member arrived, and it left no record.
    "device",  # It issued collectives that its peers have finished and it has not.
    "mismatch",  # It issued another collective, or one of another size.
    "sizes",  # The members of an all-to-all send other sizes than they expect. It is the one that sticks, if one does.
    "order",  # It waits in a later collective, without having issued an earlier one.
    "undecided",  # It is one of two sides that disagree, and nothing shows which is right.
    "transfer",  # No rank: all members arrived, and the collective does not finish.
    "everyone",  # No rank: all stand still, and none in a collective.
    "unknown",  # No rank: too few left a record.
]
_ROOTED = ("broadcast", "reduce", "gather", "scatter")  # One member may finish these before another.


class Culprit(NamedTuple):
    rank: int | None
    reason: Reason
    wait: Wait | None = None  # The one that shows it best.


def find_culprits(graph: WaitGraph) -> list[Culprit]:
    """Evidence against a rank by itself comes first. Only where there is none must a cycle be broken."""
    blocked = {rank: view.blocked for rank, view in graph.views.items()}
    idle = [rank for rank, pending in graph.pending.items() if not pending]
    found = _accuse(graph, sorted(graph.frozen), "frozen")
    if Blocked.UNRECORDED in blocked.values():
        return found + _accuse(graph, [rank for rank in idle if blocked[rank] == Blocked.NO], "absent")
    found += _wrong_sizes(graph) or _behind_on_device(graph, by=2)
    found += _mismatched(graph)
    awaited = [rank for rank in idle if rank in graph.awaiting]
    # One that stands in communication may wait in a way that is not recorded, as in DeepEP or a gloo receive.
    least = Blocked.NO if found else min((blocked[rank] for rank in awaited), default=Blocked.NO)
    found += _accuse(graph, [rank for rank in awaited if blocked[rank] == least], "absent")
    found += _absent_but_for_sends(graph, found)
    found += _without_record(graph, found)
    if not found:
        found = _behind_on_device(graph, by=1) or (_in_cycle(graph) if graph.waits else _by_position(graph))
    unique = {culprit.rank: culprit for culprit in reversed(found)}
    return sorted(unique.values(), key=lambda culprit: culprit.rank or 0)


def _accuse(graph: WaitGraph, ranks: Iterable[int], reason: Reason) -> list[Culprit]:
    """Each with the collective that it most clearly misses: the first to begin of those that lack only roots."""

    def clarity(rank: int, wait: Wait) -> tuple[bool, bool, int, int]:
        also_waiting = sum(bool(graph.pending.get(other)) for other in wait.waits_for)
        return rank in wait.queued, wait.operation.is_p2p, also_waiting, wait.operation.issued_ns

    return [
        Culprit(rank, reason, min(graph.awaiting.get(rank, ()), key=partial(clarity, rank), default=None))
        for rank in ranks
    ]


def _behind_on_device(graph: WaitGraph, by: int) -> list[Culprit]:
    """Ranks whose peers have finished `by` more of a group's collectives than they.

    A rank that fails half way through a collective can leave a healthy peer one behind, but never two.
    """
    found = []
    for wait in graph.waits:
        operation = wait.operation
        if not wait.finished or wait.missing or operation.name in _ROOTED or operation.group.endswith(GLOO_SUFFIX):
            continue
        if max(graph.finished(rank, operation.group) for rank in wait.finished) >= operation.seq + by - 1:
            found += [Culprit(rank, "device", wait) for rank in wait.waiting]
    return found


def _wrong_sizes(graph: WaitGraph) -> list[Culprit]:
    """Only the earliest counts: the all-to-all that sends the tokens back takes its sizes from it."""
    for wait in sorted(graph.waits, key=lambda wait: wait.operation.issued_ns):
        if (sizes := graph.exchanged(wait)) and sizes[0] != sizes[1]:
            return [Culprit(wait.waiting[0] if len(wait.waiting) == 1 else None, "sizes", wait)]
    return []


def _mismatched(graph: WaitGraph) -> list[Culprit]:
    found = []
    for wait in graph.waits:
        largest, *others = wait.variants()
        ranks = [rank for variant in others for rank in variant]
        if others and len(others[0]) == len(largest):
            ranks = _side_at_fault(graph, wait, largest, others[0])
        if others and not ranks:
            found += [Culprit(rank, "undecided", wait) for rank in wait.waiting]
        found += [Culprit(rank, "mismatch", wait) for rank in ranks]
    return found


def _side_at_fault(graph: WaitGraph, wait: Wait, *sides: list[int]) -> list[int]:
    """Of two that are equally large, or neither."""
    ahead = [side for side, other in (sides, sides[::-1]) if _went_past(graph, side[0], wait.issued[other[0]])]
    unusual = [side for side in sides if _out_of_order(graph, side[0])]
    return next((suspects[0] for suspects in (ahead, unusual) if len(suspects) == 1), [])


def _only_sends(graph: WaitGraph, rank: int) -> bool:
    return all(operation.name == "send" for operation in graph.pending[rank])


def _absent_but_for_sends(graph: WaitGraph, found: list[Culprit]) -> list[Culprit]:
    """A GPU's send does not hold its host back, so it is no excuse for missing the same collective as a culprit."""
    shared = [c.wait for c in found if c.reason in ("frozen", "absent") and c.wait and not c.wait.operation.is_p2p]
    return [
        Culprit(rank, "absent", wait)
        for wait in dict.fromkeys(shared)
        for rank in wait.missing
        if _on_gpu(graph, rank) and graph.pending[rank] and _only_sends(graph, rank)
    ]


def _without_record(graph: WaitGraph, found: list[Culprit]) -> list[Culprit]:
    """A healthy rank may also fail to leave a record, so that counts only where nothing else explains a wait."""
    named = {culprit.rank for culprit in found if culprit.rank is not None}
    explained = graph.held_up_by(named) | named
    waits = [wait for wait in graph.waits if wait.unknown and not wait.missing and explained.isdisjoint(wait.issued)]
    if 2 * len(graph.pending) >= len(graph.views):
        return _accuse(graph, {rank for wait in waits for rank in wait.unknown}, "no_record")
    return [Culprit(None, "unknown", waits[0])] if waits and not found else []


def _by_position(graph: WaitGraph) -> list[Culprit]:
    """No collective is recorded as waiting. Heartbeats may still show who stands outside communication."""
    blocked = {rank: view.blocked for rank, view in graph.views.items() if view.state}
    least = min(blocked.values(), default=None)
    ranks = [rank for rank, level in blocked.items() if level == least]
    return [Culprit(None, "everyone")] if len(ranks) == len(blocked) > 1 else _accuse(graph, ranks, "absent")


def _in_cycle(graph: WaitGraph) -> list[Culprit]:
    """Every rank that is waited for waits itself."""
    incomplete = [wait for wait in graph.waits if wait.missing and not wait.operation.is_p2p]
    missing = [(rank, wait) for wait in incomplete for rank in wait.missing]
    skipped = [(rank, wait) for rank, wait in missing if _went_past(graph, rank, wait.operation)]
    skippers = {rank for rank, _ in skipped}
    if found := [Culprit(rank, "order", wait) for rank, wait in skipped if skippers.isdisjoint(wait.issued)]:
        return found
    # On a CPU, a rank that computes waits for nothing, whatever it has posted in advance.
    computing = {rank for rank, view in graph.views.items() if view.blocked == Blocked.NO and not _on_gpu(graph, rank)}
    if computing & graph.awaiting.keys() and len(computing) < len(graph.views):
        return _accuse(graph, computing & graph.awaiting.keys(), "absent")
    if not incomplete:
        return [Culprit(None, "transfer", min(graph.waits, key=lambda wait: (bool(wait.queued), bool(wait.missing))))]
    absent = {rank for rank, _ in missing}
    if in_transfers := [rank for rank in absent if all(operation.is_p2p for operation in graph.pending[rank])]:
        sending = [rank for rank in in_transfers if _only_sends(graph, rank)]
        return _accuse(graph, sending or in_transfers, "absent")
    unusual = {rank for rank in absent if _out_of_order(graph, rank)}
    behind = {rank for rank, wait in missing if _behind_its_peers(graph, rank, wait)}
    for ranks in (unusual, behind):
        if ranks and ranks != absent:
            return _accuse(graph, ranks, "order")
    shares = {wait: len(wait.missing) / (len(wait.missing) + len(wait.issued)) for wait in incomplete}
    least = min(shares.values())
    reason: Reason = "order" if least < 0.5 else "undecided"  # The minority is at fault, if there is one.
    return [Culprit(rank, reason, wait) for rank, wait in missing if shares[wait] == least]


def _on_gpu(graph: WaitGraph, rank: int) -> bool:
    """There the host runs ahead, so its position says little about what it waits for. A dump may be of either."""
    state = graph.state(rank)
    return state is None or state.beat.on_gpu


def _went_past(graph: WaitGraph, rank: int, operation: Operation) -> bool:
    """Whether a rank has been through, and left, the stage in which another issued this collective."""
    state, place = graph.state(rank), operation.place
    if state is None or place is None:
        return False
    label, trail = labels.parse(place), state.beat.trail
    if label and label.step is not None and state.position.step > label.step:
        return True
    return "stage=" in place and place in trail and place != trail[-1]


def _out_of_order(graph: WaitGraph, rank: int) -> bool:
    return any(operation.out_of_order for operation in graph.pending[rank])


def _behind_its_peers(graph: WaitGraph, rank: int, wait: Wait) -> bool:
    """Whether the ranks that it waits beside have each done, in their own group of this kind, what it has not."""
    beside = next((other.issued for other in graph.waits if rank in other.issued and not other.operation.is_p2p), {})
    groups = [group for peer in beside if peer != rank for group in graph.recorded[peer].groups.values()]
    counts = [group.issued for group in groups if group.description == wait.description and group.issued is not None]
    return wait.is_named and bool(counts) and mode(counts) >= wait.operation.seq


def first_difference(graph: WaitGraph, rank: int, wait: Wait) -> labels.Label | None:
    """The stage whose collective a rank left out.

    Collectives of equal size pair up whatever they are for, so the job may have gone on for a few more.
    """
    witness = next(other for ranks in wait.variants() for other in ranks if other != rank)

    def places(member: int) -> dict[int, str | None]:
        operations = graph.recorded[member].operations
        return {op.seq: op.place for op in operations if op.group == wait.operation.group and not op.is_p2p}

    expected, actual, seq = places(witness), places(rank), wait.operation.seq
    # Once it has left one out, it issues each collective where the witness issues the next.
    while seq - 1 in expected and actual.get(seq - 1, "") == expected.get(seq):
        seq -= 1
    return labels.parse(expected.get(seq) or "")


def has_skipped(state: RankState, label: str) -> bool:
    """Whether a rank went through this stage without a collective, and issued one in a later stage."""
    trail = state.beat.trail
    issued_in = [operation.place for operation in state.beat.collectives.operations] if state.beat.collectives else []
    went_past = label in trail[:-1] and label not in issued_in
    return went_past and bool(issued_in) and issued_in[-1] in trail[trail.index(label) :]
