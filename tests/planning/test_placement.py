import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moescope.planning.errors import InputError
from moescope.planning.placement import MAX_BYTES, Placement, parse_placement, read_placement, write_placement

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
        ('"ep": 2', '"ep": 2, "EP": 4', "stands twice"),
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
