"""`attach`: record a Megatron-Core, TorchTitan or transformers model with one line."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from moescope.instrumentation.attached_recorder import AttachedRecorder
from moescope.instrumentation.forward_hooks import ForwardHooks
from moescope.instrumentation.frameworks.layout import ModelLayout, all_modules, comes_from, is_a
from moescope.instrumentation.job import gather_once
from moescope.instrumentation.optimizer_hooks import OptimizerHooks
from moescope.instrumentation.recorder import Recorder
from moescope.instrumentation.schema import RecordingError

_BY_HAND = "Make a Recorder, and give `recorder.route(layer, expert_ids, weights)` each router's choice."


@dataclass(frozen=True, slots=True)
class _RankReport:
    """What one rank knows of the model. A pipeline stage may hold no router at all."""

    layers: tuple[int, ...]
    num_experts: int
    top_k: int
    mesh: dict[str, int]
    ep_ranks: list[int] | None
    refusal: str | None


def attach(
    model: nn.Module | Sequence[nn.Module], run: str | Path, *, evaluation: bool = False, **options: Any
) -> Recorder:
    """Record a model's routing, stages and metrics as it trains. Every rank calls this. `options` go to the Recorder.

    Unless the loop marks steps with `recorder.step()`, a step ends with the optimizer's. With `evaluation`, passes in
    eval mode or without gradients are counted too, and each is a step.
    """
    parts = [model] if isinstance(model, nn.Module) else list(model) if isinstance(model, list | tuple) else []
    if not parts or not all(isinstance(part, nn.Module) for part in parts):
        raise RecordingError(f"attach was given a {type(model).__name__}. Give the model, or the list of its chunks.")
    name = type(parts[0]).__name__
    layout, reports = _describe_job(parts, options.get("alone", False))
    if not (routed := next((report for report in reports if report.num_experts), None)):
        raise RecordingError(f"{name} has no router of Megatron-Core, TorchTitan or transformers 5. {_BY_HAND}")

    num_layers = max(max(report.layers, default=0) for report in reports) + 1
    found = {"num_layers": num_layers, "num_experts": routed.num_experts, "top_k": routed.top_k}
    options = found | {"device": _device(parts)} | options
    options["info"] = {"program": name, "framework": layout.framework} | dict(options.get("info") or {})
    options["mesh"] = options.get("mesh") or _find_mesh(reports, routed.mesh)
    if layout.framework == "transformers":  # Its tensor parallelism leaves every rank all the tokens.
        layout.token_replicas = max(layout.token_replicas, options["mesh"].get("tp", 1))

    recorder = AttachedRecorder(run, evaluation=evaluation, gathers_tokens=layout.gathers_tokens, **options)
    for note in layout.notes:
        recorder.note(note)
    for chunk in layout.chunks:
        ForwardHooks(recorder, layout, chunk, num_layers).install()
    OptimizerHooks(recorder, layout, parts).install()
    torch.compiler.reset()  # Code that was compiled earlier does not look for new hooks.
    if recorder.job.mesh["pp"] > 1:  # A later stage reaches its first pass only once the earlier ones have run theirs.
        recorder.begin_step()
    return recorder


def _describe_job(parts: Sequence[nn.Module], alone: bool) -> tuple[ModelLayout, list[_RankReport]]:
    """This rank's layout and every rank's report. If one rank refuses, all do, so that none is left waiting."""
    layout, refusal = ModelLayout(""), None
    try:
        layout = _describe(parts)
    except RecordingError as error:
        refusal = f"{error} {_BY_HAND}"
    layers = tuple(sorted(layer for chunk in layout.chunks for layer in chunk.layers))
    report = _RankReport(layers, layout.num_experts, layout.top_k, layout.mesh, layout.ep_ranks, refusal)
    reports = gather_once(report) if not alone and dist.is_available() and dist.is_initialized() else [report]
    if refusal := next((report.refusal for report in reports if report.refusal), None):
        raise RecordingError(refusal)
    return layout, reports


def _describe(parts: Sequence[nn.Module]) -> ModelLayout:
    modules = list(all_modules(parts))
    if any(comes_from(module, "megatron") or _is_megatron_router(module) for module in modules):
        from moescope.instrumentation.frameworks import megatron

        return megatron.describe(parts)
    if any(comes_from(module, "torchtitan") or is_a(module, "TokenChoiceTopKRouter") for module in modules):
        from moescope.instrumentation.frameworks import torchtitan

        return torchtitan.describe(parts)
    from moescope.instrumentation.frameworks import transformers

    return transformers.describe(parts)


def _is_megatron_router(module: nn.Module) -> bool:
    return is_a(module, "TopKRouter") and hasattr(module, "topk")


def _find_mesh(reports: Sequence[_RankReport], expert_mesh: Mapping[str, int]) -> dict[str, int]:
    """Ranks that hold the same layers are a pipeline stage. What the experts' axes leave of a stage is `dp`."""
    ranks = len(reports)
    if ranks == 1:
        return {}
    pp = len({report.layers for report in reports})
    stage_ranks, ep, tp = ranks // pp, expert_mesh.get("ep", 1), expert_mesh.get("tp", 1)
    is_usual = ranks % (pp * prod(expert_mesh.values())) == 0
    for rank, report in enumerate(reports if is_usual else ()):
        first = rank // (ep * tp) * ep * tp + rank % tp
        is_usual &= report.layers == reports[rank // stage_ranks * stage_ranks].layers
        is_usual &= report.ep_ranks in (None, list(range(first, first + ep * tp, tp)))
    if not is_usual:
        raise RecordingError(
            f"This job's {ranks} ranks are not numbered as moescope needs, with tp fastest, then ep, then dp, and pp "
            "slowest. That is each framework's default order. In Megatron, leave out --use-tp-pp-dp-mapping."
        )
    return {"pp": pp, "dp": stage_ranks // prod(expert_mesh.values()), **expert_mesh}


def _device(parts: Sequence[nn.Module]) -> torch.device | None:
    """The model's GPU. Its weights may be offloaded or not yet moved, so without one the Recorder chooses."""
    devices = (parameter.device for part in parts for parameter in part.parameters())
    return next((device for device in devices if device.type == "cuda"), None)
