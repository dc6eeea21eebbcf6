"""Pipeline schedules as plain data: for each rank, a list of actions in the order in which it takes them.

The layers are cut into chunks that a microbatch passes in order. 1F1B gives each rank one chunk. DualPipeV cuts twice
as many and folds them into a V, so that rank r holds chunks r and 2·pp − 1 − r, and rank 0 both ends of the model.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

ScheduleName = Literal["dualpipev", "1f1b"]
Part = int | str  # A layer's index, "embed" or "head".


@dataclass(frozen=True, slots=True)
class Forward:
    chunk: int
    microbatch: int


@dataclass(frozen=True, slots=True)
class Backward:
    chunk: int
    microbatch: int
    delay: bool = False  # Leave the weights' gradients to a later `WeightGradients`.


@dataclass(frozen=True, slots=True)
class WeightGradients:
    chunk: int
    microbatch: int


@dataclass(frozen=True, slots=True)
class Overlap:
    """A forward and a backward interleaved stage by stage, each communicating under the other's compute."""

    forward: Forward
    backward: Backward


@dataclass(frozen=True, slots=True)
class Transfer:
    """Start to send, or to receive, the input of `work`: an activation for a forward, a gradient for a backward."""

    work: Forward | Backward
    peer: int
    send: bool


Action = Forward | Backward | WeightGradients | Overlap


def chunk_ranks(kind: ScheduleName, pp: int) -> list[int]:
    """The pipeline rank of each chunk."""
    return [*range(pp), *reversed(range(pp))] if kind == "dualpipev" else list(range(pp))


