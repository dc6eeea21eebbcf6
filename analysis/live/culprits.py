"""Find the ranks at fault in a hang: those that the others wait for, and that wait for nobody."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from moescope.analysis.live.endings import Death
from moescope.analysis.live.wait_graph import Blocked, Wait, WaitGraph
from moescope.instrumentation import labels
from moescope.instrumentation.flight_recorder import GLOO_SUFFIX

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


@dataclass(frozen=True, slots=True)
class Culprit:
    rank: int | None
    reason: Reason
    wait: Wait | None = None  # The one that shows it best.


def find_culprits(graph: WaitGraph) -> list[Culprit]:
    """Evidence against a rank by itself comes first. Only where there is none must a cycle be broken."""
    views = graph.views
    found = [_culprit(graph, rank, "frozen") for rank, view in views.items() if view.frozen]
    if any(view.blocked == Blocked.UNRECORDED for view in views.values()):
        outside = (rank for rank, view in views.items() if view.blocked == Blocked.NO and graph.pending.get(rank) == [])
        return found + [_culprit(graph, rank, "absent") for rank in outside if not views[rank].frozen]
    found += _wrong_sizes(graph) or _behind_on_device(graph, by=2)
    found += _mismatched(graph)
    idle = [rank for rank, pending in graph.pending.items() if not pending and rank in graph.awaiting]
    # One that stands in communication may wait in a way that is not recorded, as in DeepEP or a gloo receive.
    least = Blocked.NO if found else min((views[rank].blocked or Blocked.NO for rank in idle), default=Blocked.NO)
    found += [_culprit(graph, rank, "absent") for rank in idle if (views[rank].blocked or Blocked.NO) <= least]
    found += _absent_but_for_sends(graph, found)
    found += _without_record(graph, found)
    if not found:
        found = _behind_on_device(graph, by=1) or (_in_cycle(graph) if graph.waits else _by_position(graph))
    unique = {culprit.rank: culprit for culprit in reversed(found)}
    return sorted(unique.values(), key=lambda culprit: culprit.rank or 0)


def _culprit(graph: WaitGraph, rank: int, reason: Reason) -> Culprit:
    """With the collective that it is most clearly missing from: the first to begin of those that lack only roots."""

    def clarity(wait: Wait) -> tuple[bool, bool, int, int]:
        also_waiting = sum(bool(graph.pending.get(other)) for other in wait.waits_for)
        return rank in wait.queued, wait.operation.is_p2p, also_waiting, wait.operation.issued_ns

    return Culprit(rank, reason, min(graph.awaiting.get(rank, ()), key=clarity, default=None))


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
        if not others:
            continue
        ranks = [rank for variant in others for rank in variant]
        if len(others[0]) == len(largest):
            sides = (largest, others[0])
            ahead = [side for side, other in (sides, sides[::-1]) if _went_past(graph, side[0], wait, other[0])]
            unusual = [side for side in sides if _out_of_order(graph, side[0])]
            if len(ahead) != 1 and len(unusual) != 1:
                found += [Culprit(rank, "undecided", wait) for rank in wait.waiting]
                continue
            ranks = ahead[0] if len(ahead) == 1 else unusual[0]
        found += [Culprit(rank, "mismatch", wait) for rank in ranks]
    return found


def _only_sends(graph: WaitGraph, rank: int) -> bool:
    return all(operation.name == "send" for operation in graph.pending[rank])


def _absent_but_for_sends(graph: WaitGraph, found: list[Culprit]) -> list[Culprit]:
    """A GPU's send does not hold its host back, so it is no excuse for missing the same collective as a culprit."""
    shared = [c.wait for c in found if c.reason in ("frozen", "absent") and c.wait and not c.wait.operation.is_p2p]
    return [
        Culprit(rank, "absent", wait)
        for wait in {id(wait): wait for wait in shared}.values()
        for rank in wait.missing
        if graph.views[rank].on_gpu and graph.pending[rank] and _only_sends(graph, rank)
    ]


def _without_record(graph: WaitGraph, found: list[Culprit]) -> list[Culprit]:
    """A healthy rank may also fail to leave a record, so that counts only where nothing else explains a wait."""
    named = {culprit.rank for culprit in found if culprit.rank is not None}
    explained = graph.held_up_by(named) | named
    waits = [wait for wait in graph.waits if wait.unknown and not wait.missing and explained.isdisjoint(wait.issued)]
    if waits and not found and 2 * len(graph.pending) < len(graph.views):
        return [Culprit(None, "unknown", waits[0])]
    ranks = {rank for wait in waits for rank in wait.unknown} if 2 * len(graph.pending) >= len(graph.views) else set()
    return [_culprit(graph, rank, "no_record") for rank in ranks]


def _by_position(graph: WaitGraph) -> list[Culprit]:
    """No collective is recorded as waiting. Heartbeats may still show who stands outside communication."""
    blocked = {rank: view.blocked for rank, view in graph.views.items() if view.blocked is not None}
    if not blocked:
        return []
    ranks = [rank for rank, level in blocked.items() if level == min(blocked.values())]
    if len(ranks) == len(blocked) > 1:
        return [Culprit(None, "everyone")]
    return [Culprit(rank, "absent") for rank in ranks]


