import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moescope.planning.errors import InputError
from moescope.planning.placement import MAX_BYTES, Placement, parse_placement, read_placement, write_placement
from tests.linear_programme import LAYERS
from tests.support import ROOT

TEXT = '{"ep": 2,\n\n "layers": {"3": [[0, 3], [1, 2]]}}\n'
CLEAN = Placement(2, {3: [[0, 3], [1, 2]]})


def read(tmp_path, content):
    (tmp_path / "p.json").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_placement(tmp_path / "p.json")


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n"),
        TEXT.upper(),
        TEXT.replace("2", "2.0"),
    ],
)
def test_a_placement_reads_the_same_however_it_was_saved(tmp_path, content):
    assert read(tmp_path, content) == CLEAN


def test_layers_that_are_left_out_keep_the_default_and_the_file_reads_back(tmp_path):
    assert (CLEAN.ranks(3, 4), CLEAN.ranks(2, 4)) == ([0, 1, 1, 0], [0, 0, 1, 1])
    write_placement(CLEAN, tmp_path / "p.json")
    assert json.loads((tmp_path / "p.json").read_text()) == {"format": 1} | json.loads(TEXT)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[1, 2]", "[1, 4]", "layer 3 names expert 4, outside 0 to 3"),
        ("[1, 2]", "[1, 1]", "layer 3 places expert 1 2 times"),
        ("[1, 2]", "[1]", "equally many"),
        ("[1, 2]", "[true, 2]", "names expert True"),
        ('"ep": 2', '"ep": 4', "lists 2 ranks, but ep is 4"),
        ('"ep": 2', '"ep": 2, "EP": 4', "appears twice"),
        ('"ep": 2', '"ep": 2, "format": 3', "has format 3"),
        ('"3"', '"three"', "not a layer's number"),
        ("[1, 2]", "[" * 100_000, "cannot be read"),
        ("[1, 2]", " " * MAX_BYTES, "over 16 MB"),
    ],
    ids=range(10),
)
def test_a_wrong_placement_is_refused_with_its_place(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, TEXT.replace(old, new))


@pytest.mark.parametrize("model", [{"ep": 4}, {"num_experts": 8}, {"moe_layers": [0, 1]}])
def test_a_placement_for_another_mesh_or_model_is_refused(model):
    with pytest.raises(InputError, match="Make one for this model"):
        CLEAN.check("p.json", **({"ep": 2, "num_experts": 4, "moe_layers": [3]} | model))


VALUES = st.recursive(st.none() | st.integers(-1, 3) | st.floats() | st.text(max_size=2), st.lists, max_leaves=6)


@given(st.integers(1, 2) | VALUES, st.dictionaries(st.sampled_from(["0", "00", "²", "-1", ""]), VALUES))
def test_any_json_gives_a_whole_placement_or_a_message(ep, layers):
    try:
        placement = parse_placement({"ep": ep, "layers": layers}, "p.json")
    except InputError as error:
        assert str(error).startswith("p.json")
    else:
        for ranks in placement.layers.values():
            experts = ep * (len(ranks[0]) - placement.spare)
            assert {expert for held in ranks for expert in held} == set(range(experts))


WITH_COPIES = Placement(2, {3: [[0, 3, 1], [1, 2, 0]]}, spare=1)


def test_copies_make_format_2_and_need_not_be_stated(tmp_path):
    write_placement(WITH_COPIES, tmp_path / "p.json")
    stored = json.loads((tmp_path / "p.json").read_text())
    assert stored == {"format": 2, "ep": 2, "spare": 1, "layers": {"3": [[0, 3, 1], [1, 2, 0]]}}
    assert parse_placement(stored, "p") == parse_placement({"ep": 2, "layers": stored["layers"]}, "p") == WITH_COPIES
    assert (WITH_COPIES.experts(3, 4), WITH_COPIES.copies(3, 4)) == (CLEAN.layers[3], [[1], [0]])
    assert (WITH_COPIES.without_copies(4), WITH_COPIES.copies(2, 4)) == (CLEAN, [[], []])


def test_the_kept_file_of_format_2_opens():
    placement = read_placement(ROOT / "tests/fixtures/placement-2/placement.json")
    assert (placement.ep, placement.spare) == (2, 1)
    assert [len(set(held)) for held in placement.held(1, 4)] == [3, 3] and sorted(placement.ranks(1, 4)) == [0, 0, 1, 1]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(LAYERS, st.randoms())
def test_homes_are_found_in_whatever_order_a_rank_lists_its_experts(layer, random):
    held, experts = [random.sample(row, len(row)) for row in layer[0].tolist()], layer[1].shape[1]
    homes = parse_placement({"ep": len(held), "layers": {"0": held}}, "p").experts(0, experts)
    assert sorted(expert for rank in homes for expert in rank) == list(range(experts))
    assert all(len(home) * len(held) == experts and {*home} <= {*row} for home, row in zip(homes, held, strict=True))


@pytest.mark.parametrize(
    ("header", "ranks", "message"),
    [
        ({"format": 1}, [[0, 3, 1], [1, 2, 0]], "2 times, and expert 4 nowhere"),
        ({}, [[0, 3, 0], [1, 2, 0]], "places expert 0 2 times on rank 0"),
        ({"spare": 1}, [[0, 3, 1], [1, 3, 0]], "expert 2 nowhere"),
        ({"spare": 3}, [[0, 3, 1], [1, 2, 0]], "leaves none"),
        ({"spare": -1}, [[0, 3, 1], [1, 2, 0]], "not a number of copies"),
    ],
)
def test_wrong_copies_are_refused(header, ranks, message):
    with pytest.raises(InputError, match=message):
        parse_placement({"ep": 2, "layers": {"3": ranks}} | header, "p.json")


def test_a_rank_with_nothing_to_call_a_copy_is_no_placement_for_the_trainer():
    placement = parse_placement({"ep": 3, "layers": {"0": [[0, 1, 2], [3, 4, 5], [3, 4, 5]]}}, "p.json")
    with pytest.raises(InputError, match="2 experts of its own and 1 copies"):
        placement.experts(0, 6)
