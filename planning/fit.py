"""The meshes of a number of GPUs, and the least recompute with which each fits in their memory."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace

from moescope.planning.config import Config
from moescope.planning.config_keys import Recompute
from moescope.planning.errors import InputError
from moescope.planning.memory import MAX_STAGES, MemoryModel, RankMemory

USABLE = (
    0.95  # The share of a GPU's memory that tensors can use. The CUDA context, NCCL and fragmentation take the rest.
)
PLANNED = 0.85  # A mesh is only proposed within this, which allows for an estimate that is 10% too low.

# The edges of common practice. Past them, small kernels, stragglers and a busy network cost more than is modelled.
MAX_PP = 16
MAX_EP_DOMAINS = 8  # DeepSeek-V3's all-to-all spanned so many nodes.
LEAST_CP_TOKENS = 4096  # The fewest tokens of a sequence on each cp rank.


@dataclass(frozen=True, slots=True)
class Fitted:
    config: Config  # With the least recompute that fits, or with all of it if none does.
    peak: int  # Bytes, on the fullest rank.
    reserved: int  # The GPU memory that this peak needs.


def meshes(config: Config, gpus: int) -> Iterator[Config]:
    """The config on each mesh of so many GPUs that it accepts."""
    split = config.parallel.split if isinstance(config.parallel.split, str) else "cost"  # A list suits only one pp.
    for pp in _divisors(gpus):
        if pp > MAX_STAGES:
            return
        for ep in _divisors(gpus // pp):
            for cp in _divisors(gpus // pp // ep):
                mesh = replace(
                    config.parallel, pp=pp, dp=gpus // pp // ep // cp, cp=cp, ep=ep, placement="", split=split
                )
                try:
                    yield replace(config, parallel=mesh)
                except InputError:
                    continue


def is_usual(config: Config, nvlink_domain: int) -> bool:
    mesh = config.mesh
    long_enough = mesh.cp == 1 or config.train.seq_len // mesh.cp >= LEAST_CP_TOKENS
    return long_enough and mesh.pp <= MAX_PP and mesh.ep <= MAX_EP_DOMAINS * nvlink_domain


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def fit_mesh(config: Config, limit: float, imbalance: float | None = None) -> Fitted:
    """`limit` is the bytes that a rank may reserve.

    No recompute frees what DualPipeV holds for its delayed weight gradients, so where it cannot fit, 1F1B may.
    """
    fitted = _fit_recompute(config, limit, imbalance)
    if fitted.reserved > limit and config.parallel.schedule == "auto" and config.schedule != "1f1b":
        return _fit_recompute(replace(config, parallel=replace(config.parallel, schedule="1f1b")), limit, imbalance)
    return fitted


def _fit_recompute(config: Config, limit: float, imbalance: float | None) -> Fitted:
    model = MemoryModel(config, imbalance)
    choices: list[Recompute] = ["none"] * config.model.num_layers
    ranks = [_fit_stage(model, stage, choices, limit) for stage in range(config.mesh.pp)]
    recompute = choices[0] if len(set(choices)) == 1 else tuple(choices)
    config = replace(config, train=replace(config.train, recompute=recompute))
    return Fitted(config, max(rank.peak for rank in ranks), max(rank.reserved for rank in ranks))


def _fit_stage(model: MemoryModel, stage: int, choices: list[Recompute], limit: float) -> RankMemory:
    """Recompute a stage's experts a layer at a time, then its attention too, until it fits. Returns its first rank.

    The experts come first because they free more bytes for each FLOP.
    """
    layers = [part for part in model.parts(stage) if isinstance(part, int)]
    steps: list[tuple[int, Recompute]] = [(layer, "mlp") for layer in layers if model.config.model.is_moe(layer)]
    steps += [(layer, "full") for layer in layers]

    def after(count: int) -> RankMemory:
        for layer in layers:
            choices[layer] = "none"
        for layer, choice in steps[:count]:
            choices[layer] = choice
        return next(model.stage_ranks(stage, choices))

    if (plain := after(0)).reserved <= limit:
        return plain
    if (least := after(len(steps))).reserved > limit:
        return least
    return after(bisect_left(range(len(steps)), True, key=lambda count: after(count).reserved <= limit))
