"""The changes that `optimize` considers, and which of them would alter the mathematics."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

from moescope.analysis.diagnosis.diagnose import diagnose
from moescope.analysis.diagnosis.finding import Change
from moescope.analysis.prediction.loads import MOST_SPARES
from moescope.analysis.routing.placement import propose
from moescope.analysis.sources.source import Source
from moescope.planning.config import Config
from moescope.planning.errors import CannotAnswer
from moescope.planning.placement import write_placement

ALLOWABLE = ("batch", "precision", "balance")


def candidates(run: Source, config: Config, placement: Path) -> Iterator[tuple[Change, str | None]]:
    """Changes that keep the number of ranks, each with the cause that it addresses. Some may give no valid config."""
    try:
        found = diagnose(run).findings
    except CannotAnswer:
        found = ()
    causes = {finding.cause for finding in found}
    for finding in found:
        for change in finding.changes:
            if not any(word.startswith("parallel.placement=") and not word.endswith("=") for word in change):
                yield change, finding.cause
    if config.mesh.ep > 1 and config.parallel.spare_experts < MOST_SPARES:
        yield (f"parallel.spare_experts={config.parallel.spare_experts + 1}",), None
    if config.mesh.ep > 1 and _write_placement_if_useful(run, config, placement):
        yield (
            (f"parallel.placement={placement.resolve()}",),
            "expert_imbalance" if "expert_imbalance" in causes else None,
        )
    yield from ((change, None) for change in _neighbours(config, on_gpu=run.device != "CPU"))


def alterations(before: Config, after: Config) -> set[str]:
    """What a change alters beyond rounding: some of ALLOWABLE, or the `experiment` itself."""

    def facets(config: Config) -> dict[str, object]:
        train, balance = config.train, config.balance
        loss = balance.weight and config.model.moe_layers and (balance.weight, _balanced_over(config))
        return {
            "batch": (train.global_batch, train.seq_len),
            "precision": train.precision,
            "balance": (loss, balance.z_loss, balance.bias_rate),
            "experiment": (config.model, config.data, config.optimizer, train.seed, train.steps),
        }

    return {name for name, value in facets(before).items() if facets(after)[name] != value}


def keeping_balance(before: Config, after: Config) -> Change:
    """The extra override that keeps the balance loss unchanged when microbatches grow beyond one sequence."""
    was_per_sequence = _balanced_over(before) == 1 and after.balance.scope == before.balance.scope
    return ("balance.scope=sequence",) if was_per_sequence and "balance" in alterations(before, after) else ()


def _balanced_over(config: Config) -> int | str:
    """How many sequences the balance loss is taken over, or the scope's name if that is a whole batch."""
    scope = config.balance.scope
    return config.train.micro_batch if scope == "microbatch" else 1 if scope == "sequence" else scope


def _write_placement_if_useful(run: Source, config: Config, file: Path) -> bool:
    try:
        proposal = propose(run, ep=config.mesh.ep)
    except CannotAnswer:
        return False
    if proposal.worthwhile:
        write_placement(proposal.placement, file)
    return proposal.worthwhile


def _neighbours(config: Config, on_gpu: bool) -> Iterator[Change]:
    train, mesh = config.train, config.mesh
    yield (f"parallel.schedule={'1f1b' if config.schedule == 'dualpipev' else 'dualpipev'}",)
    yield ("train.recompute=none",)
    for size in _divisors(train.global_batch // mesh.data_ranks):
        if size & (size - 1) == 0 or train.global_batch == size * mesh.data_ranks:
            yield (f"train.micro_batch={size}",)
    for pp, cp, ep in product(_divisors(mesh.size), _divisors(mesh.cp), _divisors(mesh.size)):
        dp, remainder = divmod(mesh.size, pp * cp * ep)
        if not remainder:
            sizes = {"pp": pp, "dp": dp, "cp": cp, "ep": ep}
            words = [f"parallel.{axis}={size}" for axis, size in sizes.items() if size != getattr(mesh, axis)]
            if ep != mesh.ep and config.parallel.placement:
                words.append("parallel.placement=")
            yield tuple(words)
    # A CPU gains little from compiling, and is fastest in fp32.
    if on_gpu and not config.compiles:
        yield ("train.compile=true",)
    yield (f"train.precision={('bf16' if train.precision == 'fp32' else 'fp8') if on_gpu else 'fp32'}",)
    yield (f"train.global_batch={2 * train.global_batch}",)


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
