"""The two questions that a config answers before launch: each rank's peak memory, and which meshes are fastest."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from moescope.analysis.prediction.nominal import GOOD, POOR, TYPICAL, gpu_machine
from moescope.analysis.prediction.ranking import Ranked, fastest, predicted_step, tokens_per_s
from moescope.analysis.report import Report
from moescope.planning.assumed import assumed_tables, is_config_json
from moescope.planning.config import Config, from_tables, load_config, presets
from moescope.planning.counts import active_parameters, flops_per_token, parameters
from moescope.planning.devices import Device, require_device
from moescope.planning.errors import CannotAnswer, InputError
from moescope.planning.fit import LEAST_CP_TOKENS, MAX_EP_DOMAINS, MAX_PP, PLANNED, fit_mesh, is_usual, meshes
from moescope.planning.hf_config import HfModel, parse_model, read_model
from moescope.planning.memory import estimate
from moescope.planning.placement import with_placement

MAX_RANKS = 2**17
MAX_GPUS_TRIED = 2**13


def plan(
    source: str | Path | dict[str, Any],
    overrides: Sequence[str] = (),
    device: str | None = None,
    gpus: int | None = None,
    imbalance: float | None = None,
    top: int = 10,
) -> Report:
    """`moescope estimate`: with a `device` the fastest meshes that fit, and without one each rank's memory.

    `source` is a preset's name, a TOML file, a Hugging Face folder, its config.json, or that file's fields.
    """
    if gpus and not device:
        raise InputError(
            "--gpus goes with --fit DEVICE. To estimate one mesh, give it with --set parallel.dp=N and the like."
        )
    if not isinstance(source, dict) and not _is_hugging_face(source):
        config = load_config(source, overrides)
        if Path(config.parallel.placement).expanduser().is_file():  # Its copies take memory too.
            config, _ = with_placement(config)
        return fitting_meshes(config, device, gpus, imbalance, top) if device else rank_estimates(config, imbalance)

    model = parse_model(source) if isinstance(source, dict) else read_model(source)
    config, notes = _assumed_config(model, overrides, gpus), list(model.notes)
    if model.quantization:
        notes.append("The folder's quantisation is only how it stores weights. Training keeps them in fp32.")
    if device and not gpus and config.mesh.size == 1:
        gpus = _fewest_gpus(model, overrides, require_device(device), imbalance)
        config = _assumed_config(model, overrides, gpus)
        notes.append(f"{gpus} is the least power of two of GPUs that it fits on. Choose a number with --gpus.")
    elif not device and config.mesh.size == 1:
        notes.append("This is for one GPU. Give a mesh with --set parallel.ep=8 and the like, or find one with --fit.")
    train = config.train
    notes.append(
        f"Planned for train.precision={train.precision}, train.seq_len={train.seq_len}, train.micro_batch="
        f"{train.micro_batch} and train.global_batch={train.global_batch}. Change them with --set."
    )
    report = fitting_meshes(config, device, gpus, imbalance, top) if device else rank_estimates(config, imbalance)
    return replace(report, notes=(*notes, *report.notes))


def _is_hugging_face(source: str | Path) -> bool:
    return str(source).lower() not in presets() and (Path(source).is_dir() or is_config_json(source))


def _assumed_config(model: HfModel, overrides: Sequence[str], gpus: int | None) -> Config:
    return from_tables(assumed_tables(model.architecture, overrides, gpus), overrides)


def _fewest_gpus(model: HfModel, overrides: Sequence[str], device: Device, imbalance: float | None) -> int:
    limit, gpus = PLANNED * device.memory_gb * 1e9, 1
    weights = 12 * parameters(_assumed_config(model, overrides, 1).model)  # With a gradient and one moment, in fp32.
    while gpus <= MAX_GPUS_TRIED:
        candidates = meshes(_assumed_config(model, overrides, gpus), gpus) if weights / gpus <= limit else ()
        usual = (config for config in candidates if is_usual(config, device.nvlink_domain))
        if any(fit_mesh(config, limit, imbalance).reserved <= limit for config in usual):
            return gpus
        gpus *= 2
    raise CannotAnswer(f"no usual mesh of up to {MAX_GPUS_TRIED:,} GPUs fits this model. Name a number with --gpus.")


def _require_few_enough(ranks: int) -> None:
    if ranks > MAX_RANKS:
        raise InputError(f"the mesh has {ranks:,} ranks, past the limit of {MAX_RANKS:,}. Use a smaller one.")


def rank_estimates(config: Config, imbalance: float | None = None) -> Report:
    """A row a rank: its parameters, its predicted peak, and what holds that peak."""
    _require_few_enough(config.mesh.size)
    total = parameters(config.model)
    rows = [
        {"rank": memory.rank, "model_params": total, "rank_params": memory.params, "peak_gb": memory.peak / 1e9}
        | {f"{holder}_gb": size / 1e9 for holder, size in memory.held.items()}
        | {"reserved_gb": memory.reserved / 1e9}
        for memory in estimate(config, imbalance)
    ]
    notes = (
        "A prediction of tensor memory, in GB of 10⁹ bytes. The CUDA context, NCCL and fragmentation come on top.",
        f"A token meets {active_parameters(config.model):,} of the parameters.",
    )
    return Report(pa.Table.from_pylist(rows), notes)


def fitting_meshes(
    config: Config, device_name: str, gpus: int | None = None, imbalance: float | None = None, top: int = 0
) -> Report:
    """A row for each mesh that fits, with the least recompute that it needs, by predicted tokens/s."""
    device, gpus = require_device(device_name), gpus or config.mesh.size
    _require_few_enough(gpus)
    if config.train.precision not in device.tflops:
        raise InputError(f"the {device.name} has no {config.train.precision}. Use --set train.precision=bf16.")
    limit = PLANNED * device.memory_gb * 1e9
    candidates = list(meshes(config, gpus))
    usual = [candidate for candidate in candidates if is_usual(candidate, device.nvlink_domain)]
    tried = [fit_mesh(candidate, limit, imbalance) for candidate in usual]
    scope = (
        f"pp up to {MAX_PP}, ep within {MAX_EP_DOMAINS} NVLink domains, and cp only where it leaves a rank "
        f"{LEAST_CP_TOKENS:,} tokens of a sequence"
    )
    if any(fitted.reserved <= limit for fitted in tried):
        scope = f"Only usual meshes were tried: {scope}."
    else:
        tried += [fit_mesh(candidate, limit, imbalance) for candidate in candidates if candidate not in usual]
        scope = f"No usual mesh fits ({scope}), so expect these to be slower than predicted. More GPUs may suit better."
    fitting = [fitted for fitted in tried if fitted.reserved <= limit]
    budget = f"{limit / 1e9:.1f} GB, which is {PLANNED:.0%} of the {device.name}'s {device.memory_gb:g}"
    if not tried:
        raise CannotAnswer(
            f"no mesh of {gpus} ranks suits this model, train.global_batch and train.seq_len. "
            "Choose a global batch that is a multiple of the number of GPUs."
        )
    if not fitting:
        smallest = min(tried, key=lambda fitted: fitted.reserved)
        raise CannotAnswer(
            f"no mesh of {gpus} GPUs fits in {budget}. The smallest needs {smallest.reserved / 1e9:.1f} GB, with "
            f"{_settings(smallest.config)}. Use more GPUs, a shorter train.seq_len or optimizer.name=muon."
        )
    rows = [_row(mesh, device, imbalance) for mesh in fastest(fitting, device, imbalance, top)]
    notes = (
        f"{len(fitting)} of {len(tried)} meshes are predicted to fit in {budget}. {scope}",
        _assumptions(config, device, imbalance),
        f"For the first: {rows[0]['settings']}",
    )
    return Report(pa.Table.from_pylist(rows), notes)


def _assumptions(config: Config, device: Device, imbalance: float | None) -> str:
    def share(name: str) -> str:
        return f"{getattr(TYPICAL, name):.0%} ({getattr(POOR, name):.0%} to {getattr(GOOD, name):.0%})"

    ratio = f"{imbalance:g}" if imbalance else "1" if config.balance.forced else "1 + 0.1 log₂ ep"
    return (
        f"tokens_per_s is a prediction for the whole job, not a measurement. It assumes, with the range of the low and "
        f"high columns: GEMMs at {share('gemm')} of peak, attention at {share('mixer')}, memory at {share('memory')} "
        f"and links at {share('links')}; NVLink domains of {device.nvlink_domain} GPUs, with {device.network_gbs:g} "
        f"GB/s per GPU between them; {ratio} times its share of tokens on the busiest ep rank; a host that keeps ahead."
    )


def _row(ranked: Ranked, device: Device, imbalance: float | None) -> dict[str, object]:
    config, step = ranked.fitted.config, ranked.step
    mesh, speed = config.mesh, tokens_per_s(config, step)
    layers = Counter(config.recompute(layer) for layer in range(config.model.num_layers))
    on = gpu_machine(device, config.train.precision)
    gflops = flops_per_token(config.model, config.train.seq_len) * speed / mesh.size / 1e9
    return {
        "pp": mesh.pp,
        "dp": mesh.dp,
        "cp": mesh.cp,
        "ep": mesh.ep,
        "schedule": config.schedule,
        "recompute": ", ".join(f"{choice} in {n}" for choice, n in layers.items() if choice != "none") or "none",
        "peak_gb": ranked.fitted.peak / 1e9,
        "reserved_gb": ranked.fitted.reserved / 1e9,
        "overhead_pct": 100 * (on.gflops / gflops - 1),
        "settings": _settings(config),
        "tokens_per_s": round(speed),
        "low_tokens_per_s": round(tokens_per_s(config, predicted_step(config, device, imbalance, POOR))),
        "high_tokens_per_s": round(tokens_per_s(config, predicted_step(config, device, imbalance, GOOD))),
        "model_tflops_per_gpu": gflops / 1e3,
        "step_ms": step.step_ms,
        "bubble_ms": step.bubble_ms,
        "exposed_comm_ms": step.exposed_comm_ms,
        "ep_domains": mesh.ep // on.neighbours(mesh.ep, mesh.size),
        "model_params": parameters(config.model),
    }


def _settings(config: Config) -> str:
    axes = [f"--set parallel.{axis}={getattr(config.mesh, axis)}" for axis in ("pp", "dp", "cp", "ep")]
    if config.parallel.schedule != "auto":
        axes.append(f"--set parallel.schedule={config.schedule}")
    choice = config.train.recompute
    recompute = f"train.recompute={choice}" if isinstance(choice, str) else f"'train.recompute=[{','.join(choice)}]'"
    return " ".join([*axes, "--set", recompute])
