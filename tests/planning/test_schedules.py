from collections import Counter, defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moescope.planning.schedules import (
    Backward,
    Forward,
    Overlap,
    Transfer,
    WeightGradients,
    chunk_ranks,
    forward_only,
    in_flight,
    parts,
    schedule,
    with_transfers,
)

KINDS = st.sampled_from(["dualpipev", "1f1b"])


def name(work):
    return type(work).__name__, work.chunk, work.microbatch


def needs(work, chunks):
    """What must be done before a piece of work, from the definition of backpropagation."""
    kind, chunk, microbatch = name(work)
    if kind == "Forward":
        return [("Forward", chunk - 1, microbatch)] if chunk > 0 else []
    if kind == "Backward":
        downstream = [("Backward", chunk + 1, microbatch)] if chunk < chunks - 1 else []
        return [("Forward", chunk, microbatch), *downstream]
    return [("Backward", chunk, microbatch)]


def play(programs, owners):
    """Run the ranks under NCCL's strictest rules, and return what is left of their programs.

    A rank's transfers form one queue, and a message moves only when it heads the queues of both its ends.
    """
    programs = [list(program) for program in programs]
    queues, known = [[] for _ in programs], [set() for _ in programs]
    moved = True
    while moved:
        moved = False
        for rank, (program, queue) in enumerate(zip(programs, queues, strict=True)):
            while program:
                if isinstance(action := program[0], Transfer):
                    assert not action.send or needs(action.work, len(owners))[-1] in known[rank]
                    queue.append(action)
                elif all(need in known[rank] for work in parts(action) for need in needs(work, len(owners))):
                    known[rank] |= {name(work) for work in parts(action)}
                else:
                    break
                program.pop(0)
                moved = True
            if queue and queue[0].send and queues[peer := queue[0].peer][:1] == [Transfer(queue[0].work, rank, False)]:
                known[peer].add(needs(queue.pop(0).work, len(owners))[-1])
                queues[peer].pop(0)
                moved = True
    return [*programs, *queues]


@settings(max_examples=150)
@given(KINDS, st.integers(1, 9), st.integers(1, 40))
def test_each_piece_of_work_is_done_once_in_a_valid_order_without_deadlock(kind, pp, microbatches):
    actions, owners = schedule(kind, pp, microbatches), chunk_ranks(kind, pp)
    done = Counter()
    for rank, program in enumerate(actions):
        for work in (work for action in program for work in parts(action)):
            assert owners[work.chunk] == rank
            done[name(work)] += 1
            if isinstance(work, Backward) and not work.delay:
                done["WeightGradients", work.chunk, work.microbatch] += 1
    assert done == {
        (what, chunk, microbatch): 1
        for what in ("Forward", "Backward", "WeightGradients")
        for chunk in range(len(owners))
        for microbatch in range(microbatches)
    }
    assert not any(play(with_transfers(kind, actions), owners))
    assert not any(play(with_transfers(kind, forward_only(actions)), owners))


def test_the_check_finds_a_deadlock():
    programs = with_transfers("1f1b", schedule("1f1b", 2, 4))
    first, second = [index for index, action in enumerate(programs[1]) if isinstance(action, Transfer)][:2]
    programs[1][first], programs[1][second] = programs[1][second], programs[1][first]
    assert any(play(programs, [0, 1]))


def bubble(kind, pp, microbatches):
    """A rank's idle time, if the forward and each half of the backward of 1 / pp of the model take 2 units."""
    actions, chunks = [list(program) for program in schedule(kind, pp, microbatches)], len(chunk_ranks(kind, pp))
    unit, free, ends = 2 * pp // chunks, defaultdict(int), {}
    while any(actions):
        for rank, program in enumerate(actions):
            if program and all(need in ends for work in parts(program[0]) for need in needs(work, chunks)):
                for work in parts(program.pop(0)):
                    start = max([free[rank], *(ends[need] for need in needs(work, chunks))])
                    units = 2 if isinstance(work, Backward) and not work.delay else 1
                    free[rank] = ends[name(work)] = start + unit * units
    return max(free.values()) - 6 * microbatches


@pytest.mark.parametrize("pp", [2, 4, 8])
def test_bubbles_are_no_larger_than_published(pp):
    assert bubble("1f1b", pp, 4 * pp) == (pp - 1) * 6  # (pp − 1)(F + B)
    assert bubble("dualpipev", pp, 4 * pp) <= (pp - 1) * 2  # (pp − 1)(F&B + B − 3W), of half-sized chunks.


@given(st.integers(1, 8), st.integers(1, 40))
def test_activations_in_flight_do_not_grow_with_the_microbatches(pp, microbatches):
    for kind, most in (("1f1b", pp), ("dualpipev", 2 * pp + 1)):
        programs = schedule(kind, pp, microbatches)
        assert max(sum(held.values()) for program in programs for held in in_flight(program)) <= most


def test_dualpipev_overlaps_without_a_pipeline():
    assert schedule("dualpipev", 1, 2) == [
        [
            Forward(0, 0),
            Forward(1, 0),
            Overlap(Forward(0, 1), Backward(1, 0)),
            Overlap(Forward(1, 1), Backward(0, 0)),
            Backward(1, 1),
            Backward(0, 1, delay=True),
            WeightGradients(0, 1),
        ]
    ]
