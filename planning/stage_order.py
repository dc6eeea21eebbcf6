"""The order in which a rank runs the stages of one action of its schedule. Prediction and the memory estimate read it.

The two passes of an `Overlap` take turns: one hands over when it has started an all-to-all, as in the executor.
"""

from collections.abc import Collection, Iterator
from itertools import zip_longest
from typing import NamedTuple

from moescope.planning.schedules import Action, Backward, Forward, Part, WeightGradients, parts

Pass = Forward | Backward | WeightGradients
ENTER, LEAVE = "enter", "leave"  # No stages: they mark where a pass begins a part, and where it is done with it.


class Visit(NamedTuple):
    work: Pass
    part: Part
    stage: str
    phase: str


def stage_order(
    action: Action, chunks: dict[int, list[Part]], moe_layers: Collection[int], exchanges: bool
) -> Iterator[Visit]:
    """`exchanges` says whether tokens travel between ranks. If not, there is no dispatch or combine."""
    passes = [_turns(work, chunks[work.chunk], moe_layers, exchanges) for work in reversed(parts(action))]
    for turn in zip_longest(*passes, fillvalue=[]):
        for visits in turn:
            yield from visits


def part_order(
    action: Action, chunks: dict[int, list[Part]], moe_layers: Collection[int], exchanges: bool
) -> list[tuple[Pass, Part]]:
    """The parts that an action's passes go through, in the order in which they begin them."""
    visits = stage_order(action, chunks, moe_layers, exchanges)
    return [(visit.work, visit.part) for visit in visits if visit.stage == ENTER]


def _turns(work: Pass, chunk: list[Part], moe_layers: Collection[int], exchanges: bool) -> list[list[Visit]]:
    turns: list[list[Visit]] = [[]]
    for part in chunk if isinstance(work, Forward) else reversed(chunk):
        turns[-1].append(Visit(work, part, ENTER, ""))
        first, *later = _part_turns(work, part, part in moe_layers, exchanges)
        turns[-1] += [Visit(work, part, stage, phase) for stage, phase in first]
        turns += [[Visit(work, part, stage, phase) for stage, phase in turn] for turn in later]
        turns[-1].append(Visit(work, part, LEAVE, ""))
    return turns


def _part_turns(work: Pass, part: Part, is_moe: bool, exchanges: bool) -> list[list[tuple[str, str]]]:
    """One part's stages with their phases, cut where the pass waits for an all-to-all."""
    if isinstance(work, WeightGradients):
        if isinstance(part, str):
            return [[]]
        return [[("mlp", "w"), ("attention", "w")] if is_moe else [("attention", "w")]]
    phase = "f" if isinstance(work, Forward) else "b"
    if not is_moe:
        return [[(part if isinstance(part, str) else "attention", phase)]]
    if not exchanges:
        stages = ["attention", "mlp", "aggregate"] if phase == "f" else ["aggregate", "mlp", "attention"]
        return [[(stage, phase) for stage in stages]]
    if isinstance(work, Forward):
        return [[("attention", "f"), ("dispatch", "f")], [("mlp", "f"), ("combine", "f")], [("aggregate", "f")]]
    # The tokens' gradients are sent first, and the experts' weight gradients overlap with that all-to-all.
    meanwhile = [] if work.delay else [("mlp", "w")]
    return [[("aggregate", "b"), ("combine", "b")], [("mlp", "b"), ("dispatch", "b"), *meanwhile], [("attention", "b")]]
