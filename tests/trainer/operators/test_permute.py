import torch
from hypothesis import given
from hypothesis import strategies as st

from moescope.trainer.operators import dispatch, permute
from moescope.trainer.parallel.exchange import sort_locally


def test_a_layout_worked_by_hand():
    ids = torch.tensor([[2, 0], [-1, 2], [2, -1]])
    order, group_ends = sort_locally(ids, dispatch.ExpertLayout(1, 3), align=2, all_filled=False)
    assert group_ends.tolist() == [2, 2, 6]
    assert order.sources.tolist() == [1, -1, 0, 3, 4, -1]
    assert order.slots.tolist() == [[2, 0], [-1, 3], [4, -1]]
    rows, weights = permute.scatter(torch.tensor([[10], [20], [30]]), torch.tensor([[1, 2], [3, 4], [5, 6]]), order)
    assert rows.flatten().tolist() == [10, 0, 10, 20, 30, 0]
    assert weights.tolist() == [2, 0, 1, 4, 5, 0]


def test_a_token_goes_once_to_a_rank_with_several_of_its_experts():
    layout = dispatch.expert_layout([[3, 0], [1, 2]], torch.device("cpu"))
    ids, counts = torch.tensor([[1, 0, 2], [-1, 3, 0]]), torch.empty(2, 3, dtype=torch.int32)
    dispatch.count_by_rank(ids, layout, counts)
    assert counts.tolist() == [[1, 2, 2], [1, 1, 1]]
    assert dispatch.sort_by_rank(ids, layout, counts).slots.tolist() == [[2, 0, -1], [-1, 1, -1]]


@given(st.lists(st.lists(st.integers(-1, 4), min_size=3, max_size=3)), st.sampled_from([1, 4, 128]), st.booleans())
def test_each_slot_gets_one_row_in_its_group_and_every_row_is_in_a_group(slots, align, room_for_all):
    ids, flat = torch.tensor(slots, dtype=torch.int64).view(-1, 3), [group for token in slots for group in token]
    order, group_ends = sort_locally(ids, dispatch.ExpertLayout(1, 5), align, room_for_all)
    ends = group_ends.tolist()
    assert all(end % align == 0 for end in ends)
    assert ends[-1] == len(order.sources)
    for group, sources in enumerate(order.sources.tensor_split(ends[:-1])):
        chosen = [slot for slot, named in enumerate(flat) if named == group]
        assert sources.tolist() == chosen + [-1] * (len(sources) - len(chosen))
    assert [
        row >= 0 and int(order.sources[row]) == slot for slot, row in enumerate(order.slots.flatten().tolist())
    ] == [group >= 0 for group in flat]