def _in_cycle(graph: WaitGraph) -> list[Culprit]:
    """Every rank that is waited for waits itself."""
    incomplete = [wait for wait in graph.waits if wait.missing and not wait.operation.is_p2p]
    skipped = [(rank, wait) for wait in incomplete for rank in wait.missing if _went_past(graph, rank, wait)]
    skippers = {rank for rank, _ in skipped}
    if found := [Culprit(rank, "order", wait) for rank, wait in skipped if skippers.isdisjoint(wait.issued)]:
        return found
    # On a CPU, a rank that computes waits for nothing, whatever it has posted in advance.
    computing = [rank for rank in graph.awaiting if _computes(graph, rank)]
    if computing and not all(_computes(graph, rank) for rank in graph.views):
        return [_culprit(graph, rank, "absent") for rank in computing]
    absent = sorted({rank for wait in incomplete for rank in wait.missing})
    in_transfers = [rank for rank in absent if all(operation.is_p2p for operation in graph.pending[rank])]
    if in_transfers:
        sending = [rank for rank in in_transfers if _only_sends(graph, rank)]
        return [_culprit(graph, rank, "absent") for rank in sending or in_transfers]
    if not incomplete:
        return [Culprit(None, "transfer", min(graph.waits, key=lambda wait: (bool(wait.queued), bool(wait.missing))))]
    unusual = [rank for rank in absent if _out_of_order(graph, rank)]
    behind = [rank for wait in incomplete for rank in wait.missing if _behind_its_peers(graph, rank, wait)]
    for ranks in (unusual, behind):
        if 0 < len(set(ranks)) < len(absent):
            return [_culprit(graph, rank, "order") for rank in ranks]
    return _minority(incomplete)


def _computes(graph: WaitGraph, rank: int) -> bool:
    view = graph.views.get(rank)
    return view is not None and view.blocked == Blocked.NO and not view.on_gpu


def _went_past(graph: WaitGraph, rank: int, wait: Wait, witness: int | None = None) -> bool:
    """Whether a rank has been through, and left, the stage in which another issued this collective."""
    view, place = graph.views[rank], (wait.operation if witness is None else wait.issued[witness]).place
    label = labels.parse(place or "")
    if label and label.step is not None and view.step is not None and view.step > label.step:
        return True
    return place is not None and "stage=" in place and place in view.trail and place != view.trail[-1]


def _out_of_order(graph: WaitGraph, rank: int) -> bool:
    return any(operation.out_of_order for operation in graph.pending[rank])


def _behind_its_peers(graph: WaitGraph, rank: int, wait: Wait) -> bool:
    """Whether the ranks that it waits beside have each done, in their own group of this kind, what it has not."""
    fellow_waiters = next(
        (other.issued for other in graph.waits if rank in other.issued and not other.operation.is_p2p), {}
    )
    counts = Counter(
        count for peer in fellow_waiters if peer != rank for count in _counts(graph, peer, wait.description)
    )
    named = wait.description not in ("", "undefined")
    return named and bool(counts) and counts.most_common(1)[0][0] >= wait.operation.seq


def _counts(graph: WaitGraph, rank: int, description: str) -> Iterable[int]:
    collectives = graph.views[rank].collectives
    groups = collectives.groups.values() if collectives else ()
    return (group.issued for group in groups if group.description == description and group.issued is not None)


def _minority(incomplete: list[Wait]) -> list[Culprit]:
    def share(wait: Wait) -> float:
        return len(wait.missing) / (len(wait.missing) + len(wait.issued))

    clearest = [wait for wait in incomplete if share(wait) == min(map(share, incomplete))]
    reason: Reason = "order" if share(clearest[0]) < 0.5 else "undecided"
    return [Culprit(rank, reason, wait) for wait in clearest for rank in wait.missing]


def first_difference(graph: WaitGraph, culprit: Culprit) -> str | None:
    """The label of the stage whose collective a rank left out.

    Collectives of equal size pair up whatever they are for, so the job may have gone on for a few more.
    """
    if culprit.wait is None or culprit.rank is None or not (witnesses := set(culprit.wait.issued) - {culprit.rank}):
        return None
    witness = next(rank for ranks in culprit.wait.variants() for rank in ranks if rank in witnesses)
    operation = culprit.wait.issued[witness]

    def places(rank: int) -> dict[int, str | None]:
        collectives = graph.views[rank].collectives
        operations = collectives.operations if collectives else []
        return {op.seq: op.place for op in operations if op.group == operation.group and not op.is_p2p}

    expected, actual, seq = places(witness), places(culprit.rank), operation.seq
    # Once it has left one out, it issues each collective where the witness issues the next.
    while seq - 1 in expected and actual.get(seq - 1, "") == expected.get(seq):
        seq -= 1
    return expected.get(seq)


def skipped_before_abort(graph: WaitGraph, deaths: Sequence[Death]) -> tuple[int, Death] | None:
    """A rank that left out a collective, and the one that died of it.

    gloo aborts whichever rank receives more bytes than it expects, and that may be the healthy one.
    """
    for death in deaths:
        position = death.state.position
        if not (death.aborted and position.state == "in"):
            continue
        for rank, view in graph.views.items():
            issued_in = [operation.place for operation in view.collectives.operations] if view.collectives else []
            went_past = position.label in view.trail[:-1] and position.label not in issued_in
            if went_past and issued_in and issued_in[-1] in view.trail[view.trail.index(position.label) :]:
                return rank, death
    return None
