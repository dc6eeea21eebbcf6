"""The two questions that a config answers before launch: each rank's peak memory, and which meshes are fastest."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from moescope.analysis.prediction.nominal import GOOD, POOR, TYPICAL, gpu_machine
from moescope.analysis.prediction.ranking import Ranked, fastest, predicted_step, tokens_per_s
from moescope.analysis.report import Note, Report, counted
from moescope.analysis.selection import spans_text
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
# A row states these even where they are the config's own, since a config.json's are only assumed.
ALWAYS_STATED = ("pp", "dp", "cp", "ep", "precision", "seq_len", "micro_batch", "global_batch", "recompute")


def plan(
    source: str | Path | dict[str, Any],
    overrides: Sequence[str] = (),
    device: str | None = None,
    gpus: int | None = None,
    imbalance: float | None = None,
    top: int = 10,
    name: str | None = None,
) -> Report:
    """`moescope estimate`: with a `device` the fastest meshes that fit, and without one each rank's memory.

    `source` is a preset's name, a TOML file, a Hugging Face folder, its config.json, or that file's fields. `name` is
    what the user calls it, if that differs, as for an upload.
    """
    if gpus and not device:
        raise InputError(
            "--gpus goes with --fit DEVICE. To estimate one mesh, give it with --set parallel.dp=N and the like."
        )
    notes: list[str] = []
    if isinstance(source, dict) or _is_hugging_face(source):
        model = parse_model(source) if isinstance(source, dict) else read_model(source)
        name, notes = name or str(model.path), list(model.notes)
        if device and not gpus and _assumed_config(model, overrides, gpus).mesh.size == 1:
            gpus = _fewest_gpus(model, overrides, require_device(device), imbalance)
            fact = f"{gpus} is the least power of two of GPUs that it fits on."
            notes.append(Note(fact, "gpus", "Choose a number with {}."))
        config = _assumed_config(model, overrides, gpus)
        if not device and config.mesh.size == 1:
            notes.append(Note("This is for one GPU.", "fit", "Find a mesh of more with {}."))
        if model.quantization:
            notes.append("The folder's quantisation is only how it stores weights. Training keeps them in fp32.")
    else:
        name, config = name or str(source), load_config(source, overrides)

    if device:
        report = fitting_meshes(config, device, gpus, imbalance, top, name, overrides)
    else:
        if Path(config.parallel.placement).expanduser().is_file():  # Its copies take memory too.
            config, _ = with_placement(config)
        report = rank_estimates(config, imbalance, name)
    return replace(report, notes=(report.notes[0], *notes, *report.notes[1:]))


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
    raise CannotAnswer(
        Note(f"no usual mesh of up to {MAX_GPUS_TRIED:,} GPUs fits this model.", "gpus", "Name a number with {}.")
    )


def _require_few_enough(ranks: int) -> None:
    if ranks > MAX_RANKS:
        raise InputError(f"the mesh has {ranks:,} ranks, past the limit of {MAX_RANKS:,}. Use a smaller one.")


def rank_estimates(config: Config, imbalance: float | None = None, name: str = "CONFIG") -> Report:
    """A row a rank: its parameters, its predicted peak, and what holds that peak."""
    _require_few_enough(config.mesh.size)
    total = parameters(config.model)
    rows = [
        {"rank": memory.rank, "model_params": total, "rank_params": memory.params, "peak_gb": memory.peak / 1e9}
        | {f"{holder}_gb": size / 1e9 for holder, size in memory.held.items()}
        | {"reserved_gb": memory.reserved / 1e9}
        for memory in estimate(config, imbalance)
    ]
    fullest, train = max(rows, key=lambda row: row["peak_gb"]), config.train
    where = f"on the fullest of {len(rows):,} ranks" if len(rows) > 1 else "on its one rank"
    headline = f"{_model(name, config)} is predicted to peak at {_gb(fullest['peak_gb'])} {where}."
    notes = (
        Note(
            f"Planned for train.precision={train.precision}, train.seq_len={train.seq_len}, "
            f"train.micro_batch={train.micro_batch} and train.global_batch={train.global_batch}.",
            "set",
            "Change them with {}.",
        ),
        "Only tensors are counted, in GB of 10⁹ bytes. The CUDA context, NCCL and fragmentation come on top.",
        f"A token meets {active_parameters(config.model):,} of the parameters.",
    )
    return Report(pa.Table.from_pylist(rows), notes, headline=headline)


def fold_ranks(report: Report) -> Report:
    """`rank_estimates` with one row for all ranks that are alike."""
    columns = report.table.column_names[1:]
    alike = report.table.group_by(columns, use_threads=False).aggregate([("rank", "list")]).to_pylist()
    alike.sort(key=lambda row: row["rank_list"][0])
    rows = [{"ranks": spans_text(row.pop("rank_list"), most=3)} | row for row in alike]
    return replace(report, table=pa.Table.from_pylist(rows))


def _model(name: str, config: Config) -> str:
    size = parameters(config.model)
    amount = f"{size / 1e9:,.1f} billion" if size >= 1e9 else f"{size / 1e6:.3g} million"
    return f"{name} ({config.model.family}, {amount} parameters)"


def _layout(config: Config) -> str:
    sizes = {axis: getattr(config.mesh, axis) for axis in ("pp", "dp", "cp", "ep")}
    axes = " × ".join(f"{axis} {size}" for axis, size in sizes.items() if size > 1)
    return f"as {axes}" if axes else "alone"


def _gb(size: float) -> str:
    return f"{size:,.1f} GB" if size >= 1 else f"{size:.2g} GB"


def fitting_meshes(
    config: Config, device_name: str, gpus: int | None = None, imbalance: float | None = None, top: int = 0,
    name: str = "CONFIG", overrides: Sequence[str] = (),
) -> Report:  # fmt: skip
    """A row for each mesh that fits, with the least recompute that it needs, by predicted tokens/s.

    `config` is what `name` and `overrides` give, which each row's command repeats.
    """
    device, gpus = require_device(device_name), gpus or config.mesh.size
    _require_few_enough(gpus)
    if config.train.precision not in device.tflops:
        raise InputError(f"the {device.name} has no {config.train.precision}. Plan with train.precision=bf16.")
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
            f"no mesh of {gpus} GPUs fits in {budget}. The smallest needs {smallest.reserved / 1e9:.1f} GB, "
            f"{_layout(smallest.config)} with all recomputed. Use more GPUs, a shorter "
            "train.seq_len or optimizer.name=muon."
        )
    ranked = fastest(fitting, device, imbalance, top)
    rows: list[dict[str, Any]] = []
    for mesh in ranked:
        settings = _settings(config, mesh.fitted.config, overrides)
        rows.append(
            _row(mesh, device, imbalance, settings) | {"command": f"moescope train {shlex.quote(name)} {settings}"}
        )
    first = rows[0]
    how = _layout(ranked[0].fitted.config)
    if not is_usual(fitting[0].config, device.nvlink_domain):
        how += ", since no usual mesh fits"
    headline = (
        f"On {counted(gpus, device.name)}, {_model(name, config)} is predicted to be fastest {how}: "
        f"{first['tokens_per_s']:,} tokens/s ({first['low_tokens_per_s']:,} to {first['high_tokens_per_s']:,}), "
        f"in {_gb(first['reserved_gb'])} on the fullest GPU."
    )
    notes = (
        f"To train the first: {first['command']}",
        f"{len(fitting)} of {len(tried)} meshes are predicted to fit in {budget}. {scope}",
        _assumptions(config, device, imbalance),
    )
    return Report(pa.Table.from_pylist(rows), notes, headline=headline)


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


def _row(ranked: Ranked, device: Device, imbalance: float | None, settings: str) -> dict[str, Any]:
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
        "settings": settings,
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


def _settings(given: Config, fitted: Config, overrides: Sequence[str]) -> str:
    """Every `--set` that a row depends on: the user's own, and those that turn `given` into `fitted`."""
    stated = {}
    for section in ("parallel", "train"):
        before = asdict(getattr(given, section))
        for key, value in asdict(getattr(fitted, section)).items():
            if key in ALWAYS_STATED or value != before[key]:
                stated[f"{section}.{key}"] = f"[{','.join(value)}]" if isinstance(value, tuple) else value
    kept = [setting for setting in overrides if setting.partition("=")[0].strip() not in stated]
    settings = [*kept, *(f"{key}={value}" for key, value in stated.items())]
    return " ".join(f"--set {shlex.quote(setting)}" for setting in settings)
