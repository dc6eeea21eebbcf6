from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moescope.planning.config import from_dict, load_config, to_dict
from moescope.planning.errors import InputError
from moescope.planning.pipeline_split import by_cost, by_count
from moescope.planning.schedules import chunk_ranks


def sizes(config):
    return [len(chunk) for chunk in config.chunks]


@given(st.integers(1, 16), st.integers(16, 99))
def test_equal_counts_differ_by_at_most_one(chunks, layers):
    counts = by_count(layers, chunks)
    assert sum(counts) == layers and max(counts) - min(counts) <= 1


@given(st.sampled_from([("1f1b", 2), ("1f1b", 4), ("dualpipev", 2)]), st.integers(4, 12), st.integers(0, 60))
def test_the_busiest_rank_has_the_least_that_any_split_gives_it(pipeline, layers, head):
    owners = chunk_ranks(*pipeline)

    def busiest(counts):
        costs = [10 * count for count in counts[:-1]] + [10 * counts[-1] + head]
        return max(sum(cost for cost, owner in zip(costs, owners, strict=True) if owner == rank) for rank in owners)

    every_split = [counts for counts in product(range(1, layers), repeat=len(owners)) if sum(counts) == layers]
    chosen = by_cost([10] * layers, head, owners)
    assert tuple(chosen) in every_split and busiest(chosen) == min(map(busiest, every_split))


def test_the_rank_with_qwen3s_head_gets_fewer_layers():
    # The head has 311 million weights, and a token meets 57 million in a layer, beside attention worth 17 million.
    down, up = sizes(load_config("qwen3-30b-a3b"))[:4], sizes(load_config("qwen3-30b-a3b"))[:3:-1]
    assert [first + second for first, second in zip(down, up, strict=True)] == [9, 13, 13, 13]


def test_a_stored_run_from_before_the_key_was_split_by_count():
    stored = to_dict(load_config("qwen3-30b-a3b"))
    del stored["parallel"]["split"]
    assert sizes(from_dict(stored)) == [6] * 8


def test_a_listed_split_is_taken_as_it_is_or_refused():
    pipeline = ["parallel.pp=2", "parallel.schedule=1f1b"]
    assert load_config("tiny-qwen3", [*pipeline, "parallel.split=[5,3]"]).chunks == (range(5), range(5, 8))
    for wrong in ("[5,4]", "[8]", "[8,0]"):
        with pytest.raises(InputError, match=r"parallel\.split"):
            load_config("tiny-qwen3", [*pipeline, f"parallel.split={wrong}"])