def chunk_parts(kind: ScheduleName, chunks: Sequence[range], rank: int) -> dict[int, list[Part]]:
    """The chunks of one pipeline rank, each with its parts in the order of the forward. `chunks` has all layers."""
    parts: list[list[Part]] = [list(layers) for layers in chunks]
    parts[0].insert(0, "embed")
    parts[-1].append("head")
    owners = chunk_ranks(kind, len(chunks) // 2 if kind == "dualpipev" else len(chunks))
    return {chunk: parts[chunk] for chunk, owner in enumerate(owners) if owner == rank}


def schedule(kind: ScheduleName, pp: int, microbatches: int) -> list[list[Action]]:
    """One training step: the actions of each pipeline rank."""
    match kind:
        case "dualpipev":
            # The pattern needs 2·pp microbatches. With fewer, leaving out the others' work keeps the order valid.
            full = max(microbatches, 2 * pp)
            return [list(_first(microbatches, _dualpipev(pp, rank, full))) for rank in range(pp)]
        case "1f1b":
            return [list(_one_f_one_b(pp, rank, microbatches)) for rank in range(pp)]


def forward_only(actions: list[list[Action]]) -> list[list[Action]]:
    return [[work for action in rank for work in parts(action) if isinstance(work, Forward)] for rank in actions]


def parts(action: Action) -> tuple[Forward | Backward | WeightGradients, ...]:
    return (action.forward, action.backward) if isinstance(action, Overlap) else (action,)


def in_flight(actions: list[Action]) -> Iterator[dict[int, int]]:
    """For each action of a rank, how many microbatches' activations each chunk holds at most while it runs."""
    held: dict[int, int] = {}
    for action in actions:
        for work in parts(action):
            held.setdefault(work.chunk, 0)
            if isinstance(work, Forward):
                held[work.chunk] += 1
        yield dict(held)
        for work in parts(action):
            if isinstance(work, WeightGradients) or (isinstance(work, Backward) and not work.delay):
                held[work.chunk] -= 1


def with_transfers(kind: ScheduleName, actions: list[list[Action]]) -> list[list[Action | Transfer]]:
    """Add the sends and receives.

    NCCL pairs messages by order alone, and a send holds up its stream until the peer receives. So both ends start all
    transfers in one global order: that of a trial run in which each piece of work takes one unit of time. A receive
    starts before the action during which its message will be sent.
    """
    owners = chunk_ranks(kind, len(actions))
    starts = _trial_run(actions, len(owners))
    timed: list[list[tuple[tuple, Action | Transfer]]] = [[] for _ in actions]
    for rank, program in enumerate(actions):
        for start, action in zip(starts[rank], program, strict=True):
            timed[rank].append(((start, 1), action))
            sent = start + len(parts(action))
            for place, work in enumerate(parts(action)):
                fed = _fed_by(work, len(owners))
                if fed is None or (peer := owners[fed.chunk]) == rank:
                    continue
                order = (sent, rank, place)
                busy = zip(starts[peer], actions[peer], strict=True)
                posted = next((at for at, other in busy if at < sent < at + len(parts(other))), sent)
                timed[rank].append(((sent, 0, order), Transfer(fed, peer, send=True)))
                timed[peer].append(((posted, 0, order), Transfer(fed, rank, send=False)))
    return [[action for _, action in sorted(program, key=lambda pair: pair[0])] for program in timed]


def _fed_by(work: Forward | Backward | WeightGradients, chunks: int) -> Forward | Backward | None:
    """The work of the neighbouring chunk that takes this one's output."""
    match work:
        case Forward(chunk, microbatch) if chunk + 1 < chunks:
            return Forward(chunk + 1, microbatch)
        case Backward(chunk, microbatch) if chunk > 0:
            return Backward(chunk - 1, microbatch)
    return None


def _trial_run(actions: list[list[Action]], chunks: int) -> list[list[int]]:
    """When each action starts, if it waits only for its rank and for its inputs."""
    starts: list[list[int]] = [[] for _ in actions]
    free = [0] * len(actions)
    arrived: dict[tuple[type, int, int], int] = {}
    for _ in range(sum(map(len, actions))):
        for rank, program in enumerate(actions):
            while len(starts[rank]) < len(program):
                works = parts(program[len(starts[rank])])
                inputs = [
                    arrived.get((type(work), work.chunk, work.microbatch), -1)
                    for work in works
                    if (type(work), work.chunk)
                    not in ((Forward, 0), (Backward, chunks - 1), (WeightGradients, work.chunk))
                ]
                if -1 in inputs:
                    break
                starts[rank].append(max([free[rank], *inputs]))
                free[rank] = starts[rank][-1] + len(works)
                for fed in filter(None, (_fed_by(work, chunks) for work in works)):
                    arrived[type(fed), fed.chunk, fed.microbatch] = free[rank]
    return starts


def _one_f_one_b(pp: int, rank: int, microbatches: int) -> Iterator[Action]:
    lead = pp - 1 - rank
    for microbatch in range(microbatches + lead):
        if microbatch < microbatches:
            yield Forward(rank, microbatch)
        if microbatch >= lead:
            yield Backward(rank, microbatch - lead)


def _dualpipev(pp: int, rank: int, microbatches: int) -> Iterator[Action]:
    """DeepSeek's DualPipe cut in half: fill both legs of the V, overlap in the steady state, then drain."""
    down, up, below = rank, 2 * pp - 1 - rank, pp - 1 - rank
    forwards = {chunk: iter(range(microbatches)) for chunk in (down, up)}
    backwards = {chunk: iter(range(microbatches)) for chunk in (down, up)}
    delayed: deque[WeightGradients] = deque()

    def forward(chunk: int) -> Forward:
        return Forward(chunk, next(forwards[chunk]))

    def backward(chunk: int, delay: bool = False) -> Backward:
        work = Backward(chunk, next(backwards[chunk]), delay)
        if delay:
            delayed.append(WeightGradients(chunk, work.microbatch))
        return work

    for _ in range(2 * below):
        yield forward(down)
    for _ in range(rank + 1):
        yield from (forward(down), forward(up))
    for _ in range(below):
        yield from (backward(up, delay=True), delayed.popleft(), forward(up))
    for turn in range(microbatches - 2 * pp + rank + 1):
        if turn == 0 and below == 0 and pp > 1:  # The tip of the V would wait for the first gradient: work meanwhile.
            yield from (forward(down), backward(up))
        else:
            yield Overlap(forward(down), backward(up))
        yield Overlap(forward(up), backward(down))
    for _ in range(below):
        yield from (backward(up), Overlap(forward(up), backward(down)))
    # From half way through the drain, input gradients are sent on first, and weight gradients fill the later bubbles.
    for turn in range(2 * (rank + 1)):
        yield backward(down if turn % 2 else up, delay=turn > rank)
    for _ in range(below):
        yield from (delayed.popleft(), backward(down, delay=True))
    yield from delayed


def _first(microbatches: int, actions: Iterator[Action]) -> Iterator[Action]:
    """Only the work of the first `microbatches` microbatches."""
    for action in actions:
        kept = [work for work in parts(action) if work.microbatch < microbatches]
        yield from [action] if len(kept) == 2 else kept
