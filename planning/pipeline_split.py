"""Which layers each chunk of a pipeline gets: `parallel.split`."""

from functools import lru_cache
from itertools import accumulate, pairwise, product
from typing import Literal

from moescope.planning.architecture import Architecture
from moescope.planning.counts import attention_work, first_alike, head_work, mlp_work
from moescope.planning.schedules import ScheduleName, chunk_ranks

Split = Literal["cost", "count"] | tuple[int, ...]


@lru_cache(maxsize=256)
def split_layers(split: Split, arch: Architecture, seq_len: int, kind: ScheduleName, pp: int) -> tuple[range, ...]:
    owners = chunk_ranks(kind, pp)
    match split:
        case "count":
            sizes = by_count(arch.num_layers, len(owners))
        case "cost":
            sizes = by_cost(_layer_flops(arch, seq_len), head_work(arch, 1).flops, owners)
        case _:
            sizes = list(split)
    return tuple(range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0)))


def by_count(layers: int, chunks: int) -> list[int]:
    """Spare layers go to the middle, since the ends also have the embedding and the head."""
    shortest, spare = divmod(layers, chunks)
    first_long = (chunks - spare) // 2
    return [shortest + (first_long <= chunk < first_long + spare) for chunk in range(chunks)]


def by_cost(layer_costs: list[float], head_cost: float, owners: list[int]) -> list[int]:
    """From equal counts, move a layer at a time from the busiest rank to the idlest, for as long as that helps.

    The busiest rank sets the pace of the whole pipeline. The head can be worth several layers.
    """
    cost_before = list(accumulate(layer_costs, initial=0.0))

    def costs(sizes: list[int]) -> tuple[list[float], list[float]]:
        """Of each rank, and of each chunk."""
        of_chunk = [cost_before[stop] - cost_before[start] for start, stop in pairwise(accumulate(sizes, initial=0))]
        of_chunk[-1] += head_cost
        of_rank = [0.0] * (max(owners) + 1)
        for rank, cost in zip(owners, of_chunk, strict=True):
            of_rank[rank] += cost
        return of_rank, of_chunk

    def busiest_first(sizes: list[int]) -> tuple[list[float], list[float]]:
        of_rank, of_chunk = costs(sizes)
        return sorted(of_rank, reverse=True), sorted(of_chunk, reverse=True)

    sizes = by_count(len(layer_costs), len(owners))
    while True:
        of_rank, _ = costs(sizes)
        busiest, idlest = of_rank.index(max(of_rank)), of_rank.index(min(of_rank))
        givers = [chunk for chunk, rank in enumerate(owners) if rank == busiest and sizes[chunk] > 1]
        takers = [chunk for chunk, rank in enumerate(owners) if rank == idlest]
        moves = [
            [size - (chunk == giver) + (chunk == taker) for chunk, size in enumerate(sizes)]
            for giver, taker in product(givers, takers)
        ]
        best = min(moves, key=busiest_first, default=sizes)
        if busiest_first(best)[0] >= busiest_first(sizes)[0]:
            return sizes
        sizes = best


def _layer_flops(arch: Architecture, seq_len: int) -> list[float]:
    """For one token, in whole numbers, so that layers of one kind cost exactly the same."""
    experts = mlp_work(arch, arch.experts_per_token, 0).flops
    flops = {
        layer: round(attention_work(arch, layer, 1, seq_len).flops + (experts if arch.is_moe(layer) else 0))
        for layer in set(first_alike(arch))
    }
    return [flops[layer] for layer in first_alike(arch)]
