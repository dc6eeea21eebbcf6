"""Each rank's peak memory, predicted before launch by adding up the tensors that are alive at each moment of a step."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from math import log2, prod
from typing import NamedTuple

import numpy as np

from moescope.planning.activations import part_activations
from moescope.planning.config import Config
from moescope.planning.config_keys import Recompute
from moescope.planning.counts import Shapes, first_alike, layer_shapes
from moescope.planning.errors import InputError
from moescope.planning.moments import Term, moments
from moescope.planning.schedules import Part
from moescope.planning.tasks import step_layout

# Several times any real job's. The walk through a step takes time and memory with the square of each.
MAX_LAYERS, MAX_STAGES = 512, 128


@dataclass(frozen=True, slots=True)
class RankMemory:
    rank: int
    params: int  # How many parameters this rank owns. Over the ranks of one replica they add up to the model's.
    dense_params: int  # Those of them outside the routed experts.
    held: dict[str, int]  # Bytes at the peak, by what holds them.

    @property
    def peak(self) -> int:
        return sum(self.held.values())

    @property
    def reserved(self) -> int:
        """The GPU memory that it needs. FSDP reduces gradients on a stream of its own, and CUDA's allocator keeps each
        stream's blocks apart, so the dense gradients' shards cannot reuse what the rest has freed."""
        return self.peak + 4 * self.dense_params


def estimate(config: Config, imbalance: float | None = None) -> list[RankMemory]:
    model = MemoryModel(config, imbalance)
    return [rank for stage in range(config.mesh.pp) for rank in model.stage_ranks(stage)]


def stage_ranks(config: Config, stage: int, imbalance: float | None = None) -> Iterator[RankMemory]:
    return MemoryModel(config, imbalance).stage_ranks(stage)


def stage_peak(config: Config, stage: int, imbalance: float | None = None) -> int:
    return next(stage_ranks(config, stage, imbalance)).peak


def usual_imbalance(config: Config) -> float:
    """Unless it is given, the busiest ep rank is taken to get this many times its share of tokens."""
    return 1.0 if config.balance.forced else 1 + 0.1 * log2(config.mesh.ep)


def stage_parts(config: Config, stage: int) -> list[Part]:
    return [part for chunk in config.parts(stage).values() for part in chunk]


class _Parameter(NamedTuple):
    rows: int  # Its first axis, which FSDP cuts. For experts, those of one ep rank.
    width: int
    is_expert: bool
    is_router: bool
    is_projection: bool  # What Muon updates and FP8 quantises.


class MemoryModel:
    """The memory of one mesh. Each size is worked out once for each kind of layer."""

    def __init__(self, config: Config, imbalance: float | None = None) -> None:
        if config.model.num_layers > MAX_LAYERS or config.mesh.pp > MAX_STAGES:
            raise InputError(
                f"model.num_layers = {config.model.num_layers} with parallel.pp = {config.mesh.pp} is too large to "
                f"plan. Use at most {MAX_LAYERS} layers and {MAX_STAGES} stages."
            )
        self.config, self.mesh, self.layout = config, config.mesh, step_layout(config)
        self.imbalance = imbalance or usual_imbalance(config)
        self.first_alike = first_alike(config.model)
        self.parts = cache(lambda stage: stage_parts(config, stage))
        self._sizes, self._owned = cache(self._term_sizes), cache(self._owned_numbers)

    def stage_ranks(self, stage: int, recompute: Sequence[Recompute] | None = None) -> Iterator[RankMemory]:
        """The ranks of one pipeline stage, the first of which has the largest shards.

        `recompute` has a choice for each layer of the model, in place of the config's.
        """
        recompute = recompute or [self.config.recompute(layer) for layer in range(self.config.model.num_layers)]
        kinds = [
            (self.first_alike[part], recompute[part]) if isinstance(part, int) else (part, "none")
            for part in self.parts(stage)
        ]
        even, skewed = (np.array([self._sizes(*kind, ratio) for kind in kinds]) for ratio in (1.0, self.imbalance))
        alive = moments(self.layout, stage)
        at_peak = alive[(alive.reshape(len(alive), -1) @ skewed.ravel()).argmax()]
        by_term, activations = (at_peak * skewed).sum(axis=0), [Term.SAVED, Term.DELAYED]
        balanced = (at_peak * even)[:, activations].sum()
        in_step = {
            "gradients": by_term[Term.GRADIENTS] + by_term[Term.REDUCED],
            "gathered": by_term[Term.GATHERED],
            "fp8_cache": by_term[Term.FP8_CACHE],
            "activations": balanced,
            "imbalance": by_term[activations].sum() - balanced,
            "buffers": by_term[Term.FORWARD :].sum() + self._batch_bytes(stage),
        }
        held, counted = {name: round(size) for name, size in in_step.items()}, Counter(part for part, _ in kinds)
        for index in range(self.mesh.stage_size):
            owned = [(times, self._owned(part, index % self.mesh.dense_shards)) for part, times in counted.items()]
            params, dense, state = (sum(times * numbers[column] for times, numbers in owned) for column in range(3))
            shards = {"parameters": 4 * params, "optimizer": 4 * state}
            yield RankMemory(stage * self.mesh.stage_size + index, params, dense, shards | held)

    def _parameters(self, part: Part) -> Iterator[_Parameter]:
        arch = self.config.model
        table = (arch.vocab_size, arch.hidden_size)
        ends: dict[Part, Shapes] = {"embed": {"embedding": table}, "head": {"norm": (arch.hidden_size,)}}
        if not arch.tie_embeddings or self.config.tied_ends:
            ends["head"]["head"] = table
        for name, shape in (layer_shapes(arch, part) if isinstance(part, int) else ends[part]).items():
            is_expert, is_router = name.startswith("experts."), name.startswith("router.")
            is_projection = name.endswith(".weight") and len(shape) > 1 and not is_router
            rows = shape[0] // self.mesh.ep if is_expert else shape[0]
            yield _Parameter(rows, prod(shape[1:]), is_expert, is_router, is_projection)

    def _owned_numbers(self, part: Part, index: int) -> tuple[int, int, int]:
        """How many parameters, dense parameters and numbers of optimizer state a replica's rank `index` holds."""
        mesh, params, dense, state = self.mesh, 0, 0, 0
        for tensor in self._parameters(part):
            shard, most = index // mesh.ep if tensor.is_expert else index, self._shard_size(tensor)
            size = min(max(tensor.rows * tensor.width - shard * most, 0), most)
            params += size
            dense += 0 if tensor.is_expert else size
            state += size * (1 if self.config.optimizer.name == "muon" and tensor.is_projection else 2)
        return params, dense, state

    def _shard_size(self, tensor: _Parameter) -> int:
        """Of a full shard. Experts are cut between any two elements, and the rest between rows."""
        if tensor.is_expert:
            return -(-tensor.rows * tensor.width // self.mesh.expert_shards)
        return -(-tensor.rows // self.mesh.dense_shards) * tensor.width

    def _term_sizes(self, part: Part, recompute: Recompute, imbalance: float) -> list[float]:
        """The bytes of one of each Term."""
        activations = part_activations(self.config, part, recompute, imbalance)
        sizes = self._weight_sizes(part) | {
            Term.SAVED: activations.saved,
            Term.DELAYED: activations.delayed,
            Term.FORWARD: activations.forward,
            Term.BACKWARD: activations.backward,
            Term.HALF_FORWARD: activations.saved / 2,
        }
        return [sizes[term] for term in Term]

    def _weight_sizes(self, part: Part) -> dict[Term, float]:
        """What a part's parameters take during a step, beyond the shards that a rank always holds."""
        mesh, precision, spares = self.mesh, self.config.train.precision, self.config.parallel.spare_experts
        sizes = dict.fromkeys(Term, 0.0)
        for tensor in self._parameters(part):
            shards, shard = mesh.expert_shards if tensor.is_expert else mesh.dense_shards, self._shard_size(tensor)
            spare = spares * tensor.width if tensor.is_expert else 0
            size, padded = tensor.rows * tensor.width + spare, shards * shard
            itemsize = 4 if precision == "fp32" or tensor.is_router else 2
            sizes[Term.GRADIENTS] += 4 * size
            sizes[Term.REDUCED] += 4 * (shard if shards > 1 else size)
            if tensor.is_expert:  # They are gathered and reduced in place. Alone, a rank only casts them.
                sizes[Term.GATHERED] += itemsize * size if shards > 1 or itemsize < 4 or spare else 0
                sizes[Term.REDUCE_SCATTER] += 4 * spare + (4 * (padded + shard) if shards > 1 else 0)
            elif shards * mesh.replicas > 1 or precision != "fp32":  # FSDP copies through a buffer each way.
                sizes[Term.GATHERED] += itemsize * padded
                sizes[Term.ALL_GATHER] += itemsize * padded
                sizes[Term.REDUCE_SCATTER] += 4 * (padded + shard)
            if precision == "fp8" and tensor.is_projection:
                sizes[Term.FP8_CACHE] += 2 * size  # A byte each for the weight and for its transpose.
        return sizes

    def _batch_bytes(self, stage: int) -> float:
        """A step's tokens and targets, and its routing where that is recorded."""
        config = self.config
        tokens = self.layout.microbatches * config.train.micro_batch * config.train.seq_len // self.mesh.cp
        is_recorded = config.record.routing_tokens or config.record.routing_every
        recorded_layers = len(self.layout.moe_layers.intersection(self.parts(stage))) if is_recorded else 0
        return tokens * (16 + recorded_layers * config.model.slots * 12)
