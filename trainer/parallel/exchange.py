"""Expert parallelism: a token travels once to each rank that holds any of its experts, and their sum travels back.

A forward and a backward take five all-to-alls: the counts, the tokens with their weights and ids, the outputs, and the
gradients of the last two. Nothing is dropped and nothing is padded.
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from moescope.trainer.operators import dispatch, permute
from moescope.trainer.operators.dispatch import ExpertLayout
from moescope.trainer.operators.permute import Permutation

# With fewer rows than this the compiler would specialise on the number, and compile the experts again.
MIN_ROWS = 2


def all_to_all(output: Tensor, tensor: Tensor, receive: list[int], send: list[int], group: ProcessGroup) -> Tensor:
    """Send `send[r]` rows to rank r. All that expert parallelism communicates passes through here.

    Not `async_op=True`: NCCL would run that on a stream of its own, and not on the caller's, which has priority.
    """
    dist.all_to_all_single(output, tensor, receive, send, group)
    return output


def sort_locally(expert_ids: Tensor, layout: ExpertLayout, align: int, all_filled: bool) -> tuple[Permutation, Tensor]:
    """With all experts here nothing travels. The host asks how many slots are filled only if some may not be."""
    counts = expert_ids.new_empty(1, layout.per_rank + 1, dtype=torch.int32)
    dispatch.count_by_rank(expert_ids, layout, counts)
    assignments = expert_ids.numel() if all_filled else sum(counts.tolist()[0][:-1])
    return dispatch.sort_by_expert(expert_ids, layout, 0, counts, max(assignments, MIN_ROWS), align)


class Exchange:
    """One microbatch's trip through one layer's experts. `dispatch` works out the routes, which the rest follow."""

    def __init__(self, layout: ExpertLayout, group: ProcessGroup, align: int) -> None:
        self.layout, self.group, self.align = layout, group, align

    def dispatch(self, tokens: Tensor, weights: Tensor, expert_ids: Tensor) -> tuple[Tensor, Permutation, Tensor]:
        """The message with the tokens that chose this rank's experts, their order by expert, and the groups' ends."""
        layout = self.layout
        counts = expert_ids.new_empty(2, layout.ranks, layout.per_rank + 1, dtype=torch.int32)
        outgoing, incoming = counts.unbind()
        dispatch.count_by_rank(expert_ids, layout, outgoing)
        all_to_all(incoming, outgoing, [1] * layout.ranks, [1] * layout.ranks, self.group)
        slots, sources = dispatch.sort_by_rank(expert_ids, layout, outgoing)

        # For each peer, the assignments of each expert of the receiver, and then the tokens.
        self.sent_counts, self.received_counts = counts.tolist()  # The one host sync.
        self.send = [row[-1] for row in self.sent_counts]
        self.receive = [row[-1] for row in self.received_counts]
        assignments = sum(map(sum, self.received_counts)) - sum(self.receive)

        self.by_rank = Permutation(slots, sources[: sum(self.send)])
        self.columns = dispatch.Message(tokens.shape[1], expert_ids.shape[1])
        message = self._to_experts(dispatch.pack(tokens, weights, expert_ids, layout, self.by_rank.sources))
        places, by_place = self.columns.places(message), ExpertLayout(layout.ranks, layout.per_rank)
        rank, rows = self.group.rank(), max(assignments, MIN_ROWS)
        return message, *dispatch.sort_by_expert(places, by_place, rank, incoming, rows, self.align)

    def combine(self, outputs: Tensor) -> Tensor:
        """From a row for each token that came to a row for each of this rank's: the sum over the ranks it went to."""
        return permute.gather_tokens(self._from_experts(outputs), self.by_rank.slots)

    def combine_backward(self, gradient: Tensor) -> Tensor:
        return self._to_experts(permute.scatter_tokens(gradient, self.by_rank.sources, self.columns.k))

    def dispatch_backward(self, d_message: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of this rank's tokens and of their weights."""
        return dispatch.pack_backward(self._from_experts(d_message), self.by_rank.slots, self.columns)

    def _to_experts(self, rows: Tensor) -> Tensor:
        return all_to_all(rows.new_empty(sum(self.receive), rows.shape[1]), rows, self.receive, self.send, self.group)

    def _from_experts(self, rows: Tensor) -> Tensor:
        return all_to_all(rows.new_empty(sum(self.send), rows.shape[1]), rows, self.send, self.receive, self.group)
