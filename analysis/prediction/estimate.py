"""The two questions that a config answers before launch: each rank's peak memory, and which meshes fit."""

from collections import Counter

import pyarrow as pa

from moescope.analysis.report import Report
from moescope.planning.config import Config
from moescope.planning.counts import active_parameters, parameters
from moescope.planning.devices import require_device
from moescope.planning.errors import CannotAnswer, InputError
from moescope.planning.fit import USABLE, Plan, plans
from moescope.planning.memory import estimate

MAX_RANKS = 2**17


def rank_estimates(config: Config, imbalance: float | None = None) -> Report:
    """A row a rank: its parameters, its predicted peak, and what holds that peak."""
    if config.mesh.size > MAX_RANKS:
        raise InputError(
            f"the mesh has {config.mesh.size:,} ranks, past the limit of {MAX_RANKS:,}. Use a smaller one."
        )
    total = parameters(config.model)
    rows = [
        {"rank": each.rank, "model_params": total, "rank_params": each.params, "peak_gb": each.peak / 1e9}
        | {f"{holder}_gb": size / 1e9 for holder, size in each.held.items()}
        | {"reserved_gb": each.reserved / 1e9}
        for each in estimate(config, imbalance)
    ]
    notes = (
        "A prediction of tensor memory, in GB of 10⁹ bytes. The CUDA context, NCCL and fragmentation come on top.",
        f"A token meets {active_parameters(config.model):,} of the parameters.",
    )
    return Report(pa.Table.from_pylist(rows), notes)


def fitting_meshes(
    config: Config, device_name: str, gpus: int | None = None, imbalance: float | None = None, top: int = 0
) -> Report:
    """A row for each mesh that fits, with the least recompute that it needs, the likely fastest first."""
    device, gpus = require_device(device_name), gpus or config.mesh.size
    if config.train.precision not in device.tflops:
        raise InputError(f"the {device.name} has no {config.train.precision}. Use --set train.precision=bf16.")
    fitting, others = plans(config, device, gpus, imbalance)
    room = f"{USABLE:.0%} of the {device.name}'s {device.memory_gb:g} GB"
    if not fitting and not others:
        raise CannotAnswer(
            f"no mesh of {gpus} ranks suits this model, train.global_batch and train.seq_len. "
            "Choose a global batch that is a multiple of the number of GPUs."
        )
    if not fitting:
        raise CannotAnswer(
            f"no mesh of {gpus} GPUs fits in {room}. The smallest needs {others[0].reserved / 1e9:.1f} GB, with "
            f"{_settings(others[0].config)}. Use more GPUs, a shorter train.seq_len or optimizer.name=muon."
        )
    notes = (
        f"{len(fitting)} of {len(fitting) + len(others)} meshes are predicted to fit in {room}.",
        "overhead_pct is a rough model of bubbles, communication and recompute, for ranking only.",
        f"For the first: {_settings(fitting[0].config)}",
    )
    return Report(pa.Table.from_pylist([_row(plan) for plan in fitting[: top or None]]), notes)


def _row(plan: Plan) -> dict[str, object]:
    config, mesh = plan.config, plan.config.mesh
    layers = Counter(config.recompute(layer) for layer in range(config.model.num_layers))
    return {
        "pp": mesh.pp,
        "dp": mesh.dp,
        "cp": mesh.cp,
        "ep": mesh.ep,
        "schedule": config.schedule,
        "recompute": ", ".join(f"{choice} in {n}" for choice, n in layers.items() if choice != "none") or "none",
        "peak_gb": plan.peak / 1e9,
        "reserved_gb": plan.reserved / 1e9,
        "overhead_pct": 100 * plan.overhead,
        "settings": _settings(config),
    }


def _settings(config: Config) -> str:
    axes = [f"--set parallel.{axis}={getattr(config.mesh, axis)}" for axis in ("pp", "dp", "cp", "ep")]
    choice = config.train.recompute
    recompute = f"train.recompute={choice}" if isinstance(choice, str) else f"'train.recompute=[{','.join(choice)}]'"
    return " ".join([*axes, "--set", recompute])
